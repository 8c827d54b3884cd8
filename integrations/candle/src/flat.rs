//! A cache that a batch of sequences fills from the start.

use candle_core::Tensor;
use kvrope::{CacheLayout, Layout};

use crate::lend::{Operand, heads_shape};
use crate::store::{Entries, Store};
use crate::{Attention, Error, Formats, Result, Rotary};

/// One layer's keys and values, in place of candle's `rope`, its `KvCache` and its attention.
#[derive(Debug)]
pub struct KvCache {
    rotary: Rotary,
    formats: Formats,
    /// The tokens by which it grows.
    step: usize,
    len: usize,
    room: Option<Room>,
}

#[derive(Debug)]
struct Room {
    store: Store,
    batch: usize,
    capacity: usize,
    /// 0, 1, 2 and so on, up to the number of slots. Views of it are every call's positions, slots,
    /// lengths and page table, so no step uploads anything.
    counting: Tensor,
}

impl KvCache {
    /// Like candle's, it takes its shape from the first call, and grows by `capacity` tokens
    /// whenever it is full. The formats become [those for a model](Formats::for_model).
    pub fn new(rotary: &Rotary, formats: impl Into<Formats>, capacity: usize) -> Self {
        let (rotary, formats) = (rotary.clone(), formats.into());
        Self { rotary, formats, step: capacity.max(1), len: 0, room: None }
    }

    /// Rotates `q` and `k` as the tokens that follow those in the cache, stores `k` and `v`, and gives
    /// causal attention over the cache as it lies. All four are `[batch, heads, tokens, head size]`.
    ///
    /// The inputs are f32, f16 or bf16 at any strides. The result has the dtype of `q`, and is
    /// contiguous once its heads and tokens are transposed.
    pub fn attend(
        &mut self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        attention: &Attention<'_>,
    ) -> Result<Tensor> {
        self.extend([q, k, v], |room, q, len| {
            let lengths = room.numbers("lengths", len, &[(room.batch, 0)])?;
            room.store.attend(&q, Entries::First(len), lengths, attention)
        })
    }

    /// [`attend`](Self::attend), for a model that keeps its own attention.
    ///
    /// Gives the rotated `q`, contiguous, and all keys and values so far, in the dtypes they came
    /// in. Those are views of a cache that has that dtype, and are decoded from any other.
    pub fn append(
        &mut self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
    ) -> Result<(Tensor, Tensor, Tensor)> {
        let dtypes = [k.dtype(), v.dtype()];
        self.extend([q, k, v], |room, q, len| {
            let ((k, v), Formats { keys, values }) =
                (room.store.codes(), room.store.layout.formats);
            if [k.dtype(), v.dtype()] == dtypes && keys.hadamard.or(values.hadamard).is_none() {
                return Ok((q, k.narrow(2, 0, len)?, v.narrow(2, 0, len)?));
            }
            let pages = room.numbers("pages", 0, &[(room.batch, 1), (1, 1)])?;
            room.store.read(pages, len, dtypes).map(|(k, v)| (q, k, v))
        })
    }

    /// The tokens that it holds.
    pub fn current_seq_len(&self) -> usize {
        self.len
    }

    /// Forgets all but the first `len` tokens, such as those after a rejected draft. Later calls
    /// overwrite them, also in views that earlier ones gave.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Forgets all tokens and their shape, and frees the memory.
    pub fn reset(&mut self) {
        (self.len, self.room) = (0, None);
    }

    /// Stores the tokens, and hands the rotated queries and the new length to `finish`. The tokens
    /// count, and a larger room is kept, only if that succeeds too.
    fn extend<T>(
        &mut self,
        qkv @ [_, k, v]: [&Tensor; 3],
        finish: impl FnOnce(&Room, Tensor, usize) -> Result<T>,
    ) -> Result<T> {
        let (k_shape @ [batch, _, tokens, _], v_shape) =
            (heads_shape("k", k)?, heads_shape("v", v)?);
        let (start, len) = (self.len, self.len + tokens);
        let mut grown = None;
        let room = match &self.room {
            Some(room) if room.batch != batch => {
                let expected = "of the batch that the cache holds, until it is reset";
                return Err(Error::Shape { operand: "k", found: k_shape.into(), expected });
            }
            Some(room) if len <= room.capacity => room,
            _ => grown.insert(self.grown(k_shape, v_shape[3], len)?),
        };
        let positions = room.numbers("positions", start, &[(tokens, 1)])?;
        let slots = room.numbers("slots", start, &[(batch, room.capacity), (tokens, 1)])?;
        let result = finish(room, room.store.write(qkv, positions, slots)?, len)?;
        (self.len, self.room) = (len, grown.or(self.room.take()));
        Ok(result)
    }

    /// Room for `len` tokens, with a copy of those so far.
    fn grown(&self, k_shape: [usize; 4], value_size: usize, len: usize) -> Result<Room> {
        let [batch, heads, _, key_size] = k_shape;
        let capacity = len.max(1).next_multiple_of(self.step);
        let shape = [batch, capacity, heads, key_size].map(|size| size as u64);
        let formats = self.formats.for_model(key_size as u64, value_size as u64)?;
        let layout = CacheLayout::new(formats, shape).value_size(value_size as u64);
        let store = Store::new(&self.rotary, layout.head_major(true))?;
        let old_planes = self.room.iter().flat_map(|room| &room.store.planes);
        store.planes.iter().zip(old_planes).try_for_each(|(new, old)| new.slice_set(old, 2, 0))?;
        let last = (batch.max(1) * capacity) as i64;
        let counting = Tensor::arange(0, last + 1, self.rotary.candle())?;
        Ok(Room { store, batch, capacity, counting })
    }
}

impl Room {
    /// The numbers from `first` on, with a size and a step for each axis.
    fn numbers<const N: usize>(
        &self,
        name: &'static str,
        first: usize,
        axes: &[(usize, usize); N],
    ) -> Result<Operand<'_>> {
        let bytes = |count: usize| (count * size_of::<i64>()) as u64;
        let (shape, strides) =
            (axes.map(|(size, _)| size as u64), axes.map(|(_, step)| bytes(step)));
        let layout = Layout::strided(kvrope::DType::I64, &shape, &strides, bytes(first))?;
        Ok(Operand::laid_out(name, &self.counting, layout))
    }
}
