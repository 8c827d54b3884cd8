//! Writes a token to a cache from an engine's own wgpu device, buffers and command encoder.

use kvrope::wgpu30::{self, wgpu};
use kvrope::{AppendKv, DType, Layout, Rope, RopeMode, Tensor};
use pollster::block_on;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The engine's device, with WebGPU's default limits, and its buffers.
    let adapter = block_on(wgpu::Instance::default().request_adapter(&Default::default()))?;
    let (gpu, queue) = block_on(adapter.request_device(&Default::default()))?;
    let [keys, step, cache] = [1024, 8, 4096].map(|size| {
        gpu.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage: wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_DST,
            mapped_at_creation: false,
        })
    });

    // Once: describe the memory, compile, and bind.
    let device = wgpu30::adopt(&gpu, &queue)?;
    let tensor = |buffer, start: u64, dtype, shape: &[u64]| {
        Tensor::new(wgpu30::buffer(&device, buffer, start..)?, Layout::contiguous(dtype, shape)?)
    };
    let k = tensor(&keys, 0, DType::F32, &[1, 2, 64])?;
    let k_cache = tensor(&cache, 0, DType::F16, &[16, 2, 64])?;
    let position = tensor(&step, 0, DType::I32, &[1])?;
    let slot = tensor(&step, 4, DType::I32, &[1])?;
    let rope = device.rope(&Rope::new(RopeMode::Neox, 64, 10_000.0))?;
    let layer = AppendKv::new(&k, &k_cache, &slot).rope(&position, &rope);
    let call = device.prepare(&layer)?.bind(&layer)?;

    // For each token: record the call among the engine's own commands.
    queue.write_buffer(&keys, 0, bytemuck::cast_slice(&[1.0_f32; 2 * 64]));
    for token in 0..3_i32 {
        queue.write_buffer(&step, 0, bytemuck::cast_slice(&[token, token]));
        let mut encoder = gpu.create_command_encoder(&Default::default());
        wgpu30::record(&call, &mut encoder)?;
        queue.submit([encoder.finish()]);
    }

    let key: Vec<f32> = k_cache.narrow(0, 2, 1)?.to_vec()?;
    println!("{} cached a key that starts {:?}", device.info(), &key[..4]);
    Ok(())
}
