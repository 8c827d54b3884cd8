//! The caches against candle's `rope` and `KvCache`, on the CPU and, with its feature, on CUDA.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::rotary_emb::{rope, rope_i};
use kvrope_candle::{
    Attention, CacheType, Error, Format, Formats, HfConfig, KvCache, PagedKvCache, Preset, Rope,
    RopeMode, Rotary,
};

const BATCH: usize = 2;
const Q_HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HEAD: usize = 64;
const FLOATS: [(DType, CacheType, f32); 3] = [
    (DType::F32, CacheType::F32, 4e-6),
    (DType::F16, CacheType::F16, 1e-3),
    (DType::BF16, CacheType::Bf16, 8e-3),
];

/// candle has two kinds of CUDA device: on the per-thread stream, and on one of its own.
fn devices() -> Result<Vec<Device>> {
    let mut devices = vec![Device::Cpu];
    if cfg!(feature = "cuda") {
        devices.extend([Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?]);
    }
    Ok(devices)
}

fn neox() -> Rope {
    Rope::new(RopeMode::Neox, HEAD as u32, 1e4)
}

/// Q, K and V within ±1, as transposed views of one projection that is still being computed.
fn projection(tokens: usize, dtype: DType, device: &Device) -> Result<[Tensor; 3]> {
    let shape = (BATCH, tokens, Q_HEADS + 2 * KV_HEADS, HEAD);
    let packed = Tensor::rand(-1_f32, 1.0, shape, device)?.to_dtype(dtype)?.transpose(1, 2)?;
    let part = |first, heads| packed.narrow(1, first, heads);
    Ok([part(0, Q_HEADS)?, part(Q_HEADS, KV_HEADS)?, part(Q_HEADS + KV_HEADS, KV_HEADS)?])
}

fn on_host(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.contiguous()
}

/// candle's rotation in f32, of tokens from position `start` on.
fn rotated(heads: &Tensor, mode: RopeMode, start: usize) -> Result<Tensor> {
    let frequencies = Tensor::new(neox().frequencies().unwrap(), &Device::Cpu)?;
    let positions = Tensor::arange(start as f64, (start + heads.dim(2)?) as f64, &Device::Cpu)?;
    let angles = positions.unsqueeze(1)?.broadcast_mul(&frequencies)?;
    let rotate = if mode == RopeMode::Normal { rope_i } else { rope };
    rotate(&on_host(heads)?, &on_host(&angles.cos()?)?, &on_host(&angles.sin()?)?)
}

fn difference(found: &Tensor, expected: &Tensor) -> Result<f32> {
    let errors = (on_host(found)? - on_host(expected)?)?.flatten_all()?.to_vec1::<f32>()?;
    Ok(errors.into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap())
}

/// The largest differences from candle in Q, and in the cache, over a prompt and two more steps
/// that make the cache grow.
fn follow(
    rotary: &Rotary,
    mode: RopeMode,
    format: Format,
    dtype: DType,
    device: &Device,
) -> Result<[f32; 2]> {
    let (mut own, mut candles) =
        (KvCache::new(rotary, format, 6), candle_nn::kv_cache::KvCache::new(2, 6));
    let mut worst = [0.0_f32; 2];
    for tokens in [5, 1, 3] {
        let ([q, k, v], start) = (projection(tokens, dtype, device)?, own.current_seq_len());
        let found = own.append(&q, &k, &v)?;
        assert_eq!([&found.0, &found.1, &found.2].map(Tensor::dtype), [dtype; 3]);
        let (keys, values) = candles.append(&rotated(&k, mode, start)?, &on_host(&v)?)?;
        let pairs =
            [(0, &found.0, rotated(&q, mode, start)?), (1, &found.1, keys), (1, &found.2, values)];
        for (part, found, expected) in pairs {
            worst[part] =
                std::cmp::max_by(worst[part], difference(found, &expected)?, f32::total_cmp);
        }
    }
    Ok(worst)
}

