//! Finds a layer's balance from the first tokens that it is given, with no calibration data.

use candle_core::{DType, Tensor};
use kvrope::{ApplyRope, Balance};

use crate::lend::Operand;
use crate::{Result, Rotary};

/// A sample has so many tokens. Until then all of a sequence's tokens fit its exact copies.
pub(crate) const SAMPLE: usize = 32;
/// Each token of it is tried at so many positions.
const TRIES: usize = 4;

/// One for each of [`Balance::SPANS`].
#[derive(Debug)]
pub(crate) struct Balances(Vec<Balance>);

impl Balances {
    /// Takes one sequence's queries and keys, not yet rotated, with more than [`SAMPLE`] tokens. It
    /// uses the last of those, since the first are padding or unlike the rest.
    pub fn measure(rotary: &Rotary, q: &Tensor, k: &Tensor) -> Result<Self> {
        let (heads, tokens, size) = k.dims3()?;
        let sample = |all: &Tensor| {
            let latest = all.narrow(1, tokens - SAMPLE, SAMPLE)?.transpose(0, 1)?;
            latest.to_dtype(DType::F32)?.repeat((TRIES, 1, 1))
        };
        let (q, k) = (sample(q)?, sample(k)?);
        let of_span = |&span| {
            let (q, k) = (spread(rotary, &q, span)?, spread(rotary, &k, span)?);
            Ok(Balance::measure(&q, &k, heads, size)?)
        };
        Balance::SPANS.iter().map(of_span).collect::<Result<_>>().map(Self)
    }

    pub fn for_capacity(&self, capacity: usize) -> &Balance {
        let outgrown = Balance::SPANS.partition_point(|&span| span < capacity);
        &self.0[outgrown.min(self.0.len() - 1)]
    }
}

/// Rotates `[T, H, D]` to positions all over a span, and brings them to the host.
fn spread(rotary: &Rotary, heads: &Tensor, span: usize) -> Result<Vec<f32>> {
    let Some(table) = rotary.table() else { return Ok(heads.flatten_all()?.to_vec1()?) };
    let (count, rotated) = (SAMPLE * TRIES, rotary.output(heads.shape(), DType::F32)?);
    // Even steps would meet some pair at the same angle each time.
    let position = |n: usize| (n * span / count + n * n % (span / count)) as i64;
    let positions = Tensor::from_iter((0..count).map(position), rotary.candle())?;
    let operands = [
        Operand::input("k", heads)?,
        Operand::input("positions", &positions)?,
        Operand::input("k_out", &rotated)?.written(),
    ];
    rotary.lend(operands.into_iter().collect(), |lent| {
        rotary.stream().run(&ApplyRope::new(&lent[0], &lent[1], &lent[2], table))
    })?;
    Ok(rotated.flatten_all()?.to_vec1()?)
}
