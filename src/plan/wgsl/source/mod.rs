//! Joins the fragments in `shaders/` into the source of one kernel.

mod attention;
mod codecs;
mod heads;
mod scaling;
mod template;

use super::bindings::Binding;
use super::{
    Access, Contents, DST, FAULT_BINDING, FIRST_OPERAND_BINDING, Family, Kernel, OPERANDS, ROWS,
    SRC, TRANSPOSE_PATCH, TRANSPOSE_TILE,
};
use crate::format::ScaleHome;
use crate::op::{FIRST_LINES, LINES};
use crate::plan::MAX_AXES;
use template::Scope;

macro_rules! fragment {
    ($path:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/", $path, ".wgsl"))
    };
}
use fragment;

/// What a device's compiler is trusted with.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Dialect {
    /// WGSL leaves the rounding of its f16 conversions open, and drivers do differ.
    pub exact_f16_builtins: bool,
    /// SwiftShader, the browsers' software adapter, takes minutes to compile an unrolled kernel.
    pub keeps_loops: bool,
    /// lavapipe compiles attention in half the time if that keeps its loops too.
    pub is_software: bool,
}

pub(crate) fn source(kernel: &Kernel, dialect: Dialect) -> String {
    let any = |test: fn(&Access) -> bool| kernel.operands().any(|(_, access)| test(access));
    let attends = matches!(kernel.family, Family::Split(_) | Family::Merge(_));
    let scope = Scope::default()
        .with("keeps_loops", dialect.keeps_loops || dialect.is_software && attends)
        .with("exact_f16_builtins", dialect.exact_f16_builtins)
        .with("keeps_every_bit", !attends)
        .with("is_general", kernel.is_routed())
        .with("is_counted", kernel.is_counted)
        .with("operands", OPERANDS)
        .with("threads", kernel.threads())
        .with("passes", kernel.tile_passes())
        .with("has_tile", kernel.uses_tile())
        .with("rows", ROWS)
        .with("gathers", kernel.gathers())
        .with("reads_scaled", any(|a| !a.written && a.dtype.format().scale != ScaleHome::Nowhere))
        .with("fault_binding", FAULT_BINDING);
    let quantises = kernel.uses_tile() && any(Access::encodes_blocks);
    let scales = any(|access| access.written && access.scaling.is_some());
    let shared = [
        (true, fragment!("common")),
        (true, fragment!("codecs/rounding")),
        (kernel.has_indices(), fragment!("access/rows")),
        (kernel.uses_tile(), fragment!("access/tile")),
        (quantises || scales, fragment!("codecs/exact")),
        (quantises, fragment!("codecs/quantise")),
        (scales, fragment!("codecs/scaling")),
    ];
    let mut text = String::new();
    let out = &mut text;
    shared
        .into_iter()
        .filter(|&(is_used, _)| is_used)
        .for_each(|(_, text)| scope.expand(text, out));
    for (index, binding) in (0..).zip(&kernel.bindings.kinds) {
        binding_scope(&scope, index, binding).expand(fragment!("access/binding"), out);
    }
    for (op, access) in kernel.operands() {
        operand(&with_operand(scope.clone(), kernel, op, access), kernel, op, access, out);
    }
    match &kernel.family {
        Family::Heads(shape) => heads::join(&scope, kernel, shape, out),
        Family::Split(shape) => attention::join_split(scope, kernel, shape, out),
        Family::Merge(sharing) => attention::join_merge(scope, kernel, sharing, out),
        Family::Copy { verbatim } => {
            copy_scope(scope, kernel, *verbatim, out).expand(fragment!("families/copy/copy"), out);
        }
        Family::Transpose { verbatim } => copy_scope(scope, kernel, *verbatim, out)
            .with("tile_x", TRANSPOSE_TILE[0])
            .with("tile_y", TRANSPOSE_TILE[1])
            .with("patch_x", TRANSPOSE_PATCH)
            .expand(fragment!("families/copy/transpose"), out),
    }
    text
}

fn binding_scope(scope: &Scope, index: u32, binding: &Binding) -> Scope {
    let element = match binding.unit {
        16 => "vec4u",
        8 => "vec2u",
        _ if binding.atomic => "atomic<u32>",
        _ => "u32",
    };
    scope
        .clone()
        .with("binding", index)
        .with("number", FIRST_OPERAND_BINDING + index)
        .with("access", if binding.writable { "read_write" } else { "read" })
        .with("element", element)
        .with("unit", binding.unit)
        .with("is_atomic", binding.atomic)
}

