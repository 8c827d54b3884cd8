//! From the one description that C gives to the library's operations. Only a tensor with scales
//! or arithmetic allocates.
//!
//! Where two fields exclude each other, only one is taken, so that `finish` refuses the other.

mod fields;
mod stages;

use kvrope::{
    AppendKv, ApplyRope, Attend, Cpy, Device, MoveKv, Operation, ReadKv, RopeSetRows, Set, SetRows,
    Shift,
};

pub use self::fields::Op;
use self::fields::{Fields, Pointer};
pub use self::stages::Stages;
use crate::argument::{With, constant, nonzero};
use crate::status::Result;

#[derive(Clone, Copy, Debug)]
pub enum OpKind {
    Cpy,
    Set,
    SetRows,
    Rope,
    RopeSetRows,
    AppendKv,
    Shift,
    ReadKv,
    MoveKv,
    Attend,
}

impl OpKind {
    pub const ALL: &[Self] = &[
        Self::Cpy,
        Self::Set,
        Self::SetRows,
        Self::Rope,
        Self::RopeSetRows,
        Self::AppendKv,
        Self::Shift,
        Self::ReadKv,
        Self::MoveKv,
        Self::Attend,
    ];
}

/// An operation borrows its tensors, which live on the stack, so it is handed on and not returned.
type Action<'a, T> = &'a dyn Fn(&dyn Operation<'static>) -> kvrope::Result<T>;

/// Builds the operation that `op` describes, and gives it to `action`.
pub(crate) unsafe fn with_operation<T>(
    device: &Device,
    op: *const Op,
    action: impl Fn(&dyn Operation<'static>) -> kvrope::Result<T>,
) -> Result<T> {
    // SAFETY: the contract is the same.
    let mut fields = unsafe { Fields::read(device, op) }?;
    let build = match constant("kind", OpKind::ALL, fields.kind().value())? {
        OpKind::Cpy => cpy,
        OpKind::Set => set,
        OpKind::SetRows => set_rows,
        OpKind::Rope => rope,
        OpKind::RopeSetRows => rope_set_rows,
        OpKind::AppendKv => append_kv,
        OpKind::Shift => shift,
        OpKind::ReadKv => read_kv,
        OpKind::MoveKv => move_kv,
        OpKind::Attend => attend,
    };
    build(&mut fields, &action)
}

fn cpy<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (src, dst) = (fields.src().required()?, fields.dst().required()?);
    let op = Cpy::new(&src, &dst).with(fields.stages().hadamard()?, Cpy::hadamard);
    fields.finish(&op, action)
}

fn set<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (src, dst) = (fields.src().required()?, fields.dst().required()?);
    let (base, strides) = (fields.base().optional()?, fields.region_strides().value());
    let op = Set::new(&src, &dst, fields.region_offset().value(), &strides[..src.shape().len()]);
    fields.finish(&op.with(base.as_ref(), Set::base), action)
}

fn set_rows<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (src, dst) = (fields.src().required()?, fields.dst().required()?);
    let rows = fields.rows().required()?;
    fields.finish(&SetRows::new(&src, &rows, &dst), action)
}

fn rope<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (src, dst) = (fields.src().required()?, fields.dst().required()?);
    let (positions, lane) = (fields.positions().required()?, fields.stages().lane()?);
    let cos_sin = fields.cos_sin().optional()?;
    let op = ApplyRope::new(&src, &positions, &dst, fields.rope().required()?)
        .with(cos_sin.as_ref(), ApplyRope::cos_sin);
    fields.finish(&op.stages(lane.stages()), action)
}

fn rope_set_rows<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (src, dst) = (fields.src().required()?, fields.dst().required()?);
    let (positions, rows) = (fields.positions().required()?, fields.rows().required()?);
    let (lane, cos_sin) = (fields.stages().lane()?, fields.cos_sin().optional()?);
    let op = RopeSetRows::new(&src, &positions, &rows, &dst, fields.rope().required()?)
        .with(cos_sin.as_ref(), RopeSetRows::cos_sin);
    fields.finish(&op.stages(lane.stages()), action)
}

