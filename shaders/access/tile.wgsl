// Workgroup memory in which threads that hold vectors hand over to threads that need 32 adjacent
// values: a *run*, which is one block or a part of a Hadamard transform. Each thread has one run.

alias Run = array<vec4f, 8>;

const TILE = THREADS * 32;
// The tile's size decides how many threads a core runs, so unless a Hadamard transform needs all
// the runs at once, it is filled in several passes.
const PASS_THREADS = THREADS / $passes;
const PASS_ELEMENTS = PASS_THREADS * 32;
// One word of padding a run keeps both kinds of access free of bank conflicts. Encoded blocks take
// up to 17 entries each.
var<workgroup> tile: array<u32, max(PASS_THREADS * 33, THREADS * 18)>;

fn deposit(element: u32, width: u32, values: vec4f) {
    let at = element + element / 32;
#for index in 4
    if index < width {
        tile[at + index] = bitcast<u32>(values[index]);
    }
#end
}

fn collect(element: u32, width: u32) -> vec4f {
    let at = element + element / 32;
    var values: vec4f;
#for index in 4
    if index < width {
        values[index] = bitcast<f32>(tile[at + index]);
    }
#end
    return values;
}

fn quad_of_run(run: u32, quad: u32) -> vec4f {
    let at = run * 33 + quad * 4;
    return bitcast<vec4f>(vec4u(tile[at], tile[at + 1], tile[at + 2], tile[at + 3]));
}

fn read_run(run: u32) -> Run {
    var x: Run;
#for quad in 8
    x[quad] = quad_of_run(run, quad);
#end
    return x;
}

// Encoded blocks lie in the lower halves of the tile's entries.
fn word_of_tile(at: u32) -> u32 {
    return (tile[at] & 0xffff) | (tile[at + 1] << 16);
}

// Where each run's block goes. Addresses are even, which leaves a bit to ask for zero bytes.
var<workgroup> block_addresses: array<u32, THREADS>;
const BLANK = 1u;
