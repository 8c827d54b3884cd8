//! The lists of workloads.

use std::collections::HashSet;

use super::workload::{Model, Values, Variant, Workload};
use crate::DType::{self, Bf16, F8E4M3, F16, F32, Iq4Nl, Q4_0, Q8_0};
use crate::conformance::OpName as Op;
use crate::{Device, Error, Format, Preset, Result, RopeMode};

/// From one decoded token to a long prompt.
pub const TOKEN_COUNTS: [u64; 5] = [1, 32, 512, 4096, LARGE];
/// Where every operation is bound by memory alone: 256 MiB of f32 queries.
const LARGE: u64 = 16_384;
/// The side of a matrix that is as large.
const SQUARE: u64 = 8192;
const OVERVIEW_TOKENS: u64 = 4096;
const MAX_HEADS: u64 = 1024;

/// One screen's worth, at sizes that nearly every device has room for.
pub fn overview() -> Vec<Workload> {
    let prompt = |op, dst| Workload::new(op, F32, dst, OVERVIEW_TOKENS);
    let mut list = vec![
        prompt(Op::Set, F32).with(Variant::Copying),
        prompt(Op::Cpy, F16),
        prompt(Op::Rope, F32),
        prompt(Op::SetRows, F16),
    ];
    let layer = prompt(Op::AppendKv, F16);
    for fused in [prompt(Op::RopeSetRows, F16), Workload { tokens: 1, ..layer.clone() }, layer] {
        list.extend([fused.clone(), fused.with(Variant::Unfused)]);
    }
    list.push(prompt(Op::AppendKv, Q8_0));
    list.extend([Bf16, F8E4M3, Q8_0, Q4_0].map(|cache| attend(cache, [1, 32_768])));
    list
}

/// The whole catalogue. It is the same for every device, so that reports can be compared.
pub fn standard() -> Vec<Workload> {
    let mut list = single_operations();
    list.extend(fused_operations());
    for (label, model) in other_models() {
        let ops = [(Op::Rope, F32, F32), (Op::RopeSetRows, F32, F16), (Op::AppendKv, Bf16, Bf16)];
        list.extend(ops.map(|(op, src, dst)| large(op, src, dst).on(label, &model)));
    }
    list.extend(reads_and_moves());
    list.extend(serving_engines());
    list.extend(unusual_layouts());
    list.extend(attention());
    list.extend(overview());
    let mut names = HashSet::new();
    list.retain(|workload| names.insert(workload.to_string()));
    list
}

/// `append_kv` on a model's own heads at each of `tokens`, fused beside unfused.
pub fn for_model(model: &Model, src: DType, cache: DType, tokens: &[u64]) -> Result<Vec<Workload>> {
    let label = label_of(model)?;
    let fused = |tokens| Workload::new(Op::AppendKv, src, cache, tokens).on(&label, model);

    // Refuses a shape or dtype that no device could run.
    fused(1).compile(&Device::reference())?;
    Ok(tokens
        .iter()
        .flat_map(|&count| [fused(count), fused(count).with(Variant::Unfused)])
        .collect())
}

/// Attention for one new token, on a model's own heads. A Hadamard transform in `format` is taken to
/// be as long as a head allows.
pub fn attention_for(model: &Model, format: Format, entries: u64) -> Result<Workload> {
    let variant = format.preset.map(Variant::Preset).or(format.hadamard.map(|_| Variant::Hadamard));
    let workload = attend(format.dtype, [1, entries]).on(&label_of(model)?, model);
    let workload = Workload { variants: Vec::from_iter(variant), ..workload };
    workload.compile(&Device::reference())?;
    Ok(workload)
}

