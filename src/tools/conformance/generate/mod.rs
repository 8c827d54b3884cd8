//! Building cases from short descriptions, whose open details are left to chance.

mod arrangement;
mod attention;
mod copies;
mod dice;
mod draft;
mod heads;
mod hiding;
mod indices;
mod layer;
mod moves;
mod random;
mod random_attention;
mod random_paged;
mod random_serving;
mod reads;
mod rotation;
mod scheme;
mod stages;
mod ties;
mod values;

pub(super) use arrangement::Arrangement;
pub(super) use attention::{Addressing, AttendedCache, Attention};
pub(super) use copies::{Base, Cpy, Set, SetRows, Window};
pub(crate) use dice::Dice;
pub(super) use draft::Draft;
pub(super) use heads::Heads;
pub(super) use hiding::{Lengths, Mask, Starts};
pub(super) use indices::Rows;
pub(super) use layer::{Sharing, Slots};
pub(super) use moves::Move;
pub(super) use reads::{Read, ReadLane};
pub(super) use rotation::Scaling;
pub(super) use scheme::{Scales, Scheme};
pub(super) use stages::{Norm, Table};
pub(super) use values::Values;

use std::fmt;

use super::{Case, Failure, Launch, Stop};
use crate::{Backend, DType, Device};

pub(super) const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];
/// The dtypes that take scales.
pub(super) const CODES: [DType; 4] = [DType::F8E4M3, DType::I8, DType::E2M1, DType::F8E5M2];
/// Those that llama.cpp has. The others come with the cases of [`CODES`].
pub(super) const CACHE_TYPES: [DType; 11] = {
    use DType::*;
    [F32, F16, Bf16, F8E4M3, F8E5M2, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Iq4Nl]
};

/// A description of a valid call. It displays as the end of its case's name.
pub(super) trait Sketch: fmt::Display + Send + Sync + 'static {
    fn op(&self) -> super::OpName;

    fn draw(&self, draft: &mut Draft);
}

/// A case that is yet to be generated, so that only one at a time takes memory.
pub struct Recipe {
    name: String,
    build: Box<dyn Fn() -> Case + Send + Sync>,
}

impl Recipe {
    fn new(name: String, seed: u64, sketch: impl Sketch) -> Self {
        Self::finished_by(name, seed, sketch, |case| case)
    }

    /// `finish` can spoil the drafted case, and make it expect a refusal.
    pub(super) fn finished_by(
        name: String,
        seed: u64,
        sketch: impl Sketch,
        finish: impl Fn(Case) -> Case + Send + Sync + 'static,
    ) -> Self {
        // Mixing in the name keeps a case the same when others are added or filtered out.
        let seed = name
            .bytes()
            .fold(seed, |seed, byte| fastrand::Rng::with_seed(seed ^ u64::from(byte)).u64(..));
        let case_name = name.clone();
        let build = move || {
            let mut draft = Draft::new(case_name.clone(), sketch.op(), seed);
            sketch.draw(&mut draft);
            finish(draft.case)
        };
        Self { name, build: Box::new(build) }
    }

    /// A small case of any kind. Each of `choices` settles one decision, and smaller numbers
    /// choose simpler things, so a property test shrinks the case by shrinking them.
    pub fn from_choices(choices: &[u32], seed: u64) -> Self {
        let mut dice = Dice::scripted(choices);
        let recipes = [random::recipe, random_serving::recipe, random_attention::recipe];
        let recipe = dice.pick(&recipes);
        recipe(&mut dice, "random", seed)
    }

    pub(super) fn random(index: u64, seed: u64) -> Self {
        random::recipe(&mut Dice::numbered(index, seed), &format!("random-{index}"), seed)
    }

    /// A random case with what serving engines add: scales, runs, further stages or padding.
    pub(super) fn random_serving(index: u64, seed: u64) -> Self {
        random_serving::recipe(&mut Dice::numbered(index, seed), &format!("random-{index}"), seed)
    }

    pub(super) fn random_attention(index: u64, seed: u64) -> Self {
        random_attention::recipe(&mut Dice::numbered(index, seed), &format!("random-{index}"), seed)
    }

    pub(super) fn in_group(group: &str, seed: u64, sketch: impl Sketch) -> Self {
        Self::new(format!("{}/{group}/{sketch}", sketch.op()), seed, sketch)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The case without its right outputs, which take most of the time to generate.
    pub fn draft(&self) -> Case {
        (self.build)()
    }

    /// The case for a device of `backend`. It expects the reference's bytes, except from the
    /// reference itself, which is held to those of an independent model.
    pub async fn case(&self, backend: Backend) -> Result<Case, Failure> {
        let draft = self.draft();
        if draft.expect.refused.is_some() {
            return Ok(draft);
        }
        let mut case = draft.with_modelled_result();
        if backend != Backend::Reference {
            let mut reference = case.execute(&Device::reference(), Launch::Direct).await?;
            if let Some(error) = reference.refusal {
                return Err(Stop::Refused(error).into());
            }
            reference.buffers.retain(|name, bytes| *bytes != case.buffers[name]);
            (case.expect.buffers, case.expect.row_fault) = (reference.buffers, reference.row_fault);
        }
        Ok(case)
    }

    /// Generates the case, runs it on `device` and judges the outcome.
    pub async fn check(&self, device: &Device) -> Result<(), Failure> {
        self.case(device.backend()).await?.check(device).await
    }
}

/// Sizes as they stand in a name.
fn sizes(shape: &[u64]) -> String {
    shape.iter().map(u64::to_string).collect::<Vec<_>>().join("x")
}

/// Writes `-word` for a value that is not the default of its type.
fn mention<T: Default + PartialEq + fmt::Debug>(
    f: &mut fmt::Formatter<'_>,
    value: T,
) -> fmt::Result {
    if value == T::default() { Ok(()) } else { write!(f, "-{}", word(value)) }
}

/// Writes the words whose flag is set.
fn mention_flags(f: &mut fmt::Formatter<'_>, flags: &[(bool, &str)]) -> fmt::Result {
    flags.iter().filter(|flag| flag.0).try_for_each(|flag| f.write_str(flag.1))
}

fn word(value: impl fmt::Debug) -> String {
    format!("{value:?}").to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}
