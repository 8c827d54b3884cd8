//! Attention over gigabytes, again and again, from many threads, and right after a write.

use kvrope::DType::{self, *};
use kvrope::{AppendKv, Attend, Cpy, Device, Tensor};

use super::size::{PAST_4_GIB, PAST_A_BINDING, PERIOD, repeated};
use super::{Company, Numbers, Result, Stress, bytes, compare, encoded, require};

const THREADS: usize = 8;
/// Ample for a mean of values below 1, and far below what a wrong entry costs among a few.
const ATTENDED: f32 = 0.01;

pub(super) fn all() -> Vec<Stress> {
    let mut all = vec![
        Stress::new("race/attend/the-same-bits-on-eight-threads", Company::Any, same_bits),
        Stress::new(
            "order/attend/entries-and-lengths-from-the-kernel-before",
            Company::Any,
            decode,
        ),
    ];
    for (name, dtype, bytes) in [
        ("f16-past-a-binding", F16, PAST_A_BINDING),
        ("f16-past-4-gib", F16, PAST_4_GIB),
        ("q8_0-past-4-gib", Q8_0, PAST_4_GIB),
    ] {
        let name = format!("size/attend/one-sequence-of-{name}");
        all.push(Stress::new(name, Company::Small, move |device, numbers| {
            one_sequence(device, numbers, dtype, bytes)
        }));
    }
    all
}

/// A dense cache repeats a few entries. So attending to all of it gives what those give, but for a
/// larger `lse`, and a window at its end gives what one at their end does.
fn one_sequence(device: &Device, numbers: &mut Numbers, dtype: DType, bytes: u64) -> Result {
    let (heads, size) = (8, 128);
    let tile_bytes = PERIOD * heads * size / dtype.block_len() * dtype.block_bytes();
    let repeats = bytes.min(device.info().largest_buffer()) / tile_bytes;
    let (entries, queries) = (numbers.values(PERIOD * heads * size), numbers.values(heads * size));
    let results = |device: &Device, repeats: u64| -> Result<Vec<f32>> {
        let tile = encoded(device, dtype, &entries, &[PERIOD * heads * size])?;
        let cache = repeated(&tile, &[1, repeats * PERIOD, heads, size])?;
        let q = device.tensor(&queries, &[1, heads, size])?;
        let (out, lse) = (device.zeros(F32, q.shape())?, device.zeros(F32, &[1, heads])?);
        let length = device.tensor(&[(repeats * PERIOD) as i64], &[1])?;
        let call = Attend::new(&q, &cache, &cache, &out).lengths(&length).lse(&lse).scale(0.5);
        device.run(&call.window(3))?;
        let mut results = out.to_vec()?;
        device.run(&call)?;
        results.extend(out.to_vec::<f32>()?);
        results.extend(lse.to_vec::<f32>()?.iter().map(|lse| lse - (repeats as f32).ln()));
        Ok(results)
    };
    let (expected, found) = (results(&Device::reference(), 1)?, results(device, repeats)?);
    compare("the window's output, the whole's and its lse", &expected, &found, ATTENDED)
}

/// Threads share a prepared call and a cache, and each must keep getting what its own queries gave
/// alone. One sequence is long, so that its work is split and merged.
fn same_bits(device: &Device, numbers: &mut Numbers) -> Result {
    let (entries, rounds) = if device.info().kind().is_gpu() { (8192, 100) } else { (512, 2) };
    let (pages, shape) = (4, [3, 1, 4, 64]);
    let cache = encoded(device, Q8_0, &numbers.values(pages * 16 * 64), &[pages, 16, 1, 64])?;
    let table = Vec::from_iter((0..3 * entries / 16).map(|_| numbers.0.i32(0..pages as i32)));
    let table = device.tensor(&table, &[3, entries / 16])?;
    let lengths = device.tensor(&[5, entries as i32 - 3, 70], &[3])?;
    let mut threads = Vec::new();
    for _ in 0..THREADS {
        let q = device.tensor(&numbers.values(shape.iter().product()), &shape)?;
        threads.push((q, device.zeros(F32, &shape)?));
    }
    let call = |(q, out): &(Tensor<'static>, Tensor<'static>)| {
        device.check(&Attend::new(q, &cache, &cache, out).pages(&table).lengths(&lengths))
    };
    let prepared = device.prepare(&call(&threads[0])?)?;
    let result = |own: &(Tensor<'static>, Tensor<'static>)| {
        own.1.write(&vec![0.0_f32; own.1.layout().len() as usize])?;
        prepared.run(&call(own)?)?;
        bytes(&own.1)
    };
    let alone = threads.iter().map(result).collect::<Result<Vec<_>>>()?;
    require(alone[0] != alone[1], "different queries gave the same output")?;
    let repeat = |own, alone: &Vec<u8>| {
        (0..rounds).try_for_each(|_| require(result(own)? == *alone, "a call gave other bits"))
    };
    std::thread::scope(|scope| {
        let spawn = |(own, alone)| scope.spawn(move || repeat(own, alone));
        let threads = Vec::from_iter(threads.iter().zip(&alone).map(spawn));
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a thread panicked")?)
    })
}

/// Each step copies a slot and a length into place, appends a token and attends, with no wait. The
/// token is its own query and so takes most of the weight: missing it shows.
fn decode(device: &Device, numbers: &mut Numbers) -> Result {
    let (steps, size) = (if device.info().kind().is_gpu() { 300 } else { 20 }, 64);
    let tokens = numbers.values(steps * size);
    let indices = Vec::from_iter((0..steps as i32).flat_map(|step| [step, step + 1]));
    let outputs = |device: &Device| -> Result<Vec<f32>> {
        let (tokens, out) =
            (device.tensor(&tokens, &[steps, 1, size])?, device.zeros(F32, &[steps, 1, size])?);
        let (all, current) = (device.tensor(&indices, &[steps, 2])?, device.zeros(I32, &[2])?);
        let (slot, length) = (current.narrow(0, 0, 1)?, current.narrow(0, 1, 1)?);
        let cache = device.zeros(F16, &[1, steps, 1, size])?;
        let (mut prepared, mut launches) = (Vec::new(), Vec::new());
        for step in 0..steps {
            let (token, out) = (tokens.narrow(0, step, 1)?, out.narrow(0, step, 1)?);
            let calls = [
                device.check(&Cpy::new(&all.narrow(0, step, 1)?, &current))?,
                device.check(&AppendKv::new(&token, &cache, &slot))?,
                device.check(
                    &Attend::new(&token, &cache, &cache, &out).lengths(&length).scale(0.4),
                )?,
            ];
            if step == 0 {
                prepared =
                    calls.iter().map(|call| device.prepare(call)).collect::<Result<_, _>>()?;
            }
            for (like, call) in prepared.iter().zip(&calls) {
                launches.push(like.bind(call)?);
            }
        }
        launches.iter().try_for_each(|bound| bound.launch())?;
        Ok(out.to_vec()?)
    };
    compare("the outputs", &outputs(&Device::reference())?, &outputs(device)?, ATTENDED)
}
