//! The caches and layers of serving engines. Every name here has `/serving/` in it.
//!
//! Nearly every case takes a kernel of its own, so each combines several features.

mod layers;
mod layouts;
mod presets;
mod refusals;
mod scales;

pub(super) use layouts::unusual_heads;
pub(super) use presets::{preset_caches, preset_layer, preset_read};

use super::Suite;
use crate::conformance::Recipe;
use crate::conformance::generate::{Heads, Scheme, Sketch};

const RANDOM_CASES: u64 = 10;

pub(super) fn add(suite: &mut Suite) {
    presets::add(suite);
    scales::add(suite);
    layers::add(suite);
    layouts::add(suite);
    refusals::add(suite);
    let seed = suite.seed;
    suite.recipes.extend((0..RANDOM_CASES).map(|index| Recipe::random_serving(index, seed)));
}

impl Suite {
    fn serve(&mut self, group: &str, sketch: impl Sketch) {
        self.add(&format!("serving/{group}"), sketch);
    }
}

impl Heads {
    pub(super) fn scaled(self, scheme: impl Into<Scheme>) -> Self {
        Self { scheme: scheme.into(), ..self }
    }
}
