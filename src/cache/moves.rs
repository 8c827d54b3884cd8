//! Moving a cache's keys and values together.

use super::{Cache, Formats};
use crate::device::{Device, Stream};
use crate::error::{Error, Result};
use crate::op::MoveKv;
use crate::tensor::Tensor;

/// The [`MoveKv`] of a cache's keys and that of its values, or one for both where they lie together.
#[derive(Clone, Debug)]
#[must_use]
pub struct Moves<'t, 'm> {
    device: &'t Device,
    keys: MoveKv<'t, 'm>,
    values: Option<MoveKv<'t, 'm>>,
    /// The source and the destination of one move that does the work of those two.
    bytes: Option<[Tensor<'m>; 2]>,
}

/// [`MoveKv::slots`] or [`MoveKv::pages`].
type Mover<'t, 'm> =
    fn(&'t Tensor<'m>, &'t Tensor<'m>, &'t Tensor<'m>, &'t Tensor<'m>) -> MoveKv<'t, 'm>;

impl<'m> Cache<'m> {
    /// Copies slot `from[n]` to slot `to[n]`, bits unchanged.
    pub fn move_slots<'t>(&'t self, from: &'t Tensor<'m>, to: &'t Tensor<'m>) -> Moves<'t, 'm> {
        self.moves(MoveKv::slots, from, self, to)
    }

    /// Copies page `from[n]` to page `to[n]`.
    pub fn move_pages<'t>(&'t self, from: &'t Tensor<'m>, to: &'t Tensor<'m>) -> Moves<'t, 'm> {
        self.moves(MoveKv::pages, from, self, to)
    }

    /// [`move_slots`](Self::move_slots) into another cache of the same formats.
    pub fn move_slots_to<'t>(
        &'t self,
        from: &'t Tensor<'m>,
        dst: &'t Self,
        to: &'t Tensor<'m>,
    ) -> Result<Moves<'t, 'm>> {
        self.require_alike(dst)?;
        Ok(self.moves(MoveKv::slots, from, dst, to))
    }

    /// [`move_pages`](Self::move_pages) into another cache of the same formats and page size.
    pub fn move_pages_to<'t>(
        &'t self,
        from: &'t Tensor<'m>,
        dst: &'t Self,
        to: &'t Tensor<'m>,
    ) -> Result<Moves<'t, 'm>> {
        self.require_alike(dst)?;
        Ok(self.moves(MoveKv::pages, from, dst, to))
    }

    fn moves<'t>(
        &'t self,
        mover: Mover<'t, 'm>,
        from: &'t Tensor<'m>,
        dst: &'t Self,
        to: &'t Tensor<'m>,
    ) -> Moves<'t, 'm> {
        let keys = mover(&self.k, from, &dst.k, to);
        // Moving the same bytes twice would undo a swap.
        let move_with_keys = self.values_lie_in_keys() && dst.values_lie_in_keys();
        let values = self.v.as_ref().zip(dst.v.as_ref()).filter(|_| !move_with_keys);
        let values = values.map(|(src, dst)| mover(src, from, dst, to));
        let bytes = keys.by_pages.then(|| self.pages_as_bytes(dst)).flatten();
        Moves { device: self.device(), keys, values, bytes }
    }

    /// Refuses what [`MoveKv`] can't see in the tensors: another transform, or missing values.
    fn require_alike(&self, dst: &Self) -> Result<()> {
        let transforms = |Formats { keys, values }| [keys.hadamard, values.hadamard];
        let expected = match (&self.v, &dst.v) {
            (Some(_), None) | (None, Some(_)) => "have values if `src` has, and only then".into(),
            _ if transforms(self.formats) == transforms(dst.formats) => return Ok(()),
            _ => format!("be {}, like `src`, and not {}", self.formats, dst.formats),
        };
        Err(Error::Shape { operand: "dst", found: dst.k.shape().into(), expected })
    }
}

impl<'t, 'm> Moves<'t, 'm> {
    /// See [`MoveKv::disjoint`].
    pub fn disjoint(self, disjoint: bool) -> Self {
        self.map(|call| call.disjoint(disjoint))
    }

    /// See [`MoveKv::in_order`].
    pub fn in_order(self, in_order: bool) -> Self {
        self.map(|call| call.in_order(in_order))
    }

    /// Launches both on the device's own stream. If either is refused, nothing moves.
    pub fn run(&self) -> Result<()> {
        self.run_on(&self.device.stream())
    }

    /// [`run`](Self::run), on any stream of the device.
    pub fn run_on(&self, stream: &Stream) -> Result<()> {
        self.calls().skip(1).try_for_each(|values| self.device.check(&values).map(drop))?;
        self.calls().try_for_each(|call| stream.run(&call))
    }

    /// The operations themselves, to [prepare](Device::prepare) and bind.
    pub fn calls(&self) -> impl Iterator<Item = MoveKv<'_, 'm>> {
        let whole = self.bytes.as_ref().map(|[src, dst]| MoveKv { src, dst, ..self.keys });
        [whole.unwrap_or(self.keys)].into_iter().chain(self.values.filter(|_| whole.is_none()))
    }

    fn map(self, change: impl Fn(MoveKv<'t, 'm>) -> MoveKv<'t, 'm>) -> Self {
        Self { keys: change(self.keys), values: self.values.map(change), ..self }
    }
}
