//! Every operation, with every optional field, does what the Rust API does.

use kvrope::DType::{F8E4M3, F16, F32, Q8_0};
use kvrope::{
    AppendKv, ApplyRope, Cpy, MoveKv, ReadKv, RopeMode, RopeSetRows, Set, SetRows, Shift,
};
use kvrope_c::*;

use crate::scene::{Both, Scene, kind, made, number, plain_rope, sized};

/// An operation whose tensors are the C sides of the variables of the same names.
macro_rules! op {
    ($kind:ident($($tensor:ident),*) $(, $field:ident: $value:expr)* $(,)?) => {
        sized!(Op { kind: kind(OpKind::$kind), $($tensor: &$tensor.c,)* $($field: $value),* })
    };
}
pub(crate) use op;

fn hadamard(n: u32) -> Stages {
    sized!(Stages { hadamard: n })
}

#[test]
fn copies() {
    let scene = Scene::new();
    let (src, mut dst) = (scene.floats(&[2, 32]), scene.zeros(F8E4M3, &[2, 32]));
    (dst.rust, dst.c.scale) = (dst.rust.with_scale(0.25).unwrap(), 0.25);
    let cpy = Cpy::new(&src.rust, &dst.rust);
    scene.agree(&cpy, op!(Cpy(src, dst)));
    scene.agree(&cpy.hadamard(16), op!(Cpy(src, dst), stages: &hadamard(16)));

    let (base, dst) = (scene.floats(&[4, 64]), scene.zeros(F32, &[4, 64]));
    let set = Set::new(&src.rust, &dst.rust, 264, &[512, 4]);
    let in_c = op!(Set(src, dst), region_offset: 264, region_strides: [512, 4, 0, 0, 0, 0]);
    scene.agree(&set, in_c);
    scene.agree(&set.base(&base.rust), Op { base: &base.c, ..in_c });

    let (rows, dst) = (scene.indices(&[3, 1]), scene.zeros(Q8_0, &[4, 32]));
    scene.agree(&SetRows::new(&src.rust, &rows.rust, &dst.rust), op!(SetRows(src, rows, dst)));
    let (src, dst) = (scene.floats(&[2, 2, 32]), scene.zeros(F16, &[4, 2, 32]));
    let tokens = SetRows::tokens(&src.rust, &rows.rust, &dst.rust);
    scene.agree(&tokens, op!(SetRows(src, rows, dst), by_tokens: 1));
}

#[test]
fn rotations() {
    let scene = Scene::new();
    let (src, weight, table) = (scene.floats(&[2, 2, 32]), scene.floats(&[32]), scene.neox(32));
    let (positions, rows) = (scene.indices(&[5, 900]), scene.indices(&[3, 1]));
    let stages = Both {
        rust: kvrope::Stages::new().norm(0.5).norm_weight(&weight.rust).hadamard(8),
        c: Stages { norm: 1, eps: 0.5, norm_weight: &weight.c, ..hadamard(8) },
    };
    scene.agree(
        &ApplyRope::new(&src.rust, &positions.rust, &src.rust, &table.rust).stages(stages.rust),
        op!(Rope(src, positions), dst: &src.c, rope: table.c, stages: &stages.c),
    );
    let dst = scene.zeros(Q8_0, &[4, 2, 32]);
    let fused = RopeSetRows::new(&src.rust, &positions.rust, &rows.rust, &dst.rust, &table.rust);
    scene.agree(
        &fused.stages(stages.rust),
        op!(RopeSetRows(src, positions, rows, dst), rope: table.c, stages: &stages.c),
    );

    let (cache, deltas) = (dst, scene.indices(&[0, -1, 2, 7]));
    scene.agree(
        &Shift::new(&cache.rust, &deltas.rust, &table.rust),
        op!(Shift(cache, deltas), rope: table.c),
    );
    let deltas = positions;
    scene.agree(
        &Shift::new(&cache.rust, &deltas.rust, &table.rust).rows(&rows.rust).hadamard(8),
        op!(Shift(cache, deltas, rows), rope: table.c, stages: &hadamard(8)),
    );
}

