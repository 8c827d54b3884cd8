//! The table in docs/support.md: what each back end accepts, and the generated suite covers.

use std::collections::HashSet;
use std::fmt::Write;

use kvrope::conformance::{self, Case, Recipe};
use kvrope::{
    AppendKv, ApplyRope, Attend, Backend, Cpy, DType, Device, Error, Layout, MoveKv, ReadKv, Rope,
    RopeMode, RopeSetRows, Set, SetRows, Shift,
};
use pollster::block_on;

use crate::common;

/// Each operation's type, its name in cases, and the tensors that it reads as data and writes.
const OPERATIONS: [(&str, &str, [&str; 2]); 10] = [
    ("Cpy", "cpy", ["src", "dst"]),
    ("Set", "set", ["src", "dst"]),
    ("SetRows", "set_rows", ["src", "dst"]),
    ("ApplyRope", "rope", ["src", "dst"]),
    ("RopeSetRows", "rope_set_rows", ["src", "dst"]),
    ("AppendKv", "append_kv", ["q k v", "k_cache v_cache"]),
    ("Shift", "shift", ["cache", "cache"]),
    ("ReadKv", "read_kv", ["k_cache v_cache", "k_out v_out"]),
    ("Attend", "attend", ["k_cache v_cache", "out"]),
    ("MoveKv", "move_kv", ["src", "dst"]),
];
const WAYS: [&str; 2] = ["R", "W"];

fn accepts(device: &Device, op: &str, from: DType, to: DType) -> bool {
    let tensor = |dtype, shape| device.placeholder_for(Layout::contiguous(dtype, shape).unwrap());
    let [src, dst] = [from, to].map(|dtype| tensor(dtype, &[1, 1, 32]));
    let at = tensor(DType::I32, &[1]);
    let rope = device.rope(&Rope::new(RopeMode::Neox, 32, 1e4)).unwrap();
    let outcome = match op {
        "cpy" => device.check(&Cpy::new(&src, &dst)),
        "set" => device.check(&Set::new(&src, &dst, 0, dst.layout().strides())),
        "set_rows" => device.check(&SetRows::new(&src, &at, &dst)),
        "rope" => device.check(&ApplyRope::new(&src, &at, &dst, &rope)),
        "rope_set_rows" => device.check(&RopeSetRows::new(&src, &at, &at, &dst, &rope)),
        "append_kv" => device.check(&AppendKv::new(&src, &dst, &at).rope(&at, &rope)),
        "read_kv" => device.check(&ReadKv::by_rows(&src, &at, &dst)),
        "attend" => device.check(&Attend::new(&tensor(DType::F32, &[1, 1, 32]), &src, &src, &dst)),
        "move_kv" => device.check(&MoveKv::slots(&src, &at, &dst, &at)),
        _ if from != to => return false,
        _ => device.check(&Shift::new(&dst, &at, &rope)),
    };
    assert!(matches!(outcome, Ok(_) | Err(Error::DType { .. })), "{op}: {outcome:?}");
    outcome.is_ok()
}

/// For each operation, whether `device` takes `dtype` in each of the `WAYS`.
fn row(device: &Device, dtype: DType) -> [[bool; 2]; OPERATIONS.len()] {
    OPERATIONS.map(|(_, op, _)| {
        let reads = DType::ALL.iter().any(|&to| accepts(device, op, dtype, to));
        [reads, DType::ALL.iter().any(|&from| accepts(device, op, from, dtype))]
    })
}

/// Each operation, way and dtype that `case` exercises.
fn entries(case: &Case) -> Vec<(&'static str, &'static str, DType)> {
    let (_, op, names) = OPERATIONS.iter().find(|op| op.1 == case.op.to_string()).unwrap();
    let ways = WAYS.into_iter().zip(names).filter(|_| case.expect.refused.is_none());
    let entries = ways.flat_map(|(way, names)| {
        let tensors = names.split(' ').filter_map(|name| case.tensors.get(name));
        tensors.map(move |tensor| (*op, way, tensor.dtype))
    });
    entries.collect()
}

#[test]
fn the_documented_table_is_what_the_code_does() {
    let page = include_str!("../../docs/support.md").replace('\r', "");
    let (devices, cpu, recipes) = (common::devices(), Device::cpu(), conformance::suite(0));
    let shown = Vec::from_iter(recipes.iter().map(|recipe| entries(&recipe.draft())));
    let covered: HashSet<_> = shown.iter().flatten().collect();

    let mut table =
        format!("| dtype | `{}` | back ends |\n", OPERATIONS.map(|op| op.0).join("` | `"));
    table += &format!("{}|\n", "|---".repeat(OPERATIONS.len() + 2));
    for &dtype in DType::ALL {
        let taken = row(&cpu, dtype);
        if !taken.as_flattened().contains(&true) {
            continue;
        }
        let cells = OPERATIONS.iter().zip(taken).map(|(&(_, op, _), taken)| {
            let ways = Vec::from_iter(WAYS.into_iter().zip(taken).filter(|w| w.1).map(|w| w.0));
            for &way in &ways {
                assert!(covered.contains(&(op, way, dtype)), "no case of {op} {way} {dtype}");
            }
            ways.join(" ")
        });
        let (start, cells) = (format!("| `{dtype}` |"), Vec::from_iter(cells).join(" | "));

        let writer = shown.iter().position(|entries| entries.contains(&("cpy", "W", dtype)));
        let writer: &Recipe = &recipes[writer.unwrap()];
        let documented = page.lines().find(|line| line.starts_with(&start)).unwrap_or_default();
        let has_it = |backend: &&Backend| match devices.iter().find(|d| d.backend() == **backend) {
            Some(device) => row(device, dtype) == taken && block_on(writer.check(device)).is_ok(),
            // It has been skipped aloud, and is checked on a machine that has it.
            None => documented.contains(&backend.to_string()),
        };
        let judged = Backend::ALL.iter().filter(|&&backend| backend != Backend::Reference);
        let backends = Vec::from_iter(judged.filter(has_it).map(Backend::to_string));
        writeln!(table, "{start} {cells} | {} |", backends.join(", ")).unwrap();
    }
    assert!(page.contains(&format!("\n\n{table}\n")), "docs/support.md should hold:\n\n{table}");
}
