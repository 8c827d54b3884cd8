//! A balanced and exact cache beside what it should hold, and what an engine does with one.

use std::ops::Range;

use kvrope::{
    ApplyRope, Attend, Balance, Cache, DType, Device, Error, Formats, Result, Rope, RopeMode,
    Tensor,
};

use super::wave;

const SEQUENCES: usize = 3;
const HEADS: usize = 2;
/// An exact copy is within this of the truth, and 4-bit codes are within the next but not this.
const EXACT: f32 = 0.015;
const COARSE: f32 = 0.6;
/// What the contract lets attention round away, with values up to 1.
const ROUNDING: f32 = 4e-3;

/// A cache, and the keys and values that each of its slots should hold.
pub struct Scene {
    device: Device,
    cache: Cache<'static>,
    entries: usize,
    size: usize,
    truth: [Vec<f32>; 2],
    /// Counts the values that were made, so that no two tokens are alike.
    made: usize,
}

impl Scene {
    pub fn new(device: &Device, format: &str, entries: usize, size: usize) -> Result<Self> {
        let shape = [SEQUENCES, entries, HEADS, size].map(|n| n as u64);
        let cache = Cache::zeros(device, format.parse::<Formats>()?, shape)?;
        let truth = [(); 2].map(|()| vec![0.0; SEQUENCES * entries * HEADS * size]);
        let mut scene = Self { device: device.clone(), cache, entries, size, truth, made: 0 };
        if scene.cache.formats().keys.balanced {
            let (queries, keys) = (scene.values(64), scene.keys(32));
            scene.cache.set_balance(&Balance::measure(&queries, &keys, HEADS, size)?)?;
        }
        Ok(scene)
    }

    fn values(&mut self, tokens: usize) -> Vec<f32> {
        self.made += 1;
        wave(self.made * 7 + tokens * HEADS * self.size).split_off(self.made * 7)
    }

    /// Where the cache is balanced, each head has a bias that would ruin its codes otherwise.
    fn keys(&mut self, tokens: usize) -> Vec<f32> {
        let mut keys = self.values(tokens);
        for (n, key) in keys.chunks_mut(self.size).enumerate() {
            key[self.size - 1 - n % HEADS] +=
                if self.cache.formats().keys.balanced { 30.0 } else { 0.0 };
        }
        keys
    }

    fn list(&self, numbers: &[i32]) -> Result<Tensor<'static>> {
        self.device.tensor(numbers, &[numbers.len() as u64])
    }

    fn slot(&self, slot: usize) -> Range<usize> {
        slot * HEADS * self.size..(slot + 1) * HEADS * self.size
    }

    /// Writes new tokens to these entries of every sequence.
    pub fn append(
        &mut self,
        entries: impl Iterator<Item = usize> + Clone,
        has_values: bool,
    ) -> Result<()> {
        let starts = (0..SEQUENCES).map(|sequence| sequence * self.entries);
        let slots = Vec::from_iter(
            starts.flat_map(|start| entries.clone().map(move |n| (start + n) as i32)),
        );
        let given = [self.keys(slots.len()), self.values(slots.len())];
        for (token, &slot) in slots.iter().enumerate() {
            let (from, to) = (self.slot(token), self.slot(slot as usize));
            for (truth, given) in
                self.truth.iter_mut().zip(&given).take(1 + usize::from(has_values))
            {
                truth[to.clone()].copy_from_slice(&given[from.clone()]);
            }
        }
        let shape = [SEQUENCES, entries.count(), HEADS, self.size].map(|n| n as u64);
        let (k, v) =
            (self.device.tensor(&given[0], &shape)?, self.device.tensor(&given[1], &shape)?);
        let slots = self.device.tensor(&slots, &shape[..2])?;
        self.device.run(&self.cache.append(&k, has_values.then_some(&v), &slots)?)
    }

    fn read(&self) -> Result<[Vec<f32>; 2]> {
        let shape = self.cache.k.shape();
        let (k, v) = (self.device.zeros(DType::F32, shape)?, self.device.zeros(DType::F32, shape)?);
        let pages = self.device.tensor(&[0, 1, 2], &[SEQUENCES as u64, 1])?;
        self.device.run(&self.cache.read_pages(&pages, &k, &v)?)?;
        Ok([k.to_vec()?, v.to_vec()?])
    }

    /// Requires the first `len` entries of a sequence to be right, and just some to be exact.
    #[track_caller]
    pub fn expect(&self, sequence: usize, len: usize, exact: &[Range<usize>]) -> Result<()> {
        let found = self.read()?;
        for entry in 0..len {
            let slot = self.slot(sequence * self.entries + entry);
            let both = found.iter().zip(&self.truth);
            let pairs = both
                .flat_map(|(found, truth)| found[slot.clone()].iter().zip(&truth[slot.clone()]));
            let error = pairs
                .map(|(a, b)| (a - b).abs())
                .fold(0.0, |a, b| if a < b || b.is_nan() { b } else { a });
            let is_exact = exact.iter().any(|range| range.contains(&entry));
            let bounds = if is_exact { 0.0..EXACT } else { EXACT..COARSE };
            let (device, formats) = (&self.device, self.cache.formats());
            assert!(
                bounds.contains(&error),
                "entry {entry} is off by {error} in {formats} on {device:?}"
            );
        }
        Ok(())
    }

    /// Requires attention to be the reference's over what reading gives.
    #[track_caller]
    pub fn expect_attention(
        &mut self,
        tokens: usize,
        lengths: &[i32],
        has_options: bool,
    ) -> Result<()> {
        let shape = [SEQUENCES, tokens, 3 * HEADS, self.size].map(|n| n as u64);
        let (queries, [k, v]) = (self.values(3 * SEQUENCES * tokens), self.read()?);
        let hide = |x: f32| if x < -0.8 { f32::NEG_INFINITY } else { x };
        let mask = Vec::from_iter(wave(tokens * self.entries).into_iter().map(hide));
        let attended = |device: &Device, cache: Option<&Cache<'static>>| {
            let (k, v) = (
                device.tensor(&k, self.cache.k.shape())?,
                device.tensor(&v, self.cache.k.shape())?,
            );
            let (q, out) = (device.tensor(&queries, &shape)?, device.zeros(DType::F32, &shape)?);
            let lengths = device.tensor(lengths, &shape[..1])?;
            let mask = device.tensor(&mask, &[1, shape[1], 1, self.entries as u64])?;
            let (sinks, lse) = (
                device.tensor(&wave(3 * HEADS), &shape[2..3])?,
                device.zeros(DType::F32, &shape[..3])?,
            );
            let mut call =
                cache.map_or(Ok(Attend::new(&q, &k, &v, &out)), |own| own.attend(&q, &out))?;
            if has_options {
                call = call.mask(&mask).sinks(&sinks).lse(&lse).soft_cap(5.0).window(90);
            }
            device.run(&call.lengths(&lengths))?;
            Ok::<_, Error>([out.to_vec::<f32>()?, lse.to_vec()?].concat())
        };
        let found = attended(&self.device, Some(&self.cache))?;
        for (n, (found, expected)) in
            found.iter().zip(attended(&Device::reference(), None)?).enumerate()
        {
            assert!(
                (found - expected).abs() < ROUNDING,
                "{n} is {found}, not {expected}, on {:?}",
                self.device
            );
        }
        Ok(())
    }
}

