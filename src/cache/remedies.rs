//! Setting the balance of a cache's keys, and saying where its sequences start.

use super::{Cache, Formats};
use crate::error::{Error, Result};
use crate::format::DType;
use crate::op::{LINES, RemedyLayout, RemedyPlane};
use crate::tensor::{Layout, Tensor};

/// A channel that was still in a sample may not stay so, and counts as this much of the median one.
const STILLEST_KEY: f32 = 1.0 / 4.0;
const STILLEST_QUERY: f32 = 1.0 / 16.0;

/// How each channel of a model's keys is evened out, so that outliers don't set the scales.
///
/// A [balanced](super::Format::balanced) cache stores `(k − mean) / scale`, and its readers undo
/// that. So within the format's range, a balance decides only how much rounding costs.
#[derive(Clone, Debug, PartialEq)]
pub struct Balance(Vec<f32>);

impl Balance {
    /// A key's bias turns with its position, so a balance suits only the span of positions that it was
    /// measured over. A cache that grows needs one for each of these, and changes as it outgrows them.
    pub const SPANS: [usize; 3] = [1 << 10, 1 << 13, 1 << 16];

    /// Finds the balance for a sample of rotated queries, `[T, Hq, D]`, and keys, `[T, heads, D]`.
    ///
    /// A few dozen tokens are enough. Leave out a sequence's first, whose key is unlike the rest, and
    /// spread them over the positions that the cache will hold.
    pub fn measure(queries: &[f32], keys: &[f32], heads: usize, head_size: usize) -> Result<Self> {
        let width = heads.saturating_mul(head_size);
        for (operand, sample, unit) in [("k", keys, width), ("q", queries, keys.len())] {
            if sample.is_empty() || !sample.len().is_multiple_of(unit) {
                let expected = format!("have a positive multiple of {unit} elements");
                return Err(Error::Shape { operand, found: vec![sample.len() as u64], expected });
            }
        }
        let group_width = queries.len() / keys.len() * head_size;
        let of_head = |head: usize| {
            let keys = keys.chunks(head_size).skip(head).step_by(heads);
            let groups = queries.chunks(group_width).skip(head).step_by(heads);
            let zeros = vec![0.0; head_size];
            let means = channel_means(keys.clone(), &zeros, |key| key);
            let spreads = channel_sizes(keys, &means, STILLEST_KEY);
            let sizes = channel_sizes(
                groups.flat_map(|group| group.chunks(head_size)),
                &zeros,
                STILLEST_QUERY,
            );
            // A channel's error counts as much as the queries are large in it.
            let ratios = Vec::from_iter(spreads.iter().zip(sizes).map(|(k, q)| (k / q).sqrt()));
            let unit = mean(spreads.iter().zip(&ratios).map(|(spread, ratio)| spread / ratio));
            let scales = ratios.into_iter().map(move |ratio| ratio * unit);
            let usable = |x: f32| if x.is_normal() { x } else { 0.0 };
            means.into_iter().chain(scales).map(usable)
        };
        Ok(Self((0..heads).flat_map(of_head).collect()))
    }

    /// [`measure`](Self::measure), for tensors of those shapes. It waits for their device.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn measure_tensors(q: &Tensor<'_>, k: &Tensor<'_>) -> Result<Self> {
        match (q.shape(), k.shape()) {
            (&[tokens, _, size], &[k_tokens, heads, k_size])
                if (tokens, size) == (k_tokens, k_size) =>
            {
                Self::measure(&q.to_vec()?, &k.to_vec()?, heads as usize, size as usize)
            }
            (found, keys) => {
                let expected =
                    format!("be [T, Hq, D], where `k` is [T, H, D], and that is {keys:?}");
                Err(Error::Shape { operand: "q", found: found.into(), expected })
            }
        }
    }

    /// `[heads, 2, D]`: each head's means, and then its scales. A scale of 0 stands for 1.
    pub fn numbers(&self) -> &[f32] {
        &self.0
    }
}

