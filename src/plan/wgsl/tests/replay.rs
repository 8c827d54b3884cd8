//! Follows dispatches as the shaders would, but only as far as addresses.
//!
//! Every address is computed in 32 bits from a dispatch's own bytes, and checked against its binding.

use bytemuck::Pod;

use super::trips::{Aids, Trips, index_at};
use crate::op::Addressing;
use crate::plan::wgsl::params::*;
use crate::plan::wgsl::*;

pub(super) struct Replay<'a> {
    dispatch: &'a Dispatch,
    operands: [OperandParams; OPERANDS],
    /// In place of those in the parameters, as for a counted kernel.
    tokens: Option<u32>,
    groups: u32,
}

impl<'a> Replay<'a> {
    pub fn run(dispatch: &'a Dispatch, grid: [u32; 2], limits: &Limits, trips: &mut Trips) {
        assert!(grid.iter().all(|side| (1..=limits.groups_per_axis).contains(side)));
        assert!(dispatch.kernel.storage_bindings() <= limits.storage_bindings);
        for span in dispatch.spans.iter().flatten() {
            assert!(span.len() <= limits.binding_bytes);
            assert!(span.bytes.start.is_multiple_of(limits.binding_alignment));
        }
        let operands = bytemuck::pod_read_unaligned(&dispatch.params[..Self::JOB]);
        let tokens = dispatch.kernel.is_counted.then_some(grid[1]);
        let replay = Self { dispatch, operands, tokens, groups: grid[0] * grid[1] };
        match &dispatch.kernel.family {
            Family::Copy { .. } => replay.copy(trips),
            Family::Transpose { .. } => replay.transpose(trips),
            Family::Heads(shape) => replay.heads(shape, trips),
            Family::Split(_) | Family::Merge(_) => unreachable!("attention moves no elements"),
        }
    }

    const JOB: usize = size_of::<[OperandParams; OPERANDS]>();

    fn job<T: Pod>(&self) -> T {
        bytemuck::pod_read_unaligned(&self.dispatch.params[Self::JOB..])
    }

    fn access(&self, op: usize) -> Access {
        self.dispatch.kernel.accesses[op].unwrap()
    }

    /// Gives the address in its buffer of element `number`, which has `address` in its binding.
    fn resolve(&self, op: usize, address: u32, number: u32) -> u64 {
        let Access { dtype, width, packed, unit, .. } = self.access(op);
        let span = self.dispatch.spans[self.operands[op].binding as usize].as_ref().unwrap();
        assert!(u64::from(address) + dtype.block_bytes() <= span.len(), "operand {op} is outside");
        if packed && !dtype.is_block() && number.is_multiple_of(width) {
            assert!(address.is_multiple_of(unit), "a vector of operand {op} is misaligned");
        }
        span.bytes.start + u64::from(address)
    }

    fn add(&self, trips: &mut Trips, from: Option<u64>, (op, to): (usize, u64), number: u32) {
        let src = LaneOperands::of(LaneOperands::lane_of(op).unwrap()).src;
        trips.add((self.access(src).dtype, from), (self.access(op).dtype, to), number.into());
    }

    fn walk(&self, op: usize, walk: &WalkParams, number: u32) -> Option<u32> {
        let (mut rest, mut address) = (number + walk.first, self.operands[op].start);
        for [size, stride, first, count] in walk.axes {
            let step = if size == 0 { rest } else { rest % size };
            let (bound, is_general) = (step.wrapping_sub(first), self.dispatch.kernel.is_general());
            if is_general && bound >= count {
                return None;
            }
            address =
                address.wrapping_add(if is_general { bound } else { step }.wrapping_mul(stride));
            if size == 0 {
                break;
            }
            rest /= size;
        }
        Some(address)
    }

    fn copy(&self, trips: &mut Trips) {
        let (job, kernel): (CopyParams, _) = (self.job(), &self.dispatch.kernel);
        let count = self.tokens.map_or(job.count, |tokens| tokens * job.token_elements);
        let per_thread = if kernel.uses_tile() { 32 } else { 4 * self.access(SRC).width };
        assert!(count.is_multiple_of(self.access(SRC).width));
        for number in 0..count.min(self.groups * kernel.threads() * per_thread) {
            let side =
                |op, walk| self.walk(op, walk, number / self.access(op).dtype.block_len() as u32);
            let Some(from) = side(SRC, &job.walks[0]) else { continue };
            let from = self.resolve(SRC, from, number);
            let Some(mut to) = side(DST, &job.walks[1]) else { continue };
            if kernel.has_indices() {
                let index = self.resolve(ROWS, side(ROWS, &job.walks[2]).unwrap(), 0);
                let row = index_at(index, job.row_limit.into())
                    .map(|row| (row as u32).wrapping_sub(job.first_row));
                let Some(row) = row.filter(|&row| row < job.rows) else { continue };
                to += row * self.operands[DST].strides[2];
            }
            self.add(trips, Some(from), (DST, self.resolve(DST, to, number)), number);
        }
    }

    fn transpose(&self, trips: &mut Trips) {
        let job: TransposeParams = self.job();
        assert!(self.groups >= job.planes * job.tiles[0] * job.tiles[1]);
        let covered = |axis: usize| job.tiles[axis] * TRANSPOSE_TILE[axis] * 4;
        let (width, height) = (job.size[0].min(covered(0)), job.size[1].min(covered(1) - job.lead));
        for (plane, y, x) in product([job.planes, height, width]) {
            let side = |op: usize, which: usize, row: u32, column: u32| {
                let start = self.walk(op, &job.walks[which], plane).unwrap();
                let size = self.access(op).dtype.block_bytes() as u32;
                self.resolve(op, start + row * job.row_strides[which] + column * size, column)
            };
            self.add(trips, Some(side(SRC, 0, y, x)), (DST, side(DST, 1, x, y)), 0);
        }
    }

