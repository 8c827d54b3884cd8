//! Writes down the library's layouts, signatures and numbers as C, for a compiler to hold against
//! the header.

use std::collections::BTreeSet;
use std::ffi::{c_char, c_void};
use std::fmt::Display;
use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use kvrope::{Backend, DType, ErrorCode, Preset, RopeMode};
use kvrope_c::*;

const HEADER: &str = include_str!("../../include/kvrope.h");

trait InC {
    fn name() -> String;
}

macro_rules! names {
    ($($rust:ty = $c:literal),*) => {$(
        impl InC for $rust {
            fn name() -> String { $c.into() }
        }
    )*};
}

names!(
    () = "void", c_void = "void", c_char = "char", f32 = "float", f64 = "double",
    u8 = "uint8_t", i32 = "int32_t", u32 = "uint32_t", i64 = "int64_t", u64 = "uint64_t",
    Device = "kvrope_device", DeviceInfo = "kvrope_device_info", Buffer = "kvrope_buffer",
    Tensor = "kvrope_tensor", Rope = "kvrope_rope", HfConfig = "kvrope_hf_config",
    Table = "kvrope_table", Stages = "kvrope_stages", Op = "kvrope_op",
    Prepared = "kvrope_prepared", Bound = "kvrope_bound", Cache = "kvrope_cache",
    CacheLayout = "kvrope_cache_layout",
    Option<unsafe extern "C" fn(*const DeviceInfo, *mut c_void)> =
        "typeof(void (*)(const kvrope_device_info *, void *))"
);

impl<T: InC> InC for *const T {
    fn name() -> String {
        format!("{} const *", T::name())
    }
}

impl<T: InC> InC for *mut T {
    fn name() -> String {
        format!("{} *", T::name())
    }
}

impl<T: InC, const N: usize> InC for [T; N] {
    fn name() -> String {
        format!("{}[{N}]", T::name())
    }
}

macro_rules! function_names {
    ($(($($argument:ident),*))*) => {$(
        impl<R: InC, $($argument: InC),*> InC for unsafe extern "C" fn($($argument),*) -> R {
            fn name() -> String {
                let arguments: &[String] = &[$($argument::name()),*];
                format!("{}({})", R::name(), arguments.join(", "))
            }
        }
    )*};
}

function_names! {
    () (A) (A, B) (A, B, C) (A, B, C, D) (A, B, C, D, E) (A, B, C, D, E, F) (A, B, C, D, E, F, G, H, I)
}

fn has_type<T: InC>(expression: &str, _: fn() -> T) -> String {
    format!("__builtin_types_compatible_p(typeof({expression}), {})", T::name())
}

fn field_claims<S: InC, T: InC>(field: &str, offset: usize, _: fn(S) -> T) -> [String; 2] {
    let owner = S::name();
    [
        format!("offsetof({owner}, {field}) == {offset}"),
        has_type::<T>(&format!("(({owner} *)0)->{field}"), || unreachable!()),
    ]
}

/// The pattern stops this compiling if a field is left out.
macro_rules! structs {
    ($($name:ident { $($field:ident)* })*) => {{
        let mut claims = Vec::new();
        $(
            let _ = |$name { $($field: _),* }| ();
            claims.push(format!("sizeof({}) == {}", $name::name(), size_of::<$name>()));
            $(claims.extend(field_claims(
                stringify!($field),
                offset_of!($name, $field),
                |value: $name| value.$field,
            ));)*
        )*
        claims
    }};
}

macro_rules! functions {
    ($($name:ident $arguments:tt)*) => {
        [$((
            stringify!($name),
            has_type(stringify!($name), || $name as unsafe extern "C" fn $arguments -> _),
        )),*]
    };
}

fn layouts() -> Vec<String> {
    structs! {
        DeviceInfo { size backend index is_gpu memory largest_buffer backend_name name driver }
        Tensor {
            size dtype rank scale shape strides data buffer offset run static_scales dynamic_scales
            preset divide round_first powers_of_two least_peak least_scale
        }
        Rope {
            size mode dims offset sections inverse truncate orig_ctx base freq_scale ext_factor
            attn_factor beta_fast beta_slow freq_factors freq_factor_count frequencies
            frequency_count axes axis_count
        }
        CacheLayout { size head_major format shape value_size for_model }
        HfConfig { size mode json layer_type seq_len ignore ignore_count has_layer layer }
        Stages {
            size norm eps hadamard norm_weight norm_bias layer_norm norm_after_rope
            norm_weight_offset position_beta position_period position_shift
        }
        Op {
            size kind src dst base cache q q_out k k_out k_cache v v_out v_cache positions deltas
            rows pages from to from_pages to_pages rope stages q_stages k_stages v_stages
            region_offset region_strides in_order cos_sin q_copy query_prefix allow_fewer_rows
            reserve_slot reserved_slot out lse lengths starts mask sinks window scale soft_cap
            by_tokens disjoint kv
        }
    }
}

