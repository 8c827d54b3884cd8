//! With the feature `sycl`, compiles `kernels/sycl` into a shared library for the crate to embed.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_SYCL").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed=kernels/common");
    println!("cargo::rerun-if-changed=kernels/sycl");
    if let Err(reason) = compile() {
        reason.lines().for_each(|line| println!("cargo::error={line}"));
    }
}

fn setting(name: &str) -> Option<OsString> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty())
}

fn compile() -> Result<(), String> {
    if env::var("CARGO_CFG_TARGET_OS").as_deref() != Ok("linux") {
        return Err("the feature `sycl` needs Linux; elsewhere Intel GPUs run on wgpu".into());
    }
    let compiler = setting("KVROPE_SYCL_CXX").unwrap_or_else(|| "icpx".into());
    let extra_flags = setting("KVROPE_SYCL_FLAGS").unwrap_or_default();
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo has set no OUT_DIR")?);

    let mut command = Command::new(&compiler);
    command.args(["@kernels/sycl/flags", "-Ikernels/common", "kernels/sycl/interface.cpp"]);
    command.arg("--offload-compress");
    command.arg("-o").arg(out.join("kernels.so"));
    if let Some(folder) = runtime_folder(compiler.as_ref()) {
        command.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(folder);
    }
    command.args(extra_flags.to_string_lossy().split_whitespace());

    let name = compiler.display();
    let output = command.output().map_err(|error| {
        format!(
            "the feature `sycl` needs Intel's oneAPI compiler, but `{name}` doesn't start: \
             {error}. Put `icpx` on PATH, or name it in KVROPE_SYCL_CXX"
        )
    })?;
    let log = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        return Err(format!("`{name}` can't compile the SYCL kernels ({}):\n{log}", output.status));
    }
    log.lines().for_each(|line| println!("cargo::warning={line}"));
    Ok(())
}

/// The `lib` beside the compiler's `bin`, so that programs run without the toolchain's environment.
fn runtime_folder(compiler: &Path) -> Option<PathBuf> {
    let search = env::var_os("PATH").unwrap_or_default();
    let program = match compiler.components().count() {
        1 => env::split_paths(&search).map(|bin| bin.join(compiler)).find(|path| path.is_file())?,
        _ => compiler.to_owned(),
    };
    let program = program.canonicalize().ok()?;
    let mut folders = program.ancestors().map(|prefix| prefix.join("lib"));
    folders.find(|folder| folder.join("libsycl.so").exists())
}
