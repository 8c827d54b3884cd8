//! Workloads on layouts that no list foresees: published models' heads in the engines' caches.

use serde_json::json;

use super::catalogue::label_of;
use super::workload::{Model, Values, Variant, Workload};
use crate::DType::{self, Bf16, F8E4M3, F16, F32};
use crate::conformance::{Dice, OpName as Op};
use crate::rope::model_types;
use crate::{Device, HfConfig, Preset};

const LAYOUTS: usize = 24;
/// A large workload is the longest whose layer fits in this. Two outgrow any device's caches.
const LARGE_BYTES: u64 = 256 << 20;
const MOST_TOKENS: u64 = 1 << 22;
const FEW_ENTRIES: u64 = 1024;

/// The write, the read, a move and attention, each small and large, on the layouts that `seed` draws.
pub fn sweep(seed: u64) -> Vec<Workload> {
    let (mut dice, families) = (Dice::seeded(seed), Vec::from_iter(model_types()));
    let draws = std::iter::repeat_with(|| {
        let model = model(&mut dice, &families)?;
        Some(write(&mut dice, &model).on(&label_of(&model).ok()?, &model))
    });
    // Not every format has room for every head, and attention takes none that splits its keys.
    let is_valid = |workload: &Workload| workload.compile(&Device::reference()).is_ok();
    let writes = draws.flatten().filter(is_valid).take(LAYOUTS);
    let small = writes.flat_map(operations).filter(is_valid);
    small.flat_map(|small| [large(&small), Some(small)]).flatten().collect()
}

/// One kind of layer of a family's default model, or what one rank has of it.
fn model(dice: &mut Dice, families: &[String]) -> Option<Model> {
    let file = json!({"text_config": {"model_type": dice.pick(families)}});
    let mut config = HfConfig::parse(&file.to_string()).ok()?;
    let layer_types = config.layer_types().ok()?;
    if !layer_types.is_empty() {
        config = config.layer_type(dice.pick(&layer_types));
    }
    let (model, ranks) = (Model::from_config(&config).ok()?, dice.pick(&[1, 1, 2, 4, 8]));
    let kv_heads = model.kv_heads.div_ceil(ranks);
    let q_heads = model.q_heads.div_ceil(ranks).next_multiple_of(kv_heads);
    Some(Model { q_heads, kv_heads, ..model })
}

/// The write of one token into some engine's cache.
fn write(dice: &mut Dice, model: &Model) -> Workload {
    use Variant::{Flat, Hadamard, KeyPages, Norm, Paged, PagesOf, TransposedV};
    let is_latent = matches!(model.values, Values::Latent(_));
    // The indexer is no layer of attention, and the catalogue has its one shape.
    let suits = |own: &Preset| own.splits_keys() == is_latent && *own != Preset::DeepSeekIndexer;
    let preset = dice.pick(&Vec::from_iter(Preset::ALL.iter().copied().filter(suits)));
    let any = dice.pick(&Vec::from_iter(DType::ALL.iter().copied().filter(|t| t.is_cache_type())));
    let (usual, pages) = (dice.pick(&[Bf16, F16, F8E4M3]), PagesOf(1 << dice.within(0..=8)));
    let layouts = [
        (any, vec![Flat]),
        (any, vec![pages]),
        (preset.codes(), vec![Variant::Preset(preset), pages]),
        (any, vec![Paged, pages]),
        (usual, vec![KeyPages, pages]),
        (usual, vec![TransposedV]),
    ];
    // A latent is one head, and its values are no tensor of their own.
    let (cache, mut variants) = dice.pick(if is_latent { &layouts[..3] } else { &layouts });
    let is_quantised = cache.is_block() || cache.takes_scale();
    variants.extend((is_quantised && dice.one_in(2)).then_some(Hadamard));
    variants.extend(dice.one_in(3).then_some(Norm));
    let floats = if dice.one_in(4) { F32 } else { Bf16 };
    Workload { variants, ..Workload::new(Op::AppendKv, floats, cache, 1) }
}

/// `write` and the other operations on its cache, at their small sizes.
fn operations(write: Workload) -> [Workload; 4] {
    let (floats, cache) = (write.src, write.dst);
    let reading = |op, dst, tokens, without: &[Variant]| {
        let mut workload = Workload { op, src: cache, dst, tokens, ..write.clone() };
        workload.variants.retain(|variant| !without.contains(variant));
        workload
    };
    let (unit, tokens) =
        if write.is_flat() { (Variant::Slots, 1) } else { (Variant::Pages, write.page_size()) };
    [
        write.clone(),
        reading(Op::ReadKv, floats, 1, &[Variant::Norm]),
        reading(Op::MoveKv, cache, tokens, &[Variant::Norm, Variant::Hadamard]).with(unit),
        reading(Op::Attend, floats, FEW_ENTRIES, &[Variant::Norm]),
    ]
}

fn large(small: &Workload) -> Option<Workload> {
    let fits = |workload: &Workload| {
        workload.footprint().is_ok_and(|buffers| buffers.iter().sum::<u64>() <= LARGE_BYTES)
    };
    Workload { tokens: MOST_TOKENS, ..small.clone() }.sizes().find(fits)
}
