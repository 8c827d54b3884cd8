//! Buffers, and moving bytes between them and the host.

use std::sync::atomic::Ordering::Relaxed;

use wgpu::BufferUsages as Usages;

use super::errors::driver_error;
use super::{FAULT_BYTES, Gpu};
use crate::error::{Error, Result};
use crate::tensor::{Storage, zeroed_vec};
use crate::{Buffer, Cpy, DType, Layout, Tensor};

/// Allocations are whole vectors, so that their last bytes can be bound.
pub(super) const PADDING: u64 = 16;
const WORD: u64 = wgpu::COPY_BUFFER_ALIGNMENT;
/// The most bytes in one staging buffer.
const STAGING_BYTES: u64 = 64 << 20;

/// The wgpu buffer in which a [`Buffer`]'s address is an offset.
#[derive(Clone)]
pub(crate) struct Allocation {
    pub buffer: wgpu::Buffer,
    /// Whether the bytes after the [`Buffer`]'s last belong to nobody.
    pub is_padded: bool,
}

impl Allocation {
    pub fn of<'a>(buffer: &'a Buffer<'_>) -> Result<&'a Self> {
        match &buffer.storage {
            Storage::Wgpu(allocation) => Ok(allocation),
            _ => Err(Error::Placeholder { operand: "buffer" }),
        }
    }

    /// Refuses a range that ends in a partial word at the end of an adopted buffer.
    pub fn check_end(&self, end: u64) -> Result<()> {
        let (requested, limit) = (end.next_multiple_of(WORD), self.buffer.size());
        if requested > limit {
            let what = "the end of the view in its wgpu buffer, rounded up to 4 bytes,";
            return Err(Error::Limit { what, requested, limit });
        }
        Ok(())
    }
}

impl Gpu {
    pub(super) fn create_buffer(&self, size: u64, usage: Usages) -> Result<wgpu::Buffer> {
        let label = Some("kvrope");
        let descriptor = wgpu::BufferDescriptor { label, size, usage, mapped_at_creation: false };
        self.catch(size, || self.device.create_buffer(&descriptor))
    }

    pub(super) fn allocate_padded(&self, len: u64) -> Result<Allocation> {
        let usage = Usages::STORAGE | Usages::UNIFORM | Usages::COPY_SRC | Usages::COPY_DST;
        let buffer = self.create_buffer(len.max(1).next_multiple_of(PADDING), usage)?;
        Ok(Allocation { buffer, is_padded: true })
    }

    /// The queue writes only whole words, into buffers that allow it. A kernel does the rest.
    pub(super) fn write_bytes(&self, buffer: &Buffer<'_>, offset: u64, bytes: &[u8]) -> Result<()> {
        let (allocation, len) = (Allocation::of(buffer)?, bytes.len() as u64);
        let start = buffer.address + offset;
        let ends_on_word =
            len.is_multiple_of(WORD) || allocation.is_padded && offset + len == buffer.len;
        let is_direct =
            start.is_multiple_of(WORD) && allocation.buffer.usage().contains(Usages::COPY_DST);
        if !(is_direct && ends_on_word) {
            return copy_bytes((&buffer.device.upload(bytes)?, 0), (buffer, offset), len);
        }
        let (words, tail) = bytes.split_at(bytes.len() - bytes.len() % WORD as usize);
        let mut last_word = [0; WORD as usize];
        last_word[..tail.len()].copy_from_slice(tail);
        let last_word = (!tail.is_empty()).then_some(&last_word[..]);
        let mut at = start;
        for chunk in words.chunks(self.staging_bytes() as usize).chain(last_word) {
            self.upload(&allocation.buffer, at, chunk)?;
            at += chunk.len() as u64;
        }
        Ok(())
    }

