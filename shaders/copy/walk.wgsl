// From the number of an element, or of a block, to its address.

struct Walk {
    // Innermost first: the size in `x` and the stride in `y`. The last has the size 0. With a count
    // in its place, NVIDIA's compiler unrolls the loop below into most of the kernel.
    axes: array<vec4u, $max_axes>,
    // The number of the launch's first element along this walk.
    @size(16) first: u32,
}

// Takes four numbers at once, which then share the work of inverting each divisor.
fn walk(which: u32, start: u32, numbers: vec4u) -> vec4u {
    var rest = numbers + params.job.walks[which].first;
    var addresses = vec4u(start);
    var axis = params.job.walks[which].axes[0];
    for (var next = 1u; axis.x != 0; next++) {
        let outer = rest / axis.x;
        addresses += (rest - outer * axis.x) * axis.y;
        rest = outer;
        axis = params.job.walks[which].axes[next];
    }
    return addresses + rest * axis.y;
}
