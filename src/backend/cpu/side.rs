//! A source or an output of heads: where a token's heads lie, and how they become f32 and back.

use std::mem::replace;
use std::ops::Range;

use super::Context;
use super::kernels::{Kernels, Scales, Scaling, Sink};
use super::packing::{Plane, is_head_major};
use super::runs::{Runs, clear, convert_columns};
use super::tile::{Input, Output, Size, Tile, row_offset};
use crate::op::{Addressing, Memory, Operand, Rows, Scale};
use crate::{DType, Quantiser};

pub(super) struct Side<'a, const WRITABLE: bool> {
    /// The first token's heads, or those in row 0.
    pub codes: Runs<'a, WRITABLE>,
    route: Route,
    /// Unless the codec does all that there is to do.
    scaling: Option<(Scaling<'a, WRITABLE>, Route)>,
}

/// What says where a token's heads lie.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub batch: u64,
    pub number: u64,
    /// `None` for padding.
    pub index: Option<u64>,
}

/// Bytes within a side's codes, and within its scales.
pub(super) type Offsets = [u64; 2];

/// How a token finds its heads in one tensor.
#[derive(Clone, Copy, Default)]
pub(super) struct Route {
    batch_stride: u64,
    token_stride: u64,
    /// What the token's index picks from, if it has to.
    rows: Option<Rows>,
    /// Where an index picks a page, the tokens in one.
    page_size: Option<u64>,
    /// From a token to its neighbour, where their indices count up within a page.
    pub neighbour_stride: u64,
}

/// Some heads of several tokens.
pub(super) struct Bundle<'a> {
    /// Each token's, in the codes and in the scales.
    pub offsets: [&'a [u64]; 2],
    pub heads: Range<usize>,
    pub width: usize,
}

/// A bundle as one tile, with a row for each head of each token.
pub(super) struct Tiled<'a, const WRITABLE: bool> {
    codes: Tile<'a, WRITABLE>,
    scaling: Option<Scaling<'a, WRITABLE>>,
}

/// Some heads of one token.
#[derive(Clone, Copy)]
pub(super) struct View<'a, const WRITABLE: bool> {
    pub codes: Runs<'a, WRITABLE>,
    /// With the bytes from its first scale to that of the first of these heads.
    scaling: Option<(&'a Scaling<'a, WRITABLE>, u64)>,
}

impl Route {
    fn of(side: &Operand) -> Self {
        let is_by_page = side.addressing == Addressing::Pages;
        let [batch_stride, token_stride, ..] = side.direct_strides();
        Self {
            batch_stride,
            token_stride,
            rows: side.is_indexed().then(|| side.rows()),
            page_size: is_by_page.then_some(side.shape[1]),
            neighbour_stride: side.strides[usize::from(side.shape[1] > 1)],
        }
    }

    /// `None` if its index is padding or past the end.
    #[inline(always)]
    pub fn offset(&self, context: &Context<'_>, token: &Place) -> Option<u64> {
        let row = match &self.rows {
            Some(rows) => row_offset(rows, token.index?, context.row_fault)?,
            None => 0,
        };
        let number = self.page_size.map_or(token.number, |size| token.number % size);
        Some(row + token.batch * self.batch_stride + number * self.token_stride)
    }

    #[inline]
    fn plane<'b, const W: bool>(
        &self,
        first: Runs<'b, W>,
        width: usize,
        heads: &Range<usize>,
        offsets: &'b [u64],
    ) -> Plane<'b, W> {
        let size = Size { rows: heads.len(), width };
        Plane {
            heads: first.at(heads.start, 0),
            size,
            offsets,
            token_stride: self.neighbour_stride,
        }
    }

    /// The plane of a bundle's scales, of which each `group` has one.
    fn scales<'b, const W: bool>(
        &self,
        (first, group): (Tile<'b, W>, usize),
        bundle: &Bundle<'b>,
    ) -> Plane<'b, W> {
        self.plane(first.into(), bundle.width / group, &bundle.heads, bundle.offsets[1])
    }
}

impl<'a, const WRITABLE: bool> Side<'a, WRITABLE> {
    #[inline]
    pub fn new(context: Context<'a>, memory: &Memory<'a, '_>, side: &Operand) -> Self {
        let mut codes = Runs { run: side.run as usize, ..context.heads(memory, side).into() };
        // The runs of pages of one slot follow each other.
        if codes.run > 1 && codes.tile.step == codes.tile.bytes(codes.run) {
            codes = Tile { step: codes.tile.bytes(1), ..codes.tile }.into();
        }
        let is_scaled = side.scales.is_some() || WRITABLE && side.quantiser != Quantiser::new();
        let scaling = is_scaled.then(|| Self::scaling(context, memory, side));
        Self { codes, route: Route::of(side), scaling }
    }

