// From the number of an element, or of a block, to its address.

struct WalkParams {
    // Each is a size, a stride, and the first and the number of the steps that this dispatch has
    // bound. The innermost comes first, and the last has the size 0. With a count in its place,
    // NVIDIA's compiler unrolls the loop below into most of the kernel.
    axes: array<vec4u, $max_axes>,
    // The number of the dispatch's first element along this walk.
    @size(16) first: u32,
}

// Takes four numbers at once, which then share the work of inverting each divisor. Only a general
// kernel is given steps that aren't bound, and their addresses are `NOWHERE`.
fn walk(which: u32, start: u32, numbers: vec4u) -> vec4u {
    var rest = numbers + params.job.walks[which].first;
    var addresses = vec4u(start);
    var axis = params.job.walks[which].axes[0];
#if is_general
    var is_bound = vec4(true);
#end
    for (var next = 1u; axis.x != 0; next++) {
        let outer = rest / axis.x;
        let steps = rest - outer * axis.x;
        addresses += steps * axis.y;
#if is_general
        addresses -= vec4u(axis.z * axis.y);
        is_bound &= steps - axis.z < axis.wwww;
#end
        rest = outer;
        axis = params.job.walks[which].axes[next];
    }
#if is_general
    is_bound &= rest - axis.z < axis.wwww;
    return select(vec4u(NOWHERE), addresses + (rest - axis.z) * axis.y, is_bound);
#else
    return addresses + rest * axis.y;
#end
}
