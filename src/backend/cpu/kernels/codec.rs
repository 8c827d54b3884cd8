//! Every dtype to and from f32, with the bytes that `format::codec` defines.

use fearless_simd::f32x8;

use super::blocks::{Blocks, Centred, Levels, Range, Symmetric};
use super::elements::{Bf16, E2M1, Elements, F16, Fp8, I8, I32, Scaled};
use super::{Isa, Sink, Source, for_each_row};
use crate::DType;
use crate::backend::cpu::tile::{Input, Output, Size};

/// The 32 values that a codec works on at a time, and their bytes as f32.
pub(super) type Block<S> = [f32x8<S>; 4];
pub(super) const BLOCK_OF_F32: usize = 128;

/// Converts one row between its format and f32.
pub(super) trait Codec: Copy {
    fn decode<S: Isa>(self, isa: S, from: Source<'_>, to: Sink<'_>);

    fn encode<S: Isa>(self, isa: S, from: Source<'_>, to: Sink<'_>);
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Decode,
    Encode,
}

pub(super) fn transcode<S: Isa>(
    isa: S,
    direction: Direction,
    from: &Input<'_>,
    to: &Output<'_>,
    size: Size,
) {
    let (dtype, factor) = match direction {
        Direction::Decode => (from.dtype, from.scale.factor(false)),
        Direction::Encode => (to.dtype, to.scale.factor(true)),
    };
    let job = Job { isa, direction, from, to, size };
    // Every dtype is named, so that one without a codec doesn't compile.
    match dtype {
        DType::F16 => job.run(Elements(F16)),
        DType::Bf16 => job.run(Elements(Bf16)),
        DType::F8E4M3 => job.run(Elements(Scaled { codes: Fp8::<true>, factor })),
        DType::F8E5M2 => job.run(Elements(Scaled { codes: Fp8::<false>, factor })),
        DType::I8 => job.run(Elements(Scaled { codes: I8, factor })),
        DType::E2M1 => job.run(Elements(Scaled { codes: E2M1, factor })),
        DType::I32 => job.run(Elements(I32)),
        DType::Q8_0 => job.run(Blocks(Symmetric)),
        DType::Q4_0 => job.run(Blocks(Centred::<4>)),
        DType::Q5_0 => job.run(Blocks(Centred::<5>)),
        DType::Q4_1 => job.run(Blocks(Range::<4>)),
        DType::Q5_1 => job.run(Blocks(Range::<5>)),
        DType::Iq4Nl => job.run(Blocks(Levels)),
        DType::F32 | DType::U32 | DType::I64 | DType::U8 | DType::U16 => {
            unreachable!("between f32 and {dtype}, validation only lets bits move")
        }
    }
}

struct Job<'a, S> {
    isa: S,
    direction: Direction,
    from: &'a Input<'a>,
    to: &'a Output<'a>,
    size: Size,
}

impl<S: Isa> Job<'_, S> {
    fn run(self, codec: impl Codec) {
        let Self { isa, direction, from, to, size } = self;
        match direction {
            Direction::Decode => for_each_row!(isa, from, to, size, codec.decode(isa, from, to)),
            Direction::Encode => for_each_row!(isa, from, to, size, codec.encode(isa, from, to)),
        }
    }
}
