//! The shaders' uniform structs. The shaders say what each field means, and know the parameters of
//! their own family as `Job`.

use bytemuck::{Pod, Zeroable};

use super::LANES;
use crate::op;
use crate::plan::MAX_AXES;

macro_rules! shader_structs {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? } + $padding:literal)*) => {$(
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name {
            $(pub $field: $type,)*
            pub padding: [u32; $padding],
        }

        #[cfg(test)]
        impl $name {
            pub const FIELDS: &[(&str, usize)] =
                &[$((stringify!($field), std::mem::offset_of!($name, $field))),*];
        }
    )*};
}

shader_structs! {
    struct OperandParams { strides: [u32; 4], start: u32, binding: u32, scale: f32, zero: u32 } + 0

    struct WalkParams { axes: [[u32; 4]; MAX_AXES], first: u32 } + 3

    struct CopyParams {
        walks: [WalkParams; 3],
        count: u32,
        row_limit: u32,
        first_row: u32,
        rows: u32,
        token_elements: u32,
    } + 3

    struct TransposeParams {
        walks: [WalkParams; 2],
        size: [u32; 2],
        tiles: [u32; 2],
        row_strides: [u32; 2],
        planes: u32,
        lead: u32,
    } + 0

    struct CacheWindow { start: [u32; 2], size: [u32; 2], page_size: u32, limit: u32, is_scratch: u32, first_pair: u32 } + 0

    struct Remedies {
        balance: u32, header: u32, lines: u32, pitch: u32, entries: u32, head_size: u32, first_slot: u32,
    } + 1

    struct QuantiserParams { scale: f32, range: f32, least_peak: f32, least_scale: f32 } + 0

    struct LaneParams {
        groups: u32,
        teams: u32,
        teams_per_token: u32,
        heads: u32,
        parts: u32,
        eps: f32,
        magnified_eps: f32,
        writes_out: u32,
        cache: CacheWindow,
        source: CacheWindow,
        remedies: Remedies,
        quantisers: [QuantiserParams; 2],
        offset: u32,
        weight_offset: f32,
        beta: f32,
        period: u32,
        shift: u32,
    } + 3

    struct HeadsParams {
        lanes: [LaneParams; LANES],
        tokens: u32,
        batches: u32,
        pairs: u32,
        is_adjacent: u32,
        fourth_axis: u32,
        magnitude: f32,
        tokens_per_index: u32,
        first_entry: u32,
        indexed_tokens: u32,
        first_angles: u32,
        angles: u32,
        last_angles: u32,
        reserved_slot: [u32; 2],
        sine_sign: f32,
    } + 1

    struct AttentionParams {
        cache: CacheWindow,
        remedies: [Remedies; 2],
        sequences: u32,
        tokens: u32,
        group_size: u32,
        bundles_per_head: u32,
        bundles_per_sequence: u32,
        splits: u32,
        length_shift: u32,
        entries: u32,
        window: [u32; 2],
        later_tokens: u32,
        resumes: u32,
        key_hadamard: u32,
        value_hadamard: u32,
        score_scale: f32,
        value_scale: f32,
        soft_cap: f32,
        merged_columns: u32,
    } + 2
}

impl Remedies {
    /// For a dispatch whose sequences start at `first_sequence`.
    pub fn of(remedies: Option<op::Remedies>, first_sequence: u64) -> Self {
        let Some(own) = remedies else { return Self::default() };
        let offset = |address: u64| (address - own.plane().address) as u32;
        let (balance, head_size) = (own.balance.map_or(0, offset), own.head_size as u32);
        let balanced = Self { balance, head_size, ..Self::default() };
        let Some(op::Copies { header, lines, pitch, entries, .. }) = own.copies else {
            return balanced;
        };
        let [header, lines] = [header, lines].map(|first| offset(first + first_sequence * pitch));
        Self { header, lines, pitch: pitch as u32, entries: entries as u32, ..balanced }
    }
}
