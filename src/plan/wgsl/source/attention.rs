//! The source of the `attention` family.

use super::template::Scope;
use super::{fragment, reader, remedies, with_operand};
use crate::DType;
use crate::plan::wgsl::attention::{INDICES, LENGTHS, LSE, MASK, SINKS, STARTS};
use crate::plan::wgsl::attention::{K, K_SCALES, NAMES, OUT, REMEDIES, V, V_SCALES};
use crate::plan::wgsl::{Chunking, Kernel, Sharing, SplitShape};

/// Appends what both kernels need, and gives the names that they use.
fn join_bundles(scope: Scope, kernel: &Kernel, sharing: &Sharing, out: &mut String) -> Scope {
    let has = |op: usize| kernel.accesses[op].is_some();
    let scope = NAMES
        .iter()
        .fold(scope, |scope, &(name, op)| scope.with(name, op))
        .with("has_indices", has(INDICES))
        .with("has_lengths", has(LENGTHS))
        .with("has_starts", has(STARTS))
        .with("has_mask", has(MASK))
        .with("has_sinks", has(SINKS))
        .with("has_lse", has(LSE))
        .with("queries", sharing.queries)
        .with("value_size", sharing.value_size);
    scope.expand(fragment!("access/slots"), out);
    scope.expand(fragment!("families/attention/bundles"), out);
    scope
}

pub(super) fn join_merge(scope: Scope, kernel: &Kernel, sharing: &Sharing, out: &mut String) {
    join_bundles(scope, kernel, sharing, out)
        .with("out_width", kernel.accesses[OUT].map_or(1, |access| access.width))
        .expand(fragment!("families/attention/merge"), out);
}

pub(super) fn join_split(scope: Scope, kernel: &Kernel, shape: &SplitShape, out: &mut String) {
    let SplitShape { sharing, keys, values, by_pages, is_balanced, has_copies } = shape;
    remedies(scope.clone(), kernel, REMEDIES, out);
    join_chunks(scope.clone(), kernel, [K, K_SCALES], keys, out);
    join_chunks(scope.clone(), kernel, [V, V_SCALES], values, out);
    // No gap may fall inside a chunk of keys, whose elements can lie anywhere in their block.
    let key_block = kernel.accesses[K].map_or(1, |access| access.dtype.block_len() as u32);
    let padding_step = keys.elements.max(key_block).max(16);
    let columns = (keys.count() * keys.elements).max(values.head_size);
    let scope = join_bundles(scope, kernel, sharing, out)
        .with("by_pages", by_pages)
        .with("is_balanced", is_balanced)
        .with("has_copies", has_copies)
        .with("padding_step", padding_step)
        .with("padded_columns", columns + columns / padding_step)
        .with("key_size", keys.head_size)
        .with("key_quads", keys.elements / 4)
        .with("key_members", sharing.key_members)
        .with("value_quads", values.elements / 4)
        .with("value_members", shape.value_members())
        .with("values_in_flight", shape.values_in_flight())
        .with("gathering_rounds", values.elements / sharing.key_members);
    for text in [
        fragment!("families/attention/split"),
        fragment!("families/attention/schedule"),
        fragment!("families/attention/entries"),
        fragment!("families/attention/head"),
        fragment!("families/attention/products"),
    ] {
        scope.expand(text, out);
    }
    if *has_copies {
        scope.expand(fragment!("families/attention/copies"), out);
    }
}

fn join_chunks(
    scope: Scope,
    kernel: &Kernel,
    [op, scales]: [usize; 2],
    chunking: &Chunking,
    out: &mut String,
) {
    let Some(access) = &kernel.accesses[op] else { return };
    let dtype = access.dtype;
    reader(scope.clone(), kernel, [op, scales], out);
    with_operand(scope, kernel, op, access)
        .with("is_block", dtype.is_block())
        .with("pairs_nibbles", dtype.is_block() && ![DType::Q8_0, DType::E2M1].contains(&dtype))
        .with("head_size", chunking.head_size)
        .with("chunk", chunking.elements)
        .with("chunk_words", chunking.words)
        .with("chunk_vectors", chunking.elements / access.width)
        .with("vector_words", (chunking.words * access.width).div_ceil(chunking.elements))
        .expand(fragment!("access/chunks"), out);
}
