//! Reading and writing a view by coordinates.

use std::sync::atomic::AtomicBool;

use super::HostBytes;
use super::copy::checked_row;
use crate::error::{Error, Result};
use crate::format::codec;
use crate::op::{self, Addressing, Operand, Role};
use crate::tensor::zeroed_vec;
use crate::{DType, Element, Layout};

pub(super) struct Accessor<'a> {
    pub view: Operand,
    memory: &'a HostBytes<'a>,
    /// Of the first element, in `memory`.
    offset: u64,
}

impl<'a> Accessor<'a> {
    pub fn new(view: &Operand, memory: &op::Memory<'a, 'a>) -> Result<Self> {
        let missing = Error::Placeholder { operand: view.role.name() };
        let buffer = memory.buffer(view.role).ok_or(missing)?;
        let offset = view.address.wrapping_sub(buffer.address);
        Ok(Self { view: *view, memory: HostBytes::of(buffer)?, offset })
    }

    fn offset_of(&self, [a, b, c, column]: [u64; 4]) -> u64 {
        let [sa, sb, sc, step] = self.view.strides;
        let (dtype, run) = (self.view.dtype, u64::from(self.view.run));
        let along = column / dtype.block_len() / run * step + column % run * dtype.block_bytes();
        self.offset + a * sa + b * sb + c * sc + along
    }

    /// Visits the adjacent pieces of `len` bytes' worth of elements along the last axis.
    fn pieces(&self, at: [u64; 4], len: usize, mut visit: impl FnMut(u64, std::ops::Range<usize>)) {
        let Operand { dtype, run, strides, .. } = self.view;
        let (size, [a, b, c, first]) = (dtype.block_bytes() as usize, at);
        if strides[3] == size as u64 && run == 1 {
            return visit(self.offset_of(at), 0..len);
        }
        for index in 0..len / size {
            visit(
                self.offset_of([a, b, c, first + index as u64]),
                index * size..(index + 1) * size,
            );
        }
    }

    /// The stored bytes of `count` elements along the last axis, starting `at` a coordinate.
    pub fn read(&self, at: [u64; 4], count: u64) -> Vec<u8> {
        let mut bytes = vec![0; self.view.dtype.bytes(count) as usize];
        self.pieces(at, bytes.len(), |offset, piece| self.memory.read(offset, &mut bytes[piece]));
        bytes
    }

    /// The values of those elements, with only the constant scale applied.
    pub fn values(&self, at: [u64; 4], count: u64) -> Vec<f32> {
        codec::decode(self.view.dtype, self.view.scale.value(), &self.read(at, count))
    }

    pub fn write(&self, at: [u64; 4], bytes: &[u8]) {
        self.pieces(at, bytes.len(), |offset, piece| self.memory.write(offset, &bytes[piece]));
    }

    /// Like [`read`](Self::read), for the elements from number `first` on in row-major order.
    pub fn read_flat(&self, first: u64, count: u64) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.view.dtype.bytes(count) as usize);
        self.row_parts(first, count, |at, len| bytes.extend(self.read(at, len)));
        bytes
    }

    pub fn write_flat(&self, first: u64, count: u64, mut bytes: &[u8]) {
        self.row_parts(first, count, |at, len| {
            let (part, rest) = bytes.split_at(self.view.dtype.bytes(len) as usize);
            self.write(at, part);
            bytes = rest;
        });
    }

    fn row_parts(&self, first: u64, count: u64, mut visit: impl FnMut([u64; 4], u64)) {
        let [_, b, c, d] = self.view.shape;
        let mut n = first;
        while n < first + count {
            let len = (d - n % d).min(first + count - n);
            visit([n / d / c / b, n / d / c % b, n / d % c, n % d], len);
            n += len;
        }
    }

    /// The first two coordinates of a token's heads, given its index if it has one. An index past
    /// the end gives none, and raises `fault`.
    pub fn locate(
        &self,
        [batch, token]: [u64; 2],
        index: Option<u64>,
        fault: &AtomicBool,
    ) -> Option<[u64; 2]> {
        let [pages, page_size, ..] = self.view.shape;
        let below = |limit| checked_row(index, limit, fault);
        Some(match self.view.addressing {
            Addressing::Direct => [batch, token],
            Addressing::Rows { .. } => [batch, below(page_size)?],
            Addressing::Pages => [below(pages)?, token % page_size],
            Addressing::Slots => {
                let slot = below(pages.saturating_mul(page_size))?;
                [slot / page_size, slot % page_size]
            }
        })
    }

    /// The element's bits, zero-extended.
    fn integer(&self, at: [u64; 4]) -> u64 {
        let mut bytes = [0; 8];
        self.memory.read(self.offset_of(at), &mut bytes[..self.view.dtype.block_bytes() as usize]);
        u64::from_le_bytes(bytes)
    }

    pub fn position(&self, at: [u64; 4]) -> i32 {
        self.integer(at) as i32
    }

    pub fn number(&self, at: [u64; 4]) -> i64 {
        if self.view.dtype == DType::I32 {
            self.position(at).into()
        } else {
            self.integer(at) as i64
        }
    }

    /// A row index, or `None` for padding.
    pub fn row(&self, at: [u64; 4]) -> Option<u64> {
        let is_all_ones = |row| self.view.dtype == DType::U32 && row == u64::from(u32::MAX);
        u64::try_from(self.number(at)).ok().filter(|&row| !is_all_ones(row))
    }
}

/// The elements of `layout`, whose first is at the start of `bytes`, as their own type or as f32.
pub(crate) fn gather<T: Element>(layout: &Layout, bytes: &[u8]) -> Result<Vec<T>> {
    let view = Operand::with_layout(Role::Src, layout, 0);
    let src = Accessor { view, memory: &HostBytes::ReadOnly(bytes), offset: 0 };
    let mut values = zeroed_vec::<T>(layout.len())?;
    let batch = super::copy::BATCH;
    for (part, first) in values.chunks_mut(batch as usize).zip((0..).step_by(batch as usize)) {
        let mut stored = src.read_flat(first, part.len() as u64);
        if view.dtype != T::DTYPE {
            stored = codec::encode(
                DType::F32,
                1.0,
                &codec::decode(view.dtype, view.scale.value(), &stored),
            );
        }
        bytemuck::cast_slice_mut(part).copy_from_slice(&stored);
    }
    Ok(values)
}
