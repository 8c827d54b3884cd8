//! A cache of any type, written by one `AppendKv` launch a layer.

use anyhow::Result;
use kvrope::{AppendKv, Cpy, DType, Layout, Prepared, RopeTable, Stages, Tensor};

use super::{Cache, Format, Heads};
use crate::{Config, Devices};

pub struct KvropeCache {
    devices: Devices,
    writer: Writer,
    append: Prepared,
    /// The Hadamard of attention's output, and its size.
    unmix: Option<(Prepared, u32)>,
    heads: usize,
    /// Room for the rotated queries of any one call.
    queries: candle_core::Tensor,
    store: Store,
}

enum Store {
    /// candle's own f32 tensors, which attention reads where they lie.
    Shared(Vec<candle_core::Tensor>),
    /// A type or a device that candle can't read, so each layer in turn is decoded for it.
    Encoded { layers: Vec<Tensor<'static>>, decode: Prepared, decoded: candle_core::Tensor },
}

impl KvropeCache {
    /// Allocates all memory and compiles all kernels that `capacity` tokens can need.
    pub fn new(
        config: &Config,
        devices: &Devices,
        format: Format,
        capacity: usize,
    ) -> Result<Self> {
        let device = &devices.kvrope;
        let zeros = |shape: &[usize]| {
            candle_core::Tensor::zeros(shape, candle_core::DType::F32, &devices.candle)
        };
        let placeholder = |dtype, shape: &[usize]| {
            let shape: Vec<u64> = shape.iter().map(|&size| size as u64).collect();
            let layout = Layout::contiguous(dtype, &shape)?;
            Tensor::new(device.placeholder(layout.required_bytes()), layout)
        };

        let shape = config.cache_shape(capacity)?;
        let cache = placeholder(format.dtype, &shape)?;
        let qkv = placeholder(DType::F32, &[capacity, config.packed_heads(), config.head_dim])?;
        let q = placeholder(DType::F32, &[config.heads, capacity, config.head_dim])?;

        let hadamard = format.hadamard.then_some(config.head_dim as u32);
        let writer = Writer {
            rope: device.rope(&config.rope)?,
            stages: hadamard.map_or(Stages::new(), |size| Stages::new().hadamard(size)),
            counting: device.tensor(&Vec::from_iter(0..capacity as u32), &[capacity as u64])?,
        };
        let append = writer.with_call(0, &qkv, &q, &cache, |call| device.prepare(call))?;
        let unmix = match hadamard {
            Some(size) => Some((device.prepare(&Cpy::new(&q, &q).hadamard(size))?, size)),
            None => None,
        };

        let layers = 0..config.llama.num_hidden_layers;
        let store = if format.dtype == DType::F32 && devices.share_memory() {
            Store::Shared(layers.map(|_| zeros(&shape)).collect::<Result<_, _>>()?)
        } else {
            let layers = layers.map(|_| device.zeros(format.dtype, cache.shape()));
            Store::Encoded {
                layers: layers.collect::<Result<_, _>>()?,
                decode: device.prepare(&Cpy::new(&cache, &placeholder(DType::F32, &shape)?))?,
                decoded: zeros(&shape)?,
            }
        };
        let queries = zeros(&[config.heads * capacity, config.head_dim])?;
        Ok(Self {
            devices: devices.clone(),
            writer,
            append,
            unmix,
            heads: config.heads,
            queries,
            store,
        })
    }
}

impl Cache for KvropeCache {
    fn append(&mut self, layer: usize, start: usize, qkv: &candle_core::Tensor) -> Result<Heads> {
        let Self { ref devices, ref writer, ref append, heads, .. } = *self;
        let (tokens, _, head_dim) = qkv.dims3()?;
        let q = self.queries.narrow(0, 0, heads * tokens)?.reshape((heads, tokens, head_dim))?;
        let write_to = |cache: &Tensor<'_>| {
            devices.lend(qkv, |qkv| {
                devices.lend(&q, |q| {
                    Ok(writer.with_call(start as u64, qkv, q, cache, |call| append.run(call))?)
                })
            })
        };

        let len = start + tokens;
        let kv = match &self.store {
            Store::Shared(layers) => {
                devices.lend(&layers[layer], write_to)?;
                layers[layer].narrow(2, 0, len)?
            }
            Store::Encoded { layers, decode, decoded } => {
                write_to(&layers[layer])?;
                let stored = layers[layer].narrow(2, 0, len as u64)?;
                let kv = decoded.narrow(2, 0, len)?;
                devices.lend(&kv, |kv| Ok(decode.run(&Cpy::new(&stored, kv))?))?;
                kv
            }
        };
        Ok(Heads { q, kv })
    }

    fn unmix(&self, attended: &candle_core::Tensor) -> Result<()> {
        let Some((unmix, size)) = &self.unmix else { return Ok(()) };
        self.devices.lend(attended, |heads| Ok(unmix.run(&Cpy::new(heads, heads).hadamard(*size))?))
    }
}

/// What all of a sequence's writes have in common.
struct Writer {
    rope: RopeTable,
    stages: Stages<'static, 'static>,
    /// 0, 1, 2 and so on. A token's slot is its position, so a range of this serves as both, and
    /// no step uploads anything.
    counting: Tensor<'static>,
}

impl Writer {
    /// Describes one layer's write, for `finish` to prepare or run. `q_out` and `cache` are
    /// head-major, which to kvrope is only a matter of strides.
    fn with_call<'m, R>(
        &self,
        start: u64,
        qkv: &Tensor<'m>,
        q_out: &Tensor<'m>,
        cache: &Tensor<'m>,
        finish: impl FnOnce(&AppendKv<'_, 'm>) -> kvrope::Result<R>,
    ) -> kvrope::Result<R> {
        let (tokens, heads, kv_heads) = (qkv.shape()[0], q_out.shape()[0], cache.shape()[1]);
        let q = qkv.narrow(1, 0, heads)?;
        let k = qkv.narrow(1, heads, kv_heads)?;
        let v = qkv.narrow(1, heads + kv_heads, kv_heads)?;
        let q_out = q_out.permute(&[1, 0, 2])?;
        let cache = cache.permute(&[0, 2, 1, 3])?;
        let (k_cache, v_cache) = (cache.narrow(0, 0, 1)?, cache.narrow(0, 1, 1)?);
        let positions = self.counting.narrow(0, start, tokens)?;

        finish(
            &AppendKv::new(&k, &k_cache, &positions)
                .rope(&positions, &self.rope)
                .queries(&q, &q_out)
                .values(&v, &v_cache)
                .query_stages(self.stages)
                .key_stages(self.stages)
                .value_stages(self.stages),
        )
    }
}
