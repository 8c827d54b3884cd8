//! Fits workloads to a device, and checks and times them one by one.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use super::data::{Data, any_pattern};
use super::layer::{Layers, Pattern};
use super::{Failure, Measurement, Run, Workload, standard};
use crate::backend::timing::{self, Timed};
use crate::conformance::OpName;
use crate::{Backend, Bound, Device, DeviceInfo, DeviceKind, Error, Result};

const MIB: u64 = 1 << 20;
/// Each layer has buffers of its own, so that one's data has left the cache by its next turn.
const LEAST_LAYERS: u64 = 2;
const COPY_BYTES: u64 = 256 * MIB;
const MOST_REPLAYS: f64 = 10.0;
const SAMPLES: u32 = 9;
const FEWEST_SAMPLES: u32 = 3;
/// A GPU takes over a second to raise its clocks.
const WAKING: Duration = Duration::from_secs(2);

/// What to run.
#[derive(Clone, Debug)]
pub struct Options {
    /// The workloads at full size. The default is [`standard`].
    pub workloads: Vec<Workload>,
    /// If not empty, only workloads whose name holds one of these run. The name may be that of the
    /// full size or of the size that fits.
    pub filter: Vec<String>,
    /// The bytes of device memory that a workload shrinks to fit. The default suits the device.
    pub memory: Option<u64>,
}

impl Default for Options {
    fn default() -> Self {
        Self { workloads: standard(), filter: Vec::new(), memory: None }
    }
}

impl Options {
    /// Whether the filter lets a workload of this name run.
    pub fn selects(&self, name: &str) -> bool {
        self.filter.is_empty() || self.filter.iter().any(|part| name.contains(part))
    }
}

/// A benchmark of one device, part of the way through.
#[derive(Debug)]
pub struct Runner {
    device: Device,
    memory: u64,
    queue: VecDeque<Workload>,
    /// Several sizes can shrink to the same one, which runs once.
    queued: HashSet<String>,
    /// The workloads that the options select, at full size.
    asked: Vec<Workload>,
    run: Run,
}

impl Runner {
    /// Chooses the workloads' sizes and measures the device's copy bandwidth.
    pub async fn start(device: &Device, options: &Options) -> Result<Self> {
        let info = device.info();
        let run = Run {
            device: info.name().into(),
            driver: info.driver().into(),
            backend: info.backend().to_string(),
            copy_gbps: 0.0,
            workloads: Vec::new(),
            failures: Vec::new(),
        };
        let memory = options.memory.unwrap_or_else(|| default_memory(info));
        let (queue, queued, asked) = Default::default();
        let mut runner = Self { device: device.clone(), memory, queue, queued, asked, run };
        for full in &options.workloads {
            let fitted = runner.fitted(full.clone())?;
            let name = fitted.to_string();
            if options.selects(&full.to_string()) || options.selects(&name) {
                runner.queue.extend(runner.queued.insert(name).then_some(fitted));
                runner.asked.push(full.clone());
            }
        }
        runner.run.copy_gbps = runner.copy_gbps(Duration::ZERO).await?;
        Ok(runner)
    }

    /// The workload that the next step runs, or `None` at the end.
    pub fn upcoming(&self) -> Option<&Workload> {
        self.queue.front()
    }

    /// The workloads still to run.
    pub fn pending(&self) -> impl Iterator<Item = &Workload> + Send {
        self.queue.iter()
    }

    /// The number of workloads still to run.
    pub fn remaining(&self) -> usize {
        self.queue.len()
    }

    /// Runs the upcoming workload. It joins the results, or comes next at half its size if the
    /// device ran out of memory.
    pub async fn step(&mut self) {
        let Some(workload) = self.queue.pop_front() else { return };
        let error = match (self.measure(&workload).await, workload.halved()) {
            (Ok(measurement), _) => return self.run.workloads.push(measurement),
            (Err(Stopped::Device(Error::OutOfMemory { .. })), Some(smaller)) => {
                if self.queued.insert(smaller.to_string()) {
                    self.queue.push_front(smaller);
                }
                return;
            }
            (Err(stopped), _) => stopped.to_string(),
        };
        self.run.failures.push(Failure { name: workload.to_string(), error });
    }

