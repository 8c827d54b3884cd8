//! Scales and runs, in what a case can't show: views, later launches, and bytes worked out apart.

use kvrope::DType::{Bf16, F8E4M3, F32, I8, U8};
use kvrope::{AppendKv, Cpy, Device, Layout, Quantiser, Result, Tensor};

use crate::{all_bytes, common, wave};

#[test]
fn dividing_and_rounding_first_decide_the_code() -> Result<()> {
    // 1 / 7 rounds up, which takes 7 × 1.5625 past the tie between 1.5 and 1.625. The second value
    // is just past that tie too, and falls back onto it in bf16.
    let (plain, values) = (Quantiser::new(), [10.9375_f32, 10.95]);
    for device in common::devices().iter().rev().filter(|device| !common::takes_subset(device)) {
        let (src, scale) = (device.tensor(&values, &[1, 2])?, device.tensor(&[7.0_f32], &[1])?);
        for (quantiser, codes) in [
            (plain, [0x3d, 0x3d]),
            (plain.divide(true), [0x3c, 0x3d]),
            (plain.divide(true).round_first(Bf16), [0x3c, 0x3c]),
        ] {
            let dst = device.zeros(F8E4M3, &[1, 2])?.with_static_scales(&scale)?;
            device.run(&Cpy::new(&src, &dst.with_quantiser(quantiser)?))?;
            assert_eq!(all_bytes(&dst), codes, "{quantiser:?} on {device:?}");
        }
    }
    Ok(())
}

/// The least dynamic scale times the constant one is then subnormal.
#[test]
fn a_head_of_zeros_reads_back_as_zeros_under_a_small_constant_scale() -> Result<()> {
    for device in common::devices() {
        let heads = [[0.0_f32; 32], [56.0; 32]].concat();
        let src = device.tensor(&heads, &[1, 2, 32])?;
        for (codes, scales, divides) in [(F8E4M3, F32, false), (F8E4M3, U8, true), (I8, U8, false)]
        {
            for constant in [0.25, 1.0 / 1024.0] {
                let dst = device.zeros(codes, &[1, 2, 32])?.with_scale(constant)?;
                let dst = dst.with_dynamic_scales(&device.zeros(scales, &[1, 2, 1])?)?;
                let dst = dst.with_quantiser(Quantiser::new().divide(divides))?;
                device.run(&Cpy::new(&src, &dst))?;
                assert_eq!(all_bytes(&dst)[..32], [0; 32], "{codes}, {scales} on {device:?}");
                assert_eq!(dst.to_vec::<f32>()?, heads, "{codes}, {scales} on {device:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_bound_call_sees_new_static_scales_and_fewer_tokens() -> Result<()> {
    for device in common::devices() {
        let scales = device.tensor(&[1.0_f32, 2.0], &[2])?;
        let cache = device.zeros(I8, &[3, 2, 1])?.with_static_scales(&scales)?;
        let (k, rows) = (device.tensor(&[24.0_f32; 6], &[3, 2, 1])?, device.tensor(&[2, 0], &[2])?);
        let op = AppendKv::new(&k, &cache, &rows).allow_fewer_rows(true);
        let mut bound = device.prepare(&op)?.bind(&op)?;
        bound.launch()?;
        assert_eq!(all_bytes(&cache), [24, 12, 0, 0, 24, 12], "{device:?}");
        scales.write(&[4.0_f32, 8.0])?;
        bound.set_tokens(1)?;
        bound.launch()?;
        assert_eq!(all_bytes(&cache), [24, 12, 0, 0, 6, 3], "{device:?}");
    }
    Ok(())
}

#[test]
fn views_take_their_scales_along() -> Result<()> {
    type View = fn(&Tensor<'static>) -> Result<Tensor<'static>>;
    let (cpu, shape) = (Device::reference(), [4, 3, 64]);
    let src = cpu.tensor(&wave(4 * 3 * 64), &shape)?;
    let dynamic = cpu.zeros(I8, &shape)?.with_dynamic_scales(&cpu.zeros(U8, &[4, 3, 2])?)?;
    let by_head = cpu.tensor(&[0.01_f32, 0.02, 0.05], &[3])?;
    let fixed = cpu.zeros(F8E4M3, &shape)?.with_static_scales(&by_head)?;
    // Each view, and whether the dynamic and the static scales can follow it.
    let views: [(View, [bool; 2]); 8] = [
        (|t| t.narrow(0, 1, 2)?.narrow(1, 1, 2), [true, true]),
        (|t| t.narrow(2, 32, 32), [true, true]),
        (|t| t.narrow(2, 16, 32), [false, true]),
        (|t| t.permute(&[1, 0, 2]), [true, false]),
        (|t| t.permute(&[2, 1, 0]), [false, true]),
        (|t| t.reshape(&[2, 2, 3, 64]), [true, true]),
        (|t| t.reshape(&[4, 192]), [true, false]),
        (|t| t.reshape(&[4, 12, 16]), [false, false]),
    ];
    for (kind, cache) in [dynamic, fixed].iter().enumerate() {
        cpu.run(&Cpy::new(&src, cache))?;
        let decoded = cpu.tensor(&cache.to_vec::<f32>()?, &shape)?;
        for (n, (view, follows)) in views.iter().enumerate() {
            let expected = follows[kind].then_some(view(&decoded)?.to_vec::<f32>()?);
            assert_eq!(
                view(cache).ok().map(|view| view.to_vec().unwrap()),
                expected,
                "{kind}, {n}"
            );
        }
    }
    Ok(())
}

#[test]
fn key_pages_have_mistral_rss_order() -> Result<()> {
    let (cpu, [pages, heads, runs, page_size, x]) = (Device::reference(), [2, 3, 2, 5, 4]);
    let layout = Layout::key_pages(F32, [pages, heads, runs, page_size, x])?;
    assert_eq!((layout.shape(), layout.run()), (&[pages, page_size, heads, runs * x][..], x));
    let places = Vec::from_iter((0..layout.len()).map(|n| n as f32));
    let viewed = Tensor::new(cpu.upload(&places)?, layout)?.to_vec::<f32>()?;
    for (n, place) in (0..).zip(viewed) {
        let (d, head, slot) = (n % (runs * x), n / (runs * x) % heads, n / (runs * x * heads));
        let run = (slot / page_size * heads + head) * runs + d / x;
        assert_eq!(place as u64, (run * page_size + slot % page_size) * x + d % x, "element {n}");
    }
    Ok(())
}
