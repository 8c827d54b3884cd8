//! What the operations on heads share: caches, positions and rows.

use super::check::Accepts;
use super::{Addressing, CosSin, Heads, Memory, Operand, Role, Rotation};
use crate::error::{Error, Result};
use crate::rope::{RopeMode, RopeTable};
use crate::tensor::{MAX_HEAD_SIZE, Tensor};

impl<'t, 'm> Memory<'t, 'm> {
    /// Takes a tensor whose last three axes are tokens or slots, heads, and a head's elements.
    #[inline]
    pub(super) fn add_heads(
        &mut self,
        role: Role,
        tensor: &'t Tensor<'m>,
        accepts: Accepts,
    ) -> Result<Operand> {
        let view = self.add_side(role, tensor, accepts)?;
        if tensor.shape().len() < 3 {
            return Err(self.wrong_shape(role, "have three or four axes, heads last".into()));
        }
        Ok(view)
    }

    /// Takes the dense output of the lane that reads `src`.
    pub(super) fn add_out(
        &mut self,
        role: Role,
        out: &'t Tensor<'m>,
        src: &Operand,
    ) -> Result<Operand> {
        let out = self.add_side(role, out, Accepts::CacheTypes)?;
        self.same_shape(&out, src)?;
        Ok(out)
    }

    /// Takes a flat or paged cache for the heads of `like`.
    pub(super) fn add_cache(
        &mut self,
        role: Role,
        cache: &'t Tensor<'m>,
        like: &Operand,
    ) -> Result<Operand> {
        let cache = self.add_heads(role, cache, Accepts::CacheTypes)?;
        let [.., heads, width] = like.shape;
        if cache.shape[2..] != [heads, width] {
            let expected = format!("end in [{heads}, {width}], like `{}`", like.role.name());
            return Err(self.wrong_shape(role, expected));
        }
        Ok(cache.addressed(Addressing::Slots))
    }

    /// Takes the values that go with the keys `k`, and their cache, which goes with `k_cache`.
    pub(super) fn add_values(
        &mut self,
        (role, v, accepts): (Role, &'t Tensor<'m>, Accepts),
        v_cache: &'t Tensor<'m>,
        (k, k_cache): (&Operand, &Operand),
    ) -> Result<(Operand, Operand)> {
        let v = self.add_heads(role, v, accepts)?;
        let ([batches, tokens, heads, _], keys) = (k.shape, k.role.name());
        if v.shape != [batches, tokens, heads, v.shape[3]] {
            let expected = format!("be [{batches}, {tokens}, {heads}, Dv], to go with `{keys}`");
            return Err(self.wrong_shape(role, expected));
        }
        let (cache, slots) = (self.add_cache(Role::VCache, v_cache, &v)?, k_cache.rows().count);
        if cache.rows().count != slots {
            let expected = format!("have {slots} slots, like `k_cache`");
            return Err(self.wrong_shape(Role::VCache, expected));
        }
        Ok((v, cache))
    }

    /// Takes `table` to rotate the heads of `src`.
    pub(super) fn rotation(&mut self, table: &'t RopeTable, src: &Operand) -> Result<Rotation> {
        let (pairing, width) = (table.0.pairing, src.shape[3]);
        check_head_size(width)?;
        let is_vision = pairing.mode == RopeMode::Vision;
        if pairing.end() > width || is_vision && pairing.end() != width {
            let bound = if is_vision { "exactly" } else { "at least" };
            let expected = format!("have heads of {bound} {}, as `rope` needs", pairing.end());
            return Err(self.wrong_shape(src.role, expected));
        }
        self.table = Some(table);
        let (magnitude, steps) = (table.0.magnitude, table.0.steps.address);
        Ok(Rotation { pairing, magnitude, steps, cos_sin: None })
    }

