//! What a run's figures come to. It goes by the workloads' names, so stored reports have one too.

use std::collections::{BTreeMap, HashMap};

use kvrope::DType;
use kvrope::bench::{Measurement, Run};

use crate::table::{Table, figure, percent};

/// Past this spread, a median can be far from the next run's.
const NOISY: f64 = 0.1;
const WORST_SHOWN: usize = 3;

pub struct Summary<'r> {
    pub run: &'r Run,
    /// A layer's write of one token.
    pub token: Option<&'r Measurement>,
    /// Each fused workload at its largest size, the least bandwidth first.
    largest: Vec<&'r Measurement>,
    /// A layer's write at each size that also ran unfused, and that time over its own.
    pub fusion: Vec<(&'r Measurement, f64)>,
}

impl<'r> Summary<'r> {
    pub fn of(run: &'r Run) -> Self {
        let by_name = by_name(run);
        let layers = run.workloads.iter().filter(|timed| timed.name.starts_with("append_kv/"));
        let token =
            layers.clone().find(|one| one.name.ends_with("/1t") && !one.name.contains("/unfused/"));
        let gain = |timed: &'r Measurement| {
            let name = format!("{}/unfused/{}", family(&timed.name), size(&timed.name));
            Some((timed, by_name.get(&*name)?.headline_us() / timed.headline_us()))
        };
        let mut fusion = Vec::from_iter(layers.filter_map(gain));
        fusion.sort_by_key(|(timed, _)| timed.bytes);

        let mut by_size = Vec::from_iter(fused(run));
        by_size.sort_by_key(|timed| timed.bytes);
        let last =
            BTreeMap::from_iter(by_size.into_iter().map(|timed| (family(&timed.name), timed)));
        let mut largest = Vec::from_iter(last.into_values());
        largest.sort_by(|a, b| a.gbps().total_cmp(&b.gbps()));
        Self { run, token, largest, fusion }
    }

    /// The workload of median bandwidth, among the largest.
    pub fn typical(&self) -> Option<&'r Measurement> {
        self.largest.get(self.largest.len() / 2).copied()
    }

    /// A heading and a finding for all that the run's workloads can tell.
    pub fn lines(&self) -> impl Iterator<Item = (&'static str, String)> {
        let Self { run, token, largest, fusion } = self;
        let share = |timed| percent(run.share_of_copy(timed));
        let token = token.map(|one| {
            let method = if one.chained_us.is_some() { ", chained" } else { "" };
            format!("{} µs a layer, in {}{method}", figure(one.headline_us()), one.name)
        });
        let bandwidth = self.typical().map(|timed| {
            let (share, copy, count) = (share(timed), figure(run.copy_gbps), largest.len());
            format!("{share} of a copy's {copy} GB/s, the median of {count} at their largest size")
        });
        let mut sizes = Vec::from_iter([fusion.first(), fusion.last()].into_iter().flatten());
        sizes.dedup();
        let gains = sizes.iter().map(|(one, gain)| format!("{gain:.2}× at {}", size(&one.name)));
        let gains = Vec::from_iter(gains).join(" and ");
        let fusing = sizes.first().map(|_| format!("{gains}, over separate calls"));
        let slowest = largest.first().filter(|_| largest.len() > 1);
        let slowest =
            slowest.map(|timed| format!("{}, at {} of the copy", timed.name, share(timed)));

        let total = run.workloads.len();
        let some = |count: usize, what: &str| (count > 0).then(|| format!("{count} {what}"));
        let noisy = run.workloads.iter().filter(|timed| is_noisy(timed)).count();
        let general = run.workloads.iter().filter(|timed| timed.fallback.is_some()).count();
        let lines = [
            ("one token", token),
            ("bandwidth", bandwidth),
            ("fusing", fusing),
            ("attention", attention_gains(run)),
            ("slowest", slowest),
            ("general", some(general, &format!("of {total} ran on a general kernel"))),
            ("noisy", some(noisy, &format!("of {total} spread by over {}", percent(NOISY)))),
            ("FAILED", some(run.failures.len(), "didn't run, or gave wrong output")),
        ];
        lines.into_iter().filter_map(|(heading, line)| Some((heading, line?)))
    }
}

