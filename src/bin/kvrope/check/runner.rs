//! Runs checks on several threads, and reports them as they finish.

use std::error::Error;
use std::fmt;
use std::fs::File;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Instant;

use indicatif::ProgressBar;
use kvrope::Device;
use kvrope::conformance::{Case, Recipe};

pub enum Check {
    Stored(Box<Case>),
    Generated(Recipe),
}

struct Failed {
    why: String,
    case: Option<Box<Case>>,
}

impl Check {
    pub fn name(&self) -> &str {
        match self {
            Self::Stored(case) => &case.name,
            Self::Generated(recipe) => recipe.name(),
        }
    }

    fn run(&self, device: &Device) -> Result<(), Failed> {
        let check = |case: &Case| {
            pollster::block_on(case.check(device))
                .map_err(|why| Failed { why: why.to_string(), case: Some(Box::new(case.clone())) })
        };
        let verdict = catch_unwind(AssertUnwindSafe(|| match self {
            Self::Stored(case) => check(case),
            Self::Generated(recipe) => match pollster::block_on(recipe.case(device.backend())) {
                Ok(case) => check(&case),
                Err(why) => Err(Failed { why: format!("on the reference: {why}"), case: None }),
            },
        }));
        verdict.unwrap_or_else(|_| Err(Failed { why: "panicked".into(), case: None }))
    }
}

/// The counts so far, and the file of failing cases, which the first of them creates.
pub struct Tally {
    passed: usize,
    failed: usize,
    save: Option<(PathBuf, Option<File>)>,
}

impl Tally {
    pub fn new(save: Option<PathBuf>) -> Self {
        Self { passed: 0, failed: 0, save: save.map(|path| (path, None)) }
    }

    pub fn all_passed(&self) -> bool {
        self.failed == 0
    }

    fn save(&mut self, case: &Case) -> Result<(), String> {
        let Some((path, file)) = &mut self.save else { return Ok(()) };
        let mut write = || -> std::io::Result<()> {
            let file = match file {
                Some(file) => file,
                None => file.insert(File::create(&path)?),
            };
            file.write_all(case.to_line()?.as_bytes())
        };
        write().map_err(|error| format!("{}: {error}", path.display()))
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((path, Some(_))) = &self.save {
            writeln!(f, "The failing cases are in {}.", path.display())?;
        }
        write!(f, "{} passed, {} failed", self.passed, self.failed)
    }
}

pub fn run(
    device: &Device,
    checks: &[Check],
    jobs: usize,
    tally: &mut Tally,
) -> Result<(), Box<dyn Error>> {
    let (start, failed_before) = (Instant::now(), tally.failed);
    let progress = ProgressBar::new(checks.len() as u64);
    let (next, (sender, verdicts)) = (&AtomicUsize::new(0), mpsc::channel());
    std::thread::scope(|scope| -> Result<(), Box<dyn Error>> {
        for job in 0..jobs.min(checks.len()) {
            let sender = sender.clone();
            scope.spawn(move || {
                // The row fault is a device's own. A thread that gets none leaves its share to
                // the others.
                let own =
                    if job == 0 { Ok(device.clone()) } else { Device::open_listed(device.info()) };
                let Ok(own) = own else { return };
                while let Some(check) = checks.get(next.fetch_add(1, Relaxed)) {
                    if sender.send((check.name(), check.run(&own))).is_err() {
                        break;
                    }
                }
            });
        }
        drop(sender);
        for (name, verdict) in verdicts {
            progress.inc(1);
            let Err(Failed { why, case }) = verdict else {
                tally.passed += 1;
                continue;
            };
            tally.failed += 1;
            let backend = device.backend();
            progress.suspend(|| writeln!(std::io::stdout(), "FAIL {backend} {name}: {why}"))?;
            case.map_or(Ok(()), |case| tally.save(&case))?;
        }
        Ok(())
    })?;
    progress.finish_and_clear();
    let (right, seconds) = (checks.len() - (tally.failed - failed_before), start.elapsed());
    let summary = format!("{right} of {} right in {:.1} s", checks.len(), seconds.as_secs_f64());
    Ok(writeln!(std::io::stdout(), "{}: {summary}", device.info())?)
}
