// From the number of an element, or of a block, to its address.

struct Walk {
    // Innermost first: the size in `x` and the stride in `y`.
    axes: array<vec4u, $max_axes>,
    last_axis: u32,
    // The number of the launch's first element along this walk.
    @size(12) first: u32,
}

// Takes four numbers at once, which then share the work of inverting each divisor.
fn walk(which: u32, start: u32, numbers: vec4u) -> vec4u {
    let last_axis = params.job.walks[which].last_axis;
    var rest = numbers + params.job.walks[which].first;
    var addresses = vec4u(start);
    for (var index = 0u; index < last_axis; index++) {
        let axis = params.job.walks[which].axes[index];
        let outer = rest / axis.x;
        addresses += (rest - outer * axis.x) * axis.y;
        rest = outer;
    }
    return addresses + rest * params.job.walks[which].axes[last_axis].y;
}
