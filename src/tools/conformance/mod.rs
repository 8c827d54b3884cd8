//! Cases: operations with their inputs and right outputs, and the code that runs and judges them.
//!
//! The command, the tests and the browser demo share this module, so it is async underneath and
//! neither prints, spawns nor reads a clock. The file format is stable; this interface is not.
#![allow(missing_docs, reason = "docs/checking.md describes the fields")]

mod call;
mod case;
mod coding;
mod compare;
mod execute;
mod generate;
mod model;
mod read;
mod rope_spec;
mod routes;
mod subset;
mod suite;
mod view;

pub(crate) use case::Named;
pub use case::{AttentionSpec, Bytes, Case, Expect, OpName, PositionScale, Region, StageSpec};
pub(crate) use coding::{DYNAMIC, STATIC};
pub use compare::Failure;
pub use execute::{Launch, Outcome, Stop};
#[cfg(feature = "bench")]
pub(crate) use generate::Dice;
pub use generate::Recipe;
pub use read::{MAX_FILE_BYTES, MAX_LINE_BYTES, ReadError, read_cases};
pub use rope_spec::RopeSpec;
pub use subset::keep_subset;
pub use suite::{large_suite, suite};
pub use view::{QuantiserSpec, TensorSpec};

/// Whether `KVROPE_REQUIRE`, a comma-separated list, forbids skipping `part`: a back end, or `nvrtc`.
pub fn is_required(part: impl std::fmt::Display) -> bool {
    let list = std::env::var("KVROPE_REQUIRE").unwrap_or_default();
    list.split(',').any(|name| name.trim().eq_ignore_ascii_case(&part.to_string()))
}
