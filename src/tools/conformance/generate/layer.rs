//! The part of a sketch that only `append_kv` has.

use std::fmt;

use super::indices::cache_shape;
use super::{Arrangement, Draft, Heads, Norm, Scheme, mention, mention_flags};
use crate::DType;

/// The slots that tokens in order pass over, once.
const JUMP: u64 = 3;

/// Which operands of `append_kv` interleave in one tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::tools::conformance) enum Sharing {
    #[default]
    None,
    /// Q, K and V, which need one head size.
    Packed,
    /// Those, and the two caches as column ranges, which need one dtype and paging.
    Joint,
    /// Only the caches, as in latent attention.
    Latent,
}

#[derive(Clone, Debug, Default)]
pub(in crate::tools::conformance) struct Layer {
    pub query_heads: Option<u64>,
    /// Q is then not packed.
    pub query_prefix: Option<u32>,
    pub queries_copy: Option<(DType, Scheme)>,
    /// The dtype of `q_out` and `k_out`, if not that of their inputs.
    pub out: Option<DType>,
    pub out_scheme: Scheme,
    pub keys_out: bool,
    pub page_size: Option<u64>,
    pub values: Option<ValueLane>,
    pub sharing: Sharing,
    pub slots: Slots,
    /// Whether the last tokens of each batch have no slot.
    pub has_fewer_rows: bool,
}

/// Which slots the tokens get.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::tools::conformance) enum Slots {
    #[default]
    Shuffled,
    /// Shuffled, and several tokens get one that is reserved.
    Reserved,
    /// In order from this one, but for a token of padding and a jump.
    From(u64),
    /// The caches and `rows` are empty, so only Q and K come out.
    NoCache,
    /// There are neither caches nor `rows`, and so no V.
    Uncached,
}

#[derive(Clone, Debug)]
pub(in crate::tools::conformance) struct ValueLane {
    pub to: DType,
    pub scheme: Scheme,
    pub width: u64,
    pub dst: Arrangement,
    pub page_size: Option<u64>,
    pub norm: Norm,
    pub hadamard: Option<u32>,
}

impl Heads {
    /// Adds Q with `query_heads`, and a V that is stored as K is.
    pub fn with_layer(mut self, query_heads: u64) -> Self {
        self.layer.query_heads = Some(query_heads);
        self.layer.values = Some(ValueLane {
            to: self.to,
            scheme: self.scheme,
            width: self.shape[self.shape.len() - 1],
            dst: self.dst,
            page_size: self.layer.page_size,
            norm: Norm::None,
            hadamard: self.hadamard,
        });
        self
    }

    /// Changes the V that [`with_layer`](Self::with_layer) added.
    pub fn with_values(mut self, change: impl FnOnce(&mut ValueLane)) -> Self {
        self.layer.values.as_mut().map(change);
        self
    }

    pub fn changing_layer(mut self, change: impl FnOnce(&mut Layer)) -> Self {
        change(&mut self.layer);
        self
    }

    pub(super) fn draw_layer(&self, draft: &mut Draft) {
        let ((tokens, heads, width), layer) = (self.split(), &self.layer);
        let query_width = width + u64::from(layer.query_prefix.unwrap_or(0));
        let lanes = [
            layer.query_heads.map(|heads| ("q", heads, query_width)),
            Some(("k", heads, width)),
            layer.values.as_ref().map(|values| ("v", heads, values.width)),
        ];
        let packed = matches!(layer.sharing, Sharing::Packed | Sharing::Joint).then(|| {
            let all_heads = lanes.iter().flatten().map(|lane| lane.1).sum();
            draft.allocate("qkv", self.from, &[tokens, &[all_heads, width]].concat(), self.src)
        });
        let mut first_head = 0;
        for (lane, heads, width) in lanes.into_iter().flatten() {
            let shape = [tokens, &[heads, width]].concat();
            let input = match &packed {
                Some(packed) => packed.slice(1, first_head, heads),
                None => draft.allocate(lane, self.from, &shape, self.src),
            };
            first_head += heads;
            draft.bind(lane, &input);
            self.draw_input(draft, lane);
            if lane == "q" || lane == "k" && layer.keys_out {
                let dtype = layer.out.unwrap_or(self.from);
                self.draw_out(draft, &format!("{lane}_out"), lane, dtype, layer.out_scheme);
            }
            if let Some((dtype, scheme)) = layer.queries_copy.filter(|_| lane == "q") {
                draft.add_scaled("q_copy", dtype, &shape, self.dst, scheme);
            }
        }
        draft.case.query_prefix = layer.query_prefix;
        if layer.slots != Slots::Uncached {
            let slots = self.draw_caches(draft);
            self.draw_slots(draft, slots);
        }
        for (input, output) in [("q", "q_copy"), ("k", "k_cache"), ("v", "v_cache")] {
            draft.aim(self.values, input, output);
        }
    }