    /// The results so far.
    pub fn results(&self) -> &Run {
        &self.run
    }

    /// The workloads that were asked for and neither ran nor will at their full size.
    pub fn shrunk(&self) -> impl Iterator<Item = &Workload> {
        let Run { workloads, failures, .. } = &self.run;
        let tried =
            workloads.iter().map(|timed| &timed.name).chain(failures.iter().map(|f| &f.name));
        let names = tried.cloned().chain(self.queue.iter().map(Workload::to_string));
        let names = HashSet::<String>::from_iter(names);
        self.asked.iter().filter(move |full| !names.contains(&full.to_string()))
    }

    /// The results.
    pub fn finish(self) -> Run {
        self.run
    }

    fn fitted(&self, mut workload: Workload) -> Result<Workload> {
        loop {
            let buffers = workload.footprint()?;
            let fits = buffers.iter().sum::<u64>() <= self.memory / LEAST_LAYERS
                && buffers.iter().all(|&len| len <= self.device.info().largest_buffer());
            match workload.halved() {
                Some(smaller) if !fits => workload = smaller,
                _ => return Ok(workload),
            }
        }
    }

    /// A graphics driver drops the clocks of a GPU that is mostly idle, as it is while a browser
    /// compiles kernels. So the GPU is then kept busy for as long as it has waited.
    async fn wake(&self, idle: Duration) {
        let time = match self.device.backend() {
            _ if !self.device.info().kind().is_gpu() => return,
            _ if self.run.workloads.is_empty() => WAKING,
            Backend::Wgpu => idle.min(WAKING),
            _ => return,
        };
        // Without memory for the copies, the workload is timed all the same.
        let _ = self.copy_gbps(time).await;
    }

    /// Copies for at least `time`, through the memory that a workload may take: a cache then helps
    /// both or neither.
    async fn copy_gbps(&self, time: Duration) -> Result<f64> {
        let most = (self.memory / (2 * LEAST_LAYERS)).min(self.device.info().largest_buffer());
        let len = 1 << most.clamp(4, COPY_BYTES).ilog2();
        let bytes = any_pattern();
        let noise = Pattern::new(&self.device, &bytes)?;
        let pairs =
            (0..LEAST_LAYERS).map(|_| Ok((noise.repeated(len)?, self.device.allocate(len)?)));
        let pairs: Vec<_> = pairs.collect::<Result<_>>()?;
        let start = web_time::Instant::now();
        let micros = loop {
            let micros = self.time(Timed::Copies(&pairs), LEAST_LAYERS).await?;
            if start.elapsed() >= time {
                break micros;
            }
        };
        for buffer in pairs.iter().flat_map(|(from, to)| [from, to]) {
            timing::discard(buffer);
        }
        Ok(summary(String::new(), 2 * len, &micros).gbps())
    }

    async fn measure(&self, workload: &Workload) -> Result<Measurement, Stopped> {
        let (device, start) = (&self.device, web_time::Instant::now());
        let layers = (self.memory / workload.footprint()?.iter().sum::<u64>())
            .clamp(LEAST_LAYERS, workload.most_layers());
        let (case, common) = (workload.case()?, Layers::new(device, workload)?);
        let data = Data::of(workload, &case)?;
        let (shared, new_layer) = common.filled(&data)?;
        let mut memory = vec![new_layer()?];
        let first = memory[0].beside(&shared);
        let prepared = common.prepare(&first)?;
        let bind = |buffers| -> Result<Vec<_>> {
            prepared
                .iter()
                .zip(common.calls(&buffers)?)
                .map(|(like, call)| like.bind(&call))
                .collect()
        };

        let mut calls = bind(first.clone())?;
        calls.iter().try_for_each(Bound::launch)?;
        if let Some(mismatch) = workload.first_mismatch(&case, &data, &first).await? {
            return Err(Stopped::WrongOutput(mismatch));
        }
        for _ in 1..layers {
            let layer = new_layer()?;
            calls.extend(bind(layer.beside(&shared))?);
            memory.push(layer);
        }
        self.wake(start.elapsed()).await;
        let micros = self.time(Timed::Calls(&calls), layers).await?;
        let by_layer = Vec::from_iter(calls.chunks(calls.len() / layers as usize));
        let chained = match workload.is_short() {
            true => timing::time_chained(device, &by_layer)?,
            false => None,
        };
        let fallback =
            by_layer[0].iter().find_map(|call| call.fallback().transpose()).transpose()?;
        let name = workload.to_string();
        Ok(Measurement {
            chained_us: chained.map(|seconds| (seconds * 1e9).round() / 1e3).filter(|&us| us > 0.0),
            fallback: fallback.map(|reason| reason.to_string()),
            shrunk: !self.asked.iter().any(|full| full.to_string() == name),
            ..summary(name, workload.bytes(&case), &micros)
        })
    }

