//! The CUDA source of a kernel: a few definitions and one include, so that kernels stay ordinary files.

use super::Kernel;

macro_rules! headers {
    ($($folder:literal / $name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../../kernels/", $folder, "/", $name)))),*]
    };
}

pub const HEADERS: &[(&str, &str)] = headers![
    "common" / "access/chunk.h",
    "common" / "access/index.h",
    "common" / "access/reader.h",
    "common" / "access/remedies.h",
    "common" / "access/scales.h",
    "common" / "access/team.h",
    "common" / "access/token.h",
    "common" / "attention/args.h",
    "common" / "attention/merge.h",
    "common" / "attention/portable.h",
    "common" / "attention/queries.h",
    "common" / "attention/schedule.h",
    "common" / "attention/sequence.h",
    "common" / "families/copy.h",
    "common" / "families/heads.h",
    "common" / "families/norm.h",
    "common" / "families/rotate.h",
    "common" / "families/seat.h",
    "common" / "families/stages.h",
    "common" / "families/strided.h",
    "common" / "families/transpose.h",
    "common" / "format/block_codecs.h",
    "common" / "format/blocks.h",
    "common" / "format/floats.h",
    "common" / "format/formats.h",
    "common" / "launch.h",
    "common" / "types.h",
    "cuda" / "attention/feed.cuh",
    "cuda" / "attention/halves.cuh",
    "cuda" / "attention/instructions.cuh",
    "cuda" / "attention/softmax.cuh",
    "cuda" / "attention/stage.cuh",
    "cuda" / "attention/tensor_cores.cuh",
    "cuda" / "attention/tile.cuh",
    "cuda" / "entry.cu",
    "cuda" / "primitives.cuh",
];

/// The translation unit of `kvrope_probe`, which compiles only where every kernel does.
pub const PROBE: &str = "#define KV_PROBE\n#include \"entry.cu\"\n";

/// The translation unit that holds `kernel` as `kvrope_FAMILY`.
pub fn instance(kernel: &Kernel) -> String {
    definitions(kernel) + "#include \"entry.cu\"\n"
}

fn definitions(kernel: &Kernel) -> String {
    let family = kernel.family().to_uppercase();
    let spec: Vec<String> = kernel.spec_words().iter().map(u32::to_string).collect();
    let has_extras =
        matches!(kernel, Kernel::Heads(spec) | Kernel::Strided(spec) if spec.has_extras());
    let plain = if has_extras { "" } else { "#define KV_PLAIN\n" };
    format!("#define KV_{family}\n{plain}#define KV_SPEC {}\n", spec.join(", "))
}

/// [`instance`] as one text, with the fields of its spec spelt out in a comment.
#[cfg(feature = "bench")]
pub fn expanded(kernel: &Kernel) -> String {
    /// Appends a file after those that it includes, each only once.
    fn append(
        name: &str,
        follows_includes: bool,
        pending: &mut Vec<(&str, &str)>,
        out: &mut String,
    ) {
        let Some(at) = pending.iter().position(|(other, _)| *other == name) else { return };
        let (_, text) = pending.remove(at);
        let mut body = format!("\n// ---- {name} ----\n");
        for line in text.lines().filter(|line| *line != "#pragma once") {
            match line.strip_prefix("#include ") {
                Some(name) if follows_includes => {
                    append(name.trim_matches('"'), true, pending, out)
                }
                Some(_) => {}
                None => body.extend([line, "\n"]),
            }
        }
        out.push_str(&body);
    }
    let (mut out, pending) =
        (format!("/* {kernel:#?} */\n{}", definitions(kernel)), &mut HEADERS.to_vec());
    // The entry point includes every family, each under a condition, and only one of them holds.
    append("primitives.cuh", true, pending, &mut out);
    let family = format!("families/{}.h", kernel.family());
    let files: &[_] = match kernel {
        Kernel::PortableAttention(_) => &["attention/portable.h"],
        Kernel::TensorAttention(_) => &["attention/portable.h", "attention/tensor_cores.cuh"],
        Kernel::MergeAttention(_) => &["attention/merge.h"],
        Kernel::Heads(_) | Kernel::Strided(_) => &["families/heads.h", "families/strided.h"],
        _ => &[&family],
    };
    files.iter().for_each(|file| append(file, true, pending, &mut out));
    append("entry.cu", false, pending, &mut out);
    out
}
