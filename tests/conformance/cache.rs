//! A `Cache` gives back what went in, through every operation and whatever its formats are.

use kvrope::{
    Cache, CacheLayout, DType, Device, Format, Formats, Preset, Result, Rope, RopeMode, Stages,
    Tensor,
};

use crate::wave;

const SHAPE: [u64; 4] = [3, 2, 2, 64];
/// Three tokens of two heads.
const HEADS: [u64; 3] = [3, 2, 64];
const LEN: usize = 3 * 2 * 64;

/// Names, each with the error that its format stays within on values up to 1.
const FORMATS: [(&str, f32); 5] = [
    ("f32", 1e-5),
    ("f32+hadamard=64/f32+hadamard=16", 1e-5),
    ("q8_0+hadamard=32/f16", 0.02),
    ("i8+scale=0.02/int8_per_head+hadamard=64", 0.02),
    ("fp8_per_head/mxfp8+scale=0.5", 0.08),
];

fn assert_near(found: &Tensor<'_>, expected: &[f32], bound: f32, name: &str) -> Result<()> {
    let found = found.to_vec::<f32>()?;
    assert_eq!(found.len(), expected.len());
    let error = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(error < bound, "{name} is off by {error}");
    Ok(())
}

/// A cache with three tokens in the slots 4, 5 and 0, and their keys and values.
fn filled(device: &Device, layout: CacheLayout) -> Result<(Cache<'static>, [Vec<f32>; 2])> {
    let (cache, both) = (layout.zeros(device)?, wave(2 * LEN));
    let (k, v) = both.split_at(LEN);
    let (keys, values) = (device.tensor(k, &HEADS)?, device.tensor(v, &HEADS)?);
    device.run(&cache.append(&keys, &values, &device.tensor(&[4, 5, 0], &[3])?)?)?;
    Ok((cache, [k.into(), v.into()]))
}

#[test]
fn a_cache_reads_moves_and_shifts_what_it_was_given() -> Result<()> {
    let device = Device::cpu();
    let list = |indices: &[i32]| device.tensor(indices, &[indices.len() as u64]);
    let rope = device.rope(&Rope::new(RopeMode::Neox, 64, 10_000.0))?;
    let (k_out, v_out) = (device.zeros(DType::F32, &HEADS)?, device.zeros(DType::F32, &HEADS)?);
    for ((name, bound), head_major) in FORMATS.into_iter().flat_map(|f| [(f, false), (f, true)]) {
        let layout = CacheLayout::new(name.parse::<Formats>()?, SHAPE).head_major(head_major);
        let (cache, [k, v]) = filled(&device, layout)?;
        cache.move_pages(&list(&[2])?, &list(&[1])?).run()?;
        cache.move_slots(&list(&[0])?, &list(&[4])?).run()?;
        let other = layout.zeros(&device)?;
        cache.move_slots_to(&list(&[2, 3, 4])?, &other, &list(&[2, 3, 0])?)?.run()?;
        device.run(&other.read_pages(&list(&[1, 0])?, &k_out, &v_out)?)?;
        assert_near(&k_out, &k, bound, name)?;
        assert_near(&v_out, &v, bound, name)?;

        let slots = list(&[2, 3, 0])?;
        device.run(&other.shift(&list(&[7; 6])?, &rope))?;
        device.run(&other.read_slots(&slots, &k_out, None)?.rope(&list(&[-7; 3])?, &rope))?;
        assert_near(&k_out, &k, 2.0 * bound, name)?;
    }
    Ok(())
}

#[test]
fn attention_is_the_same_in_every_format() -> Result<()> {
    let device = Device::reference();
    let q = device.tensor(&wave(4 * 64), &[1, 1, 4, 64])?;
    let (pages, lengths) = (device.tensor(&[2, 0], &[1, 2])?, device.tensor(&[3], &[1])?);
    let attended = |name: &str| {
        let (cache, _) = filled(&device, CacheLayout::new(name.parse::<Formats>()?, SHAPE))?;
        let out = device.zeros(DType::F32, q.shape())?;
        device.run(&cache.attend(&q, &out)?.pages(&pages).lengths(&lengths)).map(|()| out)
    };
    let exact = attended("f32")?.to_vec::<f32>()?;
    assert!(exact.iter().any(|value| value.abs() > 0.5));
    FORMATS.iter().try_for_each(|&(name, bound)| assert_near(&attended(name)?, &exact, bound, name))
}

