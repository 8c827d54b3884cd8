//! Running a case on a device, through the library's public interface.

use std::fmt;
use std::str::FromStr;

use super::case::{Named, with};
use super::coding::{DYNAMIC, STATIC};
use super::{AttentionSpec, Bytes, Case, OpName, PositionScale, StageSpec};
use crate::error::{Error, parse_name};
use crate::{
    AppendKv, ApplyRope, Attend, Buffer, Cpy, Device, MoveKv, Operation, ReadKv, RopeSetRows, Set,
    SetRows, Shift, Stages, Tensor,
};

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

    /// The operand `name`, with its quantiser and its scales.
    fn tensor(
        &self,
        name: &str,
        buffers: &Named<Buffer<'static>>,
    ) -> crate::Result<Tensor<'static>> {
        let spec = &self.tensors[name];
        let mut tensor = Tensor::new(buffers[&spec.buffer].clone(), spec.layout()?)?;
        let scales = |suffix: &str| {
            let name = format!("{name}{suffix}");
            self.tensors.contains_key(&name).then(|| self.tensor(&name, buffers)).transpose()
        };
        if let Some(scales) = scales(STATIC)? {
            tensor = tensor.with_static_scales(&scales)?;
        }
        if let Some(scales) = scales(DYNAMIC)? {
            tensor = tensor.with_dynamic_scales(&scales)?;
        }
        match &spec.quantiser {
            Some(quantiser) => tensor.with_quantiser(quantiser.to_quantiser()),
            None => Ok(tensor),
        }
    }

    fn stages_of<'t>(
        &self,
        lane: &str,
        tensors: &'t Named<Tensor<'static>>,
    ) -> Stages<'t, 'static> {
        let StageSpec { layer_norm, norm_weight_offset, norm_after_rope, scale_by_position } =
            self.stages.get(lane).cloned().unwrap_or_default();
        let norm = if layer_norm == Some(true) { Stages::layer_norm } else { Stages::norm };
        let mut stages = with(Stages::new(), self.norm_eps.get(lane).map(|&e| e as f32), norm);
        stages = with(stages, tensors.get(&format!("{lane}_norm")), Stages::norm_weight);
        stages = with(stages, tensors.get(&format!("{lane}_norm_bias")), Stages::norm_bias);
        stages = with(stages, norm_weight_offset.map(|c| c as f32), Stages::norm_weight_offset);
        stages = with(stages, norm_after_rope, Stages::norm_after_rope);
        stages =
            with(stages, scale_by_position, |stages, PositionScale { beta, period, shift }| {
                stages.scale_by_position(beta as f32, period, shift)
            });
        with(stages, self.hadamard.get(lane).copied(), Stages::hadamard)
    }

    fn launch(
        &self,
        device: &Device,
        buffers: &Named<Buffer<'static>>,
        launch: Option<Launch>,
    ) -> Result<Vec<String>, Stop> {
        let mut tensors = Named::new();
        for name in self.tensors.keys() {
            tensors.insert(name.clone(), self.tensor(name, buffers).map_err(Stop::Refused)?);
        }
        let rope = self.rope.as_ref().map(|spec| {
            let rope = spec.to_rope().map_err(Stop::Refused)?;
            // A rotation that the reference takes is valid, so any other error is the device's.
            device.rope(&rope).map_err(|error| match Device::reference().rope(&rope) {
                Ok(_) => Stop::from(error),
                Err(_) => Stop::Refused(error),
            })
        });
        let rope = rope.transpose()?;
        let largest = tensors.values().map(|tensor| tensor.layout().len()).max().unwrap_or(0);
        let largest = largest.max(self.elements_listed());
        let limit = SPARE_ELEMENTS + 2 * buffers.values().map(Buffer::len).sum::<u64>();
        let launcher = Launcher { device, launch, largest, limit };
        let (t, optional) = (|name: &str| &tensors[name], |name: &str| tensors.get(name));
        let (stages, cos_sin) = (|lane| self.stages_of(lane, &tensors), optional("cos_sin"));
        match (self.op, &rope, &self.region) {
            (OpName::Cpy, ..) => {
                let op = Cpy::new(t("src"), t("dst"));
                launcher.run(&self.hadamard.get("src").map_or(op, |&n| op.hadamard(n)))
            }
            (OpName::Set, _, Some(region)) => {
                let op = Set::new(t("src"), t("dst"), region.offset, &region.strides);
                launcher.run(&optional("base").map_or(op, |base| op.base(base)))
            }
            (OpName::SetRows, ..) => launcher.run(&SetRows::new(t("src"), t("rows"), t("dst"))),
            (OpName::Rope, Some(rope), _) => {
                let op = ApplyRope::new(t("src"), t("positions"), t("dst"), rope);
                launcher.run(&with(op, cos_sin, ApplyRope::cos_sin).stages(stages("src")))
            }
            (OpName::RopeSetRows, Some(rope), _) => {
                let op = RopeSetRows::new(t("src"), t("positions"), t("rows"), t("dst"), rope);
                launcher.run(&with(op, cos_sin, RopeSetRows::cos_sin).stages(stages("src")))
            }
            (OpName::AppendKv, ..) => {
                let mut op = AppendKv::new(t("k"), t("k_cache"), t("rows"))
                    .query_stages(stages("q"))
                    .key_stages(stages("k"))
                    .value_stages(stages("v"))
                    .allow_fewer_rows(self.allow_fewer_rows);
                op = match &rope {
                    Some(rope) => op.rope(t("positions"), rope),
                    None => with(op, optional("positions"), AppendKv::positions),
                };
                op = with(op, cos_sin, AppendKv::cos_sin);
                op = with(op, optional("q_copy"), AppendKv::queries_copy);
                op = with(op, self.query_prefix, AppendKv::query_prefix);
                op = with(op, self.reserved_slot, AppendKv::reserved_slot);
                op = optional("q").map_or(op, |q| op.queries(q, t("q_out")));
                op = optional("v").map_or(op, |v| op.values(v, t("v_cache")));
                launcher.run(&optional("k_out").map_or(op, |k_out| op.keys_out(k_out)))
            }
            (OpName::Shift, Some(rope), _) => {
                let mut op = Shift::new(t("cache"), t("deltas"), rope);
                op = optional("rows").map_or(op, |rows| op.rows(rows));
                launcher.run(&self.hadamard.get("cache").map_or(op, |&n| op.hadamard(n)))
            }
            (OpName::ReadKv, ..) => {
                let mut op = match optional("pages") {
                    Some(pages) => ReadKv::by_pages(t("k_cache"), pages, t("k_out")),
                    None => ReadKv::by_rows(t("k_cache"), t("rows"), t("k_out")),
                };
                op = rope.as_ref().map_or(op, |rope| op.rope(t("deltas"), rope));
                op = optional("v_cache").map_or(op, |v_cache| op.values(v_cache, t("v_out")));
                op = self.hadamard.get("k").map_or(op, |&n| op.key_hadamard(n));
                launcher.run(&self.hadamard.get("v").map_or(op, |&n| op.value_hadamard(n)))
            }
            (OpName::MoveKv, ..) => {
                let op = match optional("from_pages") {
                    Some(from) => MoveKv::pages(t("src"), from, t("dst"), t("to_pages")),
                    None => MoveKv::slots(t("src"), t("from"), t("dst"), t("to")),
                };
                launcher.run(&op.in_order(self.in_order))
            }
            (OpName::Attend, ..) => {
                let AttentionSpec { scale, soft_cap, window } =
                    self.attention.clone().unwrap_or_default();
                launcher.run(&Attend {
                    pages: optional("pages"),
                    rows: optional("rows"),
                    lengths: optional("lengths"),
                    starts: optional("starts"),
                    mask: optional("mask"),
                    sinks: optional("sinks"),
                    lse: optional("lse"),
                    window,
                    scale: scale.map(|scale| scale as f32),
                    soft_cap: soft_cap.map(|cap| cap as f32),
                    key_hadamard: self.hadamard.get("k").copied(),
                    value_hadamard: self.hadamard.get("v").copied(),
                    ..Attend::new(t("q"), t("k_cache"), t("v_cache"), t("out"))
                })
            }
            (op, ..) => Err(Stop::Broken(format!("{op} lacks its `rope` or `region`"))),
        }
    }
}

