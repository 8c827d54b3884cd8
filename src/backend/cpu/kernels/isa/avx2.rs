//! x86-64-v3.

use std::arch::asm;
use std::arch::x86_64::*;

use fearless_simd::prelude::*;
use fearless_simd::{Avx2, f32x8, i32x8, u8x16, u8x32};

use super::Isa;

/// Defines a load and a store of one kind of register, which only a function for AVX may name.
macro_rules! accesses {
    ($load:ident, $store:ident, $vector:ty, $class:ident) => {
        #[inline]
        #[target_feature(enable = "avx2")]
        unsafe fn $load(at: *const u8) -> $vector {
            let bytes;
            // SAFETY: the instruction reads the bytes that the caller vouches for.
            unsafe {
                asm!("vmovdqu {}, [{}]", out($class) bytes, in(reg) at, options(nostack, preserves_flags, readonly));
            }
            bytes
        }

        #[inline]
        #[target_feature(enable = "avx2")]
        unsafe fn $store(at: *mut u8, bytes: $vector) {
            // SAFETY: the instruction writes the bytes that the caller vouches for.
            unsafe {
                asm!("vmovdqu [{}], {}", in(reg) at, in($class) bytes, options(nostack, preserves_flags));
            }
        }
    };
}

accesses!(load_xmm, store_xmm, __m128i, xmm_reg);
accesses!(load_ymm, store_ymm, __m256i, ymm_reg);

/// Defines four loads, `$step` bytes apart. Loads of their own would each need an instruction for
/// the address.
macro_rules! four_loads {
    ($name:ident, $instruction:literal, $step:literal) => {
        #[inline]
        #[target_feature(enable = "avx2")]
        unsafe fn $name(at: *const u8) -> [__m256i; 4] {
            let (a, b, c, d);
            // SAFETY: the instructions read the bytes that the caller vouches for.
            unsafe {
                asm!(
                    concat!($instruction, " {0}, [{4}]"),
                    concat!($instruction, " {1}, [{4} + {5}]"),
                    concat!($instruction, " {2}, [{4} + 2 * {5}]"),
                    concat!($instruction, " {3}, [{4} + 3 * {5}]"),
                    out(ymm_reg) a, out(ymm_reg) b, out(ymm_reg) c, out(ymm_reg) d, in(reg) at,
                    const $step,
                    options(nostack, preserves_flags, readonly),
                );
            }
            [a, b, c, d]
        }
    };
}

four_loads!(load_four_ymm, "vmovdqu", 32);
four_loads!(load_widened_ymm, "vpmovsxbd", 8);

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn stream_xmm(at: *mut u8, bytes: __m128i) {
    // SAFETY: the instruction writes the aligned bytes that the caller vouches for.
    unsafe {
        asm!("vmovntdq [{}], {}", in(reg) at, in(xmm_reg) bytes, options(nostack, preserves_flags));
    }
}

