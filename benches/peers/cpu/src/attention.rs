//! Times attention for one new token beside ggml's and PyTorch's, on one thread and on all.

mod graph;

use std::ffi::c_int;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use kvrope::DType::{self, Bf16, F32, Q4_0, Q8_0};
use kvrope::{Attend, Cpy, Device, Tensor};

use crate::graph::{Context, Graph, Handle};

/// The batch, the entries, the query heads, the KV heads and the head size.
type Sizes = [u64; 5];

/// Llama 3 8B's heads, and SmolLM2's.
const SIZES: [Sizes; 4] =
    [[1, 32_768, 32, 8, 128], [16, 4096, 32, 8, 128], [1, 256, 32, 8, 128], [1, 256, 9, 3, 64]];
const LEAST_SAMPLES: u32 = 3;
const LEAST_TIME: Duration = Duration::from_millis(60);
/// Long enough for a peer's threads to stop spinning.
const PAUSE: Duration = Duration::from_millis(20);

unsafe extern "C" {
    fn ggml_permute(context: Handle, src: Handle, a: c_int, b: c_int, c: c_int, d: c_int)
    -> Handle;
    #[rustfmt::skip]
    fn ggml_flash_attn_ext(
        context: Handle,
        q: Handle,
        k: Handle,
        v: Handle,
        mask: Handle,
        scale: f32,
        max_bias: f32,
        soft_cap: f32,
    ) -> Handle;
}

fn main() -> Result<()> {
    let (device, mut pytorch) = (Device::cpu(), PyTorch::start()?);
    let mut thread_counts = vec![1, rayon::current_num_threads()];
    thread_counts.dedup();
    println!(
        "| batch × entries | heads | cache | threads | kvrope, µs | peer | peer's µs | ratio |"
    );
    println!("|---|---|---|--:|--:|---|--:|--:|");
    for sizes @ [batch, entries, heads, kv_heads, width] in SIZES {
        let q = random(&device, 4.0, [batch, 1, heads, width])?;
        let values = || random(&device, 1.0, [batch, entries, kv_heads, width]);
        let (keys, values, out) = (values()?, values()?, device.zeros(F32, q.shape())?);
        // A sample of a small call is long enough for the clock.
        let calls = if entries < 1024 { 32 } else { 1 };
        for dtype in [F32, Bf16, Q8_0, Q4_0] {
            let (k, v) = (converted(&keys, dtype)?, converted(&values, dtype)?);
            let op = Attend::new(&q, &k, &v, &out);
            let call = device.prepare(&op)?.bind(&op)?;
            for &threads in &thread_counts {
                let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
                let launch = || Ok((0..calls).try_for_each(|_| call.launch()).map(|()| calls)?);
                let own = pool.install(|| best(|| seconds(launch)))?;
                let (name, peer) = if matches!(dtype, F32 | Bf16) {
                    ("PyTorch", best(|| pytorch.seconds(dtype, threads, sizes, calls))?)
                } else {
                    let mut graph = ggml([&q, &k, &v], calls, threads)?;
                    let time = best(|| seconds(|| graph.compute()))?;
                    check(&out.to_vec()?, &graph.values()?[0])?;
                    ("ggml", time)
                };
                print!(
                    "| {batch} × {entries} | {heads}, {kv_heads} of {width} | `{dtype}` | {threads} "
                );
                println!("| {:.1} | {name} | {:.1} | {:.2}× |", 1e6 * own, 1e6 * peer, peer / own);
            }
        }
    }
    Ok(())
}

/// Values within ±`bound`.
fn random(device: &Device, bound: f32, shape: [u64; 4]) -> Result<Tensor<'static>> {
    let mut random = fastrand::Rng::new();
    let values = (0..shape.iter().product()).map(|_| bound * (2.0 * random.f32() - 1.0));
    Ok(device.tensor(&Vec::from_iter(values), &shape)?)
}

fn converted(values: &Tensor<'static>, dtype: DType) -> Result<Tensor<'static>> {
    let device = values.buffer().device();
    let cache = device.zeros(dtype, values.shape())?;
    device.run(&Cpy::new(values, &cache))?;
    Ok(cache)
}

/// Of one call, where `run` says how many it has made.
fn seconds(run: impl FnOnce() -> Result<u64>) -> Result<f64> {
    let (start, calls) = (Instant::now(), run()?);
    Ok(start.elapsed().as_secs_f64() / calls as f64)
}

fn best(mut sample: impl FnMut() -> Result<f64>) -> Result<f64> {
    std::thread::sleep(PAUSE);
    // The first may set things up, so the clock starts after it.
    let (mut best, start, mut samples) = (sample()?, Instant::now(), 1);
    while samples < LEAST_SAMPLES || start.elapsed() < LEAST_TIME {
        (best, samples) = (best.min(sample()?), samples + 1);
    }
    Ok(best)
}

/// The bound allows for ggml's rounding of Q to 8 bits.
fn check(own: &[f32], peer: &[f32]) -> Result<()> {
    let error: f32 = own.iter().zip(peer).map(|(a, b)| (a - b).powi(2)).sum();
    let size: f32 = own.iter().map(|x| x * x).sum();
    ensure!((error / size).sqrt() < 0.02, "ggml's output is not kvrope's");
    Ok(())
}

/// Flash attention on the same bytes, which are laid out as llama.cpp's are.
fn ggml(operands: [&Tensor<'_>; 3], calls: u64, threads: usize) -> Result<Graph> {
    let context =
        Context::new(operands.iter().map(|own| own.buffer().len() as usize).sum::<usize>() * 2);
    let [q, k, v] = operands.map(|own| -> Result<Handle> {
        let ne = Vec::from_iter(own.shape().iter().rev().map(|&size| size as i64));
        let tensor = context.tensor(own.dtype(), &ne, &own.buffer().read(0, own.buffer().len())?);
        // SAFETY: the tensor is the context's.
        Ok(unsafe { ggml_permute(context.0, tensor, 0, 2, 1, 3) })
    });
    let scale = (operands[0].shape()[3] as f32).sqrt().recip();
    // SAFETY: so are these, and the mask is optional.
    unsafe {
        let out = ggml_flash_attn_ext(context.0, q?, k?, v?, Handle::default(), scale, 0.0, 0.0);
        Ok(Graph::new(context, vec![(out, F32)], calls, threads))
    }
}

/// `pytorch.py`, which ends when its input does.
struct PyTorch(Child);

impl PyTorch {
    fn start() -> Result<Self> {
        let mut command = Command::new("python3");
        Ok(Self(command.arg("pytorch.py").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?))
    }

    fn seconds(&mut self, dtype: DType, threads: usize, sizes: Sizes, calls: u64) -> Result<f64> {
        let (input, output) = self.0.stdin.as_mut().zip(self.0.stdout.as_mut()).context("pipes")?;
        let (sizes, mut answer) = (sizes.map(|size| size.to_string()).join(" "), String::new());
        writeln!(input, "{dtype} {threads} {sizes} {calls}")?;
        BufReader::new(output).read_line(&mut answer)?;
        answer.trim().parse().context("PyTorch gave no time")
    }
}
