//! transformers' formulas for the frequencies and the magnitude, in f64.

use std::f64::consts::TAU;

use super::field::Field;
use super::parameters::Parameters;
use super::{ConfigError, Result};

/// Each pair's radians per position, and the factor on cosine and sine.
#[derive(Debug, PartialEq)]
pub(super) struct Spectrum {
    pub frequencies: Vec<f64>,
    pub magnitude: f64,
}

impl Spectrum {
    /// Without a `seq_len`, it refuses a scaling whose values depend on that.
    pub(super) fn new(parameters: &Parameters, seq_len: Option<u64>) -> Result<Self> {
        let spectrum = Self::at(parameters, seq_len.unwrap_or(0) as f64)?;
        if seq_len.is_none()
            && Self::at(parameters, u64::MAX as f64).ok().as_ref() != Some(&spectrum)
        {
            return Err(ConfigError::SeqLenNeeded);
        }
        Ok(spectrum)
    }

    fn at(parameters: &Parameters, seq_len: f64) -> Result<Self> {
        let aliases = &parameters.model.family.scalings;
        let usual = |name| aliases.get(name).map_or(name, String::as_str);
        let name = parameters.scaling_name();
        let spectrum = match name.optional(Field::text)?.map(usual) {
            None if parameters.get("factor").is_set() => Err(name.unexpected("a scaling")),
            None | Some("default" | "mrope") => plain(parameters),
            Some("linear") => linear(parameters),
            Some("dynamic") => dynamic(parameters, seq_len),
            Some("qwen") => doubling(parameters, seq_len),
            Some("yarn") => yarn(parameters),
            Some("longrope" | "su") => longrope(parameters, seq_len),
            Some("llama3") => llama3(parameters),
            Some("proportional") => proportional(parameters),
            Some(_) => Err(ConfigError::UnknownScaling { field: name.path(), name: name.quote() }),
        }?;
        if !spectrum.frequencies.iter().chain([&spectrum.magnitude]).all(|x| x.is_finite()) {
            return Err(parameters.not_finite());
        }
        Ok(spectrum)
    }

    /// `base^(−2i / dims)`. An odd `dims` is rounded up to whole pairs, as transformers does.
    fn geometric(base: f64, dims: usize) -> Self {
        let frequency = |first: usize| base.powf(-(first as f64) / dims as f64);
        Self { frequencies: (0..dims).step_by(2).map(frequency).collect(), magnitude: 1.0 }
    }

    fn map(mut self, scale: impl Fn(usize, f64) -> f64) -> Self {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            *frequency = scale(pair, *frequency);
        }
        self
    }
}

/// How many elements of a head rotate. Without `partial`, all of them do.
fn rotary_dims(parameters: &Parameters, partial: bool) -> Result<usize> {
    let model = parameters.model;
    let head_dim = model.head_dim()?;
    let (fraction, count) = (parameters.fraction(), model.special("rotary_dim"));
    // A count that the file states beats a share that it doesn't.
    let has_fraction =
        parameters.stated_fraction().is_set() || fraction.is_set() && !count.is_set();
    // The head of latent attention is already just the rotary share of the whole.
    let dims = if model.is_latent() {
        head_dim
    } else if partial && has_fraction {
        let dims = (head_dim as f64 * fraction.fraction()?) as usize;
        if dims < 2 {
            return Err(fraction.unexpected(format!("at least 2 of a head's {head_dim} elements")));
        }
        dims
    } else if count.is_set() {
        count.count(2, head_dim as u32)? as usize
    } else {
        head_dim
    };
    if dims.next_multiple_of(2) > head_dim {
        return Err(ConfigError::Invalid {
            field: model.stated("head_dim").path(),
            found: head_dim.to_string(),
            expected: "an even size, since the whole head rotates".into(),
        });
    }
    Ok(dims)
}

fn unscaled(parameters: &Parameters) -> Result<Spectrum> {
    Ok(Spectrum::geometric(parameters.theta().positive()?, rotary_dims(parameters, true)?))
}

fn plain(parameters: &Parameters) -> Result<Spectrum> {
    let dims = rotary_dims(parameters, parameters.model.family.partial)?;
    let scale = parameters.model.special("position_scale").optional(Field::positive)?;
    let spectrum = Spectrum::geometric(parameters.theta().positive()?, dims);
    Ok(spectrum.map(|_, frequency| frequency * scale.unwrap_or(1.0)))
}

fn linear(parameters: &Parameters) -> Result<Spectrum> {
    let factor = parameters.get("factor").positive()?;
    Ok(unscaled(parameters)?.map(|_, frequency| frequency / factor))
}

/// NTK scaling: the base grows with the sequence, or by Hunyuan's fixed `alpha`.
fn dynamic(parameters: &Parameters, seq_len: f64) -> Result<Spectrum> {
    let stretch = match parameters.get("alpha").nonzero()? {
        Some(alpha) => alpha,
        None => {
            let (factor, context) = (parameters.get("factor").positive()?, parameters.context()?);
            1.0 + factor * (seq_len / context - 1.0).max(0.0)
        }
    };
    stretched(parameters, stretch)
}

