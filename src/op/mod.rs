//! The operations: their arguments, and the checks that turn them into a [`Call`].

mod append_kv;
mod attend;
mod call;
mod check;
mod copy;
mod heads;
mod move_kv;
mod operand;
mod passes;
mod read_kv;
mod remedies;
mod role;
mod rope;
mod setters;
mod shift;
mod signature;
mod stages;
mod tokens;

pub use append_kv::AppendKv;
pub(crate) use attend::Attention;
pub use attend::{Attend, MAX_ATTENTION_HEAD_SIZE};
pub(crate) use call::{Call, CosSin, Heads, Lane, Memory, Move, Op, Rotation};
pub(crate) use check::together;
pub use copy::{Cpy, Set, SetRows};
pub use move_kv::MoveKv;
pub(crate) use operand::{Addressing, Operand, Rows, Scale};
pub(crate) use passes::STAGING_BYTES;
pub use read_kv::ReadKv;
pub(crate) use remedies::{
    Copies, FIRST_LINES, Half, LINES, Remedies, RemedyLayout, RemedyPlane, line_of,
};
pub(crate) use role::Role;
pub use rope::{ApplyRope, RopeSetRows};
pub use shift::Shift;
pub(crate) use signature::Signature;
pub(crate) use stages::{NormStyle, StageFlags};
pub use stages::{PositionScale, Stages};

use crate::device::Device;
use crate::error::Result;

/// Something that a [`Device`] can run. `'m` is how long its operands' memory is lent.
///
/// Each operation is a struct with named fields. Its constructor takes those that it needs, and the
/// others are set by its methods or by assignment. This trait is sealed.
#[expect(private_bounds, reason = "the bound seals the trait")]
pub trait Operation<'m>: Validate<'m> {}

impl<'m, T: Validate<'m>> Operation<'m> for T {}

pub(crate) trait Validate<'m> {
    /// Checks all that can be known on the host, the same way for every back end.
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>>;
}

/// A `&dyn Operation` is one too, for a caller that picks the operation at run time.
impl<'m> Validate<'m> for &dyn Operation<'m> {
    fn validate(&self, device: &Device) -> Result<Call<'_, 'm>> {
        (**self).validate(device)
    }
}
