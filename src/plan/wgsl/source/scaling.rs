//! The source of outputs that have scales in a tensor, or a quantiser.

use super::fragment;
use super::template::Scope;
use crate::plan::wgsl::{HeadsShape, Kernel, LaneOperands, LaneShape, Scaling};

/// Up to these, each vector has a cell of its own.
const MOST_OWN_ROWS: u32 = 32;
const MOST_OWN_CELLS: u32 = 1024;
/// Past them, runs of this many elements share a cell through atomics, in up to this many rows.
const SHARED_ELEMENTS: u32 = 16;
const MOST_SHARED_ROWS: u32 = 8;
/// More than this would leave too little workgroup memory for the tile.
const MOST_RECIPROCALS: u32 = 256;

/// The workgroup memory in which the groups of one output find their peaks.
#[derive(Default)]
struct Cells {
    groups: u32,
    rows: u32,
    /// The neighbouring elements that go to one cell.
    elements: u32,
    are_shared: bool,
}

impl Cells {
    fn of(kernel: &Kernel, lane: &LaneShape, op: usize) -> Option<Self> {
        let group = kernel.accesses[op]?.group()?;
        let (groups, rows) =
            (lane.workgroup_elements(kernel.threads()) / group, group.div_ceil(lane.width));
        if rows <= MOST_OWN_ROWS && groups * rows <= MOST_OWN_CELLS {
            return Some(Self { groups, rows, elements: lane.width, are_shared: false });
        }
        let rows = (group / SHARED_ELEMENTS).clamp(1, MOST_SHARED_ROWS);
        Some(Self { groups, rows, elements: SHARED_ELEMENTS, are_shared: true })
    }

    fn keeps_reciprocals(&self) -> bool {
        self.groups <= MOST_RECIPROCALS
    }

    /// The padding puts the cells of 16 neighbouring threads in different banks.
    fn stride(&self) -> u32 {
        self.groups + 16_u32.div_ceil(self.rows.max(1))
    }
}

/// Appends the workgroup memory for the lane that needs the most.
pub(super) fn declare_memory(kernel: &Kernel, shape: &HeadsShape, out: &mut String) {
    let (mut cells, mut reciprocals, mut words, mut shares_cells) = (0, 0, 0, false);
    for (number, lane) in shape.lanes.iter().enumerate() {
        let Some(lane) = lane else { continue };
        let outputs = LaneOperands::of(number).outputs().into_iter();
        for own in outputs.filter_map(|op| Cells::of(kernel, lane, op)) {
            cells = cells.max(own.rows * own.stride());
            shares_cells |= own.are_shared;
            if own.keeps_reciprocals() {
                reciprocals = reciprocals.max(own.groups);
            }
        }
        if lane.joins_halves {
            words = words.max(lane.workgroup_elements(kernel.threads()) / 8);
        }
    }
    let scope = Scope::default().with("cells", cells).with("reciprocals", reciprocals);
    scope
        .with("words", words)
        .with("shares_cells", shares_cells)
        .expand(fragment!("families/heads/exchange"), out);
}

/// Appends the scaling of output `op`, if it has any.
pub(super) fn join_output(
    scope: Scope,
    kernel: &Kernel,
    lane: &LaneShape,
    op: usize,
    out: &mut String,
) {
    let Some(scaling) = kernel.accesses[op].and_then(|access| access.scaling) else { return };
    let Scaling { group, divides, powers_of_two, rounds_to } = scaling;
    let scales = op + LaneOperands::TO_SCALES;
    let cells = Cells::of(kernel, lane, op).unwrap_or_default();
    scope
        .with("scales", scales)
        .with("has_scales", kernel.accesses[scales].is_some())
        .with("scales_width", kernel.accesses[scales].map_or(1, |access| access.width))
        .with("group", group.unwrap_or(0))
        .with("groups", cells.groups)
        .with("cell_elements", cells.elements)
        .with("shares_cells", cells.are_shared)
        .with("cell_rows", cells.rows)
        .with("cell_stride", cells.stride())
        .with("keeps_reciprocals", cells.keeps_reciprocals())
        .with("divides", divides)
        .with("powers_of_two", powers_of_two)
        .with("rounds_to", rounds_to.map_or("f32", |dtype| dtype.name()))
        .expand(fragment!("families/heads/scaling"), out);
}
