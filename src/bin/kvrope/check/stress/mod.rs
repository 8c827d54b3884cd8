//! The checks of `--large` that no single case can express: gigabytes, repetition and threads.

mod attention;
mod memory;
mod order;
mod races;
mod size;

use kvrope::{Cpy, DType, Device, Tensor};

type Result<T = (), E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// What else may run meanwhile.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Company {
    Any,
    /// It takes gigabytes, so no other that does.
    Small,
    /// It measures or exhausts memory.
    None,
}

type Body = dyn Fn(&Device, &mut Numbers) -> Result + Send + Sync;

pub struct Stress {
    pub name: String,
    pub company: Company,
    body: Box<Body>,
}

impl Stress {
    fn new(
        name: impl Into<String>,
        company: Company,
        body: impl Fn(&Device, &mut Numbers) -> Result + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), company, body: Box::new(body) }
    }

    /// Passes with a remark if the device can't hold a buffer, and its error says just that.
    pub fn run(&self, device: &Device, seed: u64) -> Result<Option<String>, String> {
        let Err(error) = (self.body)(device, &mut Numbers(fastrand::Rng::with_seed(seed))) else {
            return Ok(None);
        };
        match error.downcast_ref() {
            Some(&kvrope::Error::Limit { requested, limit, .. })
                if limit == device.info().largest_buffer() && requested > limit =>
            {
                Ok(Some(format!("rightly refused: {error}")))
            }
            _ => Err(error.to_string()),
        }
    }
}

pub fn all() -> Vec<Stress> {
    [size::all(), races::all(), order::all(), attention::all(), memory::all()]
        .into_iter()
        .flatten()
        .collect()
}

struct Numbers(fastrand::Rng);

impl Numbers {
    /// Between −1 and 1.
    fn values(&mut self, count: u64) -> Vec<f32> {
        (0..count).map(|_| self.0.f32() * 2.0 - 1.0).collect()
    }

    fn permutation(&mut self, count: u64) -> Vec<i32> {
        let mut order: Vec<i32> = (0..count as i32).collect();
        self.0.shuffle(&mut order);
        order
    }

    fn positions(&mut self, count: u64) -> Vec<i32> {
        (0..count).map(|_| self.0.i32(1..1 << 20)).collect()
    }
}

/// `values` as a tensor of `dtype`, encoded by the reference.
fn encoded(
    device: &Device,
    dtype: DType,
    values: &[f32],
    shape: &[u64],
) -> Result<Tensor<'static>> {
    let cpu = Device::reference();
    let host = cpu.zeros(dtype, shape)?;
    cpu.run(&Cpy::new(&cpu.tensor(values, shape)?, &host))?;
    Ok(Tensor::new(device.upload(&bytes(&host)?)?, *host.layout())?)
}

/// All of the buffer behind `tensor`.
fn bytes(tensor: &Tensor<'_>) -> Result<Vec<u8>> {
    Ok(tensor.buffer().read(0, tensor.buffer().len())?)
}

/// Ample for one step of f16 or q8_0 on values up to √2, and far below what a misplaced one costs.
const ROTATED: f32 = 0.02;

fn compare(what: &str, expected: &[f32], found: &[f32], tolerance: f32) -> Result {
    let agree = |(a, b): &(&f32, &f32)| (*a - *b).abs() <= tolerance;
    let at = expected.iter().zip(found).take_while(agree).count();
    match (expected.get(at), found.get(at)) {
        (None, None) => Ok(()),
        (Some(a), Some(b)) => Err(format!("{what}, element {at}: expected {a}, found {b}").into()),
        _ => {
            Err(format!("{what}: expected {} elements, found {}", expected.len(), found.len())
                .into())
        }
    }
}

fn require(holds: bool, problem: &str) -> Result {
    if holds { Ok(()) } else { Err(problem.into()) }
}