    /// Has `op` rotate by `positions`, with the angles of `table` or else of `cos_sin`.
    pub(super) fn add_rotation(
        &mut self,
        op: &mut Heads,
        (positions, table): (&'t Tensor<'m>, &'t RopeTable),
        cos_sin: Option<&'t Tensor<'m>>,
    ) -> Result<()> {
        let (src, pairing) = (&op.lanes[0].src, table.0.pairing);
        op.positions = Some(self.add_positions(positions, pairing.has_axes, src)?);
        let rotation = op.rotation.insert(self.rotation(table, src)?);
        let Some(cos_sin) = cos_sin else { return Ok(()) };
        let mut view = self.add(Role::CosSin, cos_sin, Accepts::Floats)?;
        let ([.., rows, _], width) = (view.shape, 2 * u64::from(pairing.pairs));
        if view.shape != [1, 1, rows, width] || rows == 0 {
            let expected = format!("be [N, {width}], with N above 0");
            return Err(self.wrong_shape(Role::CosSin, expected));
        }
        // No position reaches further.
        view.shape[2] = rows.min(1 << 31);
        rotation.cos_sin = Some(CosSin { table: view, negates_sines: table.0.inverse });
        Ok(())
    }

    /// Takes one position a token of `src`, perhaps on each of several axes.
    pub(super) fn add_positions(
        &mut self,
        tensor: &'t Tensor<'m>,
        may_have_axes: bool,
        src: &Operand,
    ) -> Result<Operand> {
        let mut view = self.add(Role::Positions, tensor, Accepts::Indices)?;
        // Text has one position a token, which is the same on every axis.
        let has_axes = may_have_axes && tensor.shape().len() > 1;
        let [batches, tokens, ..] = src.shape;
        // `[A, T]` has no batch axis, also when it comes padded to ggml's four axes.
        if has_axes && view.shape[1] == 1 && tensor.shape().len() != 3 {
            view.swap_axes(1, 2);
            if view.shape[1] == batches && [3, 4].contains(&batches) {
                let expected = format!(
                    "say whether its rows are axes or sequences: be [{batches}, 1, {tokens}] for \
                     axes that the batch shares, or repeat it to [3, {batches}, {tokens}] for text"
                );
                return Err(self.wrong_shape(Role::Positions, expected));
            }
        }
        let [one, axes, own_batches, count] = view.shape;
        let axes_fit = if has_axes { axes == 3 || axes == 4 } else { axes == 1 };
        if (one, count) != (1, tokens) || !axes_fit || own_batches != 1 && own_batches != batches {
            let expected = match may_have_axes {
                true => {
                    format!("be [{tokens}], [3 or 4, {tokens}] or [3 or 4, {batches}, {tokens}]")
                }
                false => format!("be [{tokens}] or [{batches}, {tokens}]"),
            };
            return Err(self.wrong_shape(Role::Positions, expected));
        }
        view.shape[2] = batches;
        Ok(view)
    }

    /// Takes a list of indices, `[N]`.
    pub(super) fn add_list(&mut self, role: Role, tensor: &'t Tensor<'m>) -> Result<Operand> {
        let list = self.add(role, tensor, Accepts::Indices)?;
        if list.shape[..3] != [1; 3] {
            return Err(self.wrong_shape(role, "be [N]".into()));
        }
        Ok(list)
    }

    /// Views `tensor`, which has been taken as `cache`, by whole pages.
    pub(super) fn paged(&self, cache: Operand, tensor: &Tensor<'_>) -> Result<Operand> {
        if tensor.shape().len() != 4 {
            let expected = "be [pages, page_size, H, D], to be indexed by page".into();
            return Err(self.wrong_shape(cache.role, expected));
        }
        Ok(cache.addressed(Addressing::Pages))
    }

    /// Takes one integer a token of `src`. A batch may share them if `shareable`.
    pub(super) fn add_indices(
        &mut self,
        role: Role,
        tensor: &'t Tensor<'m>,
        src: &Operand,
        shareable: bool,
    ) -> Result<Operand> {
        let view = self.add(role, tensor, Accepts::Indices)?;
        let [batches, tokens, ..] = src.shape;
        let shape = [1, 1, batches, tokens];
        if view.shape == shape || shareable && view.shape == [1, 1, 1, tokens] {
            return Ok(Operand { shape, ..view });
        }
        let shared = if shareable || batches == 1 { format!("[{tokens}] or ") } else { "".into() };
        Err(self.wrong_shape(role, format!("be {shared}[{batches}, {tokens}]")))
    }
}

pub(super) fn check_head_size(requested: u64) -> Result<()> {
    Error::check_limit("the head size", requested, MAX_HEAD_SIZE)
}
