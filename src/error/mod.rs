//! Everything that can go wrong, with the operand's name and the numbers.

mod code;

pub use code::ErrorCode;

use crate::device::Backend;
use crate::format::DType;
use crate::rope::ConfigError;

/// The result of any call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed. A refused call has written nothing.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// A view can't be built.
    #[error(transparent)]
    Layout(#[from] LayoutError),
    /// A model's `config.json` gives no rotation.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The region of a [`Set`](crate::Set) is no view into its destination.
    #[error("`region` is not a view into `dst`: {0}")]
    Region(LayoutError),
    /// An operand's dtype doesn't fit the operation.
    #[error("`{operand}` is {found}, but must be {expected}")]
    #[non_exhaustive]
    DType { operand: &'static str, found: DType, expected: String },
    /// An operand's sizes don't fit the operation.
    #[error("`{operand}` has shape {found:?}, but must {expected}")]
    #[non_exhaustive]
    Shape { operand: &'static str, found: Vec<u64>, expected: String },
    /// A number is outside its range.
    #[error("`{name}` is {value}, but must be {expected}")]
    #[non_exhaustive]
    Parameter { name: &'static str, value: f64, expected: String },
    /// An argument was given without one that it needs.
    #[error("`{given}` needs `{missing}`")]
    #[non_exhaustive]
    Missing { given: &'static str, missing: &'static str },
    /// Two arguments were given that exclude each other.
    #[error("`{first}` and `{second}` can't both be given")]
    #[non_exhaustive]
    Conflict { first: &'static str, second: &'static str },
    /// Two elements of an output share a byte.
    #[error("the output `{operand}` overlaps itself: shape {shape:?}, byte strides {strides:?}")]
    #[non_exhaustive]
    SelfOverlap { operand: &'static str, shape: Vec<u64>, strides: Vec<u64> },
    /// An output shares a byte with another operand, and the call is not in place.
    #[error(
        "the output `{output}` (within bytes {output_bytes:?}) overlaps `{other}` (within bytes \
         {other_bytes:?})"
    )]
    #[non_exhaustive]
    Overlap {
        output: &'static str,
        output_bytes: std::ops::Range<u64>,
        other: &'static str,
        other_bytes: std::ops::Range<u64>,
    },
    /// The strides interleave so intricately that the search for a shared byte gave up.
    #[error("can't prove that the output `{output}` doesn't overlap `{other}`; simplify the views")]
    #[non_exhaustive]
    OverlapUndecided { output: &'static str, other: &'static str },
    /// An adopted buffer starts at an address that its elements can't have.
    #[error("`{operand}` starts at address {address:#x}, which is not a multiple of {alignment}")]
    #[non_exhaustive]
    Misaligned { operand: &'static str, address: u64, alignment: u64 },
    /// An output lies in memory that was only lent for reading.
    #[error("`{operand}` is written, but its buffer is read-only")]
    #[non_exhaustive]
    ReadOnly { operand: &'static str },
    /// An operand was made by another [`Device`](crate::Device).
    #[error("`{operand}` belongs to another device")]
    #[non_exhaustive]
    WrongDevice { operand: &'static str },
    /// A call that belongs to one back end was made on another.
    #[error("this needs a {expected} device, not a {found} one")]
    #[non_exhaustive]
    WrongBackend { expected: Backend, found: Backend },
    /// An operand has a layout but no memory.
    #[error("`{operand}` is a placeholder, which can be prepared but holds no bytes")]
    #[non_exhaustive]
    Placeholder { operand: &'static str },
    /// An operation is not of the kind that was prepared.
    #[error("the call differs from the prepared one in {difference}; prepare it separately")]
    #[non_exhaustive]
    NotPrepared { difference: String },
    /// Something is larger than this library or the device can take.
    #[error("{what} is {requested}, past the limit of {limit}")]
    #[non_exhaustive]
    Limit { what: &'static str, requested: u64, limit: u64 },
    /// An earlier launch met an index past the end, and skipped that token. All else was done, and
    /// the device still works. Each fault is reported once.
    #[error(
        "an earlier call skipped a token, whose slot, page or position lies past the end of its \
         cache or table; padding is a negative slot"
    )]
    RowFault,
    /// An allocation failed. The device still works.
    #[error("out of memory while allocating {bytes} bytes")]
    #[non_exhaustive]
    OutOfMemory { bytes: u64 },
    /// A back end can't be used on this machine or in this build.
    #[error("{backend} is unavailable: {reason}")]
    #[non_exhaustive]
    Unavailable { backend: Backend, reason: String },
    /// The device is gone. Open it again and recreate its tensors.
    #[error("the device was lost: {reason}")]
    #[non_exhaustive]
    DeviceLost { reason: String },
    /// A driver or a compiler failed.
    #[error("{backend} failed: {message}")]
    #[non_exhaustive]
    Driver { backend: Backend, message: String },
    /// A string names no dtype, back end or mode.
    #[error("unknown {what} `{name}`; expected one of {known}")]
    #[non_exhaustive]
    UnknownName { what: &'static str, name: String, known: String },
}

impl Error {
    pub(crate) fn parameter(name: &'static str, value: f64, expected: impl Into<String>) -> Self {
        Self::Parameter { name, value, expected: expected.into() }
    }

    #[inline]
    pub(crate) fn check_limit(what: &'static str, requested: u64, limit: u64) -> Result<()> {
        if requested > limit { Err(Self::Limit { what, requested, limit }) } else { Ok(()) }
    }

    #[cold]
    pub(crate) fn dtype(
        operand: &'static str,
        found: DType,
        accepted: impl IntoIterator<Item = DType>,
    ) -> Self {
        let names: Vec<_> = accepted.into_iter().map(DType::name).collect();
        Self::DType { operand, found, expected: names.join(" or ") }
    }
}

/// Finds the one of `all` that displays as `name`.
pub(crate) fn parse_name<T: Copy + ToString>(
    what: &'static str,
    all: &[T],
    name: &str,
) -> Result<T> {
    all.iter().copied().find(|item| item.to_string() == name).ok_or_else(|| Error::UnknownName {
        what,
        name: name.to_owned(),
        known: all.iter().map(T::to_string).collect::<Vec<_>>().join(", "),
    })
}

/// Why a view can't be built.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum LayoutError {
    /// Too few or too many axes.
    #[error("a view has 1 to {limit} axes, not {rank}")]
    #[non_exhaustive]
    Rank { rank: usize, limit: usize },
    /// Sizes and strides differ in number.
    #[error("{sizes} sizes need as many strides, not {strides}")]
    #[non_exhaustive]
    StrideCount { sizes: usize, strides: usize },
    /// An offset or a stride would split an element.
    #[error("the {what} {bytes} is not a multiple of {alignment}, as {dtype} needs")]
    #[non_exhaustive]
    Misaligned { what: &'static str, bytes: u64, alignment: u64, dtype: DType },
    /// The last axis doesn't hold whole blocks.
    #[error("{dtype} comes in blocks of 32 along the last axis, which {elements} would split")]
    #[non_exhaustive]
    PartialBlock { dtype: DType, elements: u64 },
    /// The blocks of a row aren't adjacent.
    #[error("the last stride of {dtype} must be its block's {expected} bytes, not {stride}")]
    #[non_exhaustive]
    BlockStride { dtype: DType, stride: u64, expected: u64 },
    /// The extent or the element count is too large to address.
    #[error("shape {shape:?} with strides {strides:?} at offset {offset} overflows")]
    #[non_exhaustive]
    Overflow { shape: Vec<u64>, strides: Vec<u64>, offset: u64 },
    /// The view leaves its buffer.
    #[error("the view ends at byte {end}, but only {available} bytes are there")]
    #[non_exhaustive]
    OutOfBounds { end: u64, available: u64 },
    /// A range leaves its axis.
    #[error("can't take {len} from {start} on axis {axis} of shape {shape:?}")]
    #[non_exhaustive]
    Narrow { axis: usize, start: u64, len: u64, shape: Vec<u64> },
    /// An order is no permutation of the axes, or moves the block axis.
    #[error("{order:?} is no order of {rank} axes that {dtype} can have")]
    #[non_exhaustive]
    Permute { order: Vec<usize>, rank: usize, dtype: DType },
    /// The element counts differ, or the new shape would need a copy.
    #[error("shape {from:?} with strides {strides:?} can't be viewed as {to:?}")]
    #[non_exhaustive]
    Reshape { from: Vec<u64>, strides: Vec<u64>, to: Vec<u64> },
    /// A scale is out of range, or the dtype takes none.
    #[error(
        "{dtype} can't have the scale {scale:e}: only fp8, i8 and e2m1 have one, from 2^-126 to 2^126"
    )]
    #[non_exhaustive]
    Scale { dtype: DType, scale: f32 },
    /// The last axis can't lie in such runs.
    #[error(
        "{elements} elements of {dtype} can't lie in runs of {run}: a run is a power of two that \
         divides them, in a cache type without blocks"
    )]
    #[non_exhaustive]
    Run { dtype: DType, elements: u64, run: u64 },
    /// A view would part codes from the scale that they share.
    #[error("the view would split a group, or move the axis that the scales go along")]
    SplitsScales,
}
