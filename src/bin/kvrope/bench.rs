//! `kvrope bench`.

use std::collections::HashSet;
use std::error::Error;
use std::io::Write;
use std::process::ExitCode;
use std::sync::Mutex;
use std::thread;

use clap::value_parser;
use indicatif::{ProgressBar, ProgressStyle};
use kvrope::bench::{Options, Report, Run, Runner, Workload, overview};
use kvrope::{Backend, Device, DeviceInfo};

use crate::shape::{Shape, workloads};
use crate::summary::{self, Summary};
use crate::table::{Table, figure, percent};
use crate::tell;

const MOST_THREADS: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// Only this back end: cpu, wgpu, cuda or sycl [default: every available one]
    #[arg(long)]
    backend: Option<Backend>,
    /// Also time GPU interfaces that run on the processor, such as lavapipe
    #[arg(long)]
    software: bool,
    /// Run the whole catalogue of workloads, in place of one screen of them
    #[arg(long)]
    all: bool,
    /// The catalogue's workloads whose name holds this text; separate alternatives with commas
    #[arg(long, value_name = "TEXT", value_delimiter = ',')]
    filter: Vec<String>,
    /// Shrink workloads to fit this much device memory [default: chosen by device]
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u64).range(1..=1 << 20))]
    memory: Option<u64>,
    /// Print a report for `kvrope report` in place of the tables
    #[arg(long)]
    json: bool,
    /// On CUDA, let each kernel start the next before it has stored anything
    #[cfg(feature = "cuda")]
    #[arg(long)]
    early_release: bool,
    #[command(flatten)]
    shape: Option<Shape>,
}

pub fn run(args: &Args) -> crate::Outcome {
    let is_overview = !args.all && args.filter.is_empty() && args.shape.is_none();
    let options = Options {
        workloads: if is_overview { overview() } else { workloads(args.shape.as_ref())? },
        filter: args.filter.clone(),
        memory: args.memory.map(|mib| mib << 20),
    };
    if cfg!(debug_assertions) {
        tell("note: this is a debug build, which slows the CPU back end; use --release");
    }
    let (mut runs, mut opened, mut failed) = (Vec::new(), 0, false);
    let mut out = std::io::stdout();
    for info in devices(args)? {
        // One GPU can be listed under an interface that doesn't open, beside one that does.
        let skip = |error: &kvrope::Error| tell(format!("skipping {info}: {error}"));
        let Ok(device) = Device::open_at(info.backend(), info.index()).inspect_err(skip) else {
            continue;
        };
        opened += 1;
        #[cfg(feature = "cuda")]
        if info.backend() == Backend::Cuda {
            kvrope::cuda::set_early_release(&device, args.early_release)?;
        }
        match pollster::block_on(measure(&device, &options)) {
            Ok((run, _)) if run.workloads.is_empty() && run.failures.is_empty() => {}
            Ok((run, shrunk)) => {
                if !args.json {
                    writeln!(out, "{}", describe(&run))?;
                }
                if !shrunk.is_empty() {
                    let sizes = shrunk.join(", ");
                    tell(format!(
                        "note: on {info}, workloads of {sizes} ran smaller; see --memory"
                    ));
                }
                for failure in &run.failures {
                    tell(format!("FAILED on {info}: {}: {}", failure.name, failure.error));
                }
                failed |= !run.failures.is_empty();
                runs.push(run);
            }
            Err(error) => {
                tell(format!("FAILED on {info}: {error}"));
                failed = true;
            }
        }
    }
    if opened == 0 {
        return Err("no device could be opened".into());
    }
    if runs.is_empty() && !failed {
        return Err(format!("no workload's name holds {:?}", args.filter.join(",")).into());
    }
    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&Report::new(runs))?)?;
    } else if args.shape.as_ref().is_some_and(|shape| shape.sweep.is_some()) {
        runs.iter().try_for_each(|run| writeln!(out, "{}", summary::worst(run)))?;
    } else {
        write!(out, "{}", conclude(&runs, args.backend.is_none()))?;
    }
    if is_overview {
        tell("--all times every workload, and --filter TEXT those with TEXT in their name");
    }
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn devices(args: &Args) -> Result<Vec<DeviceInfo>, String> {
    let survey = Device::survey();
    let is_wanted = |other| args.backend.map_or(other != Backend::Reference, |one| one == other);
    for missing in survey.unavailable().iter().filter(|missing| is_wanted(missing.backend())) {
        if args.backend.is_some() {
            return Err(format!("{} is unavailable: {}", missing.backend(), missing.reason()));
        }
        tell(format!("skipping {missing}"));
    }
    let wanted = survey.devices().iter().filter(|info| is_wanted(info.backend())).cloned();
    let (real, emulated): (Vec<_>, _) = wanted
        .partition(|info| args.software || info.kind().is_gpu() || info.backend() == Backend::Cpu);
    // Naming a back end that has nothing better asks for them too.
    if real.is_empty() {
        return Ok(emulated);
    }
    emulated.iter().for_each(|info| tell(format!("skipping {info}; --software times it")));
    Ok(real)
}

