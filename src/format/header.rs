//! Writes the table as `kernels/common/format/formats.h`. The file is checked in, so that the kernels stay
//! ordinary C++, and this test keeps it current.

use std::collections::BTreeMap;

use super::table::{DType, Encoding, ScaleHome};

fn name(dtype: &DType) -> String {
    dtype.name().to_uppercase()
}

/// Comparisons fold away for a constant dtype under every compiler, where an array may not.
fn column(function: &str, value: impl Fn(&Encoding) -> u64) -> String {
    let mut dtypes = BTreeMap::<u64, Vec<String>>::new();
    for dtype in DType::ALL.iter().filter(|dtype| value(dtype.format()) != 0) {
        dtypes.entry(value(dtype.format())).or_default().push(format!("dtype == {}", name(dtype)));
    }
    let line =
        |(value, tests): (_, Vec<_>)| format!("    if ({}) return {value};\n", tests.join(" || "));
    let lines: String = dtypes.into_iter().map(line).collect();
    format!("constexpr u32 {function}(DType dtype) {{\n{lines}    return 0;\n}}\n\n")
}

fn dispatch(function: &str, includes: impl Fn(&Encoding) -> bool) -> String {
    let names = Vec::from_iter(DType::ALL.iter().filter(|d| includes(d.format())).map(name));
    let (last, others) = names.split_last().unwrap();
    let line = |name| format!("    if (dtype == {name}) return use(Codec<{name}>{{}});\n");
    format!(
        "template <template <DType> class Codec, class Use>\n\
         KV_INLINE auto {function}(DType dtype, Use use) {{\n{}    return use(Codec<{last}>{{}});\n}}\n\n",
        others.iter().map(line).collect::<String>()
    )
}

fn header() -> String {
    let names = Vec::from_iter(DType::ALL.iter().map(name)).join(", ");
    [
        "// Generated from src/format/table.rs by `cargo test --lib format`.\n\
         // clang-format off\n#pragma once\n\n#include \"types.h\"\n\nnamespace kvrope {\n\n",
        &format!("enum : DType {{ {names}, ABSENT }};\n\n"),
        &column("block_len", |format| format.len),
        &column("block_bytes", Encoding::block_bytes),
        &column("code_bits", |format| format.bits),
        &column("header_bytes", Encoding::header_bytes),
        &column("takes_scale", |format| (format.scale == ScaleHome::Layout).into()),
        "// These call `use` with the dtype's codec, so a dtype without one doesn't compile.\n",
        // Elements that are wider than a word move as several words.
        &dispatch("with_element_codec", |format| format.len == 1 && format.bits <= 32),
        &dispatch("with_block_codec", |format| format.len > 1),
        "}  // namespace kvrope\n",
    ]
    .concat()
}

#[test]
fn the_kernels_header_is_the_table() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/common/format/formats.h");
    if std::fs::read_to_string(path).unwrap_or_default().replace('\r', "") != header() {
        std::fs::write(path, header()).unwrap();
        panic!("{path} was out of date, and has been written again");
    }
}
