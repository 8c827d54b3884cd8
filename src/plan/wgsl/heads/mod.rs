//! The `heads` family: its kernels and their arguments.

mod cuts;
mod piece;
mod shape;

use std::ops::Range;

pub(super) use piece::HeadsPiece;
pub(crate) use shape::{HeadsShape, LaneShape};

use super::growth::{Growth, Share};
use super::params::{CacheWindow, HeadsParams, LaneParams, QuantiserParams, Remedies};
use super::planner::{Excess, Piece, Place, Planner, Work};
use super::{
    Access, COS_SIN, Family, Kernel, LaneOperands, Limits, MAX_ELEMENTS, OPERANDS, POSITIONS,
    PerOperand, ROWS, SOURCE_ROWS, SRC, Table,
};
use crate::Quantiser;
use crate::op::{Operand, PositionScale, Role};
use crate::rope::Pairing;
use shape::Fit;

/// The shader's `MAGNIFIER`, squared.
const MAGNIFIER_SQUARED: f64 = (1_u128 << 80) as f64 * (1_u128 << 80) as f64;

fn quantiser(output: &Operand) -> QuantiserParams {
    let (scale, Quantiser { least_peak, least_scale, .. }) =
        (output.scale.value(), output.quantiser);
    let range = output.dtype.largest_code() * scale;
    QuantiserParams { scale, range, least_peak, least_scale, padding: [] }
}

fn table_entries(pairing: Pairing) -> u32 {
    pairing.pairs.div_ceil(2)
}

impl HeadsPiece {
    fn pairing(&self) -> Option<Pairing> {
        self.rotation.map(|rotation| rotation.pairing)
    }

    fn lane_pairing(&self, lane: usize) -> Option<Pairing> {
        let (pairing, stages) = (self.pairing()?, &self.lanes[lane].as_ref()?.stages);
        stages.rotates.then_some(Pairing { offset: pairing.offset + stages.prefix, ..pairing })
    }

    fn is_move(&self) -> bool {
        self.operands[SOURCE_ROWS].is_some()
    }

    fn has_sections(&self) -> bool {
        self.operands[POSITIONS].is_some_and(|positions| positions.shape[1] > 1)
    }

    /// Gives the shape and the widest accesses for `lanes`, and where their operands lie.
    fn describe(
        &self,
        lanes: Range<usize>,
        has_sections: bool,
        lane_shape: impl Fn(usize) -> Option<LaneShape>,
    ) -> (HeadsShape, PerOperand<Access>, PerOperand<Place>) {
        let shapes = std::array::from_fn(|lane| lanes.contains(&lane).then(|| lane_shape(lane))?);
        let (mut accesses, mut places) = ([None; OPERANDS], [None; OPERANDS]);
        for (lane, shape) in lanes.filter_map(|lane| Some((lane, shapes[lane]?))) {
            for (op, operand) in self.lane_operands(lane) {
                // An operand that lanes share must suit the narrowest.
                let own = shape.widest_access(self, op, &operand);
                accesses[op] =
                    accesses[op].filter(|other: &Access| other.width < own.width).or(Some(own));
                places[op] = Some(Place::of(&operand));
            }
        }
        // Beside the caller's angles, the steps only say which axis a pair follows.
        let has_steps = shapes.iter().flatten().any(|lane| lane.stages.rotates)
            && (has_sections || accesses[COS_SIN].is_none());
        let shape = HeadsShape {
            lanes: shapes,
            table: has_steps.then_some(Table::Storage),
            has_sections,
            addressing: self.addressing,
            allows_fewer_rows: self.allows_fewer_rows,
            reserves_slot: self.reserved_slot.is_some(),
            shifts: self.shifts,
            in_order: self.in_order,
            is_deep: shapes
                .iter()
                .flatten()
                .any(|lane| lane.depth > 1 || lane.fewer_members.is_some()),
        };
        (shape, accesses, places)
    }

    /// Gives one kernel for `lanes`, or as few as the device's bindings allow.
    fn fitted_kernels(&self, planner: &Planner<'_>, lanes: Range<usize>, fit: Fit) -> Vec<Kernel> {
        let limits = planner.limits;
        let (mut shape, accesses, places) =
            self.describe(lanes.clone(), self.has_sections(), |lane| {
                LaneShape::fitted(self, lane, fit)
            });
        let mut kernel = planner.fitted(Family::Heads(shape.clone()), accesses, &places);
        if kernel.storage_bindings() > limits.storage_bindings
            && let Some(entries) = shape.table.and(self.pairing()).map(table_entries)
            && u64::from(entries) * 16 <= limits.uniform_bytes
        {
            shape.table = Some(Table::Uniform { entries });
            kernel.family = Family::Heads(shape);
        }
        if kernel.storage_bindings() <= limits.storage_bindings || lanes.len() == 1 {
            let apart = self.with_sides_apart(planner, &kernel, places);
            return [kernel].into_iter().chain(apart).collect();
        }
        let parts = [lanes.start..lanes.end - 1, lanes.end - 1..lanes.end];
        parts.into_iter().flat_map(|lanes| self.fitted_kernels(planner, lanes, fit)).collect()
    }