#[test]
fn float_caches_hold_what_candles_does() -> Result<()> {
    for device in devices()? {
        for mode in [RopeMode::Neox, RopeMode::Normal] {
            let rotary = Rotary::new(&Rope::new(mode, HEAD as u32, 1e4), &device)?;
            for (dtype, cache_type, bound) in FLOATS {
                let errors = follow(&rotary, mode, cache_type.into(), dtype, &device)?;
                assert!(
                    errors.iter().all(|&error| error <= bound),
                    "{dtype:?} on {device:?}: {errors:?}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_bias_in_the_keys_costs_4_bits_little() -> Result<()> {
    for device in devices()? {
        let rotary = Rotary::new(&Rope::new(RopeMode::Neox, HEAD as u32, 1e7), &device)?;
        let slowest = |column| if column == HEAD - 1 { 100_f32 } else { 0.0 };
        let bias = Tensor::from_iter((0..HEAD).map(slowest), &device)?;
        let starts = Tensor::new(&[0_u32, 3], &device)?;
        let attention = Attention { starts: Some(&starts), ..Attention::default() };
        let mut caches = ["f32", "q4_0", "q4_0+plain"]
            .map(|name| KvCache::new(&rotary, name.parse::<Formats>().unwrap(), 600));
        // The sample takes three steps, and the fourth outgrows the first span.
        for (step, tokens) in [5, 20, 20, 1100, 4].into_iter().enumerate() {
            let [q, k, v] = projection(tokens, DType::F32, &device)?;
            let (q, k) = ((q * 8.0)?, k.broadcast_add(&bias)?);
            if step == 3 {
                caches.iter_mut().try_for_each(|cache| cache.append(&q, &k, &v).map(drop))?;
                continue;
            }
            let [exact, default, plain] = caches.each_mut().map(|cache| {
                cache.truncate(if step == 2 { 22 } else { usize::MAX });
                cache.attend(&q, &k, &v, &attention)
            });
            let exact = exact?;
            let error = |found: Tensor| (found - &exact)?.abs()?.mean_all()?.to_scalar::<f32>();
            let (default, plain) = (error(default?)?, error(plain?)?);
            assert!(3.0 * default < plain, "{default} and {plain} at step {step} on {device:?}");
        }
    }
    Ok(())
}

#[test]
fn every_cache_type_is_as_close_as_its_bits_allow() -> Result<()> {
    use CacheType::*;
    let steps = [(F16, 1e-3), (Bf16, 8e-3), (F8E4M3, 0.125), (F8E5M2, 0.25), (Q8_0, 0.012)];
    let coarse = [(Q5_0, 0.09), (Q5_1, 0.09), (Q4_0, 0.18), (Q4_1, 0.18), (Iq4Nl, 0.25)];
    let mut formats = Vec::from_iter(
        steps.into_iter().chain(coarse).map(|(dtype, step)| (Format::new(dtype).plain(), step)),
    );
    formats
        .extend([(Format::new(Q8_0).hadamard(64), 0.03), (Format::new(F8E4M3).scale(0.01), 0.125)]);
    formats.extend([(Format::new(I8).scale(0.02), 0.011), (Format::new(E2M1).scale(0.25), 0.26)]);
    let presets = [
        (Preset::Fp8PerHead, 0.06),
        (Preset::Int8PerHead, 0.006),
        (Preset::MxFp8, 0.07),
        (Preset::MxFp4, 0.26),
        (Preset::NvFp4, 0.26),
    ];
    formats.extend(presets.map(|(preset, step)| (Format::preset(preset).plain(), step)));
    for device in devices()? {
        let rotary = Rotary::new(&neox(), &device)?;
        for &(format, step) in &formats {
            let [q, cache] = follow(&rotary, RopeMode::Neox, format, DType::F32, &device)?;
            // The lower bound shows that attention gets what was stored.
            assert!(
                q <= 4e-6 && (step / 8.0..=step).contains(&cache),
                "{format:?} on {device:?}: {q}, {cache}"
            );
        }
        for dtype in [DType::F16, DType::BF16] {
            let [q, cache] =
                follow(&rotary, RopeMode::Neox, Format::new(Q8_0).plain(), dtype, &device)?;
            assert!(q <= 8e-3 && cache <= 0.02, "{dtype:?} on {device:?}: {q}, {cache}");
        }
    }
    Ok(())
}

#[test]
fn a_named_format_spreads_an_outlier_unless_it_is_plain() -> Result<()> {
    for device in devices()? {
        let rotary = Rotary::new(None, &device)?;
        let [q, k, v] = projection(8, DType::F32, &device)?;
        let offsets = Tensor::from_iter((0..HEAD).map(|i| f32::from(i == 3) * 16.0), &device)?;
        let k = k.broadcast_add(&offsets)?;
        let keys = |name: &str| {
            KvCache::new(&rotary, name.parse::<Formats>()?, 8).append(&q, &k, &v).map(|qkv| qkv.1)
        };
        let loss = |name| (keys(name)? - &k)?.sqr()?.sum_all()?.to_scalar::<f32>();
        assert_eq!(difference(&keys("q4_0")?, &keys("q4_0+hadamard=64")?)?, 0.0);
        assert!(2.0 * loss("q4_0")? < loss("q4_0+plain")?);
    }
    Ok(())
}

#[test]
fn a_config_gives_each_layer_its_rotation_at_the_given_length() -> Result<()> {
    // At 8 times its context, this scaling multiplies a base of 10,000 by 15^(64 / 62).
    let json = r#"{"model_type": "smollm3", "hidden_size": 256, "num_attention_heads": 4,
        "num_hidden_layers": 2, "no_rope_layers": [1, 0], "max_position_embeddings": 16,
        "rope_theta": 10000, "rope_scaling": {"rope_type": "dynamic", "factor": 2}}"#;
    let (config, device) = (HfConfig::parse(json).unwrap(), &Device::Cpu);
    let refusal = Rotary::for_layers(&config, 2, device).unwrap_err();
    assert!(refusal.to_string().contains("seq_len"), "{refusal}");

    let layers = Rotary::for_layers(&config.seq_len(128), 2, device)?;
    let stretched = Rope::new(RopeMode::Neox, HEAD as u32, 1e4 * 15_f64.powf(64.0 / 62.0));
    let [q, k, v] = projection(9, DType::F32, device)?;
    let turned = |rotary: &Rotary| KvCache::new(rotary, CacheType::F32, 9).append(&q, &k, &v);
    let expected = turned(&Rotary::new(&stretched, device)?)?.0;
    assert!(difference(&turned(&layers[0])?.0, &expected)? <= 4e-6);
    assert_eq!(difference(&turned(&layers[1])?.0, &q)?, 0.0);
    Ok(())
}

#[test]
fn a_cache_of_the_models_dtype_is_not_copied() -> Result<()> {
    for device in devices()? {
        let mut cache = KvCache::new(&Rotary::new(&neox(), &device)?, CacheType::F16, 8);
        let [q, k, v] = projection(2, DType::F16, &device)?;
        let (_, _, earlier) = cache.append(&q, &k, &v)?;
        cache.truncate(1);
        let [q, k, new] = projection(1, DType::F16, &device)?;
        cache.append(&q, &k, &new)?;
        let expected = Tensor::cat(&[&on_host(&v)?.narrow(2, 0, 1)?, &on_host(&new)?], 2)?;
        assert_eq!((difference(&earlier, &expected)?, cache.current_seq_len()), (0.0, 2));
    }
    Ok(())
}

#[test]
fn pages_are_written_and_read_through_their_table() -> Result<()> {
    for device in devices()? {
        let rotary = Rotary::new(&neox(), &device)?;
        for (dtype, cache_type, bound) in
            FLOATS.into_iter().chain([(DType::F32, CacheType::Q8_0, 0.012)])
        {
            let mut cache = PagedKvCache::new(&rotary, cache_type, [5, 2, KV_HEADS, HEAD])?;
            let [q, k, v] = projection(3, dtype, &device)?;
            let positions = Tensor::new(&[7_u32, 8, 9], &device)?;
            let slots = Tensor::new(&[[8_i64, 9, 2], [0, 1, 6]], &device)?;
            let found = cache.append(&q, &k, &v, &positions, &slots)?;
            let (keys, values) =
                cache.read(&Tensor::new(&[[4_i32, 1], [0, 3]], &device)?, 3, dtype)?;
            assert!(difference(&found, &rotated(&q, RopeMode::Neox, 7)?)? <= bound);
            assert!(difference(&keys, &rotated(&k, RopeMode::Neox, 7)?)? <= bound);
            assert!(difference(&values, &v)? <= bound && !rotary.take_row_fault()?);

            let (padding, _) = cache.read(&Tensor::new(&[[-1_i64], [-1]], &device)?, 2, dtype)?;
            assert_eq!(difference(&padding, &padding.zeros_like()?)?, 0.0);
        }
    }
    Ok(())
}

/// candle's attention in f32, where `mask` is `[batch or 1, 1, tokens, entries]`.
fn attended([q, k, v]: [&Tensor; 3], scale: f64, mask: &Tensor) -> Result<Tensor> {
    let repeated = |heads: &Tensor| {
        let sources =
            Tensor::from_iter((0..Q_HEADS).map(|h| (h * KV_HEADS / Q_HEADS) as u32), &Device::Cpu)?;
        on_host(heads)?.index_select(&sources, 1)
    };
    let scores = (on_host(q)?.matmul(&repeated(k)?.t()?)? * scale)?.broadcast_add(mask)?;
    candle_nn::ops::softmax_last_dim(&scores)?.matmul(&repeated(v)?)
}

/// Hides entry `n` from the query that is entry `e` of sequence `b`, unless `sees(b, e, n)`.
fn mask(tokens: usize, len: usize, sees: impl Fn(usize, usize, usize) -> bool) -> Result<Tensor> {
    let entry = |i: usize| {
        let (b, e, n) = (i / len / tokens, len - tokens + i / len % tokens, i % len);
        if n <= e && sees(b, e, n) { 0.0 } else { f32::NEG_INFINITY }
    };
    let entries = Tensor::from_iter((0..BATCH * tokens * len).map(entry), &Device::Cpu)?;
    entries.reshape((BATCH, 1, tokens, len))
}

#[test]
fn attention_is_candles_over_the_decoded_cache() -> Result<()> {
    for device in devices()? {
        let rotary = Rotary::new(&neox(), &device)?;
        for name in ["f32", "bf16", "q8_0/q4_0+hadamard=64", "nvfp4+hadamard=32/fp8_per_head"] {
            let formats: Formats = name.parse().unwrap();
            let [mut own, mut decoded] = [(); 2].map(|()| KvCache::new(&rotary, formats, 6));
            for tokens in [5, 1, 20] {
                let [q, k, v] = projection(tokens, DType::F32, &device)?;
                let found = own.attend(&q, &k, &v, &Attention::default())?;
                let (q, k, v) = decoded.append(&q, &k, &v)?;
                let expected =
                    attended([&q, &k, &v], 0.125, &mask(tokens, k.dim(2)?, |_, _, _| true)?)?;
                let bound = if name == "f32" { 4e-6 } else { 0.016 };
                assert!(difference(&found, &expected)? <= bound, "{name} on {device:?}");
                assert!(found.transpose(1, 2)?.is_contiguous());
            }
        }
    }
    Ok(())
}

#[test]
fn attention_takes_a_scale_a_window_padding_and_a_mask() -> Result<()> {
    for device in devices()? {
        // Without a rotation, the keys and the queries are those that go in.
        let rotary = Rotary::new(&neox(), &device)?.with_rope(None)?;
        let [q, k, v] = projection(7, DType::F32, &device)?;
        let starts = Tensor::new(&[0_u32, 2], &device)?;
        let bias = Tensor::rand(-1_f32, 1.0, (1, Q_HEADS, 7, 7), &device)?;
        let attention = Attention {
            scale: Some(0.5),
            window: Some(4),
            starts: Some(&starts),
            mask: Some(&bias),
            ..Attention::default()
        };
        let found = KvCache::new(&rotary, CacheType::F32, 16).attend(&q, &k, &v, &attention)?;
        let hidden = mask(7, 7, |b, e, n| n + 4 > e && n >= 2 * b)?;
        let expected = attended([&q, &k, &v], 0.5, &hidden.broadcast_add(&on_host(&bias)?)?)?;
        // The padding's own queries see nothing, which is NaN in candle.
        assert!(difference(&found.narrow(2, 2, 5)?, &expected.narrow(2, 2, 5)?)? <= 1e-5);
    }
    Ok(())
}

#[test]
fn attention_follows_pages_and_slots_that_have_moved() -> Result<()> {
    for device in devices()? {
        let rotary = Rotary::new(None, &device)?;
        let mut cache = PagedKvCache::new(&rotary, Preset::Int8PerHead, [5, 2, KV_HEADS, HEAD])?;
        let [q, k, v] = projection(3, DType::F32, &device)?;
        let list = |indices: &[u32]| Tensor::new(indices, &device);
        let slots = list(&[8, 9, 6, 0, 1, 2])?.reshape((BATCH, 3))?;
        let q = cache.append(&q, &k, &v, &slots, &slots)?;
        cache.move_slots(&list(&[6, 2])?, &list(&[2, 6])?)?;
        cache.move_pages(&list(&[4, 0])?, &list(&[2, 4])?)?;

        let pages = list(&[2, 1, 4, 3])?.reshape((BATCH, 2))?;
        let found = cache.attend(&q, &pages, &list(&[3, 3])?, &Attention::default())?;
        let expected = attended([&q, &k, &v], 0.125, &mask(3, 3, |_, _, _| true)?)?;
        assert!(difference(&found, &expected)? <= 0.01);
    }
    Ok(())
}

#[test]
fn a_slot_past_the_end_is_an_error_once() -> Result<()> {
    for device in devices()? {
        let mut cache = PagedKvCache::new(
            &Rotary::new(None, &device)?,
            CacheType::F32,
            [2, 1, KV_HEADS, HEAD],
        )?;
        let [q, k, v] = projection(1, DType::F32, &device)?;
        let (slots, first) =
            (Tensor::new(&[[0_u32], [2]], &device)?, Tensor::new(&[[0_u32]], &device)?);
        let mut outcome = cache.append(&q, &k, &v, &slots, &slots).map(drop);
        if device.is_cuda() {
            device.synchronize()?;
            outcome = cache.read(&first, 1, DType::F32).map(drop);
        }
        assert!(matches!(outcome, Err(Error::Kvrope(kvrope_candle::kvrope::Error::RowFault))));
        assert_eq!(difference(&cache.read(&first, 1, DType::F32)?.1, &v.narrow(0, 0, 1)?)?, 0.0);
    }
    Ok(())
}

#[test]
fn blocks_have_the_bytes_of_candles_quantiser() -> Result<()> {
    for device in devices()? {
        let rotary = Rotary::new(&neox(), &device)?;
        let mut cache = PagedKvCache::new(&rotary, CacheType::Q4_0, [BATCH, 3, KV_HEADS, HEAD])?;
        let [q, k, v] = projection(3, DType::F32, &device)?;
        let slots = Tensor::arange(0_u32, 6, &device)?.reshape((BATCH, 3))?;
        cache.append(&q, &k, &v, &slots, &slots)?;
        let expected = QTensor::quantize(&on_host(&v.transpose(1, 2)?)?, GgmlDType::Q4_0)?;
        assert_eq!(cache.tensors().1.flatten_all()?.to_vec1::<u8>()?, *expected.data()?);
    }
    Ok(())
}

#[test]
fn a_presets_codes_times_its_scales_are_the_values() -> Result<()> {
    for device in devices()? {
        let (rotary, shape) = (Rotary::new(&neox(), &device)?, [BATCH, 3, KV_HEADS, HEAD]);
        let mut cache = PagedKvCache::new(&rotary, Preset::Int8PerHead, shape)?;
        let [q, k, v] = projection(3, DType::F32, &device)?;
        let slots = Tensor::arange(0_u32, 6, &device)?.reshape((BATCH, 3))?;
        cache.append(&q, &k, &v, &slots, &slots)?;
        let bytes = cache.tensors().1.flatten_all()?.to_vec1::<u8>()?;
        let codes = Tensor::from_iter(bytes.into_iter().map(|b| f32::from(b as i8)), &Device::Cpu)?;
        let values = codes.reshape(&shape)?.broadcast_mul(&on_host(cache.scales().unwrap().1)?)?;
        assert!(difference(&values, &v.transpose(1, 2)?)? <= 0.004);
        let uneven = PagedKvCache::new(&rotary, Preset::MxFp8, [1, 1, 1, 80]);
        assert!(uneven.unwrap_err().to_string().contains("multiple of 32"));
    }
    Ok(())
}

#[test]
fn a_cache_moves_between_threads() -> Result<()> {
    for device in devices()? {
        let mut cache = KvCache::new(&Rotary::new(&neox(), &device)?, CacheType::F32, 8);
        let [q, k, v] = projection(2, DType::F32, &device)?;
        cache.append(&q, &k, &v)?;
        device.synchronize()?;
        let elsewhere = std::thread::spawn(move || {
            let (_, keys, _) = cache.append(&q, &k, &v)?;
            difference(
                &keys,
                &rotated(&Tensor::cat(&[on_host(&k)?, on_host(&k)?], 2)?, RopeMode::Neox, 0)?,
            )
        });
        assert!(elsewhere.join().unwrap()? <= 4e-6);
    }
    Ok(())
}

/// A second read lock on the projection would wait for the writer, which waits for the first.
#[test]
fn views_of_one_tensor_are_lent_while_another_thread_writes_it() -> Result<()> {
    let mut cache = KvCache::new(&Rotary::new(&neox(), &Device::Cpu)?, CacheType::F32, 1);
    let packed = Tensor::ones((1, 3, 1, HEAD), DType::F32, &Device::Cpu)?;
    let (parts, ones) = (packed.chunk(3, 1)?, packed.ones_like()?);
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            (0..500).try_for_each(|_| {
                cache.truncate(0);
                cache.append(&parts[0], &parts[1], &parts[2]).map(drop)
            })
        });
        while !reader.is_finished() {
            packed.slice_set(&ones, 0, 0)?;
        }
        Ok(reader.join().unwrap()?)
    })
}

