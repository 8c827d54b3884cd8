//! Attention, as a softmax that takes a tile of entries at a time.
//!
//! A *block* is as many queries of one sequence as a thread's stack has room for, which in decoding
//! is usually all. It lists a tile of the entries that it sees, and then does this for each KV head:
//!
//! ```text
//! keys ─decode→ f32 ─× queries→ scores ─softmax→ weights ─× values, decoded→ sums
//! ```
//!
//! So an entry is decoded once for all the queries that share it, by the codecs of every other call.
//!
//! A block that sees many entries is cut into *splits*, whose results are merged afterwards. The cuts
//! depend on the call alone, and so the bits don't depend on the threads.
//!
//! | module | decides |
//! |---|---|
//! | [`blocks`] | which queries go together, and how they are split |
//! | [`entries`] | which entries they see, and where those lie |
//! | [`worker`] | what a thread does with them |

mod blocks;
mod entries;
mod worker;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use blocks::{Blocks, Splits};
use entries::{Cache, Sight};
use worker::{Room, Worker};

use super::Context;
use super::kernels::{Scratch, Sink};
use super::remedies::{self, Copies};
use super::tile::{Input, Tile};
use crate::DType;
use crate::op::{self, Attention, Memory, Operand, Role};

/// For the results of splits. Only what they use is ever touched.
pub(super) const SCRATCH_BYTES: u64 = 8 << 20;

pub(super) struct Attender<'a> {
    context: Context<'a>,
    blocks: Blocks,
    room: Room,
    sight: Sight<'a>,
    q: PerQuery<'a, false>,
    k: Cache<'a>,
    v: Cache<'a>,
    balance: Option<Input<'a>>,
    /// Those of K and of V, each also as a cache whose entries are lines.
    copies: Option<[(Copies<'a, false>, Cache<'a>); 2]>,
    mask: Option<PerQuery<'a, false>>,
    sinks: Option<Input<'a>>,
    out: PerQuery<'a, true>,
    lse: Option<PerQuery<'a, true>>,
    scratch: Sink<'a>,
    scale: f32,
    soft_cap: Option<f32>,
}

/// A tensor with a row for each query: `[B, T, Hq, _]`.
#[derive(Clone, Copy)]
struct PerQuery<'a, const WRITABLE: bool> {
    first: Tile<'a, WRITABLE>,
    batch_stride: u64,
    token_stride: u64,
}

impl<'a, const WRITABLE: bool> PerQuery<'a, WRITABLE> {
    fn new(context: Context<'a>, memory: &Memory<'a, '_>, operand: &Operand) -> Self {
        let [batch_stride, token_stride, ..] = operand.strides;
        Self { first: context.heads(memory, operand), batch_stride, token_stride }
    }

    /// The rows from this head on.
    fn at(&self, [batch, token, head]: [usize; 3]) -> Tile<'a, WRITABLE> {
        let offset = batch as u64 * self.batch_stride + token as u64 * self.token_stride;
        self.first.moved(offset).at(head, 0)
    }
}

impl<'a> Attender<'a> {
    pub fn new(context: Context<'a>, memory: &Memory<'a, '_>, op: &Attention) -> Self {
        let room = Room::new(op.q.shape[3] as usize, op.v.shape[3] as usize);
        let lse = op.lse.map(|lse| {
            let [_, batch, token, head] = lse.strides;
            Operand { strides: [batch, token, head, 4], ..lse }
        });
        let scratch = context.tile(memory, Role::Scratch, DType::F32, op.scratch);
        let copies = |own: &op::Copies, cache: &Operand| {
            let lines = Cache::new(context, memory, &own.view(cache), None);
            (Copies::new(context, memory, own, cache.shape[3]), lines)
        };
        Self {
            balance: op.balance().map(|at| remedies::balance(context, memory, at, op.k.shape[3])),
            copies: op.copies().map(|[k, v]| [copies(&k, &op.k), copies(&v, &op.v)]),
            context,
            blocks: Blocks::new(op, room.most_queries()),
            room,
            sight: Sight::new(context, memory, op),
            q: PerQuery::new(context, memory, &op.q),
            k: Cache::new(context, memory, &op.k, op.key_hadamard),
            v: Cache::new(context, memory, &op.v, op.value_hadamard),
            mask: op.mask.map(|mask| PerQuery::new(context, memory, &mask)),
            sinks: op.sinks.map(|sinks| context.heads(memory, &sinks)),
            out: PerQuery::new(context, memory, &op.out),
            lse: lse.map(|lse| PerQuery::new(context, memory, &lse)),
            scratch: scratch.row(0, SCRATCH_BYTES as usize),
            scale: op.scale,
            soft_cap: op.soft_cap,
        }
    }

    pub fn run(&self) {
        let (blocks, queries) = (&self.blocks, self.blocks.queries());
        let span = |block| self.sight.span(&self.context, &blocks.get(block));
        let products = (queries * (self.k.width + self.v.width)) as u64;
        let slot = self.room.slot_bytes(queries);
        let splits = Splits::new(blocks.len(), span, products, self.scratch.len() / slot);
        let slots = |all: Range<usize>| self.scratch.slice(all.start * slot, all.len() * slot);

        // Two products take about as long as a byte of a copy.
        let bytes = splits.entries.saturating_mul(products) / 2;
        self.share(splits.len() + blocks.len(), bytes, &|worker, unit| {
            if let Some((block, entries)) = splits.get(unit) {
                worker.attend(&blocks.get(block), entries, Some(slots(unit..unit + 1)));
            } else if let Some(block) = Some(unit - splits.len()).filter(|&n| !splits.cuts(n)) {
                worker.attend(&blocks.get(block), span(block), None);
            }
        });

        let heads = blocks.kv_heads();
        self.share(splits.long.len() * heads, (splits.len() * slot) as u64, &|worker, unit| {
            let long = &splits.long[unit / heads];
            let results = slots(long.splits.clone()).source();
            worker.merge(&blocks.get(long.block), unit % heads, results, slot);
        });
    }

    /// Units differ in length, so each thread takes the next that is left.
    fn share(&self, units: usize, bytes: u64, work: Work<'_>) {
        // Clearing the largest room would be a good part of a small call.
        let serve = match self.room.floats(&self.blocks) {
            ..=4096 => Self::serve::<4096>,
            4097..=16_384 => Self::serve::<16_384>,
            _ => Self::serve::<{ Room::MOST_FLOATS }>,
        };
        let next = AtomicUsize::new(0);
        self.context.sharing.run(units as u64, bytes, &|_| {
            if next.load(Relaxed) < units {
                serve(self, &next, units, work);
            }
        });
    }

    #[inline(never)]
    fn serve<const FLOATS: usize>(&self, next: &AtomicUsize, units: usize, work: Work<'_>) {
        let mut scratch = Scratch::<FLOATS>::new();
        let mut worker = Worker::new(self, &mut scratch.0);
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        taken.take_while(|&unit| unit < units).for_each(|unit| work(&mut worker, unit));
    }
}

type Work<'a> = &'a (dyn Fn(&mut Worker<'_>, usize) + Sync);