    fn scaling(
        context: Context<'a>,
        memory: &Memory<'a, '_>,
        side: &Operand,
    ) -> (Scaling<'a, WRITABLE>, Route) {
        let (scales, route) = match (side.scales_view(), side.group()) {
            (None, _) => (Scales::None, Route::default()),
            (Some(view), None) => (Scales::Static(context.heads(memory, &view)), Route::default()),
            (Some(view), Some(group)) => {
                let pitch = side.scales.map_or(0, |scales| scales.strides[2] as usize);
                let tile = Tile { streams: false, pitch, ..context.heads(memory, &view) };
                let range = side.dtype.largest_code() * side.scale.value();
                (Scales::Dynamic { tile, group: group as usize, range }, Route::of(&view))
            }
        };
        (Scaling { scales, constant: side.scale.value(), quantiser: side.quantiser }, route)
    }

    pub fn is_scaled(&self) -> bool {
        self.scaling.is_some()
    }

    /// Whether a stage can work on it where it lies.
    pub fn is_dense_f32(&self) -> bool {
        self.codes.run == 1 && self.codes.tile.is_dense_f32()
    }

    pub fn is_head_major(&self) -> bool {
        is_head_major(&self.codes, self.route.neighbour_stride)
    }

    /// Those of a head's codes and its scales.
    pub fn head_bytes(&self, width: usize) -> usize {
        let scales = self.scaling.as_ref().map(|(own, _)| own.scales.groups(width));
        self.codes.tile.bytes(width) + scales.map_or(0, |(tile, group)| tile.bytes(width / group))
    }

    /// Whether neighbouring tokens of this size are one tile as they lie.
    pub fn joins_tokens(&self, Size { rows, width }: Size) -> bool {
        let bundle = &Bundle { offsets: [&[0]; 2], heads: 0..rows, width };
        let scales_do = |(own, route): &(Scaling<'_, WRITABLE>, Route)| {
            route.scales(own.scales.groups(bundle.width), bundle).as_rows().is_some()
        };
        self.codes_of(bundle).as_rows().is_some() && self.scaling.as_ref().is_none_or(scales_do)
    }

    fn codes_of<'b>(&'b self, bundle: &Bundle<'b>) -> Plane<'b, WRITABLE> {
        self.route.plane(self.codes, bundle.width, &bundle.heads, bundle.offsets[0])
    }

    /// Makes one tile of a bundle's codes, and one of its scales. `tile` does so with what the side
    /// reads or writes.
    fn tiled<'b>(
        &'b self,
        kernels: &'b dyn Kernels,
        (bundle, room): (&Bundle<'b>, Sink<'b>),
        tile: impl Fn(&Plane<'b, WRITABLE>, Sink<'b>) -> Tile<'b, WRITABLE>,
    ) -> Tiled<'b, WRITABLE> {
        let codes = self.codes_of(bundle);
        let scaling = self.scaling.as_ref().map(|(own, route)| {
            let room = codes.behind(room);
            let scales = match own.scales {
                Scales::None => Scales::None,
                Scales::Static(all) => Scales::Static(
                    route.scales((all, bundle.width), bundle).gathered(kernels, room),
                ),
                Scales::Dynamic { tile: all, group, range } => Scales::Dynamic {
                    tile: tile(&route.scales((all, group), bundle), room),
                    group,
                    range,
                },
            };
            Scaling { scales, ..*own }
        });
        Tiled { codes: tile(&codes, room), scaling }
    }

    /// That of its codes, and that of its scales.
    #[inline]
    pub fn routes(&self) -> [Route; 2] {
        [self.route, self.scaling.as_ref().map_or_else(Route::default, |(_, route)| *route)]
    }

    /// The token's heads, unless its index is padding or past the end.
    #[inline]
    pub fn locate(&self, context: &Context<'_>, token: &Place) -> Option<View<'_, WRITABLE>> {
        Some(self.view(self.offsets(context, token)?))
    }

    #[inline]
    pub fn offsets(&self, context: &Context<'_>, token: &Place) -> Option<Offsets> {
        let scales = match &self.scaling {
            Some((_, route)) => route.offset(context, token)?,
            None => 0,
        };
        Some([self.route.offset(context, token)?, scales])
    }

    #[inline]
    pub fn view(&self, [codes, scales]: Offsets) -> View<'_, WRITABLE> {
        let scaling = self.scaling.as_ref().map(|(scaling, _)| (scaling, scales));
        View { codes: Runs { tile: self.codes.tile.moved(codes), ..self.codes }, scaling }
    }

    /// Gives its views another distance from row to row, and says what that was.
    pub fn replace_pitches(&mut self, [codes, scales]: Offsets) -> Offsets {
        let scales = self.scaling.as_mut().map_or(0, |(all, _)| all.scales.replace_pitch(scales));
        [replace(&mut self.codes.tile.pitch, codes as usize) as u64, scales]
    }
}

impl Side<'_, false> {
    /// The bundle as one tile, which is packed into `room` if it has to be.
    pub fn gathered<'b>(
        &'b self,
        kernels: &'b dyn Kernels,
        bundle: &Bundle<'b>,
        room: Sink<'b>,
    ) -> Tiled<'b, false> {
        self.tiled(kernels, (bundle, room), |plane, room| plane.gathered(kernels, room))
    }
}

