//! The native half of the Python package `kvrope`.
//!
//! An operation takes one dict: the arguments of the Python function of its name, where they are
//! documented. Tensors come through DLPack, so nothing here links against PyTorch.

mod cache;
mod call;
mod error;
mod format;
mod memo;
mod operations;
mod place;
mod settings;
mod torch;
mod view;
mod vllm;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::format::{check_format, planes, remedies, remedy_words};
    #[pymodule_export]
    use crate::operations::{append_kv, attend, measure_balance, move_kv, read_kv, rope, shift};
    #[pymodule_export]
    use crate::place::take_row_fault;
    #[pymodule_export]
    use crate::settings::{check_rope, check_stages, lacks_rope};
    #[pymodule_export]
    use crate::torch::has_tensor_subclass;
    #[pymodule_export]
    use crate::vllm::{
        concat_and_cache_mla, fused_qk_norm_rope, gather_slots, indexer_k_quant_and_cache,
        reshape_and_cache_flash, rotary_embedding,
    };

    #[pymodule_export]
    const BALANCE_SPANS: [usize; 3] = kvrope::Balance::SPANS;
}
