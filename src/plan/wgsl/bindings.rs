//! Which operands share a storage binding.
//!
//! WebGPU refuses a buffer that is bound both read-only and writable, even in disjoint ranges, and
//! writable bindings that overlap. So operands whose ranges overlap share one binding. Here Q, K and
//! V are slices of one packed tensor, Q is rotated in place, and the caches lie in another buffer:
//!
//! ```text
//! buffer   q k v q k v q k v          k_cache  . . . . . . . .  v_cache
//! spans    q ----------|              |-----|                   |-----|
//!            k ----------|
//!              v ----------|
//! bound    [0: writable    ]          [1    ]                   [2    ]
//! ```
//!
//! K and V are only read, but their buffer is written, so their binding is writable. The caches
//! would share a binding too if one could reach from the first to the second.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::operands::OperandSet;
use super::{Access, Limits, OPERANDS, PerOperand};
use crate::op::Role;

/// A range of one buffer that a binding can start and end at.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Span {
    /// The first of the call's operands that lies in this buffer.
    pub buffer: Role,
    pub bytes: Range<u64>,
}

impl Span {
    pub fn len(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    fn overlaps(&self, other: &Self) -> bool {
        let (a, b) = (&self.bytes, &other.bytes);
        self.buffer == other.buffer && a.start < b.end && b.start < a.end
    }

    fn joined(&self, other: &Self) -> Option<Self> {
        let bytes = self.bytes.start.min(other.bytes.start)..self.bytes.end.max(other.bytes.end);
        (self.buffer == other.buffer).then_some(Self { buffer: self.buffer, bytes })
    }
}

/// Operands that share a binding, and its range.
pub(super) struct Cluster {
    pub span: Span,
    pub operands: OperandSet,
}

pub(super) type Clusters = ArrayVec<Cluster, OPERANDS>;

/// Groups the operands that have to share a binding.
pub(super) fn clusters(spans: &PerOperand<Span>) -> Clusters {
    let alone = |(op, span): (usize, &Option<Span>)| {
        Some(Cluster { span: span.clone()?, operands: OperandSet::only(op) })
    };
    merged(spans.iter().enumerate().filter_map(alone).collect(), |_, _, _| false)
}

/// Joins clusters that overlap, and those of one buffer for which `also` holds.
fn merged(mut clusters: Clusters, also: impl Fn(&Cluster, &Cluster, &Span) -> bool) -> Clusters {
    clusters.sort_by_key(|cluster| (cluster.span.buffer as usize, cluster.span.bytes.start));
    let mut merged = Clusters::new();
    for next in clusters {
        if let Some(last) = merged.last_mut()
            && let Some(span) = last.span.joined(&next.span)
            && (last.span.overlaps(&next.span) || also(last, &next, &span))
        {
            *last = Cluster { span, operands: last.operands.union(next.operands) };
        } else {
            merged.push(next);
        }
    }
    merged.sort_by_key(|cluster| cluster.operands.iter().next());
    merged
}

/// How a shader declares one binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Binding {
    /// Bytes in an element of the binding's array.
    pub unit: u32,
    pub writable: bool,
    pub atomic: bool,
}

/// The bindings through which a kernel reaches its operands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bindings {
    pub kinds: ArrayVec<Binding, OPERANDS>,
    /// Each operand's binding, or `None` if every dispatch says which.
    pub of: Option<[u8; OPERANDS]>,
}

/// What one dispatch binds.
pub(super) struct Assignment {
    /// A binding that this dispatch doesn't touch has no span.
    pub spans: ArrayVec<Option<Span>, OPERANDS>,
    pub binding_of: [u8; OPERANDS],
}

impl Bindings {
    /// Gives `count` bindings that take any operands, however those overlap.
    pub(super) fn general(count: usize) -> Self {
        let binding = Binding { unit: 4, writable: true, atomic: true };
        Self { kinds: std::iter::repeat_n(binding, count).collect(), of: None }
    }

    /// Gives the fewest bindings for operands that lie as in `spans`.
    pub(super) fn fitted(
        accesses: &PerOperand<Access>,
        spans: &PerOperand<Span>,
        limits: &Limits,
    ) -> Self {
        let is_written = |buffer: Role| {
            let mut operands = accesses.iter().zip(spans).filter_map(|(a, s)| a.zip(s.as_ref()));
            operands.any(|(access, span)| access.written && span.buffer == buffer)
        };
        let kind = |cluster: &Cluster| {
            let mut accesses = cluster.operands.iter().filter_map(|op| accesses[op]);
            Binding {
                unit: accesses.clone().map(|access| access.unit).min().unwrap_or(4),
                writable: is_written(cluster.span.buffer),
                atomic: accesses.any(|access| access.needs_atomics()),
            }
        };
        // Slices of a packed tensor overlap from the second token on, so they are joined before.
        let clusters = merged(clusters(spans), |a, b, both| {
            kind(a) == kind(b) && both.len() <= limits.binding_bytes
        });
        Self { kinds: clusters.iter().map(kind).collect(), of: Some(binding_numbers(&clusters)) }
    }

    /// Gives a binding for each of the `roles`, wherever their tensors lie.
    pub(super) fn by_role(accesses: &PerOperand<Access>, roles: &PerOperand<Role>) -> Self {
        let spans = roles.map(|role| Some(Span { buffer: role?, bytes: 0..1 }));
        Self::fitted(accesses, &spans, &Limits::WEBGPU)
    }

    /// Binds operands that lie as in `spans`, if these bindings can.
    pub(super) fn bind(&self, spans: &PerOperand<Span>, limits: &Limits) -> Option<Assignment> {
        let mut bound: ArrayVec<Option<Span>, OPERANDS> = self.kinds.iter().map(|_| None).collect();
        let binding_of = self.of.unwrap_or_else(|| binding_numbers(&clusters(spans)));
        for (span, binding) in spans.iter().zip(binding_of) {
            let Some(span) = span else { continue };
            let binding = bound.get_mut(usize::from(binding))?;
            *binding = Some(binding.as_ref().unwrap_or(span).joined(span)?);
        }
        let used =
            || bound.iter().zip(&self.kinds).filter_map(|(s, kind)| Some((s.as_ref()?, kind)));
        let is_valid = used().enumerate().all(|(index, (span, kind))| {
            let clashes = |(other, other_kind): (&Span, &Binding)| {
                span.buffer == other.buffer && kind.writable != other_kind.writable
                    || kind.writable && span.overlaps(other)
            };
            span.len() <= limits.binding_bytes && !used().take(index).any(clashes)
        });
        is_valid.then_some(Assignment { spans: bound, binding_of })
    }
}

fn binding_numbers(clusters: &Clusters) -> [u8; OPERANDS] {
    let mut numbers = [0; OPERANDS];
    for (binding, cluster) in (0..).zip(clusters) {
        cluster.operands.iter().for_each(|op| numbers[op] = binding);
    }
    numbers
}
