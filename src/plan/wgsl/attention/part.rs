//! Some of a call's sequences, tokens and heads, and the scratch memory that they need.

use arrayvec::ArrayVec;

use super::*;
use crate::DType;
use crate::op::{Addressing, Op, Operand, Role};
use crate::plan::wgsl::params::{AttentionParams, Remedies};
use crate::plan::wgsl::planner::{Place, cut_point, reach};
use crate::plan::wgsl::{OPERANDS, PerOperand, THREADS};

/// A long prompt is cut so that it needs no more scratch memory than this.
const MOST_SCRATCH: u64 = 32 << 20;
/// Scratch memory is counted in vectors of four f32s.
const VECTOR: u64 = 16;
/// The entries that a workgroup takes at a time.
const TILE: u64 = THREADS as u64;

const SEQUENCES: usize = 0;
const TOKENS: usize = 1;
const HEADS: usize = 2;

#[derive(Clone)]
pub(super) struct Part<'a> {
    pub op: &'a Attention,
    /// By their numbers, and narrowed to the part. Those that aren't caches have the axes of Q, with
    /// a size of 1 on any that they lack.
    pub operands: PerOperand<Operand>,
    /// The sequences, the tokens and the query heads.
    sizes: [u64; 3],
    cache_heads: u64,
    /// The call's sequences before the part's first, and the same for the caches' heads.
    first_sequence: u64,
    first_cache_head: u64,
    /// The call's tokens after the part's first.
    later_tokens: u64,
}

impl<'a> Part<'a> {
    pub fn whole(op: &'a Attention) -> Self {
        let mut operands = [None; OPERANDS];
        (operands[K], operands[K_SCALES]) = (Some(op.k), op.k.scales_view());
        (operands[V], operands[V_SCALES]) = (Some(op.v), op.v.scales_view());
        operands[REMEDIES] = op.remedies[0].map(|remedies| remedies.plane());
        for (number, operand, order) in [
            (Q, Some(op.q), [0, 1, 2, 3]),
            (OUT, Some(op.out), [0, 1, 2, 3]),
            (MASK, op.mask, [0, 1, 2, 3]),
            (LSE, op.lse, [1, 2, 3, 0]),
            (INDICES, op.indices, [2, 0, 1, 3]),
            (LENGTHS, op.lengths, [3, 0, 1, 2]),
            (STARTS, op.starts, [2, 3, 0, 1]),
            (SINKS, op.sinks, [0, 1, 3, 2]),
        ] {
            operands[number] = operand.map(|operand| permuted(operand, order));
        }
        let [sequences, tokens, heads, _] = op.q.shape;
        let (sizes, cache_heads) = ([sequences, tokens, heads], op.k.shape[HEADS]);
        let (first_sequence, first_cache_head, later_tokens) = (0, 0, tokens.saturating_sub(1));
        Self { op, operands, sizes, cache_heads, first_sequence, first_cache_head, later_tokens }
    }

    /// Cuts a call until each part fits, or can't be cut. An empty call has no parts.
    pub fn all(op: &'a Attention, limits: &Limits) -> impl Iterator<Item = Self> {
        let mut waiting = Vec::from_iter((!op.out.is_empty()).then(|| Self::whole(op)));
        std::iter::from_fn(move || {
            let mut part = waiting.pop()?;
            while let Some(axis) = part.axis_to_cut(limits) {
                waiting.push(part.split_off(axis));
            }
            Some(part)
        })
    }

    fn axis_to_cut(&self, limits: &Limits) -> Option<usize> {
        if self.sizes[SEQUENCES] > THREADS.into() {
            return Some(SEQUENCES);
        }
        let heaviest = |weight: &dyn Fn(usize) -> u64| {
            let axes = [SEQUENCES, TOKENS, HEADS].into_iter().filter(|&axis| self.sizes[axis] > 1);
            axes.filter(|&axis| weight(axis) > 0).max_by_key(|&axis| weight(axis))
        };
        let most_groups = u64::from(limits.groups_per_axis).pow(2);
        if self.scratch_bytes(limits) > most_scratch(limits)
            || self.split_groups(limits).max(self.merge_groups(limits)) > most_groups
        {
            return heaviest(&|axis| self.sizes[axis]);
        }
        // Half a binding leaves room for alignment, and for an operand that is interleaved with it.
        let is_large = |bytes: u64| bytes > limits.binding_bytes / 2;
        (0..OPERANDS).find_map(|number| {
            let operand = self.operands[number].as_ref().filter(|operand| !operand.is_empty())?;
            let own = |axis| if self.follows(number, axis) { reach(operand, axis) } else { 0 };
            let is_too_large = match CACHES.contains(&number) {
                // Windows take care of a cache's other axes.
                true => is_large(own(SEQUENCES)) || is_large(own(HEADS) + reach(operand, 3)),
                false => is_large(Place::of(operand).extent),
            };
            heaviest(&own).filter(|_| is_too_large)
        })
    }

