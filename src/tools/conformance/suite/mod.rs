//! The generated suites: which cases there are.
//!
//! A new kernel variant can take half a second to compile, so the tables here pair their choices
//! up in turn instead of crossing them all.

mod attention;
mod attention_refusals;
mod copies;
mod heads;
mod large;
mod layers;
mod paged;
mod refusals;
mod serving;
mod spoil;

use super::Recipe;
use super::generate::Sketch;

const RANDOM_CASES: u64 = 60;

/// Every operation, dtype, mode, stage and layout, and every refusal. `seed` decides the values and
/// the details that the names leave open.
pub fn suite(seed: u64) -> Vec<Recipe> {
    let mut suite = Suite { seed, recipes: Vec::new() };
    copies::add(&mut suite);
    heads::add(&mut suite);
    layers::add(&mut suite);
    paged::add(&mut suite);
    serving::add(&mut suite);
    attention::add(&mut suite);
    attention_refusals::add(&mut suite);
    refusals::add(&mut suite);
    suite.recipes.extend((0..RANDOM_CASES).map(|index| Recipe::random(index, seed)));
    suite.recipes
}

/// Cases past the limits of a grid's axis, and at the sizes of a long prompt.
pub fn large_suite(seed: u64) -> Vec<Recipe> {
    let mut suite = Suite { seed, recipes: Vec::new() };
    large::add(&mut suite);
    suite.recipes
}

struct Suite {
    seed: u64,
    recipes: Vec<Recipe>,
}

impl Suite {
    fn add(&mut self, group: &str, sketch: impl Sketch) {
        self.recipes.push(Recipe::in_group(group, self.seed, sketch));
    }
}

/// Goes round `options`.
fn nth<T: Copy>(options: &[T], n: usize) -> T {
    options[n % options.len()]
}
