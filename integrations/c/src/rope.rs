//! Rotations and their tables.

use std::ffi::c_char;
use std::mem::offset_of;

use kvrope::RopeMode;

use crate::argument::{Growing, array, constant, create, free, read, text};
use crate::device::{Device, device_at};
use crate::status::{Failure, Result, Status};

pub type Table = kvrope::RopeTable;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Rope {
    pub size: u32,
    pub mode: i32,
    pub dims: u32,
    pub offset: u32,
    pub sections: [u32; 4],
    pub inverse: u32,
    pub truncate: u32,
    pub orig_ctx: i64,
    pub base: f64,
    pub freq_scale: f64,
    pub ext_factor: f64,
    pub attn_factor: f64,
    pub beta_fast: f64,
    pub beta_slow: f64,
    pub freq_factors: *const f64,
    pub freq_factor_count: u64,
    pub frequencies: *const f64,
    pub frequency_count: u64,
    pub axes: *const u8,
    pub axis_count: u64,
}

// SAFETY: it starts with its size, and holds numbers and raw pointers alone.
unsafe impl Growing for Rope {
    const FIRST_SIZE: usize = offset_of!(Self, frequency_count) + 8;
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct HfConfig {
    pub size: u32,
    pub mode: i32,
    pub json: *const c_char,
    pub layer_type: *const c_char,
    pub seq_len: u64,
    pub ignore: *const *const c_char,
    pub ignore_count: u64,
    pub has_layer: u32,
    pub layer: u32,
}

// SAFETY: it starts with its size, and holds numbers and raw pointers alone.
unsafe impl Growing for HfConfig {
    const FIRST_SIZE: usize = offset_of!(Self, seq_len) + 8;
}

/// A list that is absent only if both its pointer and its length are zero. No more is copied than
/// a head can use, plus one, so that a wild length is refused like any other that is too long.
unsafe fn list<'a, T>(name: &str, values: *const T, len: u64) -> Result<Option<&'a [T]>> {
    let is_given = !values.is_null() || len != 0;
    // SAFETY: the contract.
    is_given.then(|| unsafe { array(name, values, len.min(kvrope::MAX_HEAD_SIZE + 1)) }).transpose()
}

impl Rope {
    unsafe fn build(&self) -> Result<kvrope::Rope> {
        let mode = constant("mode", RopeMode::ALL, self.mode)?;
        // SAFETY: the contract.
        let (frequencies, factors, axes) = unsafe {
            (
                list("frequencies", self.frequencies, self.frequency_count)?,
                list("freq_factors", self.freq_factors, self.freq_factor_count)?,
                list("axes", self.axes, self.axis_count)?,
            )
        };
        let mut rope = match frequencies {
            Some(frequencies) => kvrope::Rope::from_frequencies(mode, frequencies).dims(self.dims),
            None => kvrope::Rope::new(mode, self.dims, self.base),
        };
        if let Some(factors) = factors {
            rope = rope.freq_factors(factors);
        }
        if let Some(axes) = axes {
            rope = rope.axes(axes);
        }
        if let Ok(orig_ctx) = self.orig_ctx.try_into() {
            rope = rope.orig_ctx(orig_ctx);
        }
        Ok(rope
            .offset(self.offset)
            .sections(self.sections)
            .inverse(self.inverse != 0)
            .truncate(self.truncate != 0)
            .freq_scale(self.freq_scale)
            .ext_factor(self.ext_factor)
            .attn_factor(self.attn_factor)
            .beta_fast(self.beta_fast)
            .beta_slow(self.beta_slow))
    }
}

impl HfConfig {
    unsafe fn build(&self) -> Result<kvrope::Rope> {
        // SAFETY: the contract.
        let mut config = kvrope::HfConfig::parse(unsafe { text("json", self.json) }?)?;
        if self.mode != 0 {
            config = config.mode(constant("mode", RopeMode::ALL, self.mode)?);
        }
        if !self.layer_type.is_null() {
            // SAFETY: the contract.
            config = config.layer_type(unsafe { text("layer_type", self.layer_type) }?);
        }
        if self.seq_len != 0 {
            config = config.seq_len(self.seq_len);
        }
        if self.has_layer != 0 {
            config = config.layer(self.layer as usize);
        } else if self.layer != 0 {
            return Err(Failure::argument("`layer` is set, but `has_layer` is not"));
        }
        // SAFETY: the contract.
        for &field in unsafe { array("ignore", self.ignore, self.ignore_count) }? {
            // SAFETY: the contract.
            config = config.ignore(unsafe { text("ignore", field) }?);
        }
        Ok(config.rope()?)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_table_create(
    device: *const Device,
    rope: *const Rope,
    table: *mut *mut Table,
) -> Status {
    // SAFETY: the contract.
    unsafe {
        create("table", table, || Ok(device_at(device)?.rope(&read("rope", rope)?.build()?)?))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_table_from_hf_config(
    device: *const Device,
    config: *const HfConfig,
    table: *mut *mut Table,
) -> Status {
    // SAFETY: the contract.
    unsafe {
        create("table", table, || Ok(device_at(device)?.rope(&read("config", config)?.build()?)?))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_table_free(table: *mut Table) {
    // SAFETY: the contract.
    unsafe { free(table) }
}
