//! The source of a workload's kernels. The planners are pure, so this needs no GPU.

use super::Workload;
use super::layer::Layers;
use crate::op::Call;
use crate::{Backend, Device, Error, Result};

impl Workload {
    /// The text of each kernel that this workload launches, which compiles on its own.
    ///
    /// CUDA's are those of an H100, and wgpu's those of a GPU with WebGPU's default limits.
    pub fn sources(&self, backend: Backend) -> Result<Vec<String>> {
        let cpu = Device::reference();
        let layers = Layers::new(&cpu, self)?;
        let mut distinct = Vec::new();
        for call in layers.calls(&layers.placeholders())? {
            for source in cpu.with_planned_scratch(&call.call(), |call| sources(call, backend))? {
                if !distinct.contains(&source) {
                    distinct.push(source);
                }
            }
        }
        Ok(distinct)
    }
}

#[cfg_attr(
    not(any(feature = "cuda", feature = "wgpu")),
    expect(unused_variables, reason = "such a build has no planner")
)]
fn sources(call: &Call<'_, '_>, backend: Backend) -> Result<Vec<String>> {
    match backend {
        #[cfg(feature = "cuda")]
        Backend::Cuda => {
            use crate::plan::native::{Launch, Target, plan, source};
            let mut sources = Vec::new();
            let add = |launch: &Launch| {
                sources.push(source::expanded(&launch.kernel));
                Ok(())
            };
            plan(&call.op, &Target::H100, |_| true, add).map(|()| sources)
        }
        #[cfg(feature = "wgpu")]
        Backend::Wgpu => {
            use crate::plan::wgsl::{Dialect, Limits, plan, source};
            let dispatches = plan(call, &Limits::WEBGPU, None)?;
            Ok(dispatches
                .iter()
                .map(|dispatch| source(&dispatch.kernel, Dialect::default()))
                .collect())
        }
        _ => {
            let reason = "only cuda and wgpu expand their kernels, and only if they are built in";
            Err(Error::Unavailable { backend, reason: reason.into() })
        }
    }
}
