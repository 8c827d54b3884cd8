//! Sketches of `read_kv`.

use std::fmt;

use super::indices::cache_shape;
use super::{Arrangement, Draft, Rows, Scaling, Scheme, Sketch, Values, mention, sizes, word};
use crate::conformance::OpName;
use crate::{DType, RopeMode};

#[derive(Clone, Debug)]
pub(in crate::tools::conformance) struct Read {
    /// `[B, T, H]`, with `B` optional.
    pub shape: Vec<u64>,
    /// The least that the caches have.
    pub slots: u64,
    /// Both lanes must then have one page size.
    pub by_pages: bool,
    pub k: ReadLane,
    pub v: Option<ReadLane>,
    pub values: Values,
    /// With one, there are deltas.
    pub mode: Option<RopeMode>,
    pub partial: Option<(u32, u32)>,
    pub scaling: Scaling,
    pub rows: Rows,
}

/// One cache and its output.
#[derive(Clone, Copy, Debug)]
pub(in crate::tools::conformance) struct ReadLane {
    pub from: DType,
    pub to: DType,
    /// Of the cache, and of the output.
    pub schemes: [Scheme; 2],
    pub width: u64,
    pub page_size: Option<u64>,
    pub src: Arrangement,
    pub dst: Arrangement,
    pub hadamard: Option<u32>,
    /// Whether fp8 goes to the same dtype with another scale.
    pub rescales: bool,
}

impl ReadLane {
    pub fn new(from: DType, to: DType, width: u64) -> Self {
        let ([src, dst], schemes) = ([Arrangement::Dense; 2], Default::default());
        Self {
            from,
            to,
            schemes,
            width,
            page_size: None,
            src,
            dst,
            hadamard: None,
            rescales: false,
        }
    }

    pub fn paged(self, page_size: u64) -> Self {
        Self { page_size: Some(page_size), ..self }
    }

    pub fn arranged(self, src: Arrangement, dst: Arrangement) -> Self {
        Self { src, dst, ..self }
    }

    pub fn scaled(self, cache: impl Into<Scheme>, out: impl Into<Scheme>) -> Self {
        Self { schemes: [cache.into(), out.into()], ..self }
    }

    pub fn transformed(self, n: u32) -> Self {
        Self { hadamard: Some(n), ..self }
    }
}

impl Read {
    pub fn by_rows(shape: &[u64], k: ReadLane, v: Option<ReadLane>) -> Self {
        Self {
            shape: shape.to_vec(),
            slots: shape[..shape.len() - 1].iter().product::<u64>() + 3,
            by_pages: false,
            k,
            v,
            values: Values::Ordinary,
            mode: None,
            partial: None,
            scaling: Scaling::Plain,
            rows: Rows::Valid,
        }
    }

    pub fn by_pages(page_size: u64, shape: &[u64], k: ReadLane, v: Option<ReadLane>) -> Self {
        let read = Self::by_rows(shape, k.paged(page_size), v.map(|v| v.paged(page_size)));
        Self { by_pages: true, slots: read.slots + page_size, ..read }
    }

    fn draw_lane(&self, draft: &mut Draft, name: &str, lane: &ReadLane, slots: u64) {
        let head = [self.shape[self.shape.len() - 1], lane.width];
        let shape = cache_shape(slots, lane.page_size, head);
        let cache_name = format!("{name}_cache");
        let cache = draft.add_scaled(&cache_name, lane.from, &shape, lane.src, lane.schemes[0]);
        draft.fill_scaled(&cache_name, self.values, lane.to);
        let (out_name, shape) = (format!("{name}_out"), [&self.shape[..], &[lane.width]].concat());
        let mut out = draft.add_scaled(&out_name, lane.to, &shape, lane.dst, lane.schemes[1]);
        if lane.from == lane.to {
            out.scale = cache.scale.map(|scale| if lane.rescales { 0.75 * scale } else { scale });
        }
        draft.bind(&out_name, &out);
        draft.aim(self.values, &cache_name, &out_name);
        draft.case.hadamard.extend(lane.hadamard.map(|n| (name.into(), n)));
    }

    /// Sequences may share pages. An entry that no token needs is past the end, and must not fault.
    fn draw_table(&self, draft: &mut Draft, page_size: u64, pages: u64) {
        let mut shape = self.shape[..self.shape.len() - 1].to_vec();
        let needed = shape.pop().unwrap_or(0).div_ceil(page_size);
        let (sequences, entries) = (shape.iter().product(), needed + draft.dice.within(0..=1));
        shape.push(entries);
        draft.add_picks("pages", &shape, pages, self.rows, |dice| {
            let sequence = |_| {
                let spare = vec![pages; (entries - needed) as usize];
                [dice.distinct(needed, pages), spare].concat()
            };
            (0..sequences).flat_map(sequence).collect()
        });
    }
}

impl Sketch for Read {
    fn op(&self) -> OpName {
        OpName::ReadKv
    }

    fn draw(&self, draft: &mut Draft) {
        let tokens = &self.shape[..self.shape.len() - 1];
        let mut pages = Vec::from_iter([self.k].iter().chain(&self.v).flat_map(|l| l.page_size));
        pages.dedup();
        let slots = self.slots.next_multiple_of(pages.iter().product());
        self.draw_lane(draft, "k", &self.k, slots);
        self.v.iter().for_each(|v| self.draw_lane(draft, "v", v, slots));
        match self.k.page_size.filter(|_| self.by_pages) {
            Some(page_size) => self.draw_table(draft, page_size, slots / page_size),
            // The two halves are drawn apart, so some slots are read twice.
            None => {
                let half = tokens.iter().product::<u64>().div_ceil(2);
                draft.add_rows(tokens, half, slots, self.rows);
            }
        }
        if let Some(mode) = self.mode {
            let (span, offset) = self.partial.unwrap_or((self.k.width as u32, 0));
            draft.set_rope(mode, span, offset, self.scaling);
            let own = if draft.dice.one_in(3) { &tokens[tokens.len() - 1..] } else { tokens };
            draft.add_positions("deltas", own, 4);
        }
    }
}

impl fmt::Display for ReadLane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, to, schemes: [read, written], width, src, dst, .. } = self;
        write!(f, "{from}{read}-{to}{written}-{width}-{}-{}", word(src), word(dst))?;
        self.page_size.iter().try_for_each(|size| write!(f, "-page{size}"))?;
        self.hadamard.iter().try_for_each(|n| write!(f, "-hadamard{n}"))?;
        f.write_str(if self.rescales { "-rescaled" } else { "" })
    }
}

impl fmt::Display for Read {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = if self.by_pages { "pages" } else { "rows" };
        write!(f, "{}-by-{unit}-k-{}", sizes(&self.shape), self.k)?;
        self.v.iter().try_for_each(|v| write!(f, "-v-{v}"))?;
        self.mode.iter().try_for_each(|mode| write!(f, "-{mode}"))?;
        self.partial.iter().try_for_each(|(span, offset)| write!(f, "{span}at{offset}"))?;
        mention(f, self.scaling)?;
        mention(f, self.rows)?;
        mention(f, self.values)
    }
}