    /// Says whether a cut along `axis` goes along the same axis of an operand.
    fn follows(&self, number: usize, axis: usize) -> bool {
        let is_dense = self.op.k.addressing == Addressing::Direct;
        !CACHES.contains(&number) || axis == HEADS || axis == SEQUENCES && is_dense
    }

    /// Keeps the first half along `axis`, and gives the second. Groups of heads stay whole until only
    /// one is left.
    fn split_off(&mut self, axis: usize) -> Self {
        let unit = if axis == HEADS && self.cache_heads > 1 { self.group_size() } else { 1 };
        let (steps, mut second) = (self.sizes[axis] / unit, self.clone());
        let kept = cut_point(steps);
        for (half, start, len) in [(self, 0, kept), (&mut second, kept, steps - kept)] {
            for number in 0..OPERANDS {
                let unit = if CACHES.contains(&number) { 1 } else { unit };
                if half.follows(number, axis) {
                    narrow(&mut half.operands[number], axis, start * unit, len * unit);
                }
            }
            half.sizes[axis] = len * unit;
            match axis {
                TOKENS => half.later_tokens -= start,
                SEQUENCES => half.first_sequence += start,
                _ if half.cache_heads > 1 => {
                    (half.first_cache_head, half.cache_heads) =
                        (half.first_cache_head + start, len);
                }
                _ => {}
            }
        }
        second
    }

    pub fn sharing(&self) -> Sharing {
        Sharing::of(&self.op.k, &self.op.v)
    }

    fn group_size(&self) -> u64 {
        self.sizes[HEADS] / self.cache_heads.max(1)
    }

    fn bundles_per_head(&self) -> u64 {
        (self.sizes[TOKENS] * self.group_size()).div_ceil(self.sharing().queries.into())
    }

    fn bundles_per_sequence(&self) -> u64 {
        self.cache_heads * self.bundles_per_head()
    }

    fn record_bytes(&self) -> u64 {
        (2 + self.op.v.shape[3]) * VECTOR
    }

    /// Gives the splits of one bundle in all the sequences together. Sequences of one length share
    /// them evenly, and a long one among many short ones still gets enough.
    fn splits(&self, limits: &Limits) -> u64 {
        let sequences = self.sizes[SEQUENCES];
        let room = most_scratch(limits) / 2 / self.record_bytes();
        let wanted = limits.busy_groups.min(room) / self.bundles_per_sequence();
        let splits = (wanted / sequences * sequences).max(sequences + wanted / 2);
        let in_runs_of = |entries: u64| sequences * self.op.entries.div_ceil(entries).max(1);
        splits.clamp(in_runs_of(limits.entries_a_group).min(room.max(sequences)), in_runs_of(TILE))
    }

    pub fn split_groups(&self, limits: &Limits) -> u64 {
        self.splits(limits) * self.bundles_per_sequence()
    }

    /// Where there are many splits, a workgroup takes few columns, so that a thread has few to merge.
    fn merged_columns(&self, limits: &Limits) -> u64 {
        let sharers = self.splits(limits).div_ceil(4 * self.sizes[SEQUENCES]).next_power_of_two();
        (u64::from(THREADS) / sharers).clamp(8, 32)
    }

    pub fn merge_groups(&self, limits: &Limits) -> u64 {
        let per_bundle = self.op.v.shape[3].div_ceil(self.merged_columns(limits));
        self.sizes[SEQUENCES] * self.bundles_per_sequence() * per_bundle
    }

    /// Gives the directory and the records as one row, which follows any staged operands.
    pub fn records(&self, limits: &Limits) -> Operand {
        let directory = self.sizes[SEQUENCES] * self.bundles_per_sequence() * VECTOR;
        let records =
            if directory == 0 { 0 } else { self.split_groups(limits) * self.record_bytes() };
        let start = self.staged(limits).map(|(_, operand)| staged_bytes(&operand)).sum();
        self.in_scratch(start, DType::F32, [1, 1, 1, (directory + records) / 4])
    }

