//! The kernels compile, and agree with the host on their arguments. These need NVRTC, but no GPU.

use std::collections::HashSet;
use std::fmt::Write as _;
use std::io::Write as _;

use super::nvrtc::Nvrtc;
use crate::backend::native::recorder::{Recorder, suite_kernels};
use crate::conformance::Launch;
use crate::plan::native::attention::args;
use crate::plan::native::launch;
use crate::plan::native::{Kernel, source};
use crate::{Cache, DType, Formats, Result, plan};

/// The versions whose files `KVROPE_TEST_NVRTC` lists, and the one that a device would find. Says so
/// if there is none, or panics if `KVROPE_REQUIRE` names `nvrtc` or `cuda`.
fn installed() -> Vec<Nvrtc> {
    let listed = std::env::var_os("KVROPE_TEST_NVRTC").unwrap_or_default();
    let listed = std::env::split_paths(&listed).filter(|file| !file.as_os_str().is_empty());
    let listed =
        listed.map(|file| Nvrtc::load(&file).unwrap_or_else(|| panic!("{file:?} doesn't load")));
    let found = Nvrtc::for_card(13, 90);
    if found.is_none() {
        assert!(!["nvrtc", "cuda"].into_iter().any(crate::conformance::is_required), "no NVRTC");
        // The harness captures `eprintln!`, but not the stream itself.
        std::io::stderr()
            .write_all(b"SKIPPED compiling the CUDA kernels: no NVRTC was found\n")
            .unwrap();
    }
    found.into_iter().chain(listed).collect()
}

/// Each version with each card from Pascal on that it knows.
fn toolchains() -> Vec<(Nvrtc, u32)> {
    let cards = |nvrtc: Nvrtc| nvrtc.architectures().into_iter().map(move |card| (nvrtc, card));
    installed().into_iter().flat_map(cards).filter(|&(_, card)| card >= 61).collect()
}

fn assert_compiles((nvrtc, architecture): (Nvrtc, u32), name: &str, source: &str) {
    let built = nvrtc.cubin(source, architecture);
    let image = built.unwrap_or_else(|error| panic!("{name}, {nvrtc}, sm_{architecture}: {error}"));
    assert!(image.starts_with(b"\x7fELF"), "{name} gave no cubin");
}

/// Each choice that makes a kernel's code differ.
fn traits(kernel: &Kernel) -> Vec<(&'static str, u32)> {
    let output = |output: launch::Output| {
        [("output", output.dtype), ("dense", output.dense), ("word", output.word)]
    };
    match *kernel {
        Kernel::Copy(spec) => [("src", spec.src), ("rows", spec.dst_index), ("width", spec.width)]
            .into_iter()
            .chain([("piecemeal", spec.piecemeal), ("general", spec.general)])
            .chain([("from", spec.src_index), ("in order", spec.in_order)])
            .chain(output(spec.dst))
            .collect(),
        Kernel::PortableAttention(spec) | Kernel::MergeAttention(spec) => attention_traits(&spec),
        Kernel::TensorAttention(spec) => {
            let shape = [("octets", spec.octets), ("warps a head", spec.warps_a_head)];
            let planes = spec.planes.map(|plane| ("width", plane.width));
            [&attention_traits(&spec.attention)[..], &shape, &planes].concat()
        }
        Kernel::Transpose(spec) => {
            vec![("src", spec.src), ("dst", spec.dst), ("width", spec.width)]
        }
        Kernel::Heads(spec) | Kernel::Strided(spec) => {
            let lanes = spec.lanes.into_iter().flat_map(|lane| {
                [("src", lane.src), ("weight", lane.weight), ("norm", lane.norm)]
                    .into_iter()
                    .chain([("hadamard", lane.hadamard.div_ceil(256)), ("partner", lane.partner)])
                    .chain([
                        ("width", lane.width),
                        ("chunks", lane.chunks),
                        ("gathers", lane.gathers),
                    ])
                    .chain([
                        ("bias", lane.bias),
                        ("style", lane.style),
                        ("src word", lane.src_word),
                    ])
                    .chain(lane.codings.map(|coding| ("scales", coding.scales)))
                    .chain(lane.codings.map(|coding| ("rule", coding.rule)))
                    .chain([lane.out, lane.cache].into_iter().flat_map(output))
            });
            let own = [("rows", spec.rows), ("shifts", spec.shifts), ("sections", spec.sections)];
            lanes
                .chain(own)
                .chain([("cos_sin", spec.cos_sin), ("dense cos_sin", spec.dense_cos_sin)])
                .collect()
        }
    }
}