fn signatures() -> Vec<String> {
    let functions = functions! {
        kvrope_last_error() kvrope_version()
        kvrope_list_devices(_, _, _) kvrope_device_open(_, _, _) kvrope_device_adopt(_, _, _)
        kvrope_device_describe(_, _) kvrope_device_set(_, _, _) kvrope_device_free(_)
        kvrope_synchronize(_, _) kvrope_take_row_fault(_, _, _) kvrope_check_row_fault(_)
        kvrope_buffer_allocate(_, _, _) kvrope_buffer_write(_, _, _, _)
        kvrope_buffer_read(_, _, _, _) kvrope_buffer_address(_, _) kvrope_buffer_free(_)
        kvrope_tensor_make_contiguous(_, _) kvrope_tensor_make_key_pages(_, _)
        kvrope_preset_describe(_, _, _, _, _) kvrope_preset_page_bytes(_, _, _, _, _)
        kvrope_preset_caches(_, _, _, _, _, _, _, _, _)
        kvrope_cache_allocate(_, _, _) kvrope_cache_over(_, _, _, _, _) kvrope_cache_bytes(_, _)
        kvrope_cache_balance(_, _, _) kvrope_cache_start_sequence(_, _, _)
        kvrope_cache_move(_, _, _, _, _, _) kvrope_cache_free(_)
        kvrope_table_create(_, _, _) kvrope_table_from_hf_config(_, _, _) kvrope_table_free(_)
        kvrope_check(_, _) kvrope_run(_, _, _)
        kvrope_prepare(_, _, _) kvrope_prepared_run(_, _, _) kvrope_prepared_free(_)
        kvrope_bind(_, _, _) kvrope_bound_launch(_, _) kvrope_bound_free(_)
    };
    let before_parentheses =
        HEADER.split('(').filter_map(|text| text.rsplit([' ', '*', ')']).next());
    let declared: BTreeSet<_> = before_parentheses
        .filter(|name| name.starts_with("kvrope_") && *name != "kvrope_rope_defaults")
        .collect();
    assert_eq!(declared, functions.iter().map(|&(name, _)| name).collect());
    functions.map(|(_, claim)| claim).into()
}

fn counted(prefix: &str, names: impl IntoIterator<Item = impl Display>) -> Vec<String> {
    let claim = |(number, name)| format!("KVROPE_{prefix}{name} == {number}").to_uppercase();
    (1..).zip(names).map(claim).collect()
}

fn numbers() -> Vec<String> {
    let snake_case = |kind: &OpKind| {
        let name = format!("{kind:?}");
        let words = name.chars().map(|c| if c.is_uppercase() { format!("_{c}") } else { c.into() });
        words.collect::<String>()
    };
    let others = [
        ("ERROR_ARGUMENT", ERROR_ARGUMENT),
        ("ERROR_INTERNAL", ERROR_INTERNAL),
        ("BACKEND_ANY", BACKEND_ANY),
        ("BEST_DEVICE", BEST_DEVICE),
        ("OPTION_DEPENDENT_LAUNCH", OPTION_DEPENDENT_LAUNCH),
        ("OPTION_EARLY_RELEASE", OPTION_EARLY_RELEASE),
        ("MOVE_PAGES", MOVE_PAGES as i32),
        ("MOVE_IN_ORDER", MOVE_IN_ORDER as i32),
        ("MOVE_DISJOINT", MOVE_DISJOINT as i32),
    ];
    let mut claims = [
        counted("", DType::ALL),
        counted("PRESET_", Preset::ALL),
        counted("BACKEND_", Backend::ALL),
        counted("ROPE_", RopeMode::ALL),
        counted("OP", OpKind::ALL.iter().map(snake_case)),
        counted("ERROR_", ErrorCode::ALL.iter().map(|code| code.name())),
    ]
    .concat();
    claims.extend(others.map(|(name, number)| format!("KVROPE_{name} == {number}")));
    claims.push(format!("(size_t)KVROPE_OWN_STREAM == {}u", OWN_STREAM.addr()));
    claims
}

#[test]
fn the_header_describes_the_library() {
    let claims = [layouts(), signatures(), numbers()].concat();
    let lines = claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n"));
    let source = format!("{HEADER}#include <stddef.h>\n{}", lines.collect::<String>());
    // With no padding in a struct, the bytes past an older library's fields are all fields.
    let options = ["-x", "c", "-fsyntax-only", "-Werror=padded", "-"];
    let mut compiler = Command::new("cc").args(options).stdin(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "kvrope.h and the library disagree; see above");
}
