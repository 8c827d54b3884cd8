//! ggml's frequency formula, with YaRN, in f64.

use std::f64::consts::TAU;

use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Formula {
    pub base: f64,
    pub freq_factors: Option<Vec<f64>>,
    pub freq_scale: f64,
    pub ext_factor: f64,
    pub orig_ctx: Option<u64>,
    pub beta_fast: f64,
    pub beta_slow: f64,
    pub truncate: bool,
}

impl Formula {
    pub fn new(base: f64) -> Self {
        Self {
            base,
            freq_factors: None,
            freq_scale: 1.0,
            ext_factor: 0.0,
            orig_ctx: None,
            beta_fast: 32.0,
            beta_slow: 1.0,
            truncate: true,
        }
    }

    /// Whether a parameter other than the base differs from ggml's default.
    pub fn is_scaled(&self) -> bool {
        let orig_ctx = self.orig_ctx.filter(|&context| context == 0);
        *self != Self { orig_ctx, ..Self::new(self.base) }
    }

    /// One frequency for each pair's exponent.
    pub fn frequencies(
        &self,
        dims: u32,
        exponents: impl ExactSizeIterator<Item = u64>,
    ) -> Result<Vec<f64>> {
        self.check(exponents.len())?;
        let dims = f64::from(dims);
        let frequency = |(pair, exponent): (usize, u64)| {
            let factor = self.freq_factors.as_ref().map_or(1.0, |factors| factors[pair]);
            let kept = self.kept_share(dims, pair as f64);
            self.base.powf(-2.0 * exponent as f64 / dims) / factor
                * (self.freq_scale * (1.0 - kept) + kept)
        };
        Ok(exponents.enumerate().map(frequency).collect())
    }

    pub fn magnitude(&self) -> f64 {
        if self.ext_factor == 0.0 { 1.0 } else { 1.0 + 0.1 * (1.0 / self.freq_scale).ln() }
    }

    /// How much of a pair's frequency YaRN leaves uninterpolated.
    fn kept_share(&self, dims: f64, pair: f64) -> f64 {
        if self.ext_factor == 0.0 {
            return 0.0;
        }
        // A context of 0 puts both edges at −∞, so the ramp is a step after the first pair.
        let context = self.orig_ctx.unwrap_or(0) as f64;
        let edge =
            |revolutions: f64| dims * (context / (TAU * revolutions)).ln() / (2.0 * self.base.ln());
        let (low, high) = (edge(self.beta_fast), edge(self.beta_slow));
        let (low, high) = if self.truncate { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(dims - 1.0));
        self.ext_factor * (1.0 - ((pair - low) / (high - low).max(0.001)).clamp(0.0, 1.0))
    }

    fn check(&self, pairs: usize) -> Result<()> {
        let uses_yarn = self.ext_factor != 0.0;
        for (name, value, must_be_positive) in [
            ("base", self.base, true),
            ("freq_scale", self.freq_scale, true),
            ("ext_factor", self.ext_factor, false),
            ("beta_fast", self.beta_fast, uses_yarn),
            ("beta_slow", self.beta_slow, uses_yarn),
        ] {
            if !value.is_finite() || must_be_positive && value <= 0.0 {
                let expected = if must_be_positive { "positive and finite" } else { "finite" };
                return Err(Error::parameter(name, value, expected));
            }
        }
        if uses_yarn && self.orig_ctx.is_none() {
            return Err(Error::Missing { given: "ext_factor", missing: "orig_ctx" });
        }
        let Some(factors) = &self.freq_factors else { return Ok(()) };
        if factors.len() < pairs {
            let (found, expected) = (vec![factors.len() as u64], format!("hold {pairs} or more"));
            return Err(Error::Shape { operand: "freq_factors", found, expected });
        }
        match factors[..pairs].iter().find(|factor| !factor.is_finite() || **factor == 0.0) {
            Some(&factor) => Err(Error::parameter("freq_factors", factor, "finite and not 0")),
            None => Ok(()),
        }
    }
}
