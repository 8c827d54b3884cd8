//! One layer of DeepSeek V3.2 in vLLM's formats: latent attention, and the indexer beside it.

use kvrope::DType::{Bf16, F32};
use kvrope::{Cache, Device, Preset, Rope, RopeMode, Stages};

fn main() -> kvrope::Result<()> {
    let device = Device::best()?;
    let (positions, slots) = (device.tensor(&[7, 8], &[2])?, device.tensor(&[71, 72], &[2])?);

    // Attention: the projection holds the latent, and then the rotary key.
    let entries = Cache::zeros(&device, Preset::DeepSeekV32, [4, 64, 1, 576])?;
    let (q, kv) = (device.zeros(Bf16, &[2, 128, 192])?, device.zeros(Bf16, &[2, 1, 576])?);
    let (latent, k, weight) =
        (kv.narrow(2, 0, 512)?, kv.narrow(2, 512, 64)?, device.zeros(F32, &[512])?);
    let neighbours = device.rope(&Rope::new(RopeMode::Normal, 64, 10_000.0))?;
    device.run(
        &entries
            .append(&k, &latent, &slots)?
            .rope(&positions, &neighbours)
            .value_stages(Stages::new().norm(1e-6).norm_weight(&weight))
            .queries(&q, &q)
            .query_prefix(128),
    )?;

    // The indexer: another cache, and another pairing.
    let index = Cache::zeros(&device, Preset::DeepSeekIndexer, [4, 64, 1, 128])?;
    let (q, k) = (device.zeros(Bf16, &[2, 64, 128])?, device.zeros(Bf16, &[2, 1, 128])?);
    let (weight, bias) = (device.zeros(F32, &[128])?, device.tensor(&[0.5_f32; 128], &[128])?);
    let halves = device.rope(&Rope::new(RopeMode::Neox, 64, 10_000.0))?;
    device.run(
        &index
            .append(&k, None, &slots)?
            .rope(&positions, &halves)
            .key_stages(Stages::new().layer_norm(1e-6).norm_weight(&weight).norm_bias(&bias))
            .queries(&q, &q),
    )?;
    assert_eq!(index.k.to_vec::<f32>()?[71 * 128 + 127], 0.5);
    println!("the two caches take {} bytes", entries.nbytes() + index.nbytes());
    Ok(())
}
