//! What the planner asks of a driver, seen without a GPU.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

use super::Driver;
use super::recorder::{Event, Recorder, suite_kernels};
use crate::backend::StreamId;
use crate::conformance::Launch::{Bound, Direct};
use crate::plan::native::Kernel;
use crate::{
    AppendKv, Attend, Cpy, DType, Device, Fallback, MoveKv, Result, Rope, RopeMode, Stages, Stream,
    Tensor,
};

#[test]
fn the_suite_reaches_every_variant_and_a_fused_call_is_one_launch() {
    let mut reached = BTreeSet::new();
    for (recipe, [direct, bound]) in suite_kernels([Direct, Bound]) {
        let name = recipe.name();
        assert_eq!(direct, bound, "{name} falls back to another kernel once it is prepared");
        let is_fused = ["rope", "append_kv", "shift"].iter().any(|op| name.starts_with(op))
            && (!name.contains("-listing") || name.contains("-disjoint"));
        assert!(!is_fused || direct.len() <= 1, "{name} takes {} launches", direct.len());
        for kernel in direct {
            let words = kernel.to_string();
            reached.extend(words.split(' ').map(|word| format!("{} {word}", kernel.family())));
        }
    }
    for (family, features) in [
        ("copy", "width=1 width=4 width=8"),
        ("transpose", "width=1 width=4"),
        ("heads", "width=4 width=8 partner=none partner=adjacent partner=own"),
        ("heads", "partner=shuffled partner=shared parts=2 parts=4"),
        ("heads", "abreast=0 abreast=1 abreast=2 abreast=4 abreast=8"),
        ("strided", "chunks=1 chunks=8"),
    ] {
        for feature in features.split(' ') {
            assert!(reached.contains(&format!("{family} {feature}")), "no {family} {feature}");
        }
    }
}

/// Gives `body` a layer's write of `tokens` tokens from packed Q, K and V.
fn with_layer<T>(
    device: &Device,
    tokens: u64,
    body: impl FnOnce(&AppendKv<'_, 'static>) -> Result<T>,
) -> Result<T> {
    let qkv = device.zeros(DType::Bf16, &[tokens, 48, 128])?;
    let (q, k, v) = (qkv.narrow(1, 0, 32)?, qkv.narrow(1, 32, 8)?, qkv.narrow(1, 40, 8)?);
    let pages = device.zeros(DType::Q8_0, &[2, 16, 8, 128])?;
    let (k_cache, v_cache) = (pages.narrow(0, 0, 1)?, pages.narrow(0, 1, 1)?);
    let (at, weight) = (device.zeros(DType::I32, &[tokens])?, device.zeros(DType::F32, &[128])?);
    let rope = device.rope(&Rope::new(RopeMode::Neox, 128, 1e4))?;
    let stages = Stages::new().norm(1e-6).norm_weight(&weight).hadamard(64);
    let op = AppendKv::new(&k, &k_cache, &at).rope(&at, &rope).key_stages(stages);
    body(&op.queries(&q, &q).values(&v, &v_cache))
}

