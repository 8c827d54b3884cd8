//! The source of the `heads` family.

use super::scaling;
use super::template::Scope;
use super::{fragment, reader, remedies, with_operand};
use crate::op::Addressing;
use crate::plan::wgsl::{
    Access, COS_SIN, HeadsShape, Kernel, LANES, LaneOperands, LaneShape, POSITIONS, REMEDIES, ROWS,
    SOURCE_ROWS, STRIP, TABLE_BINDING, Table,
};

/// More pairs of vectors than this don't fit in registers both as they were loaded and as values.
const MOST_KEPT_PAIRS: u32 = 4;

pub(super) fn join(scope: &Scope, kernel: &Kernel, shape: &HeadsShape, out: &mut String) {
    let lanes = (0..LANES).filter_map(|number| Some((number, shape.lanes[number].as_ref()?)));
    let scope = scope
        .clone()
        .with_list("lanes", lanes.clone().map(|(number, _)| number))
        .with("rounds", kernel.rounds())
        .with("by_pages", shape.addressing == Addressing::Pages)
        .with("per_batch", matches!(shape.addressing, Addressing::Rows { .. }))
        .with("has_rows", lanes.clone().any(|(_, lane)| lane.scatters))
        .with("allows_fewer_rows", shape.allows_fewer_rows)
        .with("reserves_slot", shape.reserves_slot)
        .with("has_sections", shape.has_sections)
        .with("has_cos_sin", kernel.accesses[COS_SIN].is_some())
        .with("shifts", shape.shifts)
        .with("moves", kernel.accesses[SOURCE_ROWS].is_some())
        .with("in_order", shape.in_order);
    scope.expand(fragment!("access/slots"), out);
    scope.expand(fragment!("families/heads/heads"), out);
    if lanes.clone().any(|(_, lane)| lane.stages.norms) {
        scope.expand(fragment!("families/heads/norm"), out);
    }
    if lanes.clone().any(|(_, lane)| lane.stages.hadamard_size.is_some()) {
        scope.expand(fragment!("families/heads/hadamard"), out);
    }
    for (op, text) in [
        (POSITIONS, fragment!("families/heads/positions")),
        (COS_SIN, fragment!("families/heads/cos_sin")),
    ] {
        if let Some(access) = &kernel.accesses[op] {
            with_operand(scope.clone(), kernel, op, access).expand(text, out);
        }
    }
    if let Some(table) = shape.table {
        let entries = if let Table::Uniform { entries } = table { entries } else { 0 };
        scope
            .clone()
            .with("table_binding", TABLE_BINDING)
            .with("uniform_entries", entries)
            .expand(fragment!("families/heads/rotation"), out);
    }
    remedies(scope.clone(), kernel, REMEDIES, out);
    scaling::declare_memory(kernel, shape, out);
    lanes.for_each(|(number, lane)| join_lane(scope.clone(), kernel, number, lane, out));
}