/// The lowest shares of the copy's bandwidth for each operation: among the workloads at their largest
/// size, and then among the smaller ones.
pub fn worst(run: &Run) -> String {
    let large = Summary::of(run).largest;
    let mut small = Vec::from_iter(run.workloads.iter().filter(|timed| !large.contains(timed)));
    small.sort_by(|a, b| a.gbps().total_cmp(&b.gbps()));
    let mut text = format!("{}\n", title(run));
    for (heading, ranked) in [("the worst, large", large), ("the worst, small", small)] {
        let mut by_operation = BTreeMap::<_, Vec<_>>::new();
        for timed in ranked {
            by_operation.entry(timed.name.split('/').next()).or_default().push(timed);
        }
        let mut table = Table::new([heading, "µs", "of copy"]);
        for timed in by_operation.values().flat_map(|own| own.iter().take(WORST_SHOWN)) {
            let share = percent(run.share_of_copy(timed));
            table.push([timed.name.clone(), figure(timed.headline_us()), share]);
        }
        text += &table.plain();
    }
    text
}

pub fn title(run: &Run) -> String {
    format!("{} on {}", run.backend, run.device)
}

/// Each workload that was tried, whether it was timed or failed.
pub fn names(run: &Run) -> impl Iterator<Item = &str> {
    let timed = run.workloads.iter().map(|timed| timed.name.as_str());
    timed.chain(run.failures.iter().map(|failure| failure.name.as_str()))
}

/// A workload's cell in a merged table.
pub fn cell(run: &Run, timed: &Measurement) -> String {
    let back_to_back =
        format!("{} ({})", figure(timed.median_us), percent(run.share_of_copy(timed)));
    match timed.chained_us {
        Some(chained) => format!("{} chained, {back_to_back}", figure(chained)),
        None => back_to_back,
    }
}

pub fn is_noisy(timed: &Measurement) -> bool {
    timed.spread() > NOISY
}

/// Which of several runs is the fastest, by the fused workloads that all of them ran at one size.
pub fn advice(runs: &[&Run]) -> Option<String> {
    let sound = runs.iter().filter(|run| run.failures.is_empty());
    let tables = Vec::from_iter(sound.map(|&run| (run, by_name(run))));
    let mut shared = Vec::from_iter(fused(tables.first()?.0).map(|timed| &*timed.name));
    shared.retain(|name| tables.iter().all(|(_, table)| table.contains_key(name)));
    let mean = |table: &HashMap<&str, &Measurement>| {
        let logs = shared.iter().map(|name| table[name].headline_us().ln());
        (logs.sum::<f64>() / shared.len() as f64).exp()
    };
    let mut ranked = Vec::from_iter(tables.iter().map(|(run, table)| (title(run), mean(table))));
    ranked.sort_by(|(_, a), (_, b)| a.total_cmp(b));
    let [(best, fast), (next, slow), ..] = &ranked[..] else { return None };
    let gain = slow / fast;
    gain.is_finite().then(|| {
        format!("Use {best}. It averages {gain:.2}× the speed of {next}, on the same work.")
    })
}

fn by_name(run: &Run) -> HashMap<&str, &Measurement> {
    run.workloads.iter().map(|timed| (&*timed.name, timed)).collect()
}

fn fused(run: &Run) -> impl Iterator<Item = &Measurement> {
    run.workloads.iter().filter(|timed| !family(&timed.name).ends_with("/unfused"))
}

/// How much faster attention is over smaller caches than over bf16, at the largest size that has any.
fn attention_gains(run: &Run) -> Option<String> {
    let by_name = by_name(run);
    let gains = |base: &Measurement| {
        let size = size(&base.name);
        let gains =
            Vec::from_iter([DType::F8E4M3, DType::Q8_0, DType::Q4_0].iter().filter_map(|cache| {
                let timed = by_name.get(&*format!("attend/{cache}-bf16/{size}"))?;
                Some(format!("{cache} {:.2}×", base.headline_us() / timed.headline_us()))
            }));
        let line = format!("{} the speed of a bf16 cache, at {size}", gains.join(", "));
        (!gains.is_empty()).then_some((base.bytes, line))
    };
    let bases = run.workloads.iter().filter(|timed| family(&timed.name) == "attend/bf16-bf16");
    bases.filter_map(gains).max().map(|(_, line)| line)
}

fn family(name: &str) -> &str {
    name.rsplit_once('/').map_or(name, |(family, _)| family)
}

pub fn size(name: &str) -> &str {
    name.rsplit_once('/').map_or("", |(_, size)| size)
}
