//! The package's own operations.

use kvrope::{AppendKv, ApplyRope, Balance, Cache, RopeTable, Tensor};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::cache::Encoded;
use crate::call::Call;
use crate::error::{Names, OrRaise, refuse};
use crate::settings::LaneStages;

const K_CACHE: Encoded = Encoded {
    codes: "k_cache",
    scale: "k_scale",
    group_scales: "k_group_scales",
    remedies: "remedies",
};
const V_CACHE: Encoded =
    Encoded { codes: "v_cache", scale: "v_scale", group_scales: "v_group_scales", remedies: "" };
const Q_COPY: Encoded =
    Encoded { codes: "q_copy", scale: "q_scale", group_scales: "q_group_scales", remedies: "" };

const Q_STAGES: [&str; 3] = ["q_stages", "q_weight", "q_bias"];
const K_STAGES: [&str; 3] = ["k_stages", "k_weight", "k_bias"];
const V_STAGES: [&str; 3] = ["v_stages", "v_weight", "v_bias"];

const NAMES: Names<'_> = &[
    ("rows", "slots"),
    ("q_norm", "q_weight"),
    ("k_norm", "k_weight"),
    ("v_norm", "v_weight"),
    ("query_stages", "q_stages"),
    ("value_stages", "v_stages"),
    ("eps", "rms_norm"),
    ("from", "src_slots"),
    ("to", "dst_slots"),
];

impl Call<'_> {
    /// Takes `k_cache`, and `v_cache` if the call has values.
    fn layer_cache(&mut self, has_values: bool) -> PyResult<Cache<'static>> {
        let v_format = if has_values { self.format("v_format")? } else { None };
        let formats = [self.format("format")?, v_format];
        self.cache(K_CACHE, has_values.then_some(V_CACHE), formats)
    }

    /// Takes `rope` with the positions that it needs.
    fn rotation(
        &mut self,
        positions: &'static str,
    ) -> PyResult<Option<(Tensor<'static>, RopeTable)>> {
        self.has("rope").then(|| Ok((self.tensor(positions)?, self.rope()?))).transpose()
    }
}

#[pyfunction]
pub fn append_kv(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    call.writes(&["k_cache", "k_group_scales", "v_cache", "v_group_scales", "k_out"]);
    call.writes(&["remedies", "q_copy", "q_group_scales"]);
    let (k, v, k_out) = (call.tensor("k")?, call.optional("v")?, call.optional("k_out")?);
    let (slots, cache) = (call.tensor("slots")?, call.layer_cache(v.is_some())?);
    let queries = call.has("q").then(|| call.in_and_out(["q", "q_out"])).transpose()?;
    let q_copy = call.has("q_copy").then(|| {
        let format = call.format("q_format")?;
        if format.is_some_and(|spec| spec.formats.keys.hadamard.is_some()) {
            refuse!("`q_format` takes no transform; Q's is in `q_stages`");
        }
        call.cache(Q_COPY, None, [format, None])
    });
    let q_copy = q_copy.transpose()?;
    let (positions, rope) = call.rotation("positions")?.unzip();
    let (positions, cos_sin) =
        (positions.or(call.optional("positions")?), call.optional("cos_sin")?);
    let stages = [call.stages(Q_STAGES)?, call.stages(K_STAGES)?, call.stages(V_STAGES)?];

    let mut op = cache.append(&k, v.as_ref(), &slots).or_raise(NAMES)?;
    (op.q, op.q_out) = queries.as_ref().map(|[q, q_out]| (q, q_out)).unzip();
    (op.positions, op.rope) = (positions.as_ref(), rope.as_ref());
    [op.query_stages, op.key_stages, op.value_stages] = stages.each_ref().map(LaneStages::get);
    op.q_copy = q_copy.as_ref().map(|copy| &copy.k);
    op.k_out = k_out.as_ref();
    op.cos_sin = cos_sin.as_ref();
    op.query_prefix = call.required("query_prefix")?;
    op.allow_fewer_rows = call.required("allow_fewer_slots")?;
    op.reserved_slot = call.value("reserved_slot")?;
    call.launch(&op, NAMES)
}

#[pyfunction]
pub fn rope(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    let (queries, q_stages) = (call.in_and_out(["q", "q_out"])?, call.stages(Q_STAGES)?);
    let (positions, rope) = (call.tensor("positions")?, call.rope()?);
    let cos_sin = call.optional("cos_sin")?;
    let [q, q_out] = &queries;
    if !call.has("k") {
        let mut op = ApplyRope::new(q, &positions, q_out, &rope).stages(q_stages.get());
        op.cos_sin = cos_sin.as_ref();
        let names =
            [("src", "q"), ("dst", "q_out"), ("src_norm", "q_weight"), ("src_bias", "q_bias")];
        return call.launch(&op, &names);
    }
    let ([k, k_out], k_stages) = (call.in_and_out(["k", "k_out"])?, call.stages(K_STAGES)?);
    let op = AppendKv::uncached(&k).keys_out(&k_out).key_stages(k_stages.get());
    let mut op = op.queries(q, q_out).query_stages(q_stages.get()).rope(&positions, &rope);
    op.cos_sin = cos_sin.as_ref();
    call.launch(&op, NAMES)
}

