//! Workloads and their timing, shared by the `kvrope` command and the browser demo. Not stable.
//!
//! Nothing here prints or blocks. A [`Runner`] takes one workload a step, so that its caller can
//! show progress:
//!
//! ```
//! use kvrope::bench::{Options, Report, Runner};
//!
//! # pollster::block_on(async {
//! let options = Options { filter: vec!["append_kv/f32-f16/1t".into()], ..Options::default() };
//! let mut runner = Runner::start(&kvrope::Device::cpu(), &options).await?;
//! while let Some(name) = runner.upcoming() {
//!     println!("{name}, {} to go", runner.remaining());
//!     runner.step().await;
//! }
//! let report = Report::new(vec![runner.finish()]);
//! assert_eq!(report.runs[0].workloads.len(), 1);
//! # Ok::<(), kvrope::Error>(()) }).unwrap();
//! ```

mod attention;
mod cases;
mod catalogue;
mod data;
mod layer;
mod places;
mod report;
mod runner;
mod sample;
mod source;
mod sweep;
mod workload;

pub use catalogue::{TOKEN_COUNTS, attention_for, for_model, overview, standard};
pub use report::{Failure, Measurement, Report, ReportError, Run};
pub use runner::{Options, Runner};
pub use sweep::sweep;
pub use workload::{Model, Values, Workload};
