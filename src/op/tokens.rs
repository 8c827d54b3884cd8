//! The same call on only its first tokens.

use super::{Move, Op, Operand};

impl Op {
    /// Gives the length of the axis that positions and indices run along, if it has any. That of a
    /// whole cache, in a shift, doesn't count.
    pub fn tokens(&self) -> Option<u64> {
        match self {
            Self::Cpy { .. } | Self::Set { .. } | Self::Attention(_) => None,
            Self::SetRows { rows, .. } | Self::Move(Move { from: rows, .. }) => Some(rows.shape[3]),
            Self::Heads(op) => {
                (op.rows.is_some() || op.positions.is_some() && !op.shifts).then_some(op.tokens)
            }
        }
    }

    /// Keeps the first `tokens` of its [`tokens`](Self::tokens). A part of a valid call is valid.
    pub fn with_tokens(&self, tokens: u64) -> Self {
        let mut op = self.clone();
        match &mut op {
            Self::Cpy { .. } | Self::Set { .. } | Self::Attention(_) => {}
            Self::SetRows { src, rows, .. } => {
                shorten(src, 2, tokens);
                shorten(rows, 3, tokens);
            }
            Self::Move(Move { from, to, .. }) => {
                [from, to].into_iter().for_each(|list| shorten(list, 3, tokens))
            }
            Self::Heads(op) => {
                op.tokens = tokens;
                let indices = tokens.div_ceil(op.lanes[0].src.tokens_an_index().max(1));
                op.rows.iter_mut().for_each(|rows| shorten(rows, 3, indices.min(rows.shape[3])));
                op.positions.iter_mut().for_each(|positions| shorten(positions, 3, tokens));
                let sides = op.lanes.iter_mut().flat_map(|lane| {
                    [&mut lane.src].into_iter().chain(&mut lane.out).chain(&mut lane.cache)
                });
                sides.filter(|side| !side.is_indexed()).for_each(|side| shorten(side, 1, tokens));
            }
        }
        op
    }
}

fn shorten(operand: &mut Operand, axis: usize, len: u64) {
    operand.shape[axis] = len;
    if len <= 1 {
        operand.strides[axis] = if axis == 3 { operand.dtype.block_bytes() } else { 0 };
    }
}
