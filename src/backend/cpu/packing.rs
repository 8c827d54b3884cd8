//! Makes one tile of the heads of several tokens, wherever and however they lie.
//!
//! A kernel's fixed cost outweighs its work on one narrow token, and one token of a transposed cache
//! fills no cache line. So unless the heads are evenly spaced rows already, their bits are *packed*
//! into a dense buffer first, or unpacked from one afterwards, in the order of their own memory.

use super::convert::convert;
use super::kernels::{Kernels, Sink};
use super::listed::Listed;
use super::runs::Runs;
use super::tile::{Input, Output, Size, Tile};

/// The codes or the scales of some heads of several tokens.
pub(super) struct Plane<'a, const WRITABLE: bool> {
    /// Has a head in each row, and is moved by each token's offset.
    pub heads: Runs<'a, WRITABLE>,
    /// Of one token.
    pub size: Size,
    pub offsets: &'a [u64],
    /// Bytes from a token to its neighbour in a page.
    pub token_stride: u64,
}

/// Whether a head's next token is nearer than the token's next head, or its own next elements.
pub(super) fn is_head_major<const W: bool>(heads: &Runs<'_, W>, token_stride: u64) -> bool {
    !heads.is_dense() || (1..heads.tile.pitch as u64).contains(&token_stride)
}

impl<'a, const WRITABLE: bool> Plane<'a, WRITABLE> {
    /// All its heads where they lie, if they are evenly spaced and dense.
    pub fn as_rows(&self) -> Option<Tile<'a, WRITABLE>> {
        let Self { heads: Runs { tile, .. }, size, offsets, token_stride } = *self;
        let pitch = if size.rows == 1 { token_stride as usize } else { tile.pitch };
        let is_even = self.heads.is_dense()
            && pitch.checked_mul(size.rows) == Some(token_stride as usize)
            && self.stretches().next()?.len() == offsets.len();
        is_even.then(|| Tile { pitch, ..tile.moved(offsets[0]) })
    }

    /// What is left of `room` behind its packed heads.
    pub fn behind(&self, room: Sink<'a>) -> Sink<'a> {
        room.rest(self.offsets.len() * self.size.rows * self.heads.tile.bytes(self.size.width))
    }

    /// The tile that they are packed into, at the start of `room`.
    fn packed_in(&self, room: Sink<'a>) -> Output<'a> {
        Tile::dense_like(&self.heads.tile, room, self.size.width)
    }

    /// The offsets of tokens that are neighbours.
    fn stretches(&self) -> impl Iterator<Item = &[u64]> {
        self.offsets.chunk_by(|a, b| b.wrapping_sub(*a) == self.token_stride)
    }

    /// Moves bits between its heads and `packed`. `direct` says which of two tiles is the source.
    fn carry(
        &self,
        kernels: &'a dyn Kernels,
        packed: Output<'a>,
        direct: impl Fn(Tile<'a, WRITABLE>, Output<'a>) -> (Input<'a>, Output<'a>),
    ) {
        let Self { heads: Runs { tile, run, .. }, mut size, offsets, token_stride } = *self;
        let pair = |own: u64, packed: usize| match WRITABLE {
            true => [packed as u64, own],
            false => [own, packed as u64],
        };
        let token_bytes = size.rows * packed.pitch;
        if !is_head_major(&self.heads, token_stride) {
            let mut listed = Listed::new(kernels, direct(tile, packed));
            (0..).zip(offsets).for_each(|(n, &own)| listed.push(size, pair(own, n * token_bytes)));
            return listed.flush();
        }
        let is_strided = run == 1 && !tile.is_dense();
        if is_strided && size.width.checked_mul(tile.step) == Some(tile.pitch) {
            size = Size { rows: 1, width: size.rows * size.width };
        }
        // From here on, a row is one token's part of a head: one run, or else all of it.
        let (width, parts) = if run > 1 { (run, size.width / run) } else { (size.width, 1) };
        let rows =
            (Tile { pitch: token_stride as usize, ..tile }, Tile { pitch: token_bytes, ..packed });
        let (mut listed, mut first) = (Listed::new(kernels, direct(rows.0, rows.1)), 0);
        for stretch in self.stretches() {
            let tokens = Size { rows: stretch.len(), width };
            for head in 0..size.rows {
                let (own, at) =
                    (stretch[0] + (head * tile.pitch) as u64, first + head * packed.pitch);
                if is_strided {
                    let (from, to) = direct(rows.0.moved(own), rows.1.moved(at as u64));
                    convert(kernels, &from, &to, tokens);
                    continue;
                }
                for part in 0..parts {
                    listed.push(
                        tokens,
                        pair(own + (part * tile.step) as u64, at + part * tile.bytes(width)),
                    );
                }
            }
            first += stretch.len() * token_bytes;
        }
        listed.flush();
    }
}

impl<'a> Plane<'a, false> {
    /// All its heads as one tile, which is packed into `room` if it has to be.
    pub fn gathered(&self, kernels: &'a dyn Kernels, room: Sink<'a>) -> Input<'a> {
        self.as_rows().unwrap_or_else(|| {
            let packed = self.packed_in(room);
            self.carry(kernels, packed, |own, packed| (own, packed));
            packed.input()
        })
    }
}

impl<'a> Plane<'a, true> {
    /// The tile to write all its heads to, which may be in `room` until they are scattered.
    pub fn target(&self, room: Sink<'a>) -> Output<'a> {
        self.as_rows().unwrap_or_else(|| self.packed_in(room))
    }

    /// Unpacks its [`target`](Self::target), if that is in `room`.
    pub fn scatter(&self, kernels: &'a dyn Kernels, room: Sink<'a>) {
        if self.as_rows().is_none() {
            self.carry(kernels, self.packed_in(room), |own, packed| (packed.input(), own));
        }
    }
}