    pub(super) async fn read_bytes(
        &self,
        buffer: &Buffer<'_>,
        offset: u64,
        len: u64,
    ) -> Result<Vec<u8>> {
        let copy;
        let (mut allocation, mut start) = (Allocation::of(buffer)?, buffer.address + offset);
        allocation.check_end(start + len)?;
        if !allocation.buffer.usage().contains(Usages::COPY_SRC) {
            copy = buffer.device.allocate(len)?;
            copy_bytes((buffer, offset), (&copy, 0), len)?;
            (allocation, start) = (Allocation::of(&copy)?, 0);
        }
        let mut bytes = zeroed_vec(len)?;
        for chunk in bytes.chunks_mut((self.staging_bytes() - WORD - FAULT_BYTES) as usize) {
            let skipped = start % WORD;
            let size = (skipped + chunk.len() as u64).next_multiple_of(WORD);
            let record = |encoder: &mut wgpu::CommandEncoder, staging: &wgpu::Buffer| {
                encoder.copy_buffer_to_buffer(
                    &allocation.buffer,
                    start - skipped,
                    staging,
                    0,
                    size,
                );
            };
            let receive =
                |words: &[u8]| chunk.copy_from_slice(&words[skipped as usize..][..chunk.len()]);
            self.download(size, record, receive).await?;
            start += chunk.len() as u64;
        }
        Ok(bytes)
    }

    /// Submits commands that fill a staging buffer of `size` bytes, and waits to read it. The row
    /// fault travels behind them, so it costs no wait of its own.
    pub(super) async fn download<T>(
        &self,
        size: u64,
        record: impl FnOnce(&mut wgpu::CommandEncoder, &wgpu::Buffer),
        receive: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let staging =
            self.create_buffer(size + FAULT_BYTES, Usages::MAP_READ | Usages::COPY_DST)?;
        self.submit(|encoder| {
            record(encoder, &staging);
            encoder.copy_buffer_to_buffer(&self.row_fault, 0, &staging, size, FAULT_BYTES);
        })?;
        let (sender, mapped) = futures_channel::oneshot::channel();
        let notify = move |result| _ = sender.send(result);
        self.catch(size, || staging.map_async(wgpu::MapMode::Read, .., notify))?;
        self.wait()?;
        let mapped = mapped.await;
        self.errors.settle().await?;
        if !matches!(mapped, Ok(Ok(()))) {
            return Err(self.errors.lose("its memory can no longer be read"));
        }
        let view = staging.get_mapped_range(..).map_err(driver_error)?;
        let (bytes, fault) = view.split_at(size as usize);
        // It is cleared only now, so that a wait which is dropped halfway loses no fault.
        if fault.iter().any(|&byte| byte != 0) {
            self.submit(|encoder| encoder.clear_buffer(&self.row_fault, 0, None))?;
            self.fetched_fault.store(true, Relaxed);
        }
        let value = receive(bytes);
        drop(view);
        // A browser would otherwise keep it until it collects garbage.
        staging.destroy();
        Ok(value)
    }

    /// Drives the callbacks of all submitted work. A browser does that by itself.
    pub(super) fn wait(&self) -> Result<()> {
        // wgpu panics if the driver reports a lost device here.
        let poll =
            std::panic::AssertUnwindSafe(|| self.device.poll(wgpu::PollType::wait_indefinitely()));
        match std::panic::catch_unwind(poll) {
            Ok(status) => status.map(drop).map_err(driver_error),
            Err(_) => Err(self.errors.lose("waiting for it failed")),
        }
    }

    fn staging_bytes(&self) -> u64 {
        STAGING_BYTES.min(self.info.largest_buffer)
    }
}

fn copy_bytes<'m>(from: (&Buffer<'m>, u64), to: (&Buffer<'m>, u64), len: u64) -> Result<()> {
    let view = |(buffer, offset): (&Buffer<'m>, u64)| {
        Tensor::new(buffer.clone(), Layout::strided(DType::U8, &[len], &[1], offset)?)
    };
    to.0.device.run(&Cpy::new(&view(from)?, &view(to)?))
}