pub(super) fn label_of(model: &Model) -> Result<String> {
    let Model { q_heads, kv_heads, head_size, rope, values } = model;
    for (name, heads) in [("heads", *q_heads), ("kv_heads", *kv_heads)] {
        if !(1..=MAX_HEADS).contains(&heads) {
            return Err(Error::parameter(name, heads as f64, format!("from 1 to {MAX_HEADS}")));
        }
    }
    let pairs = rope.frequencies()?.len();
    let values = match *values {
        Values::Heads(size) if size == *head_size => String::new(),
        Values::Heads(size) => format!("v{size}"),
        Values::Latent(size) => format!("+{size}"),
    };
    Ok(format!("{q_heads}x{kv_heads}x{head_size}{values}-{}{}", rope.mode(), 2 * pairs))
}

fn large(op: Op, src: DType, dst: DType) -> Workload {
    Workload::new(op, src, dst, LARGE)
}

fn single_operations() -> Vec<Workload> {
    let encoded =
        || DType::ALL.iter().copied().filter(|dtype| dtype.is_block() || dtype.takes_scale());
    let square = |op, src, dst, variant| Workload::new(op, src, dst, SQUARE).with(variant);
    let mut list = vec![
        large(Op::Cpy, F32, F32),
        large(Op::Cpy, F32, F16),
        large(Op::Cpy, F32, F32).with(Variant::Permuted),
        square(Op::Cpy, F32, F32, Variant::Transposed),
        square(Op::Cpy, F16, F16, Variant::Transposed),
        square(Op::Cpy, F32, F16, Variant::Transposed),
        large(Op::Cpy, F32, F32).with(Variant::Hadamard),
    ];
    list.extend(encoded().map(|dtype| large(Op::Cpy, F32, dtype)));
    list.extend(encoded().map(|dtype| large(Op::Cpy, dtype, F32)));
    list.extend([Variant::Copying, Variant::InPlace].map(|how| square(Op::Set, F32, F32, how)));
    list.extend([F16].into_iter().chain(encoded()).map(|dtype| large(Op::SetRows, F32, dtype)));
    list.extend([
        large(Op::Rope, F32, F32),
        large(Op::Rope, Bf16, Bf16),
        large(Op::Rope, F32, F32).with(Variant::Norm),
        large(Op::Shift, F16, F16),
        large(Op::Shift, Q8_0, Q8_0),
        large(Op::Shift, Q8_0, Q8_0).with(Variant::Hadamard),
    ]);
    list
}

fn fused_operations() -> Vec<Workload> {
    let append = |src, dst| large(Op::AppendKv, src, dst);
    let at = |workload: &Workload, tokens| Workload { tokens, ..workload.clone() };
    let mut list = Vec::new();
    for fused in [large(Op::RopeSetRows, F32, F16), append(F32, F16)] {
        let pair = [fused.clone(), fused.with(Variant::Unfused)];
        list.extend(TOKEN_COUNTS.iter().flat_map(|&n| pair.each_ref().map(|one| at(one, n))));
    }
    for workload in [
        append(F32, F16).with(Variant::Norm),
        append(F32, Q8_0),
        append(F32, Q8_0).with(Variant::Hadamard),
        append(F32, Q4_0),
        append(F32, Iq4Nl),
        append(Bf16, Bf16),
        append(Bf16, F8E4M3),
        append(Bf16, F8E4M3).with(Variant::QFp8),
    ] {
        list.extend(TOKEN_COUNTS.map(|tokens| at(&workload, tokens)));
    }
    let rotary = Model::new(128, 1, 64, RopeMode::Normal, 64);
    let deepseek = Model { values: Values::Latent(512), ..rotary };
    for workload in [
        append(Bf16, Bf16).with(Variant::Packed),
        append(Bf16, Bf16).with(Variant::Paged),
        Workload { model: deepseek, ..append(Bf16, Bf16).with(Variant::Latent) },
    ] {
        list.extend([1, LARGE].map(|tokens| at(&workload, tokens)));
    }
    list
}