pub const DEFAULT: &str = "q4_0+hadamard=32+balanced+exact";

/// A prompt with left padding, decoding, and a draft that is partly taken back.
pub fn converse(device: &Device, format: &str, entries: usize, size: usize) -> Result<()> {
    let mut scene = Scene::new(device, format, entries, size)?;
    // What an earlier sequence has left must not come back.
    scene.append(0..20, true)?;
    scene.cache.start_sequence(1, 7)?;
    scene.append(0..100, true)?;
    scene.append(100..101, true)?;
    scene.expect(0, 101, &[0..4, 57..101])?;
    scene.expect(1, 101, &[7..11, 57..101])?;
    scene.expect_attention(1, &[101, 60, 2], false)?;

    // Tokens that are taken back have pushed earlier ones out of the ring.
    scene.append(101..111, true)?;
    scene.append(103..105, true)?;
    scene.expect(2, 105, &[0..4, 67..105])?;
    scene.expect_attention(2, &[105, 70, 0], true)
}

/// Moves slots and pages, and shifts in each way.
pub fn rearrange(device: &Device, entries: usize) -> Result<()> {
    let mut scene = Scene::new(device, DEFAULT, entries, 64)?;
    let second = entries as i32;
    scene.append(0..70, true)?;
    scene.cache.move_pages(&scene.list(&[0, 2])?, &scene.list(&[2, 0])?).run()?;
    let page = scene.slot(entries).start;
    for truth in &mut scene.truth {
        let (first, rest) = truth.split_at_mut(page);
        first.swap_with_slice(&mut rest[page..]);
    }
    scene.expect(2, 70, &[0..4, 26..70])?;

    scene
        .cache
        .move_slots(&scene.list(&[10, second + 10, 50])?, &scene.list(&[1, 60, 12])?)
        .run()?;
    for (from, to) in [(10, 1), (entries + 10, 60), (50, 12)] {
        let (from, to) = (scene.slot(from), scene.slot(to).start);
        scene.truth.iter_mut().for_each(|truth| truth.copy_within(from.clone(), to));
    }
    scene.expect(0, 70, &[0..1, 2..4, 26..60, 61..70])?;

    // The pairs stay clear of the bias, and end in the middle of a vector.
    let rope = Rope::new(RopeMode::Neox, 22, 100.0);
    let (table, reference) = (device.rope(&rope)?, Device::reference());
    let mut deltas = vec![0; SEQUENCES * entries];
    deltas[entries..][4..70].fill(-3);
    device.run(&scene.cache.shift(&scene.list(&deltas)?, &table))?;
    let (rows, listed) = (scene.list(&[69, 5, 69, 2].map(|n| second + n))?, scene.list(&[5; 4])?);
    device.run(&scene.cache.shift(&listed, &table).rows(&rows))?;
    [69, 5, 2].into_iter().for_each(|n| deltas[entries + n] += 5);
    let keys = reference.tensor(&scene.truth[0], &[deltas.len() as u64, HEADS as u64, 64])?;
    let deltas = reference.tensor(&deltas, &[deltas.len() as u64])?;
    reference.run(&ApplyRope::new(&keys, &deltas, &keys, &reference.rope(&rope)?))?;
    scene.truth[0] = keys.to_vec()?;
    scene.expect(1, 70, &[0..4, 26..70])
}