    pub fn scratch_bytes(&self, limits: &Limits) -> u64 {
        let records = self.records(limits);
        records.address - self.op.scratch + 4 * records.len()
    }

    fn in_scratch(&self, offset: u64, dtype: DType, shape: [u64; 4]) -> Operand {
        let ([_, b, c, d], size) = (shape, dtype.block_bytes());
        let strides = [b * c * d * size, c * d * size, d * size, size];
        let (role, address) = (Role::Scratch, self.op.scratch + offset);
        permuted(Operand { role, dtype, address, shape, strides, ..self.op.q }, [0, 1, 2, 3])
    }

    /// Lists the smallest operands of the first kernel, as many as it lacks bindings for.
    fn staged(&self, limits: &Limits) -> impl Iterator<Item = (usize, Operand)> + use<> {
        // Scratch memory and the row fault take one each.
        let bindings = self.operands[..RESULTS].iter().flatten().count() + 2;
        let small = [LENGTHS, STARTS, Q].map(|number| Some((number, self.operands[number]?)));
        small.into_iter().flatten().take(bindings.saturating_sub(limits.storage_bindings))
    }

    /// Moves those operands to scratch memory, and gives the copies that put them there.
    pub fn stage(&mut self, limits: &Limits) -> ArrayVec<Op, 3> {
        let (mut copies, mut offset) = (ArrayVec::new(), 0);
        for (number, src) in self.staged(limits) {
            let dst = self.in_scratch(offset, src.dtype, src.shape);
            copies.push(Op::Cpy { src, dst });
            self.operands[number] = Some(dst);
            offset += staged_bytes(&src);
        }
        copies
    }

    /// Gives the arguments of both kernels, but for those of a window.
    pub fn params(&self, limits: &Limits) -> AttentionParams {
        let (op, sequences, splits) = (self.op, self.sizes[SEQUENCES], self.splits(limits));
        let window = op.window.unwrap_or(u64::MAX);
        let [key_hadamard, value_hadamard] =
            [op.key_hadamard, op.value_hadamard].map(|n| n.unwrap_or(1));
        let normalised = |scale: f32, n: u32| (f64::from(scale) / f64::from(n).sqrt()) as f32;
        let remedies =
            op.remedies.map(|whole| whole.map(|own| own.of_heads(self.first_cache_head)));
        AttentionParams {
            remedies: remedies.map(|own| Remedies::of(own, self.first_sequence)),
            sequences: sequences as u32,
            tokens: self.sizes[TOKENS] as u32,
            group_size: self.group_size() as u32,
            bundles_per_head: self.bundles_per_head() as u32,
            bundles_per_sequence: self.bundles_per_sequence() as u32,
            splits: splits as u32,
            length_shift: (sequences * op.entries * splits).max(1).ilog2().saturating_sub(30),
            entries: op.entries as u32,
            window: [window as u32, (window >> 32) as u32],
            later_tokens: self.later_tokens as u32,
            key_hadamard,
            value_hadamard,
            score_scale: normalised(op.scale, key_hadamard),
            value_scale: normalised(1.0, value_hadamard),
            soft_cap: op.soft_cap.unwrap_or(0.0),
            merged_columns: self.merged_columns(limits) as u32,
            ..Default::default()
        }
    }
}

fn most_scratch(limits: &Limits) -> u64 {
    MOST_SCRATCH.min(limits.binding_bytes)
}

fn staged_bytes(operand: &Operand) -> u64 {
    operand.dtype.bytes(operand.len()).next_multiple_of(VECTOR)
}

/// An axis of size 1 gets a stride that holds for every index along it.
fn permuted(operand: Operand, order: [usize; 4]) -> Operand {
    let (shape, unused) =
        (order.map(|axis| operand.shape[axis]), [0, 0, 0, operand.dtype.block_bytes()]);
    let stride =
        |axis: usize| if shape[axis] > 1 { operand.strides[order[axis]] } else { unused[axis] };
    Operand { shape, strides: std::array::from_fn(stride), ..operand }
}

/// Keeps `len` steps along an axis, from `start` on, unless the operand is the same for them all.
pub(super) fn narrow(operand: &mut Option<Operand>, axis: usize, start: u64, len: u64) {
    if let Some(operand) = operand.as_mut().filter(|operand| operand.shape[axis] > 1) {
        operand.address = operand.address.wrapping_add(start.wrapping_mul(operand.strides[axis]));
        operand.shape[axis] = len;
    }
}
