//! The KV-cache write path of LLM inference: ggml's SET, CPY, ROPE and SET_ROWS, and their fusions
//! up to a whole layer's write in one launch, on CUDA, SYCL, wgpu and the CPU.
//!
//! # Design
//!
//! Every operation is one move: **read rows → norm? → rotate? → Hadamard? → encode → write** at a
//! strided or indexed address. A call is validated once, the same way for every back end. A pure
//! planner then lowers it onto a few kernel families, and a plain CPU reference, which shares no
//! index arithmetic with the planner, checks them all.
//!
//! - A [`Device`] is one stream or queue of one back end.
//! - A [`Tensor`] is a [`Layout`] over a [`Buffer`]. Many tensors can share a buffer, as Q, K and V
//!   do in a packed projection.
//! - A [`Rope`] describes a rotation, and [`Device::rope`] turns it into a small [`RopeTable`] that
//!   gives exact angles at every position.
//! - The operations are [`Cpy`], [`Set`], [`SetRows`], [`ApplyRope`], [`RopeSetRows`], [`AppendKv`]
//!   and [`Shift`]. [`Device::run`] compiles what one needs and launches it. An engine calls
//!   [`Device::prepare`] once instead, and then binds memory at each launch.
//!
//! # Example
//!
//! ```
//! use kvrope::{AppendKv, DType, Device, Rope, RopeMode};
//!
//! # fn main() -> kvrope::Result<()> {
//! let device = Device::best()?;
//! let rope = device.rope(&Rope::new(RopeMode::Neox, 64, 10_000.0))?;
//!
//! // One token with four query heads, one key head and one value head, packed.
//! let qkv = device.tensor(&[0.5_f32; 6 * 64], &[1, 6, 64])?;
//! let (q, k, v) = (qkv.narrow(1, 0, 4)?, qkv.narrow(1, 4, 1)?, qkv.narrow(1, 5, 1)?);
//! let k_cache = device.zeros(DType::Q8_0, &[16, 1, 64])?;
//! let v_cache = device.zeros(DType::F16, &[16, 1, 64])?;
//! let (positions, slots) = (device.tensor(&[1_000_000], &[1])?, device.tensor(&[3], &[1])?);
//!
//! let layer = AppendKv::new(&k, &k_cache, &slots)
//!     .rope(&positions, &rope)
//!     .queries(&q, &q)
//!     .values(&v, &v_cache);
//! device.run(&layer)?;
//! assert_eq!(v_cache.narrow(0, 3, 1)?.to_vec::<f32>()?, [0.5; 64]);
//! # Ok(())
//! # }
//! ```

mod backend;
#[cfg(feature = "bench")]
#[doc(hidden)]
pub mod bench;
#[cfg(feature = "conformance")]
#[doc(hidden)]
pub mod conformance;
mod device;
mod error;
mod op;
mod plan;
mod rope;
mod tensor;
#[cfg(feature = "wgpu")]
pub mod wgpu30;

#[cfg(feature = "cuda")]
pub use backend::cuda::{cudarc019, raw as cuda};
pub use device::{Backend, Bound, Device, DeviceInfo, DeviceKind, Prepared, Survey, Unavailable};
pub use error::{Error, LayoutError, Result};
pub use op::{
    AppendKv, ApplyRope, Cpy, MAX_HEAD_SIZE, Operation, RopeSetRows, Set, SetRows, Shift, Stages,
};
pub use rope::{ConfigError, HfConfig, Rope, RopeMode, RopeTable};
pub use tensor::{Buffer, DType, Element, Layout, Tensor};
