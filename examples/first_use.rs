//! Writes one token to a quantised cache and attends to it, on the best device there is.

use kvrope::{Cache, DType, Device, Rope, RopeMode};

fn main() -> kvrope::Result<()> {
    let device = Device::best()?;
    let rope = device.rope(&Rope::new(RopeMode::Neox, 64, 10_000.0))?;
    let cache = Cache::zeros(&device, DType::Q8_0, [1, 4096, 1, 64])?;

    // A sequence's first token, with four query heads, one key head and one value head.
    let qkv = device.tensor(&[0.5_f32; 6 * 64], &[1, 6, 64])?;
    let (q, k, v) = (qkv.narrow(1, 0, 4)?, qkv.narrow(1, 4, 1)?, qkv.narrow(1, 5, 1)?);
    let (at, length) = (device.tensor(&[0], &[1])?, device.tensor(&[1], &[1])?);
    let out = device.zeros(DType::F32, q.shape())?;

    // One launch rotates Q and K, and quantises K and V. Attention reads them where they lie.
    device.run(&cache.append(&k, &v, &at)?.rope(&at, &rope).queries(&q, &q))?;
    device.run(&cache.attend(&q, &out)?.lengths(&length))?;
    println!("{} gives {:?}", device.info(), &out.to_vec::<f32>()?[..4]);
    Ok(())
}
