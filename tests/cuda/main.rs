//! An engine's own CUDA streams, memory and graphs. These need an NVIDIA GPU, and so run only with
//! `cargo test --test cuda -- --include-ignored`.
#![expect(unsafe_code, reason = "raw handles and graphs are unsafe to adopt")]

mod release;
mod streams;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kvrope::cudarc019::cudarc::driver::{CudaContext, CudaStream, DevicePtr};
use kvrope::{
    AppendKv, Backend, Buffer, Cpy, DType, Device, Error, Layout, MoveKv, Rope, RopeMode,
    RopeTable, Tensor, cuda, cudarc019,
};

type Outcome = Result<(), Box<dyn std::error::Error>>;

const SLOTS: u64 = 8;
const HEAD: u64 = 64;
/// Each step's position and slot.
const STEPS: [(i32, i32); 4] = [(5, 2), (1_000_000, 7), (9, -1), (77, 0)];

/// Opening a stream or loading a kernel can wait for the whole context, which breaks another test's
/// capture, or its held stream.
fn take_turn() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

fn new_stream() -> Arc<CudaStream> {
    CudaContext::new(0).unwrap().new_stream().unwrap()
}

fn view<'m>(buffer: Buffer<'m>, dtype: DType, shape: &[u64]) -> Tensor<'m> {
    Tensor::new(buffer, Layout::contiguous(dtype, shape).unwrap()).unwrap()
}

/// One token's operands, which stay where they are from step to step.
struct Decoder {
    k: Tensor<'static>,
    cache: Tensor<'static>,
    position: Tensor<'static>,
    slot: Tensor<'static>,
    rope: RopeTable,
}

impl Decoder {
    fn new(device: &Device) -> kvrope::Result<Self> {
        let keys = Vec::from_iter((0..HEAD).map(|n| (n as f32).cos()));
        Ok(Self {
            k: device.tensor(&keys, &[1, 1, HEAD])?,
            cache: device.zeros(DType::F32, &[SLOTS, 1, HEAD])?,
            position: device.zeros(DType::I32, &[1])?,
            slot: device.zeros(DType::I32, &[1])?,
            rope: device.rope(&Rope::new(RopeMode::Neox, HEAD as u32, 1e4))?,
        })
    }

    fn op(&self) -> AppendKv<'_, 'static> {
        AppendKv::new(&self.k, &self.cache, &self.slot).rope(&self.position, &self.rope)
    }

    fn decode(&self, mut launch: impl FnMut() -> kvrope::Result<()>) -> kvrope::Result<Vec<f32>> {
        for (position, slot) in STEPS {
            self.position.buffer().write(0, &[position])?;
            self.slot.buffer().write(0, &[slot])?;
            launch()?;
        }
        self.cache.to_vec()
    }
}