fn append_kv<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (k, k_cache) = (fields.k().required()?, fields.k_cache().required()?);
    let (rows, k_out) = (fields.rows().required()?, fields.k_out().optional()?);
    let (rope, positions) = match fields.rope().optional()? {
        Some(table) => (Some((fields.positions().required()?, table)), None),
        None => (None, fields.positions().optional()?),
    };
    let (cos_sin, q_copy) = (fields.cos_sin().optional()?, fields.q_copy().optional()?);
    let reserved_slot =
        nonzero(fields.reserve_slot().value()).map(|_| fields.reserved_slot().value());
    let queries = fields.q().and(fields.q_out())?;
    let values = fields.v().and(fields.v_cache())?;
    let (q_lane, k_lane) = (fields.q_stages().lane()?, fields.k_stages().lane()?);
    let v_lane = fields.v_stages().lane()?;
    let op = AppendKv::new(&k, &k_cache, &rows)
        .with(rope.as_ref(), |op, (positions, table)| op.rope(positions, table))
        .with(queries.as_ref(), |op, (q, q_out)| op.queries(q, q_out))
        .with(values.as_ref(), |op, (v, v_cache)| op.values(v, v_cache))
        .with(k_out.as_ref(), AppendKv::keys_out)
        .with(positions.as_ref(), AppendKv::positions)
        .with(cos_sin.as_ref(), AppendKv::cos_sin)
        .with(q_copy.as_ref(), AppendKv::queries_copy)
        .with(nonzero(fields.query_prefix().value()), AppendKv::query_prefix)
        .with(reserved_slot, AppendKv::reserved_slot)
        .allow_fewer_rows(fields.allow_fewer_rows().value() != 0)
        .query_stages(q_lane.stages())
        .key_stages(k_lane.stages())
        .value_stages(v_lane.stages());
    fields.finish(&op, action)
}

fn shift<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (cache, deltas) = (fields.cache().required()?, fields.deltas().required()?);
    let rows = fields.rows().optional()?;
    let op = Shift::new(&cache, &deltas, fields.rope().required()?)
        .with(rows.as_ref(), Shift::rows)
        .with(fields.stages().hadamard()?, Shift::hadamard);
    fields.finish(&op, action)
}

fn read_kv<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (k_cache, k_out) = (fields.k_cache().required()?, fields.k_out().required()?);
    let values = fields.v_cache().and(fields.v_out())?;
    let rope = fields.deltas().and(fields.rope())?;
    let (index, read): (_, fn(_, _, _) -> _) = match fields.pages().optional()? {
        Some(pages) => (pages, ReadKv::by_pages),
        None => (fields.rows().required()?, ReadKv::by_rows),
    };
    let op = read(&k_cache, &index, &k_out)
        .with(values.as_ref(), |op, (v_cache, v_out)| op.values(v_cache, v_out))
        .with(rope.as_ref(), |op, (deltas, table)| op.rope(deltas, table))
        .with(fields.k_stages().hadamard()?, ReadKv::key_hadamard)
        .with(fields.v_stages().hadamard()?, ReadKv::value_hadamard);
    fields.finish(&op, action)
}

fn move_kv<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (src, dst) = (fields.src().required()?, fields.dst().required()?);
    let ((from, to), moves): (_, fn(_, _, _, _) -> _) =
        match fields.from_pages().and(fields.to_pages())? {
            Some(pages) => (pages, MoveKv::pages),
            None => ((fields.from().required()?, fields.to().required()?), MoveKv::slots),
        };
    let op = moves(&src, &from, &dst, &to).in_order(fields.in_order().value() != 0);
    fields.finish(&op, action)
}

fn attend<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (k_cache, v_cache) = (fields.k_cache().required()?, fields.v_cache().required()?);
    let (q, out) = (fields.q().required()?, fields.out().required()?);
    let (pages, rows) = (fields.pages().optional()?, fields.rows().optional()?);
    let (lengths, starts) = (fields.lengths().optional()?, fields.starts().optional()?);
    let (mask, sinks) = (fields.mask().optional()?, fields.sinks().optional()?);
    let lse = fields.lse().optional()?;
    let op = Attend::new(&q, &k_cache, &v_cache, &out)
        .with(pages.as_ref(), Attend::pages)
        .with(rows.as_ref(), Attend::rows)
        .with(lengths.as_ref(), Attend::lengths)
        .with(nonzero(fields.window().value()), Attend::window)
        .with(starts.as_ref(), Attend::starts)
        .with(mask.as_ref(), Attend::mask)
        .with(sinks.as_ref(), Attend::sinks)
        .with(lse.as_ref(), Attend::lse)
        .with(nonzero(fields.scale().value()), Attend::scale)
        .with(nonzero(fields.soft_cap().value()), Attend::soft_cap)
        .with(fields.k_stages().hadamard()?, Attend::key_hadamard)
        .with(fields.v_stages().hadamard()?, Attend::value_hadamard);
    fields.finish(&op, action)
}
