//! The `kvrope` command: argument parsing and printing.

mod bench;
mod check;
mod devices;
mod page;
mod report;
mod shape;
mod source;
mod summary;
mod table;
mod text_file;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Checks and benchmarks the writing of KV caches, and attention over them, on this machine's devices.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List each device and back end, and why any is unavailable
    Devices(devices::Args),
    /// Time the operations on each device, beside that device's copy bandwidth
    Bench(bench::Args),
    /// Merge reports from `bench --json` into one Markdown table or HTML page
    Report(report::Args),
    /// Check the back ends against the generated suite, or against case files
    Check(check::Args),
    /// Print the expanded source of a workload's kernels, which needs no GPU
    Source(source::Args),
}

/// A subcommand's exit code, or why it couldn't do its job, which exits with 2.
type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Devices(args) => devices::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Source(args) => source::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        // A reader that has seen enough, such as `head`, needs no complaint.
        if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) {
            tell(format!("error: {error}"));
        }
        ExitCode::from(2)
    })
}

/// Writes a line to standard error. Unlike `eprintln!`, this goes on if that is closed or full.
fn tell(line: impl std::fmt::Display) {
    writeln!(io::stderr(), "{line}").ok();
}
