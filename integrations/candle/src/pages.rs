//! The tensors that hold the keys or the values.

use candle_core::{DType, Tensor};
use kvrope::Layout;

use crate::lend::Operand;
use crate::{CacheType, Error, Format, Result, Rotary};

#[derive(Debug)]
pub(crate) struct Pages {
    pub codes: Held,
    /// Those of a preset.
    pub scales: Option<Held>,
}

/// One of candle's tensors, which is bytes where candle has no dtype for what it holds.
#[derive(Debug)]
pub(crate) struct Held {
    pub tensor: Tensor,
    /// `[pages, page_size, H, D]`, or with a head's groups last.
    layout: Layout,
}

impl Pages {
    /// Zeros of `shape`, which is `[pages, H, page_size, D]` if it `is_head_major`.
    pub fn new(
        rotary: &Rotary,
        format: Format,
        shape: [usize; 4],
        is_head_major: bool,
    ) -> Result<Self> {
        if !format.dtype.is_cache_type() {
            return Err(Error::CacheType(format.dtype));
        }
        let [a, b, c, head] = shape;
        let zeros = |dtype: CacheType, width: usize, scale| -> Result<Held> {
            let holder = match dtype {
                CacheType::F32 => DType::F32,
                CacheType::F16 => DType::F16,
                CacheType::Bf16 => DType::BF16,
                _ => DType::U8,
            };
            let layout = Layout::contiguous(dtype, &[a, b, c, width].map(|size| size as u64))?;
            let width = layout.strides()[2] as usize / holder.size_in_bytes();
            let order = if is_head_major { [0, 2, 1, 3] } else { [0, 1, 2, 3] };
            let layout = layout.with_scale(scale)?.permute(&order)?;
            Ok(Held { tensor: Tensor::zeros((a, b, c, width), holder, &rotary.0.candle)?, layout })
        };
        let scales = format.preset.map(|preset| match preset.group(head as u64) as usize {
            group if head > 0 && head.is_multiple_of(group) => {
                zeros(preset.scales(), head / group, 1.0)
            }
            _ => Err(Error::Group { preset, head_size: head }),
        });
        Ok(Self { scales: scales.transpose()?, codes: zeros(format.dtype, head, format.scale)? })
    }

    /// Copies head-major pages that are shorter to the start of these.
    pub fn start_with(&self, shorter: &Self) -> Result<()> {
        let scales = self.scales.iter().zip(&shorter.scales);
        let mut pairs = scales.chain([(&self.codes, &shorter.codes)]);
        Ok(pairs.try_for_each(|(to, from)| to.tensor.slice_set(&from.tensor, 2, 0))?)
    }

    /// The shape of `tokens` of each sequence, as candle's attention takes them.
    pub fn gathered(&self, batch: usize, tokens: usize) -> (usize, usize, usize, usize) {
        let shape = self.codes.layout.shape();
        (batch, shape[2] as usize, tokens, shape[3] as usize)
    }
}

impl Held {
    pub fn operand(&self, name: &'static str) -> Operand<'_> {
        Operand::laid_out(name, &self.tensor, self.layout)
    }
}