fn attention_traits(spec: &args::AttentionSpec) -> Vec<(&'static str, u32)> {
    let cache = |cache: args::CacheSpec| {
        [("cache", cache.dtype), ("scales", cache.coding.scales), ("dense", cache.dense)]
    };
    let optional = [("indices", spec.indices), ("mask", spec.mask), ("starts", spec.starts)];
    [
        cache(spec.k),
        cache(spec.v),
        optional.map(|(name, dtype)| (name, (dtype != launch::ABSENT).into())),
    ]
    .concat()
}

#[test]
fn the_probe_compiles_for_every_card_with_every_version() {
    for toolchain in toolchains() {
        assert_compiles(toolchain, "the probe", source::PROBE);
    }
}

/// Compiles few of the generated suite's kernels, which between them show each family every trait.
/// The toolchains take turns, since the probe has all that differs among them.
#[test]
fn every_variant_compiles() {
    let mut toolchains = toolchains();
    toolchains.retain(|(_, card)| [61, 75, 80, 89, 90, 120].contains(card));
    if toolchains.is_empty() {
        return;
    }
    let mut turns = toolchains.into_iter().cycle();
    let mut candidates = Vec::new();
    for (recipe, [kernels]) in suite_kernels([Launch::Direct]) {
        candidates.extend(kernels.into_iter().map(|kernel| {
            let shown = traits(&kernel).into_iter().map(|choice| (kernel.family(), choice));
            (recipe.name().to_owned(), kernel, shown.collect::<HashSet<_>>())
        }));
    }
    let mut seen = HashSet::new();
    while let Some((name, kernel, shown)) = candidates
        .iter()
        .filter(|(.., shown)| !shown.is_subset(&seen))
        .max_by_key(|(.., shown)| shown.difference(&seen).count())
    {
        let needs_sm_80 = matches!(kernel, Kernel::TensorAttention(_));
        let toolchain = turns.find(|&(_, card)| card >= 80 || !needs_sm_80);
        assert_compiles(toolchain.unwrap(), name, &source::instance(kernel));
        seen.extend(shown);
    }
    for dtype in DType::ALL.iter().filter(|dtype| dtype.is_block() || dtype.takes_scale()) {
        for family in ["copy", "heads", "strided"] {
            assert!(seen.contains(&(family, ("output", *dtype as u32))), "no {family} to {dtype}");
        }
    }
}

/// Cases have no remedies, which only a `Cache` gives a call.
#[test]
fn the_kernels_with_remedies_compile() -> Result<()> {
    let Some(&nvrtc) = installed().first() else { return Ok(()) };
    let (device, recorder) = Recorder::open();
    let slots = device.zeros(DType::I32, &[1])?;
    for (format, size) in [("q4_0+hadamard=128", 128), ("f32", 24)] {
        let formats: Formats = format!("{format}+balanced+exact").parse()?;
        let cache = Cache::zeros(&device, formats, [1, 1 << 16, 2, size])?;
        let heads = device.zeros(DType::Bf16, &[1, 2, size])?;
        let out = device.zeros(DType::Bf16, &[1, 2, size])?;
        device.run(&cache.append(&heads, &heads, &slots)?)?;
        device.run(&cache.read_slots(&slots, &heads, &out)?)?;
        device.run(&cache.attend(&heads, &out)?.soft_cap(50.0))?;
    }
    let kernels = recorder.take_kernels();
    assert!(kernels.iter().any(|kernel| matches!(kernel, Kernel::TensorAttention(_))));
    for kernel in &kernels {
        assert_compiles((nvrtc, 90), kernel.family(), &source::instance(kernel));
        if let Kernel::Heads(spec) = kernel {
            assert_compiles((nvrtc, 90), "strided", &source::instance(&Kernel::Strided(*spec)));
        }
    }
    Ok(())
}

