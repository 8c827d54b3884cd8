//! What a lane has of its cache's remedies.

use super::{Round, Token};
use crate::backend::cpu::Context;
use crate::backend::cpu::remedies::{self, Copies};
use crate::backend::cpu::side::Place;
use crate::backend::cpu::tile::{Input, Output};
use crate::op::{self, Memory, Remedies, StageFlags};

/// The copy that a token comes from, and the one that it goes to.
pub(super) type ExactCopies<'a> = (Option<Input<'a>>, Option<Output<'a>>);

pub(super) struct Remedied<'a> {
    stages: StageFlags,
    balance: Option<Input<'a>>,
    read: Option<Copies<'a, false>>,
    written: Option<Copies<'a, true>>,
    /// If tokens have an index: the rows that it picks from, and the tokens in each.
    rows: Option<(u64, u64)>,
}

impl<'a> Remedied<'a> {
    pub fn of(context: Context<'a>, memory: &Memory<'a, '_>, lane: &op::Lane) -> Option<Self> {
        let Remedies { balance, head_size, .. } = lane.all_remedies()?;
        let [read, written] = [lane.src_remedies, lane.remedies].map(|own| own?.copies);
        let indexed = lane.outputs().chain([&lane.src]).find(|side| side.is_indexed());
        Some(Self {
            stages: lane.stage_flags(),
            balance: balance.map(|at| remedies::balance(context, memory, at, head_size)),
            read: read.map(|own| Copies::new(context, memory, &own, head_size)),
            written: written.map(|own| Copies::new(context, memory, &own, head_size)),
            rows: indexed.map(|cache| (cache.rows().count, cache.tokens_an_index())),
        })
    }

    /// The balance that the lane undoes, or else the one that it applies.
    pub fn balance(&self, undoes: bool) -> Option<Input<'a>> {
        self.balance.filter(|_| if undoes { self.stages.unbalances } else { self.stages.balances })
    }

    pub fn copies(&self, round: &Round<'_>, token: &Token) -> ExactCopies<'a> {
        let Place { batch, number, index } = token.place;
        let slot = |entries: u64| match self.rows {
            Some((count, sharers)) => {
                Some(index.filter(|&index| index < count)? * sharers + number % sharers)
            }
            None => Some(batch * entries + number),
        };
        let written = self.written.as_ref().and_then(|all| match self.stages.claims_lines {
            true => {
                let (pass, later) =
                    (round.pass, |distance| round.pass.index(batch, number + distance));
                all.claim(slot(all.entries)?, pass.tokens - 1 - number, later)
            }
            false => all.find(slot(all.entries)?),
        });
        (self.read.as_ref().and_then(|all| all.find(slot(all.entries)?)), written)
    }
}
