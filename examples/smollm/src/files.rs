//! A model's files, from a folder or from the Hugging Face Hub.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use hf_hub::HFClientSync;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{ProgressBar, ProgressStyle};
use tokenizers::Tokenizer;

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// A folder, or else a name on the Hub. A file is fetched when it is first needed.
pub struct Files<'a>(pub &'a str);

impl Files<'_> {
    pub fn config_json(&self) -> Result<String> {
        Ok(String::from_utf8(self.read("config.json")?)?)
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::from_bytes(self.read("tokenizer.json")?)
            .map_err(|error| anyhow!("reading tokenizer.json: {error}"))
    }

    pub fn weights(&self, device: &Device) -> Result<VarBuilder<'static>> {
        VarBuilder::from_buffered_safetensors(self.read("model.safetensors")?, DType::F32, device)
            .context("reading model.safetensors")
    }

    fn read(&self, file: &str) -> Result<Vec<u8>> {
        let (model, folder) = (self.0, Path::new(self.0));
        // No name on the Hub starts like a path.
        let path = if folder.is_dir() || folder.has_root() || model.starts_with('.') {
            folder.join(file)
        } else {
            download(model, file)
                .with_context(|| format!("{model} is no folder, and fetching its {file} failed"))?
        };
        fs::read(&path).with_context(|| format!("reading {}", path.display()))
    }
}

fn download(model: &str, file: &str) -> Result<PathBuf> {
    let (owner, name) = hf_hub::split_id(model);
    let repository = HFClientSync::new()?.model(owner, name);
    let request = || repository.download_file().filename(file);
    if let Ok(cached) = request().local_files_only(true).send() {
        return Ok(cached);
    }
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes} of {total_bytes}, {eta}")?;
    let bar = ProgressBar::no_length().with_style(style).with_message(file.to_owned());
    Ok(request().progress(Bar(bar)).send()?)
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                self.0.set_position(files.iter().map(|file| file.bytes_completed).sum());
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed);
            }
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
