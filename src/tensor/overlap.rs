//! Whether two strided views, or two elements of one, share a byte.
//!
//! Either question asks whether a target is `Σ stride × n` with every `n` between 0 and a bound.
//! The search is exact. Views cut from one dense tensor take a step or two an axis; contrived
//! strides can exhaust the budget, and then the answer is `None`.

use arrayvec::ArrayVec;

use super::Layout;
use super::layout::MAX_RANK;

const SEARCH_BUDGET: u32 = 1 << 22;

#[derive(Clone, Copy)]
struct Term {
    stride: u64,
    bound: u64,
}

type Terms = ArrayVec<Term, { 2 * MAX_RANK }>;

/// Whether `a`, starting at address `a_start`, shares a byte with `b` at `b_start`.
pub(crate) fn overlap(a: &Layout, a_start: u64, b: &Layout, b_start: u64) -> Option<bool> {
    let (a_end, b_end) = (a_start.saturating_add(a.extent()), b_start.saturating_add(b.extent()));
    if a.is_empty() || b.is_empty() || a_end <= b_start || b_end <= a_start {
        return Some(false);
    }
    // Counting `b` backwards from its last byte makes every term positive.
    let slack = a.dtype().block_bytes() + b.dtype().block_bytes() - 2;
    reachable(terms(a).chain(terms(b)).collect(), slack, b_end - 1 - a_start)
}

/// Whether two elements of `layout` share a byte.
pub(crate) fn self_overlap(layout: &Layout) -> Option<bool> {
    if layout.is_empty() {
        return Some(false);
    }
    // Usually each axis steps over all that the later ones reach.
    let slack = layout.dtype().block_bytes() - 1;
    let counts = layout.block_counts();
    let nest = |reach: u64, axis: usize| {
        let (stride, bound) = (layout.steps[axis], counts[axis] - 1);
        (stride > reach || bound == 0).then(|| reach + stride * bound)
    };
    if (0..MAX_RANK).try_rfold(slack, nest).is_some() {
        return Some(false);
    }
    let mut axes: Terms = terms(layout).collect();
    axes.sort_unstable_by_key(|axis| axis.stride);
    let mut inner_reach = slack;
    // Of two colliding elements, take the widest-strided axis on which they differ. They are 1 or
    // more apart there, and up to the bound apart, either way, on the narrower axes.
    for (index, axis) in axes.iter().enumerate() {
        if let Some(target) = inner_reach.checked_sub(axis.stride) {
            let inner = axes[..index].iter().map(|term| Term { bound: 2 * term.bound, ..*term });
            let terms = inner.chain([Term { bound: axis.bound - 1, ..*axis }]).collect();
            if reachable(terms, 2 * slack, target)? {
                return Some(true);
            }
        }
        inner_reach += axis.stride * axis.bound;
    }
    Some(false)
}

fn terms(layout: &Layout) -> impl Iterator<Item = Term> {
    let axes = layout.block_counts().into_iter().zip(layout.steps);
    axes.filter(|&(count, _)| count > 1).map(|(count, stride)| Term { stride, bound: count - 1 })
}

/// Whether the terms can sum to between `target - slack` and `target`.
fn reachable(mut terms: Terms, mut slack: u64, target: u64) -> Option<bool> {
    terms.sort_unstable_by_key(|term| term.stride);
    let mut sparse = Terms::new();
    for term in terms {
        match sparse.last_mut() {
            None if term.stride <= slack + 1 => slack += term.stride * term.bound,
            Some(last) if last.stride == term.stride => last.bound += term.bound,
            _ => sparse.push(term),
        }
    }
    let mut budget = SEARCH_BUDGET;
    search(&sparse, slack, target, &mut budget)
}

fn search(terms: &[Term], slack: u64, target: u64, budget: &mut u32) -> Option<bool> {
    let Some((widest, rest)) = terms.split_last() else {
        return Some(target <= slack);
    };
    let reach = slack + rest.iter().map(|term| term.stride * term.bound).sum::<u64>();
    let least = target.saturating_sub(reach).div_ceil(widest.stride);
    let most = widest.bound.min(target / widest.stride);
    if most > least + 2 && target % terms.iter().fold(0, |g, term| gcd(g, term.stride)) > slack {
        return Some(false);
    }
    for n in least..=most {
        *budget = budget.checked_sub(1)?;
        if search(rest, slack, target - n * widest.stride, budget)? {
            return Some(true);
        }
    }
    Some(false)
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
