//! When the next kernel may start. The one here reads before its own wait, as llama.cpp's attention
//! does once its compiler has hoisted a load.

use std::ffi::c_void;
use std::ptr::null_mut;

use kvrope::cudarc019::cudarc::driver::{CudaContext, sys};
use kvrope::{AppendKv, Backend, DType, Device, cuda};

use crate::{Outcome, take_turn};

/// Copies the word at `from` to `to`, and only then waits for the kernel before it.
const HASTY: &std::ffi::CStr = c"
.version 7.8
.target sm_90
.address_size 64
.visible .entry hasty(.param .u64 from, .param .u64 to) {
    .reg .u64 address;
    .reg .u32 word;
    ld.param.u64 address, [from];
    ld.volatile.global.u32 word, [address];
    ld.param.u64 address, [to];
    st.volatile.global.u32 [address], word;
    griddepcontrol.wait;
    ret;
}";

/// Few enough that the whole grid is resident, and enough that it takes microseconds.
const TOKENS: u64 = 512;
const ROUNDS: u64 = 64;

/// Stores the keys 1, 2, 3 and so on, each followed by the hasty kernel, and counts its stale reads.
fn stale_reads(device: &Device, hasty: sys::CUfunction) -> kvrope::Result<usize> {
    let rounds =
        (1..=ROUNDS).flat_map(|round| std::iter::repeat_n(round as f32, 512 * TOKENS as usize));
    let keys = device.tensor(&Vec::from_iter(rounds), &[ROUNDS, TOKENS, 4, 128])?;
    let (cache, seen) =
        (device.zeros(DType::F32, &[TOKENS, 4, 128])?, device.zeros(DType::F32, &[ROUNDS])?);
    let slots = device.tensor(&Vec::from_iter(0..TOKENS as i32), &[TOKENS])?;
    let prepared = device.prepare(&AppendKv::new(&keys.narrow(0, 0, 1)?, &cache, &slots))?;
    let round = |round| {
        prepared.run(&AppendKv::new(&keys.narrow(0, round, 1)?, &cache, &slots))?;
        let last_word = cuda::address(cache.buffer())? + cache.buffer().len() - 4;
        launch_dependent(
            cuda::stream(device)?,
            hasty,
            [last_word, cuda::address(seen.buffer())? + 4 * round],
        );
        Ok(())
    };
    // A graph leaves no gaps between the kernels, in which they would finish anyway.
    // SAFETY: every operand outlives the graph, and the capture only launches.
    let mut graph = unsafe { cuda::Graph::capture(device, || (0..ROUNDS).try_for_each(round)) }?;
    graph.launch()?;
    Ok(seen
        .to_vec::<f32>()?
        .into_iter()
        .zip(1..)
        .filter(|&(seen, round)| seen != round as f32)
        .count())
}

fn launch_dependent(stream: *mut c_void, function: sys::CUfunction, mut addresses: [u64; 2]) {
    let mut dependent = sys::CUlaunchAttribute {
        id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        pad: [0; 4],
        value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
    };
    let config = sys::CUlaunchConfig {
        gridDimX: 1,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: 1,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: stream.cast(),
        attrs: &mut dependent,
        numAttrs: 1,
    };
    let mut parameters = addresses.each_mut().map(|address| std::ptr::from_mut(address).cast());
    // SAFETY: those are the kernel's parameters, and both name a word of a live buffer.
    unsafe { sys::cuLaunchKernelEx(&config, function, parameters.as_mut_ptr(), null_mut()) }
        .result()
        .unwrap();
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_kernel_that_reads_before_its_wait_sees_the_stores_unless_release_is_early() -> Outcome {
    let _turn = take_turn();
    let device = Device::open(Backend::Cuda)?;
    let context = CudaContext::new(0)?;
    if context.compute_capability()? < (9, 0) {
        return Ok(());
    }
    let (mut module, mut hasty) = (null_mut(), null_mut());
    // SAFETY: the context is current, the texts are C strings, and the pointers are to locals.
    unsafe {
        sys::cuModuleLoadData(&mut module, HASTY.as_ptr().cast()).result()?;
        sys::cuModuleGetFunction(&mut hasty, module, c"hasty".as_ptr()).result()?;
    }
    for dependent in [false, true] {
        cuda::set_dependent_launch(&device, dependent)?;
        assert_eq!(stale_reads(&device, hasty)?, 0, "dependent launch: {dependent}");
    }
    cuda::set_early_release(&device, true)?;
    assert_ne!(stale_reads(&device, hasty)?, 0, "this kernel isn't hasty enough to show anything");
    Ok(())
}
