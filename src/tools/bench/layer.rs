//! A workload's layers on a device: their buffers, and the calls on them.

use super::cases::SHARED;
use super::data::Data;
use super::workload::{Variant, Workload};
use crate::backend::timing;
use crate::conformance::{Case, Named};
use crate::{
    Buffer, Checked, Cpy, DType, Device, DeviceKind, Layout, Prepared, Result, RopeTable, Tensor,
};

/// Buffers by name. They must outlive the calls that are bound to them.
pub(super) struct Memory(pub Named<Buffer<'static>>);

impl Memory {
    /// These buffers and those of `other`.
    pub fn beside(&self, other: &Self) -> Named<Buffer<'static>> {
        self.0.clone().into_iter().chain(other.0.clone()).collect()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.0.values().for_each(timing::discard);
    }
}

/// What every layer of a workload has in common.
pub(super) struct Layers<'w> {
    device: &'w Device,
    workload: &'w Workload,
    calls: Vec<Case>,
    table: RopeTable,
    /// The bytes of each buffer that the calls name.
    lengths: Named<u64>,
}

impl Workload {
    /// Compiles the kernels that this workload needs on `device`, or says why it can't run there.
    ///
    /// A runner does so itself; calling this first, from several threads, saves it the wait.
    pub fn compile(&self, device: &Device) -> Result<()> {
        let layers = Layers::new(device, self)?;
        if device.info().kind() != DeviceKind::Software {
            return layers.prepare(&layers.placeholders()).map(drop);
        }
        // A software device compiles a kernel only when it first runs.
        let zeros = layers.memory(|_| true, |_, len| device.allocate(len))?;
        let calls = layers.prepare(&zeros.0)?.into_iter().zip(layers.calls(&zeros.0)?);
        calls.into_iter().try_for_each(|(prepared, call)| prepared.run(&call))
    }

    /// The bytes of each buffer that a layer has to itself.
    pub(super) fn footprint(&self) -> Result<Vec<u64>> {
        let own = buffer_lengths(&[self.case()?])?.into_iter().filter(|(name, _)| !is_shared(name));
        Ok(own.map(|(_, len)| len).collect())
    }
}

impl<'w> Layers<'w> {
    pub fn new(device: &'w Device, workload: &'w Workload) -> Result<Self> {
        let (calls, table) = (workload.calls()?, device.rope(&workload.model.rope)?);
        Ok(Self { device, workload, lengths: buffer_lengths(&calls)?, calls, table })
    }

    pub fn placeholders(&self) -> Named<Buffer<'static>> {
        self.lengths
            .iter()
            .map(|(name, &len)| (name.clone(), self.device.placeholder(len)))
            .collect()
    }

    /// The buffers that all layers share, and a function that makes those of one more layer.
    pub fn filled<'a>(
        &'a self,
        data: &'a Data,
    ) -> Result<(Memory, impl Fn() -> Result<Memory> + use<'a>)> {
        let mut patterns = Named::new();
        for (name, bytes) in &data.patterns {
            patterns.insert(name.clone(), Pattern::new(self.device, &bytes.0)?);
        }
        let fill = move |name: &str, len| match patterns.get(name) {
            Some(pattern) => pattern.repeated(len),
            None => self.device.allocate(len),
        };
        Ok((self.memory(is_shared, &fill)?, move || self.memory(|name| !is_shared(name), &fill)))
    }

    fn memory(
        &self,
        is_wanted: fn(&str) -> bool,
        make: impl Fn(&str, u64) -> Result<Buffer<'static>>,
    ) -> Result<Memory> {
        let wanted = self.lengths.iter().filter(|(name, _)| is_wanted(name));
        wanted
            .map(|(name, &len)| Ok((name.clone(), make(name, len)?)))
            .collect::<Result<_>>()
            .map(Memory)
    }

    /// The calls that do one layer's work, in order.
    pub fn calls(&self, buffers: &Named<Buffer<'static>>) -> Result<Vec<Checked<'static>>> {
        self.calls_with(buffers, &self.table)
    }

    pub fn prepare(&self, buffers: &Named<Buffer<'static>>) -> Result<Vec<Prepared>> {
        let model = &self.workload.model;
        let table = match self.workload.is(Variant::Unprepared) {
            true => self.device.rope(&model.rope.clone().dims(model.head_size as u32))?,
            false => self.table.clone(),
        };
        self.calls_with(buffers, &table)?.iter().map(|call| self.device.prepare(call)).collect()
    }

    fn calls_with(
        &self,
        buffers: &Named<Buffer<'static>>,
        table: &RopeTable,
    ) -> Result<Vec<Checked<'static>>> {
        let check =
            |case: &Case| case.call_on(buffers, case.rope.as_ref().map(|_| table), self.device);
        self.calls.iter().map(check).collect()
    }
}

fn is_shared(buffer: &str) -> bool {
    SHARED.contains(&buffer)
}

fn buffer_lengths(calls: &[Case]) -> Result<Named<u64>> {
    let mut lengths = Named::new();
    for tensor in calls.iter().flat_map(|call| call.tensors.values()) {
        let len = lengths.entry(tensor.buffer.clone()).or_default();
        *len = tensor.layout()?.required_bytes().max(*len);
    }
    Ok(lengths)
}

/// Bytes that a device repeats by itself. One that is repeated has whole words.
pub(super) struct Pattern<'a> {
    bytes: &'a [u8],
    on_device: Buffer<'static>,
}

impl<'a> Pattern<'a> {
    pub fn new(device: &Device, bytes: &'a [u8]) -> Result<Self> {
        Ok(Self { bytes, on_device: device.upload(bytes)? })
    }

    /// A buffer of `len` bytes that is full of it.
    pub fn repeated(&self, len: u64) -> Result<Buffer<'static>> {
        let (device, period) = (self.on_device.device(), self.on_device.len());
        if len <= period {
            return device.upload(&self.bytes[..len as usize]);
        }
        let (buffer, shape, rest) =
            (device.allocate(len)?, [len / period, period / 4], len % period);
        let src =
            Tensor::new(self.on_device.clone(), Layout::strided(DType::I32, &shape, &[0, 4], 0)?)?;
        let dst = Tensor::new(buffer.clone(), Layout::contiguous(DType::I32, &shape)?)?;
        device.run(&Cpy::new(&src, &dst))?;
        buffer.write(len - rest, &self.bytes[..rest as usize])?;
        Ok(buffer)
    }
}
