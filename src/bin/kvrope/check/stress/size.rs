//! Tensors past 2³¹ elements, 4 GiB and a wgpu binding.
//!
//! Inputs are a few rows repeated on the device, and outputs are sampled.

use kvrope::DType::{self, *};
use kvrope::{
    AppendKv, ApplyRope, Attend, Cpy, Device, Layout, MoveKv, Preset, ReadKv, Rope, RopeMode,
    SetRows, Shift, Tensor,
};

use super::{Company, Numbers, ROTATED, Result, Stress, compare, encoded, require};

/// Rows before an input repeats. It is odd, so an index that wraps lands on other values.
pub(super) const PERIOD: u64 = 7;
/// Of a matrix with just over 2³¹ elements.
const ROWS: u64 = PERIOD * 6622;
const COLUMNS: u64 = 32 * 1449;
const HEADS: [u64; 2] = [8, 128];
const TOKEN: u64 = HEADS[0] * HEADS[1];
/// The bytes of a cache.
pub(super) const PAST_A_BINDING: u64 = 150_001 * 2048;
pub(super) const PAST_4_GIB: u64 = (4 << 30) + (64 << 20);
const RANDOM_SAMPLES: usize = 40;

pub(super) fn all() -> Vec<Stress> {
    let mut all = Vec::new();
    for (from, to, rows, transposed) in [
        (F8E4M3, F8E4M3, ROWS, false),
        (F8E4M3, F8E5M2, ROWS, false),
        (F8E4M3, Q8_0, ROWS, false),
        (F8E4M3, F8E4M3, ROWS, true),
        (F16, Bf16, ROWS, false),
        (F16, F16, ROWS, true),
        (F8E4M3, F8E5M2, 2 * ROWS, false),
        (F16, F32, PERIOD * 211, false),
    ] {
        let layout = if transposed { "transposed" } else { "dense" };
        let name = format!("size/cpy/{from}-{to}-{rows}x{COLUMNS}-{layout}");
        all.push(Stress::new(name, Company::Small, move |device, numbers| {
            cpy(device, numbers, [from, to], rows, transposed)
        }));
    }
    // Past 128 MiB, 2 GiB and 2³¹ elements.
    for tokens in [10_001, 150_001, 300_001].map(|periods| PERIOD * periods) {
        let name = format!("size/rope/{tokens}-tokens");
        all.push(Stress::new(name, Company::Small, move |d, numbers| rope(d, numbers, tokens)));
    }
    for (name, dtype, bytes, write) in [
        ("set_rows/65537x1024", F16, 65_537 * 2048, set_rows as Write),
        ("set_rows/f16-past-4-gib", F16, PAST_4_GIB, set_rows),
        ("set_rows/q8_0-past-4-gib", Q8_0, PAST_4_GIB, set_rows),
        ("append_kv-and-shift/f16-past-4-gib", F16, PAST_4_GIB, append_and_shift),
        ("append_kv-and-shift/q8_0-past-4-gib", Q8_0, PAST_4_GIB, append_and_shift),
        ("move_kv-and-read_kv/f16-past-a-binding", F16, PAST_A_BINDING, move_and_read),
        ("move_kv-and-read_kv/f16-past-4-gib", F16, PAST_4_GIB, move_and_read),
        ("move_kv-and-read_kv/q8_0-past-4-gib", Q8_0, PAST_4_GIB, move_and_read),
        ("attend/slots-of-f16-past-a-binding", F16, PAST_A_BINDING, attend),
        ("attend/slots-of-q8_0-past-4-gib", Q8_0, PAST_4_GIB, attend),
    ] {
        all.push(Stress::new(format!("size/{name}"), Company::Small, move |device, numbers| {
            let cache = |device: &Device, slots| device.zeros(dtype, &[slots, HEADS[0], HEADS[1]]);
            far_slots(device, numbers, cache, bytes, write)
        }));
    }
    let name = "size/serving/append_kv-and-shift/int8_per_head-past-4-gib";
    all.push(Stress::new(name, Company::Small, move |device, numbers| {
        far_slots(device, numbers, keys_with_scales, PAST_4_GIB, append_and_shift)
    }));
    all
}

/// Entries of the first axis: the ends, some at random, and those where the number of an element
/// or of a byte passes a power of two from 2²⁷ on.
fn samples(tensor: &Tensor<'_>, numbers: &mut Numbers) -> Vec<u64> {
    let (layout, count) = (tensor.layout(), tensor.shape()[0]);
    let mut samples = vec![0, count - 1];
    for size in [layout.len() / count, layout.strides()[0]] {
        let edges = (27..=34).map(|bits| (1 << bits) / size);
        samples.extend(edges.flat_map(|edge| [edge - 1, edge, edge + 1]));
    }
    samples.extend((0..RANDOM_SAMPLES).map(|_| numbers.0.u64(..count)));
    samples.retain(|&sample| sample < count);
    samples.sort_unstable();
    samples.dedup();
    samples
}

