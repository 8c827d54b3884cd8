//! The table of dtypes in docs/formats.md: what each back end accepts, and the generated suite covers.

use std::collections::HashSet;

use kvrope::conformance::{self, Case};
use kvrope::{
    AppendKv, ApplyRope, Attend, Cpy, DType, Device, Error, Layout, MoveKv, ReadKv, Rope, RopeMode,
    RopeSetRows, Set, SetRows, Shift,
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

/// For each operation, whether it takes a dtype in each of the `WAYS`.
type Row = [[bool; 2]; OPERATIONS.len()];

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

fn row(device: &Device, dtype: DType) -> Row {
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

/// Such as "`Cpy`, `Set`", or "all".
fn takers(row: Row, way: usize) -> String {
    let takers = OPERATIONS.iter().zip(row).filter(|(_, taken)| taken[way]);
    match Vec::from_iter(takers.map(|(op, _)| op.0)) {
        names if names.len() == OPERATIONS.len() => "all".into(),
        names => format!("`{}`", names.join("`, `")),
    }
}

#[test]
fn the_documented_table_is_what_the_code_does() {
    let (devices, cpu, recipes) = (common::devices(), Device::cpu(), conformance::suite(0));
    let shown = Vec::from_iter(recipes.iter().map(|recipe| entries(&recipe.draft())));
    let covered: HashSet<_> = shown.iter().flatten().collect();

    let mut rows: Vec<(Row, Vec<&str>)> = Vec::new();
    for &dtype in DType::ALL {
        let taken = row(&cpu, dtype);
        for (&(_, op, _), taken) in OPERATIONS.iter().zip(taken) {
            for (way, _) in WAYS.into_iter().zip(taken).filter(|&(_, is_taken)| is_taken) {
                assert!(covered.contains(&(op, way, dtype)), "no case of {op} {way} {dtype}");
            }
        }
        let writer = shown.iter().position(|entries| entries.contains(&("cpy", "W", dtype)));
        for device in &devices {
            assert_eq!(row(device, dtype), taken, "{dtype} on {device:?}");
            assert_eq!(block_on(recipes[writer.unwrap()].check(device)), Ok(()), "{device:?}");
        }
        match rows.iter_mut().find(|(row, _)| *row == taken) {
            Some((_, dtypes)) => dtypes.push(dtype.name()),
            None => rows.push((taken, vec![dtype.name()])),
        }
    }
    let table = String::from_iter(rows.into_iter().map(|(row, dtypes)| {
        format!("| `{}` | {} | {} |\n", dtypes.join("`, `"), takers(row, 0), takers(row, 1))
    }));
    let page = include_str!("../../docs/formats.md").replace('\r', "");
    assert!(page.contains(&format!("-|\n{table}\n")), "docs/formats.md should hold:\n\n{table}");
}
