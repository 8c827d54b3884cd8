// One run of the tile after an unscaled Hadamard transform of every `n` elements.
fn hadamard_run(run: u32, n: u32) -> Run {
    // The stages across runs are one signed sum, which needs no barrier between them.
    let runs = max(n / 32, 1);
    let first = run - run % runs;
    var x = read_run(first);
    for (var other = 1u; other < runs; other++) {
        let sign = select(1.0, -1.0, countOneBits(run & other) % 2 == 1);
#for quad in 8
        x[quad] += sign * quad_of_run(first + other, quad);
#end
    }

#for quad in 8
    x[quad] = x[quad].xxzz + x[quad].yyww * vec4f(1, -1, 1, -1);
    if n >= 4 {
        x[quad] = x[quad].xyxy + x[quad].zwzw * vec4f(1, 1, -1, -1);
    }
#end
#for stage in 3
    let distance = 1u << stage;
    if n >= 8 * distance {
#for butterfly in 4
        let low = butterfly + butterfly / distance * distance;
        let difference = x[low] - x[low + distance];
        x[low] += x[low + distance];
        x[low + distance] = difference;
#end
    }
#end
    return x;
}
