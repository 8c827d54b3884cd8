//! The table in docs/support.md: what validation accepts, and the generated suite covers.

use std::collections::HashSet;
use std::fmt::Write;

use kvrope::conformance;
use kvrope::{
    AppendKv, ApplyRope, Backend, Cpy, DType, Device, Error, Rope, RopeMode, RopeSetRows, Set,
    SetRows, Shift,
};

use crate::modelled;

const OPERATIONS: [(&str, &str); 7] = [
    ("Cpy", "cpy"),
    ("Set", "set"),
    ("SetRows", "set_rows"),
    ("ApplyRope", "rope"),
    ("RopeSetRows", "rope_set_rows"),
    ("AppendKv", "append_kv"),
    ("Shift", "shift"),
];

fn accepts(op: &str, from: DType, to: DType) -> bool {
    let cpu = Device::cpu();
    let [src, dst] = [from, to].map(|dtype| cpu.zeros(dtype, &[1, 1, 32]).unwrap());
    let at = cpu.zeros(DType::I32, &[1]).unwrap();
    let rope = cpu.rope(&Rope::new(RopeMode::Neox, 32, 1e4)).unwrap();
    let outcome = match op {
        "cpy" => cpu.run(&Cpy::new(&src, &dst)),
        "set" => cpu.run(&Set::new(&src, &dst, 0, dst.layout().strides())),
        "set_rows" => cpu.run(&SetRows::new(&src, &at, &dst)),
        "rope" => cpu.run(&ApplyRope::new(&src, &at, &dst, &rope)),
        "rope_set_rows" => cpu.run(&RopeSetRows::new(&src, &at, &at, &dst, &rope)),
        "append_kv" => cpu.run(&AppendKv::new(&src, &dst, &at).rope(&at, &rope)),
        _ if from != to => return false,
        _ => cpu.run(&Shift::new(&dst, &at, &rope)),
    };
    assert!(matches!(outcome, Ok(()) | Err(Error::DType { .. })), "{op}: {outcome:?}");
    outcome.is_ok()
}

/// Each operation, direction and dtype of the cases that every back end has to pass.
fn covered() -> HashSet<(String, &'static str, DType)> {
    let cases = conformance::suite(0).into_iter().map(|recipe| modelled(&recipe));
    let mut covered = HashSet::new();
    for case in cases.filter(|case| case.expect.refused.is_none()) {
        for (how, names) in [("R", "src k v q cache"), ("W", "dst k_cache v_cache cache")] {
            let tensors = names.split(' ').filter_map(|name| case.tensors.get(name));
            covered.extend(tensors.map(|tensor| (case.op.to_string(), how, tensor.dtype)));
        }
    }
    covered
}

#[test]
fn the_documented_table_is_what_the_code_does() {
    let (covered, mut gaps) = (covered(), Vec::new());
    let backends = Vec::from_iter(Backend::ALL.iter().map(Backend::to_string)).join(", ");
    let mut table =
        format!("| dtype | `{}` | back ends |\n", OPERATIONS.map(|op| op.0).join("` | `"));
    table += &format!("{}|\n", "|---".repeat(OPERATIONS.len() + 2));
    for &dtype in DType::ALL {
        let cells = OPERATIONS.map(|(_, op)| {
            let reads = DType::ALL.iter().any(|&to| accepts(op, dtype, to)).then_some("R");
            let writes = DType::ALL.iter().any(|&from| accepts(op, from, dtype)).then_some("W");
            let ways = reads.into_iter().chain(writes);
            gaps.extend(ways.clone().map(|how| (op.to_owned(), how, dtype)));
            Vec::from_iter(ways).join(" ")
        });
        if cells.iter().any(|cell| !cell.is_empty()) {
            writeln!(table, "| `{dtype}` | {} | {backends} |", cells.join(" | ")).unwrap();
        }
    }
    gaps.retain(|entry| !covered.contains(entry));
    assert!(gaps.is_empty(), "the generated suite has no case for {gaps:?}");
    let page = include_str!("../../docs/support.md").replace('\r', "");
    assert!(page.contains(&format!("\n\n{table}\n")), "docs/support.md should hold:\n\n{table}");
}