/// Each at the least size that it has, and at the largest.
fn reads_and_moves() -> Vec<Workload> {
    let cache_types = DType::ALL.iter().filter(|dtype| dtype.is_cache_type());
    let mut list = Vec::from_iter(cache_types.map(|&dtype| large(Op::ReadKv, dtype, F16)));
    list.push(large(Op::ReadKv, Q8_0, Q8_0));
    list.push(large(Op::ReadKv, Q8_0, F16).with(Variant::HadamardDeltas));
    for dtype in [F16, Q8_0, Q4_0] {
        // One call moves K and V, as the heads of one cache.
        let model = Model { kv_heads: 2 * Model::default().kv_heads, ..Model::default() };
        let moves = Workload { model, ..large(Op::MoveKv, dtype, dtype) };
        let kinds = [Variant::Slots, Variant::Staged, Variant::Pages];
        list.extend(kinds.map(|kind| moves.clone().with(kind)));
    }
    list.into_iter().flat_map(|large| [large.sizes().last(), Some(large)]).flatten().collect()
}

/// Each write at the sizes of a decoding batch, a chunk and a prompt, and each read at its ends.
fn serving_engines() -> Vec<Workload> {
    let mut writes = vec![
        large(Op::AppendKv, Bf16, F8E4M3).with(Variant::StaticScales),
        large(Op::AppendKv, Bf16, Bf16).with(Variant::CosSin),
        large(Op::AppendKv, Bf16, Bf16).with(Variant::KeyPages),
    ];
    let mut reads = vec![large(Op::ReadKv, Bf16, Bf16).with(Variant::KeyPages)];
    for &preset in Preset::ALL {
        let rotary = Model::new(0, 1, 64, RopeMode::Normal, 64);
        let model = match preset {
            Preset::DeepSeekV32 => Model { values: Values::Latent(512), ..rotary },
            Preset::DeepSeekV4 => Model { values: Values::Latent(448), ..rotary },
            Preset::DeepSeekIndexer => Model::new(0, 1, 128, RopeMode::Neox, 64),
            _ => Model::default(),
        };
        // With one head, it takes more tokens to be bound by memory alone.
        let tokens = LARGE * 8 / model.kv_heads;
        let workload = |op, src, dst| Workload {
            model: model.clone(),
            ..Workload::new(op, src, dst, tokens).with(Variant::Preset(preset))
        };
        writes.push(workload(Op::AppendKv, Bf16, preset.codes()));
        reads.push(workload(Op::ReadKv, preset.codes(), Bf16));
    }
    let writes = writes.iter().flat_map(|write| at_sizes(write, &[1, 32, 512, LARGE]));
    writes.chain(reads.iter().flat_map(|read| at_sizes(read, &[1]))).collect()
}

/// What real models and engines have, but not most of them.
fn unusual_layouts() -> Vec<Workload> {
    let layer = large(Op::AppendKv, Bf16, Bf16);
    let on = |label, model| layer.clone().on(label, &model);
    let partial = on("partial", Model::new(32, 8, 128, RopeMode::Neox, 64));
    let minimax = partial.clone().with(Variant::Norm);
    let others = [
        on("d100", Model::new(40, 10, 100, RopeMode::Neox, 100)),
        on("d80-rotary20", Model::new(48, 12, 80, RopeMode::Neox, 20)),
        layer.clone().with(Variant::Off(4)),
        layer.clone().with(Variant::Off(2)),
        partial.with(Variant::Unprepared),
        layer.clone().with(Variant::TransposedV),
        large(Op::Cpy, F32, F16).with(Variant::TransposedV),
    ];
    let others = others.iter().flat_map(|workload| at_sizes(workload, &[1]));
    others.chain(at_sizes(&minimax, &[1, 32, 128, 512])).collect()
}

/// Decoding attention. Its name has the caches' dtype, and then that of the queries and the output.
fn attend(cache: DType, [sequences, entries]: [u64; 2]) -> Workload {
    let floats = if cache == F16 { F16 } else { Bf16 };
    Workload { sequences, ..Workload::new(Op::Attend, cache, floats, entries) }
}

