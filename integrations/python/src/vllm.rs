//! vLLM's operations. Their views are cut here, where that costs a fraction of what it does in
//! PyTorch.

use kvrope::{
    AppendKv, DType, Layout, MoveKv, Preset, Quantiser, ReadKv, RopeTable, Stages, Tensor,
};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;

use crate::call::Call;
use crate::error::{OrRaise, refuse};

type Operand = Tensor<'static>;

/// Each `kv_cache_dtype` of a cache with one static scale, and its codes if it has any.
const STATIC: [(&str, Option<DType>); 6] = [
    ("auto", None),
    ("float16", None),
    ("bfloat16", None),
    ("fp8", Some(DType::F8E4M3)),
    ("fp8_e4m3", Some(DType::F8E4M3)),
    ("fp8_e5m2", Some(DType::F8E5M2)),
];

/// Looks `kv_cache_dtype` up among those that an operation covers.
fn choose<T>(
    call: &mut Call<'_>,
    covered: impl Iterator<Item = (&'static str, T)> + Clone,
) -> PyResult<T> {
    let given: PyBackedStr = call.required("kv_cache_dtype")?;
    match covered.clone().find(|(name, _)| given == *name) {
        Some((_, choice)) => Ok(choice),
        None => {
            let names = Vec::from_iter(covered.map(|(name, _)| name)).join(", ");
            refuse!("`kv_cache_dtype` is `{given}`, but kvrope covers only {names}")
        }
    }
}

/// Takes a cache, and divides its codes by `scale` as vLLM does. Any other has the dtype `plain`.
fn static_cache(
    call: &mut Call<'_>,
    [name, scale]: [&'static str; 2],
    codes: Option<DType>,
    plain: DType,
    shaped: impl FnOnce(Operand) -> PyResult<Operand>,
) -> PyResult<Operand> {
    let cache = shaped(call.tensor_as(name, Some(codes.unwrap_or(plain)))?)?;
    if codes.is_none() || !call.has(scale) {
        call.ignore(scale);
        return Ok(cache);
    }
    let scaled = cache.with_static_scales(&call.tensor(scale)?).or_blame(scale)?;
    scaled.with_quantiser(Quantiser::new().divide(true)).or_blame(name)
}

/// Gives `tensor`, which must have `rank` axes, an axis of one head before its last.
fn one_head(name: &str, tensor: Operand, rank: usize) -> PyResult<Operand> {
    match tensor.shape() {
        shape @ [rows @ .., width] if shape.len() == rank => {
            tensor.reshape(&[rows, &[1, *width]].concat()).or_blame(name)
        }
        shape => refuse!("`{name}` has shape {shape:?}, but must have {rank} axes"),
    }
}

/// Cuts the last axis into heads, unless there is an axis of heads after the `rank` of the tokens.
fn heads(name: &str, tensor: Operand, rank: usize, head_size: u64) -> PyResult<Operand> {
    match tensor.shape().split_at_checked(rank) {
        Some((_, &[_, width])) if width == head_size => Ok(tensor),
        Some((tokens, &[width])) if head_size > 0 && width.is_multiple_of(head_size) => {
            tensor.reshape(&[tokens, &[width / head_size, head_size]].concat()).or_blame(name)
        }
        _ => {
            let found = tensor.shape();
            refuse!("`{name}` has shape {found:?}, but must hold heads of {head_size} a position")
        }
    }
}

/// At most the first `count` rows. A graph's padding has no slots.
fn first(count: u64, tensor: Operand) -> PyResult<Operand> {
    tensor.narrow(0, 0, count.min(tensor.shape()[0])).or_raise(&[])
}

/// Takes the table of cosines and sines, and makes the rotation that pairs elements for it.
fn rotation(call: &mut Call<'_>, offset: u32, inverse: bool) -> PyResult<(Operand, RopeTable)> {
    let table = call.tensor("cos_sin_cache")?;
    let mode = if call.required("is_neox")? { "neox" } else { "normal" };
    let dims = match *table.shape() {
        [_, dims] if dims > 0 && dims.is_multiple_of(2) => dims,
        ref found => refuse!("`cos_sin_cache` has shape {found:?}, but must be [N, 2 × pairs]"),
    };
    let spec = format!(
        r#"{{"given":{{"dims":{dims},"base":2,"mode":"{mode}","offset":{offset},"inverse":{inverse}}}}}"#
    );
    Ok((table, call.table(&spec)?))
}

#[pyfunction]
pub fn rotary_embedding(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    call.writes(&["query", "key"]);
    let (positions, head_size) = (call.tensor("positions")?, call.required("head_size")?);
    if positions.shape().len() > 2 {
        refuse!("`positions` has shape {:?}, but must be [T] or [B, T]", positions.shape());
    }
    let in_heads = |name, tensor| heads(name, tensor, positions.shape().len(), head_size);
    let query = in_heads("query", call.tensor("query")?)?;
    let key = call.optional("key")?.map(|key| in_heads("key", key)).transpose()?;
    let (offset, inverse) = (call.required("rope_dim_offset")?, call.required("inverse")?);
    let (table, rope) = rotation(&mut call, offset, inverse)?;

    // Without keys, the queries take their lane.
    let (name, keys) = key.as_ref().map_or(("query", &query), |key| ("key", key));
    let mut op = AppendKv::uncached(keys).keys_out(keys).rope(&positions, &rope).cos_sin(&table);
    (op.q, op.q_out) = key.as_ref().map(|_| (&query, &query)).unzip();
    let names = [("q", "query"), ("q_out", "query"), ("k", name), ("k_out", name)];
    call.launch(&op, &[&names[..], &[("cos_sin", "cos_sin_cache")]].concat())
}

#[pyfunction]
pub fn fused_qk_norm_rope(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    call.ignore("forced_token_heads_per_warp");
    call.writes(&["qkv"]);
    let qkv = heads("qkv", call.tensor("qkv")?, 1, call.required("head_dim")?)?;
    let mut count = |name| call.required::<u32>(name).map(u64::from);
    let (q, k, v) = (count("num_heads_q")?, count("num_heads_k")?, count("num_heads_v")?);
    if qkv.shape()[1] != q + k + v {
        refuse!("`qkv` has {} heads, but must have {q} + {k} + {v}", qkv.shape()[1]);
    }
    let (q, k) = (qkv.narrow(1, 0, q).or_blame("qkv")?, qkv.narrow(1, q, k).or_blame("qkv")?);
    let (q_weight, k_weight) = (call.tensor("q_weight")?, call.tensor("k_weight")?);
    let (positions, norm) =
        (call.tensor("position_ids")?, Stages::new().norm(call.required("eps")?));
    let (table, rope) = rotation(&mut call, 0, false)?;

    let op = AppendKv::uncached(&k).keys_out(&k).key_stages(norm.norm_weight(&k_weight));
    let op = op.queries(&q, &q).query_stages(norm.norm_weight(&q_weight));
    let names = [
        ("k", "qkv"),
        ("q_norm", "q_weight"),
        ("k_norm", "k_weight"),
        ("positions", "position_ids"),
        ("cos_sin", "cos_sin_cache"),
    ];
    call.launch(&op.rope(&positions, &rope).cos_sin(&table), &names)
}

#[pyfunction]
pub fn reshape_and_cache_flash(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    call.writes(&["key_cache", "value_cache"]);
    let codes = choose(&mut call, STATIC.into_iter())?;
    let (key, value) = (call.tensor("key")?, call.tensor("value")?);
    let slots = call.tensor("slot_mapping")?;
    let (key, value) = (first(slots.shape()[0], key)?, first(slots.shape()[0], value)?);
    let k_cache = static_cache(&mut call, ["key_cache", "k_scale"], codes, key.dtype(), Ok)?;
    let v_cache = static_cache(&mut call, ["value_cache", "v_scale"], codes, key.dtype(), Ok)?;
    let names = [
        ("k", "key"),
        ("v", "value"),
        ("k_cache", "key_cache"),
        ("v_cache", "value_cache"),
        ("rows", "slot_mapping"),
    ];
    call.launch(&AppendKv::new(&key, &k_cache, &slots).values(&value, &v_cache), &names)
}

/// The parts of DeepSeek V3.2's entries that hold the latent and the rotary key. The latter keeps
/// the model's dtype, and is absent from entries of 528 bytes.
fn deepseek_entries(
    entries: &Operand,
    latent: &Operand,
    rotary: &Operand,
) -> PyResult<[Operand; 2]> {
    if rotary.dtype().block_bytes() != 2 {
        return Err(PyTypeError::new_err("`k_pe` must be f16 or bf16 in fp8_ds_mla"));
    }
    let (shape, strides) = (entries.shape(), entries.layout().strides());
    let widths = (latent.shape()[2], rotary.shape()[2], shape[3]);
    if !matches!(widths, (512, 64, 656) | (512, 0, 528)) || strides[3] != 1 {
        refuse!(
            "in fp8_ds_mla, `kv_c`, `k_pe` and `kv_cache` must end in 512, 64 and 656 adjacent \
             bytes, or in 512, 0 and 528, not {widths:?}"
        );
    }
    let field = |dtype: DType, offset, width| {
        let steps = [strides[0], strides[1], 0, dtype.block_bytes()];
        let layout = Layout::strided(dtype, &[shape[0], shape[1], 1, width], &steps, offset)?;
        Tensor::new(entries.buffer().clone(), layout)
    };
    let fields = || {
        let (codes, scales) = (field(DType::F8E4M3, 0, 512)?, field(DType::F32, 512, 4)?);
        Ok([Preset::DeepSeekV32.scaled(&codes, &scales)?, field(rotary.dtype(), 528, widths.1)?])
    };
    fields().or_blame("kv_cache")
}

#[pyfunction]
pub fn concat_and_cache_mla(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    call.writes(&["kv_cache"]);
    let covered = STATIC.into_iter().map(|(name, codes)| (name, Some(codes)));
    let choice = choose(&mut call, covered.chain([("fp8_ds_mla", None)]))?;
    if call.required::<bool>("skip_scale")? || choice.is_none() {
        call.ignore("scale");
    }
    let (latent, rotary) = (call.tensor("kv_c")?, call.tensor("k_pe")?);
    let slots = call.tensor("slot_mapping")?;
    let latent = first(slots.shape()[0], one_head("kv_c", latent, 2)?)?;
    let rotary = first(slots.shape()[0], one_head("k_pe", rotary, 2)?)?;
    let (latent_width, rotary_width) = (latent.shape()[2], rotary.shape()[2]);

    let shaped = |cache| one_head("kv_cache", cache, 3);
    let [latents, rotaries] = match choice {
        None => {
            let entries = shaped(call.tensor_as("kv_cache", Some(DType::U8))?)?;
            deepseek_entries(&entries, &latent, &rotary)?
        }
        Some(codes) => {
            let cache =
                static_cache(&mut call, ["kv_cache", "scale"], codes, latent.dtype(), shaped)?;
            if cache.shape()[3] != latent_width + rotary_width {
                refuse!("`kv_cache` must end in {latent_width} + {rotary_width} elements");
            }
            let part = |start, len| cache.narrow(3, start, len).or_blame("kv_cache");
            [part(0, latent_width)?, part(latent_width, rotary_width)?]
        }
    };
    let names = [
        ("k", "k_pe"),
        ("v", "kv_c"),
        ("k_cache", "kv_cache"),
        ("v_cache", "kv_cache"),
        ("rows", "slot_mapping"),
    ];
    call.launch(&AppendKv::new(&rotary, &rotaries, &slots).values(&latent, &latents), &names)
}

/// What the four bytes of an indexer's scale hold.
#[derive(Clone, Copy, PartialEq)]
enum IndexerScale {
    Exact,
    PowerOfTwo,
    /// The exponent of that power of two, in each byte.
    FourExponents,
}

/// Views the f32 scales of an indexer's `cache` as the exponent that a store writes to the first
/// byte of each, that byte three times over, and the three bytes behind it.
fn exponents(cache: &Operand, scales: &Operand) -> kvrope::Result<[Operand; 3]> {
    let (sizes, steps) = (scales.shape(), scales.layout().strides());
    let groups = sizes[3];
    let bytes = |dtype, [heads, width]: [u64; 2], [head, step]: [u64; 2], first| {
        let (shape, strides) =
            ([sizes[0], sizes[1], heads, width], [steps[0], steps[1], head, step]);
        let layout = Layout::strided(dtype, &shape, &strides, scales.layout().offset() + first)?;
        Tensor::new(scales.buffer().clone(), layout)
    };
    Ok([
        cache.with_dynamic_scales(&bytes(DType::U8, [1, groups], [0, 4], 0)?)?,
        bytes(DType::I8, [groups, 3], [4, 0], 0)?,
        bytes(DType::I8, [groups, 3], [4, 1], 1)?,
    ])
}

#[pyfunction]
pub fn indexer_k_quant_and_cache(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    call.writes(&["kv_cache"]);
    let covered = [
        ("ue8m0", IndexerScale::PowerOfTwo),
        ("mxfp8", IndexerScale::FourExponents),
        ("float32", IndexerScale::Exact),
        ("fp8", IndexerScale::Exact),
        ("fp8_e4m3", IndexerScale::Exact),
    ];
    let scale = choose(&mut call, covered.into_iter())?;
    let k = one_head("k", call.tensor("k")?, 2)?;
    let (preset, head_size) = (Preset::DeepSeekIndexer, k.shape()[2]);
    let (given, group) = (call.required::<u64>("quant_block_size")?, preset.group(head_size));
    if given != group {
        refuse!("`quant_block_size` is {given}, but must be {group}");
    }
    let slots = first(k.shape()[0], call.tensor("slot_mapping")?)?;
    let bytes = call.tensor_as("kv_cache", Some(DType::U8))?;
    let [pages, page_size, entry] = *bytes.shape() else {
        refuse!("`kv_cache` has shape {:?}, but must have 3 axes", bytes.shape());
    };
    let cache = || {
        let rows = bytes.reshape(&[pages, page_size.saturating_mul(entry)])?;
        let powers_of_two = scale != IndexerScale::Exact;
        let quantiser = preset.quantiser().powers_of_two(powers_of_two).divide(!powers_of_two);
        preset.caches(&rows, page_size, 1, head_size)?.k.with_quantiser(quantiser)
    };
    let cache = cache().or_blame("kv_cache")?;
    let names = [("k_cache", "kv_cache"), ("rows", "slot_mapping")];
    let Some(scales) = cache.scales().filter(|_| scale == IndexerScale::FourExponents) else {
        return call.launch(&AppendKv::new(&k, &cache, &slots), &names);
    };
    let [cache, first, rest] = exponents(&cache, scales).or_blame("kv_cache")?;
    call.launch_with(&names, |stream| {
        stream.run(&AppendKv::new(&k, &cache, &slots))?;
        stream.run(&MoveKv::slots(&first, &slots, &rest, &slots))
    })
}

/// `gather_and_maybe_dequant_cache`, once Python has found each token's slot.
#[pyfunction]
pub fn gather_slots(arguments: &Bound<'_, PyDict>) -> PyResult<()> {
    let mut call = Call::new(arguments)?;
    call.writes(&["dst"]);
    let codes = choose(&mut call, STATIC.into_iter())?;
    let (dst, slots) = (one_head("dst", call.tensor("dst")?, 2)?, call.tensor("slots")?);
    let dst = first(slots.shape()[0], dst)?;
    let shaped = |cache| one_head("src_cache", cache, 3);
    let cache = static_cache(&mut call, ["src_cache", "scale"], codes, dst.dtype(), shaped)?;
    let names = [("k_cache", "src_cache"), ("k_out", "dst"), ("rows", "num_tokens")];
    call.launch(&ReadKv::by_rows(&cache, &slots, &dst), &names)
}