#[test]
fn a_prepared_call_is_one_launch_and_nothing_else() -> Result<()> {
    let (device, recorder) = Recorder::open();
    let prepared = with_layer(&device, 1, |op| device.prepare(op))?;
    for tokens in [1, 7, 512, 70_000] {
        with_layer(&device, tokens, |op| {
            let bound = prepared.bind(op)?;
            recorder.events().clear();
            let heap = allocation_counter::measure(|| {
                prepared.run(op).unwrap();
                bound.launch().unwrap();
            });
            assert_eq!(heap.count_total, 0, "{tokens} tokens");
            let events = recorder.events().clone();
            let is_tuned = |event: &Event| matches!(event, Event::Launch(_, Kernel::Heads(_)));
            assert!(events.len() == 2 && events.iter().all(is_tuned), "{events:?}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn the_first_call_on_another_stream_is_one_launch_and_nothing_else() -> Result<()> {
    let (device, recorder) = Recorder::open();
    with_layer(&device, 1, |op| {
        let prepared = device.prepare(op)?;
        let (bound, lent) = (prepared.bind(op)?, StreamId::Lent(7));
        recorder.events().clear();
        let heap = allocation_counter::measure(|| {
            let stream = Stream::new(&device, lent);
            prepared.run_on(&stream, op).unwrap();
            bound.launch_on(&stream).unwrap();
            stream.run(op).unwrap();
        });
        assert_eq!(heap.count_total, 0);
        let events = recorder.events().clone();
        let is_there = |event: &Event| matches!(event, Event::Launch(stream, _) if *stream == lent);
        assert!(events.len() == 3 && events.iter().all(is_there), "{events:?}");
        Ok(())
    })
}

#[test]
fn a_check_asks_nothing_of_the_driver_and_an_enqueued_write_does_not_wait() -> Result<()> {
    let (device, recorder) = Recorder::open();
    with_layer(&device, 5, |op| {
        recorder.events().clear();
        device.check(op)?;
        assert_eq!(*recorder.events(), []);
        Ok(())
    })?;
    let slots = device.zeros(DType::I32, &[4])?;
    recorder.events().clear();
    slots.narrow(0, 1, 2)?.enqueue_write(&[5, 6])?;
    assert_eq!(*recorder.events(), [Event::Transfer]);
    Ok(())
}

#[test]
fn a_prepared_move_within_a_cache_only_launches_however_long_its_lists_get() -> Result<()> {
    let (device, recorder) = Recorder::open();
    let (cache, slots) =
        (device.zeros(DType::F16, &[1 << 16, 16, 128])?, device.zeros(DType::I32, &[1 << 16])?);
    let one = slots.narrow(0, 0, 1)?;
    let prepared = device.prepare(&MoveKv::slots(&cache, &one, &cache, &one))?;
    // The whole list takes 256 MiB, which are eight slices.
    for (list, disjoint, launches) in [(&one, false, 2), (&slots, false, 16), (&slots, true, 1)] {
        recorder.events().clear();
        prepared.run(&MoveKv::slots(&cache, list, &cache, list).disjoint(disjoint))?;
        let events = recorder.events().clone();
        let is_tuned =
            |event: &Event| matches!(event, Event::Launch(_, kernel) if !kernel.is_general());
        assert!(events.len() == launches && events.iter().all(is_tuned), "{events:?}");
    }
    Ok(())
}

#[test]
fn a_row_fault_is_seen_with_no_copy_and_no_wait() {
    let (device, recorder) = Recorder::open();
    recorder.row_fault().store(1, Relaxed);
    assert_eq!([(); 2].map(|()| device.check_row_fault()), [Err(crate::Error::RowFault), Ok(())]);
    assert_eq!(*recorder.events(), []);
}

#[test]
fn a_check_knows_the_planners_limits() -> Result<()> {
    let (device, _) = Recorder::open();
    let tensor = |dtype, shape: &[u64]| {
        crate::Layout::contiguous(dtype, shape).map(|l| device.placeholder_for(l))
    };
    let (k, at) = (tensor(DType::F16, &[1, 2, 64])?, tensor(DType::I64, &[1])?);
    let head_major = |pages| tensor(DType::F16, &[pages, 2, 16, 64])?.permute(&[0, 2, 1, 3]);
    device.check(&AppendKv::new(&k, &head_major(1 << 26)?, &at))?;
    let refusal = device.check(&AppendKv::new(&k, &head_major(1 << 27)?, &at));
    assert!(matches!(refusal, Err(crate::Error::Limit { .. })), "{refusal:?}");
    Ok(())
}

#[test]
fn copies_get_the_widest_kernel_that_their_layout_allows() -> Result<()> {
    let (device, recorder) = Recorder::open();
    let planned = |src: &Tensor<'static>, dtype| {
        device.run(&Cpy::new(src, &device.zeros(dtype, src.shape())?))?;
        Ok::<_, crate::Error>(Vec::from_iter(recorder.take_kernels().iter().map(Kernel::to_string)))
    };
    let matrix = device.zeros(DType::F32, &[512, 512])?;
    assert_eq!(planned(&matrix, DType::F32)?, ["copy width=4 u32->u32"]);
    assert_eq!(planned(&matrix, DType::Q4_0)?, ["copy width=8 f32->q4_0"]);
    assert_eq!(planned(&matrix.narrow(1, 4, 64)?, DType::F16)?, ["copy width=4 f32->f16"]);
    assert_eq!(planned(&matrix.narrow(1, 1, 64)?, DType::F16)?, ["copy width=1 f32->f16"]);
    assert_eq!(planned(&matrix.permute(&[1, 0])?, DType::F16)?, ["transpose width=4 f32->f16"]);
    let ragged = matrix.reshape(&[512 * 512])?.narrow(0, 0, 100_001)?;
    assert_eq!(planned(&ragged, DType::F16)?, ["copy width=4 f32->f16", "copy width=1 f32->f16"]);
    Ok(())
}

#[test]
fn a_general_kernel_comes_with_its_reason() -> Result<()> {
    let (device, _) = Recorder::open();
    let fallback = |src: &Tensor<'static>| {
        let dst = device.zeros(DType::F16, src.shape())?;
        device.prepare(&Cpy::new(src, &dst))?.fallback(&Cpy::new(src, &dst))
    };
    let wide = device.zeros(DType::F32, &[4, 64, 2])?;
    assert_eq!(fallback(&wide)?, None);
    let spaced = wide.narrow(2, 0, 1)?.reshape(&[4, 64])?;
    assert_eq!(fallback(&spaced)?, Some(Fallback::Strided { operand: "src" }));
    let odd = wide.reshape(&[4, 128])?.narrow(1, 1, 7)?;
    assert_eq!(fallback(&odd)?, Some(Fallback::Misaligned { operand: "src", alignment: 4 }));
    Ok(())
}

#[test]
fn streams_that_come_and_go_reuse_scratch_once_their_work_is_done() -> Result<()> {
    let (device, recorder) = Recorder::open();
    let (q, out) = (device.zeros(DType::F32, &[1, 1, 64])?, device.zeros(DType::F32, &[1, 1, 64])?);
    let cache = device.zeros(DType::F16, &[1, 4096, 1, 64])?;
    let allocations = |streams: std::ops::Range<usize>| -> Result<usize> {
        recorder.events().clear();
        for stream in streams.map(|handle| Stream::new(&device, StreamId::Lent(handle))) {
            stream.run(&Attend::new(&q, &cache, &cache, &out))?;
        }
        Ok(recorder.events().iter().filter(|event| **event == Event::Memory).count())
    };
    assert!(allocations(0..100)? < 20);
    assert_eq!(allocations(100..200)?, 0);
    recorder.is_busy.store(true, Relaxed);
    assert_eq!(allocations(200..210)?, 10);
    Ok(())
}
