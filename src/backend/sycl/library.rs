//! Loads the kernels' library from the program's own bytes. A program thus needs no file of its
//! build, and starts on a machine that has no SYCL runtime.

use std::error::Error;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{FromRawFd, IntoRawFd};
use std::sync::LazyLock;

use libloading::Library;

use super::interface::Interface;
use super::unavailable;
use crate::error::Result;

static IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.so"));

pub(super) fn interface() -> Result<&'static Interface> {
    static LOADED: LazyLock<Result<Interface>> = LazyLock::new(|| {
        load().map_err(|error| {
            unavailable(format!(
                "the SYCL runtime doesn't load ({}); install the oneAPI version that built this \
                 program, and put its `lib` folder on LD_LIBRARY_PATH",
                error.source().unwrap_or(&*error)
            ))
        })
    });
    LOADED.as_ref().map_err(Clone::clone)
}

fn load() -> Result<Interface, Box<dyn Error>> {
    let mut file = file_in_memory()?;
    file.write_all(IMAGE)?;
    // The loader knows a library by its path, so this number must never name another file.
    let path = format!("/proc/self/fd/{}", file.into_raw_fd());
    // SAFETY: this is the crate's own library, whose initialisers only register its kernels. It
    // stays loaded, since the runtime isn't built to be unloaded.
    unsafe { Ok(Interface::bind(Box::leak(Box::new(Library::new(path)?)))?) }
}

fn file_in_memory() -> io::Result<File> {
    // SAFETY: the name is a C string.
    match unsafe { libc::memfd_create(c"kvrope-sycl".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and has no other owner.
        descriptor => Ok(unsafe { File::from_raw_fd(descriptor) }),
    }
}
