//! What the kernels need of an instruction set beyond `fearless_simd`: loads and stores that may
//! race, f16, and changes of width. Each has a portable body, which a set replaces if it can do better.
#![expect(
    unsafe_code,
    reason = "memory is reached through pointers, and some instructions by name"
)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "aarch64")]
mod neon;

use fearless_simd::prelude::*;
use fearless_simd::{Fallback, Level, f32x8, i32x8, u8x16, u8x32, u16x8, u16x16};

use super::elements::{Byte, F16_BITS};
use super::{Kernels, word};

/// The kernels for the best instruction set that this processor has.
pub(in crate::backend::cpu) fn best() -> Box<dyn Kernels> {
    match Level::new() {
        #[cfg(target_arch = "x86_64")]
        Level::Avx2(isa) => Box::new(isa),
        #[cfg(target_arch = "aarch64")]
        Level::Neon(isa) => Box::new(isa),
        #[cfg(all(
            target_arch = "wasm32",
            target_feature = "simd128",
            not(target_feature = "atomics")
        ))]
        Level::WasmSimd128(isa) => Box::new(isa),
        _ => Box::new(Fallback::new()),
    }
}

/// The unsafe methods ask what [`word`]'s functions do, of the bytes that they reach.
pub(super) trait Isa: Simd {
    const NAME: &'static str;

    #[inline(always)]
    unsafe fn load_half(self, at: *const u8) -> u8x16<Self> {
        // SAFETY: the caller's promise.
        let words = unsafe { [word::load::<8>(at), word::load::<8>(at.add(8))] };
        bytemuck::cast::<_, [u8; 16]>(words).simd_into(self)
    }

    #[inline(always)]
    unsafe fn store_half(self, at: *mut u8, bytes: u8x16<Self>) {
        let [low, high]: [u64; 2] = bytemuck::cast(*bytes);
        // SAFETY: the caller's promise.
        unsafe {
            word::store::<8>(at, low);
            word::store::<8>(at.add(8), high);
        }
    }

    #[inline(always)]
    unsafe fn load(self, at: *const u8) -> u8x32<Self> {
        // SAFETY: the caller's promise.
        unsafe { self.load_half(at).combine(self.load_half(at.add(16))) }
    }

    #[inline(always)]
    unsafe fn load_four(self, at: *const u8) -> [u8x32<Self>; 4] {
        // SAFETY: the caller's promise.
        unsafe {
            [self.load(at), self.load(at.add(32)), self.load(at.add(64)), self.load(at.add(96))]
        }
    }

    /// Extends 32 signed bytes.
    #[inline(always)]
    unsafe fn load_widened(self, at: *const u8) -> [i32x8<Self>; 4] {
        // SAFETY: the caller's promise.
        let (low, high) = unsafe { self.load(at) }.split();
        let ([a, b], [c, d]) = (self.widen(low), self.widen(high));
        [a, b, c, d]
    }

    #[inline(always)]
    unsafe fn store(self, at: *mut u8, bytes: u8x32<Self>) {
        let (low, high) = bytes.split();
        // SAFETY: the caller's promise.
        unsafe {
            self.store_half(at, low);
            self.store_half(at.add(16), high);
        }
    }

    /// Loads fewer than eight words of four bytes, and then zeros.
    #[inline(always)]
    unsafe fn load_words(self, at: *const u8, count: usize) -> u8x32<Self> {
        let mut words = [0; 8];
        for (n, own) in words.iter_mut().enumerate().take(count) {
            // SAFETY: the caller's promise.
            *own = unsafe { word::load::<4>(at.add(4 * n)) } as i32;
        }
        i32x8::simd_from(self, words).to_bytes()
    }

    /// Stores fewer than eight words of four bytes.
    #[inline(always)]
    unsafe fn store_words(self, at: *mut u8, count: usize, bytes: u8x32<Self>) {
        for (n, &own) in i32x8::from_bytes(bytes).iter().enumerate().take(count) {
            // SAFETY: the caller's promise.
            unsafe { word::store::<4>(at.add(4 * n), own as u64) }
        }
    }

    /// A store of aligned bytes that may bypass the caches. Other threads may then see it late,
    /// until `end_streaming`.
    #[inline(always)]
    unsafe fn stream_half(self, at: *mut u8, bytes: u8x16<Self>) {
        // SAFETY: the caller's promise.
        unsafe { self.store_half(at, bytes) }
    }

    #[inline(always)]
    fn end_streaming(self) {}

    /// Takes any address.
    #[inline(always)]
    fn prefetch(self, _address: usize) {}

    /// To the nearest, with ties to even, for magnitudes below 2²². Adding 1.5 × 2²³ rounds into the
    /// lowest bits.
    #[inline(always)]
    fn nearest(self, values: f32x8<Self>) -> i32x8<Self> {
        const ROUNDER: f32 = 12_582_912.0;
        (values + ROUNDER).bitcast::<i32x8<Self>>() - ROUNDER.to_bits() as i32
    }

    #[inline(always)]
    fn decode_f16(self, bytes: u8x16<Self>) -> f32x8<Self> {
        F16_BITS.value(self.raise(bytes) >> 16)
    }

    #[inline(always)]
    fn encode_f16(self, values: f32x8<Self>) -> u8x16<Self> {
        let (low, high) = F16_BITS.code(values).bitcast::<u16x16<Self>>().split();
        low.unzip_low(high).to_bytes()
    }

    /// Puts each of eight 16-bit numbers in the high half of a lane.
    #[inline(always)]
    fn raise(self, bytes: u8x16<Self>) -> i32x8<Self> {
        let (zeros, numbers) = (u16x8::splat(self, 0), u16x8::from_bytes(bytes));
        zeros.zip_low(numbers).combine(zeros.zip_high(numbers)).bitcast()
    }

    /// Extends signed bytes.
    #[inline(always)]
    fn widen(self, bytes: u8x16<Self>) -> [i32x8<Self>; 2] {
        [self.raise(bytes.zip_low(bytes)) >> 24, self.raise(bytes.zip_high(bytes)) >> 24]
    }

    /// Packs numbers that fit in signed bytes.
    #[inline(always)]
    fn narrow(self, [a, b, c, d]: [i32x8<Self>; 4]) -> u8x32<Self> {
        let low = a.bitcast::<u16x16<Self>>().unzip_low(b.bitcast::<u16x16<Self>>());
        let high = c.bitcast::<u16x16<Self>>().unzip_low(d.bitcast::<u16x16<Self>>());
        low.to_bytes().unzip_low(high.to_bytes())
    }

    /// The bytes of `table` at `indices`, which are below 16.
    #[inline(always)]
    fn look_up(self, table: [u8; 16], indices: u8x16<Self>) -> u8x16<Self> {
        indices.map(|index| table[usize::from(index & 15)]).simd_into(self)
    }
}

impl Isa for Fallback {
    const NAME: &'static str = "portable";
}

#[cfg(all(target_arch = "wasm32", target_feature = "simd128", not(target_feature = "atomics")))]
impl Isa for fearless_simd::WasmSimd128 {
    const NAME: &'static str = "simd128";

    #[inline(always)]
    unsafe fn load_half(self, at: *const u8) -> u8x16<Self> {
        // SAFETY: the caller's promise. Without atomics there is no other thread to race with.
        unsafe { std::arch::wasm32::v128_load(at.cast()) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn store_half(self, at: *mut u8, bytes: u8x16<Self>) {
        // SAFETY: as for the load.
        unsafe { std::arch::wasm32::v128_store(at.cast(), bytes.into()) }
    }
}
