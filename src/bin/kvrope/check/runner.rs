//! Runs checks on several threads, and reports them as they finish.

use std::borrow::Cow;
use std::error::Error;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Instant;

use indicatif::ProgressBar;
use kvrope::Device;
use kvrope::conformance::{Case, Launch, Recipe};

use super::stress::{Company, Stress};
use super::tally::Tally;

pub enum Check {
    Stored(Box<Case>),
    Generated(Recipe),
    Stress { stress: Stress, seed: u64 },
}

enum Verdict {
    Passed { remark: Option<String> },
    Failed { why: String, case: Option<Box<Case>> },
}

impl Check {
    pub fn name(&self) -> &str {
        match self {
            Self::Stored(case) => &case.name,
            Self::Generated(recipe) => recipe.name(),
            Self::Stress { stress, .. } => &stress.name,
        }
    }

    /// Its operands and arguments, if it is a single case.
    pub fn draft(&self) -> Option<Cow<'_, Case>> {
        match self {
            Self::Stored(case) => Some(Cow::Borrowed(case)),
            Self::Generated(recipe) => Some(Cow::Owned(recipe.draft())),
            Self::Stress { .. } => None,
        }
    }

    fn company(&self) -> Company {
        if let Self::Stress { stress, .. } = self { stress.company } else { Company::Any }
    }

    fn run(&self, device: &Device, launches: &[Launch]) -> Verdict {
        let failed = |why| Verdict::Failed { why, case: None };
        let through_each = |case: &Case| {
            let mut launches = launches_of(case, launches).into_iter();
            launches.try_for_each(|launch| pollster::block_on(case.check_through(device, launch)))
        };
        let check = |case: &Case| match through_each(case) {
            Ok(()) => Verdict::Passed { remark: None },
            Err(why) => Verdict::Failed { why: why.to_string(), case: Some(case.clone().into()) },
        };
        let verdict = catch_unwind(AssertUnwindSafe(|| match self {
            Self::Stored(case) => check(case),
            Self::Generated(recipe) => match pollster::block_on(recipe.case(device.backend())) {
                Ok(case) => check(&case),
                Err(why) => failed(format!("on the reference: {why}")),
            },
            Self::Stress { stress, seed } => {
                stress.run(device, *seed).map_or_else(failed, |remark| Verdict::Passed { remark })
            }
        }));
        verdict.unwrap_or_else(|_| failed("panicked".into()))
    }
}

pub fn launches_of(case: &Case, asked: &[Launch]) -> Vec<Launch> {
    if asked.is_empty() { vec![case.usual_launch()] } else { asked.to_vec() }
}

pub fn run(
    device: &Device,
    checks: &[&Check],
    launches: &[Launch],
    jobs: usize,
    tally: &mut Tally,
) -> Result<(), Box<dyn Error>> {
    let (start, mut right) = (Instant::now(), 0);
    let progress = ProgressBar::new(checks.len() as u64);
    let mut report = |check: &Check, verdict| {
        let say = |label, text| {
            let line = format!("{label} {} {}: {text}", device.backend(), check.name());
            progress.suspend(|| writeln!(std::io::stdout(), "{line}"))
        };
        progress.inc(1);
        match verdict {
            Verdict::Passed { remark } => {
                right += 1;
                tally.pass();
                Ok(remark.map_or(Ok(()), |remark| say("note", remark))?)
            }
            Verdict::Failed { why, case } => {
                say("FAIL", why)?;
                Ok(tally.fail(case.as_deref())?)
            }
        }
    };
    let keeping = |company| checks.iter().copied().filter(move |check| check.company() == company);
    let mut batches = vec![keeping(Company::Small).collect()];
    batches.extend(keeping(Company::Any).map(|check| vec![check]));
    batches.retain(|batch| !batch.is_empty());
    run_batches(device, &batches, launches, jobs, &mut report)?;
    run_batches(device, &[keeping(Company::None).collect()], launches, 1, &mut report)?;
    progress.finish_and_clear();
    let (total, seconds) = (checks.len(), start.elapsed().as_secs_f64());
    Ok(writeln!(
        std::io::stdout(),
        "{}: {right} of {total} right in {seconds:.1} s",
        device.info()
    )?)
}

/// Each batch runs on one thread, in order.
fn run_batches(
    device: &Device,
    batches: &[Vec<&Check>],
    launches: &[Launch],
    jobs: usize,
    mut report: impl FnMut(&Check, Verdict) -> Result<(), Box<dyn Error>>,
) -> Result<(), Box<dyn Error>> {
    let next = &AtomicUsize::new(0);
    std::thread::scope(|scope| {
        let (sender, verdicts) = mpsc::channel();
        for job in 0..jobs.min(batches.len()) {
            let sender = sender.clone();
            scope.spawn(move || {
                // The row fault is a device's own. A thread that gets none leaves its share to
                // the others.
                let own = if job == 0 {
                    device.clone()
                } else {
                    Device::open_at(device.backend(), device.info().index()).ok()?
                };
                let mut queue =
                    std::iter::from_fn(|| batches.get(next.fetch_add(1, Relaxed))).flatten();
                queue.try_for_each(|&check| sender.send((check, check.run(&own, launches))).ok())
            });
        }
        drop(sender);
        verdicts.into_iter().try_for_each(|(check, verdict)| report(check, verdict))
    })
}
