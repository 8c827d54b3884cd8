//! Running a case on a device, through the library's public interface.

use std::fmt;
use std::str::FromStr;

use super::case::Named;
use super::{Bytes, Case, OpName};
use crate::error::{Error, parse_name};
use crate::{Buffer, Device};

/// Zero strides let a few bytes stand for any amount of work. So a tensor has at most two elements
/// for each byte of its case, which is more than any dtype packs, and this many besides.
const SPARE_ELEMENTS: u64 = 1 << 20;

/// Which of the library's entry points launches a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launch {
    /// [`Device::run`].
    Direct,
    /// [`Prepared::run`](crate::Prepared::run).
    Prepared,
    /// [`Bound::launch`](crate::Bound::launch).
    Bound,
}

impl Launch {
    pub const ALL: [Self; 3] = [Self::Direct, Self::Prepared, Self::Bound];
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Prepared => "prepared",
            Self::Bound => "bound",
        })
    }
}

impl FromStr for Launch {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        parse_name("entry point", &Self::ALL, name)
    }
}

/// Why a case's operation didn't run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Stop {
    /// The library's own checks turned the arguments down, as they do on every back end.
    #[error("refused: {0}")]
    Refused(Error),
    /// The case is malformed or too large, or the device failed.
    #[error("could not run: {0}")]
    Broken(String),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Broken(error.to_string())
    }
}

/// The state of a device after a case.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub refusal: Option<Error>,
    pub buffers: Named<Bytes>,
    pub row_fault: bool,
    /// [`Bound::kernels`](crate::Bound::kernels), after [`Launch::Bound`].
    pub kernels: Vec<String>,
}

impl Case {
    /// Cases take turns at the entry points. The name decides, so a saved case replays alike.
    pub fn usual_launch(&self) -> Launch {
        Launch::ALL[self.name.bytes().map(usize::from).sum::<usize>() % Launch::ALL.len()]
    }

    /// The kernels that `device` would launch, with no upload and no compile.
    pub fn kernels(&self, device: &Device) -> Result<Vec<String>, Stop> {
        self.check_form().map_err(Stop::Broken)?;
        let sizes = self.buffers.iter().map(|(name, bytes)| (name.clone(), bytes.0.len() as u64));
        let placeholders = sizes.map(|(name, len)| (name, device.placeholder(len))).collect();
        self.launch(device, &placeholders, None)
    }

    /// Uploads the buffers, launches the operation and reads everything back. The row fault
    /// belongs to `device`, so nothing else may run there meanwhile.
    pub async fn execute(&self, device: &Device, launch: Launch) -> Result<Outcome, Stop> {
        self.check_form().map_err(Stop::Broken)?;
        let mut uploaded = Named::new();
        for (name, bytes) in &self.buffers {
            uploaded.insert(name.clone(), device.upload(&bytes.0)?);
        }
        let launched = self.launch(device, &uploaded, Some(launch));
        let row_fault = device.take_row_fault_async().await?;
        let (refusal, kernels) = match launched {
            Ok(kernels) => (None, kernels),
            Err(Stop::Refused(error)) => (Some(error), Vec::new()),
            Err(broken) => return Err(broken),
        };
        let mut buffers = Named::new();
        for (name, buffer) in uploaded {
            buffers.insert(name, Bytes(buffer.read_async(0, buffer.len()).await?));
        }
        Ok(Outcome { refusal, buffers, row_fault, kernels })
    }

    /// What a list of slots or pages stands for, which no one tensor's size bounds.
    fn elements_listed(&self) -> u64 {
        let (list, cache, first_axis) = match self.op {
            OpName::Shift => ("rows", "cache", 2),
            _ if self.tensors.contains_key("from_pages") => ("from_pages", "src", 1),
            _ => ("from", "src", 2),
        };
        let Some(list) = self.tensors.get(list) else { return 0 };
        let sizes = self.tensors[cache].sizes();
        sizes[first_axis..].iter().fold(list.len(), |n, &size| n.saturating_mul(size)) as u64
    }

    /// Gives the kernels that it is known to launch. With no `launch`, it only plans.
    fn launch(
        &self,
        device: &Device,
        buffers: &Named<Buffer<'static>>,
        launch: Option<Launch>,
    ) -> Result<Vec<String>, Stop> {
        let rope = self.rope.as_ref().map(|spec| {
            let rope = spec.to_rope().map_err(Stop::Refused)?;
            // A rotation that the reference takes is valid, so any other error is the device's.
            device.rope(&rope).map_err(|error| match Device::reference().rope(&rope) {
                Ok(_) => Stop::from(error),
                Err(_) => Stop::Refused(error),
            })
        });
        let op =
            self.call_on(buffers, rope.transpose()?.as_ref(), device).map_err(Stop::Refused)?;
        self.check_size(buffers)?;
        let mut kernels = Vec::new();
        match launch {
            Some(Launch::Direct) => device.run(&op)?,
            Some(Launch::Prepared) => device.prepare(&op)?.run(&op)?,
            Some(Launch::Bound) => {
                let bound = device.prepare(&op)?.bind(&op)?;
                bound.launch()?;
                kernels = bound.kernels();
            }
            None => device.with_planned_scratch(&op.call(), |call| {
                device.engine().check(call, &mut |kernel| kernels.push(kernel.to_string()))
            })?,
        }
        Ok(kernels)
    }

    fn check_size(&self, buffers: &Named<Buffer<'static>>) -> crate::Result<()> {
        let layouts = self.tensors.values().filter_map(|tensor| tensor.layout().ok());
        let requested = layouts.map(|layout| layout.len()).fold(self.elements_listed(), u64::max);
        let limit = SPARE_ELEMENTS + 2 * buffers.values().map(Buffer::len).sum::<u64>();
        Error::check_limit("the element count of a case's tensor", requested, limit)
    }
}
