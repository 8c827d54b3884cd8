//! A C view, and the [`kvrope::Tensor`] that it describes.

use std::ffi::c_void;
use std::mem::offset_of;

use kvrope::{DType, Device, Layout, Preset, Quantiser};

use crate::argument::{Growing, With, borrow, check_pointer, constant, nonzero, number, read};
use crate::buffer::{Buffer, lend};
use crate::status::{Failure, Result, Status, guard};

pub(crate) type View = kvrope::Tensor<'static>;

/// More than a tensor can have today, since an array in a struct can't grow.
pub const MAX_RANK: usize = 6;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Tensor {
    pub size: u32,
    pub dtype: i32,
    pub rank: u32,
    pub scale: f32,
    pub shape: [u64; MAX_RANK],
    pub strides: [u64; MAX_RANK],
    pub data: *const c_void,
    pub buffer: *const Buffer,
    pub offset: u64,
    pub run: u64,
    pub static_scales: *const Tensor,
    pub dynamic_scales: *const Tensor,
    pub preset: i32,
    pub divide: u32,
    pub round_first: i32,
    pub powers_of_two: u32,
    pub least_peak: f32,
    pub least_scale: f32,
}

// SAFETY: it starts with its size, and holds numbers and raw pointers alone.
unsafe impl Growing for Tensor {
    const FIRST_SIZE: usize = offset_of!(Self, offset) + 8;
}

impl Tensor {
    fn dtype_and_shape(&self) -> Result<(DType, &[u64])> {
        let shape = self.shape.get(..self.rank as usize).ok_or_else(|| {
            Failure::argument(format!("`rank` is {}, past KVROPE_MAX_RANK", self.rank))
        })?;
        Ok((constant("dtype", DType::ALL, self.dtype)?, shape))
    }

    pub(crate) fn layout(&self) -> Result<Layout> {
        let (dtype, shape) = self.dtype_and_shape()?;
        let strides = &self.strides[..shape.len()];
        let layout = match self.run {
            0 => Layout::strided(dtype, shape, strides, self.offset),
            run => Layout::in_runs(dtype, shape, strides, self.offset, run),
        }?;
        Ok(if self.scale == 0.0 { layout } else { layout.with_scale(self.scale)? })
    }

    /// The same memory through another layout, which has no scale and no runs.
    pub(crate) fn viewed_as(&self, layout: &Layout) -> Self {
        let rank = layout.shape().len();
        let mut view = Self { data: self.data, buffer: self.buffer, ..Self::default() };
        (view.dtype, view.rank) = (number(DType::ALL, layout.dtype()), rank as u32);
        view.shape[..rank].copy_from_slice(layout.shape());
        view.strides[..rank].copy_from_slice(layout.strides());
        Self { offset: layout.offset(), ..view }
    }

    pub(crate) unsafe fn on(&self, device: &Device) -> Result<View> {
        // SAFETY: the contract is the same.
        unsafe {
            let codes = self.codes_on(device)?;
            if self.is_scaled() { self.scaled(codes, device) } else { Ok(codes) }
        }
    }

    unsafe fn codes_on(&self, device: &Device) -> Result<View> {
        let layout = self.layout()?;
        let buffer = match (self.data.is_null(), self.buffer.is_null()) {
            (false, false) => return Err(Failure::argument("both `data` and `buffer` are set")),
            // SAFETY: the contract.
            (true, false) => unsafe { borrow("buffer", self.buffer) }?.clone(),
            // Allocators give null for no bytes, so an empty view is no placeholder.
            (true, true) if !layout.is_empty() => return Ok(device.placeholder_for(layout)),
            // SAFETY: by the contract, `data` holds the whole view.
            (_, true) => unsafe { lend(device, self.data, layout.required_bytes()) }?,
        };
        Ok(kvrope::Tensor::new(buffer, layout)?)
    }

    fn is_scaled(&self) -> bool {
        !self.static_scales.is_null()
            || !self.dynamic_scales.is_null()
            || self.preset != 0
            || self.sets_arithmetic()
    }

    fn sets_arithmetic(&self) -> bool {
        [self.divide, self.powers_of_two] != [0; 2]
            || self.round_first != 0
            || [self.least_peak, self.least_scale] != [0.0; 2]
    }