fn attention() -> Vec<Workload> {
    const LONG: [u64; 2] = [1, 131_072];
    const BATCH: [u64; 2] = [64, 4096];
    let usual = [F16, Bf16, Q8_0, Q4_0];
    let mut list = Vec::new();
    for cache in usual {
        let sizes = [[1, 1024], [1, 32_768], LONG, [16, 4096], BATCH];
        list.extend(sizes.map(|size| attend(cache, size)));
    }
    for &cache in DType::ALL.iter().filter(|dtype| dtype.is_cache_type()) {
        match cache {
            F32 => list.push(attend(cache, [1, 32_768])),
            _ if usual.contains(&cache) => {}
            _ => list.extend([LONG, BATCH].map(|size| attend(cache, size))),
        }
    }
    // DeepSeek's presets split a key in two, or have no values.
    use Preset::{Fp8PerHead, Int8PerHead, MxFp4, MxFp8, NvFp4};
    for preset in [Fp8PerHead, Int8PerHead, MxFp8, MxFp4, NvFp4] {
        list.extend(
            [LONG, BATCH].map(|size| attend(preset.codes(), size).with(Variant::Preset(preset))),
        );
    }
    let heads = |q_heads, kv_heads, size: u32| {
        Model::new(q_heads, kv_heads, size.into(), RopeMode::Neox, size)
    };
    for cache in [Bf16, Q8_0, Q4_0] {
        let long = attend(cache, LONG);
        list.extend(
            [Variant::Pages, Variant::Drafts, Variant::Hadamard].map(|how| long.clone().with(how)),
        );
        list.extend([Variant::Pages, Variant::Paged].map(|how| attend(cache, BATCH).with(how)));
        list.push(attend(cache, [64, 65_536]).with(Variant::Ragged));
        // Each cache is as large as the usual one.
        list.extend([
            long.clone().on("d64", &heads(64, 16, 64)),
            long.clone().on("d256", &heads(16, 4, 256)),
            long.clone().on("group1", &heads(8, 8, 128)),
            long.clone().on("group8", &heads(64, 8, 128)),
            long.on("group16", &heads(128, 8, 128)),
            attend(cache, [8, 131_072]).on("one-kv-head", &heads(8, 1, 128)),
        ]);
    }
    // As llama.cpp calls it.
    for cache in [F16, Q8_0, Q4_0] {
        let masked = |size| Workload { dst: F32, ..attend(cache, size).with(Variant::Mask) };
        list.extend([[1, 1024], [1, 32_768], LONG].map(masked));
    }
    let model = Model { values: Values::Latent(512), ..heads(16, 1, 64) };
    let latent = |cache, size| Workload {
        model: model.clone(),
        ..attend(cache, size).with(Variant::Latent)
    };
    list.extend([latent(Bf16, LONG), latent(Bf16, BATCH), latent(Q8_0, BATCH)]);
    list
}

/// At each of the `smaller` token counts, and then at its own.
fn at_sizes(workload: &Workload, smaller: &[u64]) -> Vec<Workload> {
    let counts = smaller.iter().filter(|&&count| count < workload.tokens).chain([&workload.tokens]);
    counts.map(|&tokens| Workload { tokens, ..workload.clone() }).collect()
}

/// Larger heads come in smaller numbers, which keeps a token about the same size.
fn other_models() -> [(&'static str, Model); 8] {
    let whole =
        |q_heads, size: u32| Model::new(q_heads, q_heads / 4, size.into(), RopeMode::Neox, size);
    let latent = Model::new(8, 2, 576, RopeMode::Normal, 64);
    [
        ("d64", whole(64, 64)),
        ("d80", whole(48, 80)),
        ("d96", whole(40, 96)),
        ("d256", whole(16, 256)),
        ("d576", Model { rope: latent.rope.clone().offset(512), ..latent }),
        ("partial", Model::new(32, 8, 128, RopeMode::Neox, 64)),
        ("normal", Model::new(32, 8, 128, RopeMode::Normal, 128)),
        ("imrope", Model::new(32, 8, 128, RopeMode::Imrope, 128)),
    ]
}
