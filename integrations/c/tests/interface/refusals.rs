//! Null and wrong arguments get a status and a message, and change nothing.

use std::ptr::{null, null_mut};

use kvrope::DType::{F16, F32, I32};
use kvrope::{Backend, ErrorCode, RopeMode};
use kvrope_c::*;

use crate::operations::op;
use crate::scene::{Scene, dense, kind, last_error, made, number, plain_rope, sized, succeeds};

#[track_caller]
fn refused(status: Status, expected: Status, words: &str) {
    let message = last_error();
    assert!(status == expected && message.contains(words), "{status}: {message}");
}

#[test]
fn each_pointer_can_be_null() {
    let scene = Scene::new();
    let (src, dst) = (scene.floats(&[4]), scene.zeros(F16, &[4]));
    let (device, op, rope) = (scene.device.c, op!(Cpy(src, dst)), plain_rope(RopeMode::Neox, 4));
    let cpu = number(Backend::ALL, Backend::Cpu);
    let prepared = made(|out| unsafe { kvrope_prepare(device, &op, out) });
    let buffer = made(|out| unsafe { kvrope_buffer_allocate(device, 4, out) });
    let (config, mut word) = (sized!(HfConfig {}), 0_u32);
    let is_null = |status, name| refused(status, ERROR_ARGUMENT, &format!("`{name}` is null"));
    unsafe {
        is_null(kvrope_list_devices(cpu, None, null_mut()), "visit");
        is_null(kvrope_device_open(cpu, 0, null_mut()), "device");
        is_null(kvrope_device_adopt(cpu, null_mut(), null_mut()), "device");
        is_null(kvrope_device_describe(null(), &mut null()), "device");
        is_null(kvrope_device_describe(device, null_mut()), "info");
        is_null(kvrope_device_set(null(), OPTION_EARLY_RELEASE, 1), "device");
        is_null(kvrope_synchronize(null(), OWN_STREAM), "device");
        is_null(kvrope_take_row_fault(null(), OWN_STREAM, &mut word), "device");
        is_null(kvrope_take_row_fault(device, OWN_STREAM, null_mut()), "raised");
        is_null(kvrope_buffer_allocate(null(), 4, &mut null_mut()), "device");
        is_null(kvrope_buffer_allocate(device, 4, null_mut()), "buffer");
        is_null(kvrope_buffer_write(null(), 0, (&raw const word).cast(), 4), "buffer");
        is_null(kvrope_buffer_write(buffer, 0, null(), 4), "data");
        is_null(kvrope_buffer_read(null(), 0, (&raw mut word).cast(), 4), "buffer");
        is_null(kvrope_buffer_read(buffer, 0, null_mut(), 4), "data");
        is_null(kvrope_buffer_address(null(), &mut null_mut()), "buffer");
        is_null(kvrope_buffer_address(buffer, null_mut()), "address");
        is_null(kvrope_tensor_make_contiguous(null_mut(), null_mut()), "tensor");
        is_null(kvrope_tensor_make_key_pages(null_mut(), null_mut()), "tensor");
        is_null(kvrope_preset_describe(1, 64, &mut 0, &mut 0, null_mut()), "group");
        is_null(kvrope_preset_page_bytes(1, 16, 1, 64, null_mut()), "bytes");
        let (mut view, none) = (sized!(Tensor {}), null_mut());
        is_null(kvrope_preset_caches(1, null(), 16, 1, 64, none, none, none, none), "bytes");
        is_null(
            kvrope_preset_caches(1, &src.c, 16, 1, 64, &mut view, none, none, none),
            "k_scales",
        );
        is_null(kvrope_table_create(null(), &rope, &mut null_mut()), "device");
        is_null(kvrope_table_create(device, null(), &mut null_mut()), "rope");
        is_null(kvrope_table_create(device, &rope, null_mut()), "table");
        let counted = Rope { freq_factor_count: 2, ..rope };
        is_null(kvrope_table_create(device, &counted, &mut null_mut()), "freq_factors");
        is_null(kvrope_table_from_hf_config(device, null(), &mut null_mut()), "config");
        is_null(kvrope_table_from_hf_config(device, &config, &mut null_mut()), "json");
        is_null(kvrope_check(null(), &op), "device");
        is_null(kvrope_check(device, null()), "op");
        is_null(kvrope_run(null(), &op, OWN_STREAM), "device");
        is_null(kvrope_run(device, &Op { dst: null(), ..op }, OWN_STREAM), "dst");
        is_null(kvrope_prepare(null(), &op, &mut null_mut()), "device");
        is_null(kvrope_prepare(device, &op, null_mut()), "prepared");
        is_null(kvrope_prepared_run(null(), &op, OWN_STREAM), "prepared");
        is_null(kvrope_prepared_run(prepared, null(), OWN_STREAM), "op");
        is_null(kvrope_bind(null(), &op, &mut null_mut()), "prepared");
        is_null(kvrope_bind(prepared, &op, null_mut()), "bound");
        is_null(kvrope_bound_launch(null(), OWN_STREAM), "bound");
        kvrope_device_free(null_mut());
        kvrope_buffer_free(null_mut());
        kvrope_table_free(null_mut());
        kvrope_prepared_free(null_mut());
        kvrope_bound_free(null_mut());
    }
}