/// The first Qwen's NTK scaling: a stretch of 3, 7, 15 and so on as the sequence doubles.
fn doubling(parameters: &Parameters, seq_len: f64) -> Result<Spectrum> {
    let context = parameters.model.field("original_max_position_embeddings");
    let contexts = if seq_len == 0.0 { 1.0 } else { (seq_len / context.length()?).max(1.0) };
    stretched(parameters, 2.0 * contexts.log2().ceil().exp2() - 1.0)
}

/// Raises the base so that the slowest pair rotates `stretch` times slower.
fn stretched(parameters: &Parameters, stretch: f64) -> Result<Spectrum> {
    let dims = rotary_dims(parameters, true)?;
    let growth = stretch.powf(dims as f64 / (dims as f64 - 2.0));
    Ok(Spectrum::geometric(parameters.theta().positive()? * growth, dims))
}

/// Fast pairs keep their frequency, slow ones are divided by the factor, and a ramp joins them.
fn yarn(parameters: &Parameters) -> Result<Spectrum> {
    let original = parameters.original_context()?;
    let factor = parameters.get("factor");
    let factor =
        if factor.is_null() { parameters.context()? / original } else { factor.positive()? };
    let base = parameters.theta().positive()?;
    if base <= 1.0 {
        return Err(parameters.theta().unexpected("a base above 1, for yarn"));
    }
    let dims = rotary_dims(parameters, true)?;

    // The pair that makes this many revolutions over the original context.
    let pair_turning =
        |revolutions: f64| dims as f64 * (original / (revolutions * TAU)).ln() / (2.0 * base.ln());
    let mut low = pair_turning(parameters.get("beta_fast").nonzero()?.unwrap_or(32.0));
    let mut high = pair_turning(parameters.get("beta_slow").nonzero()?.unwrap_or(1.0));
    if parameters.get("truncate").optional(Field::flag)?.unwrap_or(true) {
        (low, high) = (low.floor(), high.ceil());
    }
    let (low, high) = (low.max(0.0), high.min(dims as f64 - 1.0));
    let width = if low == high { 0.001 } else { high - low };

    let spectrum = Spectrum::geometric(base, dims).map(|pair, frequency| {
        let ramp = ((pair as f64 - low) / width).clamp(0.0, 1.0);
        frequency * (1.0 - ramp + ramp / factor)
    });
    Ok(Spectrum { magnitude: yarn_magnitude(parameters, factor)?, ..spectrum })
}

fn yarn_magnitude(parameters: &Parameters, factor: f64) -> Result<f64> {
    if let Some(stated) = parameters.get("attention_factor").optional(Field::positive)? {
        return Ok(stated);
    }
    let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let weights =
        parameters.get("mscale").nonzero()?.zip(parameters.get("mscale_all_dim").nonzero()?);
    Ok(weights.map_or(gain(1.0), |(rotary, all)| gain(rotary) / gain(all)))
}

/// A divisor for each pair, from one list up to the original context and from another beyond it.
fn longrope(parameters: &Parameters, seq_len: f64) -> Result<Spectrum> {
    let original = parameters.original_context()?;
    let spectrum = unscaled(parameters)?;
    let divisors = |name| parameters.get(name).entries(spectrum.frequencies.len(), Field::positive);
    // Both are checked, so that a bad file fails at loading and not when a sequence grows.
    let (short, long) = (divisors("short_factor")?, divisors("long_factor")?);
    let (divisors, mscale) =
        if seq_len > original { (long, "long_mscale") } else { (short, "short_mscale") };

    let stated = parameters.get(mscale).or(parameters.get("attention_factor"));
    let magnitude = match stated.optional(Field::positive)? {
        Some(magnitude) => magnitude,
        None => {
            let factor = match parameters.get("factor").optional(Field::positive)? {
                Some(factor) => factor,
                None => parameters.context()? / original,
            };
            (1.0 + factor.max(1.0).ln() / original.ln()).sqrt()
        }
    };
    Ok(Spectrum { magnitude, ..spectrum.map(|pair, frequency| frequency / divisors[pair]) })
}

/// Like yarn, with a ramp over the number of revolutions in the original context.
fn llama3(parameters: &Parameters) -> Result<Spectrum> {
    let factor = parameters.get("factor").positive()?;
    let low = parameters.get("low_freq_factor").positive()?;
    let high = parameters.get("high_freq_factor").positive()?;
    let original = parameters.original_context()?;
    Ok(unscaled(parameters)?.map(|_, frequency| {
        let revolutions = original * frequency / TAU;
        let kept = match revolutions {
            _ if revolutions < low => 0.0,
            _ if revolutions > high => 1.0,
            _ => (revolutions - low) / (high - low),
        };
        frequency * (kept + (1.0 - kept) / factor)
    }))
}

/// The whole head is paired, and only the fastest pairs rotate.
fn proportional(parameters: &Parameters) -> Result<Spectrum> {
    let factor = parameters.get("factor").optional(Field::positive)?.unwrap_or(1.0);
    let fraction = parameters.fraction().optional(Field::fraction)?.unwrap_or(1.0);
    let dims = rotary_dims(parameters, false)?;
    let turning = (fraction * dims as f64 / 2.0) as usize;
    let spectrum = Spectrum::geometric(parameters.theta().positive()?, dims);
    Ok(spectrum.map(|pair, frequency| if pair < turning { frequency / factor } else { 0.0 }))
}
