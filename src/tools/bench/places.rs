//! Which slots of a cache a workload's tokens are in.

use super::workload::{Variant, Workload};
use crate::conformance::OpName;

const LEAST_SLOTS: u64 = 64;

/// Every slot of a workload's cache, in the order that tokens take them.
pub(super) struct Places {
    /// Each entry stands for this many slots, which follow each other.
    run: u64,
    runs: Vec<u64>,
    first_gathered: u64,
}

impl Places {
    /// Shuffled slots or, for a call that takes pages, shuffled pages. Transposed caches are meant
    /// for tokens that follow each other, in a page or all through.
    pub fn of(workload: &Workload) -> Self {
        let slots = workload.slots(workload.tokens);
        let fills_pages = workload.is(Variant::KeyPages) || workload.named_page_size().is_some();
        let run = if fills_pages { workload.page_size() } else { workload.tokens_an_index() };
        let mut runs = Vec::from_iter(0..slots / run);
        let is_in_order = match workload.op {
            OpName::Attend => !workload.has_a_table(),
            OpName::MoveKv => workload.is(Variant::TransposedV),
            _ => workload.is_flat(),
        };
        if !is_in_order {
            fastrand::Rng::with_seed(workload.tokens).shuffle(&mut runs);
        }
        let first_gathered = if workload.op == OpName::MoveKv { slots / 2 } else { 0 };
        Self { run, runs, first_gathered }
    }

    /// The slot that `token` is gathered from.
    pub fn from(&self, token: u64) -> u64 {
        self.to(self.first_gathered + token)
    }

    /// The slot that it is scattered to.
    pub fn to(&self, token: u64) -> u64 {
        self.runs[(token / self.run) as usize] * self.run + token % self.run
    }
}

impl Workload {
    /// The slots of a cache that takes `tokens`. A move stays within its cache, so it needs room
    /// for them twice.
    pub(super) fn slots(&self, tokens: u64) -> u64 {
        let room = tokens.next_multiple_of(LEAST_SLOTS.max(self.page_size()));
        match self.op {
            OpName::Attend => self.pages_of(self.sequences - 1).end * self.page_size(),
            OpName::MoveKv => 2 * room,
            _ => room,
        }
    }

    /// A page's worth if its indices are pages, and otherwise 1.
    pub(super) fn tokens_an_index(&self) -> u64 {
        let takes_pages = matches!(self.op, OpName::ReadKv | OpName::Attend) && !self.is_flat();
        if takes_pages || self.is(Variant::Pages) { self.page_size() } else { 1 }
    }
}
