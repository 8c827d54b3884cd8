//! What a thread of the first kernel holds.

use crate::op::{Addressing, Attention, Operand};
use crate::plan::wgsl::{Access, Scaling, THREADS};

/// The words of loads that a thread has in flight, which is enough to cover the memory's latency.
const WORDS_IN_FLIGHT: u32 = 32;
const MOST_VALUES_IN_FLIGHT: u32 = 8;
/// In a chunk. A thread has four sums for each element of its chunk of values.
const MOST_KEY_WORDS: u32 = 8;
const MOST_VALUE_WORDS: u32 = 4;
const MOST_VALUE_ELEMENTS: u32 = 16;
/// Finding a chunk and applying its scale costs about as much as this many of its elements.
const CHUNK_COST: u32 = 4;

/// How a workgroup shares its 16 KiB between Q and the threads' products.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sharing {
    /// In a bundle.
    pub queries: u32,
    /// The threads that read one key.
    pub key_members: u32,
    pub value_size: u32,
}

impl Sharing {
    pub(super) fn of(k: &Operand, v: &Operand) -> Self {
        let (queries, key_members) = match k.shape[3].max(v.shape[3]) {
            ..=320 => (4, 4),
            321..=576 => (4, 2),
            _ => (1, 2),
        };
        Self { queries, key_members, value_size: v.shape[3] as u32 }
    }
}

/// How a cache's heads are cut into the chunks that threads load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Chunking {
    pub head_size: u32,
    /// In a chunk, and a power of two.
    pub elements: u32,
    pub words: u32,
}

impl Chunking {
    /// Lists the ways that `access` allows, from the shortest chunk on. A chunk has whole words and
    /// whole vectors, and one scale.
    fn all(cache: &Operand, access: &Access) -> impl Iterator<Item = Self> {
        let (head_size, bits) = (cache.shape[3] as u32, cache.dtype.format().bits as u32);
        let group = cache.group().filter(|&group| group != head_size).unwrap_or(0);
        let least = access.width.max(32 / bits);
        let is_allowed = move |&elements: &u32| elements >= least && group.is_multiple_of(elements);
        let with = move |elements| Self { head_size, elements, words: elements * bits / 32 };
        [4, 8, 16, 32].into_iter().filter(is_allowed).map(with)
    }

    pub fn count(&self) -> u32 {
        self.head_size.div_ceil(self.elements)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SplitShape {
    pub sharing: Sharing,
    pub keys: Chunking,
    pub values: Chunking,
    pub by_pages: bool,
    pub is_balanced: bool,
    pub has_copies: bool,
}

impl SplitShape {
    pub(super) fn new(op: &Attention, key_access: &Access, value_access: &Access) -> Option<Self> {
        let (k, v, by_pages) = (&op.k, &op.v, op.k.addressing == Addressing::Pages);
        let (is_balanced, has_copies) = (op.balance().is_some(), op.copies().is_some());
        let sharing = Sharing::of(k, v);
        // Each element of a slow access is a load of its own, and long chunks would only add code.
        let is_short = |chunking: &Chunking, access: &Access, words: u32| {
            chunking.words <= words && (!access.is_scalar() || chunking.elements == 4)
        };
        let members = sharing.key_members;
        let cost = |keys: &Chunking| keys.count().div_ceil(members) * (keys.elements + CHUNK_COST);
        let keys =
            Chunking::all(k, key_access).filter(|keys| is_short(keys, key_access, MOST_KEY_WORDS));
        // A team covers a head of values at once.
        let values = || Chunking::all(v, value_access).filter(|values| values.count() <= THREADS);
        let is_light = |values: &Chunking| {
            values.elements <= MOST_VALUE_ELEMENTS
                && is_short(values, value_access, MOST_VALUE_WORDS)
        };
        let values = values().filter(is_light).last().or_else(|| values().next())?;
        Some(Self {
            sharing,
            keys: keys.min_by_key(cost)?,
            values,
            by_pages,
            is_balanced,
            has_copies,
        })
    }

    /// Gives the threads that read one value.
    pub fn value_members(&self) -> u32 {
        self.values.count().next_power_of_two()
    }

    pub fn values_in_flight(&self) -> u32 {
        (WORDS_IN_FLIGHT / self.values.words).min(MOST_VALUES_IN_FLIGHT).min(self.value_members())
    }
}

/// Gives the widest access to a cache, whose scales the kernel applies itself.
pub(super) fn reading(cache: &Operand) -> Access {
    let Operand { dtype, address, shape: [.., size], strides: [a, b, c, step], run, .. } = *cache;
    let is_dense = run == 1 && step == dtype.block_bytes();
    let (adjacent, step) = if is_dense { (size, 0) } else { (run.into(), step) };
    let at = |width| Access::widest(dtype, width, false, adjacent, address | a | b | c | step);
    let access = if dtype.is_block() {
        at(4)
    } else {
        let widths = [16, 8, 4].into_iter().filter(|&width| dtype.bytes(width.into()) <= 16);
        widths.map(at).find(|access| access.packed).unwrap_or(Access::scalar(dtype, 1, false))
    };
    let scaling = Scaling { group: cache.group(), ..Scaling::default() };
    Access { run, scaling: dtype.takes_scale().then_some(scaling), ..access }
}
