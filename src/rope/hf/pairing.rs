//! Which elements form a pair, and which axis of the position rotates it.

use super::family::Axes;
use super::field::Field;
use super::parameters::Parameters;
use super::{ConfigError, Result};
use crate::rope::{Rope, RopeMode};
use crate::tensor::MAX_HEAD_SIZE;

#[derive(Clone, Copy)]
pub(super) struct Pairing {
    mode: RopeMode,
    /// How the pairs are shared among the axes, where the mode doesn't say.
    axes: Option<Axes>,
}

impl Pairing {
    pub(super) fn of_mode(mode: RopeMode) -> Self {
        Self { mode, axes: None }
    }

    /// What the family's Hugging Face weights are laid out for.
    pub(super) fn of_family(parameters: &Parameters) -> Result<Self> {
        let model = parameters.model;
        let ask = |field: &Field, reason: &str, for_text| {
            Err(ConfigError::ModeNeeded { field: field.path(), reason: reason.into(), for_text })
        };
        let (family, model_type) = (model.family, &model.place.model_type);
        let Some(adjacent) = family.adjacent else {
            let reason = format!("is {}, so the family is unknown", model_type.quote());
            return ask(model_type, &reason, None);
        };
        let adjacent = model.special_flag("rope_interleave")?.unwrap_or(adjacent);
        let plain = if adjacent { RopeMode::Normal } else { RopeMode::Neox };
        let sections = section_field(parameters);
        match family.axes {
            _ if family.splits_pairs => {
                let reason = "names a family that rotates a pair's two elements by different axes";
                return ask(model_type, reason, Some(plain));
            }
            axes @ Some(Axes::Grid) => return Ok(Self { mode: plain, axes }),
            _ if !sections.is_set() => return Ok(Self::of_mode(plain)),
            // The families with adjacent pairs read the same sections in three different ways.
            None if adjacent => {
                return ask(&sections, "is not one that the model's family has", Some(plain));
            }
            _ => {}
        }
        let flag = parameters.get("mrope_interleaved");
        let axes = match (flag.optional(Field::flag)?, family.axes) {
            (Some(stated), Some(built)) if stated != (built == Axes::Interleaved) => {
                return ask(&flag, "contradicts the model's family", None);
            }
            (_, Some(built)) => built,
            (Some(true), None) => Axes::Interleaved,
            (_, None) => Axes::Sections,
        };
        Ok(match axes {
            Axes::Sections if !adjacent => Self::of_mode(RopeMode::Mrope),
            Axes::Interleaved if !adjacent => Self::of_mode(RopeMode::Imrope),
            _ => Self { mode: plain, axes: Some(axes) },
        })
    }

    /// A rotation of these pairs.
    pub(super) fn rope(self, parameters: &Parameters, frequencies: Vec<f64>) -> Result<Rope> {
        let (pairs, field) = (frequencies.len() as u32, section_field(parameters));
        let rope = Rope::from_frequencies(self.mode, frequencies);
        match (self.mode, self.axes) {
            (_, Some(axes)) => Ok(rope.axes(each_pairs_axis(axes, &field, pairs)?)),
            (RopeMode::Normal | RopeMode::Neox, None) => Ok(rope),
            (RopeMode::Vision, None) => Err(ConfigError::VisionMode),
            (RopeMode::Mrope, None) => {
                let [time, height, width] = covering_sizes(&field, pairs)?;
                Ok(rope.sections([time, height, width, 0]))
            }
            (RopeMode::Imrope, None) => {
                // Sections repeat when they end and transformers' interleaving doesn't, so cover
                // every pair.
                let [time, height, width] = sizes(&field)?;
                Ok(rope.sections([
                    time,
                    height,
                    width,
                    pairs.saturating_sub(time + height + width),
                ]))
            }
        }
    }
}

fn section_field<'a>(parameters: &Parameters<'a>) -> Field<'a> {
    parameters.get("mrope_section").or(parameters.model.default("mrope_section"))
}

fn sizes(field: &Field) -> Result<[u32; 3]> {
    let sizes = field.entries(3, |size| size.count(0, MAX_HEAD_SIZE as u32))?;
    Ok([sizes[0], sizes[1], sizes[2]])
}

fn covering_sizes(field: &Field, pairs: u32) -> Result<[u32; 3]> {
    let sizes = sizes(field)?;
    if sizes.iter().sum::<u32>() != pairs {
        return Err(field.unexpected(format!("sizes that add up to the {pairs} pairs of a head")));
    }
    Ok(sizes)
}

fn each_pairs_axis(axes: Axes, field: &Field, pairs: u32) -> Result<Vec<u8>> {
    let by = |axis: &dyn Fn(u32) -> u32| (0..pairs).map(|pair| axis(pair) as u8).collect();
    Ok(match axes {
        Axes::Sections => {
            let [time, height, _] = covering_sizes(field, pairs)?;
            by(&|pair| u32::from(pair >= time) + u32::from(pair >= time + height))
        }
        Axes::Interleaved => {
            let sizes = sizes(field)?;
            by(&|pair| if pair < 3 * sizes[pair as usize % 3] { pair % 3 } else { 0 })
        }
        Axes::TimeLast => {
            let [height, width, _] = covering_sizes(field, pairs)?;
            if height != width {
                return Err(field.unexpected("equal sizes for height and width, and then time's"));
            }
            by(&|pair| if pair < height + width { 1 + pair % 2 } else { 0 })
        }
        Axes::Grid => by(&|pair| pair % 2),
    })
}