    fn heads(&self, shape: &HeadsShape, trips: &mut Trips) {
        let job: HeadsParams = self.job();
        let (tokens, threads) = (self.tokens.unwrap_or(job.tokens), self.dispatch.kernel.threads());
        let at_once = if shape.in_order { tokens.min(job.tokens_per_index) } else { tokens };
        let mut end = 0;
        for (number, (lane, own)) in job.lanes.iter().zip(shape.lanes).enumerate() {
            let Some(own) = own else { continue };
            let (team, teams) = (own.team(threads), job.batches * at_once * lane.teams_per_token);
            let groups = match own.across {
                Some(together) => {
                    let blocks = (tokens + together - 1).div_ceil(STRIP * together);
                    (job.batches * blocks * lane.heads * team.members).div_ceil(threads / STRIP)
                }
                None if own.cooperates() => teams.div_ceil(team.per_group),
                None => (teams * team.members).div_ceil(threads),
            };
            end += groups.next_multiple_of(self.dispatch.kernel.rounds());
            assert!(self.tokens.is_some() || (lane.teams, lane.groups) == (teams, groups));
            assert!(lane.teams_per_token * team.heads >= lane.heads && end <= self.groups);
            for (batch, token, head) in product([job.batches, tokens, lane.heads]) {
                self.head(shape, &job, (number, &own), [batch, token, head], trips);
            }
        }
    }

    fn head(
        &self,
        shape: &HeadsShape,
        job: &HeadsParams,
        (number, own): (usize, &LaneShape),
        [batch, token, head]: [u32; 3],
        trips: &mut Trips,
    ) {
        let (ops, lane) = (LaneOperands::of(number), &job.lanes[number]);
        let address = |op: usize, steps: [u32; 4]| {
            let OperandParams { start, strides, .. } = self.operands[op];
            steps.iter().zip(strides).fold(start, |sum, (steps, stride)| sum + steps * stride)
        };
        // Gives `None` for no slot, and `Some(None)` for one that isn't bound.
        let slot = |index: usize, window: &CacheWindow| {
            let entry = token + job.first_entry;
            if shape.allows_fewer_rows && token >= job.indexed_tokens {
                return None;
            }
            let index =
                self.resolve(index, address(index, [0, 0, batch, entry / job.tokens_per_index]), 0);
            let row = index_at(index, window.limit.into())? as u32;
            let pair = window.first_pair + entry / job.tokens_per_index;
            let row = if window.is_scratch != 0 { pair } else { row };
            let place = match shape.addressing {
                Addressing::Pages => [row, entry % job.tokens_per_index],
                Addressing::Rows { .. } => [batch, row],
                _ => [row / window.page_size, row % window.page_size],
            };
            let inside = [0, 1].map(|axis| place[axis].wrapping_sub(window.start[axis]));
            Some((inside[0] < window.size[0] && inside[1] < window.size[1]).then_some(inside))
        };
        let from = match own
            .source_rows
            .map_or(Some(Some([batch, token])), |index| slot(index, &lane.source))
        {
            Some(None) => return,
            found => found.flatten(),
        };
        let has = |op: usize| self.dispatch.kernel.accesses[op].is_some();
        let out = (has(ops.out) && lane.writes_out != 0).then_some([batch, token]);
        let cache = match own.scatters {
            true => from.and(slot(ROWS, &lane.cache).flatten()),
            false => has(ops.cache).then_some([batch, token]),
        };
        let position = (own.stages.rotates || own.stages.scales_by_position)
            .then(|| self.resolve(POSITIONS, address(POSITIONS, [0, 0, batch, token]), 0));
        let mut angles = None;
        if let Some(position) = position.filter(|_| own.stages.rotates && has(COS_SIN)) {
            let row = index_at(position, u64::from(job.last_angles) + 1).unwrap_or(0) as u32;
            let Some(row) = row.checked_sub(job.first_angles).filter(|&row| row < job.angles)
            else {
                return;
            };
            angles =
                Some(self.resolve(COS_SIN, address(COS_SIN, [0, 0, row, 2 * job.pairs - 1]), 0));
        }
        for column in (0..own.head_size).map(|column| head % lane.parts * own.head_size + column) {
            let element = |op: usize, [outer, inner]: [u32; 2]| {
                let Access { dtype, run, .. } = self.access(op);
                let step = column / run / dtype.block_len() as u32;
                let within = column % run * dtype.block_bytes() as u32;
                self.resolve(
                    op,
                    address(op, [outer, inner, head / lane.parts, step]) + within,
                    column,
                )
            };
            let scale = |codes: usize, row: Option<[u32; 2]>| {
                let op = codes + LaneOperands::TO_SCALES;
                let ([outer, inner], access) = row.zip(self.dispatch.kernel.accesses[op])?;
                let group = self.access(codes).group().map_or(0, |group| column / group);
                let address = address(op, [outer, inner, head / lane.parts, group]);
                // The scales that are stored together lie in one word.
                assert_eq!(address % access.width, group % access.width);
                Some(self.resolve(op, address, group))
            };
            for (op, row) in [(ops.out, out), (ops.cache, cache)] {
                let Some(to) = row.map(|row| element(op, row)) else { continue };
                trips.aids =
                    Aids { position, angles, scales: [scale(ops.src, from), scale(op, row)] };
                self.add(trips, from.map(|row| element(ops.src, row)), (op, to), column);
            }
        }
    }
}

fn product([a, b, c]: [u32; 3]) -> impl Iterator<Item = (u32, u32, u32)> {
    (0..a * b * c).map(move |n| (n / c / b, n / c % b, n % c))
}
