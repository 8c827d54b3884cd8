//! Sketches of `rope`, `rope_set_rows`, `append_kv` and `shift`.

use std::fmt;

use super::layer::Layer;
use super::{
    Arrangement, Draft, Norm, Rows, Scaling, Scheme, Sketch, Table, Values, mention, mention_flags,
    sizes, word,
};
use crate::conformance::OpName;
use crate::{DType, RopeMode};

#[derive(Clone, Debug)]
pub(in crate::tools::conformance) struct Heads {
    pub op: OpName,
    pub from: DType,
    pub to: DType,
    /// Of `dst`, `k_cache` or `cache`.
    pub scheme: Scheme,
    /// `[B, T, H, D]`, with `B` optional, of `src`, `k` or `cache`.
    pub shape: Vec<u64>,
    pub src: Arrangement,
    pub dst: Arrangement,
    pub values: Values,
    /// For `rope`, and for `q_out` and `k_out`.
    pub in_place: bool,
    /// Only `append_kv` can do without.
    pub mode: Option<RopeMode>,
    /// How many elements rotate and from where, if not the whole head.
    pub partial: Option<(u32, u32)>,
    pub scaling: Scaling,
    /// Whether positions are `[T]` even in a mode with sections.
    pub text: bool,
    /// Whether each pair has a position axis of its own, in a mode without sections.
    pub has_axes: bool,
    pub table: Option<Table>,
    /// Applies to Q, if there is one.
    pub scales_by_position: bool,
    /// The stages, of Q too.
    pub norm: Norm,
    pub hadamard: Option<u32>,
    pub rows: Rows,
    /// How many slots a `shift` lists, if it doesn't take them all.
    pub listed: Option<u64>,
    /// Whether it promises to list none twice.
    pub disjoint: bool,
    pub layer: Layer,
}

impl Heads {
    pub fn new(op: OpName, from: DType, to: DType, shape: &[u64]) -> Self {
        Self {
            op,
            from,
            to,
            scheme: Scheme::default(),
            shape: shape.to_vec(),
            src: Arrangement::Dense,
            dst: Arrangement::Dense,
            values: Values::Ordinary,
            in_place: false,
            mode: Some(RopeMode::Neox),
            partial: None,
            scaling: Scaling::Plain,
            text: false,
            has_axes: false,
            table: None,
            scales_by_position: false,
            norm: Norm::None,
            hadamard: None,
            rows: Rows::Valid,
            listed: None,
            disjoint: false,
            layer: Layer::default(),
        }
    }

    /// The sizes before the heads, the number of heads, and their size.
    pub(super) fn split(&self) -> (&[u64], u64, u64) {
        let (tokens, head) = self.shape.split_at(self.shape.len() - 2);
        (tokens, head[0], head[1])
    }

    fn draw_rotation(&self, draft: &mut Draft) {
        let (tokens, _, width) = self.split();
        let (span, offset) = self.partial.unwrap_or((width as u32, 0));
        match self.mode {
            Some(mode) => draft.set_rope(mode, span, offset, self.scaling),
            None if self.scales_by_position => {}
            None => return,
        }
        if self.has_axes {
            draft.set_axes(span / 2);
        }
        if self.op == OpName::Shift {
            let slots = tokens.iter().product();
            self.listed.iter().for_each(|&count| draft.add_rows(&[count], count, slots, self.rows));
            draft.add_positions("deltas", &[self.listed.unwrap_or(slots)], 4);
            draft.case.disjoint = self.disjoint;
            if self.listed.is_some() && !self.disjoint {
                ["rows", "deltas"].into_iter().for_each(|list| draft.repeat_first_third(list));
            }
            return;
        }
        let mut shape = tokens[tokens.len() - 1..].to_vec();
        if !self.text {
            let has_axes = draft.case.rope.as_ref().is_some_and(|rope| rope.has_axes());
            let axes = has_axes.then(|| draft.dice.pick(&[4, 3]));
            shape = [axes.as_slice(), if draft.dice.one_in(3) { &shape } else { tokens }].concat();
        }
        match self.table {
            Some(table) => {
                draft.add_table(table, span);
                draft.add_table_positions(&shape, table.is_exceeded);
            }
            None => draft.add_positions("positions", &shape, 12),
        }
    }

