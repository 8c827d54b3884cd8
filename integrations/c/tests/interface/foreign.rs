//! The caller's own stream and pointers.

use std::ffi::c_void;
use std::ptr::null_mut;

use kvrope::DType::{F32, I32};
use kvrope::{Backend, RopeMode};
use kvrope_c::*;

use crate::operations::op;
use crate::scene::{dense, kind, made, number, plain_rope, sized, succeeds};

/// `stream_of` gives the stream of a device that stands in for the engine.
fn runs_on_the_callers_stream(
    backend: Backend,
    stream_of: fn(&kvrope::Device) -> kvrope::Result<*mut c_void>,
) {
    let engine = kvrope::Device::open(backend).unwrap();
    let (stream, backend) = (stream_of(&engine).unwrap(), number(Backend::ALL, backend));
    let device = made(|out| unsafe { kvrope_device_adopt(backend, stream, out) });
    let buffer = made(|out| unsafe { kvrope_buffer_allocate(device, 64, out) });
    let data = made(|out| unsafe { kvrope_buffer_address(buffer, out) });
    let rope = Rope { attn_factor: 2.0, ..plain_rope(RopeMode::Neox, 2) };
    let table = made(|out| unsafe { kvrope_table_create(device, &rope, out) });

    // Two keys, two positions of 0, two rows of which one is past the end, and a cache.
    let mut words = [1.0_f32, 2.0, 3.0, 4.0].map(f32::to_bits).to_vec();
    words.extend([0, 0, 1, 2, 0, 0, 0, 0]);
    let at = |offset, dtype, shape: &[u64]| Tensor { data, offset, ..dense(dtype, shape) };
    let [k, k_cache] = [0, 32].map(|offset| at(offset, F32, &[2, 1, 2]));
    let [positions, rows] = [16, 24].map(|offset| at(offset, I32, &[2]));
    let op =
        op!(AppendKv(), k: &k, k_cache: &k_cache, positions: &positions, rows: &rows, rope: table);
    let prepared = made(|out| unsafe { kvrope_prepare(device, &op, out) });
    let mut fault = 0;
    unsafe {
        succeeds(kvrope_buffer_write(buffer, 0, words.as_ptr().cast(), 48));
        let run = || succeeds(kvrope_prepared_run(prepared, &op, stream));
        run();
        assert_eq!(allocation_counter::measure(run).count_total, 0);
        succeeds(kvrope_take_row_fault(device, stream, &mut fault));
        succeeds(kvrope_buffer_read(buffer, 0, words.as_mut_ptr().cast(), 48));
        assert_eq!(kvrope_device_adopt(backend, OWN_STREAM, &mut null_mut()), ERROR_ARGUMENT);
    }
    assert_eq!((fault, &words[8..]), (1, &[0.0_f32, 0.0, 2.0, 4.0].map(f32::to_bits)[..]));
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda() {
    runs_on_the_callers_stream(Backend::Cuda, kvrope::cuda::stream);
}

#[cfg(feature = "sycl")]
#[test]
fn sycl() {
    runs_on_the_callers_stream(Backend::Sycl, kvrope::sycl::queue);
}
