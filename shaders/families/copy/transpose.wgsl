// A copy whose source is dense along one axis, `x`, and whose destination along another, `y`. Each
// thread turns 4 × 4 elements over in its registers, so it loads and stores whole vectors.

struct Job {
    // Over the other axes, of the source and the destination.
    walks: array<WalkParams, 2>,
    size: vec2u,
    tiles: vec2u,
    // The source's along `y`, and the destination's along `x`.
    row_strides: vec2u,
    planes: u32,
    // Squares start this far before the first `y`, so that their vectors start at words.
    lead: u32,
}

// In threads. Those that run together cover a patch, which is compact along both axes.
const TILE_SHAPE = vec2u($tile_x, $tile_y);
const PATCH_WIDTH: u32 = $patch_x;

fn run(group: u32, thread: u32, grid_rows: u32) {
    let tiles = params.job.tiles;
    let plane = group / (tiles.x * tiles.y);
    let tile = vec2u(group % tiles.x, group / tiles.x % tiles.y);
    let strip = thread / (PATCH_WIDTH * TILE_SHAPE.y);
    let inside = vec2u(strip * PATCH_WIDTH + thread % PATCH_WIDTH, thread / PATCH_WIDTH % TILE_SHAPE.y);
    let corner = (tile * TILE_SHAPE + inside) * 4;
    if plane >= params.job.planes || any(corner >= params.job.size + vec2u(0, params.job.lead)) {
        return;
    }

    let src_plane = walk(0, params.operands[$src].start, vec4u(plane)).x;
    let dst_plane = walk(1, params.operands[$dst].start, vec4u(plane)).x;
#if packed
    let ys = corner.y + vec4u(0, 1, 2, 3);
#else
    let wanted = corner.y - params.job.lead + vec4u(0, 1, 2, 3);
    let ys = min(wanted, vec4u(params.job.size.y - 1));
#end
    var rows: array<vec4u, 4>;
#for y in 4
    rows[y] = load_$src(src_plane + ys[y] * params.job.row_strides.x, corner.x);
#end
#for y in 4
#if verbatim
    rows[y] = spread(rows[y], $size);
#else
    rows[y] = bitcast<vec4u>(decode_$src(rows[y]));
#end
#end
#for x in 4
    let column = vec4u(rows[0][x], rows[1][x], rows[2][x], rows[3][x]);
#if verbatim
    let words = pack(column, $size);
#else
    let words = encode_$dst(bitcast<vec4f>(column));
#end
    let row = dst_plane + (corner.x + x) * params.job.row_strides.y;
#if packed
    store_$dst(row, ys.x, words);
#else
    if all(ys == wanted) {
        store_$dst(row, ys.x, words);
    } else {
        for (var y = params.operands[0].zero; y < 4; y++) {
            if ys[y] == wanted[y] {
                store_parts_$dst(1, vec4u(row + ys[y] * $size), vec4u($size), vec4u(spread(words, $size)[y]));
            }
        }
    }
#end
#end
}
