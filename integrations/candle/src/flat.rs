//! A cache that a batch of sequences fills from the start.

use candle_core::{DType, Tensor};
use kvrope::{CacheLayout, Layout};

use crate::balance::{Balances, SAMPLE};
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
    balancing: Balancing,
    /// The sequence with the least padding, which is the one to sample.
    longest: usize,
}

/// How far a cache is in finding the balance of its keys.
#[derive(Debug)]
enum Balancing {
    /// It has the queries, keys and values of all tokens so far, to write them again once it knows.
    Sampling(Option<[Tensor; 3]>),
    Known(Balances),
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
    /// whenever it is full. The formats become [those for a model](Formats::for_model), and it
    /// finds their balance from its first tokens, with one wait for the device.
    pub fn new(rotary: &Rotary, formats: impl Into<Formats>, capacity: usize) -> Self {
        let (rotary, formats) = (rotary.clone(), formats.into());
        Self {
            rotary,
            formats,
            step: capacity.max(1),
            len: 0,
            room: None,
            balancing: Balancing::Sampling(None),
            longest: 0,
        }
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
        self.extend([q, k, v], attention.starts, |room, q, len| {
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
        self.extend([q, k, v], None, |room, q, len| {
            let ((k, v), Formats { keys, values }) =
                (room.store.codes(), room.store.layout.formats);
            let is_changed = keys.balanced || keys.hadamard.or(values.hadamard).is_some();
            if [k.dtype(), v.dtype()] == dtypes && !is_changed {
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
        *self = Self::new(&self.rotary, self.formats, self.step);
    }

    /// Stores the tokens, and hands the rotated queries and the new length to `finish`. The tokens
    /// count, and a larger room is kept, only if that succeeds too.
    fn extend<T>(
        &mut self,
        qkv @ [_, k, v]: [&Tensor; 3],
        starts: Option<&Tensor>,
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
        let formats = room.store.layout.formats;
        let (is_exact, is_balanced) = (formats.is_exact(), formats.keys.balanced);
        let is_wanted = |starts: &&Tensor| start == 0 && starts.dims() == [batch];
        if let Some(starts) = starts.filter(is_wanted).filter(|_| is_exact || is_balanced) {
            let starts = starts.to_dtype(DType::U32)?.to_vec1()?;
            self.longest = (0..batch).min_by_key(|&sequence| starts[sequence]).unwrap_or(0);
            is_exact.then(|| room.store.start_at(&starts)).transpose()?;
        }
        let balancing = self.sample(room, qkv)?;
        let result = finish(room, room.write(qkv, start)?, len)?;
        (self.len, self.room) = (len, grown.or(self.room.take()));
        if let Some(balancing) = balancing {
            self.balancing = balancing;
        }
        Ok(result)
    }

    /// Adds a step to the sample, and balances the cache once that is large enough.
    fn sample(&self, room: &Room, step: [&Tensor; 3]) -> Result<Option<Balancing>> {
        let Balancing::Sampling(earlier) = &self.balancing else { return Ok(None) };
        if !room.store.layout.formats.keys.balanced || step[1].elem_count() == 0 {
            return Ok(None);
        }
        let tokens = heads_shape("k", step[1])?[2];
        let skipped = tokens.saturating_sub(SAMPLE + 1);
        let joined = |n: usize| {
            let new = step[n].narrow(2, skipped, tokens - skipped)?.force_contiguous()?;
            let Some(earlier) = earlier else { return Ok(new) };
            Tensor::cat(&[earlier[n].narrow(2, 0, self.len)?.to_dtype(new.dtype())?, new], 2)
        };
        let all = [joined(0)?, joined(1)?, joined(2)?];
        if self.len + tokens <= SAMPLE {
            return Ok(Some(Balancing::Sampling(Some(all))));
        }
        let balances = Balances::measure(
            &self.rotary,
            &all[0].get(self.longest)?,
            &all[1].get(self.longest)?,
        )?;
        room.store.rebalance(balances.for_capacity(room.capacity), room.slots(0, self.len)?)?;
        let [q, k, v] = all.map(|all| all.narrow(2, 0, self.len));
        room.write([&q?, &k?, &v?], 0)?;
        Ok(Some(Balancing::Known(balances)))
    }

    /// Room for `len` tokens, with a copy of those so far.
    fn grown(&self, k_shape: [usize; 4], value_size: usize, len: usize) -> Result<Room> {
        let [batch, heads, _, key_size] = k_shape;
        let capacity = len.max(1).next_multiple_of(self.step);
        let shape = [batch, capacity, heads, key_size].map(|size| size as u64);
        let formats = self.formats.for_model(key_size as u64, value_size as u64)?;
        let layout = CacheLayout::new(formats, shape).value_size(value_size as u64);
        let store = Store::new(&self.rotary, layout.head_major(true))?;
        let last = (batch.max(1) * capacity) as i64;
        let counting = Tensor::arange(0, last + 1, self.rotary.candle())?;
        let room = Room { store, batch, capacity, counting };
        let Some(old) = &self.room else { return Ok(room) };
        room.store.take_over(&old.store)?;
        if let Balancing::Known(balances) = &self.balancing
            && balances.for_capacity(capacity) != balances.for_capacity(old.capacity)
        {
            room.store.rebalance(balances.for_capacity(capacity), room.slots(0, self.len)?)?;
        }
        Ok(room)
    }
}

impl Room {
    /// Stores the tokens from position `start` on, and gives their rotated queries.
    fn write(&self, qkv: [&Tensor; 3], start: usize) -> Result<Tensor> {
        let tokens = heads_shape("k", qkv[1])?[2];
        let positions = self.numbers("positions", start, &[(tokens, 1)])?;
        self.store.write(qkv, positions, self.slots(start, tokens)?)
    }

    fn slots(&self, start: usize, tokens: usize) -> Result<Operand<'_>> {
        self.numbers("slots", start, &[(self.batch, self.capacity), (tokens, 1)])
    }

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
