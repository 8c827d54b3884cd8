//! Sketches of `move_kv`.

use std::fmt;

use super::indices::cache_shape;
use super::{Arrangement, Dice, Draft, Rows, Scheme, Sketch, mention, sizes, word};
use crate::DType;
use crate::conformance::OpName;

/// How a cache lies in memory, and its page size if it has pages.
pub(in crate::tools::conformance) type Paging = (Arrangement, Option<u64>);

#[derive(Clone, Debug)]
pub(in crate::tools::conformance) struct Move {
    pub dtype: DType,
    pub scheme: Scheme,
    /// `[N, H, D]`, for `N` pairs.
    pub shape: [u64; 3],
    /// Both caches must then have one page size.
    pub by_pages: bool,
    pub in_order: bool,
    /// Whether it promises that no destination is a source.
    pub disjoint: bool,
    pub src: Paging,
    /// `None` moves within `src`.
    pub dst: Option<Paging>,
    pub rows: Rows,
}

impl Move {
    /// Within a flat cache.
    pub fn slots(dtype: DType, shape: [u64; 3]) -> Self {
        let (src, rows) = ((Arrangement::Dense, None), Rows::Valid);
        let scheme = Scheme::default();
        let [by_pages, in_order, disjoint] = [false; 3];
        Self { dtype, scheme, shape, by_pages, in_order, disjoint, src, dst: None, rows }
    }

    pub fn pages(page_size: u64, dtype: DType, shape: [u64; 3]) -> Self {
        let src = (Arrangement::Dense, Some(page_size));
        Self { by_pages: true, src, ..Self::slots(dtype, shape) }
    }

    /// The sources and destinations, of `limits` rows, with one specified result.
    fn pairs(&self, dice: &mut Dice, limits: [u64; 2]) -> [Vec<u64>; 2] {
        let count = self.shape[0] as usize;
        let any = |dice: &mut Dice, limit: u64| dice.within(0..=limit - 1);
        if self.in_order {
            // Destinations repeat, and every other source is what the move before has written.
            let to = Vec::from_iter((0..count).map(|_| any(dice, limits[1])));
            let source = |n: usize| match n > 0 && dice.one_in(2) {
                true => to[n - 1] % limits[0],
                false => any(dice, limits[0]),
            };
            return [(0..count).map(source).collect(), to];
        }
        // Sources repeat. Within one cache most are destinations too, unless it promises that none is.
        let mut to = dice.distinct(limits[1], limits[1]);
        let others = to.split_off(count);
        let source = |_| match self.dst {
            Some(_) => any(dice, limits[0]),
            None if self.disjoint || dice.one_in(4) => dice.pick(&others),
            None => dice.pick(&to),
        };
        [(0..count).map(source).collect(), to]
    }
}

impl Sketch for Move {
    fn op(&self) -> OpName {
        OpName::MoveKv
    }

    fn draw(&self, draft: &mut Draft) {
        let [count, heads, width] = self.shape;
        let run = self.src.1.filter(|_| self.by_pages).unwrap_or(1);
        // New memory is random already, which suits an operation that only moves bits.
        let mut cache = |name, rows: u64, (arrangement, page_size): Paging| {
            let slots = (rows * run).next_multiple_of(page_size.unwrap_or(1));
            let shape = cache_shape(slots, page_size, [heads, width]);
            (draft.add_scaled(name, self.dtype, &shape, arrangement, self.scheme), slots / run)
        };
        let src = cache("src", 2 * count + 1, self.src);
        let mut dst = self.dst.map_or(src.clone(), |paging| cache("dst", count + 2, paging));
        dst.0.scale = src.0.scale;
        if self.dst.is_none() {
            draft.alias("dst", "src");
        }
        let lists = self.pairs(&mut draft.dice, [src.1, dst.1]);
        let names = if self.by_pages { ["from_pages", "to_pages"] } else { ["from", "to"] };
        let sides = [("src", src), ("dst", dst)].into_iter().zip(names).zip(lists);
        for (((side, (cache, limit)), name), list) in sides {
            draft.bind(side, &cache);
            draft.add_picks(name, &[count], limit, self.rows, |_| list);
        }
        (draft.case.in_order, draft.case.disjoint) = (self.in_order, self.disjoint);
    }
}

impl fmt::Display for Move {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = if self.by_pages { "pages" } else { "slots" };
        write!(f, "{unit}-{}{}-{}", self.dtype, self.scheme, sizes(&self.shape))?;
        for (arrangement, page_size) in [&self.src].into_iter().chain(&self.dst) {
            write!(f, "-{}", word(arrangement))?;
            page_size.iter().try_for_each(|size| write!(f, "-page{size}"))?;
        }
        f.write_str(if self.in_order { "-inorder" } else { "" })?;
        f.write_str(if self.disjoint { "-disjoint" } else { "" })?;
        mention(f, self.rows)
    }
}
