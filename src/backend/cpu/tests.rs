//! What `kvrope check` can't reach: the portable kernels on a processor that has better, threads and
//! streaming on small cases, and what a call asks of the allocator and the pool.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fearless_simd::Fallback;
use half::f16;
use pollster::block_on;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::Cpu;
use super::kernels::{self, Kernels};
use super::threads::Sharing;
use crate::backend::host;
use crate::{
    AppendKv, Cache, CacheLayout, Cpy, DType, Device, Format, Layout, Preset, Result, Rope,
    RopeMode, Stages, Tensor, conformance,
};

fn pool(threads: usize) -> ThreadPool {
    ThreadPoolBuilder::new().num_threads(threads).build().unwrap()
}

/// It treats every job as a large one: cut into as many parts as it can, and streamed.
fn eager(kernels: Box<dyn Kernels>) -> Device {
    let sharing = Sharing { least_part: 16, beyond_caches: 0 };
    Device::new(host::open(Cpu { kernels, sharing }))
}

/// It streams every job, and cuts none.
fn unshared(kernels: Box<dyn Kernels>) -> Device {
    let sharing = Sharing { least_part: 1 << 40, beyond_caches: 0 };
    Device::new(host::open(Cpu { kernels, sharing }))
}

fn portable() -> Device {
    eager(Box::new(Fallback::new()))
}

#[test]
fn the_suites_small_cases_pass_when_treated_as_large_on_three_threads() {
    let mut recipes = conformance::suite(1);
    let bytes = |case: conformance::Case| case.buffers.values().map(|b| b.0.len()).sum::<usize>();
    recipes.retain(|recipe| bytes(recipe.draft()) < 32 << 10);
    assert!(recipes.len() > 400, "only {} are small", recipes.len());
    pool(3).install(|| {
        for recipe in recipes {
            for device in [portable(), eager(kernels::best())] {
                let verdict = block_on(recipe.check(&device));
                assert_eq!(verdict, Ok(()), "{} on {}", recipe.name(), device.info());
            }
        }
    });
}

#[test]
fn f16_is_exact_at_every_value_and_every_tie() -> Result<()> {
    let all = Vec::from_iter((0..0x7c00).map(f16::from_bits).chain([f16::INFINITY]));
    let ties = all.windows(2).map(|pair| (pair[0].to_f32() + pair[1].to_f32().min(65536.0)) / 2.0);
    let near = Vec::from_iter(ties.flat_map(|tie| [tie.next_down(), -tie, tie.next_up()]));
    for device in [portable(), Device::cpu()] {
        let wide = device.zeros(DType::F32, &[all.len() as u64])?;
        device.run(&Cpy::new(&device.tensor(&all, wide.shape())?, &wide))?;
        assert!(wide.to_vec::<f32>()?.into_iter().eq(all.iter().map(|x| x.to_f32())));
        let narrow = device.zeros(DType::F16, &[near.len() as u64])?;
        device.run(&Cpy::new(&device.tensor(&near, narrow.shape())?, &narrow))?;
        assert!(narrow.to_vec::<f16>()?.into_iter().eq(near.iter().map(|&x| f16::from_f32(x))));
    }
    Ok(())
}

/// Keys and values of `[pages, page_size, H, D]` in each kind of layout.
fn caches(
    device: &Device,
    shape @ [pages, page_size, heads, size]: [u64; 4],
) -> Result<Vec<Cache<'static>>> {
    let zeros = |layout: Layout| Tensor::new(device.allocate(layout.required_bytes())?, layout);
    let head_major =
        |format: Format| CacheLayout::new(format, shape).head_major(true).zeros(device);
    let mut caches = vec![
        Cache::zeros(device, Format::new(DType::Q4_0).hadamard(32), shape)?,
        head_major(DType::Q8_0.into())?,
        head_major(Preset::NvFp4.into())?,
    ];
    for preset in [Preset::Fp8PerHead, Preset::MxFp4] {
        let bytes =
            device.zeros(DType::U8, &[pages, preset.page_bytes(page_size, heads, size)?])?;
        caches.push(preset.caches(&bytes, page_size, heads, size)?);
    }
    for dtype in [DType::F32, DType::Bf16, DType::F8E4M3] {
        let run = 16 / dtype.block_bytes();
        let keys = zeros(Layout::key_pages(dtype, [pages, heads, size / run, page_size, run])?)?;
        let columns = Layout::contiguous(dtype, &[heads, size, pages, page_size])?;
        caches.push(Cache::over(dtype, keys, zeros(columns.permute(&[2, 3, 0, 1])?)?)?);
    }
    let scales = Vec::from_iter((1..=heads).map(|head| 0.01 * head as f32));
    let scaled =
        || device.zeros(DType::I8, &shape)?.with_static_scales(&device.tensor(&scales, &[heads])?);
    caches.push(Cache::over(DType::I8, scaled()?, scaled()?)?);
    Ok(caches)
}

