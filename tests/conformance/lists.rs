//! Lists of slots whose meaning a race or a coincidence of sizes could change.

use kvrope::DType::{F32, I32};
use kvrope::{
    ApplyRope, Backend, Device, Error, Layout, MoveKv, Result, Rope, RopeMode, SetRows, Shift,
    Tensor,
};

use crate::{all_bytes, common, wave};

fn list(device: &Device, indices: impl IntoIterator<Item = i32>) -> Result<Tensor<'static>> {
    let indices = Vec::from_iter(indices);
    device.tensor(&indices, &[indices.len() as u64])
}

#[test]
fn a_slide_and_a_swap_read_every_slot_before_they_write_one() -> Result<()> {
    const SLOTS: i32 = 4096;
    let values = |slots: &[i32]| Vec::from_iter(slots.iter().flat_map(|&slot| [slot as f32; 8]));
    let all = Vec::from_iter(0..SLOTS);
    let slides =
        [1, SLOTS - 1].map(|by| Vec::from_iter(all.iter().map(|slot| (slot + by) % SLOTS)));
    for device in common::devices() {
        for from in slides.iter().chain([&all.iter().map(|slot| slot ^ 1).collect()]) {
            let cache = device.tensor(&values(&all), &[SLOTS as u64, 1, 8])?;
            let [sources, to] = [from, &all].map(|slots| list(&device, slots.clone()));
            device.run(&MoveKv::slots(&cache, &sources?, &cache, &to?))?;
            assert!(cache.to_vec::<f32>()? == values(from), "{device:?}, from {:?}", &from[..3]);
        }
    }
    Ok(())
}

/// These are too large for the scratch, so they go by slices of heads, and of one head's columns.
#[test]
fn a_large_move_goes_slice_by_slice() -> Result<()> {
    const PAGE_BYTES: usize = 9 << 20;
    let period = Vec::from_iter(0..251_u8);
    let mut before = period.repeat(4 * PAGE_BYTES / period.len() + 1);
    before.truncate(4 * PAGE_BYTES);
    let expected = [&before[3 * PAGE_BYTES..], &before[..3 * PAGE_BYTES]].concat();
    for device in common::devices().iter().filter(|device| device.backend() != Backend::Reference) {
        for [heads, width] in [[9, 4096], [1, 9 * 4096]] {
            let layout = Layout::contiguous(F32, &[4, 64, heads, width])?;
            let cache = Tensor::new(device.upload(&before)?, layout)?;
            let (from, to) = (list(device, [3, 0, -1, 1, 2])?, list(device, [0, 1, 1, 2, 3])?);
            device.run(&MoveKv::pages(&cache, &from, &cache, &to))?;
            assert!(all_bytes(&cache) == expected, "{heads} heads on {device:?}");
        }
    }
    Ok(())
}

#[test]
fn a_slot_that_is_listed_twice_is_shifted_once() -> Result<()> {
    for device in common::devices() {
        let rope = device.rope(&Rope::new(RopeMode::Neox, 8, 1e4))?;
        let shifted = |times: usize| {
            let cache = device.tensor(&wave(8 * 64), &[64, 1, 8])?;
            let rows = list(&device, (0..64).cycle().take(64 * times))?;
            let deltas = list(&device, vec![5; 64 * times])?;
            device.run(&Shift::new(&cache, &deltas, &rope).rows(&rows))?;
            cache.to_vec::<f32>()
        };
        assert_ne!(shifted(1)?, wave(8 * 64));
        assert_eq!(shifted(20)?, shifted(1)?, "{device:?}");
    }
    Ok(())
}

/// Walking their heads would take hours.
#[test]
fn a_cache_without_slots_is_not_walked() -> Result<()> {
    for device in common::devices() {
        let (cache, slot) = (device.zeros(F32, &[0, 1 << 40, 2])?, list(&device, [0])?);
        device.run(&MoveKv::slots(&cache, &slot, &cache, &slot))?;
        assert!(device.take_row_fault()?, "{device:?}");
        let (rope, delta) = (device.rope(&Rope::new(RopeMode::Neox, 2, 1e4))?, list(&device, [1])?);
        device.run(&Shift::new(&cache, &delta, &rope).rows(&slot))?;
        assert!(device.take_row_fault()?, "{device:?}");
    }
    Ok(())
}

#[test]
fn tokens_are_scattered_as_tokens_whatever_their_number() -> Result<()> {
    let device = Device::cpu();
    for tokens in [7, 8] {
        let values = Vec::from_iter((0..tokens * 16).map(|n| n as f32));
        let src = device.tensor(&values, &[tokens as u64, 8, 2])?;
        let (rows, dst) = (list(&device, (0..tokens).rev())?, device.zeros(F32, &[8, 8, 2])?);
        device.run(&SetRows::tokens(&src, &rows, &dst))?;
        let reversed = Vec::from_iter(values.chunks(16).rev().flatten().copied());
        assert_eq!(dst.to_vec::<f32>()?[..values.len()], reversed);
        if tokens == 7 {
            let error = device.run(&SetRows::new(&src, &rows, &dst)).unwrap_err();
            assert!(error.to_string().contains("SetRows::tokens"), "{error}");
        }
    }
    Ok(())
}

#[test]
fn positions_that_could_be_axes_or_sequences_are_refused() -> Result<()> {
    let device = Device::cpu();
    let rope = device.rope(&Rope::new(RopeMode::Mrope, 8, 1e4).sections([2, 1, 1, 0]))?;
    let check = |batches, shape: &[u64]| {
        let heads = device.zeros(F32, &[batches, 5, 1, 8])?;
        let positions = device.zeros(I32, shape)?;
        device.check(&ApplyRope::new(&heads, &positions, &heads, &rope)).map(drop)
    };
    for size in [3, 4] {
        for ambiguous in [&[size, 5][..], &[1, 1, size, 5]] {
            assert!(matches!(check(size, ambiguous), Err(Error::Shape { .. })), "{ambiguous:?}");
            check(2, ambiguous)?;
        }
        check(size, &[size, 1, 5])?;
        check(size, &[3, size, 5])?;
    }
    Ok(())
}