    /// Samples of the µs that a layer of `work` takes, least first. Slow work gets fewer replays,
    /// and then fewer samples.
    async fn time(&self, work: Timed<'_>, layers: u64) -> Result<Vec<f64>> {
        let sample_seconds = if self.device.info().kind().is_gpu() { 0.02 } else { 0.002 };
        let mut seconds = timing::time(&self.device, work, 1, FEWEST_SAMPLES).await?;
        let replay_seconds = seconds.iter().copied().fold(f64::INFINITY, f64::min);
        let replays = (sample_seconds / replay_seconds).clamp(1.0, MOST_REPLAYS).floor();
        if replay_seconds <= sample_seconds {
            seconds = timing::time(&self.device, work, replays as u32, SAMPLES).await?;
        }
        let nanos = seconds.iter().map(|seconds| seconds * 1e9 / replays / layers as f64);
        let mut micros: Vec<_> = nanos.map(|nanos| nanos.round() / 1e3).collect();
        micros.sort_by(f64::total_cmp);
        if micros.first().is_some_and(|&least| least > 0.0) {
            return Ok(micros);
        }
        let message = "its clock is too coarse to time this".into();
        Err(Error::Driver { backend: self.device.backend(), message })
    }
}

impl Workload {
    /// Whether a layer is so short that it matters whether the next one overlaps it.
    fn is_short(&self) -> bool {
        self.sequences * self.tokens <= if self.op == OpName::Attend { 1024 } else { 32 }
    }

    /// Attention has enough to leave a GPU's cache at any size, as a model's weights make it do.
    fn most_layers(&self) -> u64 {
        match self.op {
            OpName::Attend if self.is_short() => 128,
            _ if self.tokens < 4096 => 32,
            _ => 8,
        }
    }
}

/// Why a workload has no time.
#[derive(Debug, thiserror::Error)]
enum Stopped {
    #[error(transparent)]
    Device(#[from] Error),
    #[error("{0}")]
    WrongOutput(String),
}

/// `micros` is sorted, and not empty.
fn summary(name: String, bytes: u64, micros: &[f64]) -> Measurement {
    let (min_us, median_us, max_us) =
        (micros[0], micros[micros.len() / 2], micros[micros.len() - 1]);
    Measurement {
        name,
        bytes,
        median_us,
        min_us,
        max_us,
        chained_us: None,
        fallback: None,
        shrunk: false,
    }
}

/// Enough to outgrow the caches many times over, unless the device is too slow for that.
fn default_memory(info: &DeviceInfo) -> u64 {
    let most = match info.kind() {
        DeviceKind::DiscreteGpu => 2560 * MIB,
        DeviceKind::IntegratedGpu | DeviceKind::OtherGpu => 512 * MIB,
        _ if info.backend() == Backend::Cpu && !cfg!(debug_assertions) => 512 * MIB,
        DeviceKind::Software | DeviceKind::Cpu => 2 * MIB,
    };
    info.memory().map_or(most, |memory| most.min(memory / 4))
}
