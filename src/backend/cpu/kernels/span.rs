//! Bytes that other views and other threads may be using too.
//!
//! Operands alias, a row index can repeat, and calls can race, so no `&[u8]` may point at a buffer.
//! A span is only ever reached as [`word`] describes, and the worst that a race gives is a mixture
//! of bytes, as on a GPU. Every access checks its bounds, which makes the kernels safe code.
//!
//! A vector that reaches past the end of its span is *masked*: it reads zeros there and writes
//! nothing. So no kernel has a loop for its tail.
#![expect(unsafe_code, reason = "memory is reached through pointers")]

use std::marker::PhantomData;
use std::sync::atomic::AtomicU8;

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, i32x8, u8x16, u8x32};

use super::{Isa, LINE, VECTOR, word};
use crate::backend::host::HostBytes;

/// How far a pass through memory fetches ahead.
const READ_AHEAD: usize = 32 * LINE;

/// `len` bytes that stay readable for `'a`, and writable too if it says so.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a, const WRITABLE: bool> {
    start: *mut u8,
    len: usize,
    /// Whether aligned vectors are stored past the caches.
    streams: bool,
    memory: PhantomData<&'a [AtomicU8]>,
}

pub(crate) type Source<'a> = Span<'a, false>;
pub(crate) type Sink<'a> = Span<'a, true>;

// SAFETY: every access behaves as atomic ones do, so a span is like the slice in its marker.
unsafe impl<const WRITABLE: bool> Sync for Span<'_, WRITABLE> {}
// SAFETY: as for `Sync`.
unsafe impl<const WRITABLE: bool> Send for Span<'_, WRITABLE> {}

impl<'a> From<&'a [u8]> for Source<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self {
            start: bytes.as_ptr().cast_mut(),
            len: bytes.len(),
            streams: false,
            memory: PhantomData,
        }
    }
}

impl<'a> From<&'a mut [u8]> for Sink<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), streams: false, memory: PhantomData }
    }
}

impl<'a, const WRITABLE: bool> Span<'a, WRITABLE> {
    pub const EMPTY: Self =
        Self { start: std::ptr::dangling_mut(), len: 0, streams: false, memory: PhantomData };

    /// All of `memory`. Read-only memory has no writable bytes.
    pub fn of(memory: &'a HostBytes<'_>) -> Self {
        let (start, len) = match memory {
            HostBytes::ReadOnly(bytes) if !WRITABLE => (bytes.as_ptr(), bytes.len()),
            _ => (memory.cells().as_ptr().cast(), memory.cells().len()),
        };
        Self { start: start.cast_mut(), len, streams: false, memory: PhantomData }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn address(self) -> usize {
        self.start.addr()
    }

    #[inline(always)]
    pub fn source(self) -> Source<'a> {
        Span { start: self.start, len: self.len, streams: false, memory: PhantomData }
    }

    #[inline(always)]
    fn holds(self, at: usize, len: usize) -> bool {
        len <= self.len && at <= self.len - len
    }

    #[inline(always)]
    pub fn slice(self, at: usize, len: usize) -> Self {
        assert!(self.holds(at, len), "validation keeps every view inside its buffer");
        Self { start: self.start.wrapping_add(at), len, ..self }
    }

    /// Its whole stretches of `len` bytes, which need no further check.
    #[inline(always)]
    pub fn chunks(self, len: usize) -> impl Iterator<Item = Self> {
        (0..self.len / len).map(move |n| Self {
            start: self.start.wrapping_add(n * len),
            len,
            ..self
        })
    }

    /// Says so where the compiler can see it.
    #[inline(always)]
    pub fn cached(self) -> Self {
        Self { streams: false, ..self }
    }

    /// The bytes from `at` on, which can be none.
    #[inline(always)]
    pub fn rest(self, at: usize) -> Self {
        Self { start: self.start.wrapping_add(at), len: self.len.saturating_sub(at), ..self }
    }