/// The results, and the sizes for which the device had no room.
async fn measure(device: &Device, options: &Options) -> Result<(Run, Vec<String>), Box<dyn Error>> {
    let mut runner = Runner::start(device, options).await?;
    let total = runner.remaining() as u64;
    let style = ProgressStyle::with_template("{prefix} {bar:30} {pos}/{len} {wide_msg}")?;
    let bar = ProgressBar::new(total).with_style(style).with_prefix(device.backend().to_string());
    compile_in_parallel(device, runner.pending(), &bar);
    while let Some(workload) = runner.upcoming() {
        bar.set_position(total - runner.remaining() as u64);
        bar.set_message(workload.to_string());
        runner.step().await;
    }
    bar.finish_and_clear();
    let mut seen = HashSet::new();
    let sizes = runner.shrunk().map(|workload| summary::size(&workload.to_string()).to_owned());
    let sizes = sizes.filter(|size| seen.insert(size.clone())).collect();
    Ok((runner.finish(), sizes))
}

/// Compiling takes longer than timing does, and needs no turn on the device.
fn compile_in_parallel<'w>(
    device: &Device,
    workloads: impl Iterator<Item = &'w Workload> + Send,
    bar: &ProgressBar,
) {
    bar.set_message("compiling");
    let queue = Mutex::new(workloads);
    let next = || queue.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS) {
            scope.spawn(|| {
                // A software device compiles on its one queue, into a cache on disk that all share.
                let is_software = device.info().kind() == kvrope::DeviceKind::Software;
                let own = is_software
                    .then(|| Device::open_at(device.backend(), device.info().index()).ok())
                    .flatten();
                let device = own.as_ref().unwrap_or(device);
                while let Some(workload) = next() {
                    // A failure comes up again, and is reported, when its workload runs.
                    workload.compile(device).and_then(|()| device.synchronize()).ok();
                    bar.inc(1);
                }
            });
        }
    });
}

fn describe(run: &Run) -> String {
    let is_chained = run.workloads.iter().any(|timed| timed.chained_us.is_some());
    let times: &[_] = if is_chained { &["µs", "back to back"] } else { &["µs"] };
    let mut table =
        Table::new([&["workload"], times, &["spread", "GB/s", "of copy", "note"]].concat());
    let mut reasons = String::new();
    for timed in &run.workloads {
        let mut row = vec![timed.name.clone(), figure(timed.headline_us())];
        if is_chained {
            row.push(timed.chained_us.map(|_| figure(timed.median_us)).unwrap_or_default());
        }
        let notes = [
            ("chained", timed.chained_us.is_some()),
            ("general", timed.fallback.is_some()),
            ("noisy", summary::is_noisy(timed)),
            ("shrunk", timed.shrunk),
        ];
        let notes = notes.into_iter().filter_map(|(note, holds)| holds.then_some(note));
        let (spread, share) = (percent(timed.spread()), percent(run.share_of_copy(timed)));
        row.extend([spread, figure(timed.gbps()), share, Vec::from_iter(notes).join(", ")]);
        table.push(row);
        if let Some(reason) = &timed.fallback {
            reasons += &format!("  {} ran on a general kernel: {reason}\n", timed.name);
        }
    }
    let Run { backend, device, driver, .. } = run;
    let copy = figure(run.copy_gbps);
    format!("{backend}: {device} ({driver}), copying at {copy} GB/s\n{}{reasons}", table.plain())
}

fn conclude(runs: &[Run], tried_every_backend: bool) -> String {
    let mut text = String::new();
    for run in runs {
        text += &format!("{}\n", summary::title(run));
        text.extend(Summary::of(run).lines().map(|(what, line)| format!("  {what:<10} {line}\n")));
        text.push('\n');
    }
    let only = runs.first().filter(|_| tried_every_backend && runs.len() == 1);
    let only = only.map(|run| format!("Use {}. Nothing else here was timed.", summary::title(run)));
    text.extend(summary::advice(&Vec::from_iter(runs)).or(only).map(|line| line + "\n"));
    text
}
