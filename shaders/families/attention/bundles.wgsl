// What attention's two kernels share.
//
// A *bundle* is up to `$queries` queries of one sequence that read the same head of the caches. They
// are the components of a `vec4f`, so an element that is decoded once serves them all. A bundle's
// entries are dealt out among several *splits*. The first kernel gives each split a workgroup, which
// leaves a softmax over its own entries in scratch memory, and the second kernel merges those.
//
// Scratch memory holds vectors: one for each bundle, with the number of its first split and their
// count, and then a record for each split, with its peak, its total and a sum for each column.

struct Job {
    cache: CacheWindow,
    // Of K and of V.
    remedies: array<Remedies, 2>,
    sequences: u32,
    tokens: u32,
    // The query heads that share a head of the caches.
    group_size: u32,
    bundles_per_head: u32,
    bundles_per_sequence: u32,
    // Of one bundle in all the sequences together: one each, and the rest by their lengths.
    splits: u32,
    // Lengths are shifted right by this, so that a sum of them times `splits` fits 32 bits.
    length_shift: u32,
    entries: u32,
    // Low word first.
    window: vec2u,
    // The call's tokens after this dispatch's first.
    later_tokens: u32,
    // Whether earlier windows of the cache have left their results in the records.
    resumes: u32,
    // Each is 1 for no transform.
    key_hadamard: u32,
    value_hadamard: u32,
    // These normalise the transforms too.
    score_scale: f32,
    value_scale: f32,
    // It is 0 for no cap.
    soft_cap: f32,
    // The columns that a workgroup merges: a power of two, up to `THREADS`.
    @size(12) merged_columns: u32,
}

const QUERIES: u32 = $queries;
const VALUE_SIZE: u32 = $value_size;

// WGSL has no infinities. This is the peak of a softmax that has seen nothing.
const LOWEST = -0x1.fffffep127f;
const MINUS_INFINITY = 0xff800000u;

// The vectors of a record.
const PEAK = 0u;
const TOTAL = 1u;
const SUMS = 2u;

struct Bundle {
    sequence: u32,
    // Counted within the sequence.
    number: u32,
    cache_head: u32,
    // Of each query. Those that the bundle has no use for repeat its last.
    tokens: vec4u,
    heads: vec4u,
    count: u32,
}

fn bundle_of(sequence: u32, number: u32) -> Bundle {
    let job = params.job;
    let cache_head = number / job.bundles_per_head;
    let first = number % job.bundles_per_head * QUERIES;
    let count = min(QUERIES, job.tokens * job.group_size - first);
    let queries = first + min(vec4u(0, 1, 2, 3), vec4u(count - 1));
    let heads = cache_head * job.group_size + queries % job.group_size;
    return Bundle(sequence, number, cache_head, queries / job.group_size, heads, count);
}

// Every operand but the caches and scratch has the axes of Q: sequence, token, head and column.
fn query_addresses(op: u32, bundle: Bundle) -> vec4u {
    let operand = params.operands[op];
    let start = operand.start + bundle.sequence * operand.strides.x;
    return start + bundle.tokens * operand.strides.y + bundle.heads * operand.strides.z;
}

fn directory_address(bundle: Bundle) -> u32 {
    let index = bundle.sequence * params.job.bundles_per_sequence + bundle.number;
    return params.operands[$records].start + 16 * index;
}

fn record_address(bundle: Bundle, split: u32) -> u32 {
    let job = params.job;
    let record = bundle.number * job.splits + split;
    let index = job.sequences * job.bundles_per_sequence + record * (SUMS + VALUE_SIZE);
    return params.operands[$records].start + 16 * index;
}

fn load_record(address: u32, vector: u32) -> vec4f {
    return decode_$records(load_$records(address, 4 * vector));
}

// Gives `exp(score - peak)`, for a `peak` that is no less.
fn weight_of(score: vec4f, peak: vec4f) -> vec4f {
    return exp(max(score - peak, vec4f(-128)));
}
