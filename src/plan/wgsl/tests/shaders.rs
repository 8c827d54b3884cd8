//! The fragments, and the sources that are joined from them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use naga::AddressSpace;
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::suite::{kernels, remedy_kernels};
use crate::op::Validate;
use crate::plan::wgsl::{self, Dialect, Kernel, Limits, params};
use crate::{AppendKv, DType, Device, Layout, Result, Stages, Tensor};

/// WebGPU's default limit.
const WORKGROUP_BYTES: u32 = 16_384;

fn parse(source: &str) -> naga::Module {
    let module = naga::front::wgsl::parse_str(source);
    module.unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)))
}

fn translate(source: &str) {
    let module = parse(source);
    let core = Capabilities::SHADER_FLOAT16_IN_FLOAT32;
    let info = Validator::new(ValidationFlags::all(), core).validate(&module);
    let info = info.unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));

    let shared = module.global_variables.iter().filter(|(_, v)| v.space == AddressSpace::WorkGroup);
    let sizes = shared.map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx()));
    assert!(sizes.map(|size| size.next_multiple_of(16)).sum::<u32>() <= WORKGROUP_BYTES);

    assert!(!spv::write_vec(&module, &info, &Default::default(), None).unwrap().is_empty());
    let options = msl::Options { lang_version: (2, 1), ..Default::default() };
    let (_, metal) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
    assert!(matches!(metal.entry_point_names[..], [Ok(_)]));
    let (mut text, options, pipeline) = (String::new(), Default::default(), Default::default());
    let direct3d = hlsl::Writer::new(&mut text, &options, &pipeline).write(&module, &info, None);
    assert!(matches!(direct3d.unwrap().entry_point_names[..], [Ok(_)]));
}

/// Gives the path and the text of every fragment.
fn fragments() -> Vec<(PathBuf, String)> {
    fn under(path: PathBuf) -> Vec<(PathBuf, String)> {
        match path.read_dir() {
            Ok(entries) => entries.flat_map(|entry| under(entry.unwrap().path())).collect(),
            Err(_) if path.ends_with("plain_copy.wgsl") => Vec::new(),
            Err(_) => vec![(path.clone(), std::fs::read_to_string(path).unwrap())],
        }
    }
    under(Path::new(env!("CARGO_MANIFEST_DIR")).join("shaders"))
}

/// Gives the number of the first line that closes what its branch didn't open, or that ends a branch
/// which is still open.
fn first_unbalanced_line(fragment: &str) -> Option<usize> {
    // This holds the brackets that are open, and a `#` for each branch.
    let mut open = Vec::new();
    for (number, line) in (1..).zip(fragment.lines()) {
        let code = line.split("//").next().unwrap().trim();
        let marks = match code.split(' ').next().unwrap() {
            "#if" | "#for" | "#each" => "#",
            "#elif" | "#else" => "@#",
            "#end" => "@",
            _ => code,
        };
        let is_directive = code.starts_with('#');
        for mark in marks.chars() {
            match mark {
                '(' | '[' | '{' | '#' => open.push(mark),
                '@' if is_directive && open.pop() != Some('#') => return Some(number),
                ')' | ']' | '}'
                    if !matches!(
                        (open.pop(), mark),
                        (Some('('), ')') | (Some('['), ']') | (Some('{'), '}')
                    ) =>
                {
                    return Some(number);
                }
                _ => {}
            }
        }
    }
    (!open.is_empty()).then(|| fragment.lines().count())
}

#[test]
fn every_branch_of_a_fragment_closes_what_it_opens() {
    assert_eq!(first_unbalanced_line("fn f() {\n#if a\n}\nfn g() {\n#end\n}"), Some(3));
    assert_eq!(first_unbalanced_line("#if a\nif b {\n#else\nif c {\n#end\n}"), Some(3));
    assert_eq!(first_unbalanced_line("#for i in 2\nf();"), Some(2));
    for (path, text) in fragments() {
        assert_eq!(first_unbalanced_line(&text), None, "{}", path.display());
    }
}

