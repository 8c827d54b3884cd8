//! The contract of the operations, on every available back end, and the checker itself.
//!
//! These are one binary, since linking is slow.

#[path = "../common/mod.rs"]
mod common;

mod accuracy;
mod arithmetic;
mod cache;
mod cli;
mod conversions;
mod handles;
mod judge;
mod layouts;
mod lists;
mod prepared;
mod presets;
mod properties;
mod reader;
mod refusals;
mod remedies;
mod scales;
mod stored;
mod suite;
mod support;
mod tokens;
mod views;

use common::wave;
use kvrope::conformance::{self, Case, Launch, Outcome, Recipe};
use kvrope::{Backend, Device};
use pollster::block_on;

/// The generated cases with `text` in their name, of which there must be some.
fn recipes(text: &str) -> Vec<Recipe> {
    let mut recipes = conformance::suite(0);
    recipes.retain(|recipe| recipe.name().contains(text));
    assert!(!recipes.is_empty(), "no case has `{text}` in its name");
    recipes
}

/// A case that expects the model's result.
fn modelled(recipe: &Recipe) -> Case {
    block_on(recipe.case(Backend::Reference)).unwrap()
}

fn on_cpu(case: &Case) -> Outcome {
    block_on(case.execute(&Device::reference(), Launch::Direct)).unwrap()
}

fn all_bytes(tensor: &kvrope::Tensor<'_>) -> Vec<u8> {
    tensor.buffer().read(0, tensor.buffer().len()).unwrap()
}
