//! Each preset's page against its engine's definition, written out here with no help from the library.

use std::ops::Range;

use half::bf16;
use kvrope::Preset::{self, *};
use kvrope::{AppendKv, DType, Device, ReadKv, Result, Tensor};

use crate::conversions::{E2M1_VALUES, values_of};
use crate::{all_bytes, common, wave};

const PAGE: usize = 4;
const UNTOUCHED: u8 = 0xa5;
const GLOBAL_SCALE: f32 = 0.3;

/// The code of the nearest of `values`, or the even one of two, with `sign` for a negative `x`.
fn nearest(values: &[f32], sign: u8, x: f32) -> u8 {
    let magnitude = f64::from(x.abs().min(values[values.len() - 1]));
    let key = |&code: &usize| ((f64::from(values[code]) - magnitude).abs().to_bits(), code % 2);
    (0..values.len()).min_by_key(key).unwrap() as u8 | if x.is_sign_negative() { sign } else { 0 }
}

/// The least power of two that is `x` or more.
fn up2(x: f32) -> f32 {
    (-126..128).map(|exponent| 2_f64.powi(exponent) as f32).find(|&power| power >= x).unwrap()
}

/// A head as an engine stores it, and the values that this stands for.
#[derive(Default)]
struct Head {
    codes: Vec<u8>,
    scales: Vec<u8>,
    values: Vec<f32>,
}

fn quantise(preset: Preset, head: &[f32]) -> Head {
    let (e4m3, mut out) = (values_of(3, 7, 0x7f), Head::default());
    let size = match preset {
        NvFp4 => 16,
        MxFp8 | MxFp4 => 32,
        DeepSeekV4 => 64,
        DeepSeekV32 | DeepSeekIndexer => 128,
        _ => head.len(),
    };
    for group in head.chunks(size) {
        let amax = group.iter().fold(0.0, |amax: f32, x| amax.max(x.abs()));
        let sf = nearest(&e4m3, 0, amax / (6.0 * GLOBAL_SCALE));
        let s = match preset {
            Fp8PerHead => (amax / 448.0).max(1e-6),
            Int8PerHead => (amax / 127.0).max(1e-6),
            DeepSeekV32 => up2((amax / 448.0).max(1e-4)),
            DeepSeekIndexer | DeepSeekV4 => up2(amax.max(1e-4) / 448.0),
            MxFp8 => up2(amax.max(1e-30) / 448.0),
            MxFp4 => up2(amax / 6.0),
            NvFp4 => e4m3[usize::from(sf)] * GLOBAL_SCALE,
            _ => panic!("{preset} needs its definition here"),
        };
        match preset {
            NvFp4 => out.scales.push(sf),
            DeepSeekV4 | MxFp8 | MxFp4 => out.scales.push((s.log2().round() + 127.0) as u8),
            _ => out.scales.extend(s.to_le_bytes()),
        }
        for y in group.iter().map(|x| x * if s == 0.0 { 0.0 } else { 1.0 / s }) {
            let float = |values: &[f32], sign| {
                let code = nearest(values, sign, y);
                (code, values[usize::from(code & !sign)].copysign(y))
            };
            let (code, value) = match preset {
                Int8PerHead => {
                    let whole = if y >= 0.0 { y + 0.5 } else { y - 0.5 }.clamp(-128.0, 127.0) as i8;
                    (whole as u8, whole.into())
                }
                MxFp4 | NvFp4 => float(&E2M1_VALUES, 8),
                _ => float(&e4m3, 0x80),
            };
            out.codes.push(code);
            out.values.push(value * s);
        }
    }
    if matches!(preset, MxFp4 | NvFp4) {
        out.codes = out.codes.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect();
    }
    out
}

fn in_bf16(head: &[f32]) -> Head {
    let rounded = Vec::from_iter(head.iter().map(|&x| bf16::from_f32(x)));
    let values = rounded.iter().map(|x| x.to_f32()).collect();
    Head { codes: bytemuck::cast_slice(&rounded).to_vec(), scales: Vec::new(), values }
}

/// The bytes of a page with these heads, which go by slot and then by head.
fn page(preset: Preset, k: &[Head], v: &[Head]) -> Vec<u8> {
    let each = |parts: &dyn Fn(usize) -> Vec<u8>| Vec::from_iter((0..k.len()).flat_map(parts));
    let apart = |all: &[Head]| [each(&|n| all[n].codes.clone()), each(&|n| all[n].scales.clone())];
    match preset {
        Fp8PerHead | Int8PerHead => {
            each(&|n| [&*k[n].codes, &k[n].scales, &v[n].codes, &v[n].scales].concat())
        }
        DeepSeekV32 => each(&|n| [&*v[n].codes, &v[n].scales, &k[n].codes].concat()),
        DeepSeekV4 => {
            let data = each(&|n| [&*v[n].codes, &k[n].codes].concat());
            [data, each(&|n| [&*v[n].scales, &[UNTOUCHED]].concat())].concat()
        }
        DeepSeekIndexer => apart(k).concat(),
        _ => [apart(k), apart(v)].concat().concat(),
    }
}