    /// Both sides of a move within one cache share a binding. If the cache is larger than that,
    /// two different windows of it need a kernel that binds them apart.
    fn with_sides_apart(
        &self,
        planner: &Planner<'_>,
        kernel: &Kernel,
        mut places: PerOperand<Place>,
    ) -> Option<Kernel> {
        let src = places[SRC]
            .as_mut()
            .filter(|src| self.is_move() && src.extent > planner.limits.binding_bytes)?;
        src.address = src.address.saturating_add(src.extent.saturating_mul(2));
        Some(planner.fitted(kernel.family.clone(), kernel.accesses, &places))
    }

    /// Gives one kernel for all `lanes` if each of their operands can have a binding, or else one each.
    fn general_kernels(&self, planner: &Planner<'_>, lanes: Range<usize>) -> Vec<Kernel> {
        let whole = self.general_kernel(planner, lanes.clone());
        if whole.bindings.kinds.len() == whole.operands().count() {
            return vec![whole];
        }
        lanes.map(|lane| self.general_kernel(planner, lane..lane + 1)).collect()
    }

    fn general_kernel(&self, planner: &Planner<'_>, lanes: Range<usize>) -> Kernel {
        let (shape, accesses, _) =
            self.describe(lanes, true, |lane| LaneShape::general(self, lane));
        let scalars = accesses.map(|access| access.map(Access::general));
        planner.general(Family::Heads(shape), scalars)
    }

    /// Gives the most tokens that have threads of their own.
    fn at_once(&self) -> u64 {
        if self.in_order { self.tokens_per_index } else { u64::MAX }
    }

    fn cache_window(&self, op: usize) -> CacheWindow {
        let (Some(window), Some(cache)) = (self.windows[op], self.operands[op]) else {
            return CacheWindow::default();
        };
        CacheWindow {
            start: window.start.map(|start| start as u32),
            size: [cache.shape[0] as u32, cache.shape[1] as u32],
            page_size: (window.page_size as u32).max(1),
            limit: window.limit as u32,
            is_scratch: (cache.role == Role::Scratch).into(),
            first_pair: (self.tokens.start / self.tokens_per_index) as u32,
            padding: [],
        }
    }

    /// Gives the arguments of a lane that is active, but for its `groups`, and its share of the grid.
    fn lane_work(
        &self,
        number: usize,
        shape: &LaneShape,
        threads: u32,
    ) -> Option<(LaneParams, Share)> {
        let (lane, ops) =
            (self.lanes[number].filter(|lane| lane.is_active)?, LaneOperands::of(number));
        let ([heads, size], team) = (self.heads(number), shape.team(threads));
        let parts = size / u64::from(shape.head_size);
        let teams_per_token = (heads * parts).div_ceil(team.heads.into());
        let teams = self.batches * teams_per_token;
        let eps = lane.stages.norm.unwrap_or(0.0);
        let PositionScale { beta, period, shift } =
            lane.stages.position_scale.unwrap_or(PositionScale { beta: 0.0, period: 1, shift: 0 });
        let remedies = Remedies::of(lane.stages.all_remedies(), 0);
        let first_slot = self.first_batch * u64::from(remedies.entries) + self.tokens.start;
        let params = LaneParams {
            remedies: Remedies { first_slot: first_slot as u32, ..remedies },
            teams: (teams * self.token_count().min(self.at_once())) as u32,
            teams_per_token: teams_per_token as u32,
            heads: (heads * parts) as u32,
            parts: parts as u32,
            eps,
            magnified_eps: (f64::from(eps) * MAGNIFIER_SQUARED).min(f32::MAX.into()) as f32,
            writes_out: lane.writes_out.into(),
            cache: self.cache_window(ops.cache),
            source: self.cache_window(ops.src),
            quantisers: ops
                .outputs()
                .map(|op| self.operands[op].as_ref().map_or_else(Default::default, quantiser)),
            offset: self.lane_pairing(number).map_or(0, |pairing| pairing.offset),
            weight_offset: lane.stages.style.weight_offset.unwrap_or(0.0),
            beta,
            period,
            shift,
            ..Default::default()
        };
        Some((params, shape.share(teams, threads)))
    }

