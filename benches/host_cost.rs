//! What one call costs the host on CUDA, beside the launch of an empty kernel.
#![expect(unsafe_code, reason = "the baseline is a raw launch")]

use std::error::Error;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use criterion::Criterion;
use kvrope::cudarc019::cudarc::driver::{CudaContext, result};
use kvrope::{AppendKv, Backend, DType, Device, Rope, RopeMode, cudarc019};

const EMPTY_KERNEL: &std::ffi::CStr =
    c".version 7.0\n.target sm_50\n.address_size 64\n.entry empty(.param .u64 p) { ret; }";

/// Few enough that the driver's queue never fills, which would make the host wait for the GPU.
const BATCH: u64 = 200;

fn host_time(device: &Device, calls: u64, call: &dyn Fn()) -> Duration {
    let batch = |first: u64| {
        device.synchronize().unwrap();
        let start = Instant::now();
        (first..calls.min(first + BATCH)).for_each(|_| call());
        start.elapsed()
    };
    (0..calls).step_by(BATCH as usize).map(batch).sum()
}

fn main() -> Result<(), Box<dyn Error>> {
    Device::open(Backend::Cuda)?;
    let stream = CudaContext::new(0)?.new_stream()?;
    let device = cudarc019::adopt_stream(&stream)?;
    // SAFETY: the image is PTX that ends in a zero, and the module is never unloaded.
    let empty = unsafe {
        let module = result::module::load_data(EMPTY_KERNEL.as_ptr().cast())?;
        result::module::get_function(module, c"empty".into())?
    };
    let bare_launch = || {
        let mut pointer: *mut u8 = null_mut();
        let mut parameters = [(&raw mut pointer).cast()];
        let (grid, block) = ((6, 1, 1), (128, 1, 1));
        // SAFETY: the kernel takes one pointer, and doesn't use it.
        unsafe {
            result::launch_kernel(empty, grid, block, 0, stream.cu_stream(), &mut parameters)
        }
        .unwrap();
    };

    // One decoded token of a Llama 3 8B layer, with Q, K and V packed and Q rotated in place.
    let qkv = device.zeros(DType::Bf16, &[1, 48, 128])?;
    let (q, k, v) = (qkv.narrow(1, 0, 32)?, qkv.narrow(1, 32, 8)?, qkv.narrow(1, 40, 8)?);
    let cache = || device.zeros(DType::Bf16, &[4096, 8, 128]);
    let (k_cache, v_cache, at) = (cache()?, cache()?, device.tensor(&[7], &[1])?);
    let rope = device.rope(&Rope::new(RopeMode::Neox, 128, 500_000.0))?;
    let layer =
        AppendKv::new(&k, &k_cache, &at).rope(&at, &rope).queries(&q, &q).values(&v, &v_cache);
    let prepared = device.prepare(&layer)?;
    let bound = prepared.bind(&layer)?;

    let calls: [(&str, &dyn Fn()); 4] = [
        ("bare launch", &bare_launch),
        ("Bound::launch", &|| bound.launch().unwrap()),
        ("Prepared::run", &|| prepared.run(&layer).unwrap()),
        ("Device::run", &|| device.run(&layer).unwrap()),
    ];
    let mut criterion = Criterion::default().configure_from_args();
    for (name, call) in calls {
        criterion.bench_function(name, |bencher| {
            bencher.iter_custom(|count| host_time(&device, count, call));
        });
    }
    criterion.final_summary();
    Ok(())
}