    /// The `N` bytes at `at`, zero-extended.
    #[inline(always)]
    pub fn word<const N: usize>(self, at: usize) -> u64 {
        const { assert!(matches!(N, 1 | 2 | 4 | 8)) };
        // SAFETY: `slice` has checked the bounds.
        unsafe { word::load::<N>(self.slice(at, N).start) }
    }

    #[inline(always)]
    pub(super) fn load_half<S: Isa>(self, isa: S, at: usize) -> u8x16<S> {
        if self.holds(at, 16) {
            // SAFETY: the bytes are within bounds.
            unsafe { isa.load_half(self.start.add(at)) }
        } else {
            self.rest(at).load_short(isa).split().0
        }
    }

    #[inline(always)]
    pub(super) fn load<S: Isa>(self, isa: S, at: usize) -> u8x32<S> {
        if self.holds(at, VECTOR) {
            // SAFETY: the bytes are within bounds.
            unsafe { isa.load(self.start.add(at)) }
        } else {
            self.rest(at).load_short(isa)
        }
    }

    /// Its first four vectors.
    #[inline(always)]
    pub(super) fn load_four<S: Isa>(self, isa: S) -> [u8x32<S>; 4] {
        if self.holds(0, 4 * VECTOR) {
            // SAFETY: the bytes are within bounds.
            return unsafe { isa.load_four(self.start) };
        }
        let [a, b] = [self.load(isa, 0), self.load(isa, VECTOR)];
        [a, b, self.load(isa, 2 * VECTOR), self.load(isa, 3 * VECTOR)]
    }

    /// Its first 32 bytes, each extended with its sign.
    #[inline(always)]
    pub(super) fn load_widened<S: Isa>(self, isa: S) -> [i32x8<S>; 4] {
        if self.holds(0, VECTOR) {
            // SAFETY: the bytes are within bounds.
            unsafe { isa.load_widened(self.start) }
        } else {
            // SAFETY: the array is long enough.
            unsafe { isa.load_widened(self.padded().as_ptr()) }
        }
    }

    #[inline(always)]
    pub(super) fn load_f32<S: Isa>(self, isa: S, at: usize) -> f32x8<S> {
        f32x8::from_bytes(self.load(isa, at))
    }

    /// Asks for the line that a pass through memory reaches a while after `at`, wherever that is.
    #[inline(always)]
    pub(super) fn read_ahead<S: Isa>(self, isa: S, at: usize) {
        isa.prefetch(self.address().wrapping_add(at + READ_AHEAD));
    }

    /// These bytes, which are less than a vector, and then zeros.
    #[inline(always)]
    fn load_short<S: Isa>(self, isa: S) -> u8x32<S> {
        // A masked access can be slow even where it touches nothing.
        if self.len == 0 {
            u8x32::splat(isa, 0)
        } else if self.len.is_multiple_of(4) {
            // SAFETY: the words are within bounds.
            unsafe { isa.load_words(self.start, self.len / 4) }
        } else {
            self.padded().simd_into(isa)
        }
    }

    #[cold]
    fn padded(self) -> [u8; VECTOR] {
        let mut bytes = [0; VECTOR];
        Sink::from(&mut bytes[..]).copy_short(self.source());
        bytes
    }
}

