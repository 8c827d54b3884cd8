//! The fast CPU back end.
//!
//! A job is cut into *tiles*: a few rows of elements, at any strides. A tile is decoded into f32
//! scratch that stays in the first-level cache, taken through its stages there, and encoded:
//!
//! ```text
//! src ─decode→ scratch ─norm, rotate, Hadamard→ scratch ─encode→ outputs
//! ```
//!
//! Scratch is a tile like any other, so dense f32 memory stands in for it at either end. A
//! conversion from f32 is then one pass, and so is a rotation from f32 to f32.
//!
//! A job first finds its memory and its strides, and then runs. A bound call does the first just once.
//!
//! | module | decides |
//! |---|---|
//! | [`threads`] | which thread takes which part of a job |
//! | [`copy`], [`piece`], [`heads`], [`attention`] | which tiles a part consists of |
//! | [`side`], [`runs`], [`remedies`] | where a token's heads, their scales and their copies lie |
//! | [`packing`], [`listed`] | how scattered tokens become one tile |
//! | [`convert`] | which kernels take a tile from one encoding to another |
//! | [`kernels`] | the arithmetic, written once for all instruction sets |

mod attention;
mod convert;
mod copy;
mod heads;
mod kernels;
mod listed;
mod packing;
mod piece;
mod remedies;
mod runs;
mod side;
#[cfg(all(test, feature = "conformance"))]
mod tests;
pub(crate) mod threads;
mod tile;

use std::convert::Infallible;
use std::ops::Range;
use std::sync::atomic::AtomicBool;

use attention::Attender;
use copy::Copier;
use heads::Pass;
use kernels::{Kernels, Sink, Source, Span};
use threads::Sharing;
use tile::{Size, Tile};

use super::host::{Executor, HostBytes, Task};
use crate::error::Result;
use crate::op::{Call, Memory, Op, Operand, Role};
use crate::plan::{self, Job};
use crate::{Backend, DType};

pub(crate) struct Cpu {
    /// Those of an instruction set that the processor has.
    kernels: Box<dyn Kernels>,
    sharing: Sharing,
}

impl Cpu {
    pub(crate) fn detect() -> Self {
        Self { kernels: kernels::best(), sharing: Sharing::default() }
    }

    fn context<'a>(&'a self, row_fault: &'a AtomicBool) -> Context<'a> {
        let (kernels, sharing) = (&*self.kernels, self.sharing);
        Context { kernels, sharing, row_fault, bytes: 0, streams: false }
    }

    fn copy_bytes(&self, from: Source<'_>, to: Sink<'_>) {
        let size = Size { rows: 1, width: from.len() };
        self.kernels.copy(&Tile::dense(DType::U8, from, 0), &Tile::dense(DType::U8, to, 0), size);
    }
}

/// What every part of a job works with.
#[derive(Clone, Copy)]
struct Context<'a> {
    kernels: &'a dyn Kernels,
    sharing: Sharing,
    row_fault: &'a AtomicBool,
    /// What the job reads and writes.
    bytes: u64,
    streams: bool,
}

impl<'a> Context<'a> {
    /// The one dense row that starts at `address`, in the buffer of the operand with this role.
    fn tile<const W: bool>(
        &self,
        memory: &Memory<'a, '_>,
        role: Role,
        dtype: DType,
        address: u64,
    ) -> Tile<'a, W> {
        let bytes = memory.buffer(role).and_then(|buffer| buffer.storage.host());
        let bytes = bytes.map_or(Span::EMPTY, Span::of);
        let streams = W && self.streams && !dtype.is_block();
        Tile { streams, ..Tile::dense(dtype, bytes, 0) }
            .moved(address.wrapping_sub(bytes.address() as u64))
    }

    /// The operand's last two axes.
    fn heads<const W: bool>(&self, memory: &Memory<'a, '_>, operand: &Operand) -> Tile<'a, W> {
        let Operand { role, dtype, scale, address, strides: [.., pitch, step], .. } = *operand;
        let (pitch, step) = (pitch as usize, step as usize);
        Tile { scale, pitch, step, ..self.tile(memory, role, dtype, address) }
    }

    /// For a job that reads and writes so many bytes.
    fn sized(self, bytes: u64) -> Self {
        Self { bytes, streams: bytes >= self.sharing.beyond_caches, ..self }
    }

    /// Shares out `0..units`. All that `work` has stored is visible when this returns.
    #[inline]
    fn share(&self, units: u64, work: impl Fn(Range<u64>) + Sync) {
        self.sharing.run(units, self.bytes, &|part| {
            work(part);
            if self.streams {
                self.kernels.fence();
            }
        });
    }
}

impl Executor for Cpu {
    fn backend(&self) -> Backend {
        Backend::Cpu
    }

    fn name(&self) -> &'static str {
        self.kernels.name()
    }

    fn scratch_bytes(&self, op: &Op) -> u64 {
        if matches!(op, Op::Attention(_)) { attention::SCRATCH_BYTES } else { 0 }
    }

    fn run(&self, call: &Call<'_, '_>, row_fault: &AtomicBool) -> Result<()> {
        let context = self.context(row_fault);
        plan::lower(&call.op, |job| {
            match job {
                Job::Copy(job) => Copier::new(context, &call.memory, job).run(),
                Job::Heads(op) => Pass::new(context, &call.memory, op).run(),
                Job::Attention(op) => Attender::new(context, &call.memory, op).run(),
            }
            Ok(())
        })
    }

    fn plan<'a>(&'a self, call: &Call<'a, '_>, row_fault: &'a AtomicBool) -> Option<Vec<Task<'a>>> {
        let (context, mut tasks) = (self.context(row_fault), Vec::<Task<'a>>::new());
        let Ok(()) = plan::lower(&call.op, |job| {
            tasks.push(match job {
                Job::Copy(job) => {
                    let copier = Copier::new(context, &call.memory, job);
                    Box::new(move || copier.run())
                }
                Job::Heads(op) => {
                    let pass = Pass::new(context, &call.memory, op);
                    Box::new(move || pass.run())
                }
                Job::Attention(op) => {
                    let attender = Attender::new(context, &call.memory, op);
                    Box::new(move || attender.run())
                }
            });
            Ok::<_, Infallible>(())
        });
        Some(tasks)
    }

    fn read(&self, memory: &HostBytes<'_>, offset: u64, into: &mut [u8]) {
        self.copy_bytes(Source::of(memory).slice(offset as usize, into.len()), into.into());
    }

    fn write(&self, memory: &HostBytes<'_>, offset: u64, bytes: &[u8]) {
        self.copy_bytes(bytes.into(), Sink::of(memory).slice(offset as usize, bytes.len()));
    }
}
