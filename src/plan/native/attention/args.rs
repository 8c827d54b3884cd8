//! What attention's kernels are handed. `kernels/common/attention/args.h` explains each field.

use crate::plan::Divisor;
use crate::plan::native::launch::{
    Coding, Indices, OperandArgs, RemedyArgs, Rows, ScalesArgs, mirrored,
};

pub const TILE: u32 = 16;
pub const ATTENTION_THREADS: u32 = 256;
pub const PORTABLE_QUERIES: u32 = 4;
pub const PORTABLE_STEP: u32 = 128;

mirrored! {
    struct CacheSpec { dtype: u32, coding: Coding, head_size: u32, hadamard: u32, dense: u32 }

    struct AttentionSpec {
        k: CacheSpec, v: CacheSpec, q: u32, out: u32, indices: u32, lengths: u32, starts: u32,
        mask: u32, sinks: u32, caps_scores: u32, is_balanced: u32, restores_means: u32,
        has_copies: u32, reserved_words: u32,
    }

    struct PlaneSpec { bytes: u32, width: u32, has_page_gaps: u32, offset: u32, pitch: u32 }

    struct PieceSpec { offset: u32, head: u32, pitch: u32 }

    struct TensorCoreSpec {
        attention: AttentionSpec, planes: [PlaneSpec; 4],
        codes: [PieceSpec; 2], scales: [PieceSpec; 2],
        heads: u32, warps_a_head: u32, octets: u32, teams: u32, stages: u32, stage_bytes: u32,
        row_lanes: u32, budgeted_threads: u32,
    }

    struct CacheArgs { codes: OperandArgs, scales: ScalesArgs, rows: Rows, remedies: RemedyArgs }

    struct PlaneArgs { address: u64, batch: u64, head: u64, rows: Rows }

    struct AttentionArgs {
        q: OperandArgs, out: OperandArgs, mask: OperandArgs, sinks: OperandArgs, lse: OperandArgs,
        k: CacheArgs, v: CacheArgs, planes: [PlaneArgs; 4],
        indices: Indices, lengths: Indices, starts: Indices,
        index_limit: u64, window: u64, scratch: u64, fault: u64,
        page_size: Divisor, group_size: Divisor, slices: Divisor, sibling_slices: Divisor,
        heads: Divisor, batches: u32, tokens: u32, entries: u32,
        shares: u32, least_share: u32, start_cost: u32, merged_queries: u32,
        scale: f32, soft_cap: f32,
    }
}

impl AttentionSpec {
    /// The bytes of one query's partial result.
    pub fn partial_bytes(&self) -> u32 {
        (self.v.head_size.next_multiple_of(8) + 4) * 4
    }

    /// The teams of threads, each as wide as a value, that the portable kernel or the merge has.
    pub fn value_teams(&self) -> u32 {
        ATTENTION_THREADS / self.v.head_size.div_ceil(8)
    }

    /// The most queries that a group of the merge takes.
    pub fn merge_width(&self) -> u32 {
        (ATTENTION_THREADS / 2 / self.k.head_size.max(self.v.head_size).div_ceil(8)).max(1)
    }

    /// The teams' results take the place of the queries.
    pub fn merge_shared_bytes(&self) -> u32 {
        let queries = self.merge_width() * self.k.head_size * 4;
        self.reserved_words * 4 + queries.max(self.value_teams() * self.partial_bytes())
    }

    /// The teams' results take the place of a step's rows and scores, and of the queries.
    pub fn portable_shared_bytes(&self) -> u32 {
        let step = PORTABLE_STEP * (8 + PORTABLE_QUERIES * 4);
        let queries = PORTABLE_QUERIES * self.k.head_size.next_multiple_of(8) * 4;
        let teams = self.value_teams().min(ATTENTION_THREADS / 8);
        let results = teams * PORTABLE_QUERIES * self.partial_bytes();
        self.reserved_words * 4 + results.max(step + queries)
    }
}

impl TensorCoreSpec {
    pub fn threads(&self) -> u32 {
        self.teams * self.heads * self.warps_a_head * 32
    }

    /// The queries of each head of the caches that a group takes.
    pub fn slice_width(&self) -> u32 {
        self.warps_a_head * self.octets * 8
    }

    /// The queries pass through the rings' last stages, and the teams' results overwrite them all.
    pub fn shared_bytes(&self) -> u32 {
        let (stage, queries) = (self.teams * self.stage_bytes, self.heads * self.slice_width());
        let staged = queries * (self.attention.k.head_size + 4) * 4;
        let rings = (self.stages - 1) * stage + stage.max(staged);
        let results = self.teams * queries * self.attention.partial_bytes();
        self.attention.reserved_words * 4 + rings.max(results)
    }
}
