//! The KV cache of LLM inference, on CUDA, SYCL, wgpu and the CPU: ggml's SET, CPY, ROPE and
//! SET_ROWS, a whole layer's write in one launch, and attention straight from any cache format.
//!
//! # Design
//!
//! Every operation but attention is one pipeline: **read rows, norm, rotate, Hadamard, encode,
//! write**, with either side strided or indexed. A call is validated once, the same way for every
//! back end. A pure planner then lowers it onto a few kernel families, and a plain reference, which
//! shares no index arithmetic with the planner, checks them all.
//!
//! - A [`Device`] is one GPU under one back end. A launch goes to its own [`Stream`], or to one of
//!   the caller's.
//! - A [`Tensor`] is a [`Layout`] over a [`Buffer`]. Many tensors can share a buffer, as Q, K and V
//!   do in a packed projection. A tensor of codes can carry its scales.
//! - A [`Cache`] is a layer's keys and values, each in a [`Format`]: a dtype or a serving engine's
//!   [`Preset`], with its scale and its transform. It builds the operations on itself.
//! - A [`Rope`] describes a rotation, and [`Device::rope`] turns it into a small [`RopeTable`] that
//!   gives exact angles at every position.
//! - The operations are [`Cpy`], [`Set`], [`SetRows`], [`ApplyRope`], [`RopeSetRows`], [`AppendKv`],
//!   [`ReadKv`], [`Attend`], [`MoveKv`] and [`Shift`]. [`Device::run`] compiles what one needs and launches it.
//!   An engine calls [`Device::prepare`] once instead, and then binds memory at each launch.
//!
//! # Example
//!
//! ```
#![doc = include_str!("../examples/first_use.rs")]
//! ```
#![cfg_attr(
    not(all(feature = "cuda", feature = "wgpu")),
    allow(dead_code, unused_imports, reason = "each back end uses a part of what they all share")
)]
#![cfg_attr(
    target_arch = "wasm32",
    allow(clippy::arc_with_non_send_sync, reason = "handles are shared among threads elsewhere")
)]

mod backend;
mod cache;
mod device;
mod error;
mod format;
mod op;
mod plan;
mod rope;
mod tensor;
#[cfg(feature = "conformance")]
mod tools;
#[cfg(feature = "wgpu")]
pub mod wgpu30;

#[cfg(feature = "cuda")]
pub use backend::cuda::{cudarc019, raw as cuda};
#[cfg(feature = "sycl")]
pub use backend::sycl::raw as sycl;
pub use cache::{Balance, Cache, CacheLayout, Format, Formats, Moves, Preset};
pub use device::{
    Backend, Bound, Checked, Device, DeviceInfo, DeviceKind, Fallback, Prepared, Stream, Survey,
    Unavailable,
};
pub use error::{Error, ErrorCode, LayoutError, Result};
pub use format::{DType, Element, Quantiser};
pub use op::{
    AppendKv, ApplyRope, Attend, Cpy, MAX_ATTENTION_HEAD_SIZE, MoveKv, Operation, PositionScale,
    ReadKv, RopeSetRows, Set, SetRows, Shift, Stages,
};
pub use rope::{ConfigAdvice, ConfigError, HfConfig, Rope, RopeMode, RopeTable};
pub use tensor::{Buffer, Layout, MAX_HEAD_SIZE, Tensor};
#[cfg(feature = "bench")]
#[doc(hidden)]
pub use tools::bench;
#[cfg(feature = "conformance")]
#[doc(hidden)]
pub use tools::conformance;

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/configs.md")]
mod manual {}
