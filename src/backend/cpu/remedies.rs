//! A cache's balance and its exact copies, as tiles with a head in each row.

use super::Context;
use super::tile::{Input, Output, Tile};
use crate::DType;
use crate::op::{self, FIRST_LINES, LINES, Memory, Role, line_of};

/// Each row has a head's means and then its scales.
pub(super) fn balance<'a>(
    context: Context<'a>,
    memory: &Memory<'a, '_>,
    address: u64,
    head_size: u64,
) -> Input<'a> {
    let first = context.tile(memory, Role::Remedies, DType::F32, address);
    Tile { pitch: 8 * head_size as usize, ..first }
}

/// Those of K or of V. `WRITABLE` is whether the call changes any.
pub(super) struct Copies<'a, const WRITABLE: bool> {
    /// The first sequence's, with a word in each row.
    header: Tile<'a, WRITABLE>,
    lines: Tile<'a, WRITABLE>,
    line_bytes: u64,
    pitch: u64,
    pub entries: u64,
}

impl<'a, const WRITABLE: bool> Copies<'a, WRITABLE> {
    pub fn new(context: Context<'a>, memory: &Memory<'a, '_>, own: &op::Copies, size: u64) -> Self {
        let context = Context { streams: false, ..context };
        let tile = |dtype, address, pitch: u64| Tile {
            pitch: pitch as usize,
            ..context.tile(memory, Role::Remedies, dtype, address)
        };
        Self {
            header: tile(DType::U32, own.header, 4),
            lines: tile(DType::Bf16, own.lines, 2 * size * u64::from(LINES)),
            line_bytes: 2 * size,
            pitch: own.pitch,
            entries: own.entries,
        }
    }

    fn word(&self, sequence: u64, number: u32) -> u32 {
        self.header.moved(sequence * self.pitch).input().position(number as usize) as u32
    }

    fn line_of(&self, sequence: u64, entry: u32) -> u32 {
        line_of(entry, self.word(sequence, 0))
    }

    /// The bytes from the first sequence's first line to this one.
    pub fn offset(&self, sequence: u64, line: u32) -> u64 {
        sequence * self.pitch + u64::from(line) * self.line_bytes
    }

    /// Each entry that has a copy, and its line.
    pub fn held(&self, sequence: u64) -> impl Iterator<Item = (usize, u32)> {
        (0..LINES).filter_map(move |line| {
            let entry = self.word(sequence, 1 + line).checked_sub(1)?;
            (self.line_of(sequence, entry) == line).then_some((entry as usize, line))
        })
    }

    /// The copy of a slot, if it has one.
    pub fn find(&self, slot: u64) -> Option<Tile<'a, WRITABLE>> {
        let (sequence, entry) = (slot / self.entries, (slot % self.entries) as u32);
        let line = self.line_of(sequence, entry);
        let is_held = self.word(sequence, 1 + line) == entry + 1;
        is_held.then(|| self.lines.moved(self.offset(sequence, line)))
    }
}

impl<'a> Copies<'a, true> {
    /// Takes a slot's line, unless a later token does. `later` gives the slots of the `count` tokens
    /// that follow, by their distance.
    pub fn claim(
        &self,
        slot: u64,
        count: u64,
        later: impl Fn(u64) -> Option<u64>,
    ) -> Option<Output<'a>> {
        let (sequence, entry) = (slot / self.entries, (slot % self.entries) as u32);
        let line = self.line_of(sequence, entry);
        let entry_of = |distance| Some(later(distance)?.wrapping_sub(sequence * self.entries));
        let is_own = |other: &u64| *other < self.entries;
        // In a prompt, the token that is one turn of the ring later settles it at once.
        let next_turn = Some(u64::from(LINES - FIRST_LINES)).filter(|&turn| turn <= count);
        let rest = (1..=count).filter_map(entry_of).take_while(is_own);
        let mut others = next_turn.and_then(entry_of).filter(is_own).into_iter().chain(rest);
        if line >= FIRST_LINES && others.any(|other| self.line_of(sequence, other as u32) == line) {
            return None;
        }
        let tag = self.header.moved(sequence * self.pitch).row(1 + line as usize, 4);
        tag.set_word::<4>(0, u64::from(entry) + 1);
        Some(self.lines.moved(self.offset(sequence, line)))
    }
}