fn mean(all: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = all.len() as f32;
    all.sum::<f32>() / count
}

/// Each channel's mean of `term(x − centre)`.
fn channel_means<'a>(
    heads: impl Iterator<Item = &'a [f32]>,
    centres: &[f32],
    term: impl Fn(f32) -> f32,
) -> Vec<f32> {
    let (mut sums, mut count) = (vec![0.0; centres.len()], 0.0);
    for head in heads {
        sums.iter_mut().zip(head).zip(centres).for_each(|((sum, x), c)| *sum += term(x - c));
        count += 1.0;
    }
    sums.into_iter().map(|sum| sum / count).collect()
}

/// Each channel's root mean square about its centre.
fn channel_sizes<'a>(
    heads: impl Iterator<Item = &'a [f32]>,
    centres: &[f32],
    stillest: f32,
) -> Vec<f32> {
    let sizes = Vec::from_iter(channel_means(heads, centres, |x| x * x).into_iter().map(f32::sqrt));
    let least = stillest * *sizes.clone().select_nth_unstable_by(sizes.len() / 2, f32::total_cmp).1;
    sizes.into_iter().map(|size| size.max(least)).collect()
}

impl Formats {
    /// For keys of this `shape`, if these formats have any remedies that take memory.
    pub(super) fn remedies(self, shape: [u64; 4], value_size: u64) -> Option<RemedyLayout> {
        let ([pages, _, heads, head_size], is_balanced) = (shape, self.keys.balanced);
        let sequences = self.is_exact().then_some(pages);
        let layout = RemedyLayout { heads, sizes: [head_size, value_size], is_balanced, sequences };
        (is_balanced || sequences.is_some()).then_some(layout)
    }
}

impl<'m> Cache<'m> {
    /// Gives a [balanced](super::Format::balanced) cache its balance. Without one it stores keys as
    /// they are. Keys that it holds already would be misread, so write those again.
    pub fn set_balance(&self, balance: &Balance) -> Result<()> {
        let missing = Error::Missing { given: "balance", missing: "format.balanced" };
        let (plane, layout) = self.plane().filter(|(_, all)| all.is_balanced).ok_or(missing)?;
        let shape = [layout.heads, 2, layout.sizes[0]];
        view(plane, Layout::contiguous(DType::F32, &shape)?, 0)?.write(balance.numbers())
    }

    /// Starts a sequence of an [exact](super::Format::exact) cache anew, with `padding` entries before
    /// its first token. Without this call there are none. It drops the sequence's exact copies.
    pub fn start_sequence(&self, sequence: u64, padding: u32) -> Result<()> {
        let missing = Error::Missing { given: "start_sequence", missing: "format.exact" };
        let copies = self.copies().ok_or(missing)?.narrow(0, sequence, 1)?;
        let mut header = [0; 1 + LINES as usize];
        header[0] = padding;
        view(&copies, Layout::contiguous(DType::U32, &[header.len() as u64])?, 0)?.write(&header)
    }

    /// The copies of each sequence, as a page of bytes.
    pub(super) fn copies(&self) -> Option<Tensor<'m>> {
        const WIDTH: u64 = 256;
        let (plane, layout) = self.plane()?;
        let pages = [layout.sequences?, 1, layout.sequence_bytes() / WIDTH, WIDTH];
        view(plane, Layout::contiguous(DType::I8, &pages).ok()?, layout.balance_bytes()).ok()
    }

    fn plane(&self) -> Option<(&Tensor<'m>, &RemedyLayout)> {
        self.remedies.as_ref().map(|RemedyPlane { tensor, layout }| (tensor, layout))
    }
}

fn view<'m>(plane: &Tensor<'m>, part: Layout, offset: u64) -> Result<Tensor<'m>> {
    let offset = plane.layout().offset() + offset;
    let part = Layout::strided(part.dtype(), part.shape(), part.strides(), offset)?;
    Tensor::new(plane.buffer().clone(), part)
}