/// Each word below `count` is all ones.
#[inline]
#[target_feature(enable = "avx2")]
fn first_words(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn load_masked(at: *const u8, count: usize) -> __m256i {
    let bytes;
    // SAFETY: the instruction reads the words that the caller vouches for, and faults on no others.
    unsafe {
        asm!("vmaskmovps {}, {}, [{}]", out(ymm_reg) bytes, in(ymm_reg) first_words(count), in(reg) at, options(nostack, preserves_flags, readonly));
    }
    bytes
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn store_masked(at: *mut u8, count: usize, bytes: __m256i) {
    // SAFETY: the instruction writes the words that the caller vouches for, and touches no others.
    unsafe {
        asm!("vmaskmovps [{}], {}, {}", in(reg) at, in(ymm_reg) first_words(count), in(ymm_reg) bytes, options(nostack, preserves_flags));
    }
}

impl Isa for Avx2 {
    const NAME: &'static str = "AVX2";

    #[inline(always)]
    unsafe fn load_half(self, at: *const u8) -> u8x16<Self> {
        // SAFETY: the caller's promise, and `self` proves AVX2.
        unsafe { load_xmm(at) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn store_half(self, at: *mut u8, bytes: u8x16<Self>) {
        // SAFETY: the caller's promise, and `self` proves AVX2.
        unsafe { store_xmm(at, bytes.into()) }
    }

    #[inline(always)]
    unsafe fn load(self, at: *const u8) -> u8x32<Self> {
        // SAFETY: the caller's promise, and `self` proves AVX2.
        unsafe { load_ymm(at) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn load_four(self, at: *const u8) -> [u8x32<Self>; 4] {
        // SAFETY: the caller's promise, and `self` proves AVX2.
        let [a, b, c, d] = unsafe { load_four_ymm(at) };
        [a.simd_into(self), b.simd_into(self), c.simd_into(self), d.simd_into(self)]
    }

    #[inline(always)]
    unsafe fn load_widened(self, at: *const u8) -> [i32x8<Self>; 4] {
        // SAFETY: the caller's promise, and `self` proves AVX2.
        let [a, b, c, d] = unsafe { load_widened_ymm(at) };
        [a.simd_into(self), b.simd_into(self), c.simd_into(self), d.simd_into(self)]
    }

    #[inline(always)]
    unsafe fn store(self, at: *mut u8, bytes: u8x32<Self>) {
        // SAFETY: the caller's promise, and `self` proves AVX2.
        unsafe { store_ymm(at, bytes.into()) }
    }

    #[inline(always)]
    unsafe fn load_words(self, at: *const u8, count: usize) -> u8x32<Self> {
        // SAFETY: the caller's promise, and `self` proves AVX2.
        unsafe { load_masked(at, count) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn store_words(self, at: *mut u8, count: usize, bytes: u8x32<Self>) {
        // SAFETY: the caller's promise, and `self` proves AVX2.
        unsafe { store_masked(at, count, bytes.into()) }
    }

    #[inline(always)]
    unsafe fn stream_half(self, at: *mut u8, bytes: u8x16<Self>) {
        // SAFETY: the caller's promise, and `self` proves AVX2.
        unsafe { stream_xmm(at, bytes.into()) }
    }

    #[inline(always)]
    fn end_streaming(self) {
        // SAFETY: every x86-64 has it.
        unsafe { _mm_sfence() }
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        // SAFETY: every x86-64 has it, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) }
    }

    #[inline(always)]
    fn nearest(self, values: f32x8<Self>) -> i32x8<Self> {
        // SAFETY: `self` proves AVX2.
        unsafe { _mm256_cvtps_epi32(values.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn decode_f16(self, bytes: u8x16<Self>) -> f32x8<Self> {
        // SAFETY: `self` proves F16C too.
        unsafe { _mm256_cvtph_ps(bytes.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn encode_f16(self, values: f32x8<Self>) -> u8x16<Self> {
        // SAFETY: `self` proves F16C too.
        unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn widen(self, bytes: u8x16<Self>) -> [i32x8<Self>; 2] {
        let (low, high) = (bytes.into(), bytes.slide::<8>(bytes).into());
        // SAFETY: `self` proves AVX2.
        unsafe {
            [_mm256_cvtepi8_epi32(low).simd_into(self), _mm256_cvtepi8_epi32(high).simd_into(self)]
        }
    }

    #[inline(always)]
    fn narrow(self, [a, b, c, d]: [i32x8<Self>; 4]) -> u8x32<Self> {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let low = _mm256_packs_epi32(a.into(), b.into());
            let high = _mm256_packs_epi32(c.into(), d.into());
            // Packing works within each half of a register, which leaves the words interleaved.
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order).simd_into(self)
        }
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], indices: u8x16<Self>) -> u8x16<Self> {
        let table = u8x16::simd_from(self, table);
        // SAFETY: `self` proves AVX2.
        unsafe { _mm_shuffle_epi8(table.into(), indices.into()) }.simd_into(self)
    }
}
