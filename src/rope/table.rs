//! The one table that every RoPE variant becomes.
//!
//! Each pair has a 64-bit *step*: its frequency in revolutions per position, modulo 1, as a
//! binary fraction. The wrapping integer product of step and position is the phase, with no error
//! that grows with the position, and its top 32 bits, read as signed, are an angle in [−π, π). The
//! two lowest bits are not part of the fraction: they hold the pair's position axis.

use std::f64::consts::TAU;
use std::fmt;
use std::sync::Arc;

use super::{Rope, RopeMode};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::tensor::Buffer;

/// A [`Rope`] on a device: eight bytes a pair, whatever the context length. Clones share it.
#[derive(Clone)]
pub struct RopeTable(pub(crate) Arc<Table>);

pub(crate) struct Table {
    pub pairing: Pairing,
    pub magnitude: f64,
    pub inverse: bool,
    /// Each pair's signed frequency and position axis, for the reference.
    pub pairs: Vec<(f64, u8)>,
    /// Each pair's step, for the kernels. Written once, before any launch that reads it.
    pub steps: Buffer<'static>,
}

/// Which elements of a head rotate: `2 × pairs` of them, from `offset` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pairing {
    pub mode: RopeMode,
    pub offset: u32,
    pub pairs: u32,
    /// Whether pairs can follow different position axes.
    pub has_axes: bool,
}

impl Pairing {
    pub fn is_adjacent(self) -> bool {
        self.mode == RopeMode::Normal
    }

    /// One past the last rotated element.
    pub fn end(self) -> u64 {
        u64::from(self.offset + 2 * self.pairs)
    }
}

impl RopeTable {
    pub(crate) fn new(device: &Device, rope: &Rope) -> Result<Self> {
        let sign = if rope.inverse { -1.0 } else { 1.0 };
        let pairs: Vec<(f64, u8)> = (0..)
            .zip(rope.frequencies()?)
            .map(|(pair, frequency)| (sign * frequency, rope.axis(pair)))
            .collect();
        let magnitude = rope.magnitude();
        if !(magnitude as f32).is_finite() {
            return Err(Error::parameter("attn_factor", rope.attn_factor, "finite as an f32"));
        }
        let steps: Vec<u64> =
            pairs.iter().map(|&(frequency, axis)| step(frequency) | u64::from(axis)).collect();
        let pairing = Pairing {
            mode: rope.mode,
            offset: rope.offset,
            pairs: rope.pairs(),
            has_axes: rope.has_axes(),
        };
        Ok(Self(Arc::new(Table {
            pairing,
            magnitude,
            inverse: rope.inverse,
            pairs,
            steps: device.upload(&steps)?,
        })))
    }
}

impl fmt::Debug for RopeTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RopeTable")
            .field("pairing", &self.0.pairing)
            .field("magnitude", &self.0.magnitude)
            .finish_non_exhaustive()
    }
}

/// `frequency / 2π mod 1`, as a 64-bit fraction whose two lowest bits are clear.
fn step(frequency: f64) -> u64 {
    /// What rounding 2π to an f64 loses.
    const TAU_REST: f64 = 2.449_293_598_294_706_4e-16;
    // One f64 has too few bits to be multiplied by 2³¹, so the quotient is kept in two.
    let revolutions = frequency / TAU;
    let rest = ((-revolutions).mul_add(TAU, frequency) - revolutions * TAU_REST) / TAU;
    let fixed = |part: f64| (part.fract() * 2_f64.powi(62)).round() as i64;
    ((fixed(revolutions) + fixed(rest)) as u64) << 2
}