#[test]
fn stages_neither_replace_nor_repeat_the_transform() -> Result<()> {
    let device = Device::cpu();
    let cache = Cache::zeros(&device, Format::new(DType::F32).hadamard(64), SHAPE)?;
    let (k, slots) = (device.tensor(&[2.0_f32; 128], &[1, 2, 64])?, device.tensor(&[1], &[1])?);
    let (append, out) = (cache.append(&k, None, &slots)?, device.zeros(DType::F32, k.shape())?);
    device.run(&append.key_stages(Stages::new().norm(0.0)))?;
    device.run(&cache.read_slots(&slots, &out, None)?)?;
    assert_near(&out, &[1.0; 128], 1e-5, "a normed key")?;

    let transformed = Stages::new().hadamard(64);
    let queries = append.queries(&out, &out).query_stages(transformed);
    for call in [append.key_stages(transformed), queries, append.keys_out(&out)] {
        assert!(device.run(&call).unwrap_err().to_string().contains("can't both be given"));
    }
    Ok(())
}

#[test]
fn a_refused_move_leaves_the_keys_alone() -> Result<()> {
    let device = Device::cpu();
    let (cache, _) = filled(&device, CacheLayout::new(DType::F32, SHAPE))?;
    let slots = device.tensor(&[0], &[1])?;
    let transformed = Cache::zeros(&device, Format::new(DType::F32).hadamard(64), SHAPE)?;
    let halves = Cache::zeros(&device, (DType::F32, DType::F16), SHAPE)?;
    let keys_alone = CacheLayout::new(DType::F32, SHAPE).value_size(0).zeros(&device)?;
    for dst in [transformed, halves, keys_alone] {
        assert!(cache.move_slots_to(&slots, &dst, &slots).and_then(|moves| moves.run()).is_err());
        assert!(dst.k.to_vec::<f32>()?.iter().all(|&value| value == 0.0));
    }
    Ok(())
}

#[test]
fn nbytes_counts_codes_and_scales() -> Result<()> {
    let device = Device::cpu();
    let of_a_head = |name: &str, size| {
        Cache::zeros(&device, name.parse::<Formats>()?, [1, 1, 1, size]).map(|cache| cache.nbytes())
    };
    assert_eq!(of_a_head("q4_0/f16", 64)?, 36 + 128);
    assert_eq!(of_a_head("mxfp4", 96)?, 2 * (48 + 3));
    assert_eq!(of_a_head("deepseek_v32", 576)?, 656);
    assert_eq!(of_a_head("deepseek_indexer", 128)?, 132);

    let cache = Cache::zeros(&device, Preset::MxFp8, SHAPE)?;
    assert_eq!(cache.narrow(1, 1, 1)?.nbytes(), cache.nbytes() / 2);
    assert!(cache.narrow(3, 0, 32).is_err());
    Ok(())
}

#[test]
fn a_model_gets_the_remedies_that_help_its_format() -> Result<()> {
    for (named, given) in [
        ("q4_0", "q4_0+hadamard=128+balanced+exact/q4_0+hadamard=32+balanced+exact"),
        ("q8_0+hadamard=16/nvfp4", "q8_0+hadamard=16+balanced/nvfp4+hadamard=32+balanced+exact"),
        ("f16/fp8_per_head", "f16+balanced/fp8_per_head+balanced+exact"),
        ("q4_0+plain/i8+scale=0.5", "q4_0+plain/i8+scale=0.5"),
    ] {
        assert_eq!(named.parse::<Formats>()?.for_model(512, 96)?.to_string(), given);
    }
    assert_eq!(Formats::from(DType::F8E4M3).for_model(64, 20)?.to_string(), "f8e4m3");
    Ok(())
}