#[test]
fn many_tokens_get_the_bytes_that_each_gets_alone() -> Result<()> {
    // A long run, padding, scattered slots, and a run that starts inside a page.
    let slots = (0..150).chain([-1]).chain((0..30).map(|n| 300 + n * 7 % 30)).chain(203..250);
    let slots = Vec::from_iter(slots);
    let (tokens, mut random) = (slots.len() as u64, fastrand::Rng::with_seed(1));
    for (device, heads, size) in [
        (Device::cpu(), 1, 64),
        (unshared(kernels::best()), 5, 96),
        (Device::cpu(), 9, 128),
        (unshared(Box::new(Fallback::new())), 2, 32),
    ] {
        let shape = [tokens, heads, size];
        let values = Vec::from_iter((0..tokens * heads * size).map(|_| random.f32() - 0.5));
        let (input, slots) = (device.tensor(&values, &shape)?, device.tensor(&slots, &[tokens])?);
        let rope = device.rope(&Rope::new(RopeMode::Neox, 20, 1e4))?;
        let outcome = |cache: &Cache<'static>, at_a_time: u64| -> Result<Vec<Vec<u8>>> {
            let outputs = [device.zeros(DType::Bf16, &shape)?, device.zeros(DType::F32, &shape)?];
            for first in (0..tokens).step_by(at_a_time as usize) {
                let part = |all: &Tensor<'static>| all.narrow(0, first, at_a_time);
                let (input, slots) = (part(&input)?, part(&slots)?);
                device.run(&cache.append(&input, &input, &slots)?.rope(&slots, &rope))?;
                device.run(&cache.read_slots(
                    &slots,
                    &part(&outputs[0])?,
                    &part(&outputs[1])?,
                )?)?;
            }
            let written = outputs.iter().chain([&cache.k]).chain(&cache.v).map(Tensor::buffer);
            written.map(|buffer| buffer.read(0, buffer.len())).collect()
        };
        let pages = [12, 32, heads, size];
        for (n, (a, b)) in caches(&device, pages)?.iter().zip(&caches(&device, pages)?).enumerate()
        {
            let (together, alone) = (outcome(a, tokens)?, outcome(b, 1)?);
            assert!(together.iter().all(|bytes| bytes.iter().any(|&byte| byte != 0)));
            assert!(together == alone, "cache {n} differs with {heads} heads of {size}");
        }
    }
    Ok(())
}

#[test]
fn only_a_large_job_goes_to_the_pool_and_then_to_the_current_one() {
    let (sharing, own) = (Sharing::default(), pool(2));
    let parts = |bytes| {
        let parts = Mutex::new(Vec::new());
        let is_own = || own.current_thread_index().is_some();
        sharing.run(1000, bytes, &|part| parts.lock().unwrap().push((part, is_own())));
        parts.into_inner().unwrap()
    };
    assert_eq!(parts(1 << 20), [(0..1000, false)]);
    assert_eq!(own.install(|| parts(64 << 10)), [(0..1000, true)]);
    let mut large = own.install(|| parts(1 << 20));
    large.sort_by_key(|(part, _)| part.start);
    assert!(large.len() > 1 && large.iter().all(|&(_, is_own)| is_own));
    assert!(large.into_iter().flat_map(|(part, _)| part).eq(0..1000));
}

#[test]
fn a_prepared_call_allocates_nothing() -> Result<()> {
    let (device, tokens) = (Device::cpu(), 64);
    let (k, q) = (
        device.zeros(DType::Bf16, &[tokens, 4, 128])?,
        device.zeros(DType::F32, &[tokens, 8, 128])?,
    );
    let (cache, slots) =
        (device.zeros(DType::Q4_0, k.shape())?, device.zeros(DType::I32, &[tokens])?);
    let rope = device.rope(&Rope::new(RopeMode::Neox, 128, 1e4))?;
    let keys = Layout::key_pages(DType::F8E4M3, [tokens / 16, 4, 8, 16, 16])?;
    let scales = device.zeros(DType::U8, &[tokens / 16, 16, 4, 4])?;
    let codes = Tensor::new(device.zeros(DType::U8, k.shape())?.buffer().clone(), keys)?;
    let scaled = Preset::MxFp8.scaled(&codes, &scales)?;
    let layer = AppendKv::new(&k, &cache, &slots).rope(&slots, &rope).queries(&q, &q);
    let layer = layer.values(&k, &scaled);
    let (layer, copy) =
        (layer.key_stages(Stages::new().norm(1e-6).hadamard(64)), Cpy::new(&cache, &k));
    let prepared = (device.prepare(&layer)?, device.prepare(&copy)?);
    let bound = (prepared.0.bind(&layer)?, prepared.1.bind(&copy)?);
    let launch = || {
        let results =
            [prepared.0.run(&layer), prepared.1.run(&copy), bound.0.launch(), bound.1.launch()];
        assert!(results.iter().all(Result::is_ok));
    };
    // The first work that a pool's thread takes on may set the thread up.
    let allocations = || (launch(), allocation_counter::measure(launch).count_total).1;
    assert_eq!([allocations(), pool(2).install(allocations)], [0, 0]);
    Ok(())
}

#[test]
fn calls_that_race_leave_each_byte_from_one_of_them() -> Result<()> {
    let (device, done) = (Device::cpu(), AtomicBool::new(false));
    let dst = device.zeros(DType::F16, &[4099])?;
    let sources = [f16::from_bits(0x3c11), f16::from_bits(0x4022)];
    std::thread::scope(|scope| {
        for value in sources {
            let (src, dst, done) =
                (device.tensor(&[value.to_f32(); 4099], dst.shape())?, &dst, &done);
            device.run(&Cpy::new(&src, dst))?;
            scope.spawn(move || {
                while !done.load(Relaxed) {
                    src.buffer().device().run(&Cpy::new(&src, dst)).unwrap();
                }
            });
        }
        let seen = Vec::from_iter((0..50).map(|_| dst.buffer().read(0, dst.buffer().len())));
        done.store(true, Relaxed);
        for bytes in seen {
            let is_mixture = |pair: &[u8]| matches!(pair, [0x11 | 0x22, 0x3c | 0x40]);
            assert!(bytes?.chunks(2).all(is_mixture));
        }
        Ok(())
    })
}
