// The benchmark's yardstick: a copy with nothing else to do.

@group(0) @binding(0) var<storage, read> src: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> dst: array<vec4u>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first = group.x * 256 + thread;
    if first + 128 < arrayLength(&dst) {
        let vectors = array(src[first], src[first + 128]);
        dst[first] = vectors[0];
        dst[first + 128] = vectors[1];
    } else if first < arrayLength(&dst) {
        dst[first] = src[first];
    }
}