fn join_lane(scope: Scope, kernel: &Kernel, number: usize, lane: &LaneShape, out: &mut String) {
    let (ops, team) = (LaneOperands::of(number), lane.team(kernel.threads()));
    let has = |op: usize| kernel.accesses[op].is_some();
    let is_blocks = |op: &usize| kernel.accesses[*op].is_some_and(|access| access.dtype.is_block());
    let outputs = ops.outputs().into_iter().filter(|&op| has(op));
    let is_scaled = |op: &usize| kernel.accesses[*op].is_some_and(|a| a.scaling.is_some());
    let plain = outputs.clone().filter(|op| !is_scaled(op));
    let src_scales = ops.src + LaneOperands::TO_SCALES;
    let held_pairs = team.members * team.vector_pairs / team.heads;
    let is_long = team.vector_pairs > MOST_KEPT_PAIRS;
    let decodes_on_load = is_long || has(src_scales);
    let decodes_together = !decodes_on_load
        && (lane.cooperates() || lane.stages.scales_by_position || lane.stages.has_remedies());
    let hadamard = lane.stages.hadamard_size.unwrap_or(1);
    let scope = scope
        .with("lane", number)
        .with("src", ops.src)
        .with("source_rows", lane.source_rows.unwrap_or(ROWS))
        .with("weight", ops.weight)
        .with("bias", ops.bias)
        .with("src_scales", src_scales)
        .with("to_scales", LaneOperands::TO_SCALES)
        .with("out", ops.out)
        .with("cache", ops.cache)
        .with("has_weight", has(ops.weight))
        .with("has_bias", has(ops.bias))
        .with("decodes_on_load", decodes_on_load)
        .with("src_group", kernel.accesses[ops.src].as_ref().and_then(Access::group).unwrap_or(0))
        .with("scatters", lane.scatters)
        .with("has_out", has(ops.out))
        .with("has_cache", has(ops.cache))
        .with_list("block_outputs", plain.clone().filter(is_blocks))
        .with_list("element_outputs", plain.filter(|op| !is_blocks(op)))
        .with_list("scaled_outputs", outputs.clone().filter(is_scaled))
        .with("decodes_blocks", is_blocks(&ops.src))
        .with("shares_reads", is_blocks(&ops.src) || has(src_scales))
        .with("decodes_together", decodes_together)
        .with("decodes_by_pair", !(decodes_on_load || decodes_together || lane.is_verbatim()))
        .with("width", lane.width)
        .with("head_size", lane.head_size)
        .with("is_cut", lane.is_cut)
        .with("is_ragged", lane.is_ragged)
        .with("head_vector_pairs", team.head_vector_pairs)
        .with("members", team.members)
        .with("is_transposed", lane.is_transposed)
        .with("abreast", lane.abreast(kernel.threads()))
        .with("strip", STRIP)
        .with("teams", team.per_group)
        .with("heads_per_team", team.heads)
        .with("vector_pairs", team.vector_pairs)
        .with("vectors", 2 * team.vector_pairs)
        .with("tiles", team.tiles)
        .with("is_wide", team.is_wide)
        .with("overhangs", 2 * held_pairs * lane.width > lane.head_size)
        .with("cooperates", lane.cooperates())
        .with("uses_tile", lane.uses_tile)
        .with("joins_halves", lane.joins_halves)
        .with("norms", lane.stages.norms)
        .with("centres", lane.stages.layer_norm)
        .with("norms_late", lane.stages.norm_after_rope)
        .with("offsets_weight", lane.stages.offsets_weight)
        .with("scales_by_position", lane.stages.scales_by_position)
        .with("has_positions", lane.stages.rotates || lane.stages.scales_by_position)
        .with("magnifies", lane.magnifies)
        .with("rotates", lane.stages.rotates)
        .with("rotates_all", lane.rotates_all)
        .with("holds_pairs", lane.holds_pairs)
        .with("unbalances", lane.stages.unbalances)
        .with("balances", lane.stages.balances)
        .with("has_copies", lane.stages.reads_copies || lane.stages.writes_copies)
        .with("reads_copies", lane.stages.reads_copies)
        .with("writes_copies", lane.stages.writes_copies)
        .with("claims_lines", lane.stages.claims_lines)
        .with("hadamard", hadamard)
        .with("hadamard_scale", format_args!("{:?}", f64::from(hadamard).sqrt().recip()))
        .with("hadamard_first", lane.stages.hadamard_first)
        .with("hadamard_last", lane.stages.hadamard_last)
        // Blocks are encoded from the runs that the Hadamard leaves, with no second trip through the tile.
        .with(
            "hadamard_on_store",
            lane.stages.hadamard_last
                && !lane.stages.writes_copies
                && outputs.clone().all(|op| is_blocks(&op) && !is_scaled(&op)),
        );
    if let (Some(tokens), Some(cache)) = (lane.across, &kernel.accesses[ops.cache]) {
        let scope = with_operand(scope, kernel, ops.cache, cache);
        let scope = scope.with("tokens_a_word", tokens).with("verbatim", lane.is_verbatim());
        return scope.expand(fragment!("families/heads/across"), out);
    }
    reader(scope.clone(), kernel, [ops.src, src_scales], out);
    scope.expand(fragment!("families/heads/token"), out);
    scope.expand(fragment!("families/heads/coordinates"), out);
    scope.expand(fragment!("families/heads/stages"), out);
    if lane.stages.has_remedies() {
        scope.expand(fragment!("families/heads/remedies"), out);
    }
    for (op, keeps_bits) in ops.outputs().into_iter().zip(lane.keeps_bits) {
        if let (Some(access), Some(keeps_bits)) = (&kernel.accesses[op], keeps_bits) {
            let scope = with_operand(scope.clone(), kernel, op, access)
                .with("keeps_bits", keeps_bits)
                .with("follows_out", op == ops.cache && has(ops.out));
            scope.expand(fragment!("families/heads/output"), out);
            scaling::join_output(scope, kernel, lane, op, out);
        }
    }
    scope.expand(fragment!("families/heads/lane"), out);
}
