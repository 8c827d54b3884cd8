//! Benchmark: the runner of `kvrope bench`, one workload a call, and its reports.

use kvrope::Device;
use kvrope::bench::{self, Options, Report, Run, Runner, Workload};
use wasm_bindgen::prelude::*;

use crate::{Engine, Result, require_alive};

#[wasm_bindgen]
pub struct Benchmark {
    device: Device,
    /// wgpu doesn't pass on the vendor and architecture, which is all that most browsers tell.
    adapter: String,
    runner: Runner,
}

#[wasm_bindgen]
impl Benchmark {
    /// Queues every standard workload, or only those that come both fused and unfused.
    pub async fn start(engine: &Engine, adapter: String, everything: bool) -> Result<Self> {
        let device = engine.gpu()?.clone();
        let workloads = if everything { bench::standard() } else { fused_and_unfused() };
        let runner = Runner::start(&device, &Options { workloads, ..Options::default() }).await?;
        Ok(Self { device, adapter, runner })
    }

    pub fn upcoming(&self) -> Option<String> {
        self.runner.upcoming().map(Workload::to_string)
    }

    pub fn remaining(&self) -> usize {
        self.runner.remaining()
    }

    pub async fn step(&mut self) -> Result<()> {
        self.runner.step().await;
        require_alive(&self.device).await
    }

    /// The results so far, as `kvrope bench --json` prints them.
    pub fn report(&self) -> Result<String> {
        let run = Run { device: self.adapter.clone(), ..self.runner.results().clone() };
        to_json(&Report::new(vec![run]))
    }
}

/// Checks a report, and gives it back with exactly the fields of the current version.
#[wasm_bindgen(js_name = normaliseReport)]
pub fn normalise_report(text: &str) -> Result<String> {
    to_json(&Report::from_json(text)?)
}

fn to_json(report: &Report) -> Result<String> {
    Ok(serde_json::to_string_pretty(report)? + "\n")
}

fn fused_and_unfused() -> Vec<Workload> {
    let mut workloads = bench::standard();
    let fused_name = |workload: &Workload| workload.to_string().replace("/unfused/", "/");
    let names: Vec<_> = workloads.iter().map(fused_name).collect();
    workloads.retain(|workload| {
        let own = fused_name(workload);
        names.iter().filter(|&name| *name == own).count() == 2
    });
    workloads
}
