//! The comparer notices what is wrong, and says where.

use kvrope::conformance::{self, Case, Outcome, QuantiserSpec, StageSpec, TensorSpec};
use kvrope::{DType, Device};
use pollster::block_on;
use serde_json::json;

use crate::{modelled, on_cpu, recipes};

/// `set_rows` of `[1, 2]` to row 1 of three rows of f32, which lie between two guard words.
fn scatter(expect: serde_json::Value) -> Case {
    let view = |buffer, dtype, offset, rows| json!({"buffer": buffer, "dtype": dtype, "offset": offset, "shape": [rows, 2], "strides": [8, 4]});
    let rows = json!({"buffer": "rows", "dtype": "i32", "offset": 0, "shape": [1], "strides": [4]});
    let mut case: Case = serde_json::from_value(json!({
        "name": "scatter", "op": "set_rows", "buffers": {"rows": "AQAAAA=="}, "expect": expect,
        "tensors": {"src": view("src", "f32", 0, 1), "dst": view("dst", "f32", 4, 3), "rows": rows},
    }))
    .unwrap();
    case.buffers.insert("src".into(), floats(&[1.0, 2.0]));
    case.buffers.insert("dst".into(), floats(&[0.0; 8]));
    if case.expect.refused.is_none() {
        case.expect.buffers.insert("dst".into(), floats(&[0., 0., 0., 1., 2., 0., 0., 0.]));
    }
    case
}

fn floats(values: &[f32]) -> conformance::Bytes {
    conformance::Bytes(bytemuck::cast_slice(values).to_vec())
}

/// The verdict on a right outcome in which word `at` of `buffer` has become `value`.
fn verdict(case: &Case, buffer: &str, at: usize, value: f32) -> Result<(), String> {
    let mut outcome = on_cpu(case);
    outcome.buffers.get_mut(buffer).unwrap().0[4 * at..][..4].copy_from_slice(&value.to_le_bytes());
    case.judge(outcome).map_err(|why| why.to_string())
}

#[track_caller]
fn assert_fails(verdict: Result<(), impl ToString>, text: &str) {
    let why = verdict.map_err(|why| why.to_string()).unwrap_err();
    assert!(why.contains(text), "`{why}` lacks `{text}`");
}

#[test]
fn without_a_tolerance_every_bit_counts() {
    let case = scatter(json!({}));
    assert_eq!(verdict(&case, "dst", 4, 2.0), Ok(()));
    assert_fails(verdict(&case, "dst", 4, 2.5), "dst[1, 1]: expected 2.0, found 2.5");
    assert_fails(verdict(&case, "dst", 1, -0.0), "dst[0, 0]: expected 0.0, found -0.0");
}

#[test]
fn a_tolerance_covers_only_written_elements() {
    let case = scatter(json!({"tolerance": {"dst": 0.5}}));
    assert_eq!(verdict(&case, "dst", 3, 1.5), Ok(()));
    assert_fails(verdict(&case, "dst", 3, 1.5_f32.next_up()), "dst[1, 0]");
    assert_fails(verdict(&case, "dst", 5, 1e-30), "dst[2, 0]");
    assert_fails(verdict(&case, "dst", 7, 1e-30), "byte 28 of buffer `dst`");
    assert_fails(verdict(&case, "src", 0, 1.25), "byte 2 of buffer `src`");
}

#[test]
fn nan_never_passes_a_tolerance() {
    let mut case = scatter(json!({"tolerance": {"dst": 1e30}}));
    assert_fails(verdict(&case, "dst", 3, f32::NAN), "found NaN");
    case.expect.buffers.insert("dst".into(), floats(&[0., 0., 0., f32::NAN, 2., 0., 0., 0.]));
    assert_fails(verdict(&case, "dst", 3, f32::NAN), "expected NaN, found NaN");
}

#[test]
fn element_tolerances_apply_one_by_one() {
    let mut case = scatter(json!({}));
    let bounds = floats(&[f32::INFINITY, 0.0, 0.25, f32::NAN, 0.0, 0.0]);
    case.expect.element_tolerance.insert("dst".into(), bounds);
    assert_eq!(verdict(&case, "dst", 4, f32::NAN), Ok(()));
    assert_fails(verdict(&case, "dst", 4, 3.0), "dst[1, 1]");
    assert_fails(verdict(&case, "dst", 3, 1.5), "dst[1, 0]");
    assert_fails(verdict(&case, "dst", 2, -0.0), "dst[0, 1]");
}

#[test]
fn the_row_fault_must_match() {
    assert_fails(block_on(scatter(json!({"row_fault": true})).check(&Device::cpu())), "row fault");
    let case = scatter(json!({}));
    assert_fails(case.judge(Outcome { row_fault: true, ..on_cpu(&case) }), "row fault");
}