    fn params(&self) -> HeadsParams {
        let mut params = HeadsParams {
            tokens: self.token_count() as u32,
            batches: self.batches as u32,
            tokens_per_index: self.tokens_per_index as u32,
            first_entry: (self.tokens.start % self.tokens_per_index) as u32,
            indexed_tokens: self.operands[ROWS].map_or(0, |rows| rows.shape[3] as u32),
            reserved_slot: self.reserved_slot.map_or([0; 2], |n| [n as u32, (n >> 32) as u32]),
            ..Default::default()
        };
        if let Some((rotation, positions)) = self.rotation.zip(self.operands[POSITIONS]) {
            params.pairs = rotation.pairing.pairs;
            params.is_adjacent = rotation.pairing.is_adjacent().into();
            params.fourth_axis = if positions.shape[1] == 4 { 3 } else { 0 };
            params.magnitude = rotation.magnitude as f32;
            if let Some((whole, bound)) = rotation.cos_sin.zip(self.operands[COS_SIN]) {
                (params.first_angles, params.angles) =
                    (self.first_angles as u32, bound.shape[2] as u32);
                params.last_angles = (whole.table.shape[2] - 1) as u32;
                params.sine_sign = if whole.negates_sines { -1.0 } else { 1.0 };
            }
        }
        params
    }
}

impl Piece for HeadsPiece {
    fn places(&self) -> PerOperand<Place> {
        let mut places = [None; OPERANDS];
        self.touched().for_each(|(op, operand)| places[op] = Some(Place::of(&operand)));
        places
    }

    fn kernels(&self, planner: &Planner<'_>) -> Vec<Kernel> {
        let lanes = 0..self.lanes.iter().flatten().count();
        // Moves in order wait for each other, and are as fast as their threads are short.
        let fits = [Fit::Deep, Fit::Shallow, Fit::AnySpan].into_iter().skip(self.in_order.into());
        let fitted = fits.flat_map(|fit| self.fitted_kernels(planner, lanes.clone(), fit));
        fitted.chain(self.general_kernels(planner, lanes.clone())).collect()
    }

    fn suits(&self, kernel: &Kernel, limits: &Limits) -> bool {
        let Family::Heads(shape) = &kernel.family else { return false };
        let lane_suits = |lane: usize| {
            let Some(shape) = &shape.lanes[lane] else { return false };
            let access_suits = |(op, operand): (usize, Operand)| {
                let widest = shape.widest_access(self, op, &operand);
                operand.is_empty()
                    || kernel.accesses[op].is_some_and(|access| access.suits(&widest))
            };
            // The passes of one call differ in their stages.
            self.lanes[lane].is_some_and(|own| own.stages.stage_flags() == shape.stages)
                && shape.suits(self, lane)
                && self.lane_operands(lane).all(access_suits)
        };
        let table_suits = match shape.table {
            Some(Table::Uniform { entries }) => self.pairing().map(table_entries) == Some(entries),
            _ => true,
        };
        let is_small = self.elements() < limits.deep_elements;
        table_suits
            && (shape.has_sections || !self.has_sections())
            && !(shape.is_deep && is_small)
            // The lanes of a large piece could each suit a faster kernel.
            && (!kernel.is_general() || is_small || self.active_lanes().count() == 1)
            && self.active_lanes().all(lane_suits)
    }

    fn work(&self, kernel: &Kernel, limits: &Limits) -> Option<Work> {
        let Family::Heads(shape) = &kernel.family else { return None };
        if self.elements() > MAX_ELEMENTS || self.has_too_many_turns() {
            return None;
        }
        let deep_tokens = limits.deep_elements.div_ceil(self.elements() / self.token_count());
        let unit = if self.is_move() { self.tokens_per_index } else { 1 };
        let mut growth = Growth {
            tokens: self.tokens.clone(),
            unit,
            at_once: self.at_once(),
            shares: Default::default(),
            rounds: kernel.rounds().into(),
            deep_from: shape.is_deep.then(|| (self.tokens.start + deep_tokens).div_ceil(unit)),
        };
        let mut params = self.params();
        for (number, (lane, shape)) in params.lanes.iter_mut().zip(shape.lanes).enumerate() {
            if let Some((own, share)) =
                shape.and_then(|s| self.lane_work(number, &s, kernel.threads()))
            {
                let groups = share.groups(self.token_count().min(self.at_once())) as u32;
                *lane = LaneParams { groups, ..own };
                growth.shares.push(share);
            }
        }
        let (params, groups) =
            (bytemuck::bytes_of(&params).to_vec(), growth.groups(self.token_count()));
        Some(Work { params, groups, growth: Some(growth) })
    }

    fn halves(&self, excess: Excess) -> Option<[Self; 2]> {
        self.cut(excess)
    }
}