/// A tensor of `shape` that repeats `tile` all through.
pub(super) fn repeated(tile: &Tensor<'static>, shape: &[u64]) -> Result<Tensor<'static>> {
    let (device, dtype, len) = (tile.buffer().device(), tile.dtype(), tile.layout().len());
    let whole = device.zeros(dtype, shape)?;
    let repeats = [whole.layout().len() / len, len];
    let layout = Layout::strided(dtype, &repeats, &[0, dtype.block_bytes()], 0)?;
    device.run(&Cpy::new(&Tensor::new(tile.buffer().clone(), layout)?, &whole))?;
    Ok(whole)
}

fn cpy(
    device: &Device,
    numbers: &mut Numbers,
    [from, to]: [DType; 2],
    rows: u64,
    transposed: bool,
) -> Result {
    let dst = device.zeros(to, &if transposed { [COLUMNS, rows] } else { [rows, COLUMNS] })?;
    let tile = encoded(device, from, &numbers.values(PERIOD * COLUMNS), &[PERIOD, COLUMNS])?;
    let src = repeated(&tile, &[rows, COLUMNS])?;
    device.run(&Cpy::new(&if transposed { src.permute(&[1, 0])? } else { src }, &dst))?;
    let converted: Vec<f32> =
        encoded(&Device::reference(), to, &tile.to_vec()?, tile.shape())?.to_vec()?;
    let at = |row: u64, column: u64| converted[(row % PERIOD * COLUMNS + column) as usize];
    for row in samples(&dst, numbers) {
        let value = |n| if transposed { at(n, row) } else { at(row, n) };
        let expected: Vec<f32> = (0..dst.shape()[1]).map(value).collect();
        compare(&format!("dst[{row}]"), &expected, &dst.narrow(0, row, 1)?.to_vec()?, 0.0)?;
    }
    Ok(())
}

fn rotation() -> Rope {
    Rope::new(RopeMode::Neox, HEADS[1] as u32, 1e6)
}

fn rope(device: &Device, numbers: &mut Numbers, tokens: u64) -> Result {
    let (values, positions) = (numbers.values(PERIOD * TOKEN), numbers.positions(tokens));
    let rotate = |heads: &Tensor<'static>, positions: &[i32]| {
        let device = heads.buffer().device();
        let positions = device.tensor(positions, &heads.shape()[..1])?;
        device.run(&ApplyRope::new(heads, &positions, heads, &device.rope(&rotation())?))
    };
    let tile = encoded(device, F16, &values, &[PERIOD * TOKEN])?;
    let heads = repeated(&tile, &[tokens, HEADS[0], HEADS[1]])?;
    rotate(&heads, &positions)?;
    for token in samples(&heads, numbers) {
        let values = &values[(token % PERIOD * TOKEN) as usize..][..TOKEN as usize];
        let expected = encoded(&Device::reference(), F16, values, &[1, HEADS[0], HEADS[1]])?;
        rotate(&expected, &positions[token as usize..][..1])?;
        let found = heads.narrow(0, token, 1)?.to_vec()?;
        compare(&format!("dst[{token}]"), &expected.to_vec()?, &found, ROTATED)?;
    }
    Ok(())
}

/// Writes tokens to their slots of a cache.
type Write = fn(&Tensor<'static>, &[i64], &Tensor<'static>) -> Result;

fn set_rows(src: &Tensor<'static>, slots: &[i64], cache: &Tensor<'static>) -> Result {
    let device = src.buffer().device();
    let flat = |tensor: &Tensor<'static>| tensor.reshape(&[tensor.shape()[0], TOKEN]);
    let rows = device.tensor(slots, &src.shape()[..1])?;
    Ok(device.run(&SetRows::new(&flat(src)?, &rows, &flat(cache)?))?)
}

/// K and V are the two halves of each token's heads, in the cache too.
fn append_and_shift(src: &Tensor<'static>, slots: &[i64], cache: &Tensor<'static>) -> Result {
    let (device, half) = (src.buffer().device(), HEADS[0] / 2);
    let (k, v) = (src.narrow(1, 0, half)?, src.narrow(1, half, half)?);
    let (k_cache, v_cache) = (cache.narrow(1, 0, half)?, cache.narrow(1, half, half)?);
    let (rows, rope) = (device.tensor(slots, &src.shape()[..1])?, device.rope(&rotation())?);
    let positions = device.tensor(&vec![77_777; slots.len()], rows.shape())?;
    device.run(&AppendKv::new(&k, &k_cache, &rows).rope(&positions, &rope).values(&v, &v_cache))?;
    let mut deltas = vec![0; cache.shape()[0] as usize];
    slots.iter().for_each(|&slot| deltas[slot as usize] = -1234);
    let deltas = device.tensor(&deltas, &cache.shape()[..1])?;
    Ok(device.run(&Shift::new(&k_cache, &deltas, &rope))?)
}