    /// Fills the input of `lane`, which is bound already, and gives it its stages.
    pub(super) fn draw_input(&self, draft: &mut Draft, lane: &str) {
        draft.fill_scaled(lane, self.values, self.to);
        let (norm, hadamard) = match &self.layer.values {
            Some(values) if lane == "v" => (values.norm, values.hadamard),
            _ => (self.norm, self.hadamard),
        };
        draft.case.hadamard.extend(hadamard.map(|n| (lane.into(), n)));
        draft.add_norm(lane, norm, self.src);
        let first = if self.layer.query_heads.is_some() { "q" } else { "k" };
        if self.scales_by_position && [first, "src"].contains(&lane) {
            draft.scale_by_position(lane);
        }
    }

    pub(super) fn draw_out(
        &self,
        draft: &mut Draft,
        name: &str,
        input: &str,
        dtype: DType,
        scheme: Scheme,
    ) {
        if self.in_place {
            draft.alias(name, input);
        } else {
            let shape = draft.case.tensors[input].shape.clone();
            draft.add_scaled(name, dtype, &shape, self.dst, scheme);
        }
    }

    fn draw_scatter(&self, draft: &mut Draft) {
        let (tokens, mut shape) = (self.split().0, self.shape.clone());
        let count = tokens[tokens.len() - 1];
        shape[tokens.len() - 1] = count + 3;
        draft.add_scaled("dst", self.to, &shape, self.dst, self.scheme);
        let rows = if draft.dice.one_in(3) { &[count] } else { tokens };
        draft.add_rows(rows, count, count + 3, self.rows);
    }
}

impl Sketch for Heads {
    fn op(&self) -> OpName {
        self.op
    }

    fn draw(&self, draft: &mut Draft) {
        self.draw_rotation(draft);
        if self.op == OpName::AppendKv {
            return self.draw_layer(draft);
        }
        if self.op == OpName::Shift {
            draft.add_scaled("cache", self.from, &self.shape, self.src, self.scheme);
            return self.draw_input(draft, "cache");
        }
        draft.add("src", self.from, &self.shape, self.src);
        self.draw_input(draft, "src");
        match self.op {
            OpName::Rope => self.draw_out(draft, "dst", "src", self.to, self.scheme),
            _ => self.draw_scatter(draft),
        }
        draft.aim(self.values, "src", "dst");
    }
}

impl fmt::Display for Heads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, to, scheme, src, dst, layer, .. } = self;
        let (mode, shape) = (self.mode.map_or("unrotated".into(), word), sizes(&self.shape));
        write!(f, "{from}-{to}{scheme}-{shape}-{}-{}-{mode}", word(src), word(dst))?;
        self.partial.iter().try_for_each(|(span, offset)| write!(f, "{span}at{offset}"))?;
        mention(f, self.scaling)?;
        if let Some(Table { dtype, arrangement, is_exceeded }) = self.table {
            write!(f, "-table{dtype}")?;
            mention(f, arrangement)?;
            mention_flags(f, &[(is_exceeded, "-exceeded")])?;
        }
        mention(f, self.norm)?;
        mention_flags(f, &[(self.has_axes, "-axes"), (self.scales_by_position, "-byposition")])?;
        self.hadamard.iter().try_for_each(|n| write!(f, "-hadamard{n}"))?;
        write!(f, "{layer}")?;
        self.listed.iter().try_for_each(|count| write!(f, "-listing{count}"))?;
        f.write_str(if self.disjoint { "-disjoint" } else { "" })?;
        let flags = [(layer.keys_out, "-kout"), (self.in_place, "-inplace"), (self.text, "-text")];
        mention_flags(f, &flags)?;
        mention(f, self.rows)?;
        mention(f, self.values)
    }
}
