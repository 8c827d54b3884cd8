//! The reference for a cache's balance and its exact copies.

use super::HostBytes;
use crate::error::Result;
use crate::format::{DType, codec};
use crate::op::{Copies, LINES, Memory, Role, line_of};

/// The plane that holds them.
pub(super) struct Plane<'a> {
    memory: &'a HostBytes<'a>,
    address: u64,
}

/// Where one token's copy lies.
#[derive(Clone, Copy)]
pub(super) struct Line(u64);

impl<'a> Plane<'a> {
    pub fn of(memory: &Memory<'a, 'a>) -> Result<Option<Self>> {
        let Some(buffer) = memory.buffer(Role::Remedies) else { return Ok(None) };
        Ok(Some(Self { memory: HostBytes::of(buffer)?, address: buffer.address }))
    }

    fn values(&self, dtype: DType, address: u64, count: usize) -> Vec<f32> {
        let mut bytes = vec![0; dtype.bytes(count as u64) as usize];
        self.memory.read(address - self.address, &mut bytes);
        codec::decode(dtype, 1.0, &bytes)
    }

    fn word(&self, address: u64) -> u32 {
        let mut bytes = [0; 4];
        self.memory.read(address - self.address, &mut bytes);
        u32::from_le_bytes(bytes)
    }

    /// Applies the balance at `address` to a head, or undoes it.
    pub fn balance(&self, address: u64, head: u64, undoes: bool, x: &mut [f64]) {
        let numbers = self.values(DType::F32, address + 8 * head * x.len() as u64, 2 * x.len());
        let (means, scales) = numbers.split_at(x.len());
        for ((x, &mean), &scale) in x.iter_mut().zip(means).zip(scales) {
            let (mean, scale) = (f64::from(mean), if scale == 0.0 { 1.0 } else { scale.into() });
            *x = if undoes { *x * scale + mean } else { (*x - mean) / scale };
        }
    }

    /// The line that holds an entry, after it has claimed one if it may.
    pub fn line(&self, copies: &Copies, [sequence, entry]: [u64; 2], size: u64) -> Option<Line> {
        let (offset, tag) = (sequence * copies.pitch, entry as u32 + 1);
        let line = u64::from(line_of(entry as u32, self.word(copies.header + offset)));
        let tag_address = copies.header + offset + 4 * (1 + line);
        if copies.claims {
            self.memory.write(tag_address - self.address, &tag.to_le_bytes());
        }
        (self.word(tag_address) == tag).then_some(Line(copies.lines + offset + 2 * line * size))
    }

    pub fn read(&self, line: Line, head: u64, size: u64) -> Vec<f32> {
        self.values(DType::Bf16, line.of_head(head, size), size as usize)
    }

    pub fn write(&self, line: Line, head: u64, values: &[f32]) {
        let address = line.of_head(head, values.len() as u64);
        self.memory.write(address - self.address, &codec::encode(DType::Bf16, 1.0, values));
    }
}

impl Line {
    fn of_head(self, head: u64, size: u64) -> u64 {
        self.0 + 2 * head * u64::from(LINES) * size
    }
}
