//! Where an operation's elements go, found from its operands alone.

use std::collections::BTreeMap;

use crate::DType;
use crate::op::{Addressing, CosSin, Heads, Move, Op, Operand, Role};

/// One element on its way, or one byte where no conversion happens. Addresses are of whole blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Trip {
    to: u64,
    /// `None` writes zeros.
    from: Option<u64>,
    aids: Aids,
}

/// The addresses of whatever else an element needs on its way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Aids {
    pub position: Option<u64>,
    /// Of the last element in its row of the caller's angles.
    pub angles: Option<u64>,
    /// Of its scale in the source, and in the output.
    pub scales: [Option<u64>; 2],
}

#[derive(Default)]
pub(super) struct Trips {
    list: Vec<Trip>,
    /// Goes with the trips that are added next.
    pub aids: Aids,
}

/// Makes up the index that lies at `address`. Some are padding or past the end, and give `None`.
pub(super) fn index_at(address: u64, limit: u64) -> Option<u64> {
    Some(fastrand::Rng::with_seed(address).u64(..limit + 1 + limit / 8)).filter(|&row| row < limit)
}

impl Trips {
    pub fn add(&mut self, (src, from): (DType, Option<u64>), (dst, to): (DType, u64), number: u64) {
        let bytes = if src != dst {
            1
        } else {
            dst.block_bytes() * u64::from(number.is_multiple_of(dst.block_len()))
        };
        let aids = self.aids;
        self.list.extend((0..bytes).map(|byte| Trip {
            to: to + byte,
            from: from.map(|from| from + byte),
            aids,
        }));
    }

    /// Gives the trips in an order of their own. Zeros may be written any number of times.
    pub fn sorted(&self) -> Vec<Trip> {
        let mut list = self.list.clone();
        list.sort_unstable();
        list.dedup_by(|a, b| a == b && a.from.is_none());
        list
    }

    /// Says where each byte that is written first came from, if the trips are made in order.
    pub fn origins(&self) -> BTreeMap<u64, Option<u64>> {
        let mut origins = BTreeMap::new();
        for trip in &self.list {
            origins.insert(
                trip.to,
                trip.from.and_then(|from| *origins.get(&from).unwrap_or(&trip.from)),
            );
        }
        origins
    }

    pub fn of(op: &Op) -> Self {
        let mut trips = Self::default();
        op.passes().iter().for_each(|pass| trips.add_pass(pass));
        trips
    }

    fn add_pass(&mut self, op: &Op) {
        match op {
            Op::Cpy { src, dst } | Op::Set { src, region: dst, .. } => {
                for number in 0..src.len() {
                    let [from, to] =
                        [src, dst].map(|side| address(side, coordinates(side.shape, number)));
                    self.add((src.dtype, Some(from)), (dst.dtype, to), number);
                }
            }
            Op::SetRows { src, rows, dst } => {
                for at @ [j, i, token, column] in all(src.shape) {
                    let index = address(rows, [0, j % rows.shape[1], i % rows.shape[2], token]);
                    let Some(row) = index_at(index, dst.shape[2]) else { continue };
                    let to = address(dst, [j, i, row, column]);
                    self.add((src.dtype, Some(address(src, at))), (dst.dtype, to), column);
                }
            }
            Op::Move(Move { src, from, dst, to, .. }) => {
                let tokens = from.shape[3] * src.tokens_an_index();
                for at in all([1, tokens, src.shape[2], src.shape[3]]) {
                    let [_, token, head, column] = at;
                    let (pair, entry) =
                        (token / src.tokens_an_index(), token % src.tokens_an_index());
                    let find = |own: &Operand, list, other| match own.role {
                        Role::Scratch => locate(other, Some(list), at)
                            .map(|_| address(own, [pair, entry, head, column])),
                        _ => locate(own, Some(list), at),
                    };
                    if let (from @ Some(_), Some(to)) = (find(src, from, dst), find(dst, to, src)) {
                        self.add((src.dtype, from), (dst.dtype, to), at[3]);
                    }
                }
            }
            Op::Heads(heads) => self.add_heads(heads),
            Op::Attention(_) => {}
        }
    }

    fn add_heads(&mut self, op: &Heads) {
        for lane in &op.lanes {
            for at in all([op.batches, op.tokens, lane.src.shape[2], lane.src.shape[3]]) {
                let positions =
                    op.positions.filter(|_| lane.rotates || lane.position_scale.is_some());
                let position = positions.map(|all| address(&all, [0, 0, at[0], at[1]]));
                let cos_sin = op.rotation.and_then(|turn| turn.cos_sin).filter(|_| lane.rotates);
                let angles = cos_sin.zip(position).map(|(CosSin { table, .. }, position)| {
                    let [.., rows, width] = table.shape;
                    address(&table, [0, 0, index_at(position, rows).unwrap_or(0), width - 1])
                });
                let scale = |side: &Operand| {
                    locate(side, op.rows.as_ref(), at)?;
                    let (scales, [batch, token, head, column]) = (side.scales_view()?, at);
                    let group = side.group().map_or(0, |group| column / u64::from(group));
                    locate(&scales, op.rows.as_ref(), [batch, token, head, group])
                };
                let from = locate(&lane.src, op.rows.as_ref(), at);
                for output in lane.outputs() {
                    let Some(to) = locate(output, op.rows.as_ref(), at) else { continue };
                    self.aids = Aids { position, angles, scales: [&lane.src, output].map(scale) };
                    self.add((lane.src.dtype, from), (output.dtype, to), at[3]);
                }
            }
        }
    }
}

fn coordinates([_, b, c, d]: [u64; 4], number: u64) -> [u64; 4] {
    [number / d / c / b, number / d / c % b, number / d % c, number % d]
}

fn all(shape: [u64; 4]) -> impl Iterator<Item = [u64; 4]> {
    (0..shape.iter().product()).map(move |number| coordinates(shape, number))
}

fn address(operand: &Operand, mut at: [u64; 4]) -> u64 {
    let run = u64::from(operand.run);
    let within = at[3] % run * operand.dtype.block_bytes();
    at[3] /= operand.dtype.block_len() * run;
    operand.address
        + within
        + at.iter().zip(operand.strides).map(|(steps, stride)| steps * stride).sum::<u64>()
}

/// Gives the address of a token's element, unless its index names no row.
fn locate(operand: &Operand, indices: Option<&Operand>, at: [u64; 4]) -> Option<u64> {
    let ([batch, token, head, column], [pages, page_size, ..]) = (at, operand.shape);
    let row = |entry, limit| {
        let indices = indices.filter(|indices| entry < indices.shape[3])?;
        index_at(address(indices, [0, 0, batch, entry]), limit)
    };
    let [outer, inner] = match operand.addressing {
        Addressing::Direct => [batch, token],
        Addressing::Rows { .. } => [batch, row(token, page_size)?],
        Addressing::Slots => {
            row(token, pages * page_size).map(|n| [n / page_size, n % page_size])?
        }
        Addressing::Pages => [row(token / page_size, pages)?, token % page_size],
    };
    Some(address(operand, [outer, inner, head, column]))
}
