//! How keys and values are stored.

use std::fmt;

use kvrope::{DType, Preset};

use crate::Config;

#[derive(Clone, Copy, PartialEq)]
pub struct Format {
    pub storage: Storage,
    /// The constant that multiplies fp8, `i8` or `e2m1` codes.
    pub scale: f32,
    /// Mixes each stored head, which spreads outliers and leaves attention as it was.
    pub hadamard: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    Plain(DType),
    Scaled(Preset),
}

impl Format {
    pub const EXACT: Self = Self::of(Storage::Plain(DType::F32));

    pub const fn of(storage: Storage) -> Self {
        Self { storage, scale: 1.0, hadamard: false }
    }

    pub(super) fn for_heads(self, head_dim: usize) -> kvrope_candle::Format {
        let format = match self.storage {
            Storage::Plain(dtype) => kvrope_candle::Format::new(dtype),
            Storage::Scaled(preset) => kvrope_candle::Format::preset(preset),
        };
        if self.hadamard { format.hadamard(head_dim as u32) } else { format }.scale(self.scale)
    }
}

impl Storage {
    /// The largest first. DeepSeek's presets are left out, since they are for its latent heads.
    pub const ALL: [Self; 18] = {
        use DType::*;
        use Preset::*;
        use Storage::{Plain, Scaled};
        [
            Plain(F32),
            Plain(F16),
            Plain(Bf16),
            Plain(Q8_0),
            Scaled(Int8PerHead),
            Scaled(Fp8PerHead),
            Scaled(MxFp8),
            Plain(F8E4M3),
            Plain(F8E5M2),
            Plain(I8),
            Plain(Q5_1),
            Plain(Q5_0),
            Plain(Q4_1),
            Plain(Q4_0),
            Plain(Iq4Nl),
            Scaled(NvFp4),
            Scaled(MxFp4),
            Plain(E2M1),
        ]
    };

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain(dtype) => dtype.name(),
            Self::Scaled(preset) => preset.name(),
        }
    }

    /// What a value takes, with its share of the scales.
    pub fn bits(self, config: &Config) -> f64 {
        let bits = |dtype: DType| (8 * dtype.block_bytes()) as f64 / dtype.block_len() as f64;
        match self {
            Self::Plain(dtype) => bits(dtype),
            Self::Scaled(preset) => {
                bits(preset.codes())
                    + bits(preset.scales()) / preset.group(config.head_dim as u64) as f64
            }
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.storage.name(), if self.hadamard { " with Hadamard" } else { "" })
    }
}
