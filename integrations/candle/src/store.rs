//! A cache in candle's tensors, and the calls on it. A flat cache has one head-major page for each
//! sequence.

use std::convert::identity;

use candle_core::{DType, Tensor};
use kvrope::{Balance, Cache, CacheLayout, Layout};

use crate::lend::{Operand, heads_shape};
use crate::{Attention, CacheType, Error, Result, Rotary};

#[derive(Debug)]
pub(crate) struct Store {
    pub rotary: Rotary,
    pub layout: CacheLayout,
    /// One for each of the layout's planes.
    pub planes: Vec<Tensor>,
}

impl Store {
    pub fn new(rotary: &Rotary, layout: CacheLayout) -> Result<Self> {
        if let Some(preset) = layout.formats.keys.preset.filter(|preset| preset.splits_keys()) {
            return Err(Error::Latent(preset));
        }
        if layout.value_size == 0 {
            return Err(Error::Shape {
                operand: "v",
                found: vec![0],
                expected: "of a head size above 0",
            });
        }
        let planes = layout.planes()?.map(|plane| zeros(rotary, plane)).collect::<Result<_>>()?;
        Ok(Self { rotary: rotary.clone(), layout, planes })
    }

    /// The codes of the keys and of the values.
    pub fn codes(&self) -> (&Tensor, &Tensor) {
        let key_planes = 1 + usize::from(self.layout.formats.keys.preset.is_some());
        (&self.planes[0], &self.planes[key_planes])
    }

    /// Takes the tokens and the remedies of a store with fewer slots.
    pub fn take_over(&self, old: &Self) -> Result<()> {
        let take = |(new, old): (&Tensor, &Tensor)| new.slice_set(old, new.rank() / 2, 0);
        Ok(self.planes.iter().zip(&old.planes).try_for_each(take)?)
    }

    /// Changes the balance. The keys in `slots` are stored anew, which rounds them once more.
    pub fn rebalance(&self, balance: &Balance, slots: Operand<'_>) -> Result<()> {
        let ([batch, tokens], [.., heads, size]) =
            ([0, 1].map(|axis| slots.layout.shape()[axis]), self.layout.shape);
        let keys =
            self.rotary.output(&[batch, tokens, heads, size].map(|n| n as usize), DType::F32)?;
        let operands = [slots, Operand::input("k", &keys)?.written()];
        self.run(Operand::written, operands, [], |cache, [slots, keys], []| {
            let stream = self.rotary.stream();
            stream.run(&cache.read_slots(slots, keys, None)?)?;
            // The balance goes up in kvrope's own stream.
            stream.synchronize()?;
            cache.set_balance(balance)?;
            stream.run(&cache.append(keys, None, slots)?)
        })
    }

    /// Tells the exact copies where each sequence's left padding ends.
    pub fn start_at(&self, starts: &[u32]) -> Result<()> {
        self.run(Operand::written, [], [], |cache, [], []| {
            // They go up in kvrope's own stream.
            self.rotary.stream().synchronize()?;
            (0..)
                .zip(starts)
                .try_for_each(|(sequence, &start)| cache.start_sequence(sequence, start))
        })
    }

    /// Gives the rotated queries.
    pub fn write(
        &self,
        [q, k, v]: [&Tensor; 3],
        positions: Operand<'_>,
        slots: Operand<'_>,
    ) -> Result<Tensor> {
        let rotated = self.rotary.output(&heads_shape("q", q)?, q.dtype())?;
        let operands = [
            Operand::heads("q", q)?,
            Operand::heads("k", k)?,
            Operand::heads("v", v)?,
            positions,
            slots,
            Operand::heads("q_out", &rotated)?.written(),
        ];
        self.run(
            Operand::written,
            operands,
            [],
            |cache, [q, k, v, positions, slots, q_out], []| {
                let call = cache.append(k, v, slots)?.queries(q, q_out);
                let call = self.rotary.table().map_or(call, |table| call.rope(positions, table));
                self.rotary.stream().run(&call)
            },
        )?;
        Ok(rotated)
    }

