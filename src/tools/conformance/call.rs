//! A case as the library's own operation.

use super::case::Named;
use super::coding::{DYNAMIC, STATIC};
use super::{AttentionSpec, Case, OpName, PositionScale, StageSpec};
use crate::{
    AppendKv, ApplyRope, Attend, Buffer, Checked, Cpy, Device, Error, MoveKv, Operation, ReadKv,
    RopeSetRows, RopeTable, Set, SetRows, Shift, Stages, Tensor,
};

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
        Stages {
            norm: self.norm_eps.get(lane).map(|&eps| eps as f32),
            layer_norm: layer_norm == Some(true),
            norm_weight: tensors.get(&format!("{lane}_norm")),
            norm_weight_offset: norm_weight_offset.map(|offset| offset as f32),
            norm_bias: tensors.get(&format!("{lane}_norm_bias")),
            norm_after_rope: norm_after_rope == Some(true),
            position_scale: scale_by_position.map(|PositionScale { beta, period, shift }| {
                crate::PositionScale { beta: beta as f32, period, shift }
            }),
            hadamard: self.hadamard.get(lane).copied(),
        }
    }

    /// The operation on these buffers of `device`, unless the library refuses it.
    pub(crate) fn call_on(
        &self,
        buffers: &Named<Buffer<'static>>,
        rope: Option<&RopeTable>,
        device: &Device,
    ) -> crate::Result<Checked<'static>> {
        let mut tensors = Named::new();
        for name in self.tensors.keys() {
            tensors.insert(name.clone(), self.tensor(name, buffers)?);
        }
        // With sections, a case's `[A, T]` means axes even in a batch of that size.
        let batches =
            ["src", "k"].iter().find_map(|name| Some(tensors.get(*name)?.layout().sizes[0]));
        if let Some(positions) = tensors.get_mut("positions")
            && let [1, 1, axes @ (3 | 4), tokens] = positions.layout().sizes
            && rope.is_some_and(|table| table.0.pairing.has_axes)
            && positions.shape().len() != 3
            && batches == Some(axes)
        {
            *positions = positions.reshape(&[axes, 1, tokens])?;
        }
        let hadamard = |lane: &str| self.hadamard.get(lane).copied();
        let (t, optional) = (|name: &str| &tensors[name], |name: &str| tensors.get(name));
        let (stages, cos_sin) = (|lane| self.stages_of(lane, &tensors), optional("cos_sin"));
        let op: &dyn Operation<'static> = match (self.op, rope, &self.region) {
            (OpName::Cpy, ..) => &Cpy { src: t("src"), dst: t("dst"), hadamard: hadamard("src") },
            (OpName::Set, _, Some(region)) => &Set {
                base: optional("base"),
                ..Set::new(t("src"), t("dst"), region.offset, &region.strides)
            },
            (OpName::SetRows, ..) => &SetRows {
                by_tokens: self.scatters_tokens(),
                ..SetRows::new(t("src"), t("rows"), t("dst"))
            },
            (OpName::Rope, Some(rope), _) => &ApplyRope {
                cos_sin,
                stages: stages("src"),
                ..ApplyRope::new(t("src"), t("positions"), t("dst"), rope)
            },
            (OpName::RopeSetRows, Some(rope), _) => &RopeSetRows {
                cos_sin,
                stages: stages("src"),
                ..RopeSetRows::new(t("src"), t("positions"), t("rows"), t("dst"), rope)
            },
            (OpName::AppendKv, ..) => &AppendKv {
                k_cache: optional("k_cache"),
                rows: optional("rows"),
                k_out: optional("k_out"),
                v: optional("v"),
                v_cache: optional("v_cache"),
                q: optional("q"),
                q_out: optional("q_out"),
                q_copy: optional("q_copy"),
                query_prefix: self.query_prefix.unwrap_or(0),
                positions: optional("positions"),
                rope,
                cos_sin,
                query_stages: stages("q"),
                key_stages: stages("k"),
                value_stages: stages("v"),
                allow_fewer_rows: self.allow_fewer_rows,
                reserved_slot: self.reserved_slot,
                ..AppendKv::uncached(t("k"))
            },
            (OpName::Shift, Some(rope), _) => &Shift {
                rows: optional("rows"),
                disjoint: self.disjoint,
                hadamard: hadamard("cache"),
                ..Shift::new(t("cache"), t("deltas"), rope)
            },
            (OpName::ReadKv, ..) => &ReadKv {
                remedies: None,
                k_cache: t("k_cache"),
                indices: optional("pages").unwrap_or_else(|| t("rows")),
                by_pages: optional("pages").is_some(),
                k_out: t("k_out"),
                v_cache: optional("v_cache"),
                v_out: optional("v_out"),
                deltas: optional("deltas"),
                rope,
                key_hadamard: hadamard("k"),
                value_hadamard: hadamard("v"),
            },
            (OpName::MoveKv, ..) => &MoveKv {
                remedies: None,
                src: t("src"),
                from: optional("from_pages").unwrap_or_else(|| t("from")),
                dst: t("dst"),
                to: optional("to_pages").unwrap_or_else(|| t("to")),
                by_pages: optional("from_pages").is_some(),
                disjoint: self.disjoint,
                in_order: self.in_order,
            },
            (OpName::Attend, ..) => {
                let AttentionSpec { scale, soft_cap, window } =
                    self.attention.clone().unwrap_or_default();
                &Attend {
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
                    key_hadamard: hadamard("k"),
                    value_hadamard: hadamard("v"),
                    ..Attend::new(t("q"), t("k_cache"), t("v_cache"), t("out"))
                }
            }
            _ => return Err(Error::Missing { given: "op", missing: "rope or region" }),
        };
        Ok(Checked::new(device, &op.validate(device)?))
    }
}