fn assert_decoded(found: &[f32]) {
    let cpu = Device::reference();
    let reference = Decoder::new(&cpu).unwrap();
    let expected = reference.decode(|| cpu.run(&reference.op())).unwrap();
    let close = expected.iter().zip(found).filter(|(a, b)| (*a - *b).abs() <= 4e-6);
    assert_eq!(close.count(), expected.len(), "{found:?}");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_replay_sees_new_positions_and_slots() -> Outcome {
    let _turn = take_turn();
    let device = Device::open(Backend::Cuda)?;
    for dependent in [true, false] {
        cuda::set_dependent_launch(&device, dependent)?;
        let decoder = Decoder::new(&device)?;
        let prepared = device.prepare(&decoder.op())?;
        // SAFETY: the decoder outlives the graph, and the capture only launches.
        let mut graph = unsafe { cuda::Graph::capture(&device, || prepared.run(&decoder.op())) }?;
        assert!(decoder.cache.to_vec::<f32>()?.iter().all(|x| *x == 0.0), "capturing ran the call");
        assert_decoded(&decoder.decode(|| graph.launch())?);
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_captured_slide_reads_before_it_writes_in_every_replay() -> Outcome {
    let _turn = take_turn();
    const LEN: usize = 4096;
    let device = Device::open(Backend::Cuda)?;
    let values =
        |moved: usize| Vec::from_iter((0..LEN * 256).map(|n| ((n / 256 + moved) % LEN) as f32));
    let cache = device.tensor(&values(0), &[LEN as u64, 2, 128])?;
    let list = |by| {
        device.tensor(&Vec::from_iter((0..LEN).map(|n| ((n + by) % LEN) as i32)), &[LEN as u64])
    };
    let (from, to) = (list(1)?, list(0)?);
    let slide = MoveKv::slots(&cache, &from, &cache, &to);
    // The kernels are compiled by now, but the capture gets scratch of its own.
    device.run(&slide)?;
    // SAFETY: the operands outlive the graph, and the capture only launches.
    let mut graph = unsafe { cuda::Graph::capture(&device, || device.run(&slide)) }?;
    (0..3).try_for_each(|_| graph.launch())?;
    assert!(cache.to_vec::<f32>()? == values(4));
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_failed_capture_leaves_the_stream_usable() -> Outcome {
    let _turn = take_turn();
    let device = Device::open(Backend::Cuda)?;
    let decoder = Decoder::new(&device)?;
    let mismatched = || device.run(&Cpy::new(&decoder.k, &decoder.cache));
    // SAFETY: nothing is launched.
    let graph = unsafe { cuda::Graph::capture(&device, mismatched) };
    assert!(matches!(graph, Err(Error::Shape { .. })), "{graph:?}");
    // SAFETY: as above.
    let panics = || unsafe { cuda::Graph::capture(&device, || panic!("in the caller's code")) };
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).is_err());
    assert_decoded(&decoder.decode(|| device.run(&decoder.op()))?);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_prepared_call_allocates_nothing() -> Outcome {
    let _turn = take_turn();
    let device = Device::open(Backend::Cuda)?;
    let decoder = Decoder::new(&device)?;
    let prepared = device.prepare(&decoder.op())?;
    let bound = prepared.bind(&decoder.op())?;
    let heap = allocation_counter::measure(|| {
        prepared.run(&decoder.op()).unwrap();
        bound.launch().unwrap();
    });
    assert_eq!(heap.count_total, 0);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn slices_are_used_in_place_and_may_be_dropped_in_flight() -> Outcome {
    let _turn = take_turn();
    const LEN: u64 = 1 << 20;
    let stream = new_stream();
    let device = cudarc019::adopt_stream(&stream)?;
    let mut rows = stream.alloc_zeros::<i32>(16 * LEN as usize)?;
    for row in 0..16 {
        let values = stream.clone_htod(&vec![row as f32 + 1.5; LEN as usize])?;
        let src = view(cudarc019::borrow(&device, &values)?, DType::F32, &[LEN]);
        let dst = view(cudarc019::borrow_mut(&device, &mut rows)?, DType::I32, &[16, LEN]);
        device.run(&Cpy::new(&src, &dst.narrow(0, row, 1)?))?;
    }
    let expected = (1..=16).flat_map(|value| std::iter::repeat_n(value, LEN as usize));
    assert!(stream.clone_dtoh(&rows)?.into_iter().eq(expected));
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn views_are_lent_like_slices() -> Outcome {
    let _turn = take_turn();
    let stream = new_stream();
    let device = cudarc019::adopt_stream(&stream)?;
    let mut memory = stream.clone_htod(&[1.5_f32, -2.5, 0.0, 0.0, 9.0])?;
    {
        let (front, mut back) = memory.split_at_mut(2);
        let front = front.as_view();
        let src = view(cudarc019::borrow_view(&device, &front)?, DType::F32, &[2]);
        let dst = view(cudarc019::borrow_view_mut(&device, &mut back)?, DType::F32, &[2]);
        device.run(&Cpy::new(&src, &dst))?;
    }
    assert_eq!(stream.clone_dtoh(&memory)?, [1.5, -2.5, 1.5, -2.5, 9.0]);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_slice_is_refused_on_another_stream_and_as_a_shared_output() -> Outcome {
    let _turn = take_turn();
    let stream = new_stream();
    let device = cudarc019::adopt_stream(&stream)?;
    let foreign = stream.context().new_stream()?.alloc_zeros::<f32>(4)?;
    assert!(matches!(cudarc019::borrow(&device, &foreign), Err(Error::WrongDevice { .. })));
    let shared = stream.alloc_zeros::<f32>(4)?;
    let dst = view(cudarc019::borrow(&device, &shared)?, DType::F32, &[4]);
    let refusal = device.run(&Cpy::new(&device.zeros(DType::F32, &[4])?, &dst));
    assert!(matches!(refusal, Err(Error::ReadOnly { .. })), "{refusal:?}");
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_raw_stream_and_pointers_are_adopted() -> Outcome {
    let _turn = take_turn();
    let stream = new_stream();
    let memory = stream.clone_htod(&[1.5_f32, -2.5, 0.0, 0.0])?;
    let (address, _in_use) = memory.device_ptr(&stream);
    // SAFETY: the stream and the memory outlive the device, and nothing else uses them meanwhile.
    let (device, buffer) = unsafe {
        let device = cuda::adopt_stream(stream.cu_stream().cast())?;
        (device.clone(), cuda::adopt_memory(&device, address, 16)?)
    };
    assert_eq!(
        (cuda::stream(&device)?, cuda::address(&buffer)?),
        (stream.cu_stream().cast(), address)
    );
    let halves = view(buffer, DType::F32, &[2, 2]);
    device.run(&Cpy::new(&halves.narrow(0, 0, 1)?, &halves.narrow(0, 1, 1)?))?;
    assert_eq!(stream.clone_dtoh(&memory)?, [1.5, -2.5, 1.5, -2.5]);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn each_rank_works_on_a_stream_and_thread_of_its_own() {
    let _turn = take_turn();
    let streams = [(); 4].map(|()| new_stream());
    std::thread::scope(|scope| {
        for stream in &streams {
            scope.spawn(|| {
                let device = cudarc019::adopt_stream(stream).unwrap();
                let decoder = Decoder::new(&device).unwrap();
                assert_decoded(&decoder.decode(|| device.run(&decoder.op())).unwrap());
            });
        }
    });
}

#[test]
fn other_back_ends_have_no_cuda_handles() {
    let cpu = Device::cpu();
    assert!(matches!(cuda::stream(&cpu), Err(Error::WrongBackend { .. })));
    assert!(matches!(cuda::address(&cpu.allocate(4).unwrap()), Err(Error::WrongBackend { .. })));
}

#[test]
fn a_placeholder_has_no_address() {
    let placeholder = Device::cpu().placeholder_for(Layout::contiguous(DType::F32, &[1]).unwrap());
    let address = cuda::address(placeholder.buffer());
    assert!(matches!(address, Err(Error::Placeholder { .. })), "{address:?}");
}
