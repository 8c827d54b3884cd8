//! Moving a cache's keys and values together.

use super::{Cache, Formats};
use crate::device::{Device, Stream};
use crate::error::{Error, Result};
use crate::op::{Half, MoveKv};
use crate::tensor::Tensor;

/// The [`MoveKv`] of a cache's keys and that of its values, or one for both where they lie together.
/// An exact cache's pages take one more for their copies.
#[derive(Clone, Debug)]
#[must_use]
pub struct Moves<'t, 'm> {
    device: &'t Device,
    keys: MoveKv<'t, 'm>,
    values: Option<MoveKv<'t, 'm>>,
    /// The source and the destination of one move that does the work of those two.
    bytes: Option<[Tensor<'m>; 2]>,
    /// Those of the exact copies that go with whole pages.
    copies: Option<[Tensor<'m>; 2]>,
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

    /// [`move_slots`](Self::move_slots) into another cache of the same formats and balance.
    pub fn move_slots_to<'t>(
        &'t self,
        from: &'t Tensor<'m>,
        dst: &'t Self,
        to: &'t Tensor<'m>,
    ) -> Result<Moves<'t, 'm>> {
        self.require_alike(dst)?;
        Ok(self.moves(MoveKv::slots, from, dst, to))
    }

    /// [`move_pages`](Self::move_pages) into another cache of the same formats, balance and page size.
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
        let mover = |half: Half, src, cache| {
            let call = mover(src, from, cache, to);
            let plane = dst.remedies.as_ref().filter(|plane| plane.layout.sequences.is_some());
            MoveKv { remedies: plane.filter(|_| !call.by_pages).map(|plane| (plane, half)), ..call }
        };
        let keys = mover(Half::Keys, &self.k, &dst.k);
        // Moving the same bytes twice would undo a swap.
        let move_with_keys = self.values_lie_in_keys() && dst.values_lie_in_keys();
        let values = self.v.as_ref().zip(dst.v.as_ref()).filter(|_| !move_with_keys);
        let values = values.map(|(src, dst)| mover(Half::Values, src, dst));
        let bytes = keys.by_pages.then(|| self.pages_as_bytes(dst)).flatten();
        let copies = keys.by_pages.then(|| Some([self.copies()?, dst.copies()?])).flatten();
        Moves { device: self.device(), keys, values, bytes, copies }
    }

    /// Refuses what [`MoveKv`] can't see in the tensors: other remedies, or missing values.
    fn require_alike(&self, dst: &Self) -> Result<()> {
        let transforms = |formats @ Formats { keys, values }| {
            (keys.hadamard, values.hadamard, keys.balanced, formats.is_exact())
        };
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

    /// Launches them on the device's own stream. If one is refused, nothing moves.
    pub fn run(&self) -> Result<()> {
        self.run_on(&self.device.stream())
    }

    /// [`run`](Self::run), on any stream of the device.
    pub fn run_on(&self, stream: &Stream) -> Result<()> {
        self.calls().skip(1).try_for_each(|later| self.device.check(&later).map(drop))?;
        self.calls().try_for_each(|call| stream.run(&call))
    }

    /// The operations themselves, to [prepare](Device::prepare) and bind.
    pub fn calls(&self) -> impl Iterator<Item = MoveKv<'_, 'm>> {
        let [whole, copies] = [&self.bytes, &self.copies]
            .map(|sides| sides.as_ref().map(|[src, dst]| MoveKv { src, dst, ..self.keys }));
        let values = self.values.filter(|_| whole.is_none());
        [whole.unwrap_or(self.keys)].into_iter().chain(values).chain(copies)
    }

    fn map(self, change: impl Fn(MoveKv<'t, 'm>) -> MoveKv<'t, 'm>) -> Self {
        Self { keys: change(self.keys), values: self.values.map(change), ..self }
    }
}
