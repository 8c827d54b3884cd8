//! The command line.

mod bench;
mod generate;
mod perplexity;

use anyhow::{Error, Result};
use clap::{Args, Parser, Subcommand};
use kvrope::{Backend, Format, Formats};
use smollm::{Config, DEFAULT_MODEL, Devices, Files};
use tokenizers::Tokenizer;

/// Generates text with candle, while kvrope does every rotation, cache write and attention.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Cli {
    /// A Llama-family model: a folder, or a name on the Hugging Face Hub
    #[arg(long, global = true, default_value = DEFAULT_MODEL)]
    model: String,
    /// cpu, or a back end whose feature is on: cuda, wgpu or sycl
    #[arg(long, global = true, default_value = "cpu")]
    backend: Backend,
    #[command(flatten)]
    generate: generate::Options,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Prints a text's perplexity under each cache type, plain and as a model gets it
    Perplexity(perplexity::Options),
    /// Checks and times kvrope against candle's own cache and attention, with random weights
    Bench(bench::Options),
}

#[derive(Args)]
struct FormatOptions {
    /// How keys and values are stored, such as q8_0 or nvfp4, or q8_0/q4_0 for one of each
    #[arg(long, default_value = "f32")]
    cache_type: Formats,
    /// The constant that multiplies fp8, i8 or e2m1 codes
    #[arg(long)]
    scale: Option<f32>,
    /// Mix each head of K and V before it is stored, even where that isn't the type's default
    #[arg(long)]
    hadamard: bool,
}

impl FormatOptions {
    fn formats(&self, config: &Config) -> Formats {
        let complete = |format: Format| {
            let format = format.scale(self.scale.unwrap_or(format.scale));
            if self.hadamard { config.with_hadamard(format) } else { format }
        };
        (complete(self.cache_type.keys), complete(self.cache_type.values)).into()
    }
}

/// What every command starts from.
struct Setup<'a> {
    files: Files<'a>,
    config: Config,
    devices: Devices,
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    Ok(tokenizer.encode(text, true).map_err(Error::from_boxed)?.get_ids().to_vec())
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    let files = Files(&cli.model);
    let config = Config::parse(&files.config_json()?)?;
    let devices = Devices::open(cli.backend, &config)?;
    eprintln!("kvrope runs on {}", devices.rotary.kvrope().info());
    let setup = Setup { files, config, devices };
    match &cli.command {
        None => generate::run(&setup, &cli.generate),
        Some(Command::Perplexity(options)) => perplexity::run(&setup, options),
        Some(Command::Bench(options)) => bench::run(&setup, options),
    }
}
