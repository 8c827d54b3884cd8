//! Row indices, positions and deltas.

use super::stages::TABLE_ROWS;
use super::{Arrangement, Dice, Draft};
use crate::DType;

/// What row indices hold besides distinct rows of the destination.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::tools::conformance) enum Rows {
    #[default]
    Valid,
    Padded,
    /// Padding, and indices past the end.
    Faulting,
}

/// The shape of a flat or paged cache whose slots are `[heads, width]`.
pub(super) fn cache_shape(
    slots: u64,
    page_size: Option<u64>,
    [heads, width]: [u64; 2],
) -> Vec<u64> {
    match page_size {
        Some(size) => vec![slots / size, size, heads, width],
        None => vec![slots, heads, width],
    }
}

impl Draft {
    pub(super) fn index_dtype(&mut self) -> DType {
        self.dice.pick(&[DType::I32, DType::I64, DType::U32])
    }

    /// Stores the low bits of `values`.
    pub(super) fn add_indices(&mut self, name: &str, dtype: DType, shape: &[u64], values: &[i64]) {
        use Arrangement::*;
        let arrangement = self.dice.pick(&[Dense, Dense, Shifted, Scrambled, Spaced]);
        let tensor = self.add(name, dtype, shape, arrangement);
        let low_bytes = |value: &i64| value.to_le_bytes().into_iter().take(tensor.unit());
        self.write(&tensor, &values.iter().flat_map(low_bytes).collect::<Vec<_>>());
    }

    /// Adds `rows` for a destination of `limit` rows. Each run of `group` indices is distinct.
    pub(super) fn add_rows(&mut self, shape: &[u64], group: u64, limit: u64, kind: Rows) {
        let groups = shape.iter().product::<u64>().div_ceil(group.max(1));
        self.add_picks("rows", shape, limit, kind, |dice| {
            (0..groups).flat_map(|_| dice.distinct(group, limit)).collect()
        });
    }

    /// Adds the indices that `draw` picks from `limit` rows, with some replaced as `kind` says.
    pub(super) fn add_picks(
        &mut self,
        name: &str,
        shape: &[u64],
        limit: u64,
        kind: Rows,
        draw: impl FnOnce(&mut Dice) -> Vec<u64>,
    ) {
        let (dtype, count) = (self.index_dtype(), shape.iter().product::<u64>() as usize);
        let mut rows = Vec::from_iter(draw(&mut self.dice).into_iter().map(|row| row as i64));
        let limit = limit as i64;
        // Some of these look like valid rows, or like padding, if they are cut to 32 bits.
        let (padding, past): (&[i64], &[i64]) = match dtype {
            DType::I32 => (&[-1, -2, i32::MIN as i64], &[limit, i32::MAX as i64]),
            DType::U32 => (&[-1], &[limit, 1 << 31, (1 << 32) - 2]),
            _ => (&[-1, -(1 << 32), i64::MIN], &[limit, 1 << 32, (1 << 32) - 1, i64::MAX]),
        };
        for (skipped, applies) in [(padding, kind != Rows::Valid), (past, kind == Rows::Faulting)] {
            for &index in skipped.iter().cycle().take(if applies { count.div_ceil(5) } else { 0 }) {
                rows[self.dice.within(0..=count as u64 - 1) as usize] = index;
            }
        }
        self.add_indices(name, dtype, shape, &rows);
    }

    /// Ends the list `name` with its first third again, as sequences do that share a prefix.
    pub(super) fn repeat_first_third(&mut self, name: &str) {
        let (list, mut bytes) = (self.case.tensors[name].clone(), self.case.initial(name));
        let (len, third) = (bytes.len(), list.len() / 3 * list.unit());
        bytes.copy_within(..third, len - third);
        self.write(&list, &bytes);
    }

    /// Adds `positions` in a table. If it `is_exceeded`, every third token is outside it instead.
    pub(super) fn add_table_positions(&mut self, shape: &[u64], is_exceeded: bool) {
        let (dtype, rows, tokens) = (self.index_dtype(), TABLE_ROWS as i32, shape[shape.len() - 1]);
        let position = |n: u64| {
            let low = match is_exceeded && (n % tokens).is_multiple_of(3) {
                true => self.dice.pick(&[rows, -1, i32::MAX, i32::MIN, 1 << 24]),
                false => self.rng.i32(-3..rows + 3).clamp(0, rows - 1),
            };
            i64::from(low) ^ if self.rng.u8(..4) == 0 { self.rng.i64(..) << 32 } else { 0 }
        };
        let positions = Vec::from_iter((0..shape.iter().product()).map(position));
        self.add_indices("positions", dtype, shape, &positions);
    }

    /// Adds `positions` or `deltas`, from all over the range, of which one in `zeros` is 0.
    pub(super) fn add_positions(&mut self, name: &str, shape: &[u64], zeros: u64) {
        let dtype = self.index_dtype();
        let position = |_| {
            let low = match self.rng.u8(..8) {
                _ if self.rng.u64(..zeros) == 0 => 0,
                0 => [i32::MAX, i32::MIN, -1, 1][usize::from(self.rng.u8(..4))],
                1 | 2 => self.rng.i32(..),
                3 | 4 => self.rng.i32(0..1 << 20),
                _ => self.rng.i32(-100..4096),
            };
            // Only the low 32 bits count.
            i64::from(low) ^ if self.rng.u8(..4) == 0 { self.rng.i64(..) << 32 } else { 0 }
        };
        let positions: Vec<i64> = (0..shape.iter().product::<u64>()).map(position).collect();
        self.add_indices(name, dtype, shape, &positions);
    }
}
