//! The package's own operations.

use kvrope::{AppendKv, ApplyRope, DType, Layout, MoveKv, ReadKv, RopeTable, Shift, Tensor};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::Call;
use crate::error::{Names, OrRaise, refuse};
use crate::format::{Caches, Encoded};
use crate::settings::with;

const K_CACHE: Encoded =
    Encoded { tensor: "k_cache", scale: "k_scale", group_scales: "k_group_scales" };
const V_CACHE: Encoded =
    Encoded { tensor: "v_cache", scale: "v_scale", group_scales: "v_group_scales" };
const Q_COPY: Encoded =
    Encoded { tensor: "q_copy", scale: "q_scale", group_scales: "q_group_scales" };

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
    /// Takes K's cache, and V's if `values` is given, with that tensor.
    fn caches(
        &mut self,
        values: &'static str,
        is_written: bool,
    ) -> PyResult<(Tensor<'static>, Option<[Tensor<'static>; 2]>)> {
        let format = self.format("format")?;
        let Caches { k, v } = self.encoded(K_CACHE, format, is_written)?;
        let Some(values) = self.optional(values)? else { return Ok((k, None)) };
        let v = match v {
            Some(v) => v,
            None => {
                let format = self.format("v_format")?.or(format);
                self.encoded(V_CACHE, format, is_written)?.k
            }
        };
        Ok((k, Some([values, v])))
    }

    /// Takes `rope` with the positions that it needs.
    fn rotation(
        &mut self,
        positions: &'static str,
    ) -> PyResult<Option<(Tensor<'static>, &'static RopeTable)>> {
        self.has("rope").then(|| Ok((self.tensor(positions)?, self.rope()?))).transpose()
    }
}

#[pyfunction]
pub fn append_kv(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    call.writes(&["k_out"]);
    let (k, k_out, slots) = (call.tensor("k")?, call.optional("k_out")?, call.tensor("slots")?);
    let (k_cache, values) = call.caches("v", true)?;
    let queries = call.has("q").then(|| call.in_and_out(["q", "q_out"])).transpose()?;
    let q_copy = call.has("q_copy").then(|| {
        let format = call.format("q_format")?;
        call.encoded(Q_COPY, format, true)
    });
    let q_copy = q_copy.transpose()?;
    let rotation = call.rotation("positions")?;
    let (positions, cos_sin) = (call.optional("positions")?, call.optional("cos_sin")?);
    let stages = [call.stages(Q_STAGES)?, call.stages(K_STAGES)?, call.stages(V_STAGES)?];

    let mut op = AppendKv::new(&k, &k_cache, &slots)
        .query_stages(stages[0].get())
        .key_stages(stages[1].get())
        .value_stages(stages[2].get())
        .query_prefix(call.required("query_prefix")?)
        .allow_fewer_rows(call.required("allow_fewer_slots")?);
    op = with(op, values.as_ref(), |op, [v, v_cache]| op.values(v, v_cache));
    op = with(op, queries.as_ref(), |op, [q, q_out]| op.queries(q, q_out));
    op = with(op, rotation.as_ref(), |op, (positions, rope)| op.rope(positions, rope));
    op = with(op, q_copy.as_ref().map(|copy| &copy.k), AppendKv::queries_copy);
    op = with(op, k_out.as_ref(), AppendKv::keys_out);
    op = with(op, positions.as_ref(), AppendKv::positions);
    op = with(op, cos_sin.as_ref(), AppendKv::cos_sin);
    op = with(op, call.value("reserved_slot")?, AppendKv::reserved_slot);
    call.launch(&op, NAMES)
}

/// A cache with no slots, and a list of none. With these, an `AppendKv` only rotates, and does so
/// for two tensors in one launch.
pub struct NoCache([Tensor<'static>; 2]);

impl NoCache {
    pub fn new(name: &str, k: &Tensor<'static>) -> PyResult<Self> {
        let (batches, heads, head_size) = match *k.shape() {
            [batches, _, heads, head_size] => (batches, heads, head_size),
            [_, heads, head_size] => (1, heads, head_size),
            ref found => refuse!("`{name}` has shape {found:?}, but must have three or four axes"),
        };
        let empty = |dtype, shape: &[u64]| {
            let layout = Layout::contiguous(dtype, shape);
            layout.and_then(|layout| Tensor::new(k.buffer().clone(), layout)).or_blame(name)
        };
        Ok(Self([empty(k.dtype(), &[0, heads, head_size])?, empty(DType::I32, &[batches, 0])?]))
    }

    pub fn rotate<'t>(&'t self, [k, k_out]: &'t [Tensor<'static>; 2]) -> AppendKv<'t, 'static> {
        AppendKv::new(k, &self.0[0], &self.0[1]).allow_fewer_rows(true).keys_out(k_out)
    }
}

