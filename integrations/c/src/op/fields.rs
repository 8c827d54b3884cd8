//! The description of an operation as C lays it out, and taking its fields one by one.
//!
//! Taking a field clears it. Whatever is still set at the end is not the operation's, so no list
//! of each operation's fields has to be kept beside the code that reads them.

use std::mem::{offset_of, take};

use kvrope::{Device, Operation};

use super::{Action, Stages};
use crate::argument::{Growing, borrow, read};
use crate::cache::Cache;
use crate::rope::Table;
use crate::status::{Failure, Result};
use crate::tensor::{MAX_RANK, Tensor, View, view_at};

/// Declares [`Op`], and for each of its fields a method of [`Fields`] that takes it.
macro_rules! fields {
    ($($name:ident: $type:ty),* $(,)?) => {
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        pub struct Op {
            pub size: u32,
            $(pub $name: $type),*
        }

        #[expect(clippy::wrong_self_convention, reason = "`from_pages` and `to_pages` are fields")]
        impl<'d> Fields<'d> {
            $(pub fn $name(&mut self) -> Field<'d, $type> {
                let value = take(&mut self.op.$name);
                Field { name: stringify!($name), value, device: self.device }
            })*

            /// Acts on `op`, unless a field that it didn't take is set.
            pub fn finish<T>(&self, op: &dyn Operation<'static>, action: Action<'_, T>) -> Result<T> {
                $(if self.op.$name != <$type>::default() {
                    return Err(stray(stringify!($name)));
                })*
                Ok(action(op)?)
            }
        }
    };
}

fields! {
    kind: i32,
    src: *const Tensor,
    dst: *const Tensor,
    base: *const Tensor,
    cache: *const Tensor,
    q: *const Tensor,
    q_out: *const Tensor,
    k: *const Tensor,
    k_out: *const Tensor,
    k_cache: *const Tensor,
    v: *const Tensor,
    v_out: *const Tensor,
    v_cache: *const Tensor,
    positions: *const Tensor,
    deltas: *const Tensor,
    rows: *const Tensor,
    pages: *const Tensor,
    from: *const Tensor,
    to: *const Tensor,
    from_pages: *const Tensor,
    to_pages: *const Tensor,
    rope: *const Table,
    stages: *const Stages,
    q_stages: *const Stages,
    k_stages: *const Stages,
    v_stages: *const Stages,
    region_offset: u64,
    region_strides: [u64; MAX_RANK],
    in_order: u64,
    cos_sin: *const Tensor,
    q_copy: *const Tensor,
    query_prefix: u32,
    allow_fewer_rows: u32,
    reserve_slot: u64,
    reserved_slot: u64,
    out: *const Tensor,
    lse: *const Tensor,
    lengths: *const Tensor,
    starts: *const Tensor,
    mask: *const Tensor,
    sinks: *const Tensor,
    window: u64,
    scale: f32,
    soft_cap: f32,
    by_tokens: u32,
    disjoint: u32,
    kv: *const Cache,
}

// SAFETY: it starts with its size, and holds numbers and raw pointers alone.
unsafe impl Growing for Op {
    const FIRST_SIZE: usize = offset_of!(Self, in_order) + 8;
}

pub(super) fn stray(name: &str) -> Failure {
    Failure::argument(format!("`{name}` is set, but this operation doesn't take it"))
}

/// An [`Op`] whose pointers keep the contract for `'d`.
pub(super) struct Fields<'d> {
    op: Op,
    device: &'d Device,
}

impl<'d> Fields<'d> {
    pub unsafe fn read(device: &'d Device, op: *const Op) -> Result<Self> {
        // SAFETY: the contract is the same.
        Ok(Self { op: unsafe { read("op", op) }?, device })
    }
}

/// One field of a [`Fields`], with the same promise.
pub(super) struct Field<'d, T> {
    pub name: &'static str,
    value: T,
    device: &'d Device,
}

impl<'d, T: Copy + Default + PartialEq> Field<'d, T> {
    pub fn value(&self) -> T {
        self.value
    }

    pub fn is_set(&self) -> bool {
        self.value != T::default()
    }

    /// A field of the struct that this one points to.
    pub unsafe fn inner<U>(&self, name: &'static str, value: U) -> Field<'d, U> {
        Field { name, value, device: self.device }
    }
}

/// A field that points to something.
pub(super) trait Pointer: Sized {
    type Target;

    fn is_null(&self) -> bool;

    fn required(self) -> Result<Self::Target>;

    fn optional(self) -> Result<Option<Self::Target>> {
        if self.is_null() { Ok(None) } else { self.required().map(Some) }
    }
}

impl Pointer for Field<'_, *const Tensor> {
    type Target = View;

    fn is_null(&self) -> bool {
        self.value.is_null()
    }

    fn required(self) -> Result<View> {
        // SAFETY: a field keeps the contract.
        unsafe { view_at(self.name, self.value, self.device) }
    }
}

/// What C has only a pointer to.
pub(super) trait Handle {}

impl Handle for Table {}

impl Handle for Cache {}

impl<'d, T: Handle + 'd> Pointer for Field<'d, *const T> {
    type Target = &'d T;

    fn is_null(&self) -> bool {
        self.value.is_null()
    }

    fn required(self) -> Result<&'d T> {
        // SAFETY: a field keeps the contract.
        unsafe { borrow(self.name, self.value) }
    }
}
