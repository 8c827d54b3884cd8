//! The `attention` family: its two kernels and their arguments.
//!
//! `shaders/families/attention/bundles.wgsl` says how the work is shared. A call is first cut into
//! [`Part`]s whose queries fit the bindings and the scratch memory. Each part then takes up to three
//! kinds of dispatch: copies of small operands into scratch, if they are too many for the bindings;
//! the [`Splits`], once for each window of the cache; and their [`Merge`].

mod merge;
mod part;
mod shape;
mod splits;

pub(crate) use shape::{Chunking, Sharing, SplitShape};

use super::planner::{Piece, Planner};
use super::{Contents, Dispatch, Kernel, Limits, check_rows, copy_kernels, each_copy};
use crate::error::Result;
use crate::op::Attention;
use merge::Merge;
use part::Part;
use splits::Splits;

/// Gives each operand a number, and lists the names by which the shaders know those.
macro_rules! operands {
    ($($name:literal: $constant:ident = $number:literal),* $(,)?) => {
        $(pub(crate) const $constant: usize = $number;)*
        pub(crate) const NAMES: &[(&str, usize)] = &[$(($name, $number)),*];
    };
}

operands! {
    "q": Q = 0,
    "k": K = 1,
    "k_scales": K_SCALES = 2,
    "v": V = 3,
    "v_scales": V_SCALES = 4,
    "indices": INDICES = 5,
    "lengths": LENGTHS = 6,
    "starts": STARTS = 7,
    "mask": MASK = 8,
    "remedies": REMEDIES = 9,
    // The same scratch memory, as it is written and as it is read.
    "results": RESULTS = 10,
    "records": RECORDS = 11,
    "sinks": SINKS = 12,
    "out": OUT = 13,
    "lse": LSE = 14,
}

const CACHES: [usize; 4] = [K, K_SCALES, V, V_SCALES];

pub(super) fn contents(op: usize) -> Contents {
    match op {
        K_SCALES | V_SCALES => Contents::Scales { of: op - 1 },
        INDICES | LENGTHS | STARTS => Contents::Indices,
        _ => Contents::Elements,
    }
}

/// The parts of a call run one after another, in the same scratch memory.
pub(super) fn scratch_bytes(op: &Attention, limits: &Limits) -> u64 {
    Part::all(op, limits).map(|part| part.scratch_bytes(limits)).max().unwrap_or(0)
}

pub(super) fn plan(
    op: &Attention,
    planner: &Planner<'_>,
    prepared: Option<&[Kernel]>,
    dispatches: &mut Vec<Dispatch>,
) -> Result<()> {
    if !op.out.is_empty() {
        check_rows(op.k.rows().count.max(op.k.shape[1]))?;
    }
    for mut part in Part::all(op, planner.limits) {
        for copy in part.stage(planner.limits) {
            each_copy(&copy, |piece| planner.cover_job(piece, prepared, dispatches))?;
        }
        planner.cover_job(&Splits::of(&part, planner.limits), prepared, dispatches)?;
        planner.cover_job(&Merge::of(&part, planner.limits), prepared, dispatches)?;
    }
    Ok(())
}

pub(super) fn kernels(op: &Attention, planner: &Planner<'_>) -> Result<Vec<Kernel>> {
    let mut part = Part::all(op, planner.limits).next().unwrap_or_else(|| Part::whole(op));
    let mut kernels = Vec::new();
    for copy in part.stage(planner.limits) {
        kernels.extend(copy_kernels(&copy, planner)?);
    }
    kernels.extend(Splits::of(&part, planner.limits).kernels(planner));
    kernels.extend(Merge::of(&part, planner.limits).kernels(planner));
    Ok(kernels)
}
