//! Memory in which one launch of a call leaves results for the next.
//!
//! Launches on one [`Timeline`] run one after another, so they can all use the same area. A call
//! borrows it while it launches, which keeps out another thread that launches on that stream too.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Device;
use crate::backend::{StreamId, Timeline};
use crate::error::Result;
use crate::format::DType;
use crate::op::{Call, Op, Role, STAGING_BYTES};
use crate::tensor::{Buffer, Layout, Storage, Tensor};

/// So many areas stay with their streams. Streams can come and go without end, so a call that uses a
/// later area places a fence behind itself, after which any stream may take that area.
const KEPT_AREAS: usize = 16;

/// Areas live as long as their device, since work on a lent stream can be in flight at any time.
#[derive(Default)]
pub(super) struct Scratch(Mutex<Vec<Area>>);

struct Area {
    address: u64,
    len: u64,
    storage: Storage<'static>,
    owner: Option<Timeline>,
    /// A graph that was captured with the area holds a clone of this.
    graphs: Arc<()>,
    is_borrowed: bool,
    /// Whether the fence of its number lies behind its last use.
    is_fenced: bool,
}

impl Area {
    fn is_spare(&self, has_passed_fence: impl FnOnce() -> bool) -> bool {
        let has_ended = |owner: Timeline| match owner.capture {
            Some(_) => Arc::strong_count(&self.graphs) == 1,
            None => self.is_fenced && has_passed_fence(),
        };
        !self.is_borrowed && self.owner.is_none_or(has_ended)
    }
}

impl Scratch {
    fn areas(&self) -> MutexGuard<'_, Vec<Area>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// An area while a call launches with it.
pub(super) struct Borrowed {
    /// Tells one area of a device from another.
    pub id: usize,
    pub tensor: Tensor<'static>,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let (device, id) = (self.tensor.buffer().device(), self.id);
        let area = &mut device.0.scratch.areas()[id];
        let needs_fence = |owner: &Timeline| id >= KEPT_AREAS && owner.capture.is_none();
        let place = |owner: Timeline| device.engine().place_fence(id, owner.stream);
        area.is_fenced = area.owner.filter(needs_fence).is_some_and(place);
        area.is_borrowed = false;
    }
}

impl Device {
    #[inline]
    pub(super) fn scratch_bytes(&self, op: &Op) -> u64 {
        op.staging_bytes().max(self.engine().scratch_bytes(op))
    }

    /// Gives `launch` the call with the scratch that it needs on `stream`, if it needs any.
    #[inline]
    pub(super) fn with_scratch<'m, T>(
        &self,
        stream: StreamId,
        call: &Call<'_, 'm>,
        launch: impl FnOnce(&Call<'_, 'm>, Option<usize>) -> Result<T>,
    ) -> Result<T> {
        match self.scratch_bytes(&call.op) {
            0 => launch(call, None),
            len => {
                let area = self.borrow_scratch(stream, len)?;
                launch(&with_operand(call, &area.tensor), Some(area.id))
            }
        }
    }

    /// The same for planning and compiling, with a placeholder.
    pub(crate) fn with_planned_scratch<'m, T>(
        &self,
        call: &Call<'_, 'm>,
        plan: impl FnOnce(&Call<'_, 'm>) -> Result<T>,
    ) -> Result<T> {
        match self.scratch_bytes(&call.op) {
            0 => plan(call),
            len => plan(&with_operand(call, &as_bytes(self.placeholder(len))?)),
        }
    }

    /// Allocates ahead, so that the first few streams that run `call` don't have to.
    pub(super) fn reserve_scratch(&self, call: &Call<'_, '_>) -> Result<()> {
        // Later calls can stage longer lists than the prepared one.
        let staging = if call.op.staging_bytes() > 0 { STAGING_BYTES } else { 0 };
        let len = self.scratch_bytes(&call.op).max(staging.min(self.info().largest_buffer));
        let mut areas = self.0.scratch.areas();
        let wanted = if len == 0 { 0 } else { self.engine().expected_timelines() };
        for _ in areas.iter().filter(|area| area.len >= len).count()..wanted {
            areas.push(self.new_area(len)?);
        }
        Ok(())
    }

    pub(super) fn borrow_scratch(&self, stream: StreamId, len: u64) -> Result<Borrowed> {
        let (timeline, mut areas) = (self.engine().timeline(stream)?, self.0.scratch.areas());
        let is_own = |area: &Area| area.owner == Some(timeline) && !area.is_borrowed;
        let id = match areas.iter().position(|area| area.len >= len && is_own(area)) {
            Some(id) => id,
            None => self.claim_area(&mut areas, timeline, len)?,
        };
        let Area { address, len, ref storage, .. } = areas[id];
        let (device, storage) = (self.clone(), storage.clone());
        let tensor = as_bytes(Buffer { device, address, len, writable: true, storage })?;
        areas[id].is_borrowed = true;
        Ok(Borrowed { id, tensor })
    }

    fn claim_area(&self, areas: &mut Vec<Area>, timeline: Timeline, len: u64) -> Result<usize> {
        let is_spare = |id: usize| areas[id].is_spare(|| self.engine().has_passed(id));
        let spare = (0..areas.len()).find(|&id| areas[id].len >= len && is_spare(id));
        if spare.is_none() {
            areas.push(self.new_area(len)?);
        }
        let id = spare.unwrap_or(areas.len() - 1);
        if timeline.capture.is_some() {
            self.engine().give_to_graph(timeline.stream, Arc::clone(&areas[id].graphs))?;
        }
        areas[id].owner = Some(timeline);
        Ok(id)
    }

    /// Sizes double, so that the areas that a stream has outgrown add up to less than its last.
    fn new_area(&self, len: u64) -> Result<Area> {
        let len = len.next_power_of_two().min(self.info().largest_buffer).max(len);
        self.check_buffer_size(len)?;
        let (address, storage) = self.engine().allocate_scratch(len)?;
        let (graphs, is_borrowed, is_fenced) = (Arc::default(), false, false);
        Ok(Area { address, len, storage, owner: None, graphs, is_borrowed, is_fenced })
    }
}

fn as_bytes(buffer: Buffer<'static>) -> Result<Tensor<'static>> {
    let layout = Layout::contiguous(DType::U8, &[buffer.len()])?;
    Ok(Tensor::fitting(buffer, layout))
}

pub(super) fn with_operand<'t, 'm>(call: &Call<'t, 'm>, scratch: &'t Tensor<'m>) -> Call<'t, 'm> {
    let mut call = Call { op: call.op.clone(), memory: call.memory };
    call.op.place_scratch(scratch.address());
    call.memory.tensors[Role::Scratch as usize] = Some(scratch);
    call
}
