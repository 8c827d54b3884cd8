//! How a tensor of codes gets its scales.

use std::fmt;

use super::{Arrangement, Draft, Values};
use crate::conformance::coding::{DYNAMIC, STATIC};
use crate::conformance::{QuantiserSpec, TensorSpec};
use crate::{DType, Device, Preset, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(in crate::tools::conformance) enum Scales {
    #[default]
    Constant,
    One,
    PerHead,
    /// Dynamic, for groups of this size.
    Groups(u64, DType),
    /// In the preset's own pages, for this head size. The sketch has its dtypes and widths.
    Preset(Preset, u64),
}

/// Scales and arithmetic.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(in crate::tools::conformance) struct Scheme {
    pub scales: Scales,
    pub quantiser: QuantiserSpec,
}

impl From<Scales> for Scheme {
    fn from(scales: Scales) -> Self {
        Self { scales, ..Self::default() }
    }
}

impl Scheme {
    pub fn dividing(mut self) -> Self {
        self.quantiser.divide = Some(true);
        self
    }

    pub fn rounding(mut self, first: DType) -> Self {
        self.quantiser.round_first = Some(first);
        self
    }

    pub fn least_peak(mut self, least: f32) -> Self {
        self.quantiser.least_peak = Some(least.into());
        self
    }

    pub fn least_scale(mut self, least: f32) -> Self {
        self.quantiser.least_scale = Some(least.into());
        self
    }

    pub fn powers_of_two(mut self) -> Self {
        self.quantiser.powers_of_two = Some(true);
        self
    }
}

impl Draft {
    /// [`add`](Self::add)s the operand `name`, with its scales.
    pub(super) fn add_scaled(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[u64],
        arrangement: Arrangement,
        Scheme { scales, quantiser }: Scheme,
    ) -> TensorSpec {
        if let Scales::Preset(preset, head_size) = scales {
            if !self.case.tensors.contains_key(name) {
                // A sketch that doesn't fit its preset gives a case that is refused, and so fails.
                let _ = self.add_pages(name, preset, shape, head_size, quantiser.round_first);
            }
            if let Some(tensor) = self.case.tensors.get(name) {
                return tensor.clone();
            }
        }
        let mut tensor = self.allocate(name, dtype, shape, arrangement);
        tensor.quantiser = Some(quantiser).filter(|_| quantiser != QuantiserSpec::default());
        self.bind(name, &tensor);
        let heads = tensor.sizes()[2] as u64;
        match scales {
            Scales::One => self.add_static_scales(name, 1),
            Scales::PerHead => self.add_static_scales(name, heads),
            Scales::Groups(group, dtype) => {
                let (mut shape, name) = (shape.to_vec(), format!("{name}{DYNAMIC}"));
                shape.last_mut().into_iter().for_each(|width| *width /= group);
                let like_codes = match arrangement {
                    Arrangement::Runs(_) => Arrangement::Columns,
                    other => other,
                };
                let arrangement = self.dice.pick(&[like_codes, like_codes, Arrangement::Scrambled]);
                let scales = self.allocate(&name, dtype, &shape, arrangement);
                self.bind(&name, &TensorSpec { scale: None, ..scales });
            }
            Scales::Constant | Scales::Preset(..) => {}
        }
        tensor
    }

    /// Few of these have an exact reciprocal. Among many, one is zero.
    fn add_static_scales(&mut self, owner: &str, count: u64) {
        let arrangement = self.dice.pick(&[Arrangement::Dense, Arrangement::Spaced]);
        let tensor = self.add(&format!("{owner}{STATIC}"), DType::F32, &[count], arrangement);
        let scale = |head| if head == 5 { 0.0 } else { 0.01 + 0.3 * self.rng.f32() };
        let scales = Vec::from_iter((0..count).map(scale));
        self.write(&tensor, bytemuck::cast_slice(&scales));
    }

    /// Adds both caches of `preset` for `k_cache`, and for any other name the one that has scales.
    fn add_pages(
        &mut self,
        name: &str,
        preset: Preset,
        shape: &[u64],
        head_size: u64,
        round_first: Option<DType>,
    ) -> Result<()> {
        let &[pages, page_size, heads, _] = shape else { return Ok(()) };
        let page_bytes = preset.page_bytes(page_size, heads, head_size)?;
        let arrangement =
            self.dice.pick(&[Arrangement::Dense, Arrangement::Dense, Arrangement::Pitched]);
        let pool = self.allocate(name, DType::U8, &[pages, page_bytes], arrangement);
        let bytes = Device::reference().placeholder_for(pool.layout()?);
        let caches = preset.caches(&bytes, page_size, heads, head_size)?;
        let views = match (name, caches.v) {
            ("k_cache", Some(v)) => vec![("k_cache", caches.k), ("v_cache", v)],
            (_, Some(v)) if caches.k.scales().is_none() => vec![(name, v)],
            _ => vec![(name, caches.k)],
        };
        for (name, view) in views {
            self.case.add_view(name, &pool.buffer, &view);
            if let Some(codes) = self.case.tensors.get_mut(name).filter(|_| view.scales().is_some())
            {
                codes.quantiser.get_or_insert_default().round_first = round_first;
                codes.scale = (preset == Preset::NvFp4).then_some(0.037_f32.into());
            }
        }
        Ok(())
    }

    /// Makes `name` exactly the view that `other` is, with the same scales.
    pub(super) fn alias(&mut self, name: &str, other: &str) {
        for suffix in ["", STATIC, DYNAMIC] {
            if let Some(tensor) = self.case.tensors.get(&format!("{other}{suffix}")).cloned() {
                self.bind(&format!("{name}{suffix}"), &tensor);
            }
        }
    }

    /// [`fill`](Self::fill)s the operand `name`, and its dynamic scales with it.
    pub(super) fn fill_scaled(&mut self, name: &str, values: Values, target: DType) {
        let coding = self.case.coding(name);
        if !coding.has_scales_in_a_tensor() {
            return self.fill(&coding.codes.clone(), values, target);
        }
        let floats = values.floats(coding.codes.len(), target, &mut self.rng);
        self.case.store(name, &floats);
    }
}

/// What follows the dtype in a name.
impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.scales {
            Scales::Constant => Ok(()),
            Scales::One => f.write_str("-static"),
            Scales::PerHead => f.write_str("-perhead"),
            Scales::Groups(group, dtype) => write!(f, "-per{group}{dtype}"),
            Scales::Preset(preset, _) => write!(f, "-{preset}"),
        }?;
        let QuantiserSpec { divide, round_first, least_peak, least_scale, powers_of_two } =
            self.quantiser;
        round_first.iter().try_for_each(|dtype| write!(f, "-via{dtype}"))?;
        let flags = [
            (divide.is_some(), "-divide"),
            (least_peak.is_some(), "-leastpeak"),
            (least_scale.is_some(), "-leastscale"),
            (powers_of_two.is_some(), "-pow2"),
        ];
        super::mention_flags(f, &flags)
    }
}
