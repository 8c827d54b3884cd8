//! Binding planned dispatches to allocation, and recording them.

use std::any::Any;
use std::num::NonZeroU64;
use std::sync::Arc;

use super::Gpu;
use super::counted::Counted;
use super::memory::{Allocation, PADDING};
use super::pipelines::Pipeline;
use crate::backend::{Kernels, Launches, Program, StreamId};
use crate::error::{Error, Result};
use crate::op::Call;
use crate::plan::wgsl::{
    self, Dispatch, FAULT_BINDING, FIRST_OPERAND_BINDING, Family, Kernel, PARAMS_BINDING,
    TABLE_BINDING,
};
use crate::{Backend, Bound, Device};

/// The dispatches of one call. Each owns its parameters, so any number can share a submission.
pub(crate) struct Recording {
    fixed: Vec<(Step, [u32; 2])>,
    /// Replaces `fixed` once the number of tokens is set.
    counted: Option<Counted>,
}

/// A dispatch, but for its grid.
pub(super) struct Step {
    pipeline: Arc<Pipeline>,
    bind_group: wgpu::BindGroup,
}

impl Recording {
    pub fn of<'a>(bound: &'a Bound<'_>) -> Result<&'a Self> {
        let (launches, found): (&dyn Any, _) = (&*bound.launches, bound.device().backend());
        launches.downcast_ref().ok_or(Error::WrongBackend { expected: Backend::Wgpu, found })
    }

    fn steps(&self) -> impl Iterator<Item = (&Step, [u32; 2])> {
        let fixed = self.fixed.iter().map(|(step, grid)| (step, *grid));
        fixed.chain(self.counted.iter().flat_map(Counted::steps))
    }

    pub fn record(&self, encoder: &mut wgpu::CommandEncoder) {
        let descriptor =
            wgpu::ComputePassDescriptor { label: Some("kvrope"), timestamp_writes: None };
        self.record_in_pass(&mut encoder.begin_compute_pass(&descriptor));
    }

    pub fn record_in_pass(&self, pass: &mut wgpu::ComputePass<'_>) {
        for (Step { pipeline, bind_group }, grid) in self.steps() {
            pass.set_pipeline(&pipeline.pipeline);
            pass.set_bind_group(0, bind_group, &[]);
            pass.dispatch_workgroups(grid[0], grid[1], 1);
        }
    }

    pub(super) fn submit(&self, gpu: &Gpu) -> Result<()> {
        if self.steps().next().is_none() {
            Ok(())
        } else {
            gpu.submit(|encoder| self.record(encoder))
        }
    }
}

impl Launches for Recording {
    fn launch(&self, _: StreamId, bound: &Bound<'_>) -> Result<()> {
        self.submit(Gpu::of(bound.device())?)
    }

    fn set_tokens(&mut self, device: &Device, whole: &Call<'_, '_>, tokens: u64) -> Result<bool> {
        if self.counted.is_none() {
            self.counted = Counted::new(Gpu::of(device)?, whole)?;
        }
        let Some(counted) = &mut self.counted else { return Ok(false) };
        counted.tokens = tokens;
        self.fixed.clear();
        Ok(true)
    }

    fn kernels(&self) -> Vec<String> {
        self.steps().map(|(step, _)| step.pipeline.name.clone()).collect()
    }
}

/// Kernels that are in the device's cache, which never drops one.
pub(super) struct Compiled {
    gpu: Arc<Gpu>,
    kernels: Vec<Kernel>,
}

impl Compiled {
    pub fn new(gpu: Arc<Gpu>, call: &Call<'_, '_>) -> Result<Self> {
        let kernels = wgsl::kernels_to_prepare(call, &gpu.limits)?;
        let fits = |kernel: &&Kernel| kernel.storage_bindings() <= gpu.limits.storage_bindings;
        kernels.iter().filter(fits).try_for_each(|kernel| gpu.pipeline(kernel).map(drop))?;
        Ok(Self { gpu, kernels })
    }
}

impl Program for Compiled {
    fn run(&self, _: StreamId, call: &Call<'_, '_>) -> Result<()> {
        self.gpu.bind(call, Some(&self.kernels))?.submit(&self.gpu)
    }

    fn bind(&self, call: &Call<'_, '_>) -> Result<Box<dyn Launches>> {
        Ok(Box::new(self.gpu.bind(call, Some(&self.kernels))?))
    }

    fn is_general(&self, call: &Call<'_, '_>, among: Kernels) -> Result<bool> {
        let prepared = (among == Kernels::Prepared).then_some(&self.kernels[..]);
        let groups = |dispatch: &&Dispatch| dispatch.grid.map(u64::from).iter().product::<u64>();
        let mut dispatches = wgsl::plan(call, &self.gpu.limits, prepared)?;
        // A merge has many workgroups, and little work.
        dispatches.retain(|dispatch| !matches!(dispatch.kernel.family, Family::Merge(_)));
        Ok(dispatches.iter().max_by_key(groups).is_some_and(|largest| largest.kernel.is_general()))
    }
}

impl Gpu {
    pub(super) fn bind(
        &self,
        call: &Call<'_, '_>,
        prepared: Option<&[Kernel]>,
    ) -> Result<Recording> {
        let dispatches = wgsl::plan(call, &self.limits, prepared)?;
        let steps =
            dispatches.iter().map(|dispatch| Ok((self.step(call, dispatch)?, dispatch.grid)));
        Ok(Recording { fixed: steps.collect::<Result<_>>()?, counted: None })
    }

    pub(super) fn step(&self, call: &Call<'_, '_>, dispatch: &Dispatch) -> Result<Step> {
        let Dispatch { kernel, spans, params, .. } = dispatch;
        let pipeline = self.pipeline(kernel)?;
        let usage = wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST;
        let uniforms = self.create_buffer(params.len() as u64, usage)?;

        let mut entries = vec![entry(PARAMS_BINDING, &uniforms, 0, uniforms.size())];
        if let Some(table) = kernel.table().and(call.memory.table) {
            let steps = &Allocation::of(&table.0.steps)?.buffer;
            entries.push(entry(TABLE_BINDING, steps, 0, steps.size()));
        }
        if kernel.has_indices() {
            entries.push(entry(FAULT_BINDING, &self.row_fault, 0, self.row_fault.size()));
        }
        for ((index, span), kind) in (0..).zip(spans).zip(&kernel.bindings.kinds) {
            let binding = FIRST_OPERAND_BINDING + index;
            let used =
                span.as_ref().and_then(|span| Some((span, call.memory.buffer(span.buffer)?)));
            entries.push(match used {
                Some((span, buffer)) => {
                    let allocation = Allocation::of(buffer)?;
                    allocation.check_end(span.bytes.end)?;
                    entry(binding, &allocation.buffer, span.bytes.start, span.len())
                }
                None => {
                    let offset = u64::from(index) * self.limits.binding_alignment;
                    entry(binding, &self.spares[usize::from(kind.writable)], offset, PADDING)
                }
            });
        }
        let descriptor = wgpu::BindGroupDescriptor {
            label: Some(&pipeline.name),
            layout: &pipeline.layout,
            entries: &entries,
        };
        let bind_group = self.catch(uniforms.size(), || {
            self.upload_params(&uniforms, params);
            self.device.create_bind_group(&descriptor)
        })?;
        Ok(Step { pipeline, bind_group })
    }
}

pub(super) fn entry(
    binding: u32,
    buffer: &wgpu::Buffer,
    offset: u64,
    len: u64,
) -> wgpu::BindGroupEntry<'_> {
    let range = wgpu::BufferBinding { buffer, offset, size: NonZeroU64::new(len) };
    wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
}