#[test]
fn every_parameter_of_a_rotation_arrives() {
    let scene = Scene::new();
    let agree = |table: Both<kvrope::RopeTable, *mut Table>, shape: &[u64]| {
        let (src, dst) = (scene.floats(&[1, 1, 64]), scene.zeros(F32, &[1, 1, 64]));
        let positions = scene.zeros(kvrope::DType::I32, shape);
        let values = &[700, 20, 3, 44][..shape[0] as usize];
        positions.rust.write(values).unwrap();
        let rust = ApplyRope::new(&src.rust, &positions.rust, &dst.rust, &table.rust);
        scene.agree(&rust, op!(Rope(src, positions, dst), rope: table.c));
    };
    let list: Vec<f64> = (1..=16).map(|pair| 1.0 + f64::from(pair) / 64.0).collect();

    let rust = kvrope::Rope::new(RopeMode::Imrope, 32, 500.0).offset(8).sections([5, 4, 3, 4]);
    let rust = rust.inverse(true).truncate(false).orig_ctx(512).freq_scale(0.25).ext_factor(0.75);
    let rust = rust.attn_factor(1.5).beta_fast(16.0).beta_slow(2.0).freq_factors(&*list);
    let c = Rope {
        offset: 8,
        sections: [5, 4, 3, 4],
        inverse: 1,
        truncate: 0,
        orig_ctx: 512,
        base: 500.0,
        freq_scale: 0.25,
        ext_factor: 0.75,
        attn_factor: 1.5,
        beta_fast: 16.0,
        beta_slow: 2.0,
        freq_factors: list.as_ptr(),
        freq_factor_count: 16,
        ..plain_rope(RopeMode::Imrope, 32)
    };
    agree(scene.table(&rust, &c), &[4, 1]);

    let mode = RopeMode::Normal;
    let c = Rope { frequencies: list.as_ptr(), frequency_count: 16, ..plain_rope(mode, 32) };
    agree(scene.table(&kvrope::Rope::from_frequencies(mode, &*list), &c), &[1]);

    let axes: Vec<u8> = (0..16).map(|pair| pair % 3).collect();
    let c = Rope { axes: axes.as_ptr(), axis_count: 16, ..plain_rope(mode, 32) };
    agree(scene.table(&kvrope::Rope::new(mode, 32, 10_000.0).axes(axes.clone()), &c), &[3, 1]);

    let json = cr#"{"model_type": "gemma3_text", "head_dim": 64, "rope_local_base_freq": 777}"#;
    let rust = kvrope::HfConfig::parse(json.to_str().unwrap()).unwrap();
    let rust = rust.mode(mode).layer_type("sliding_attention").rope().unwrap();
    let config = sized!(HfConfig {
        mode: number(RopeMode::ALL, mode),
        json: json.as_ptr(),
        layer_type: c"sliding_attention".as_ptr(),
    });
    let c = made(|out| unsafe { kvrope_table_from_hf_config(scene.device.c, &config, out) });
    agree(Both { rust: scene.device.rust.rope(&rust).unwrap(), c }, &[1]);

    let json = cr#"{"head_dim": 64, "rope_theta": 777, "yarn": 1}"#;
    let rust = kvrope::HfConfig::parse(json.to_str().unwrap()).unwrap();
    let rust = rust.mode(mode).ignore("yarn").rope().unwrap();
    let fields = [c"yarn".as_ptr()];
    let config =
        HfConfig { json: json.as_ptr(), ignore: fields.as_ptr(), ignore_count: 1, ..config };
    let c = made(|out| unsafe { kvrope_table_from_hf_config(scene.device.c, &config, out) });
    agree(Both { rust: scene.device.rust.rope(&rust).unwrap(), c }, &[1]);
}

#[test]
fn a_caches_life() {
    let scene = Scene::new();
    let [q, k, v] = [4, 2, 2].map(|heads| scene.floats(&[2, heads, 32]));
    let [q_out, k_out, v_out] = [4, 2, 2].map(|heads| scene.zeros(F16, &[2, heads, 32]));
    let [k_cache, v_cache] = [Q8_0, F16].map(|dtype| scene.zeros(dtype, &[3, 2, 2, 32]));
    let (positions, rows, table) = (scene.indices(&[5, 9]), scene.indices(&[3, 2]), scene.neox(16));
    let stages = |n| kvrope::Stages::new().hadamard(n);

    let append = AppendKv::new(&k.rust, &k_cache.rust, &rows.rust);
    scene.agree(&append, op!(AppendKv(k, k_cache, rows)));
    scene.agree(
        &(append.rope(&positions.rust, &table.rust).keys_out(&k_out.rust).key_stages(stages(4)))
            .queries(&q.rust, &q_out.rust)
            .query_stages(stages(2))
            .values(&v.rust, &v_cache.rust)
            .value_stages(stages(8)),
        op!(
            AppendKv(q, q_out, k, k_out, k_cache, v, v_cache, positions, rows),
            rope: table.c, q_stages: &hadamard(2), k_stages: &hadamard(4), v_stages: &hadamard(8),
        ),
    );

    let (pages, deltas) = (scene.indices(&[1]), positions);
    let read = ReadKv::by_pages(&k_cache.rust, &pages.rust, &k_out.rust);
    scene.agree(&read, op!(ReadKv(k_cache, pages, k_out)));
    scene.agree(
        &ReadKv::by_rows(&k_cache.rust, &rows.rust, &k_out.rust)
            .values(&v_cache.rust, &v_out.rust)
            .rope(&deltas.rust, &table.rust)
            .key_hadamard(4)
            .value_hadamard(8),
        op!(
            ReadKv(k_cache, rows, k_out, v_cache, v_out, deltas),
            rope: table.c, k_stages: &hadamard(4), v_stages: &hadamard(8),
        ),
    );

    let (src, dst) = (&k_cache, &k_cache);
    let (from, to) = (scene.indices(&[3, 0]), scene.indices(&[0, 1]));
    let moves = MoveKv::slots(&src.rust, &from.rust, &dst.rust, &to.rust).in_order(true);
    scene.agree(&moves, op!(MoveKv(src, dst, from, to), in_order: 1));
    let (from_pages, to_pages) = (pages, scene.indices(&[2]));
    let moves = MoveKv::pages(&src.rust, &from_pages.rust, &dst.rust, &to_pages.rust);
    scene.agree(&moves, op!(MoveKv(src, dst, from_pages, to_pages)));
    let to_pages = scene.indices(&[0]);
    let moves = MoveKv::pages(&src.rust, &from_pages.rust, &dst.rust, &to_pages.rust);
    scene.agree(&moves.disjoint(true), op!(MoveKv(src, dst, from_pages, to_pages), disjoint: 1));
}