#[test]
#[cfg(feature = "bench")]
fn an_expanded_source_compiles_to_the_same_kernel() {
    let Some(&nvrtc) = installed().first() else { return };
    let mut families = HashSet::new();
    let kernels = suite_kernels([Launch::Direct]).flat_map(|(_, [kernels])| kernels);
    let firsts = kernels.filter(|kernel| families.insert(kernel.family()));
    for kernel in firsts.take(4) {
        let text = source::expanded(&kernel);
        assert!(!text.contains("#include"), "{kernel}");
        let [expanded, included] =
            [text, source::instance(&kernel)].map(|text| nvrtc.cubin(&text, 90).unwrap());
        assert!(expanded == included, "{kernel}");
    }
}

#[test]
fn the_header_agrees_with_the_host() {
    let Some(&nvrtc) = installed().first() else { return };
    macro_rules! named {
        ($($name:ident),*) => { [$((stringify!($name).to_owned(), launch::$name as usize)),*] };
    }
    let mut facts = vec![("MAX_AXES".to_owned(), plan::MAX_AXES)];
    facts.extend(named![COPY_THREADS, HEADS_THREADS, STRIDED_THREADS, TRANSPOSE_THREADS]);
    facts.extend(named![TRANSPOSE_TILE, ABSENT]);
    facts.extend(named![UNROTATED, ADJACENT, OWN, SHUFFLED, SHARED]);
    facts.extend(named![DIVIDES, POWERS_OF_TWO, BY_WAY_OF_F16, BY_WAY_OF_BF16]);
    facts.extend(named![CENTRES, NORMS_LATE, OFFSETS_WEIGHT, SCALES_BY_POSITION]);
    facts.extend(named![UNBALANCES, BALANCES, READS_COPIES, WRITES_COPIES, CLAIMS_LINES]);
    facts.extend(
        [
            ("FIRST_LINES", crate::op::FIRST_LINES),
            ("LINES", crate::op::LINES),
            ("TILE", args::TILE),
            ("ATTENTION_THREADS", args::ATTENTION_THREADS),
            ("PORTABLE_QUERIES", args::PORTABLE_QUERIES),
            ("PORTABLE_STEP", args::PORTABLE_STEP),
        ]
        .map(|(name, value)| (name.to_owned(), value as usize)),
    );
    facts.extend(DType::ALL.iter().map(|&dtype| (dtype.name().to_uppercase(), dtype as usize)));
    for (name, size, fields) in [launch::MIRRORED, args::MIRRORED].concat() {
        facts.push((format!("sizeof({name})"), size));
        facts.extend(fields.iter().map(|(field, at)| (format!("OFFSET({name}, {field})"), *at)));
    }
    let mut program = String::from(
        "#include \"primitives.cuh\"\n#include \"attention/args.h\"\nusing namespace kvrope;\n\
         #define OFFSET(type, field) __INTADDR__(&static_cast<type*>(nullptr)->field)\n",
    );
    for (expression, value) in facts {
        writeln!(program, "static_assert({expression} == {value}, \"{expression}\");").unwrap();
    }
    nvrtc.cubin(&program, 90).unwrap_or_else(|error| panic!("{error}"));
    let wrong = program + "static_assert(OFFSET(OperandArgs, head) == 0);";
    assert!(nvrtc.cubin(&wrong, 90).is_err(), "a wrong offset compiles");
}
