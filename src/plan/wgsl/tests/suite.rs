//! What the planner makes of the generated suite.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock, Mutex};

use pollster::block_on;

use crate::backend::{Engine, Pending, Program, StreamId, ready};
use crate::conformance::{self, Launch};
use crate::op::{Call, Memory, Op};
use crate::plan::wgsl::{self, Family, Kernel, Limits};
use crate::tensor::Storage;
use crate::{
    Backend, Buffer, Cache, DType, Device, DeviceInfo, Formats, Result, Rope, RopeMode, Tensor,
};

/// What the planner made of one call.
struct Planned {
    direct: Vec<Kernel>,
    prepared: Vec<Kernel>,
    /// The kernels that it runs on once it is prepared.
    bound: Vec<Kernel>,
    /// A move has a second one for its scales.
    passes: usize,
}

/// A device with no memory behind it, which plans calls and runs none.
struct DryRun {
    info: DeviceInfo,
    /// Each buffer's identity, by its address.
    buffers: Mutex<HashMap<u64, Arc<()>>>,
    planned: Mutex<Option<Planned>>,
}

impl Engine for DryRun {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, _: u64) -> Result<(u64, Storage<'static>)> {
        let mut buffers = self.buffers.lock().unwrap();
        let address = (buffers.len() as u64) << 32;
        buffers.insert(address, Arc::new(()));
        Ok((address, Storage::Pointer(None)))
    }

    fn write(&self, _: &Buffer<'_>, _: u64, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn read<'a>(&'a self, _: &'a Buffer<'_>, _: u64, _: u64) -> Pending<'a, Vec<u8>> {
        ready(Ok(Vec::new()))
    }

    fn synchronize(&self, _: StreamId) -> Pending<'_, ()> {
        ready(Ok(()))
    }

    fn take_row_fault(&self) -> bool {
        false
    }

    fn scratch_bytes(&self, op: &Op) -> u64 {
        wgsl::scratch_bytes(op, &Limits::WEBGPU)
    }

    fn run(&self, _: StreamId, call: &Call<'_, '_>) -> Result<()> {
        // Pointers all share one address space, and wgpu's buffers don't.
        let apart = call.memory.tensors.map(|tensor| {
            let (buffer, layout) = tensor.map(|tensor| (tensor.buffer(), *tensor.layout()))?;
            let storage =
                Storage::Placeholder(Arc::clone(&self.buffers.lock().unwrap()[&buffer.address]));
            Some(Tensor::new(Buffer { storage, ..buffer.clone() }, layout).unwrap())
        });
        let tensors = apart.each_ref().map(Option::as_ref);
        let call = &Call { op: call.op.clone(), memory: Memory { tensors, ..call.memory } };
        let prepared = wgsl::kernels_to_prepare(call, &Limits::WEBGPU)?;
        let [direct, bound] = [None, Some(&prepared[..])].map(|kernels| {
            let dispatches = wgsl::plan(call, &Limits::WEBGPU, kernels).unwrap();
            dispatches.into_iter().map(|dispatch| dispatch.kernel).collect()
        });
        let passes = call.op.passes().len();
        *self.planned.lock().unwrap() = Some(Planned { direct, prepared, bound, passes });
        Ok(())
    }

    fn prepare(self: Arc<Self>, _: &Call<'_, '_>) -> Result<Box<dyn Program>> {
        unreachable!("`run` prepares too")
    }

    fn kernel_count(&self) -> usize {
        0
    }
}

fn dry_run() -> (Arc<DryRun>, Device) {
    let engine = Arc::new(DryRun {
        info: DeviceInfo { backend: Backend::Wgpu, ..Device::reference().info().clone() },
        buffers: Mutex::default(),
        planned: Mutex::default(),
    });
    (Arc::clone(&engine), Device::new(engine))
}

/// Each valid case of the generated suite, by name, on WebGPU's default limits.
static SUITE: LazyLock<Vec<(String, Planned)>> = LazyLock::new(|| {
    let (engine, device) = dry_run();
    let plan = |recipe: conformance::Recipe| {
        let case = recipe.draft();
        block_on(case.execute(&device, Launch::Direct)).unwrap();
        Some((case.name, engine.planned.lock().unwrap().take()?))
    };
    conformance::suite(0).into_iter().filter_map(plan).collect()
});

pub(super) fn kernels() -> impl Iterator<Item = &'static Kernel> {
    let mut seen = HashSet::new();
    SUITE.iter().flat_map(|(_, planned)| &planned.prepared).filter(move |&k| seen.insert(k))
}

/// Gives the kernels of each call on a balanced and exact cache, which no case can describe.
pub(super) fn remedy_kernels() -> Result<Vec<Kernel>> {
    let (engine, device) = dry_run();
    let mut kernels = Vec::new();
    let mut keep = |()| kernels.extend(engine.planned.lock().unwrap().take().unwrap().prepared);
    let table = device.rope(&Rope::new(RopeMode::Neox, 64, 1e4))?;
    let heads = || device.zeros(DType::F32, &[8, 2, 64]);
    let (k, v, slots) = (heads()?, heads()?, device.zeros(DType::I32, &[8])?);
    let formats = "q4_0+hadamard=32+balanced+exact".parse::<Formats>()?;
    let cache = Cache::zeros(&device, formats, [1, 8, 2, 64])?;
    keep(device.run(&cache.append(&k, &v, &slots)?)?);
    keep(device.run(&cache.attend(&k, &v)?)?);
    keep(device.run(&cache.read_slots(&slots, &k, &v)?)?);
    keep(device.run(&cache.shift(&slots, &table))?);
    keep(device.run(&cache.shift(&slots, &table).rows(&slots))?);
    for call in cache.move_slots(&slots, &slots).calls() {
        keep(device.run(&call)?);
    }
    Ok(kernels)
}

#[test]
fn a_prepared_call_keeps_its_kernels() {
    for (name, Planned { direct, bound, .. }) in SUITE.iter().filter(|(_, p)| p.direct.len() == 1) {
        assert!(direct == bound, "{name} runs on {} once prepared, not {}", bound[0], direct[0]);
    }
}

#[test]
fn a_fused_call_is_one_dispatch_where_its_bindings_fit() {
    let is_fused = |name: &str| {
        ["rope", "append_kv", "shift", "read_kv", "move_kv"].iter().any(|op| name.starts_with(op))
    };
    let mut whole_layers = 0;
    for (name, Planned { direct, passes, .. }) in SUITE.iter().filter(|(name, _)| is_fused(name)) {
        // The table can be a uniform, and the lanes of one call share two index operands.
        let bindings: usize = direct.iter().map(|kernel| kernel.bindings.kinds.len()).sum();
        assert!(
            direct.len() <= *passes || bindings >= 8,
            "{name} takes {} dispatches",
            direct.len()
        );
        if let [Kernel { family: Family::Heads(shape), .. }] = &direct[..] {
            whole_layers += usize::from(shape.lanes.iter().all(Option::is_some));
        }
    }
    assert!(whole_layers >= 20, "only {whole_layers} calls with Q, K and V are one dispatch");
}