impl Sink<'_> {
    /// Has its stores go past the caches if it is whole lines, as a part of one would be slow.
    #[inline(always)]
    pub(super) fn streaming(self) -> Self {
        Self { streams: (self.address() | self.len).is_multiple_of(LINE), ..self }
    }

    #[inline(always)]
    pub(super) fn streams(self) -> bool {
        self.streams
    }

    #[inline(always)]
    fn streams_at(self, at: usize, len: usize) -> bool {
        self.streams && self.holds(at, len) && (self.address() + at).is_multiple_of(len)
    }

    /// Stores the low `N` bytes of `bits`.
    #[inline(always)]
    pub fn set_word<const N: usize>(self, at: usize, bits: u64) {
        const { assert!(matches!(N, 1 | 2 | 4 | 8)) };
        // SAFETY: `slice` has checked the bounds, and a sink is writable.
        unsafe { word::store::<N>(self.slice(at, N).start, bits) }
    }

    #[inline(always)]
    pub(super) fn store_half<S: Isa>(self, at: usize, bytes: u8x16<S>) {
        if self.streams_at(at, 16) {
            // SAFETY: the bytes are within bounds and aligned, and a sink is writable.
            unsafe { bytes.simd.stream_half(self.start.add(at), bytes) }
        } else if self.holds(at, 16) {
            // SAFETY: the bytes are within bounds, and a sink is writable.
            unsafe { bytes.simd.store_half(self.start.add(at), bytes) }
        } else {
            self.rest(at).store_short(bytes.combine(bytes));
        }
    }

    #[inline(always)]
    pub(super) fn store<S: Isa>(self, at: usize, bytes: u8x32<S>) {
        if self.streams_at(at, VECTOR) {
            let (low, high) = bytes.split();
            self.store_half(at, low);
            self.store_half(at + 16, high);
        } else if self.holds(at, VECTOR) {
            // SAFETY: the bytes are within bounds, and a sink is writable.
            unsafe { bytes.simd.store(self.start.add(at), bytes) }
        } else {
            self.rest(at).store_short(bytes);
        }
    }

    #[inline(always)]
    pub(super) fn store_f32<S: Isa>(self, at: usize, values: f32x8<S>) {
        self.store(at, values.to_bytes());
    }

    /// Fills these bytes, which are less than a vector.
    #[inline(always)]
    fn store_short<S: Isa>(self, bytes: u8x32<S>) {
        if self.len == 0 {
            return;
        }
        if self.len.is_multiple_of(4) {
            // SAFETY: the words are within bounds, and a sink is writable.
            unsafe { bytes.simd.store_words(self.start, self.len / 4, bytes) }
        } else {
            self.store_bytes(bytes.into());
        }
    }

    #[cold]
    fn store_bytes(self, bytes: [u8; VECTOR]) {
        self.copy_short(bytes[..].into());
    }

    /// Copies `from`, which is as long and shares no byte with this.
    #[inline(always)]
    pub(super) fn copy<S: Isa>(self, isa: S, from: Source<'_>) {
        let later = [from.address(), self.address()].map(|own| own.wrapping_add(READ_AHEAD));
        self.copy_fetching(isa, from, later);
    }

    /// Meanwhile asks for as many bytes at the addresses of a `later` source and sink.
    #[inline(always)]
    pub(super) fn copy_fetching<S: Isa>(self, isa: S, from: Source<'_>, later: [usize; 2]) {
        let (len, to) = (from.len, self.slice(0, from.len));
        let fetch = |at: usize| {
            isa.prefetch(later[0].wrapping_add(at));
            if !to.streams {
                isa.prefetch(later[1].wrapping_add(at));
            }
        };
        for (n, (from, to)) in from.chunks(LINE).zip(to.chunks(LINE)).enumerate() {
            fetch(n * LINE);
            let (low, high) = (from.load(isa, 0), from.load(isa, VECTOR));
            to.store(0, low);
            to.store(VECTOR, high);
        }
        fetch(len.wrapping_sub(1));
        let done = len / LINE * LINE;
        if done == len {
            return;
        }
        fetch(done);
        // The last vector overlaps the one before it, which is quicker than a masked one.
        let to = to.cached();
        if let Some(last) = len.checked_sub(VECTOR) {
            to.store(done.min(last), from.load(isa, done.min(last)));
            to.store(last, from.load(isa, last));
        } else if let Some(last) = len.checked_sub(16) {
            to.store_half(0, from.load_half(isa, 0));
            to.store_half(last, from.load_half(isa, last));
        } else {
            to.copy_short(from);
        }
    }

    /// Copies as many bytes as the shorter of the two has.
    #[inline(always)]
    fn copy_short(self, from: Source<'_>) {
        let (len, mut at) = (self.len.min(from.len), 0);
        while at + 4 <= len {
            self.set_word::<4>(at, from.word::<4>(at));
            at += 4;
        }
        (at..len).for_each(|at| self.set_word::<1>(at, from.word::<1>(at)));
    }
}