#[test]
fn a_wrong_operation_is_named_and_writes_nothing() {
    let scene = Scene::new();
    let (src, dst) = (scene.floats(&[1, 1, 32]), scene.zeros(F16, &[1, 1, 32]));
    let (rows, cpy) = (scene.indices(&[0]), op!(Cpy(src, dst)));
    let buffer = made(|out| unsafe { kvrope_buffer_allocate(Scene::new().device.c, 64, out) });
    scene.reset_host();
    let before = scene.host_bytes();
    let run = |op: Op| unsafe { kvrope_run(scene.device.c, &op, OWN_STREAM) };
    let with_dst = |dst: Tensor| run(op!(Cpy(src), dst: &dst));
    let wrong = |status, words| refused(status, ERROR_ARGUMENT, words);

    wrong(run(Op { size: 0, ..cpy }), "`op` has the size 0");
    wrong(run(Op { kind: 0, ..cpy }), "`kind` is 0");
    wrong(run(Op { rows: &rows.c, ..cpy }), "`rows` is set");
    wrong(run(Op { in_order: 1, ..cpy }), "`in_order` is set");
    wrong(run(Op { stages: &sized!(Stages { norm: 1 }), ..cpy }), "`stages`: `norm` is set");
    wrong(run(Op { stages: &sized!(Stages { eps: 1.0 }), ..cpy }), "`norm` is not");
    wrong(run(Op { stages: &sized!(Stages { layer_norm: 1 }), ..cpy }), "`layer_norm` is set");
    wrong(run(Op { stages: &sized!(Stages { position_period: 8 }), ..cpy }), "`position_period`");
    let append = op!(AppendKv(rows), k: &src.c, k_cache: &dst.c);
    wrong(run(Op { reserved_slot: 3, ..append }), "`reserved_slot` is set");
    wrong(run(Op { dst: (&raw const dst.c).wrapping_byte_add(1), ..cpy }), "`dst` is misaligned");
    refused(run(Op { q: &src.c, ..append }), ErrorCode::Missing as Status, "`q` needs `q_out`");
    let read = op!(ReadKv(rows), pages: &rows.c, k_cache: &src.c, k_out: &dst.c);
    wrong(run(read), "`rows` is set");
    wrong(with_dst(Tensor { size: 8, ..dst.c }), "`dst` has the size 8");
    wrong(with_dst(Tensor { dtype: i32::MIN, ..dst.c }), "`dst`: `dtype` is -2147483648");
    wrong(with_dst(Tensor { rank: 7, ..dst.c }), "`dst`: `rank` is 7");
    wrong(with_dst(Tensor { buffer, ..dst.c }), "both");
    wrong(with_dst(Tensor { static_scales: &src.c, dynamic_scales: &src.c, ..dst.c }), "both");
    wrong(with_dst(Tensor { preset: 1, ..dst.c }), "`preset` needs `dynamic_scales`");
    wrong(with_dst(Tensor { preset: 99, ..dst.c }), "`dst`: `preset` is 99");
    wrong(with_dst(Tensor { round_first: -1, ..dst.c }), "`dst`: `round_first` is -1");
    let mut ring = dst.c;
    let start = &raw mut ring;
    unsafe { (*start).dynamic_scales = start };
    wrong(run(op!(Cpy(src), dst: start)), "`dynamic_scales` has scales or arithmetic of its own");
    wrong(with_dst(Tensor { data: OWN_STREAM, ..dst.c }), "outside the address space");
    wrong(unsafe { kvrope_run(scene.device.c, &cpy, null_mut()) }, "KVROPE_OWN_STREAM");

    let elsewhere = Tensor { buffer, data: null(), offset: 0, ..dst.c };
    for (dst, code, words) in [
        (Tensor { rank: 0, ..dst.c }, ErrorCode::Layout, "`dst`: a view has 1 to"),
        (Tensor { shape: [u64::MAX; 6], ..dst.c }, ErrorCode::Layout, "overflows"),
        (Tensor { scale: f32::NAN, ..dst.c }, ErrorCode::Layout, "scale"),
        (Tensor { offset: 2, ..elsewhere }, ErrorCode::Layout, "only 64 bytes"),
        (Tensor { rank: 2, ..dst.c }, ErrorCode::Shape, "`dst` has shape [1, 1]"),
        (Tensor { offset: 0, ..dst.c }, ErrorCode::Overlap, "overlaps `src`"),
        (Tensor { data: null(), ..dst.c }, ErrorCode::Placeholder, "`dst`"),
        (elsewhere, ErrorCode::WrongDevice, "`dst`"),
    ] {
        refused(with_dst(dst), code as Status, words);
    }
    assert!(scene.host_bytes() == before);
}

