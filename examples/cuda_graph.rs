//! Captures a layer's write in an engine's own CUDA graph, and replays it for each token.
#![expect(unsafe_code, reason = "a graph doesn't keep its operands alive")]

use std::error::Error;

use kvrope::cudarc019::cudarc::driver::CudaContext;
use kvrope::cudarc019::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use kvrope::{AppendKv, Backend, DType, Device, Layout, Rope, RopeMode, Tensor, cudarc019};

const TOKENS: u64 = 4;
const HEAD: u64 = 64;

fn main() -> Result<(), Box<dyn Error>> {
    // cudarc panics without a driver, where this gives the reason.
    Device::open(Backend::Cuda)?;

    // The engine's side: a stream, and memory on it.
    let context = CudaContext::new(0)?;
    // SAFETY: there is only one stream, so no slice is used on two.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    let keys = stream.clone_htod(&[1.0_f32; HEAD as usize])?;
    let mut step = stream.alloc_zeros::<i32>(1)?;
    let mut cache = stream.alloc_zeros::<f32>((TOKENS * HEAD) as usize)?;

    let device = cudarc019::adopt_stream(&stream)?;
    let rope = device.rope(&Rope::new(RopeMode::Neox, HEAD as u32, 10_000.0))?;
    let graph = {
        let view = |buffer, dtype, shape| Tensor::new(buffer, Layout::contiguous(dtype, shape)?);
        let k = view(cudarc019::borrow(&device, &keys)?, DType::F32, &[1, 1, HEAD])?;
        let at = view(cudarc019::borrow(&device, &step)?, DType::I32, &[1])?;
        let slots = cudarc019::borrow_mut(&device, &mut cache)?;
        let k_cache = view(slots, DType::F32, &[TOKENS, 1, HEAD])?;
        let layer = AppendKv::new(&k, &k_cache, &at).rope(&at, &rope);

        // Compile first. The slices and `rope` outlive the graph, as a replay needs.
        let prepared = device.prepare(&layer)?;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        prepared.run(&layer)?;
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        stream.end_capture(flags)?.ok_or("nothing was captured")?
    };

    for token in 0..TOKENS as i32 {
        stream.memcpy_htod(&[token], &mut step)?;
        graph.launch()?;
    }
    for (slot, key) in stream.clone_dtoh(&cache)?.chunks(HEAD as usize).enumerate() {
        println!("slot {slot} starts {:?}", &key[..2]);
    }
    Ok(())
}
