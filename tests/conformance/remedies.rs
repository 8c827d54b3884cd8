//! A balanced and exact cache stays right through every operation, on every back end.

use kvrope::{Balance, Cache, CacheLayout, DType, Device, Formats, Result};

use crate::common::remedied::{DEFAULT, Scene, converse, rearrange};
use crate::{common, wave};

#[test]
fn the_first_and_the_latest_tokens_are_exact() -> Result<()> {
    for device in common::devices() {
        converse(&device, DEFAULT, 160, 64)?;
        converse(&device, "nvfp4+exact/q4_1", 160, 96)?;
    }
    Ok(())
}

#[test]
fn the_last_of_the_tokens_that_share_a_line_takes_it() -> Result<()> {
    for device in common::devices() {
        let mut scene = Scene::new(&device, DEFAULT, 100, 64)?;
        scene.append(0..100, true)?;
        // A sliding window wraps around: 96 to 99 share the lines of 8 to 11, as 70 does that of 26.
        scene.append([70].into_iter().chain(96..100).chain(0..30), true)?;
        scene.expect(1, 100, &[0..30, 74..92])?;
        // New keys alone renew the copies that there are.
        scene.append(20..40, false)?;
        scene.expect(1, 100, &[0..30, 74..92])?;
    }
    Ok(())
}

#[test]
fn attention_takes_each_entry_once_in_a_sequence_that_is_cut() -> Result<()> {
    for device in common::devices() {
        let entries = if common::takes_subset(&device) { 1500 } else { 6000 };
        let mut scene = Scene::new(&device, DEFAULT, entries, 64)?;
        scene.append(0..entries, true)?;
        scene.expect_attention(1, &[entries as i32, 300, entries as i32 - 20], false)?;
        scene.expect_attention(5, &[entries as i32; 3], true)?;
    }
    Ok(())
}

#[test]
fn copies_follow_moves_and_shifts() -> Result<()> {
    common::devices().iter().try_for_each(|device| rearrange(device, 80))
}

#[test]
fn a_balance_alone_serves_pages() -> Result<()> {
    for device in common::devices() {
        let mut scene = Scene::new(&device, "q4_0+balanced", 40, 32)?;
        scene.append(0..40, true)?;
        scene.expect(1, 40, &[])?;
        scene.expect_attention(3, &[40, 9, 3], true)?;
    }
    Ok(())
}

#[test]
fn an_empty_cache_gives_zeros() -> Result<()> {
    for device in common::devices() {
        let cache = Cache::zeros(&device, DEFAULT.parse::<Formats>()?, [1, 0, 2, 64])?;
        let (q, out) =
            (device.tensor(&wave(128), &[1, 2, 64])?, device.tensor(&wave(128), &[1, 2, 64])?);
        device.run(&cache.append(&q, &q, &device.tensor(&[-1], &[1])?)?)?;
        device.run(&cache.attend(&q, &out)?)?;
        assert_eq!(out.to_vec::<f32>()?, [0.0; 128]);
    }
    Ok(())
}

#[test]
fn what_remedies_cannot_serve_is_refused() -> Result<()> {
    let (device, formats) = (Device::cpu(), DEFAULT.parse::<Formats>()?);
    let cache = Cache::zeros(&device, formats, [2, 16, 1, 32])?;
    assert_eq!(cache.nbytes(), 2 * 16 * 2 * 18 + 8 * 32 + 2 * (256 + 48 * 2 * 64));
    let (heads, list) = (device.zeros(DType::F32, &[1, 1, 32])?, device.tensor(&[0], &[1])?);
    let out = device.zeros(DType::F32, &[1, 1, 32])?;
    let wider = Balance::measure(&wave(128), &wave(128), 2, 32)?;
    let refusals = [
        (device.run(&cache.attend(&heads, &out)?.pages(&list)), "format.exact"),
        (device.run(&cache.append(&heads, &heads, &list)?.keys_out(&out)), "format.balanced"),
        (cache.narrow(0, 1, 1).map(drop), "remedies"),
        (cache.set_balance(&wider), "128"),
        (cache.start_sequence(2, 0), "2"),
        (Cache::over(formats, cache.k.clone(), cache.v.clone()).map(drop), "remedies"),
        (
            Cache::with_remedies(formats, cache.k.clone(), cache.v.clone(), out.clone()).map(drop),
            "i32",
        ),
        (
            CacheLayout::new("f16+exact".parse::<Formats>()?, [1, 1, 1, 20]).planes().map(drop),
            "of 8",
        ),
        (Balance::measure(&wave(96), &wave(64), 2, 32).map(drop), "`q`"),
    ];
    for (outcome, text) in refusals {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(text), "{message}");
    }
    Ok(())
}