impl Side<'_, true> {
    /// The tile to write the bundle to, which may be in `room` until it is scattered.
    pub fn target<'b>(
        &'b self,
        kernels: &'b dyn Kernels,
        bundle: &Bundle<'b>,
        room: Sink<'b>,
    ) -> Tiled<'b, true> {
        self.tiled(kernels, (bundle, room), Plane::target)
    }

    pub fn scatter(&self, kernels: &dyn Kernels, bundle: &Bundle<'_>, room: Sink<'_>) {
        let codes = self.codes_of(bundle);
        codes.scatter(kernels, room);
        if let Some((Scaling { scales: Scales::Dynamic { tile, group, .. }, .. }, route)) =
            &self.scaling
        {
            route.scales((*tile, *group), bundle).scatter(kernels, codes.behind(room));
        }
    }
}

impl<const WRITABLE: bool> Tiled<'_, WRITABLE> {
    pub fn view(&self) -> View<'_, WRITABLE> {
        View { codes: self.codes.into(), scaling: self.scaling.as_ref().map(|own| (own, 0)) }
    }
}

impl<'a, const WRITABLE: bool> View<'a, WRITABLE> {
    pub fn plain(tile: Tile<'a, WRITABLE>) -> Self {
        Self { codes: tile.into(), scaling: None }
    }

    /// A head that has groups is never cut, so scales follow only the row.
    #[inline]
    pub fn at(&self, row: usize, column: usize) -> Self {
        let scaling = self.scaling.map(|(all, first)| (all, first + all.scales.row_offset(row)));
        Self { codes: self.codes.at(row, column), scaling }
    }

    fn scaling(&self) -> Option<Scaling<'a, WRITABLE>> {
        self.scaling.map(|(all, first)| Scaling { scales: all.scales.moved(first), ..*all })
    }

    fn unscaled_codes(&self) -> Runs<'a, WRITABLE> {
        Runs { tile: Tile { scale: Scale::None, ..self.codes.tile }, ..self.codes }
    }
}

impl<'a> View<'a, false> {
    /// Where the first row's codes start and how far they reach, and the same of dynamic scales.
    pub fn extents(&self, width: usize) -> [Option<(usize, usize)>; 2] {
        let extent = |tile: &Input<'_>, width: usize, run: usize| {
            let steps = tile.dtype.blocks((width / run) as u64) as usize;
            let last = run * tile.dtype.block_bytes() as usize;
            (tile.address(), steps.saturating_sub(1) * tile.step + last)
        };
        let scales = match self.scaling().map(|scaling| scaling.scales) {
            Some(Scales::Dynamic { tile, group, .. }) => Some(extent(&tile, width / group, 1)),
            _ => None,
        };
        [Some(extent(&self.codes.tile, width, self.codes.run)), scales]
    }

    /// The heads themselves if a stage can read them, and otherwise `scratch` with their values.
    #[inline]
    pub fn read(&self, kernels: &dyn Kernels, scratch: &Output<'a>, size: Size) -> Input<'a> {
        if self.codes.run == 1 && self.codes.tile.is_dense_f32() {
            return self.codes.tile;
        }
        self.decode(kernels, scratch, size);
        scratch.input()
    }

    #[inline]
    pub fn decode(&self, kernels: &dyn Kernels, scratch: &Output<'_>, size: Size) {
        let (to, columns) = (&(*scratch).into(), 0..size.width);
        if let Some(scaling) = self.scaling() {
            convert_columns(kernels, &self.unscaled_codes(), to, size.rows, columns);
            kernels.scale(&scratch.input(), scratch, size, &scaling);
        } else {
            convert_columns(kernels, &self.codes, to, size.rows, columns);
        }
    }
}

impl View<'_, true> {
    /// Encodes some `columns` of `values`, which are all of them where there are groups.
    #[inline]
    pub fn write(
        &self,
        kernels: &dyn Kernels,
        (values, size): (&Input<'_>, Size),
        columns: Range<usize>,
        spare: Sink<'_>,
    ) {
        let Some(scaling) = self.scaling() else {
            return convert_columns(kernels, &(*values).into(), &self.codes, size.rows, columns);
        };
        let spare = Tile::dense(DType::F32, spare, size.width);
        kernels.unscale(values, &spare, size, &scaling);
        convert_columns(kernels, &spare.input().into(), &self.unscaled_codes(), size.rows, columns);
    }

    /// Fills the heads and their dynamic scales with zero bytes.
    pub fn clear(&self, kernels: &dyn Kernels, size: Size) {
        clear(kernels, &self.codes, size);
        if let Some(Scaling { scales: Scales::Dynamic { tile, group, .. }, .. }) = self.scaling() {
            clear(kernels, &tile.into(), Size { width: size.width / group, ..size });
        }
    }
}
