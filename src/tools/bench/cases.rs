//! A workload as a case without data: its views, and the names of the buffers that they lie in.

use super::workload::{Model, Values, Variant, Workload};
use crate::conformance::{Case, OpName, QuantiserSpec, Region, RopeSpec, STATIC, TensorSpec};
use crate::{DType, Device, Layout, Preset, Result};

pub(super) const FIRST_POSITION: u64 = 1000;
const NORM_EPS: f32 = 1e-6;
/// The adjacent bytes of a key in pages of five axes.
const RUN_BYTES: u64 = 16;

/// The buffers that all layers share, as they do in an engine.
pub(super) const SHARED: [&str; 10] = [
    "positions",
    "from",
    "to",
    "table",
    "lengths",
    "mask",
    "weight",
    "scales",
    "angles",
    "scratch",
];

impl Workload {
    /// One layer's work, as one call.
    pub(super) fn case(&self) -> Result<Case> {
        let mut builder = Builder { workload: self, case: Case::new(self.to_string(), self.op) };
        match self.op {
            OpName::Cpy => builder.cpy(),
            OpName::Set => builder.set(),
            OpName::AppendKv => builder.append(),
            OpName::ReadKv => builder.read(),
            OpName::MoveKv => builder.moves(),
            OpName::Attend => builder.attend(),
            _ => builder.one_input(),
        }?;
        Ok(builder.case)
    }

    /// The calls that do the work of [`case`](Self::case), in order.
    pub(super) fn calls(&self) -> Result<Vec<Case>> {
        let fused = self.case()?;
        if !self.is(Variant::Unfused) {
            return Ok(vec![fused]);
        }
        let call = |op, operands: [(&str, TensorSpec); 3]| Case {
            tensors: operands.map(|(name, tensor)| (name.into(), tensor)).into(),
            ..Case::new(fused.name.clone(), op)
        };
        let t = |name: &str| fused.tensors[name].clone();
        let rotate = |src, dst| {
            let operands = [("src", src), ("positions", t("positions")), ("dst", dst)];
            Case { rope: fused.rope.clone(), ..call(OpName::Rope, operands) }
        };
        let scatter = |src, dst| -> Result<Case> {
            let operands = [("src", as_rows(src)?), ("rows", t("rows")), ("dst", as_rows(dst)?)];
            Ok(call(OpName::SetRows, operands))
        };
        let is_layer = self.op == OpName::AppendKv;
        let [k, k_cache] = if is_layer { ["k", "k_cache"] } else { ["src", "dst"] }.map(t);
        let scratch = TensorSpec::of("scratch", &Layout::contiguous(DType::F32, &k.shape)?);
        let mut calls = vec![rotate(k, scratch.clone()), scatter(scratch, k_cache)?];
        if is_layer {
            calls.extend([rotate(t("q"), t("q_out")), scatter(t("v"), t("v_cache"))?]);
        }
        Ok(calls)
    }
}

/// Each token's heads as one row, for `set_rows`.
fn as_rows(tensor: TensorSpec) -> Result<TensorSpec> {
    let (rows, row) = tensor.shape.split_at(1);
    Ok(TensorSpec::of(&tensor.buffer, &tensor.layout()?.reshape(&[rows[0], row.iter().product()])?))
}

pub(super) struct Builder<'w> {
    pub workload: &'w Workload,
    pub case: Case,
}