#[test]
fn formats_are_named_and_refused_by_name() -> Result<()> {
    for (name, _) in FORMATS {
        assert_eq!(name.parse::<Formats>()?.to_string(), name);
    }
    let device = Device::cpu();
    let refusal = |name: &str| {
        let formats = name.parse().and_then(|formats: Formats| formats.for_model(80, 80));
        formats.and_then(|all| Cache::zeros(&device, all, [1, 1, 1, 80])).unwrap_err().to_string()
    };
    assert!(refusal("i32").contains("mxfp4"));
    assert!(refusal("q8_0+hadamard").contains("hadamard=LENGTH"));
    assert!(refusal("f16/i8").contains("int8_per_head"));
    assert!(refusal("e2m1").contains("nvfp4"));
    assert!(refusal("mxfp8").contains("multiple of 32"));
    assert!(refusal("f16+scale=2").contains("can't have the scale"));

    let codes = device.zeros(DType::E2M1, &SHAPE)?;
    assert!(Cache::over(Preset::MxFp4, codes.clone(), None).is_err());
    assert!(Cache::over(DType::Q4_0, codes, None).is_err());
    Ok(())
}

#[test]
fn an_engines_tensors_keep_what_the_format_does_not_set() -> Result<()> {
    let (device, preset) = (Device::cpu(), Preset::NvFp4);
    let pages = device.zeros(DType::U8, &[1, preset.page_bytes(2, 1, 64)?])?;
    let Cache { k, v, .. } = preset.caches(&pages, 2, 1, 64)?;
    let (rounded, divided) = (k.quantiser().round_first(DType::Bf16), k.quantiser().divide(true));
    let values = Format::preset(preset).scale(0.25).quantiser(divided);
    let cache = Cache::over((preset, values), k.with_scale(0.5)?.with_quantiser(rounded)?, v)?;
    let settings = |tensor: &Tensor<'_>| (tensor.layout().scale(), tensor.quantiser());
    assert_eq!(settings(&cache.k), (0.5, rounded));
    assert_eq!(cache.v.as_ref().map(settings), Some((0.25, divided)));
    Ok(())
}

#[test]
fn a_page_that_is_one_run_of_bytes_moves_in_one_call() -> Result<()> {
    const PAGES: u64 = 3;
    const GAP: u64 = 64;
    let presets =
        [(Preset::Fp8PerHead, 1, 64), (Preset::NvFp4, 2, 64), (Preset::DeepSeekV32, 1, 576)];
    for (device, (preset, heads, size)) in
        crate::common::devices().iter().flat_map(|device| presets.map(|preset| (device, preset)))
    {
        let len = preset.page_bytes(4, heads, size)?;
        let before = Vec::from_iter((0..PAGES * (len + GAP)).map(|n| (n % 251) as u8));
        let bytes = device.tensor(&before, &[PAGES, len + GAP])?;
        let cache = preset.caches(&bytes, 4, heads, size)?;
        let (from, to) = (device.tensor(&[0, 2], &[2])?, device.tensor(&[2, 0], &[2])?);
        assert_eq!(cache.move_pages(&from, &to).calls().count(), 1, "{preset}");
        cache.move_pages(&from, &to).run()?;
        let (mut expected, len) = (before.clone(), len as usize);
        let (first, last) = expected.split_at_mut(2 * (len + GAP as usize));
        first[..len].swap_with_slice(&mut last[..len]);
        assert!(bytes.to_vec::<u8>()? == expected, "{preset} on {}", device.info());

        // Half of each page's slots leave the others between them.
        let half = cache.narrow(1, 0, 2)?;
        let is_one_run = preset != Preset::NvFp4;
        assert_eq!(half.move_pages(&from, &to).calls().count() == 1, is_one_run, "{preset}");
    }
    Ok(())
}

#[test]
fn values_that_are_a_view_of_the_keys_move_once() -> Result<()> {
    let device = Device::cpu();
    let k = device.tensor(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 1, 3])?;
    let cache = Cache::over(DType::F32, k.clone(), k.narrow(2, 0, 2)?)?;
    assert_eq!(cache.nbytes(), 24);
    cache.move_slots(&device.tensor(&[0, 1], &[2])?, &device.tensor(&[1, 0], &[2])?).run()?;
    assert_eq!(k.to_vec::<f32>()?, [4.0, 5.0, 6.0, 1.0, 2.0, 3.0]);
    Ok(())
}