    /// Attention of rotated queries, whose last token is entry `lengths[b] − 1`.
    pub fn attend(
        &self,
        q: &Tensor,
        entries: Entries<'_>,
        lengths: Operand<'_>,
        attention: &Attention<'_>,
    ) -> Result<Tensor> {
        let [batch, heads, tokens, _] = heads_shape("q", q)?;
        // With tokens before heads in memory, the model joins the heads with no copy.
        let shape = (batch, tokens, heads, self.layout.value_size as usize);
        let out = self.rotary.output(shape, q.dtype())?;
        let operands = [Operand::heads("q", q)?, Operand::input("out", &out)?.written(), lengths];
        let (pages, held) = match entries {
            Entries::Pages(pages) => (Some(pages), self.layout.shape[1]),
            Entries::First(tokens) => (None, tokens as u64),
        };
        let optional = [
            pages,
            attention.starts.map(|starts| Operand::input("starts", starts)).transpose()?,
            attention.mask.map(|mask| Operand::heads("mask", mask)).transpose()?,
            attention.sinks.map(|sinks| Operand::input("sinks", sinks)).transpose()?,
        ];
        self.run(identity, operands, optional, |cache, [q, out, lengths], optional| {
            let cache = cache.narrow(1, 0, held)?;
            let mut call = cache.attend(q, out)?.lengths(lengths);
            [call.pages, call.starts, call.mask, call.sinks] = optional;
            (call.scale, call.soft_cap) = (attention.scale, attention.soft_cap);
            call.window = attention.window.map(|window| window as u64);
            self.rotary.stream().run(&call)
        })?;
        Ok(out.transpose(1, 2)?)
    }

    /// Decodes the first `tokens` of each row of `pages`, which is `[B, P]`, to keys and values of
    /// these dtypes.
    pub fn read(
        &self,
        pages: Operand<'_>,
        tokens: usize,
        dtypes: [DType; 2],
    ) -> Result<(Tensor, Tensor)> {
        let (batch, [.., heads, key_size]) = (pages.layout.shape()[0], self.layout.shape);
        let output = |size, dtype| {
            self.rotary.output(&[batch, heads, tokens as u64, size].map(|n| n as usize), dtype)
        };
        let (k, v) = (output(key_size, dtypes[0])?, output(self.layout.value_size, dtypes[1])?);
        let operands =
            [pages, Operand::heads("k_out", &k)?.written(), Operand::heads("v_out", &v)?.written()];
        self.run(identity, operands, [], |cache, [pages, k_out, v_out], []| {
            self.rotary.stream().run(&cache.read_pages(pages, k_out, v_out)?)
        })?;
        Ok((k, v))
    }

    /// Lends the cache with the given `access`, and the operands, to `work`.
    pub fn run<'t, const N: usize, const M: usize>(
        &'t self,
        access: fn(Operand<'t>) -> Operand<'t>,
        operands: [Operand<'t>; N],
        optional: [Option<Operand<'t>>; M],
        work: impl for<'a, 'm> Fn(
            &'a Cache<'m>,
            &'a [kvrope::Tensor<'m>; N],
            [Option<&'a kvrope::Tensor<'m>>; M],
        ) -> kvrope::Result<()>,
    ) -> Result<()> {
        let are_given = optional.each_ref().map(Option::is_some);
        let planes = self.planes.iter().map(|plane| Operand::input("cache", plane).map(access));
        let all = operands.into_iter().chain(optional.into_iter().flatten()).map(Ok).chain(planes);
        self.rotary.lend(all.collect::<Result<_>>()?, |tensors| {
            let (operands, rest) = tensors.split_first_chunk().expect("each operand is lent");
            let mut rest = rest.iter();
            let optional = are_given.map(|is_given| if is_given { rest.next() } else { None });
            work(&self.layout.over(rest.map(|plane| plane.buffer().clone()))?, operands, optional)
        })
    }
}

/// Where a sequence's entries lie.
pub(crate) enum Entries<'t> {
    /// In its row of a page table.
    Pages(Operand<'t>),
    /// In so many slots at the start of its own page.
    First(usize),
}

/// A tensor that holds `plane`. Where candle lacks the dtype, its last axis is a head's bytes.
fn zeros(rotary: &Rotary, plane: Layout) -> Result<Tensor> {
    let dtype = match plane.dtype() {
        CacheType::F32 => DType::F32,
        CacheType::F16 => DType::F16,
        CacheType::Bf16 => DType::BF16,
        CacheType::I32 => {
            return Ok(Tensor::zeros(plane.len() as usize, DType::U32, rotary.candle())?);
        }
        _ => DType::U8,
    };
    let mut shape = Vec::from_iter(plane.shape().iter().map(|&size| size as usize));
    shape[3] = plane.strides()[2] as usize / dtype.size_in_bytes();
    Ok(Tensor::zeros(shape, dtype, rotary.candle())?)
}
