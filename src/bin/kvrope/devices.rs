//! `kvrope devices`.

use std::io::Write;
use std::process::ExitCode;

use kvrope::{Device, Survey, Unavailable};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> crate::Outcome {
    let survey = Device::survey();
    let best = Device::best()?;
    let mut out = std::io::stdout().lock();
    if args.json {
        writeln!(out, "{:#}", to_json(&survey, &best))?;
        return Ok(ExitCode::SUCCESS);
    }
    for device in survey.devices() {
        let mark = if device == best.info() { '*' } else { ' ' };
        writeln!(out, "{mark} {device}, {}", device.driver())?;
    }
    for unavailable in survey.unavailable() {
        writeln!(out, "  {} is unavailable: {}", unavailable.backend(), unavailable.reason())?;
    }
    writeln!(out, "\n* is the automatic choice.")?;
    for passed in best.passed_over().iter().filter(|passed| !survey.unavailable().contains(passed))
    {
        writeln!(out, "It passed over {passed}")?;
    }
    Ok(ExitCode::SUCCESS)
}

fn to_json(survey: &Survey, best: &Device) -> Value {
    let devices = survey.devices().iter().map(|device| {
        json!({
            "backend": device.backend().to_string(),
            "index": device.index(),
            "name": device.name(),
            "kind": device.kind().to_string(),
            "driver": device.driver(),
            "memory": device.memory(),
            "largest_buffer": device.largest_buffer(),
            "best": device == best.info(),
        })
    });
    json!({
        "devices": devices.collect::<Vec<_>>(),
        "unavailable": reasons(survey.unavailable()),
        "passed_over": reasons(best.passed_over()),
    })
}

fn reasons(list: &[Unavailable]) -> Vec<Value> {
    list.iter()
        .map(|entry| json!({"backend": entry.backend().to_string(), "reason": entry.reason()}))
        .collect()
}
