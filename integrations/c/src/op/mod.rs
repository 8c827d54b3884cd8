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
use self::stages::Lane;
pub use self::stages::Stages;
use crate::argument::{constant, nonzero};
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

/// Fills optional operands of `op` from the fields that have their names.
macro_rules! operands {
    ($fields:ident => $op:ident: $($name:ident),+) => {$(
        let $name = $fields.$name().optional()?;
        $op.$name = $name.as_ref();
    )+};
}

fn cpy<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (src, dst) = (fields.src().required()?, fields.dst().required()?);
    let mut op = Cpy::new(&src, &dst);
    op.hadamard = fields.stages().hadamard()?;
    fields.finish(&op, action)
}

fn set<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (src, dst) = (fields.src().required()?, fields.dst().required()?);
    let (offset, strides) = (fields.region_offset().value(), fields.region_strides().value());
    let mut op = Set::new(&src, &dst, offset, &strides[..src.shape().len()]);
    operands!(fields => op: base);
    fields.finish(&op, action)
}

fn set_rows<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (src, dst) = (fields.src().required()?, fields.dst().required()?);
    let rows = fields.rows().required()?;
    let mut op = SetRows::new(&src, &rows, &dst);
    op.by_tokens = fields.by_tokens().is_set();
    fields.finish(&op, action)
}

fn rope<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (src, dst) = (fields.src().required()?, fields.dst().required()?);
    let (positions, lane) = (fields.positions().required()?, fields.stages().lane()?);
    let mut op = ApplyRope::new(&src, &positions, &dst, fields.rope().required()?);
    operands!(fields => op: cos_sin);
    fields.finish(&op.stages(lane.stages()), action)
}

fn rope_set_rows<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (src, dst) = (fields.src().required()?, fields.dst().required()?);
    let (positions, rows) = (fields.positions().required()?, fields.rows().required()?);
    let lane = fields.stages().lane()?;
    let mut op = RopeSetRows::new(&src, &positions, &rows, &dst, fields.rope().required()?);
    operands!(fields => op: cos_sin);
    fields.finish(&op.stages(lane.stages()), action)
}

fn append_kv<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let k = fields.k().required()?;
    let mut op = AppendKv::uncached(&k);
    operands!(fields => op: k_cache, rows, k_out, v, v_cache, q, q_out, q_copy, positions, cos_sin);
    let lanes = [fields.q_stages().lane()?, fields.k_stages().lane()?, fields.v_stages().lane()?];
    [op.query_stages, op.key_stages, op.value_stages] = lanes.each_ref().map(Lane::stages);
    op.rope = fields.rope().optional()?;
    op.query_prefix = fields.query_prefix().value();
    op.allow_fewer_rows = fields.allow_fewer_rows().is_set();
    op.reserved_slot = fields.reserve_slot().is_set().then(|| fields.reserved_slot().value());
    fields.finish(&op, action)
}

fn shift<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (cache, deltas) = (fields.cache().required()?, fields.deltas().required()?);
    let mut op = Shift::new(&cache, &deltas, fields.rope().required()?);
    operands!(fields => op: rows);
    (op.hadamard, op.disjoint) = (fields.stages().hadamard()?, fields.disjoint().is_set());
    fields.finish(&op, action)
}

fn read_kv<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (k_cache, k_out) = (fields.k_cache().required()?, fields.k_out().required()?);
    let (indices, by_pages) = match fields.pages().optional()? {
        Some(pages) => (pages, true),
        None => (fields.rows().required()?, false),
    };
    let mut op = ReadKv::by_rows(&k_cache, &indices, &k_out);
    operands!(fields => op: v_cache, v_out, deltas);
    (op.by_pages, op.rope) = (by_pages, fields.rope().optional()?);
    op.key_hadamard = fields.k_stages().hadamard()?;
    op.value_hadamard = fields.v_stages().hadamard()?;
    fields.finish(&op, action)
}

fn move_kv<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (src, dst) = (fields.src().required()?, fields.dst().required()?);
    let (from, to, by_pages) = match fields.from_pages().optional()? {
        Some(from) => (from, fields.to_pages().required()?, true),
        None => (fields.from().required()?, fields.to().required()?, false),
    };
    let mut op = MoveKv::slots(&src, &from, &dst, &to);
    op.by_pages = by_pages;
    (op.disjoint, op.in_order) = (fields.disjoint().is_set(), fields.in_order().is_set());
    fields.finish(&op, action)
}

fn attend<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (k_cache, v_cache) = (fields.k_cache().required()?, fields.v_cache().required()?);
    let (q, out) = (fields.q().required()?, fields.out().required()?);
    let mut op = Attend::new(&q, &k_cache, &v_cache, &out);
    operands!(fields => op: pages, rows, lengths, starts, mask, sinks, lse);
    op.window = nonzero(fields.window().value());
    op.scale = nonzero(fields.scale().value());
    op.soft_cap = nonzero(fields.soft_cap().value());
    op.key_hadamard = fields.k_stages().hadamard()?;
    op.value_hadamard = fields.v_stages().hadamard()?;
    fields.finish(&op, action)
}
