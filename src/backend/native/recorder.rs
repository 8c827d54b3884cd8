//! A driver with no device behind it, which notes what it is asked to do.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use pollster::block_on;

use super::{Driver, Native};
use crate::backend::StreamId;
use crate::conformance::{self, Recipe};
use crate::error::Result;
use crate::plan::native::{Kernel, Launch, Target};
use crate::{Backend, Device, DeviceInfo};

#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "noting a launch must not allocate")]
pub(crate) enum Event {
    Memory,
    Transfer,
    Wait,
    Load,
    Launch(StreamId, Kernel),
}

pub(crate) struct Recorder {
    info: DeviceInfo,
    next_address: Mutex<u64>,
    events: Mutex<Vec<Event>>,
    row_fault: AtomicU32,
    /// Whether its fences are still to be passed.
    pub is_busy: AtomicBool,
}

impl Recorder {
    /// A device whose memory reads as zeros, and which small cases fill.
    pub fn open() -> (Device, Arc<Self>) {
        let info =
            DeviceInfo { backend: Backend::Cuda, ..crate::Device::reference().info().clone() };
        let events = Mutex::new(Vec::with_capacity(1024));
        let (next_address, row_fault) = (Mutex::new(256), AtomicU32::new(0));
        let recorder = Self { info, next_address, events, row_fault, is_busy: false.into() };
        let device = Device::new(Native::open(recorder));
        let recorder = Arc::clone(&device.engine_as::<Native<Self>>(Backend::Cuda).unwrap().driver);
        (device, recorder)
    }

    pub fn events(&self) -> MutexGuard<'_, Vec<Event>> {
        self.events.lock().unwrap()
    }

    /// The kernels launched since the last call.
    pub fn take_kernels(&self) -> Vec<Kernel> {
        let launched =
            |event| if let Event::Launch(_, kernel) = event { Some(kernel) } else { None };
        self.events().drain(..).filter_map(launched).collect()
    }

    fn note(&self, event: Event) -> Result<()> {
        self.events().push(event);
        Ok(())
    }
}

/// Each of the generated suite's cases, with the kernels that it launches through each entry point.
pub(crate) fn suite_kernels<const N: usize>(
    entries: [conformance::Launch; N],
) -> impl Iterator<Item = (Recipe, [Vec<Kernel>; N])> {
    let (device, recorder) = Recorder::open();
    conformance::suite(0).into_iter().map(move |recipe| {
        let case = recipe.draft();
        let kernels = entries.map(|entry| {
            block_on(case.execute(&device, entry)).unwrap();
            recorder.take_kernels()
        });
        (recipe, kernels)
    })
}

impl Driver for Recorder {
    type Function = ();

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> Target {
        Target { resident_threads: 512, ..Target::H100 }
    }

    fn row_fault(&self) -> &AtomicU32 {
        &self.row_fault
    }

    fn allocate(&self, len: u64) -> Result<u64> {
        let mut next = self.next_address.lock().unwrap();
        let address = *next;
        *next += len.next_multiple_of(256);
        self.note(Event::Memory).map(|()| address)
    }

    fn free(&self, _: u64) {
        self.events().push(Event::Memory);
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.enqueue_write(address, bytes).and_then(|()| self.note(Event::Wait))
    }

    fn enqueue_write(&self, _: u64, _: &[u8]) -> Result<()> {
        self.note(Event::Transfer)
    }

    fn read(&self, _: u64, _: &mut [u8]) -> Result<()> {
        self.note(Event::Transfer)
    }

    fn synchronize(&self, _: StreamId) -> Result<()> {
        self.note(Event::Wait)
    }

    fn place_fence(&self, _: usize, _: StreamId) -> bool {
        true
    }

    fn has_passed(&self, _: usize) -> bool {
        !self.is_busy.load(Relaxed)
    }

    fn load(&self, _: &Kernel) -> Result<()> {
        self.note(Event::Load)
    }

    fn launch(&self, stream: StreamId, (): (), launch: &Launch) -> Result<()> {
        let limit = if matches!(launch.kernel, Kernel::TensorAttention(_)) { 227 } else { 48 };
        assert!(launch.groups > 0 && launch.kernel.shared_bytes(32) <= limit << 10, "{launch:?}");
        self.note(Event::Launch(stream, launch.kernel))
    }
}
