//! Which queries go together, and how their entries are cut among threads.

use std::ops::Range;

use arrayvec::ArrayVec;

use crate::backend::cpu::kernels::ENTRIES;
use crate::op::Attention;

/// The most tokens in a block.
pub(super) const TOKENS: usize = 16;
/// A call is cut into about this many splits, whatever the number of threads.
const SPLITS: usize = 128;
/// Fewer products wouldn't repay a split's start and its merging.
const LEAST_PRODUCTS: u64 = 1 << 20;

/// Some queries of one sequence. They are numbered by KV head, then by token, and then by member.
pub(super) struct Block {
    pub batch: usize,
    pub kv_heads: Range<usize>,
    pub tokens: Range<usize>,
    /// Of the group of query heads that share a KV head.
    pub members: Range<usize>,
    group_size: usize,
}

impl Block {
    pub fn queries_a_head(&self) -> usize {
        self.tokens.len() * self.members.len()
    }

    /// The sequence, token and query head of the first member.
    pub fn first_member(&self, kv_head: usize, token: usize) -> [usize; 3] {
        [self.batch, token, kv_head * self.group_size + self.members.start]
    }

    /// Each token's members for one KV head: where they lie in Q, and their numbers in the block.
    pub fn groups(&self, kv_head: usize) -> impl Iterator<Item = ([usize; 3], Range<usize>)> {
        let (first, len) = (self.first_query(kv_head), self.members.len());
        self.tokens.clone().enumerate().map(move |(n, token)| {
            (self.first_member(kv_head, token), first + n * len..first + (n + 1) * len)
        })
    }

    pub fn first_query(&self, kv_head: usize) -> usize {
        (kv_head - self.kv_heads.start) * self.queries_a_head()
    }
}

/// An axis that is cut evenly into parts.
#[derive(Clone, Copy)]
struct Cut {
    size: usize,
    parts: usize,
    part: usize,
}

impl Cut {
    fn new(size: u64, most: usize) -> Self {
        let (size, parts) = (size as usize, (size as usize).div_ceil(most));
        Self { size, parts, part: size.div_ceil(parts) }
    }

    /// Takes this axis's digit off the number of a block.
    fn take(self, number: &mut usize) -> Range<usize> {
        let first = *number % self.parts * self.part;
        *number /= self.parts;
        first..self.size.min(first + self.part)
    }
}

pub(super) struct Blocks {
    batches: usize,
    kv_heads: Cut,
    tokens: Cut,
    members: Cut,
}

impl Blocks {
    /// Queries that read the same bytes come first.
    pub fn new(op: &Attention, most_queries: usize) -> Self {
        let members = Cut::new(op.group_size(), most_queries);
        let tokens = Cut::new(op.q.shape[1], TOKENS.min(most_queries / members.part));
        let kv_heads = Cut::new(op.k.shape[2], most_queries / (members.part * tokens.part));
        Self { batches: op.q.shape[0] as usize, kv_heads, tokens, members }
    }

    pub fn len(&self) -> usize {
        self.batches * self.kv_heads.parts * self.tokens.parts * self.members.parts
    }

    pub fn get(&self, mut number: usize) -> Block {
        let [members, tokens, kv_heads] =
            [self.members, self.tokens, self.kv_heads].map(|cut| cut.take(&mut number));
        Block { batch: number, kv_heads, tokens, members, group_size: self.members.size }
    }

    /// The most that a block has, as with the next two.
    pub fn queries(&self) -> usize {
        self.kv_heads.part * self.queries_a_head()
    }

    pub fn queries_a_head(&self) -> usize {
        self.tokens.part * self.members.part
    }

    pub fn kv_heads(&self) -> usize {
        self.kv_heads.part
    }
}

/// The blocks that see more entries than a split has, as the lengths were at the start of a launch.
pub(super) struct Splits {
    pub long: ArrayVec<Long, SPLITS>,
    /// Those of all blocks together.
    pub entries: u64,
    length: usize,
}

pub(super) struct Long {
    pub block: usize,
    pub splits: Range<usize>,
    entries: Range<usize>,
}

impl Splits {
    /// A block takes so many `products` for an entry, and scratch has `slots` for results.
    pub fn new(
        blocks: usize,
        span: impl Fn(usize) -> Range<usize>,
        products: u64,
        slots: usize,
    ) -> Self {
        let entries: u64 = (0..blocks).map(|block| span(block).len() as u64).sum();
        // Each block's last split may be short, which at worst doubles their number.
        let even = entries.div_ceil(SPLITS.min(slots / 2) as u64);
        let length = even.max(LEAST_PRODUCTS.div_ceil(products)).min(1 << 30) as usize;
        let mut splits =
            Self { long: ArrayVec::new(), entries, length: length.next_multiple_of(ENTRIES) };
        for block in 0..blocks {
            let (entries, first) = (span(block), splits.len());
            let own = first..first + entries.len().div_ceil(splits.length);
            // There is room for all, unless another thread is writing the lengths.
            if own.len() > 1 && own.end <= slots && !splits.long.is_full() {
                splits.long.push(Long { block, splits: own, entries });
            }
        }
        splits
    }

    pub fn len(&self) -> usize {
        self.long.last().map_or(0, |long| long.splits.end)
    }

    /// A split's block and its entries.
    pub fn get(&self, split: usize) -> Option<(usize, Range<usize>)> {
        let long = self.long.get(self.long.partition_point(|long| long.splits.end <= split))?;
        let first = long.entries.start + (split - long.splits.start) * self.length;
        Some((long.block, first..long.entries.end.min(first + self.length)))
    }

    pub fn cuts(&self, block: usize) -> bool {
        self.long.binary_search_by_key(&block, |long| long.block).is_ok()
    }
}