/// The tokens are swapped in, shifted, moved in order between the two ends of the cache, read back,
/// and written again in reverse, so each step shows in the result.
fn move_and_read(src: &Tensor<'static>, slots: &[i64], cache: &Tensor<'static>) -> Result {
    let (device, count) = (src.buffer().device(), slots.len());
    let list = |entries: &[i64]| device.tensor(entries, &[entries.len() as u64]);
    let as_pages = |flat: &Tensor<'static>| flat.reshape(&[flat.shape()[0], 1, HEADS[0], HEADS[1]]);
    let (rows, each) = (list(slots)?, list(&Vec::from_iter(0..count as i64))?);
    let staging = device.zeros(cache.dtype(), src.shape())?;
    device.run(&Cpy::new(src, &staging))?;
    device.run(&MoveKv::pages(&as_pages(&staging)?, &each, &as_pages(cache)?, &rows))?;

    let (deltas, rope) = (list(&vec![-1234; count])?, device.rope(&rotation())?);
    device.run(&Shift::new(cache, &deltas, &rope).rows(&rows))?;

    let zigzag = (0..count).map(|n| slots[if n % 2 == 0 { n / 2 } else { count - 1 - n / 2 }]);
    let zigzag = Vec::from_iter(zigzag);
    let (from, to) = (list(&zigzag[1..])?, list(&zigzag[..count - 1])?);
    device.run(&MoveKv::slots(cache, &from, cache, &to).in_order(true))?;

    let out = device.zeros(F32, src.shape())?;
    device.run(&ReadKv::by_pages(&as_pages(cache)?, &rows, &out))?;
    set_rows(&out, &Vec::from_iter(slots.iter().rev().copied()), cache)
}

/// Each token is stored, attends to itself and the two before it, and is replaced by the result.
fn attend(src: &Tensor<'static>, slots: &[i64], cache: &Tensor<'static>) -> Result {
    let (device, count) = (src.buffer().device(), slots.len() as u64);
    set_rows(src, slots, cache)?;
    let (rows, length) =
        (device.tensor(slots, &[1, count])?, device.tensor(&[count as i64], &[1])?);
    let out = device.zeros(F32, src.shape())?;
    let call = Attend::new(src, cache, cache, &out).rows(&rows).lengths(&length);
    device.run(&call.window(3).scale(0.02))?;
    set_rows(&out, slots, cache)
}

/// Each head's scale lies beside its codes, and so as far into the buffer.
fn keys_with_scales(device: &Device, slots: u64) -> kvrope::Result<Tensor<'static>> {
    let (preset, [heads, size]) = (Preset::Int8PerHead, HEADS);
    let pages = device.zeros(U8, &[slots, preset.page_bytes(1, heads, size)?])?;
    preset.caches(&pages, 1, heads, size)?.k.reshape(&[slots, heads, size])
}

/// Slots all over a cache of `bytes` must end up like the first few of a small one on the CPU.
fn far_slots(
    device: &Device,
    numbers: &mut Numbers,
    zeros: impl Fn(&Device, u64) -> kvrope::Result<Tensor<'static>>,
    bytes: u64,
    write: Write,
) -> Result {
    let slot_bytes = zeros(&Device::reference(), 1)?.buffer().len();
    let count = bytes.min(device.info().largest_buffer()) / slot_bytes;
    let cache = zeros(device, count)?;
    let slots = samples(&cache, numbers);
    let (cpu, shape) = (Device::reference(), [slots.len() as u64, HEADS[0], HEADS[1]]);
    let (values, small) = (numbers.values(shape[0] * TOKEN), zeros(&cpu, shape[0])?);
    write(&cpu.tensor(&values, &shape)?, &Vec::from_iter(0..shape[0] as i64), &small)?;
    let rows: Vec<i64> = slots.iter().map(|&slot| slot as i64).collect();
    write(&device.tensor(&values, &shape)?, &rows, &cache)?;
    for slot in slots.iter().flat_map(|&slot| slot.saturating_sub(1)..count.min(slot + 2)) {
        let (expected, tolerance) = match slots.binary_search(&slot) {
            Ok(token) => (small.narrow(0, token as u64, 1)?.to_vec()?, 2.0 * ROTATED),
            Err(_) => (vec![0.0; TOKEN as usize], 0.0),
        };
        let found = cache.narrow(0, slot, 1)?.to_vec()?;
        compare(&format!("cache[{slot}]"), &expected, &found, tolerance)?;
    }
    require(!device.take_row_fault()?, "a valid slot raised the row fault")
}
