// Workgroup memory for outputs of codes.

#if cells != 0
// Each group has a column of cells for the magnitudes of its vectors, as bits, whose order is that of
// the numbers. The first cell then gets the scale as it is stored.
#if shares_cells
var<workgroup> cells: array<atomic<u32>, $cells>;
#else
var<workgroup> cells: array<u32, $cells>;
#end

fn cell(index: u32) -> u32 {
#if shares_cells
    return atomicLoad(&cells[index]);
#else
    return cells[index];
#end
}

fn set_cell(index: u32, bits: u32) {
#if shares_cells
    atomicStore(&cells[index], bits);
#else
    cells[index] = bits;
#end
}
#end

#if reciprocals != 0
// Of each group's scale.
var<workgroup> reciprocals: array<f32, $reciprocals>;
#end
#if words != 0
var<workgroup> upper_halves: array<u32, $words>;
#end