fn with_operand(scope: Scope, kernel: &Kernel, op: usize, access: &Access) -> Scope {
    let binding = kernel.bindings.of.map_or(format!("routed_{op}"), |of| of[op].to_string());
    let format = access.dtype.format();
    let scale = access.scaling.map_or(format!("params.operands[{op}].scale"), |_| "1.0".into());
    scope
        .with("op", op)
        .with("binding", binding)
        .with("width", access.width)
        .with("packed", access.packed)
        .with("is_dense", access.is_dense)
        .with("is_scattered", kernel.is_scattered(op))
        .with("written", access.written)
        .with("encodes_blocks", access.encodes_blocks())
        .with("run", access.run)
        .with("scale", scale)
        .with("has_scaling", access.scaling.is_some())
        .with("has_groups", access.group().is_some())
        .with("dtype", format.name)
        .with("size", format.block_bytes())
        .with("block_words", format.block_bytes().div_ceil(4))
        .with("header_bytes", format.header_bytes())
        .with("levels", 1_u128 << format.bits)
}

/// Appends the functions that load or store one operand, and that convert its elements.
fn operand(scope: &Scope, kernel: &Kernel, op: usize, access: &Access, out: &mut String) {
    if kernel.is_routed() {
        // Bindings are numbered in the order of their first operands.
        let most = kernel.operands().take_while(|&(other, _)| other <= op).count();
        let bindings = 0..kernel.bindings.kinds.len().min(most);
        scope.clone().with_list("bindings", bindings).expand(fragment!("access/routed"), out);
    }
    let memory = match kernel.contents(op) {
        Contents::Positions => return,
        Contents::Indices => return scope.expand(fragment!("access/indices"), out),
        Contents::Scales { of } => {
            let group = kernel.accesses[of].as_ref().and_then(Access::group).unwrap_or(0);
            return scope.clone().with("group", group).expand(fragment!("access/scales"), out);
        }
        _ if access.encodes_blocks() => {
            kernel.uses_tile().then_some(fragment!("access/store_blocks"))
        }
        _ if access.dtype.is_block() => Some(fragment!("access/load_blocks")),
        _ => Some(fragment!("access/elements")),
    };
    let codes = (access.written && access.dtype.takes_scale()).then_some(fragment!("codecs/codes"));
    let fragments = [memory, codes, codecs::codec(access.dtype)];
    fragments.into_iter().flatten().for_each(|text| scope.expand(text, out));
}

/// Appends the functions that locate and scale the heads of `op`, whose scales would be `scales`.
fn reader(scope: Scope, kernel: &Kernel, [op, scales]: [usize; 2], out: &mut String) {
    let Some(access) = &kernel.accesses[op] else { return };
    with_operand(scope, kernel, op, access)
        .with("scales", scales)
        .with("has_scales", kernel.accesses[scales].is_some())
        .expand(fragment!("access/reader"), out);
}

/// Appends the functions that reach a cache's remedies, whose plane would be `op`.
fn remedies(scope: Scope, kernel: &Kernel, op: usize, out: &mut String) {
    let Some(access) = &kernel.accesses[op] else { return };
    with_operand(scope, kernel, op, access)
        .with("first_lines", FIRST_LINES)
        .with("lines", LINES)
        .expand(fragment!("access/remedies"), out);
}

/// Appends what both copy families need, and gives the names that they use.
fn copy_scope(scope: Scope, kernel: &Kernel, verbatim: bool, out: &mut String) -> Scope {
    let mut scope = scope
        .with("max_axes", MAX_AXES)
        .with("src", SRC)
        .with("dst", DST)
        .with("verbatim", verbatim)
        .with("scatters", kernel.has_indices());
    if let (Some(src), Some(dst)) = (&kernel.accesses[SRC], &kernel.accesses[DST]) {
        scope = with_operand(scope, kernel, DST, dst)
            .with("src_block", src.dtype.block_len())
            .with("dst_block", dst.dtype.block_len())
            .with("destinations", if dst.encodes_blocks() { 1 } else { 4 })
            .with("batches", 32 / (4 * src.width).min(32));
    }
    scope.expand(fragment!("families/copy/walk"), out);
    scope
}
