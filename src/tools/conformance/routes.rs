//! Which rows of an output an accepted case writes, and from which rows of its input.
//!
//! A row is a run along the last axis, and rows are numbered in row-major order.

use super::coding::DYNAMIC;
use super::{Case, OpName};
use crate::DType;

/// One output of an operation other than `set` and a reshaping `cpy`.
pub(super) struct Routes {
    /// The tensor that feeds it.
    pub input: &'static str,
    /// The name of the stages on the way.
    pub lane: &'static str,
    /// In the order that they are written.
    pub rows: Vec<Route>,
    pub row_fault: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Route {
    /// `None` fills the row with zero bytes.
    pub from: Option<usize>,
    pub to: usize,
    /// Whose position or delta applies, counted through the whole batch.
    pub token: usize,
}

/// The entries of an index tensor, with `None` for padding.
type Indices = Vec<Option<u64>>;

impl Routes {
    /// `index` if it is one of `limit` rows. Any other but padding raises the fault.
    fn within(&mut self, index: Option<u64>, limit: usize) -> Option<usize> {
        let index = index?;
        self.row_fault |= index >= limit as u64;
        (index < limit as u64).then_some(index as usize)
    }

    /// Routes one token's `heads` from one slot to another.
    fn add_token(&mut self, token: usize, from: Option<usize>, to: usize, heads: usize) {
        let row = |slot: usize, head: usize| slot * heads + head;
        self.rows.extend((0..heads).map(|head| Route {
            from: from.map(|slot| row(slot, head)),
            to: row(to, head),
            token,
        }));
    }
}

impl Case {
    pub(super) fn routes(&self, output: &str) -> Routes {
        let output = output.strip_suffix(DYNAMIC).unwrap_or(output);
        let lane = match output {
            "q_out" | "q_copy" => "q",
            "k_out" | "k_cache" => "k",
            "v_out" | "v_cache" => "v",
            "cache" => "cache",
            _ => "src",
        };
        let input = match (self.op, lane) {
            (OpName::ReadKv, "k") => "k_cache",
            (OpName::ReadKv, _) => "v_cache",
            _ => lane,
        };
        let mut routes = Routes { input, lane, rows: Vec::new(), row_fault: false };
        // With no heads or no elements in them, no index is looked at.
        if self.tensors[input].sizes()[2..].contains(&0) {
            return routes;
        }
        match self.op {
            OpName::ReadKv => self.route_read(output, &mut routes),
            OpName::MoveKv => self.route_move(&mut routes),
            OpName::Shift => self.route_shift(&mut routes),
            _ => self.route_write(output, &mut routes),
        }
        routes
    }

    fn route_read(&self, output: &str, routes: &mut Routes) {
        let [pages, page_size, heads, _] = self.tensors[routes.input].sizes();
        let [batches, tokens, ..] = self.tensors[output].sizes();
        let table = self.tensors.get("pages");
        let indices = self.indices(if table.is_some() { "pages" } else { "rows" });
        for token in 0..batches.saturating_mul(tokens) {
            let slot = match table {
                Some(table) => {
                    let (batch, place) = (token / tokens, token % tokens);
                    let entry = indices[batch * table.sizes()[3] + place / page_size];
                    routes.within(entry, pages).map(|page| page * page_size + place % page_size)
                }
                None => routes.within(indices[token], self.slots(routes.input)),
            };
            routes.add_token(token, slot, token, heads);
        }
    }

    fn route_move(&self, routes: &mut Routes) {
        let [_, page_size, heads, _] = self.tensors["src"].sizes();
        let (lists, run, limits) = match self.tensors.contains_key("from_pages") {
            true => {
                let pages = ["src", "dst"].map(|name| self.tensors[name].sizes()[0]);
                (["from_pages", "to_pages"], page_size, pages)
            }
            false => (["from", "to"], 1, ["src", "dst"].map(|name| self.slots(name))),
        };
        let [from, to] = lists.map(|name| self.indices(name));
        let pairs = from.into_iter().zip(to).enumerate();
        for (entry, (from, to)) in pairs.filter(|(_, (from, to))| from.and(*to).is_some()) {
            if let Some((from, to)) =
                routes.within(from, limits[0]).zip(routes.within(to, limits[1]))
            {
                routes.add_token(entry, Some(from), to, run * heads);
            }
        }
    }

