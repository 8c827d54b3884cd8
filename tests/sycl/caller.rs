//! Builds and binds `caller.cpp`.

use std::ffi::c_void;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use libloading::Library;

pub type Queue = *mut c_void;

pub struct Caller {
    pub new_queue: extern "C" fn(bool) -> Queue,
    pub delete_queue: unsafe extern "C" fn(Queue),
    pub allocate: unsafe extern "C" fn(Queue, u64) -> u64,
    pub release: unsafe extern "C" fn(Queue, u64),
    pub count_late: unsafe extern "C" fn(Queue, u64, u64),
    pub download: unsafe extern "C" fn(Queue, u64, *mut f32, u64),
    pub fail_later: unsafe extern "C" fn(Queue),
    pub take_errors: unsafe extern "C" fn(Queue) -> i32,
    while_recording: unsafe extern "C" fn(Queue, extern "C" fn(&mut Body<'_>), &mut Body<'_>),
}

struct Body<'a>(&'a mut dyn FnMut());

impl Caller {
    /// `None` without a SYCL device. Opening one also loads the runtime that the caller links to.
    pub fn get() -> Option<&'static Self> {
        static CALLER: LazyLock<Caller> = LazyLock::new(|| Caller::build().unwrap());
        crate::common::open(kvrope::Backend::Sycl).map(|_| &*CALLER)
    }

    fn build() -> Result<Self, Box<dyn std::error::Error>> {
        let folder = tempfile::tempdir()?;
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sycl/caller.cpp");
        let built = folder.path().join("caller.so");
        let mut compiler = Command::new(option_env!("KVROPE_SYCL_CXX").unwrap_or("icpx"));
        compiler.args(["-fsycl", "-O1", "-fPIC", "-shared"]).arg(source).arg("-o").arg(&built);
        compiler.args(option_env!("KVROPE_SYCL_FLAGS").unwrap_or("").split_whitespace());
        assert!(compiler.status()?.success(), "{compiler:?} failed");
        // SAFETY: the source gives each symbol this type, and the library is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(Library::new(&built)?));
            Ok(Self {
                new_queue: *library.get("new_queue")?,
                delete_queue: *library.get("delete_queue")?,
                allocate: *library.get("allocate")?,
                release: *library.get("release")?,
                count_late: *library.get("count_late")?,
                download: *library.get("download")?,
                fail_later: *library.get("fail_later")?,
                take_errors: *library.get("take_errors")?,
                while_recording: *library.get("while_recording")?,
            })
        }
    }

    /// # Safety
    /// `queue` is alive.
    pub unsafe fn while_recording(&self, queue: Queue, mut body: impl FnMut()) {
        extern "C" fn call(body: &mut Body<'_>) {
            body.0();
        }
        // SAFETY: the caller vouches for the queue, and the body is called only before this returns.
        unsafe { (self.while_recording)(queue, call, &mut Body(&mut body)) }
    }
}
