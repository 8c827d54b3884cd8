//! `kvrope check`.

mod runner;
mod stress;
mod tally;

use std::fs::File;
use std::io::{BufReader, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use encoding_rs_io::DecodeReaderBytes;
use kvrope::conformance::{self, Case, Launch};
use kvrope::{Backend, Device};

use runner::Check;
use tally::Tally;

const EXIT_CODES: &str = "\
Exits with 0 if every case passed, with 1 if one was wrong or couldn't run, and with 2 for bad usage,
an unreadable file, no case to run, or a missing back end that --backend or KVROPE_REQUIRE names.";

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES)]
pub struct Args {
    /// Case files to replay, in place of the generated suite
    files: Vec<PathBuf>,
    /// cpu, wgpu, cuda, sycl or reference; may be repeated [default: every available one]
    #[arg(long)]
    backend: Vec<Backend>,
    /// Run only the cases whose name contains this
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    filter: String,
    /// Leave out the cases whose name contains this; may be repeated
    #[arg(long, value_name = "TEXT")]
    skip: Vec<String>,
    /// Seeds the generated cases
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "files")]
    seed: u64,
    /// Run the checks that need a GPU or gigabytes, in place of the generated suite
    #[arg(long, conflicts_with = "files")]
    large: bool,
    /// direct, prepared or bound: the entry point of every case; may be repeated [default: in turn]
    #[arg(long, value_name = "HOW")]
    launch: Vec<Launch>,
    /// Run only enough cases to cover each kernel family, dtype and stage
    #[arg(long)]
    subset: bool,
    /// Print each case's entry point and kernels, and run nothing
    #[arg(long)]
    list: bool,
    /// Threads, each with a device of its own [default: one a core]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Write the failing cases to this case file, for a bug report
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

pub fn run(args: &Args) -> crate::Outcome {
    let mut checks = gather(args)?;
    checks.retain(|check| check.name().contains(&args.filter));
    if checks.is_empty() {
        return Err(format!("no case has `{}` in its name", args.filter).into());
    }
    checks.retain(|check| !args.skip.iter().any(|text| check.name().contains(text)));
    if checks.is_empty() {
        return Err("--skip leaves no case".into());
    }
    let jobs = args.jobs.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
    let mut tally = Tally::saving_to(args.save.clone());
    for device in open(&args.backend)? {
        let mut checks = Vec::from_iter(&checks);
        if args.subset {
            conformance::keep_subset(&mut checks, &device, |check| check.draft());
        }
        if args.list {
            checks.iter().try_for_each(|check| list(check, &device, &args.launch))?;
        } else {
            runner::run(&device, &checks, &args.launch, jobs, &mut tally)?;
        }
    }
    if !args.list {
        writeln!(std::io::stdout(), "{tally}")?;
    }
    Ok(if tally.all_passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn list(check: &Check, device: &Device, launches: &[Launch]) -> std::io::Result<()> {
    let plan = check.draft().map(|case| {
        let launches = runner::launches_of(&case, launches).into_iter();
        let launches = Vec::from_iter(launches.map(|launch| launch.to_string())).join(", ");
        let kernels = case.kernels(device).unwrap_or_else(|stop| vec![stop.to_string()]);
        format!(": {}", [vec![launches], kernels].concat().join("; "))
    });
    writeln!(std::io::stdout(), "{} {}{}", device.backend(), check.name(), plan.unwrap_or_default())
}

fn gather(args: &Args) -> Result<Vec<Check>, String> {
    let seed = args.seed;
    if args.large {
        let stresses = stress::all().into_iter().map(|stress| Check::Stress { stress, seed });
        let cases = conformance::large_suite(seed).into_iter().map(Check::Generated);
        return Ok(stresses.chain(cases).collect());
    }
    if args.files.is_empty() {
        return Ok(conformance::suite(seed).into_iter().map(Check::Generated).collect());
    }
    let mut checks = Vec::new();
    for path in &args.files {
        if args.save.iter().any(|save| same_file::is_same_file(save, path).unwrap_or(false)) {
            return Err(format!("--save would overwrite {}", path.display()));
        }
        let cases = read(path).map_err(|error| format!("{}: {error}", path.display()))?;
        checks.extend(cases.into_iter().map(|case| Check::Stored(Box::new(case))));
    }
    Ok(checks)
}

fn read(path: &Path) -> Result<Vec<Case>, Box<dyn std::error::Error>> {
    let cases = conformance::read_cases(BufReader::new(DecodeReaderBytes::new(File::open(path)?)))?;
    if cases.is_empty() { Err("the file holds no case".into()) } else { Ok(cases) }
}

/// The back ends asked for, all of which must be there, or else all that are.
fn open(asked: &[Backend]) -> Result<Vec<Device>, Box<dyn std::error::Error>> {
    let mut devices = Vec::new();
    for &backend in if asked.is_empty() { Backend::ALL } else { asked } {
        match Device::open(backend) {
            Ok(device) => devices.push(device),
            Err(error @ kvrope::Error::Unavailable { .. })
                if asked.is_empty() && !conformance::is_required(backend) =>
            {
                writeln!(std::io::stdout(), "skipped: {error}")?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(devices)
}