#[test]
fn a_refusal_must_be_expected_and_change_nothing() {
    let cpu = Device::reference();
    let mut case = scatter(json!({"refused": "for the test"}));
    assert_fails(block_on(case.check(&cpu)), "must be refused");
    case.tensors.get_mut("rows").unwrap().dtype = DType::F32;
    assert_eq!(block_on(case.check(&cpu)), Ok(()));
    assert_fails(verdict(&case, "dst", 3, 1.0), "must not write");
    case.expect.refused = None;
    assert_fails(block_on(case.check(&cpu)), "refused: `rows` is f32");
}

#[test]
fn a_case_that_cannot_run_is_no_refusal() {
    let mut case = scatter(json!({"refused": "for the test"}));
    for name in ["src", "rows"] {
        let tensor = case.tensors.get_mut(name).unwrap();
        (tensor.shape[0], tensor.strides[0]) = (1 << 50, 0);
    }
    assert_fails(block_on(case.check(&Device::cpu())), "could not run: the element count");
}

/// The derived tolerances must be tight enough to matter, whatever the dtype and the stages.
#[test]
fn generated_tolerances_notice_a_slightly_wrong_magnitude() {
    let is_skipped =
        |name: &str| ["/long/", "/wide/", "/serving/"].iter().any(|s| name.contains(s));
    let mut tried = 0;
    for recipe in
        ["rope", "append_kv/"].map(recipes).iter().flatten().filter(|r| !is_skipped(r.name()))
    {
        let mut case = modelled(recipe);
        let Some(rope) = &mut case.rope else { continue };
        let output = if case.tensors.contains_key("dst") { "dst" } else { "k_cache" };
        if !case.expect.element_tolerance.contains_key(output) {
            continue;
        }
        let error = match case.tensors[output].dtype {
            DType::F32 if case.hadamard.is_empty() && case.norm_eps.is_empty() => 1e-5,
            DType::F32 | DType::F16 => 2e-3,
            DType::Bf16 | DType::Q8_0 => 0.01,
            _ => 0.1,
        };
        rope.attn_factor = Some(rope.attn_factor.unwrap_or(1.0) * (1.0 + error));
        assert!(case.judge(on_cpu(&case)).is_err(), "{} let {error} through", case.name);
        tried += 1;
    }
    assert!(tried > 200, "only {tried} cases rotate");
}

