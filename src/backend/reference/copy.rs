//! The reference `cpy`, `set_rows` and `move_kv`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::accessor::Accessor;
use crate::format::codec;

/// Elements handled at a time, so that no scratch grows with the input. A multiple of every block
/// and Hadamard size, and no less than a head that must be whole.
pub(super) const BATCH: u64 = crate::MAX_HEAD_SIZE;

/// Cuts `0..len` into batches, as `(first, count)`.
pub(super) fn batches(len: u64) -> impl Iterator<Item = (u64, u64)> {
    (0..len.div_ceil(BATCH)).map(move |batch| (batch * BATCH, BATCH.min(len - batch * BATCH)))
}

fn convert(src: &Accessor<'_>, dst: &Accessor<'_>, bytes: Vec<u8>) -> Vec<u8> {
    let (src, dst) = (&src.view, &dst.view);
    if src.same_encoding(dst) {
        return bytes;
    }
    codec::encode(
        dst.dtype,
        dst.scale.value(),
        &codec::decode(src.dtype, src.scale.value(), &bytes),
    )
}

pub(super) fn cpy(src: &Accessor<'_>, dst: &Accessor<'_>) {
    for (first, count) in batches(src.view.len()) {
        dst.write_flat(first, count, &convert(src, dst, src.read_flat(first, count)));
    }
}

/// Passes a row index on if it is one of `limit` rows, and raises the fault if it is past them.
pub(super) fn checked_row(row: Option<u64>, limit: u64, fault: &AtomicBool) -> Option<u64> {
    if row? >= limit {
        fault.store(true, Relaxed);
        return None;
    }
    row
}

pub(super) fn set_rows(
    src: &Accessor<'_>,
    rows: &Accessor<'_>,
    dst: &Accessor<'_>,
    fault: &AtomicBool,
) {
    if src.view.is_empty() {
        return;
    }
    let [outer, inner, tokens, width] = src.view.shape;
    let [_, rows_outer, rows_inner, _] = rows.view.shape;
    for j in 0..outer {
        for i in 0..inner {
            for token in 0..tokens {
                let row = rows.row([0, j % rows_outer, i % rows_inner, token]);
                let Some(row) = checked_row(row, dst.view.shape[2], fault) else { continue };
                for (column, count) in batches(width) {
                    let bytes = src.read([j, i, token, column], count);
                    dst.write([j, i, row, column], &convert(src, dst, bytes));
                }
            }
        }
    }
}

/// Every read comes before every write, unless the moves are `in_order`.
pub(super) fn move_rows(
    [src, from, dst, to]: [Accessor<'_>; 4],
    in_order: bool,
    fault: &AtomicBool,
) {
    let ([.., heads, width], tokens) = (src.view.shape, src.view.tokens_an_index());
    if heads == 0 || width == 0 || tokens == 0 {
        return;
    }
    let pair = |pair| {
        let (from, to) = from.row([0, 0, 0, pair]).zip(to.row([0, 0, 0, pair]))?;
        src.locate([0, 0], Some(from), fault).zip(dst.locate([0, 0], Some(to), fault))
    };
    let pairs = Vec::from_iter((0..from.view.shape[3]).filter_map(pair));
    for together in pairs.chunks(if in_order { 1 } else { usize::MAX }) {
        for (token, head) in (0..tokens).flat_map(|token| (0..heads).map(move |head| (token, head)))
        {
            for (column, count) in batches(width) {
                let at = |[page, entry]: [u64; 2]| [page, entry + token, head, column];
                let read =
                    Vec::from_iter(together.iter().map(|&(from, _)| src.read(at(from), count)));
                together.iter().zip(read).for_each(|(&(_, to), bytes)| dst.write(at(to), &bytes));
            }
        }
    }
}