#[test]
fn every_stage_and_the_callers_angles_arrive() {
    let scene = Scene::new();
    let (src, dst) = (scene.floats(&[2, 2, 32]), scene.zeros(F32, &[2, 2, 32]));
    let (weight, bias, cos_sin) =
        (scene.floats(&[32]), scene.floats(&[32]), scene.floats(&[10, 32]));
    let (positions, rows, table) = (scene.indices(&[5, 9]), scene.indices(&[1, 0]), scene.neox(32));
    let stages = Both {
        rust: (kvrope::Stages::new().layer_norm(0.5).norm_after_rope(true))
            .norm_weight(&weight.rust)
            .norm_weight_offset(1.5)
            .norm_bias(&bias.rust)
            .scale_by_position(0.25, 4, 3),
        c: sized!(Stages {
            norm: 1,
            layer_norm: 1,
            eps: 0.5,
            norm_after_rope: 1,
            norm_weight: &weight.c,
            norm_weight_offset: 1.5,
            norm_bias: &bias.c,
            position_beta: 0.25,
            position_period: 4,
            position_shift: 3,
        }),
    };
    let rope = ApplyRope::new(&src.rust, &positions.rust, &dst.rust, &table.rust);
    scene.agree(
        &rope.cos_sin(&cos_sin.rust).stages(stages.rust),
        op!(Rope(src, positions, dst, cos_sin), rope: table.c, stages: &stages.c),
    );
    let fused = RopeSetRows::new(&src.rust, &positions.rust, &rows.rust, &dst.rust, &table.rust);
    scene.agree(
        &fused.cos_sin(&cos_sin.rust),
        op!(RopeSetRows(src, positions, rows, dst, cos_sin), rope: table.c),
    );
}

#[test]
fn every_option_of_a_layer_arrives() {
    let scene = Scene::new();
    let (k, k_cache) = (scene.floats(&[3, 1, 32]), scene.zeros(F16, &[4, 1, 32]));
    let (q, cos_sin, table) = (scene.floats(&[3, 2, 64]), scene.floats(&[10, 32]), scene.neox(32));
    let [q_out, q_copy] = [F16, F8E4M3].map(|dtype| scene.zeros(dtype, &[3, 2, 64]));
    let positions = scene.indices(&[5, 9, 2]);
    for slot in [0, 2] {
        let rows = scene.indices(&[2, 0]);
        scene.agree(
            &AppendKv::new(&k.rust, &k_cache.rust, &rows.rust)
                .rope(&positions.rust, &table.rust)
                .cos_sin(&cos_sin.rust)
                .queries(&q.rust, &q_out.rust)
                .queries_copy(&q_copy.rust)
                .query_prefix(32)
                .allow_fewer_rows(true)
                .reserved_slot(slot),
            op!(
                AppendKv(k, k_cache, rows, positions, cos_sin, q, q_out, q_copy),
                rope: table.c, query_prefix: 32, allow_fewer_rows: 1,
                reserve_slot: 1, reserved_slot: slot,
            ),
        );
    }

    let rows = scene.indices(&[3, 1, 0]);
    let scaled = sized!(Stages { position_beta: 0.25, position_period: 4 });
    scene.agree(
        &AppendKv::new(&k.rust, &k_cache.rust, &rows.rust)
            .positions(&positions.rust)
            .key_stages(kvrope::Stages::new().scale_by_position(0.25, 4, 0)),
        op!(AppendKv(k, k_cache, rows, positions), k_stages: &scaled),
    );
}