/// Gives the kernels that need the most workgroup memory: those of a layer with the longest keys, in
/// the smallest groups, and every stage.
fn largest_kernels() -> Result<Vec<Kernel>> {
    let device = Device::reference();
    let tensor = |dtype, size| {
        Tensor::new(device.placeholder(1 << 30), Layout::contiguous(dtype, &[64, 4, size])?)
    };
    let cache =
        |size| tensor(DType::E2M1, size)?.with_dynamic_scales(&tensor(DType::U8, size / 16)?);
    let [k, v] = [tensor(DType::F32, 16_384)?, tensor(DType::F32, 512)?];
    let (k_cache, v_cache, rows) = (cache(16_384)?, cache(512)?, device.zeros(DType::I32, &[64])?);
    let layer = AppendKv::new(&k, &k_cache, &rows).values(&v, &v_cache);
    let layer = layer.key_stages(Stages::new().norm(1e-6).hadamard(1024));
    wgsl::kernels_to_prepare(&layer.validate(&device)?, &Limits::WEBGPU)
}

/// Takes each kernel that has a line, or a use of a dtype, that none before it had.
#[test]
fn every_line_and_dtype_is_valid_and_translates_to_spirv_msl_and_hlsl() {
    let (mut lines, mut uses) = (HashSet::new(), HashSet::new());
    let without_numbers = |line: &str| line.replace(|c: char| c.is_ascii_digit(), "");
    let beyond_the_suite = [largest_kernels().unwrap(), remedy_kernels().unwrap()].concat();
    for (index, kernel) in beyond_the_suite.into_iter().chain(kernels().cloned()).enumerate() {
        let dialect = Dialect {
            exact_f16_builtins: index % 2 == 1,
            keeps_loops: index % 3 == 1,
            is_software: false,
        };
        let source = wgsl::source(&Kernel { is_counted: index % 5 < 2, ..kernel.clone() }, dialect);
        let known = lines.len() + uses.len();
        let family = std::mem::discriminant(&kernel.family);
        lines.extend(source.lines().map(without_numbers));
        uses.extend(kernel.operands().map(|(_, access)| (family, access.dtype, access.written)));
        if lines.len() + uses.len() > known {
            translate(&source);
        }
    }

    let fragments = fragments();
    let written = fragments.iter().flat_map(|(_, text)| text.lines()).map(str::trim);
    for line in written.filter(|line| !line.starts_with(['#', '/'])).map(without_numbers) {
        let is_name = |c: char| c.is_ascii_lowercase() || c == '_';
        let mut parts = line.split('$');
        let start = parts.next().unwrap();
        let rest = parts.map(|part| part.trim_start_matches(is_name));
        let is_like =
            |seen: &String| seen.starts_with(start) && rest.clone().all(|part| seen.contains(part));
        assert!(lines.iter().any(is_like), "no kernel has `{line}`");
    }
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_block() || dtype.takes_scale()) {
        let families = |written| uses.iter().filter(|u| (u.1, u.2) == (dtype, written)).count();
        assert!(families(false) >= 2 && families(true) >= 2, "{dtype} is left out");
    }
}

#[test]
fn the_host_lays_parameters_out_as_the_shaders_do() {
    macro_rules! host {
        ($name:literal, $type:ident) => {
            ($name, size_of::<params::$type>(), params::$type::FIELDS)
        };
    }
    let walk = host!("WalkParams", WalkParams);
    let lane = [
        host!("LaneParams", LaneParams),
        host!("CacheWindow", CacheWindow),
        host!("QuantiserParams", QuantiserParams),
        host!("Remedies", Remedies),
    ];
    let families = [
        ("copy", vec![host!("Job", CopyParams), walk]),
        ("transpose", vec![host!("Job", TransposeParams), walk]),
        ("heads", [&[host!("Job", HeadsParams)][..], &lane].concat()),
        ("attention", vec![host!("Job", AttentionParams), lane[1]]),
    ];
    for (family, structs) in families {
        let kernel = kernels().find(|kernel| kernel.to_string().starts_with(family)).unwrap();
        let module = parse(&wgsl::source(kernel, Dialect::default()));
        let operands = wgsl::OPERANDS * size_of::<params::OperandParams>();
        let whole = ("Params", operands + structs[0].1, &[("operands", 0), ("job", operands)][..]);
        for (name, size, fields) in
            structs.into_iter().chain([host!("OperandParams", OperandParams), whole])
        {
            let mut types = module.types.iter().map(|(_, found)| found);
            let found = types.find(|found| found.name.as_deref() == Some(name)).unwrap();
            let naga::TypeInner::Struct { members, span } = &found.inner else { unreachable!() };
            let members = members.iter().map(|m| (m.name.as_deref().unwrap(), m.offset as usize));
            let layout = (*span as usize, members.collect());
            assert_eq!(layout, (size, fields.to_vec()), "`{name}` of {family}");
        }
    }
}
