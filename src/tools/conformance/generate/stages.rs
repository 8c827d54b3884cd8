//! A lane's norm and scaling, and a caller's table of cosines and sines.

use super::{Arrangement, Draft, FLOATS, Values};
use crate::DType;
use crate::conformance::{PositionScale, StageSpec};

/// Positions from 0 up to this are in a table.
pub(super) const TABLE_ROWS: u64 = 37;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::tools::conformance) enum Norm {
    #[default]
    None,
    Unweighted,
    Weighted,
    /// With a constant added to the weight.
    Offset,
    AfterRope,
    /// LayerNorm alone.
    Centred,
    /// LayerNorm with a weight and a bias.
    Layer,
    /// That, with an offset and after the rotation.
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::tools::conformance) struct Table {
    pub dtype: DType,
    pub arrangement: Arrangement,
    /// Whether some positions are outside it. The first token must then not be skipped.
    pub is_exceeded: bool,
}

impl Draft {
    /// Norms `lane`, whose input is bound already and has the given `arrangement`.
    pub(super) fn add_norm(&mut self, lane: &str, norm: Norm, arrangement: Arrangement) {
        use Norm::*;
        if norm == None {
            return;
        }
        self.case.norm_eps.insert(lane.into(), self.dice.pick(&[1e-6_f32, 1e-5, 0.25]).into());
        let (from, width) = (self.case.tensors[lane].dtype, self.case.tensors[lane].sizes()[3]);
        let is_aligned = matches!(arrangement, Arrangement::Dense | Arrangement::Pitched);
        let arrangement = if is_aligned { Arrangement::Dense } else { arrangement };
        let vectors: &[_] = match norm {
            None | Unweighted | Centred => &[],
            Weighted | Offset | AfterRope => &["norm"],
            Layer | Everything => &["norm", "norm_bias"],
        };
        for vector in vectors {
            let dtype = self.dice.pick(&[from, from, DType::F32, FLOATS[1], FLOATS[2]]);
            let tensor = self.add(&format!("{lane}_{vector}"), dtype, &[width as u64], arrangement);
            self.fill(&tensor, Values::Ordinary, dtype);
        }
        let stages = StageSpec {
            layer_norm: matches!(norm, Centred | Layer | Everything).then_some(true),
            norm_weight_offset: matches!(norm, Offset | Everything)
                .then(|| self.dice.pick(&[1.0, -0.375])),
            norm_after_rope: matches!(norm, AfterRope | Everything).then_some(true),
            scale_by_position: Option::None,
        };
        if stages != StageSpec::default() {
            self.case.stages.insert(lane.into(), stages);
        }
    }

    /// As in Ministral 3 and in Llama 4, or with a period that any position notices.
    pub(super) fn scale_by_position(&mut self, lane: &str) {
        let (period, shift) = self.dice.pick(&[(16_384, 0), (8192, 1), (3, 5), (1, 1)]);
        let scale = PositionScale { beta: 0.1_f32.into(), period, shift };
        self.case.stages.entry(lane.into()).or_default().scale_by_position = Some(scale);
    }

    /// Its entries follow no formula, so only reading them gives the right result.
    pub(super) fn add_table(&mut self, table: Table, span: u32) {
        let shape = [TABLE_ROWS, span.into()];
        let len = self.add("cos_sin", table.dtype, &shape, table.arrangement).len();
        let entries = Vec::from_iter((0..len).map(|_| 2.0 * self.rng.f32() - 1.0));
        self.case.store("cos_sin", &entries);
    }
}