#[pyfunction]
pub fn rope(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    let (queries, q_stages) = (call.in_and_out(["q", "q_out"])?, call.stages(Q_STAGES)?);
    let (positions, rope) = (call.tensor("positions")?, call.rope()?);
    let cos_sin = call.optional("cos_sin")?;
    let [q, q_out] = &queries;
    if !call.has("k") {
        let op = ApplyRope::new(q, &positions, q_out, rope).stages(q_stages.get());
        let names =
            [("src", "q"), ("dst", "q_out"), ("src_norm", "q_weight"), ("src_bias", "q_bias")];
        return call.launch(&with(op, cos_sin.as_ref(), ApplyRope::cos_sin), &names);
    }
    let (keys, k_stages) = (call.in_and_out(["k", "k_out"])?, call.stages(K_STAGES)?);
    let no_cache = NoCache::new("k", &keys[0])?;
    let op = no_cache.rotate(&keys).key_stages(k_stages.get()).rope(&positions, rope);
    let op = op.queries(q, q_out).query_stages(q_stages.get());
    call.launch(&with(op, cos_sin.as_ref(), AppendKv::cos_sin), NAMES)
}

#[pyfunction]
pub fn read_kv(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    call.writes(&["k_out", "v_out"]);
    let k_out = call.tensor("k_out")?;
    let (k_cache, values) = call.caches("v_out", false)?;
    let by_pages = call.has("pages");
    let indices = call.tensor(if by_pages { "pages" } else { "slots" })?;
    let rotation = call.rotation("deltas")?;

    let read = if by_pages { ReadKv::by_pages } else { ReadKv::by_rows };
    let mut op = read(&k_cache, &indices, &k_out);
    op = with(op, values.as_ref(), |op, [v_out, v_cache]| op.values(v_cache, v_out));
    op = with(op, rotation.as_ref(), |op, (deltas, rope)| op.rope(deltas, rope));
    op = with(op, call.value("k_hadamard")?, ReadKv::key_hadamard);
    op = with(op, call.value("v_hadamard")?, ReadKv::value_hadamard);
    call.launch(&op, NAMES)
}

#[pyfunction]
pub fn move_kv(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    const SRC: Encoded = Encoded { tensor: "src", scale: "", group_scales: "src_group_scales" };
    const DST: Encoded = Encoded { tensor: "dst", scale: "", group_scales: "dst_group_scales" };
    let mut call = Call::new(arguments)?;
    let format = call.format("format")?;
    let dst = call.encoded(DST, format, true)?;
    let src = if call.has("src") { call.encoded(SRC, format, false)? } else { dst.clone() };
    let (from, to) = (call.tensor("src_slots")?, call.tensor("dst_slots")?);
    let (by_pages, in_order) = (call.required("by_pages")?, call.required("in_order")?);

    let between = if by_pages { MoveKv::pages } else { MoveKv::slots };
    let keys = between(&src.k, &from, &dst.k, &to).in_order(in_order);
    match (&src.v, &dst.v) {
        (None, None) => call.launch(&keys, NAMES),
        (Some(src), Some(dst)) => {
            // The values are checked first, so that a refusal leaves the keys alone too.
            let values = between(src, &from, dst, &to).in_order(in_order);
            let values = call.place()?.device.check(&values).or_raise(NAMES)?;
            call.launch(&keys, NAMES)?;
            call.launch(&values, NAMES)
        }
        _ => refuse!("`src` and `dst` must both have their scales apart, or neither"),
    }
}

#[pyfunction]
pub fn shift(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    let format = call.format("format")?;
    let cache = call.encoded(K_CACHE, format, true)?.k;
    let (deltas, slots) = (call.tensor("deltas")?, call.optional("slots")?);
    let op = with(Shift::new(&cache, &deltas, call.rope()?), slots.as_ref(), Shift::rows);
    let op = with(op, call.value("hadamard")?, Shift::hadamard);
    call.launch(&op, &[("cache", "k_cache"), ("rows", "slots")])
}