#[pyfunction]
pub fn read_kv(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    call.writes(&["k_out", "v_out"]);
    let (k_out, v_out) = (call.tensor("k_out")?, call.optional("v_out")?);
    let cache = call.layer_cache(v_out.is_some())?;
    let by_pages = call.has("pages");
    let indices = call.tensor(if by_pages { "pages" } else { "slots" })?;
    let rotation = call.rotation("deltas")?;

    let mut op = match by_pages {
        true => cache.read_pages(&indices, &k_out, v_out.as_ref()).or_raise(NAMES)?,
        false => cache.read_slots(&indices, &k_out, v_out.as_ref()).or_raise(NAMES)?,
    };
    (op.deltas, op.rope) = rotation.as_ref().map(|(deltas, rope)| (deltas, rope)).unzip();
    op.key_hadamard = call.value("k_hadamard")?.or(op.key_hadamard);
    op.value_hadamard = call.value("v_hadamard")?.or(op.value_hadamard);
    call.launch(&op, NAMES)
}

#[pyfunction]
pub fn attend(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    call.writes(&["out", "lse"]);
    let (q, out, cache) = (call.tensor("q")?, call.tensor("out")?, call.layer_cache(true)?);
    let (pages, slots) = (call.optional("pages")?, call.optional("slots")?);
    let (lengths, starts) = (call.optional("lengths")?, call.optional("starts")?);
    let (mask, sinks) = (call.optional("mask")?, call.optional("sinks")?);
    let lse = call.optional("lse")?;

    let mut op = cache.attend(&q, &out).or_raise(NAMES)?;
    op.pages = pages.as_ref();
    op.rows = slots.as_ref();
    op.lengths = lengths.as_ref();
    op.window = call.value("window")?;
    op.starts = starts.as_ref();
    op.mask = mask.as_ref();
    op.sinks = sinks.as_ref();
    op.lse = lse.as_ref();
    op.scale = call.value("scale")?;
    op.soft_cap = call.value("soft_cap")?;
    call.launch(&op, NAMES)
}

#[pyfunction]
pub fn move_kv(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let named = |[codes, scale, group_scales]: [&'static str; 3], remedies| Encoded {
        codes,
        scale,
        group_scales,
        remedies,
    };
    let mut call = Call::new(arguments)?;
    call.writes(&["dst", "dst_group_scales", "dst_v", "dst_v_group_scales", "dst_remedies"]);
    let (in_order, disjoint) = (call.required("in_order")?, call.required("disjoint")?);
    // Inductor can pass `dst` itself for a clone of it, which only the default is immune to.
    if (in_order || disjoint) && call.has("src") {
        refuse!("`in_order` and `disjoint` are for moves within one cache, so leave `src` out");
    }
    let (formats, has_values) = ([call.format("format")?, None], call.has("dst_v"));
    let dst_values = has_values.then(|| named(["dst_v", "dst_v_scale", "dst_v_group_scales"], ""));
    let dst = call.cache(
        named(["dst", "dst_scale", "dst_group_scales"], "dst_remedies"),
        dst_values,
        formats,
    )?;
    let src_values = has_values.then(|| named(["src_v", "src_v_scale", "src_v_group_scales"], ""));
    let src = match call.has("src") {
        true => call.cache(
            named(["src", "src_scale", "src_group_scales"], "src_remedies"),
            src_values,
            formats,
        )?,
        false => dst.clone(),
    };
    let (from, to) = (call.tensor("src_slots")?, call.tensor("dst_slots")?);

    let moves = match call.required("by_pages")? {
        true => src.move_pages_to(&from, &dst, &to),
        false => src.move_slots_to(&from, &dst, &to),
    };
    let moves = moves.or_raise(NAMES)?.in_order(in_order).disjoint(disjoint);
    call.launch_with(NAMES, |stream| moves.run_on(stream))
}

#[pyfunction]
pub fn shift(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    call.writes(&["k_cache", "k_group_scales", "remedies"]);
    let (cache, rope) = (call.layer_cache(false)?, call.rope()?);
    let (deltas, slots) = (call.tensor("deltas")?, call.optional("slots")?);
    let mut op = cache.shift(&deltas, &rope);
    op.rows = slots.as_ref();
    op.hadamard = call.value("hadamard")?.or(op.hadamard);
    call.launch(&op, &[("cache", "k_cache"), ("rows", "slots")])
}

#[pyfunction]
pub fn measure_balance(arguments: &Bound<'_, PyDict>) -> PyResult<Vec<f32>> {
    let mut call = Call::new(arguments)?;
    let (q, k) = (call.tensor("q")?, call.tensor("k")?);
    Ok(Balance::measure_tensors(&q, &k).or_raise(NAMES)?.numbers().into())
}
