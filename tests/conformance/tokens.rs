//! A bound call that takes its number of tokens later.

use kvrope::{
    AppendKv, Checked, Cpy, DType, Device, Error, MoveKv, ReadKv, Result, Rope, RopeMode, SetRows,
    Shift, Tensor,
};

use crate::{common, wave};

const MOST: u64 = 70;
const PAGE: u64 = 4;

/// Enough for any of the calls below, in two batches.
struct Operands {
    device: Device,
    heads: Tensor<'static>,
    caches: [Tensor<'static>; 2],
    /// Each is a slot and also a page, and no two are equal.
    indices: Tensor<'static>,
}

/// Builds a call on the first so many tokens.
type Build = fn(&Operands, u64) -> Result<Checked<'static>>;

impl Operands {
    fn new(device: &Device) -> Result<Self> {
        let filled =
            |shape: [u64; 4]| device.tensor(&wave(shape.iter().product::<u64>() as usize), &shape);
        let indices = Vec::from_iter((0..2 * MOST as i32).map(|n| n * 37 % (2 * MOST as i32)));
        Ok(Self {
            device: device.clone(),
            heads: filled([2, MOST, 6, 32])?,
            caches: [filled([2 * MOST, PAGE, 2, 32])?, filled([2 * MOST, PAGE, 2, 32])?],
            indices: device.tensor(&indices, &[2, MOST])?,
        })
    }

    fn slices(&self, tokens: u64) -> Result<[Tensor<'static>; 4]> {
        let slice = |first| self.heads.narrow(1, 0, tokens)?.narrow(2, first, 2);
        Ok([slice(0)?, slice(2)?, slice(4)?, self.indices.narrow(1, 0, tokens)?])
    }

    fn list(&self, batch: u64, first: u64, len: u64) -> Result<Tensor<'static>> {
        self.indices.reshape(&[2 * MOST])?.narrow(0, batch * MOST + first, len)
    }

    fn rope(&self) -> Result<kvrope::RopeTable> {
        self.device.rope(&Rope::new(RopeMode::Neox, 32, 1e4))
    }

    fn contents(&self) -> Vec<f32> {
        self.caches
            .iter()
            .chain([&self.heads])
            .flat_map(|all| all.to_vec::<f32>().unwrap())
            .collect()
    }
}

/// Compares one call whose count is set with calls that are built for each count, on the CPU.
fn counts_like_a_shorter_call(build: Build) -> Result<()> {
    for device in common::devices() {
        let (found, expected) = (Operands::new(&device)?, Operands::new(&Device::reference())?);
        let whole = build(&found, MOST)?;
        let mut bound = device.prepare(&whole)?.bind(&whole)?;
        for tokens in [1, 0, 6, MOST - 3, 2, MOST] {
            bound.set_tokens(tokens)?;
            bound.launch()?;
            expected.device.run(&build(&expected, tokens)?)?;
            let mut pairs = found.contents().into_iter().zip(expected.contents());
            assert!(pairs.all(|(a, b)| (a - b).abs() < 2e-5), "{tokens} tokens on {device:?}");
        }
        assert!(!device.take_row_fault()?);
    }
    Ok(())
}

#[test]
fn a_layer() -> Result<()> {
    counts_like_a_shorter_call(|all, tokens| {
        let ([q, k, v, at], rope) = (all.slices(tokens)?, all.rope()?);
        let layer = AppendKv::new(&k, &all.caches[0], &at).rope(&at, &rope);
        all.device.check(&layer.queries(&q, &q).values(&v, &all.caches[1]))
    })
}

#[test]
fn a_scatter_of_one_batch_and_of_two() -> Result<()> {
    fn scatter(all: &Operands, batches: u64, tokens: u64) -> Result<Checked<'static>> {
        let src =
            all.heads.reshape(&[2, MOST, 192])?.narrow(0, 0, batches)?.narrow(1, 0, tokens)?;
        let dst = all.caches[0].reshape(&[2, 2 * MOST, 128])?.narrow(0, 0, batches)?;
        all.device.check(&SetRows::new(&src.narrow(2, 0, 128)?, &all.list(1, 0, tokens)?, &dst))
    }
    counts_like_a_shorter_call(|all, tokens| scatter(all, 1, tokens))?;
    counts_like_a_shorter_call(|all, tokens| scatter(all, 2, tokens))
}

#[test]
fn a_read_by_pages() -> Result<()> {
    counts_like_a_shorter_call(|all, tokens| {
        let [_, k, v, _] = all.slices(tokens)?;
        let read = ReadKv::by_pages(&all.caches[0], &all.indices, &k).values(&all.caches[1], &v);
        all.device.check(&read.value_hadamard(32))
    })
}

#[test]
fn a_chain_of_pages_in_order() -> Result<()> {
    counts_like_a_shorter_call(|all, pairs| {
        let (cache, from, to) = (&all.caches[0], all.list(0, 1, pairs)?, all.list(0, 0, pairs)?);
        all.device.check(&MoveKv::pages(cache, &from, cache, &to).in_order(true))
    })
}

#[test]
fn a_slide_of_pages() -> Result<()> {
    counts_like_a_shorter_call(|all, pairs| {
        let (cache, from, to) = (&all.caches[0], all.list(0, 0, pairs)?, all.list(0, 1, pairs)?);
        all.device.check(&MoveKv::pages(cache, &from, cache, &to))
    })
}

#[test]
fn a_shift_of_listed_slots() -> Result<()> {
    counts_like_a_shorter_call(|all, slots| {
        let (rows, deltas) = (all.list(0, 0, slots)?, all.list(1, 0, slots)?);
        all.device.check(&Shift::new(&all.caches[0], &deltas, &all.rope()?).rows(&rows))
    })
}

#[test]
fn a_count_that_cannot_be_is_refused_and_changes_nothing() -> Result<()> {
    let cpu = Device::reference();
    let (src, dst) = (cpu.tensor(&[1, 2], &[2, 1])?, cpu.zeros(DType::I32, &[2, 1])?);
    let copy = Cpy::new(&src, &dst);
    assert!(matches!(cpu.prepare(&copy)?.bind(&copy)?.set_tokens(1), Err(Error::Missing { .. })));

    let rows = cpu.tensor(&[1, 0], &[2])?;
    let scatter = SetRows::new(&src, &rows, &dst);
    let mut bound = cpu.prepare(&scatter)?.bind(&scatter)?;
    bound.set_tokens(1)?;
    assert!(matches!(bound.set_tokens(3), Err(Error::Limit { requested: 3, limit: 2, .. })));
    bound.launch()?;
    assert_eq!(dst.to_vec::<i32>()?, [0, 1]);
    Ok(())
}