impl Builder<'_> {
    fn cpy(&mut self) -> Result<()> {
        let Workload { src, dst, tokens, ref model, .. } = *self.workload;
        let heads = if self.is(Variant::TransposedV) { model.kv_heads } else { model.q_heads };
        let from = Layout::contiguous(src, &[tokens, heads, model.head_size])?;
        let from = match self.workload.variants[..] {
            [Variant::Transposed] => Layout::contiguous(src, &[tokens; 2])?.permute(&[1, 0])?,
            [Variant::Permuted] => from.permute(&[1, 0, 2])?,
            _ => from,
        };
        self.place("src", from);
        self.stages(&["src"]);
        if !self.is(Variant::TransposedV) {
            return self.dense("dst", dst, from.shape());
        }
        self.place(
            "dst",
            self.transposed_cache(dst, tokens + 1, model.head_size)?.narrow(0, 1, tokens)?,
        );
        Ok(())
    }

    fn set(&mut self) -> Result<()> {
        let Workload { src, dst, tokens: side, .. } = *self.workload;
        self.dense("src", src, &[side, side / 2])?;
        self.dense("dst", dst, &[side, side])?;
        if self.is(Variant::Copying) {
            self.dense("base", src, &[side, side])?;
        }
        let strides = self.case.tensors["dst"].strides.clone();
        self.case.region = Some(Region { offset: 0, strides });
        Ok(())
    }

    /// `set_rows`, `rope`, `rope_set_rows` and `shift`.
    fn one_input(&mut self) -> Result<()> {
        let Workload { op, src, dst, tokens, ref model, .. } = *self.workload;
        let row: &[u64] = match op {
            OpName::SetRows => &[model.q_heads * model.head_size],
            OpName::Rope => &[model.q_heads, model.head_size],
            _ => &[model.kv_heads, model.head_size],
        };
        let shape = |rows| [&[rows], row].concat();
        if op == OpName::Shift {
            self.stages(&["cache"]);
            self.dense("cache", src, &shape(tokens))?;
            return self.rotation("deltas");
        }
        self.stages(&["src"]);
        self.dense("src", src, &shape(tokens))?;
        if op == OpName::Rope {
            self.dense("dst", dst, &shape(tokens))?;
        } else {
            self.dense("dst", dst, &shape(self.workload.slots(tokens)))?;
            self.shared("rows", "to", DType::I64, &[tokens])?;
        }
        if op == OpName::SetRows { Ok(()) } else { self.rotation("positions") }
    }

    fn append(&mut self) -> Result<()> {
        let Workload { src, dst, tokens, ref model, .. } = *self.workload;
        let (q_heads, heads, size) = (model.q_heads, model.kv_heads, model.head_size);
        self.caches(dst)?;
        if self.is(Variant::Packed) {
            let packed = Layout::contiguous(src, &[tokens, q_heads + 2 * heads, size])?;
            let (q, k, v) = ((0, q_heads), (q_heads, heads), (q_heads + heads, heads));
            for (name, (first, count)) in [("q", q), ("q_out", q), ("k", k), ("v", v)] {
                self.view(name, "qkv", packed.narrow(1, first, count)?);
            }
        } else {
            self.beside_caches("", src)?;
            if self.workload.preset().is_none() {
                let q_out = if self.is(Variant::QFp8) { dst } else { src };
                self.dense("q", src, &[tokens, q_heads, size])?;
                self.dense("q_out", q_out, &[tokens, q_heads, size])?;
            }
        }
        if self.is(Variant::StaticScales) {
            for cache in ["k_cache", "v_cache"] {
                self.shared(&format!("{cache}{STATIC}"), "scales", DType::F32, &[heads])?;
                let quantiser = Some(QuantiserSpec { divide: Some(true), ..Default::default() });
                self.case.tensors.entry(cache.into()).and_modify(|t| t.quantiser = quantiser);
            }
        }
        if self.is(Variant::CosSin) {
            let span = model.rope.span();
            let shape = [FIRST_POSITION + tokens, span.end - span.start];
            self.shared("cos_sin", "angles", src, &shape)?;
        }
        self.stages(&["q", "k", "v"]);
        self.shared("rows", "to", DType::I64, &[tokens])?;
        self.rotation("positions")
    }

    fn read(&mut self) -> Result<()> {
        let Workload { src, dst, tokens, .. } = *self.workload;
        self.caches(src)?;
        self.beside_caches("_out", dst)?;
        self.stages(&["k", "v"]);
        let list = if self.workload.is_flat() { "rows" } else { "pages" };
        self.shared(list, "from", DType::I64, &[tokens.div_ceil(self.workload.tokens_an_index())])?;
        if self.is(Variant::HadamardDeltas) { self.rotation("deltas") } else { Ok(()) }
    }

    fn moves(&mut self) -> Result<()> {
        let Workload { src, tokens, .. } = *self.workload;
        let cache = self.moved_cache(src)?;
        let unit = if self.is(Variant::Pages) { "_pages" } else { "" };
        let count = tokens.div_ceil(self.workload.tokens_an_index());
        for (side, list) in [("src", "from"), ("dst", "to")] {
            self.view(side, "kv_cache", cache);
            self.shared(&format!("{list}{unit}"), list, DType::I64, &[count])?;
        }
        self.case.disjoint = !self.is(Variant::Staged);
        Ok(())
    }

    /// The keys, or a transposed V. A preset's pages move as bytes, as they do in a `Cache`.
    fn moved_cache(&mut self, dtype: DType) -> Result<Layout> {
        self.caches(dtype)?;
        let name = if self.is(Variant::TransposedV) { "v_cache" } else { "k_cache" };
        let cache = &std::mem::take(&mut self.case.tensors)[name];
        match (self.workload.preset(), &cache.shape[..]) {
            (Some(_), &[pages, page_size, heads, _]) => {
                let bytes = cache.strides[0] / (page_size * heads);
                Layout::contiguous(DType::I8, &[pages, page_size, heads, bytes])
            }
            _ => cache.layout(),
        }
    }

    /// Adds `k_cache`, and `v_cache` unless the preset has none.
    pub fn caches(&mut self, dtype: DType) -> Result<()> {
        let Workload { op, tokens, sequences, ref model, .. } = *self.workload;
        let (heads, size, slots) = (model.kv_heads, model.head_size, self.workload.slots(tokens));
        let (Values::Heads(v_size) | Values::Latent(v_size)) = model.values;
        let page_size = self.workload.page_size();
        let pages = slots / page_size;
        let cache = |size| match op {
            _ if self.is(Variant::Paged) => {
                Layout::contiguous(dtype, &[pages, heads, page_size, size])?.permute(&[0, 2, 1, 3])
            }
            OpName::Attend if !self.workload.has_a_table() => {
                Layout::contiguous(dtype, &[sequences, tokens, heads, size])
            }
            _ if op == OpName::AppendKv || self.workload.is_flat() => {
                Layout::contiguous(dtype, &[slots, heads, size])
            }
            _ => Layout::contiguous(dtype, &[pages, page_size, heads, size]),
        };
        let [k, v] = match (self.workload.preset(), model.values) {
            (Some(preset), _) => return self.preset_caches(preset, pages),
            (_, Values::Latent(_)) => {
                let both = cache(v_size + size)?;
                let part = |first, len| both.narrow(both.shape().len() - 1, first, len);
                // Attention and moves take the whole row as the key.
                let k = if matches!(op, OpName::Attend | OpName::MoveKv) {
                    both
                } else {
                    part(v_size, size)?
                };
                self.view("k_cache", "kv_cache", k);
                self.view("v_cache", "kv_cache", part(0, v_size)?);
                return Ok(());
            }
            // As mistral.rs pages them.
            _ if self.is(Variant::KeyPages) => {
                let run = RUN_BYTES / dtype.block_bytes();
                let values = Layout::contiguous(dtype, &[pages, heads, v_size, page_size])?;
                [
                    Layout::key_pages(dtype, [pages, heads, size / run, page_size, run])?,
                    values.permute(&[0, 3, 1, 2])?,
                ]
            }
            _ if self.is(Variant::TransposedV) => {
                let (keys, values) = (cache(size)?, self.transposed_cache(dtype, tokens, v_size)?);
                match *keys.shape() {
                    [a, b, _, _] => [keys, values.reshape(&[a, b, heads, v_size])?],
                    _ => [keys, values],
                }
            }
            _ => [cache(size)?, cache(v_size)?],
        };
        self.place("k_cache", k);
        self.place("v_cache", v);
        Ok(())
    }

    fn preset_caches(&mut self, preset: Preset, pages: u64) -> Result<()> {
        let (model, page_size) = (&self.workload.model, self.workload.page_size());
        let latent = if let Values::Latent(size) = model.values { size } else { 0 };
        let (heads, size) = (model.kv_heads, model.head_size + latent);
        let bytes =
            Layout::contiguous(DType::U8, &[pages, preset.page_bytes(page_size, heads, size)?])?;
        let cache =
            preset.caches(&Device::reference().placeholder_for(bytes), page_size, heads, size)?;
        self.case.add_view("k_cache", "kv_cache", &cache.k);
        cache.v.iter().for_each(|v| self.case.add_view("v_cache", "kv_cache", v));
        Ok(())
    }

    fn transposed_cache(&self, dtype: DType, tokens: u64, size: u64) -> Result<Layout> {
        let shape = [self.workload.model.kv_heads, size, self.workload.slots(tokens)];
        Layout::contiguous(dtype, &shape)?.permute(&[2, 0, 1])
    }

    /// Adds each cache's tokens, under its letter and `suffix`.
    fn beside_caches(&mut self, suffix: &str, dtype: DType) -> Result<()> {
        for side in ["k", "v"] {
            let Some(cache) = self.case.tensors.get(&format!("{side}_cache")) else { continue };
            let shape = [&[self.workload.tokens], &cache.shape[cache.shape.len() - 2..]].concat();
            self.dense(&format!("{side}{suffix}"), dtype, &shape)?;
        }
        Ok(())
    }

    fn rotation(&mut self, positions: &str) -> Result<()> {
        let (rope, tokens) = (&self.workload.model.rope, self.workload.tokens);
        self.case.rope = Some(RopeSpec::of(rope)?);
        let shape: &[u64] = if rope.has_axes() { &[3, tokens] } else { &[tokens] };
        self.shared(positions, "positions", DType::I32, shape)
    }

    /// Gives each of these operands the variant's Hadamard transform, and all but V its norm.
    pub fn stages(&mut self, operands: &[&str]) {
        let Model { head_size: size, values, .. } = self.workload.model;
        let (Values::Heads(v_size) | Values::Latent(v_size)) = values;
        for &name in operands {
            if self.is(Variant::Hadamard) || self.is(Variant::HadamardDeltas) {
                self.case.hadamard.insert(name.into(), 1 << (size | v_size).trailing_zeros());
            }
            if self.is(Variant::Norm) && name != "v" {
                self.case.norm_eps.insert(name.into(), NORM_EPS.into());
                let weight = TensorSpec::new("weight".into(), DType::F32, 0, &[size], &[4]);
                self.case.tensors.insert(format!("{name}_norm"), weight);
            }
        }
    }

    pub fn is(&self, variant: Variant) -> bool {
        self.workload.is(variant)
    }

    /// Adds the operand `name`, which fills one of the [`SHARED`] buffers.
    pub fn shared(&mut self, name: &str, buffer: &str, dtype: DType, shape: &[u64]) -> Result<()> {
        let tensor = TensorSpec::of(buffer, &Layout::contiguous(dtype, shape)?);
        self.case.tensors.insert(name.into(), tensor);
        Ok(())
    }

    pub fn dense(&mut self, name: &str, dtype: DType, shape: &[u64]) -> Result<()> {
        Layout::contiguous(dtype, shape).map(|layout| self.place(name, layout))
    }

    /// Adds the operand `name`, in a buffer of that name.
    fn place(&mut self, name: &str, layout: Layout) {
        self.view(name, name, layout);
    }

    fn view(&mut self, name: &str, buffer: &str, layout: Layout) {
        let mut tensor = TensorSpec::of(buffer, &layout);
        if let [Variant::Off(bytes)] = self.workload.variants[..] {
            tensor.offset += bytes;
        }
        self.case.tensors.insert(name.into(), tensor);
    }
}