struct Launcher<'a> {
    device: &'a Device,
    /// `None` only plans.
    launch: Option<Launch>,
    /// Elements in the largest operand, and the most that it may have.
    largest: u64,
    limit: u64,
}

impl Launcher<'_> {
    fn run(&self, op: &impl Operation<'static>) -> Result<Vec<String>, Stop> {
        let is_valid = op.validate(self.device).is_ok();
        if is_valid && self.largest > self.limit {
            let what = "the element count of a case's tensor";
            return Err(Error::Limit { what, requested: self.largest, limit: self.limit }.into());
        }
        self.launch(op).map_err(|error| if is_valid { error.into() } else { Stop::Refused(error) })
    }

    fn launch(&self, op: &impl Operation<'static>) -> crate::Result<Vec<String>> {
        let mut kernels = Vec::new();
        match self.launch {
            Some(Launch::Direct) => self.device.run(op)?,
            Some(Launch::Prepared) => self.device.prepare(op)?.run(op)?,
            Some(Launch::Bound) => {
                let bound = self.device.prepare(op)?.bind(op)?;
                bound.launch()?;
                kernels = bound.kernels();
            }
            None => {
                let call = op.validate(self.device)?;
                self.device.with_planned_scratch(&call, |call| {
                    self.device.engine().check(call, &mut |kernel| kernels.push(kernel.to_string()))
                })?;
            }
        }
        Ok(kernels)
    }
}
