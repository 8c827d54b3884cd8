//! A second statement of the operations, on dense copies of a case's tensors.
//!
//! It gives a generated case its expected bytes and, for each element, how far a right result can
//! lie from them. With the reference it shares only the codecs, so each checks the other.

mod attention;
mod groups;
mod rotation;
mod rounding;
mod stages;

pub(super) use attention::Sight;

use super::case::Named;
use super::coding::{Coding, DYNAMIC, Stored};
use super::routes::Route;
use super::{Bytes, Case, OpName};
use rounding::Bounds;
use stages::{Noisy, Stages};

/// An output's dense bytes and element tolerances.
type Modelled = (Stored, Bounds);

impl Case {
    /// Fills in `expect` for a case that is valid and whose result is specified.
    pub(crate) fn with_modelled_result(mut self) -> Self {
        let mut after: Named<Bytes> = Named::new();
        let mut expect = super::Expect::default();
        for (_, output) in self.outputs() {
            after
                .entry(output.buffer.clone())
                .or_insert_with(|| self.buffers[&output.buffer].clone());
        }
        let mut write = |view: &super::TensorSpec, dense: &[u8]| {
            after.entry(view.buffer.clone()).and_modify(|bytes| view.scatter(dense, &mut bytes.0));
        };
        let attention = (self.op == OpName::Attend).then(|| self.model_attention());
        for (name, output) in self.outputs().filter(|(name, _)| !name.ends_with(DYNAMIC)) {
            if let Some(region) = self.region_view() {
                if self.tensors.contains_key("base") {
                    write(output, &self.initial("base"));
                }
                write(&region, &self.initial("src"));
                continue;
            }
            let ((stored, bounds), row_fault) = match &attention {
                Some(([out, lse], faults)) => {
                    (if name == "out" { out } else { lse }.clone(), *faults)
                }
                None => self.model_output(name),
            };
            expect.row_fault |= row_fault;
            for (name, dense, bounds) in [
                (name.to_owned(), stored.codes, bounds.codes),
                (format!("{name}{DYNAMIC}"), stored.scales, bounds.scales),
            ] {
                self.tensors.get(&name).inspect(|view| write(view, &dense));
                if bounds.iter().any(|&bound| bound != 0.0) {
                    let bytes = Bytes(bytemuck::cast_slice(&bounds).to_vec());
                    expect.element_tolerance.insert(name, bytes);
                }
            }
        }
        self.expect = super::Expect { buffers: after, ..expect };
        self
    }

    /// An output, and whether writing it faults.
    fn model_output(&self, name: &str) -> (Modelled, bool) {
        let (dst, before) = (self.coding(name), |c: &Coding<'_>| c.gather(|b| &self.buffers[b].0));
        // A copy may reshape, and is then one long row.
        if self.op == OpName::Cpy && self.hadamard.is_empty() {
            let src = self.coding("src");
            let stored = before(&src);
            if keeps_bits(&src, &dst) {
                return ((stored, Bounds::default()), false);
            }
            return (rounding::store(&dst, 0, &Noisy::exact(&src, 0, &stored), None), false);
        }
        let routes = self.routes(name);
        let src = self.coding(routes.input);
        let (input, mut output, mut stages) =
            (before(&src), before(&dst), Stages::of(self, routes.lane));
        let mut bounds = Bounds {
            codes: vec![0.0; dst.codes.len()],
            scales: vec![0.0; dst.dynamic.map_or(0, |scales| scales.len())],
        };
        let sees_earlier_moves = self.in_order && src.codes == dst.codes;
        for Route { from, to, token } in routes.rows {
            let source = if sees_earlier_moves { &output } else { &input };
            let (stored, row_bounds) = match from.map(|from| (from, row(&src, source, from))) {
                None => {
                    let [codes, scales] = row_bytes(&dst).map(|len| vec![0; len]);
                    (Stored { codes, scales }, Bounds::default())
                }
                Some((_, stored)) if self.op == OpName::MoveKv => (stored, Bounds::default()),
                Some((from, stored)) => {
                    let values = stages.apply(token, Noisy::exact(&src, from, &stored));
                    rounding::store(&dst, to, &values, keeps_bits(&src, &dst).then_some(stored))
                }
            };
            set_row(&mut output.codes, to, &stored.codes);
            set_row(&mut output.scales, to, &stored.scales);
            set_row(&mut bounds.codes, to, &row_bounds.codes);
            set_row(&mut bounds.scales, to, &row_bounds.scales);
        }
        ((output, bounds), routes.row_fault || stages.has_left_the_table())
    }
}

/// Whether an element that no stage touches moves unchanged.
fn keeps_bits(src: &Coding<'_>, dst: &Coding<'_>) -> bool {
    (src.codes.dtype, src.codes.scale()) == (dst.codes.dtype, dst.codes.scale())
        && !src.has_scales_in_a_tensor()
        && !dst.has_scales_in_a_tensor()
}

/// Of the codes, and of the scales.
fn row_bytes(coding: &Coding<'_>) -> [usize; 2] {
    [coding.codes.row_bytes(), coding.dynamic.map_or(0, |scales| scales.row_bytes())]
}

fn row(coding: &Coding<'_>, all: &Stored, row: usize) -> Stored {
    let ([codes, scales], part) =
        (row_bytes(coding), |all: &[u8], len| all[row * len..][..len].to_vec());
    Stored { codes: part(&all.codes, codes), scales: part(&all.scales, scales) }
}

fn set_row<T: Copy>(all: &mut [T], row: usize, values: &[T]) {
    all[row * values.len()..][..values.len()].copy_from_slice(values);
}