/// Heads whose sizes range from zero, past every preset's floor, to hundreds.
fn heads(numbers: Range<usize>, width: usize) -> Vec<f32> {
    let sizes = [1.0, 0.0, 300.0, 0.02, 1e-5, 7.0, 1e-33];
    let all = wave(numbers.end * width).into_iter().enumerate().skip(numbers.start * width);
    all.map(|(at, x)| x * sizes[at / width % sizes.len()] * (1 + at / 16 % 5) as f32).collect()
}

fn holds(device: &Device, preset: Preset) -> Result<()> {
    // The head's size, the heads of a slot, the widths of K and V, and a slot's bytes.
    let (head_size, count, [k_width, v_width], slot_bytes) = match preset {
        DeepSeekV32 => (576, 1, [64, 512], 656),
        DeepSeekV4 => (512, 1, [64, 448], 584),
        DeepSeekIndexer => (128, 1, [128, 128], 132),
        Fp8PerHead | Int8PerHead => (96, 2, [96, 96], 400),
        MxFp8 => (64, 2, [64, 64], 264),
        MxFp4 => (64, 2, [64, 64], 136),
        _ => (64, 2, [64, 64], 144),
    };
    let (slots, entries) = (2 * PAGE as u64, PAGE * count as usize);
    let page_bytes = preset.page_bytes(PAGE as u64, count, head_size)?;
    assert_eq!(page_bytes, PAGE as u64 * slot_bytes, "{preset}");
    let pool = device.tensor(&vec![UNTOUCHED; 2 * page_bytes as usize], &[2, page_bytes])?;
    let caches = preset.caches(&pool, PAGE as u64, count, head_size)?;
    let global = |cache: &Tensor<'static>| {
        cache.with_scale(if preset == NvFp4 { GLOBAL_SCALE } else { 1.0 })
    };
    let (k_cache, v_cache) = (global(&caches.k)?, caches.v.as_ref().map(global).transpose()?);

    let (k, v) = (heads(0..2 * entries, k_width), heads(3..3 + 2 * entries, v_width));
    let [k_shape, v_shape] = [k_width, v_width].map(|width| [slots, count, width as u64]);
    let (keys, values) = (device.tensor(&k, &k_shape)?, device.tensor(&v, &v_shape)?);
    let (k_out, v_out) = (device.zeros(DType::F32, &k_shape)?, device.zeros(DType::F32, &v_shape)?);
    let rows = device.tensor(&Vec::from_iter(0..slots as i32), &[slots])?;
    let append = AppendKv::new(&keys, &k_cache, &rows);
    device.run(&v_cache.iter().fold(append, |op, cache| op.values(&values, cache)))?;
    let read = ReadKv::by_rows(&k_cache, &rows, &k_out);
    device.run(&v_cache.iter().fold(read, |op, cache| op.values(cache, &v_out)))?;

    let is_latent = matches!(preset, DeepSeekV32 | DeepSeekV4);
    let key = |head| if is_latent { in_bf16(head) } else { quantise(preset, head) };
    let k = Vec::from_iter(k.chunks(k_width).map(key));
    let v = Vec::from_iter(v.chunks(v_width).map(|head| quantise(preset, head)));
    let pages = k.chunks(entries).zip(v.chunks(entries)).flat_map(|(k, v)| page(preset, k, v));
    assert_eq!(all_bytes(&pool), Vec::from_iter(pages), "{preset} on {device:?}");
    for (out, heads) in [(k_out, k)].into_iter().chain(v_cache.map(|_| (v_out, v))) {
        let expected = Vec::from_iter(heads.into_iter().flat_map(|head| head.values));
        assert_eq!(out.to_vec::<f32>()?, expected, "{preset} on {device:?}");
    }
    Ok(())
}

/// On a software device the suite's subset stands in, since each of these compiles two kernels.
#[test]
fn every_preset_has_its_engines_bytes_and_reads_them_back() -> Result<()> {
    for device in common::devices().iter().rev().filter(|device| !common::takes_subset(device)) {
        Preset::ALL.iter().try_for_each(|&preset| holds(device, preset))?;
    }
    Ok(())
}

#[test]
fn a_preset_refuses_what_is_not_its_format() -> Result<()> {
    let cpu = Device::cpu();
    let message = |result: Result<()>| result.unwrap_err().to_string();
    assert!(message(DeepSeekV32.page_bytes(16, 1, 512).map(drop)).contains("576"));
    assert!(message(MxFp4.page_bytes(16, 1, 80).map(drop)).contains("multiple of 32"));
    assert!(message(MxFp4.page_bytes(1, 1, 96).map(drop)).contains("even"));
    MxFp4.caches(&cpu.zeros(DType::U8, &[3, MxFp4.page_bytes(2, 1, 96)?])?, 2, 1, 96)?;
    let short = cpu.zeros(DType::U8, &[2, 16 * 132 - 4])?;
    assert!(message(DeepSeekIndexer.caches(&short, 16, 1, 128).map(drop)).contains("2112"));
    let codes = cpu.zeros(DType::E2M1, &[3, 64])?;
    let scaled = |dtype, groups| MxFp4.scaled(&codes, &cpu.zeros(dtype, &[3, groups])?).map(drop);
    scaled(DType::U8, 2)?;
    assert!(message(scaled(DType::U8, 4)).contains("each 32"));
    assert!(message(scaled(DType::F32, 2)).contains("u8"));
    for preset in Preset::ALL {
        assert_eq!(preset.to_string().parse::<Preset>()?, *preset);
    }
    Ok(())
}