    /// Gives `codes` this tensor's scales and arithmetic.
    unsafe fn scaled(&self, codes: View, device: &Device) -> Result<View> {
        // SAFETY: the contract.
        let (fixed, dynamic) = unsafe {
            (
                scales_on("static_scales", self.static_scales, device)?,
                scales_on("dynamic_scales", self.dynamic_scales, device)?,
            )
        };
        let preset =
            nonzero(self.preset).map(|n| constant("preset", Preset::ALL, n)).transpose()?;
        let view = match (fixed, dynamic, preset) {
            (None, None, None) => codes,
            (Some(scales), None, None) => codes.with_static_scales(&scales)?,
            (None, Some(scales), None) => codes.with_dynamic_scales(&scales)?,
            (None, Some(scales), Some(preset)) => preset.scaled(&codes, &scales)?,
            (_, None, Some(_)) => return Err(Failure::argument("`preset` needs `dynamic_scales`")),
            (Some(_), Some(_), _) => {
                return Err(Failure::argument("both `static_scales` and `dynamic_scales` are set"));
            }
        };
        if !self.sets_arithmetic() {
            return Ok(view);
        }
        let round_first = nonzero(self.round_first).map(|n| constant("round_first", DType::ALL, n));
        let quantiser = preset
            .map_or_else(Quantiser::new, Preset::quantiser)
            .with(nonzero(self.divide != 0), Quantiser::divide)
            .with(nonzero(self.powers_of_two != 0), Quantiser::powers_of_two)
            .with(round_first.transpose()?, Quantiser::round_first)
            .with(nonzero(self.least_peak), Quantiser::least_peak)
            .with(nonzero(self.least_scale), Quantiser::least_scale);
        Ok(view.with_quantiser(quantiser)?)
    }
}

/// The view that the argument `name` describes.
pub(crate) unsafe fn view_at(name: &str, tensor: *const Tensor, device: &Device) -> Result<View> {
    // SAFETY: the contract is the same.
    unsafe { read(name, tensor)?.on(device) }.map_err(|failure| failure.within(name))
}

/// Scales have none of their own, so pointers that form a ring are never followed.
unsafe fn scales_on(name: &str, scales: *const Tensor, device: &Device) -> Result<Option<View>> {
    if scales.is_null() {
        return Ok(None);
    }
    // SAFETY: the contract.
    let scales = unsafe { read(name, scales) }?;
    if scales.is_scaled() {
        return Err(Failure::argument(format!("`{name}` has scales or arithmetic of its own")));
    }
    // SAFETY: the contract.
    unsafe { scales.codes_on(device) }.map(Some).map_err(|failure| failure.within(name))
}

/// Gives `tensor` the strides of the layout that `lay_out` makes for it.
unsafe fn set_strides(
    tensor: *mut Tensor,
    bytes: *mut u64,
    lay_out: impl FnOnce(DType, &[u64], u64) -> Result<Layout>,
) -> Status {
    guard(|| {
        // SAFETY: the contract.
        let mut given = unsafe { read("tensor", tensor) }?;
        let (dtype, shape) = given.dtype_and_shape()?;
        let layout = lay_out(dtype, shape, given.run)?;
        given.strides[..layout.strides().len()].copy_from_slice(layout.strides());
        if !bytes.is_null() {
            check_pointer("bytes", bytes)?;
            // SAFETY: the contract.
            unsafe { bytes.write(layout.required_bytes()) };
        }
        // SAFETY: every version of the struct has `strides`.
        unsafe { (&raw mut (*tensor).strides).write(given.strides) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_tensor_make_contiguous(
    tensor: *mut Tensor,
    bytes: *mut u64,
) -> Status {
    // SAFETY: the contract.
    unsafe {
        set_strides(tensor, bytes, |dtype, shape, run| match run {
            0 => Ok(Layout::contiguous(dtype, shape)?),
            _ => Err(Failure::argument("`run` is set, but a contiguous tensor has none")),
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_tensor_make_key_pages(
    tensor: *mut Tensor,
    bytes: *mut u64,
) -> Status {
    // SAFETY: the contract.
    unsafe {
        set_strides(tensor, bytes, |dtype, shape, run| match *shape {
            [pages, page_size, heads, size] if run != 0 && size.is_multiple_of(run) => {
                Ok(Layout::key_pages(dtype, [pages, heads, size / run, page_size, run])?)
            }
            _ => Err(Failure::argument(
                "key pages have four axes, and a `run` that divides the last",
            )),
        })
    }
}
