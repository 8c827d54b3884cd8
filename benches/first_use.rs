//! How long a kernel's first use takes. Run it twice with a new `KVROPE_CACHE_DIR`: the first run
//! compiles, and the second loads from that cache.

use std::time::Instant;

use kvrope::{AppendKv, Cpy, DType, Device, Operation, Result, Rope, RopeMode, Stages};

fn time(device: &Device, name: &str, op: &impl Operation<'static>) -> Result<()> {
    device.synchronize()?;
    let start = Instant::now();
    device.run(op)?;
    println!("{:8.1} ms  {name}", start.elapsed().as_secs_f64() * 1e3);
    Ok(())
}

fn main() -> Result<()> {
    let device = Device::best()?;
    println!("{}", device.info());
    let rope = device.rope(&Rope::new(RopeMode::Neox, 128, 10_000.0))?;
    let weight = device.zeros(DType::F32, &[128])?;
    let all_stages = Stages::new().norm(1e-6).norm_weight(&weight).hadamard(128);
    for (dtype, stages, tokens, name) in [
        (DType::Bf16, Stages::new(), 1, "bf16, 1 token"),
        (DType::Q8_0, all_stages, 4096, "q8_0 with every stage, 4,096 tokens"),
        (DType::Iq4Nl, all_stages, 4096, "iq4_nl with every stage, 4,096 tokens"),
    ] {
        let heads = |dtype, count| device.zeros(dtype, &[tokens, count, 128]);
        let (q, kv) = (heads(DType::Bf16, 32)?, heads(DType::Bf16, 8)?);
        let (k_cache, v_cache) = (heads(dtype, 8)?, heads(dtype, 8)?);
        let at = device.zeros(DType::I32, &[tokens])?;
        let layer = AppendKv::new(&kv, &k_cache, &at).rope(&at, &rope).key_stages(stages);
        let layer = layer.queries(&q, &q).query_stages(stages);
        let layer = layer.values(&kv, &v_cache).value_stages(stages);
        time(&device, &format!("append_kv to {name}"), &layer)?;
        time(&device, &format!("cpy to {dtype}"), &Cpy::new(&kv, &k_cache))?;
    }
    Ok(())
}
