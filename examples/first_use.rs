//! Writes one token to a quantised cache, on the best device there is.

use kvrope::{AppendKv, DType, Device, Rope, RopeMode};

fn main() -> kvrope::Result<()> {
    let device = Device::best()?;
    let rope = device.rope(&Rope::new(RopeMode::Neox, 64, 10_000.0))?;

    // One token with four query heads, one key head and one value head, packed.
    let qkv = device.tensor(&[0.5_f32; 6 * 64], &[1, 6, 64])?;
    let (q, k, v) = (qkv.narrow(1, 0, 4)?, qkv.narrow(1, 4, 1)?, qkv.narrow(1, 5, 1)?);
    let k_cache = device.zeros(DType::Q8_0, &[16, 1, 64])?;
    let v_cache = device.zeros(DType::F16, &[16, 1, 64])?;
    let (positions, slots) = (device.tensor(&[1_000_000], &[1])?, device.tensor(&[3], &[1])?);

    // One launch rotates Q in place, rotates and quantises K, and stores K and V in slot 3.
    let layer = AppendKv::new(&k, &k_cache, &slots).rope(&positions, &rope);
    device.run(&layer.queries(&q, &q).values(&v, &v_cache))?;

    let key: Vec<f32> = k_cache.narrow(0, 3, 1)?.to_vec()?;
    println!("{} cached a key that starts {:?}", device.info(), &key[..4]);
    Ok(())
}
