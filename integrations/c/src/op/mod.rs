//! From the one description that C gives to the library's operations. Only a tensor with scales
//! or arithmetic allocates.
//!
//! Where two fields exclude each other, only one is taken, so that `finish` refuses the other. A
//! `kv` excludes the tensors of caches in this way, and the transforms that they are read with.

mod fields;
mod stages;

use kvrope::{
    AppendKv, ApplyRope, Attend, Cpy, Device, MoveKv, Operation, ReadKv, RopeSetRows, Set, SetRows,
    Shift,
};

pub use self::fields::Op;
use self::fields::{Fields, Pointer};
use self::stages::OwnedStages;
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
    let (positions, stages) = (fields.positions().required()?, fields.stages().owned()?);
    let mut op = ApplyRope::new(&src, &positions, &dst, fields.rope().required()?);
    operands!(fields => op: cos_sin);
    fields.finish(&op.stages(stages.borrowed()), action)
}

fn rope_set_rows<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (src, dst) = (fields.src().required()?, fields.dst().required()?);
    let (positions, rows) = (fields.positions().required()?, fields.rows().required()?);
    let stages = fields.stages().owned()?;
    let mut op = RopeSetRows::new(&src, &positions, &rows, &dst, fields.rope().required()?);
    operands!(fields => op: cos_sin);
    fields.finish(&op.stages(stages.borrowed()), action)
}

fn append_kv<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (k, v) = (fields.k().required()?, fields.v().optional()?);
    let (slots, bare);
    let mut op = AppendKv::uncached(&k);
    if let Some(cache) = fields.kv().optional()? {
        slots = fields.rows().required()?;
        op = cache.append(&k, v.as_ref(), &slots)?;
    } else {
        bare =
            [fields.k_cache().optional()?, fields.v_cache().optional()?, fields.rows().optional()?];
        [op.k_cache, op.v_cache, op.rows] = bare.each_ref().map(Option::as_ref);
        op.v = v.as_ref();
    }
    operands!(fields => op: k_out, q, q_out, q_copy, positions, cos_sin);
    let stages =
        [fields.q_stages().owned()?, fields.k_stages().owned()?, fields.v_stages().owned()?];
    [op.query_stages, op.key_stages, op.value_stages] =
        stages.each_ref().map(OwnedStages::borrowed);
    op.rope = fields.rope().optional()?;
    op.query_prefix = fields.query_prefix().value();
    op.allow_fewer_rows = fields.allow_fewer_rows().is_set();
    op.reserved_slot = fields.reserve_slot().is_set().then(|| fields.reserved_slot().value());
    fields.finish(&op, action)
}

fn shift<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (deltas, rope) = (fields.deltas().required()?, fields.rope().required()?);
    let keys;
    let mut op = if let Some(cache) = fields.kv().optional()? {
        cache.shift(&deltas, rope)
    } else {
        keys = fields.cache().required()?;
        Shift::new(&keys, &deltas, rope).with(fields.stages().hadamard()?, Shift::hadamard)
    };
    operands!(fields => op: rows);
    op.disjoint = fields.disjoint().is_set();
    fields.finish(&op, action)
}

fn read_kv<T>(fields: &mut Fields<'_>, action: Action<'_, T>) -> Result<T> {
    let (k_out, v_out) = (fields.k_out().required()?, fields.v_out().optional()?);
    let (indices, by_pages) = match fields.pages().optional()? {
        Some(pages) => (pages, true),
        None => (fields.rows().required()?, false),
    };
    let (k_cache, v_cache);
    let mut op = if let Some(cache) = fields.kv().optional()? {
        cache.read_slots(&indices, &k_out, v_out.as_ref())?
    } else {
        (k_cache, v_cache) = (fields.k_cache().required()?, fields.v_cache().optional()?);
        let mut op = ReadKv::by_rows(&k_cache, &indices, &k_out);
        (op.v_cache, op.v_out) = (v_cache.as_ref(), v_out.as_ref());
        [op.key_hadamard, op.value_hadamard] = hadamards(fields)?;
        op
    };
    operands!(fields => op: deltas);
    (op.by_pages, op.rope) = (by_pages, fields.rope().optional()?);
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
    let (q, out) = (fields.q().required()?, fields.out().required()?);
    let (k_cache, v_cache);
    let mut op = if let Some(cache) = fields.kv().optional()? {
        cache.attend(&q, &out)?
    } else {
        (k_cache, v_cache) = (fields.k_cache().required()?, fields.v_cache().required()?);
        let mut op = Attend::new(&q, &k_cache, &v_cache, &out);
        [op.key_hadamard, op.value_hadamard] = hadamards(fields)?;
        op
    };
    operands!(fields => op: pages, rows, lengths, starts, mask, sinks, lse);
    op.window = nonzero(fields.window().value());
    op.scale = nonzero(fields.scale().value());
    op.soft_cap = nonzero(fields.soft_cap().value());
    fields.finish(&op, action)
}

/// The transforms that K and V were stored with.
fn hadamards(fields: &mut Fields<'_>) -> Result<[Option<u32>; 2]> {
    Ok([fields.k_stages().hadamard()?, fields.v_stages().hadamard()?])
}