    fn route_shift(&self, routes: &mut Routes) {
        let (slots, heads) = (self.slots("cache"), self.tensors["cache"].sizes()[2]);
        let listed = match self.tensors.contains_key("rows") {
            true => self.indices("rows"),
            false => (0..slots as u64).map(Some).collect(),
        };
        for (entry, (index, delta)) in listed.into_iter().zip(self.integers("deltas")).enumerate() {
            if let Some(slot) = routes.within(index, slots).filter(|_| delta as i32 != 0) {
                routes.add_token(entry, Some(slot), slot, heads);
            }
        }
    }

    /// The operations that take every row of their input, and may scatter them.
    fn route_write(&self, output: &str, routes: &mut Routes) {
        let src = &self.tensors[routes.input];
        if src.len() == 0 {
            return;
        }
        let ([a, b, c, _], [_, page_size, limit, _]) = (src.sizes(), self.tensors[output].sizes());
        let list =
            self.tensors.get("rows").filter(|_| matches!(output, "dst" | "k_cache" | "v_cache"));
        let indices = list.map_or(Vec::new(), |_| self.indices("rows"));
        let scatters_rows = self.op == OpName::SetRows && !self.scatters_tokens();
        let mut target = |row: usize| match list.map(|list| list.sizes()) {
            None => Some(row),
            Some([_, outer, inner, _]) if scatters_rows => {
                let (batch, token) = (row / c, row % c);
                let entry = (batch / b % outer * inner + batch % b % inner) * c + token;
                Some(batch * limit + routes.within(indices[entry], limit)?)
            }
            _ if self.op == OpName::RopeSetRows => {
                let slot = routes.within(indices[row / c % indices.len()], page_size)?;
                Some((row / c / b * page_size + slot) * c + row % c)
            }
            Some([.., listed]) if self.op == OpName::AppendKv => {
                let (batch, token) = (row / c / b, row / c % b);
                let index = if token < listed { indices[batch * listed + token] } else { None };
                let index = index.filter(|&index| Some(index) != self.reserved_slot);
                Some(routes.within(index, self.slots(output))? * c + row % c)
            }
            _ => Some(routes.within(indices[row / c], self.slots(output))? * c + row % c),
        };
        let route = |row| Some(Route { from: Some(row), to: target(row)?, token: row / c });
        routes.rows = (0..a * b * c).filter_map(route).collect();
    }

    /// Whether a `set_rows` takes `[T, H, D]` into `[R, H, D]`, since its usual form doesn't fit.
    pub(super) fn scatters_tokens(&self) -> bool {
        let [src, rows, dst] = ["src", "rows", "dst"].map(|name| self.tensors[name].sizes());
        rows[3] != src[2] || dst[1] != src[1]
    }

    /// Whether the operation writes a value to each element of `output`.
    pub(super) fn written(&self, output: &str) -> Vec<bool> {
        let dst = &self.tensors[output];
        let copies_base = self.tensors.get("base").is_some_and(|base| base != dst);
        if matches!(self.op, OpName::Cpy | OpName::Attend) || copies_base || dst.len() == 0 {
            return vec![true; dst.len()];
        }
        let mut written = vec![false; dst.len()];
        if let Some(region) = self.region_view() {
            let element = |byte: usize| (byte - dst.offset as usize) / dst.unit();
            region.each_piece(|piece| written[element(piece.start)..element(piece.end)].fill(true));
        } else {
            let width = dst.sizes()[3];
            for route in self.routes(output).rows {
                written[route.to * width..][..width].fill(route.from.is_some());
            }
        }
        written
    }

    fn slots(&self, cache: &str) -> usize {
        let [pages, page_size, ..] = self.tensors[cache].sizes();
        pages.saturating_mul(page_size)
    }

    pub(super) fn indices(&self, name: &str) -> Indices {
        let all_ones = (self.tensors[name].dtype == DType::U32).then_some(u32::MAX.into());
        let index = |value: i64| u64::try_from(value).ok().filter(|&index| Some(index) != all_ones);
        self.integers(name).into_iter().map(index).collect()
    }

    pub(super) fn integers(&self, name: &str) -> Vec<i64> {
        self.tensors[name].integers(&self.initial(name))
    }
}
