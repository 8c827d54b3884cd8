//! One device on many streams, and what opening one leaves alone.

use std::ptr::null_mut;
use std::time::Duration;

use kvrope::cudarc019::cudarc::driver::{CudaContext, sys};
use kvrope::{Attend, Backend, DType, Device, Error, cuda};

use crate::{Decoder, Outcome, assert_decoded, new_stream, take_turn};

const THIS_THREAD: sys::CUstreamCaptureMode =
    sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
const FLAGS: sys::CUgraphInstantiate_flags =
    sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_first_call_on_a_new_stream_can_be_captured() -> Outcome {
    let _turn = take_turn();
    let device = Device::open(Backend::Cuda)?;
    let decoder = Decoder::new(&device)?;
    let prepared = device.prepare(&decoder.op())?;
    let kernels = device.kernel_count();
    for theirs in (0..2).map(|_| new_stream()) {
        decoder.cache.write(&[0.0_f32; 512])?;
        theirs.begin_capture(THIS_THREAD)?;
        let heap = allocation_counter::measure(|| {
            // SAFETY: the stream and the decoder outlive the graph, and each replay is waited for.
            let stream =
                unsafe { cuda::borrow_stream(&device, theirs.cu_stream().cast()) }.unwrap();
            prepared.run_on(&stream, &decoder.op()).unwrap();
        });
        let graph = theirs.end_capture(FLAGS)?.unwrap();
        assert_eq!((heap.count_total, device.kernel_count()), (0, kernels));
        assert!(
            decoder.cache.to_vec::<f32>()?.iter().all(|x| *x == 0.0),
            "it ran on another stream"
        );
        assert_decoded(&decoder.decode(|| {
            graph.launch().and_then(|()| theirs.synchronize()).unwrap();
            Ok(())
        })?);
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_fault_on_a_lent_stream_is_the_devices() -> Outcome {
    let _turn = take_turn();
    let (device, theirs) = (Device::open(Backend::Cuda)?, new_stream());
    let decoder = Decoder::new(&device)?;
    decoder.slot.write(&[99])?;
    // SAFETY: the stream and the decoder outlive the launch, which is waited for.
    let stream = unsafe { cuda::borrow_stream(&device, theirs.cu_stream().cast()) }?;
    stream.run(&decoder.op())?;
    assert_eq!((stream.take_row_fault()?, device.take_row_fault()?), (true, false));

    // The engine does its own waiting, and looks during its next capture.
    stream.run(&decoder.op())?;
    theirs.synchronize()?;
    theirs.begin_capture(THIS_THREAD)?;
    let checks = [(); 2].map(|()| device.check_row_fault());
    stream.run(&decoder.op())?;
    theirs.end_capture(FLAGS)?.unwrap().launch()?;
    assert!(matches!(checks, [Err(Error::RowFault), Ok(())]), "{checks:?}");
    assert!(matches!(stream.synchronize(), Err(Error::RowFault)), "a replay lost its fault");
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn an_enqueued_write_returns_while_the_stream_is_busy() -> Outcome {
    let _turn = take_turn();
    static GATE: std::sync::Barrier = std::sync::Barrier::new(2);
    extern "C" fn hold(_: *mut std::ffi::c_void) {
        GATE.wait();
    }
    let device = Device::open(Backend::Cuda)?;
    let slots = device.zeros(DType::I32, &[4096])?;
    CudaContext::new(0)?.bind_to_thread()?;
    // SAFETY: the stream is alive, and the function calls no CUDA.
    unsafe { sys::cuLaunchHostFunc(cuda::stream(&device)?.cast(), Some(hold), null_mut()) }
        .result()?;
    let (sender, written) = std::sync::mpsc::channel();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| sender.send(slots.enqueue_write(&[7; 4096])));
        let outcome = written.recv_timeout(Duration::from_secs(20));
        GATE.wait();
        outcome
    });
    outcome??;
    assert_eq!(slots.to_vec::<i32>()?, [7; 4096]);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn opening_leaves_the_threads_context_and_a_blocking_streams_capture_alone() -> Outcome {
    let _turn = take_turn();
    let _keeps_the_context = Device::open(Backend::Cuda)?;
    let (mut stream, mut graph) = (null_mut(), null_mut());
    let open_elsewhere = || {
        let (device, mut current) = (Device::open(Backend::Cuda).unwrap(), null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuCtxGetCurrent(&mut current) }.result().unwrap();
        (device, current.is_null())
    };
    CudaContext::new(0)?.bind_to_thread()?;
    // SAFETY: the pointers are to locals, and neither handle is used after it is destroyed.
    unsafe {
        // Any use of the null stream ends the capture of a stream with these flags.
        sys::cuStreamCreate(&mut stream, 0).result()?;
        sys::cuStreamBeginCapture_v2(stream, THIS_THREAD).result()?;
        let (_device, has_no_context) = std::thread::spawn(open_elsewhere).join().unwrap();
        sys::cuStreamEndCapture(stream, &mut graph).result()?;
        sys::cuGraphDestroy(graph).result()?;
        sys::cuStreamDestroy_v2(stream).result()?;
        assert!(has_no_context);
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn attention_on_many_streams_and_in_graphs_shares_no_scratch() -> Outcome {
    let _turn = take_turn();
    const ENTRIES: u64 = 1 << 16;
    let device = Device::open(Backend::Cuda)?;
    let values = Vec::from_iter((0..ENTRIES * 64).map(|n| (n as f32).sin()));
    let cache = device.tensor(&values, &[1, ENTRIES, 1, 64])?;
    let mut requests = Vec::new();
    for number in 0..40 {
        let q = device.tensor(&values[number..][..64], &[1, 1, 64])?;
        let out = device.zeros(DType::F32, &[1, 1, 64])?;
        device.run(&Attend::new(&q, &cache, &cache, &out))?;
        let expected = out.to_vec::<f32>()?;
        out.write(&[0.0_f32; 64])?;
        requests.push((new_stream(), q, out, expected));
    }
    let mut graphs = Vec::new();
    for (number, (theirs, q, out, _)) in requests.iter().enumerate().cycle().take(120) {
        // SAFETY: each stream is waited for before it or an operand is dropped.
        let stream = unsafe { cuda::borrow_stream(&device, theirs.cu_stream().cast()) }?;
        let is_captured = number % 4 == 0;
        if is_captured {
            theirs.begin_capture(THIS_THREAD)?;
        }
        stream.run(&Attend::new(q, &cache, &cache, out))?;
        if is_captured {
            graphs.push(theirs.end_capture(FLAGS)?.unwrap());
            graphs.last().unwrap().launch()?;
        }
    }
    for (theirs, _, out, expected) in &requests {
        theirs.synchronize()?;
        assert_eq!(&out.to_vec::<f32>()?, expected);
    }
    Ok(())
}
