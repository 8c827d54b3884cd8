//! A case as the library's own operation.

use super::case::{Named, with};
use super::coding::{DYNAMIC, STATIC};
use super::{AttentionSpec, Case, OpName, PositionScale, StageSpec};
use crate::{
    AppendKv, ApplyRope, Attend, Buffer, Cpy, Error, MoveKv, Operation, ReadKv, RopeSetRows,
    RopeTable, Set, SetRows, Shift, Stages, Tensor,
};

/// Does something with an operation of any type.
pub(crate) trait Caller {
    type Output;

    fn call(&self, op: &impl Operation<'static>) -> Self::Output;
}

impl Case {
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

    /// Hands `caller` the operation on these buffers. It fails if a view is refused.
    pub(crate) fn call_on<C: Caller>(
        &self,
        buffers: &Named<Buffer<'static>>,
        rope: Option<&RopeTable>,
        caller: &C,
    ) -> crate::Result<C::Output> {
        let mut tensors = Named::new();
        for name in self.tensors.keys() {
            tensors.insert(name.clone(), self.tensor(name, buffers)?);
        }
        let (t, optional) = (|name: &str| &tensors[name], |name: &str| tensors.get(name));
        let (stages, cos_sin) = (|lane| self.stages_of(lane, &tensors), optional("cos_sin"));
        Ok(match (self.op, rope, &self.region) {
            (OpName::Cpy, ..) => {
                let op = Cpy::new(t("src"), t("dst"));
                caller.call(&self.hadamard.get("src").map_or(op, |&n| op.hadamard(n)))
            }
            (OpName::Set, _, Some(region)) => {
                let op = Set::new(t("src"), t("dst"), region.offset, &region.strides);
                caller.call(&optional("base").map_or(op, |base| op.base(base)))
            }
            (OpName::SetRows, ..) => caller.call(&SetRows::new(t("src"), t("rows"), t("dst"))),
            (OpName::Rope, Some(rope), _) => {
                let op = ApplyRope::new(t("src"), t("positions"), t("dst"), rope);
                caller.call(&with(op, cos_sin, ApplyRope::cos_sin).stages(stages("src")))
            }
            (OpName::RopeSetRows, Some(rope), _) => {
                let op = RopeSetRows::new(t("src"), t("positions"), t("rows"), t("dst"), rope);
                caller.call(&with(op, cos_sin, RopeSetRows::cos_sin).stages(stages("src")))
            }
            (OpName::AppendKv, ..) => {
                let mut op = AppendKv::new(t("k"), t("k_cache"), t("rows"))
                    .query_stages(stages("q"))
                    .key_stages(stages("k"))
                    .value_stages(stages("v"))
                    .allow_fewer_rows(self.allow_fewer_rows);
                op = match rope {
                    Some(rope) => op.rope(t("positions"), rope),
                    None => with(op, optional("positions"), AppendKv::positions),
                };
                op = with(op, cos_sin, AppendKv::cos_sin);
                op = with(op, optional("q_copy"), AppendKv::queries_copy);
                op = with(op, self.query_prefix, AppendKv::query_prefix);
                op = with(op, self.reserved_slot, AppendKv::reserved_slot);
                op = optional("q").map_or(op, |q| op.queries(q, t("q_out")));
                op = optional("v").map_or(op, |v| op.values(v, t("v_cache")));
                caller.call(&optional("k_out").map_or(op, |k_out| op.keys_out(k_out)))
            }
            (OpName::Shift, Some(rope), _) => {
                let mut op = Shift::new(t("cache"), t("deltas"), rope);
                op = optional("rows").map_or(op, |rows| op.rows(rows));
                caller.call(&self.hadamard.get("cache").map_or(op, |&n| op.hadamard(n)))
            }
            (OpName::ReadKv, ..) => {
                let mut op = match optional("pages") {
                    Some(pages) => ReadKv::by_pages(t("k_cache"), pages, t("k_out")),
                    None => ReadKv::by_rows(t("k_cache"), t("rows"), t("k_out")),
                };
                op = rope.map_or(op, |rope| op.rope(t("deltas"), rope));
                op = optional("v_cache").map_or(op, |v_cache| op.values(v_cache, t("v_out")));
                op = self.hadamard.get("k").map_or(op, |&n| op.key_hadamard(n));
                caller.call(&self.hadamard.get("v").map_or(op, |&n| op.value_hadamard(n)))
            }
            (OpName::MoveKv, ..) => {
                let op = match optional("from_pages") {
                    Some(from) => MoveKv::pages(t("src"), from, t("dst"), t("to_pages")),
                    None => MoveKv::slots(t("src"), t("from"), t("dst"), t("to")),
                };
                caller.call(&op.in_order(self.in_order))
            }
            (OpName::Attend, ..) => {
                let AttentionSpec { scale, soft_cap, window } =
                    self.attention.clone().unwrap_or_default();
                caller.call(&Attend {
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
            _ => return Err(Error::Missing { given: "op", missing: "rope or region" }),
        })
    }
}