#[test]
fn a_refused_call_changes_nothing() -> Result<()> {
    for device in devices()? {
        let rotary = Rotary::new(&neox(), &device)?;
        let mut cache = KvCache::new(&rotary, CacheType::F32, 4);
        let [q, k, v] = projection(2, DType::F32, &device)?;
        let short = k.narrow(3, 0, 32)?;
        assert!(matches!(cache.append(&q, &short, &v), Err(Error::Kvrope(_))));
        let (_, keys, _) = cache.append(&q, &k, &v)?;
        let mut refusal = |q: &Tensor, k: &Tensor| cache.append(q, k, &v).unwrap_err();
        assert!(matches!(refusal(&q.get(0)?, &k), Error::Shape { operand: "q", .. }));
        assert!(matches!(refusal(&q, &k.narrow(0, 0, 1)?), Error::Shape { operand: "k", .. }));
        assert!(matches!(refusal(&q, &k.to_dtype(DType::F64)?), Error::DType { operand: "k", .. }));
        assert!(matches!(refusal(&q.to_dtype(DType::U32)?, &k), Error::Kvrope(_)));
        assert!(matches!(refusal(&q, &keys), Error::Aliased { operand: "k", output: "cache" }));
        if device.is_cuda() {
            assert!(matches!(refusal(&on_host(&q)?, &k), Error::Device { operand: "q", .. }));
        }
        assert_eq!(cache.current_seq_len(), 2);
        assert!(difference(&keys, &rotated(&k, RopeMode::Neox, 0)?)? <= 4e-6);

        cache.reset();
        let [q, k, v] = [q.narrow(0, 0, 1)?, k.narrow(0, 0, 1)?, v.narrow(0, 0, 1)?];
        assert_eq!(cache.append(&q, &k, &v)?.1.dims(), [1, KV_HEADS, 2, HEAD]);
        let refusal = |format: Format| {
            PagedKvCache::new(&rotary, format, [1, 1, 1, 512]).unwrap_err().to_string()
        };
        assert!(refusal(CacheType::I32.into()).contains("must be f32 or"));
        assert!(refusal(CacheType::I8.into()).contains("int8_per_head"));
        assert!(refusal(CacheType::E2M1.into()).contains("nvfp4"));
        assert!(refusal(Preset::DeepSeekV4.into()).contains("latent"));
    }
    Ok(())
}

#[test]
fn metal_is_refused() {
    let error = Rotary::new(&neox(), &Device::Metal(candle_core::MetalDevice)).unwrap_err();
    assert!(
        candle_core::Error::from(error).to_string().contains("Metal tensors; use the CPU or CUDA")
    );
}
