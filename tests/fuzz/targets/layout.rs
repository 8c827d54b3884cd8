//! Any numbers give a view or an error, and any views give a call or an error.
#![no_main]

use kvrope::{
    AppendKv, ApplyRope, Buffer, Cpy, DType, Device, Layout, Operation, Rope, RopeMode,
    RopeSetRows, Set, SetRows, Shift, Tensor,
};
use libfuzzer_sys::arbitrary::Unstructured;

const BYTES: u64 = 4096;

/// Mostly small, or else near a power of two.
fn number(data: &mut Unstructured<'_>) -> Option<u64> {
    Some(match data.arbitrary::<u8>().ok()? {
        small @ ..192 => small.into(),
        large => (1_u64 << (large - 192)).wrapping_add_signed(data.arbitrary::<i8>().ok()?.into()),
    })
}

fn numbers(data: &mut Unstructured<'_>, count: usize) -> Option<Vec<u64>> {
    (0..count).map(|_| number(data)).collect()
}

fn view(data: &mut Unstructured<'_>, buffer: &Buffer<'static>) -> Option<Tensor<'static>> {
    let (dtype, rank) = (*data.choose(DType::ALL).ok()?, data.int_in_range(0..=5).ok()?);
    let (shape, strides, offset) = (numbers(data, rank)?, numbers(data, rank)?, number(data)?);
    let layout = Layout::strided(dtype, &shape, &strides, offset).ok()?;
    let derived = match data.int_in_range(0..=5).ok()? {
        1 => layout.narrow(number(data)? as usize, number(data)?, number(data)?),
        2 => layout.permute(&Vec::from_iter(numbers(data, rank)?.into_iter().map(|n| n as usize))),
        3 => layout.reshape(&numbers(data, rank)?[..data.int_in_range(0..=rank).ok()?]),
        4 => Layout::contiguous(dtype, &shape),
        5 => Layout::from_ggml(dtype, &shape, &strides, offset),
        _ => Ok(layout),
    };
    Tensor::new(buffer.clone(), derived.ok()?).ok()
}

/// Runs what is small. The rest, and whatever lies in the placeholder, is only validated.
fn launch(device: &Device, is_small: bool, op: &impl Operation<'static>) {
    drop(if is_small { device.run(op) } else { device.prepare(op).map(drop) });
}

fn call(data: &mut Unstructured<'_>) -> Option<()> {
    let cpu = Device::cpu();
    let is_real = data.arbitrary().ok()?;
    let vast = cpu.placeholder_for(Layout::contiguous(DType::U8, &[1 << 60]).unwrap());
    let buffer = if is_real { cpu.allocate(BYTES).ok()? } else { vast.buffer().clone() };
    let (op, mode) = (data.int_in_range(0..=6).ok()?, *data.choose(RopeMode::ALL).ok()?);
    let rope = cpu.rope(&Rope::new(mode, 2, 1e4).sections([1; 4])).ok()?;
    let views = (0..[2, 2, 2, 3, 3, 4, 5][op]).map(|_| view(data, &buffer));
    let t = views.collect::<Option<Vec<_>>>()?;
    let is_small = t.iter().all(|tensor| tensor.layout().len() <= 2 * BYTES);
    match op {
        0 => launch(&cpu, is_small, &Cpy::new(&t[0], &t[1])),
        1 => {
            let (offset, strides) = (number(data)?, numbers(data, t[0].shape().len())?);
            launch(&cpu, is_small, &Set::new(&t[0], &t[1], offset, &strides));
        }
        2 => launch(&cpu, is_small, &Shift::new(&t[0], &t[1], &rope)),
        3 => launch(&cpu, is_small, &SetRows::new(&t[0], &t[1], &t[2])),
        4 => launch(&cpu, is_small, &ApplyRope::new(&t[0], &t[1], &t[2], &rope)),
        5 => launch(&cpu, is_small, &RopeSetRows::new(&t[0], &t[1], &t[2], &t[3], &rope)),
        _ => launch(&cpu, is_small, &AppendKv::new(&t[0], &t[1], &t[2]).values(&t[3], &t[4])),
    }
    Some(())
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    call(&mut Unstructured::new(data));
});