#[test]
fn a_wrong_device_call_leaves_its_output_alone() {
    let (scene, cpu, mut out) = (Scene::new(), number(Backend::ALL, Backend::Cpu), null_mut());
    let wrong = |status, words| refused(status, ERROR_ARGUMENT, words);
    unsafe {
        wrong(kvrope_device_open(9, 0, &mut out), "`backend` is 9");
        wrong(kvrope_device_open(BACKEND_ANY, 0, &mut out), "`backend` is 0");
        wrong(kvrope_device_open(cpu, -2, &mut out), "`index` is -2");
        wrong(kvrope_device_adopt(cpu, null_mut(), &mut out), "can't adopt");
        wrong(kvrope_device_set(scene.device.c, 99, 1), "no option 99");
        refused(kvrope_device_open(cpu, 1, &mut out), ErrorCode::Unavailable as Status, "cpu");
    }
    assert!(out.is_null());
}

#[test]
fn a_config_asks_for_the_length_and_the_layer() {
    let json = cr#"{"model_type": "smollm3", "head_dim": 8, "rope_scaling": {"type": "dynamic", "factor": 2}}"#;
    let (scene, mut table) = (Scene::new(), null_mut());
    let mut make =
        |config| unsafe { kvrope_table_from_hf_config(scene.device.c, &config, &mut table) };
    let (bare, code) = (sized!(HfConfig { json: json.as_ptr() }), ErrorCode::Config as Status);
    refused(make(bare), code, "seq_len");
    let long = HfConfig { seq_len: 1 << 20, ..bare };
    refused(make(long), code, "only some layers");
    refused(make(HfConfig { has_layer: 1, layer: 3, ..long }), code, "no RoPE");
    succeeds(make(HfConfig { has_layer: 1, ..long }));
    unsafe { kvrope_table_free(table) };
}

#[test]
fn a_wait_reports_a_lost_token_once() {
    let (scene, key, past_the_end, mut cache) = (Scene::new(), [1.0_f32], [1_i32], [0.0_f32]);
    let src = Tensor { data: key.as_ptr().cast(), ..dense(F32, &[1, 1]) };
    let rows = Tensor { data: past_the_end.as_ptr().cast(), ..dense(I32, &[1]) };
    let dst = Tensor { data: cache.as_mut_ptr().cast(), ..src };
    let scatter = op!(SetRows(), src: &src, rows: &rows, dst: &dst);
    let wait = || unsafe { kvrope_synchronize(scene.device.c, OWN_STREAM) };
    let look = || unsafe { kvrope_check_row_fault(scene.device.c) };
    for report in [&wait as &dyn Fn() -> Status, &look] {
        succeeds(unsafe { kvrope_run(scene.device.c, &scatter, OWN_STREAM) });
        refused(report(), ErrorCode::RowFault as Status, "past the end");
        succeeds(report());
    }
}

#[test]
fn an_empty_tensor_needs_no_memory() {
    let (scene, src, dst) = (Scene::new(), dense(F32, &[0, 4]), dense(F16, &[0, 4]));
    succeeds(unsafe { kvrope_run(scene.device.c, &op!(Cpy(), src: &src, dst: &dst), OWN_STREAM) });
}
