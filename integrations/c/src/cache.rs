//! A layer's keys and values behind a handle, which operations take in place of their tensors.

use std::ffi::{c_char, c_void};

use kvrope::{Balance, Formats};

use crate::argument::{Growing, With, borrow, create, free, give, nonzero, read, text};
use crate::device::{Device, device_at};
use crate::status::{Failure, Result, Status, guard};
use crate::stream::stream_at;
use crate::tensor::{Tensor, view_at};

pub type Cache = kvrope::Cache<'static>;

pub const MOVE_PAGES: u32 = 1;
pub const MOVE_IN_ORDER: u32 = 2;
pub const MOVE_DISJOINT: u32 = 4;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CacheLayout {
    pub size: u32,
    pub head_major: u32,
    pub format: *const c_char,
    pub shape: [u64; 4],
    pub value_size: u64,
    pub for_model: u64,
}

// SAFETY: it starts with its size, and holds numbers and raw pointers alone.
unsafe impl Growing for CacheLayout {
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, for_model) + 8;
}

unsafe fn formats(format: *const c_char) -> Result<Formats> {
    // SAFETY: the contract is the same.
    Ok(unsafe { text("format", format) }?.parse()?)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_cache_allocate(
    device: *const Device,
    layout: *const CacheLayout,
    cache: *mut *mut Cache,
) -> Status {
    // SAFETY: the contract.
    unsafe {
        create("cache", cache, || {
            let given = read("layout", layout)?;
            let mut layout = kvrope::CacheLayout::new(formats(given.format)?, given.shape)
                .with(nonzero(given.value_size), kvrope::CacheLayout::value_size)
                .head_major(given.head_major != 0);
            if given.for_model != 0 {
                layout.formats = layout.formats.for_model(given.shape[3], layout.value_size)?;
            }
            Ok(layout.zeros(device_at(device)?)?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_cache_over(
    device: *const Device,
    format: *const c_char,
    k: *const Tensor,
    v: *const Tensor,
    cache: *mut *mut Cache,
) -> Status {
    // SAFETY: the contract, which has the tensors' memory outlive the cache's calls.
    unsafe {
        create("cache", cache, || {
            let device = device_at(device)?;
            let v = (!v.is_null()).then(|| view_at("v", v, device)).transpose()?;
            Ok(Cache::over(formats(format)?, view_at("k", k, device)?, v)?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_cache_bytes(cache: *const Cache, bytes: *mut u64) -> Status {
    // SAFETY: the contract.
    unsafe { give("bytes", bytes, || Ok(borrow("cache", cache)?.nbytes())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_cache_balance(
    cache: *const Cache,
    q: *const Tensor,
    k: *const Tensor,
) -> Status {
    // SAFETY: the contract.
    guard(|| unsafe {
        let cache = borrow("cache", cache)?;
        let (q, k) = (view_at("q", q, cache.device())?, view_at("k", k, cache.device())?);
        Ok(cache.set_balance(&Balance::measure_tensors(&q, &k)?)?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_cache_start_sequence(
    cache: *const Cache,
    sequence: u64,
    padding: u32,
) -> Status {
    // SAFETY: the contract.
    guard(|| unsafe { Ok(borrow("cache", cache)?.start_sequence(sequence, padding)?) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_cache_move(
    src: *const Cache,
    from: *const Tensor,
    dst: *const Cache,
    to: *const Tensor,
    flags: u32,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the contract.
    guard(|| unsafe {
        if flags & !(MOVE_PAGES | MOVE_IN_ORDER | MOVE_DISJOINT) != 0 {
            return Err(Failure::argument(format!("`flags` is {flags}, which has an unknown bit")));
        }
        let (src, dst, has) = (borrow("src", src)?, borrow("dst", dst)?, |flag| flags & flag != 0);
        let (from, to) = (view_at("from", from, src.device())?, view_at("to", to, src.device())?);
        let mover = if has(MOVE_PAGES) { Cache::move_pages_to } else { Cache::move_slots_to };
        let moves = mover(src, &from, dst, &to)?.in_order(has(MOVE_IN_ORDER));
        Ok(moves.disjoint(has(MOVE_DISJOINT)).run_on(&stream_at(src.device(), stream)?)?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvrope_cache_free(cache: *mut Cache) {
    // SAFETY: the contract.
    unsafe { free(cache) }
}