    /// Gives their number of slots.
    fn draw_caches(&self, draft: &mut Draft) -> u64 {
        let ((tokens, heads, width), layer) = (self.split(), &self.layer);
        let count: u64 = tokens.iter().product();
        let (key_page, value_page) =
            (layer.page_size, layer.values.as_ref().and_then(|v| v.page_size));
        let pages = if key_page == value_page { [key_page, None] } else { [key_page, value_page] };
        let slots = match layer.slots {
            Slots::NoCache => 0,
            Slots::From(first) => first + count + JUMP + 1,
            _ => count + 3,
        };
        let slots = slots.next_multiple_of(pages.iter().flatten().product());
        let shape = |page_size, width| cache_shape(slots, page_size, [heads, width]);
        match &layer.values {
            Some(values) if matches!(layer.sharing, Sharing::Joint | Sharing::Latent) => {
                let shape = shape(key_page, values.width + width);
                let both = draft.allocate("caches", self.to, &shape, self.dst);
                draft.bind("v_cache", &both.slice(0, 0, values.width));
                draft.bind("k_cache", &both.slice(0, values.width, width));
            }
            values => {
                draft.add_scaled(
                    "k_cache",
                    self.to,
                    &shape(key_page, width),
                    self.dst,
                    self.scheme,
                );
                if let Some(v) = values {
                    draft.add_scaled("v_cache", v.to, &shape(value_page, v.width), v.dst, v.scheme);
                }
            }
        }
        slots
    }

    fn draw_slots(&self, draft: &mut Draft, slots: u64) {
        let (mut shape, layer) = (self.split().0.to_vec(), &self.layer);
        if layer.has_fewer_rows || layer.slots == Slots::NoCache {
            let kept = |tokens: u64| if slots == 0 { 0 } else { tokens - tokens.div_ceil(3) };
            shape.last_mut().into_iter().for_each(|tokens| *tokens = kept(*tokens));
            draft.case.allow_fewer_rows = true;
        }
        let count = shape.iter().product();
        let rows = match layer.slots {
            Slots::Shuffled | Slots::NoCache | Slots::Uncached => {
                return draft.add_rows(&shape, count, slots, self.rows);
            }
            Slots::Reserved => {
                let (reserved, mut rows) =
                    (draft.dice.pick(&[0, 0, slots / 2]), draft.dice.distinct(count, slots));
                rows.iter_mut().skip(1).step_by(3).for_each(|row| *row = reserved);
                draft.case.reserved_slot = Some(reserved);
                rows
            }
            Slots::From(first) => {
                let [padding, jump] = [(); 2].map(|()| draft.dice.within(0..=count.max(1) - 1));
                let slot = |n| {
                    if n == padding { u64::MAX } else { first + n + JUMP * u64::from(n > jump) }
                };
                (0..count).map(slot).collect()
            }
        };
        draft.add_picks("rows", &shape, slots, self.rows, |_| rows);
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.query_heads.iter().try_for_each(|heads| write!(f, "-q{heads}"))?;
        self.query_prefix.iter().try_for_each(|len| write!(f, "-prefix{len}"))?;
        self.queries_copy.iter().try_for_each(|(to, scheme)| write!(f, "-copy{to}{scheme}"))?;
        if self.out_scheme != Scheme::default() {
            write!(f, "-out{}", self.out_scheme)?;
        }
        self.values.iter().try_for_each(|v| write!(f, "-v{}{}{}", v.width, v.to, v.scheme))?;
        self.page_size.iter().try_for_each(|size| write!(f, "-page{size}"))?;
        mention(f, self.sharing)?;
        mention(f, self.slots)?;
        mention_flags(f, &[(self.has_fewer_rows, "-fewerrows")])
    }
}