/// A mistake that a back end could make. It says whether a case leaves room for it.
type Mistake = (&'static str, fn(&mut Case) -> bool);

fn in_stages(case: &mut Case, change: impl Fn(&mut StageSpec) -> bool) -> bool {
    case.stages.values_mut().any(change)
}

/// Changes the first quantiser that `change` applies to.
fn in_quantisers(case: &mut Case, change: impl Fn(&mut QuantiserSpec) -> bool) -> bool {
    case.tensors.values_mut().filter_map(|tensor| tensor.quantiser.as_mut()).any(change)
}

fn drop_tensor(case: &mut Case, ending: &str) -> bool {
    let name = case.tensors.keys().find(|name| name.ends_with(ending)).cloned();
    name.is_some_and(|name| case.tensors.remove(&name).is_some())
}

/// For each mistake, the cases that leave room for it and those of them that the judge then fails.
fn noticed(among: &str, mistakes: &[Mistake]) -> Vec<(&'static str, usize, usize)> {
    let cases = Vec::from_iter(recipes(among).iter().map(modelled));
    let is_fixed = |case: &&Case| case.expect.refused.is_none() && !case.name.contains("/random");
    let count = |&(name, make): &Mistake| {
        let verdicts = Vec::from_iter(cases.iter().filter(is_fixed).filter_map(|case| {
            let mut wrong = case.clone();
            make(&mut wrong).then(|| case.judge(on_cpu(&wrong)))
        }));
        (name, verdicts.len(), verdicts.iter().filter(|verdict| verdict.is_err()).count())
    };
    mistakes.iter().map(count).collect()
}

#[test]
fn every_case_notices_that_a_stage_was_left_out() {
    let mistakes: &[Mistake] = &[
        ("no mean", |c| in_stages(c, |s| s.layer_norm.take().is_some())),
        ("no offset", |c| in_stages(c, |s| s.norm_weight_offset.take().is_some())),
        ("an early norm", |c| in_stages(c, |s| s.norm_after_rope.take().is_some())),
        ("no bias", |c| drop_tensor(c, "_norm_bias")),
        ("another beta", |c| {
            in_stages(c, |s| s.scale_by_position.as_mut().map(|s| s.beta *= 1.05).is_some())
        }),
        ("exact angles", |c| drop_tensor(c, "cos_sin")),
        ("no reserved slot", |c| {
            c.tensors.get("rows").is_some_and(|rows| !rows.shape.contains(&0))
                && c.reserved_slot.take().is_some()
        }),
        ("other axes", |c| {
            let has_axes = c.tensors.get("positions").is_some_and(|p| p.shape.len() > 1);
            let axes = c.rope.as_mut().and_then(|rope| rope.axes.as_mut()).filter(|_| has_axes);
            axes.map(|axes| axes.reverse()).is_some()
        }),
    ];
    for (name, tried, failed) in noticed("/serving/", mistakes) {
        assert!(tried > 0 && failed == tried, "{failed} of {tried} cases notice {name}");
    }
}

#[test]
fn attention_notices_what_was_left_out() {
    let mistakes: &[Mistake] = &[
        ("no starts", |c| drop_tensor(c, "starts")),
        ("no mask", |c| drop_tensor(c, "mask")),
        ("no sinks", |c| drop_tensor(c, "sinks")),
        ("no soft cap", |c| c.attention.as_mut().unwrap().soft_cap.take().is_some()),
        ("no Hadamard", |c| c.hadamard.pop_first().is_some()),
        ("a narrower window", |c| {
            let window = c.attention.as_mut().unwrap().window.as_mut();
            window.filter(|size| (2..100).contains(*size)).map(|size| *size -= 1).is_some()
        }),
        ("values that are 3% larger", |c| {
            let scale = c.tensors.get_mut("v_cache").unwrap().scale.as_mut();
            scale.map(|scale| *scale *= 1.03).is_some()
        }),
    ];
    for (name, tried, failed) in noticed("attend/", mistakes) {
        assert!(4 * failed > 3 * tried, "{failed} of {tried} cases notice {name}");
    }
}

/// Such a mistake moves a few codes by one step, so only the cases with ties in them can show it.
#[test]
fn several_cases_notice_other_arithmetic() {
    let mistakes: &[Mistake] = &[
        ("a reciprocal", |c| in_quantisers(c, |q| q.divide.take().is_some())),
        ("a division", |c| in_quantisers(c, |q| q.divide.replace(true).is_none())),
        ("one rounding", |c| in_quantisers(c, |q| q.round_first.take().is_some())),
        ("no least peak", |c| in_quantisers(c, |q| q.least_peak.take().is_some())),
        ("no least scale", |c| in_quantisers(c, |q| q.least_scale.take().is_some())),
        ("any scale", |c| in_quantisers(c, |q| q.powers_of_two.take().is_some())),
    ];
    for (name, tried, failed) in noticed("/serving/", mistakes) {
        assert!(failed >= 3, "{failed} of {tried} cases notice {name}");
    }
}

#[test]
fn a_wrong_code_or_scale_fails_even_beside_a_nan() {
    let case = modelled(&recipes("cpy/serving/dynamic/bf16-e2m1")[0]);
    let tolerances = |name: &str| -> Vec<f32> {
        bytemuck::pod_collect_to_vec(&case.expect.element_tolerance[name].0)
    };
    let with_bit_flipped = |name: &str, byte: u64, bit: u8| {
        let (mut outcome, tensor) = (on_cpu(&case), &case.tensors[name]);
        outcome.buffers.get_mut(&tensor.buffer).unwrap().0[byte as usize] ^= bit;
        case.judge(outcome)
    };
    // Two groups share each block of `e2m1`. The first of these holds a NaN or an infinity.
    let scales = tolerances("dst_dynamic_scales");
    let spoiled =
        2 * scales.chunks(2).position(|pair| pair == [f32::INFINITY, 0.0]).unwrap() as u64;
    let codes = case.tensors["dst"].offset + 8 * spoiled;
    assert_eq!(with_bit_flipped("dst", codes + 7, 0x10), Ok(()));
    assert_fails(with_bit_flipped("dst", codes + 8, 0x01), "1 of 16896 elements are wrong");
    let TensorSpec { offset, strides, .. } = &case.tensors["dst_dynamic_scales"];
    let scale = |group: u64| offset + group / 32 * strides[0] + group % 32 * strides[1];
    assert_eq!(with_bit_flipped("dst_dynamic_scales", scale(spoiled), 1), Ok(()));
    assert_fails(
        with_bit_flipped("dst_dynamic_scales", scale(spoiled + 1), 1),
        "dst_dynamic_scales[",
    );
}

/// Behind a stage a scale may differ, but only as far as the stage's own error can move it.
#[test]
fn a_dynamic_scale_behind_a_stage_is_held_closely() {
    let mut tried = 0;
    for mut case in recipes("/serving/").iter().map(modelled) {
        let is_bounded = |name: &str| case.expect.element_tolerance.contains_key(name);
        let is_staged = ["k_cache", "dst"].iter().any(|name| {
            case.tensors.contains_key(&format!("{name}_dynamic_scales")) && is_bounded(name)
        });
        let is_fixed = !case.name.contains("/random") && !case.tensors.contains_key("cos_sin");
        let Some(rope) = case.rope.as_mut().filter(|_| is_staged && is_fixed) else { continue };
        rope.attn_factor = Some(rope.attn_factor.unwrap_or(1.0) * 1.01);
        assert!(case.judge(on_cpu(&case)).is_err(), "{} let 1% through", case.name);
        tried += 1;
    }
    assert!(tried >= 10, "only {tried} cases rotate into dynamic scales");
}
