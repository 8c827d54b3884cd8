// The two products of a tile, which are nearly all the work. In both, neighbouring threads form a
// *team* that reads neighbouring chunks of one head, and a thread loads the chunks of several entries
// before it decodes any. WGSL has no shuffles, so the threads' results meet in `cells`.

const KEY_SIZE: u32 = $key_size;
const KEY_CHUNK: u32 = 4 * $key_quads;
const KEY_CHUNKS = (KEY_SIZE + KEY_CHUNK - 1) / KEY_CHUNK;
// A team takes as many keys as it has members.
const KEY_MEMBERS: u32 = $key_members;
const KEY_TEAMS = THREADS / KEY_MEMBERS;

const VALUE_CHUNK: u32 = 4 * $value_quads;
const VALUE_MEMBERS: u32 = $value_members;
const VALUE_TEAMS = THREADS / VALUE_MEMBERS;

// Its rows start in different banks.
var<workgroup> cells: array<array<vec4f, THREADS + 2>, KEY_MEMBERS>;

// A thread's chunk of the weighted sum of its team's values.
alias Sums = array<vec4f, VALUE_CHUNK>;

// Leaves each member's part of `q · k` in `cells[member][entry]`. A column of Q is read from
// workgroup memory once for all of a thread's keys.
fn multiply_keys(thread: u32) {
    let team = thread / KEY_MEMBERS;
    let member = thread % KEY_MEMBERS;
    var parts: array<vec4f, KEY_MEMBERS>;
    for (var first = 0u; first < KEY_CHUNKS; first += KEY_MEMBERS) {
        let chunk = first + member;
        if KEY_CHUNKS % KEY_MEMBERS != 0 && chunk >= KEY_CHUNKS {
            break;
        }
        var keys: array<Chunk_$k, KEY_MEMBERS>;
#for key in $key_members
        keys[key] = load_chunk_$k(tile_heads[team + key * KEY_TEAMS].xy, chunk);
#end
        var unscaled = array<vec4f, KEY_MEMBERS>();
        let start = padded(chunk_column_$k(chunk, 0));
#for quad in $key_quads
        let at = start + quad_offset_$k(quad);
        let q = array(vec4f(columns[at]), vec4f(columns[at + 1]), vec4f(columns[at + 2]), vec4f(columns[at + 3]));
#for key in $key_members
        let codes = chunk_codes_$k(keys[key], quad);
        unscaled[key] = unscaled[key] + q[0] * codes.x + q[1] * codes.y + q[2] * codes.z + q[3] * codes.w;
#end
#end
#for key in $key_members
        parts[key] += unscaled[key] * chunk_scale_$k(keys[key]);
#end
    }
#for key in $key_members
    cells[member][team + key * KEY_TEAMS] = parts[key];
#end
}

fn key_product(entry: u32) -> vec4f {
    var product = vec4f(0);
#for member in $key_members
    product += cells[member][entry];
#end
    return product;
}

fn keep_sums(kept: vec4f, sums: ptr<function, Sums>) {
#for quad in $value_quads
#for index in 4
    (*sums)[4 * quad + index] *= kept;
#end
#end
}

// Adds the tile's values to the sums. Their weights are in `cells[0]`, and a chunk's scale goes into
// its weight.
fn add_values(thread: u32, sums: ptr<function, Sums>) {
    let chunk = thread % VALUE_MEMBERS;
    if chunk * VALUE_CHUNK >= VALUE_SIZE {
        return;
    }
    for (var done = 0u; done < TILE; done += $values_in_flight * VALUE_TEAMS) {
        let first = done + thread / VALUE_MEMBERS;
        var values: array<Chunk_$v, $values_in_flight>;
#for value in $values_in_flight
        values[value] = load_chunk_$v(tile_heads[first + value * VALUE_TEAMS].zw, chunk);
#end
#for value in $values_in_flight
        let weights = cells[0][first + value * VALUE_TEAMS] * chunk_scale_$v(values[value]);
#for quad in $value_quads
        let codes = chunk_codes_$v(values[value], quad);
        (*sums)[4 * quad] += weights * codes.x;
        (*sums)[4 * quad + 1] += weights * codes.y;
        (*sums)[4 * quad + 2] += weights * codes.z;
        (*sums)[4 * quad + 3] += weights * codes.w;
#end
#end
    }
}

// Adds up the teams' sums into `columns`, as many at a time as `cells` holds.
fn gather_sums(thread: u32, sums: ptr<function, Sums>) {
#for round in $gathering_rounds
    workgroupBarrier();
#for row in $key_members
    cells[row][thread] = (*sums)[round * KEY_MEMBERS + row];
#end
    workgroupBarrier();
    for (var cell = thread; cell < KEY_MEMBERS * VALUE_MEMBERS; cell += THREADS) {
        let row = cell / VALUE_MEMBERS;
        let chunk = cell % VALUE_MEMBERS;
        var sum = vec4f(0);
        for (var team = 0u; team < VALUE_TEAMS; team++) {
            sum += cells[row][team * VALUE_MEMBERS + chunk];
        }
        let element = round * KEY_MEMBERS + row;
        let column = chunk_column_$v(chunk, element / 4) + element % 4;
        if column < VALUE_SIZE {
            set_column(column, sum);
        }
    }
#end
}
