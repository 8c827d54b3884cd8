//! Reading case files.

use std::io::{BufReader, Read};

use kvrope::conformance::{Case, read_cases};
use serde_json::{Value, json};

use crate::{modelled, recipes};

fn sample() -> Case {
    modelled(&recipes("rope/tiny")[0])
}

fn problem(text: impl AsRef<[u8]>) -> String {
    read_cases(text.as_ref()).unwrap_err().to_string()
}

#[test]
fn a_saved_case_reads_back_the_same() {
    for recipe in recipes("/random").iter().chain(&recipes("/refused")) {
        let case = modelled(recipe);
        assert_eq!(read_cases(case.to_line().unwrap().as_bytes()).unwrap(), [case]);
    }
}

#[test]
fn marks_line_ends_and_blank_lines_change_nothing() {
    let line = sample().to_line().unwrap();
    let line = line.trim_end();
    let text = format!("\u{feff}{line}\r\n\r\n \t\n\u{feff}  {line} \n{line}");
    assert_eq!(read_cases(text.as_bytes()).unwrap(), [sample(), sample(), sample()]);
    for joined in [format!("{line}\r{line}\r"), format!("{line}{line}")] {
        assert_eq!(read_cases(joined.as_bytes()).unwrap(), [sample(), sample()]);
    }
}

#[test]
fn a_malformed_case_is_named_by_its_line() {
    let good = sample().to_line().unwrap();
    for (parent, key, value, complaint) in [
        ("", "op", json!("add"), "unknown variant `add`"),
        ("", "region", json!({"offset": 0, "strides": [4]}), "`region` goes with set"),
        ("", "rope", Value::Null, "`rope` goes with `positions`"),
        ("", "hadamard", json!({"q": 2}), "rope has no Hadamard on `q`"),
        ("", "stages", json!({"q": {}}), "rope has no `stages` on `q`"),
        ("", "stages", json!({"src": {"layer_norm": true}}), "needs its `norm_eps`"),
        ("", "reserved_slot", json!(0), "go only with append_kv"),
        ("/tensors/dst", "quantiser", json!({"divides": true}), "unknown field `divides`"),
        ("", "buffers", json!({}), "which is not in `buffers`"),
        ("", "tensors", json!({}), "rope needs the tensor `src`"),
        ("/buffers", "extra", json!("*"), "bad base64"),
        ("/tensors/src", "dtype", json!("f64"), "unknown dtype `f64`"),
        ("/tensors/src", "offset", json!(-4), "expected u64"),
        ("/rope", "frequencies", json!([1.0]), "either `base` or `frequencies`"),
        ("/expect", "tolerence", json!({}), "unknown field `tolerence`"),
        ("/expect", "tolerance", json!({"src": 1}), "`src` has a tolerance, but is not an output"),
        ("/expect", "refused", json!("why"), "`refused` goes alone"),
        ("/expect/buffers", "other", json!(""), "the expected buffer `other`"),
        ("/expect/element_tolerance", "dst", json!(""), "one f32 an element"),
    ] {
        let mut case: Value = serde_json::from_str(&good).unwrap();
        case.pointer_mut(parent).unwrap()[key] = value;
        let problem = problem(format!("{good}\n{case}\n{good}"));
        assert!(problem.starts_with("line 3: ") && problem.contains(complaint), "{key}: {problem}");
    }
}

#[test]
fn a_read_or_a_move_names_its_slots_in_exactly_one_way() {
    for (name, list, other, complaint) in [
        ("by-rows", "rows", "pages", "either `rows` or `pages`"),
        ("/slots-", "to", "to_pages", "needs the tensor `"),
    ] {
        let mut case = modelled(&recipes(name)[0]);
        case.tensors.insert(other.into(), case.tensors[list].clone());
        assert!(problem(case.to_line().unwrap()).contains(complaint), "{name} with both");
        case.tensors.retain(|name, _| name != list && name != other);
        assert!(problem(case.to_line().unwrap()).contains(complaint), "{name} with neither");
    }
}

#[test]
fn other_kinds_of_file_get_advice() {
    assert!(problem("{\n  \"name\": \"pretty\"\n}").contains("one whole case a line"));
    assert!(problem("[{}]").contains("one whole case a line"));
    assert!(problem(b"{\0}\0\n\0").contains("UTF-8"));
}

#[test]
fn nesting_and_length_have_limits() {
    let deep = format!(r#"{{"rope": {{"config": {}"#, "[".repeat(100_000));
    assert!(problem(deep).contains("recursion limit"));
    let endless = BufReader::new(b"\n".chain(std::io::repeat(b' ')));
    let error = read_cases(endless).unwrap_err();
    assert_eq!(error.to_string(), "line 2: the line is past the limit of 128 MiB");
}
