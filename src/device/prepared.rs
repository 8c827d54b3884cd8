//! Prepare once, run many times.

use std::fmt;
use std::sync::Arc;

use super::scratch::with_operand;
use super::{Checked, Device, Fallback, Stream, require_memory};
use crate::backend::{Launches, Program, StreamId};
use crate::error::{Error, Result};
use crate::op::{Call, Op, Operation, Signature};

/// The compiled kernels for one kind of operation, from [`Device::prepare`].
///
/// Preparing fixes the operation, which operands it has, their dtypes, the stages and the head
/// size. Token counts, offsets, strides, buffers and the [`RopeTable`](crate::RopeTable) may change from call to
/// call, and nothing is compiled again. A call that differs from the prepared one in its
/// alignment, head counts or rotated elements can run on a slower, general kernel, as
/// [`fallback`](Self::fallback) tells.
pub struct Prepared {
    device: Device,
    signature: Signature,
    program: Arc<dyn Program>,
}

impl Prepared {
    pub(super) fn new(device: &Device, call: &Call<'_, '_>) -> Result<Self> {
        let prepare = |call: &Call<'_, '_>| Arc::clone(&device.0.engine).prepare(call);
        let program = device.with_planned_scratch(call, prepare)?.into();
        device.reserve_scratch(call)?;
        Ok(Self { device: device.clone(), signature: Signature::of(call), program })
    }

    /// Checks `op` and launches it. On CUDA that allocates, uploads and waits for nothing.
    pub fn run<'m>(&self, op: &impl Operation<'m>) -> Result<()> {
        self.launch(StreamId::Own, op)
    }

    /// [`run`](Self::run), on any stream of the device. A new one needs no preparing either.
    pub fn run_on<'m>(&self, stream: &Stream, op: &impl Operation<'m>) -> Result<()> {
        self.launch(stream.id_on(&self.device)?, op)
    }

    fn launch<'m>(&self, stream: StreamId, op: &impl Operation<'m>) -> Result<()> {
        // By reference, since a call is large and `?` would copy it.
        match &op.validate(&self.device) {
            Ok(call) => {
                self.admit(call)?;
                self.device.with_scratch(stream, call, |call, _| self.program.run(stream, call))
            }
            Err(error) => Err(error.clone()),
        }
    }

    /// Checks and plans `op` now, which leaves only the launch for later.
    pub fn bind<'m>(&self, op: &impl Operation<'m>) -> Result<Bound<'m>> {
        let call = op.validate(&self.device)?;
        self.admit(&call)?;
        self.device.with_scratch(StreamId::Own, &call, |call, scratch| {
            Ok(Bound {
                launches: self.program.bind(call)?,
                checked: Checked::new(&self.device, call),
                program: Arc::clone(&self.program),
                whole: None,
                scratch,
            })
        })
    }

    /// Why `op` would run on a general kernel, or `None` if it gets a tuned one. Nothing is launched
    /// or compiled, and operands may be placeholders.
    pub fn fallback<'m>(&self, op: &impl Operation<'m>) -> Result<Option<Fallback>> {
        let call = op.validate(&self.device)?;
        self.signature.admit(&call)?;
        self.device.with_planned_scratch(&call, |call| Fallback::of(&*self.program, call))
    }

    fn admit(&self, call: &Call<'_, '_>) -> Result<()> {
        require_memory(call)?;
        self.signature.admit(call)
    }
}

/// One call with its memory, ready to launch any number of times. It keeps its operands alive.
///
/// Positions, row indices and data are read on the device, so each launch sees their latest values.
pub struct Bound<'m> {
    pub(crate) launches: Box<dyn Launches>,
    checked: Checked<'m>,
    program: Arc<dyn Program>,
    /// The call as it was bound, once `checked` has been cut to fewer tokens.
    whole: Option<Box<Op>>,
    /// The area of scratch memory that `launches` use.
    scratch: Option<usize>,
}

impl<'m> Bound<'m> {
    /// Launches the call without waiting for it.
    pub fn launch(&self) -> Result<()> {
        self.launch_in(StreamId::Own)
    }

    /// [`launch`](Self::launch), on any stream of the device.
    pub fn launch_on(&self, stream: &Stream) -> Result<()> {
        self.launch_in(stream.id_on(self.device())?)
    }

    fn launch_in(&self, stream: StreamId) -> Result<()> {
        let Some(planned) = self.scratch else { return self.launches.launch(stream, self) };
        let len = self.device().scratch_bytes(&self.checked.op);
        let area = self.device().borrow_scratch(stream, len)?;
        if area.id == planned {
            self.launches.launch(stream, self)
        } else {
            self.program.run(stream, &with_operand(&self.call(), &area.tensor))
        }
    }

    /// Makes later launches take only the first `tokens` of each batch, up to as many as were bound.
    ///
    /// An engine binds each layer once, for its largest step, and calls this in every step. It
    /// counts the pairs of a [`MoveKv`](crate::MoveKv) and the listed slots of a
    /// [`Shift`](crate::Shift). An operation with neither positions nor indices has no tokens, and
    /// nor has the shift of a whole cache. What was launched or recorded before keeps its count.
    ///
    /// On wgpu the first call compiles kernels that take their count at launch, and later ones create
    /// and upload nothing. Other back ends plan the call again, and compile nothing.
    ///
    /// ```
    /// use kvrope::{DType, Device, SetRows};
    ///
    /// let device = Device::cpu();
    /// let (src, rows) = (device.tensor(&[1.0_f32, 2.0, 3.0], &[3, 1])?, device.tensor(&[2, 0, 1], &[3])?);
    /// let cache = device.zeros(DType::F32, &[3, 1])?;
    /// let op = SetRows::new(&src, &rows, &cache);
    /// let mut call = device.prepare(&op)?.bind(&op)?;
    /// call.set_tokens(2)?;
    /// call.launch()?;
    /// assert_eq!(cache.to_vec::<f32>()?, [2.0, 0.0, 1.0]);
    /// # Ok::<(), kvrope::Error>(())
    /// ```
    pub fn set_tokens(&mut self, tokens: u64) -> Result<()> {
        let mut call = self.checked.call();
        call.op.clone_from(self.whole.get_or_insert_with(|| self.checked.op.clone()));
        let missing = Error::Missing { given: "set_tokens", missing: "rows" };
        Error::check_limit("the number of tokens", tokens, call.op.tokens().ok_or(missing)?)?;
        let is_set = self.launches.set_tokens(&self.checked.device, &call, tokens)?;
        call.op = call.op.with_tokens(tokens);
        if !is_set {
            self.launches = self.program.bind(&call)?;
        }
        *self.checked.op = call.op;
        Ok(())
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.checked.device
    }

    /// What [`Prepared::fallback`] says of this call.
    pub fn fallback(&self) -> Result<Option<Fallback>> {
        Fallback::of(&*self.program, &self.call())
    }

    /// A description of each launch. For tests; not stable.
    #[doc(hidden)]
    pub fn kernels(&self) -> Vec<String> {
        self.launches.kernels()
    }

    pub(crate) fn call(&self) -> Call<'_, 'm> {
        self.checked.call()
    }
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepared").field("device", &self.device).finish_non_exhaustive()
    }
}

impl fmt::Debug for Bound<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bound").field("device", self.device()).finish_non_exhaustive()
    }
}
