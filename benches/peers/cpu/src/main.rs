//! Times kvrope's CPU back end beside ggml's and candle, on one thread and on all, and then beside
//! `memcpy` on inputs that no cache holds. Every output is checked before its time counts.

mod candle;
mod ggml;
mod graph;
mod own;
mod table;
mod workload;

use std::cell::LazyCell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use criterion::{Criterion, SamplingMode};
use kvrope::{DType, Device};
use rayon::ThreadPool;
use rayon::prelude::*;

use crate::table::Times;
use crate::workload::{Contender, Op, Workload};

const TOKENS: [usize; 4] = [1, 32, 512, 4096];
/// What a workload reads and writes when it is compared with `memcpy`.
const BEYOND_CACHES: usize = 512 << 20;
const SAMPLES: usize = 20;

fn main() -> Result<()> {
    let mut criterion = Criterion::default()
        .sample_size(SAMPLES)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .nresamples(1001)
        .configure_from_args();
    let (mut times, mut thread_counts) = (Times::default(), vec![1, rayon::current_num_threads()]);
    thread_counts.dedup();
    for &threads in &thread_counts {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
        let mut timer = Timer { criterion: &mut criterion, pool: &pool, times: &mut times };
        for (op, tokens) in Op::ALL.into_iter().flat_map(|op| TOKENS.map(|tokens| (op, tokens))) {
            let workload = LazyCell::new(|| Workload::new(op, tokens));
            let expected = LazyCell::new(|| expected(&workload).expect("the reference runs"));
            let checked = |contender| check(contender, op, &expected);
            let name = format!("{op}/{tokens}");
            timer.time(&name, "kvrope", || {
                checked(Box::new(own::Kvrope::new(&Device::cpu(), &workload)?))
            });
            timer.time(&name, "ggml", || checked(Box::new(ggml::graph(&workload, threads)?)));
            timer.time(&name, "candle", || checked(Box::new(candle::Candle::new(&workload)?)));
        }
        for op in Op::ALL {
            let (name, tokens) = (format!("{op}/large"), BEYOND_CACHES / op.bytes());
            let own = || own::Kvrope::new(&Device::cpu(), &Workload::new(op, tokens));
            timer.time(&name, "kvrope", || Ok(Box::new(own()?)));
        }
        let half = BEYOND_CACHES / 2;
        timer.time("large", "memcpy", || Ok(Box::new(Memcpy(vec![1; half], vec![2; half]))));
    }
    thread_counts.iter().for_each(|&threads| times.print(threads, &TOKENS));
    Ok(())
}

struct Timer<'a> {
    criterion: &'a mut Criterion,
    pool: &'a ThreadPool,
    times: &'a mut Times,
}

impl Timer<'_> {
    /// Nothing is made for a benchmark that the command line leaves out.
    fn time(&mut self, workload: &str, name: &str, make: impl Fn() -> Result<Box<dyn Contender>>) {
        let id = format!("{workload}/{name}/{}-threads", self.pool.current_num_threads());
        let (mut contender, mut seconds) = (None, Vec::new());
        let mut group = self.criterion.benchmark_group("cpu");
        group.sampling_mode(SamplingMode::Flat).bench_function(&id, |bencher| {
            let contender = contender.get_or_insert_with(|| make().expect(&id));
            bencher.iter_custom(|iterations| {
                let each = self.pool.install(|| sample(&mut **contender, iterations)).expect(&id);
                seconds.push(each);
                Duration::from_secs_f64(each * iterations as f64)
            });
        });
        // The earlier ones are the warm-up.
        self.times.insert(id, seconds.split_off(seconds.len().saturating_sub(SAMPLES)));
    }
}

/// The mean seconds of at least this many runs.
fn sample(contender: &mut dyn Contender, iterations: u64) -> Result<f64> {
    let (start, mut done) = (Instant::now(), 0);
    while done < iterations {
        done += contender.run()?;
    }
    Ok(start.elapsed().as_secs_f64() / done as f64)
}

fn expected(workload: &Workload) -> Result<Vec<Vec<f32>>> {
    let mut reference = own::Kvrope::new(&Device::reference(), workload)?;
    reference.run()?;
    reference.outputs()
}

/// Inputs lie within ±1. The bounds allow for ggml's f32 angles, and for one step of q8_0.
fn check(
    mut contender: Box<dyn Contender>,
    op: Op,
    expected: &[Vec<f32>],
) -> Result<Box<dyn Contender>> {
    contender.run()?;
    for ((found, expected), (_, from, to)) in
        contender.outputs()?.iter().zip(expected).zip(op.lanes())
    {
        let bound = if [from, to].contains(&DType::Q8_0) { 0.015 } else { 0.003 };
        let is_close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= bound);
        ensure!(is_close && found.len() == expected.len(), "the output is not the reference's");
    }
    Ok(contender)
}

/// The C library's, on one part for each thread.
struct Memcpy(Vec<u8>, Vec<u8>);

impl Contender for Memcpy {
    fn run(&mut self) -> Result<u64> {
        let part = self.0.len().div_ceil(rayon::current_num_threads());
        let parts = self.1.par_chunks_mut(part).zip(self.0.par_chunks(part));
        parts.for_each(|(to, from)| to.copy_from_slice(from));
        Ok(1)
    }

    fn outputs(&self) -> Result<Vec<Vec<f32>>> {
        Ok(Vec::new())
    }
}
