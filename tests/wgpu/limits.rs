//! Limits so tight that small tensors are covered window by window, and lane by lane.

use kvrope::conformance::{self, Launch, Stop};
use kvrope::wgpu30::{self, wgpu};
use kvrope::{ApplyRope, Backend, Cpy, DType, Error, Rope, RopeMode, SetRows};
use pollster::block_on;

use crate::common::remedied;
use crate::{Engine, request};

/// Runs about `count` cases of each operation, spread over the suite, against the reference. Gives
/// the most dispatches that one of each took.
fn most_dispatches(limits: wgpu::Limits, operations: &[&str], count: usize) -> Option<Vec<usize>> {
    let engine = Engine::open(limits)?;
    let suite = conformance::suite(0);
    let dispatches = |recipe: &conformance::Recipe| {
        let check = async {
            let case = recipe.case(Backend::Wgpu).await?;
            let outcome = match case.execute(&engine.device, Launch::Bound).await {
                // A head's strides can spread it over more than a binding, and it can't be cut.
                Err(Stop::Broken(why)) if why.contains("binding that one head") => return Ok(0),
                outcome => outcome?,
            };
            let dispatches = outcome.kernels.len();
            case.judge(outcome).map(|()| dispatches)
        };
        block_on(check).unwrap_or_else(|why| panic!("{}: {why}", recipe.name()))
    };
    let most = |op: &&str| {
        let all = Vec::from_iter(suite.iter().filter(|recipe| recipe.name().starts_with(op)));
        all.iter().copied().step_by(all.len().div_ceil(count)).map(dispatches).max().unwrap()
    };
    Some(operations.iter().map(most).collect())
}

fn small_bindings(bytes: u64) -> wgpu::Limits {
    wgpu::Limits { max_storage_buffer_binding_size: bytes, ..wgpu::Limits::defaults() }
}

#[test]
fn tensors_larger_than_a_binding() {
    let operations = ["cpy/", "set/", "set_rows/", "rope/", "rope_set_rows/", "shift/"];
    let Some(most) = most_dispatches(small_bindings(4096), &operations, 4) else { return };
    assert!(most.iter().all(|&dispatches| dispatches > 2), "{most:?}");
}

/// With 4 KiB, a long prompt takes more bind groups than Mesa 26's lavapipe can hold.
#[test]
fn layers_larger_than_a_binding() {
    let Some(most) = most_dispatches(small_bindings(8192), &["append_kv/"], 4) else { return };
    assert!(most[0] > 2);
}

#[test]
fn caches_larger_than_a_binding_are_read_and_moved() {
    let Some(most) = most_dispatches(small_bindings(4096), &["read_kv/dtype", "move_kv/dtype"], 4)
    else {
        return;
    };
    assert!(most.iter().all(|&dispatches| dispatches > 2), "{most:?}");
}

#[test]
fn an_exact_cache_is_cut_along_every_axis() -> kvrope::Result<()> {
    // A binding holds the copies, but not a sequence. A grid holds a token or two.
    let small_grid = wgpu::Limits { max_compute_workgroups_per_dimension: 2, ..Default::default() };
    for (limits, entries) in [(small_bindings(80 << 10), 1200), (small_grid, 120)] {
        let Some(Engine { device, .. }) = Engine::open(limits) else { return Ok(()) };
        remedied::converse(&device, remedied::DEFAULT, entries, 64)?;
        remedied::rearrange(&device, entries)?;
    }
    Ok(())
}

#[test]
fn a_copy_whose_axes_do_not_nest_is_clipped() -> kvrope::Result<()> {
    let Some(Engine { device, .. }) = Engine::open(small_bindings(16 << 10)) else { return Ok(()) };
    let values = Vec::from_iter((0..64 * 96).map(|n| (n * 37 % 101) as f32));
    for dtype in [DType::F16, DType::Q8_0] {
        let copy = |device: &kvrope::Device| {
            let src = device.tensor(&values, &[64, 96])?.permute(&[1, 0])?;
            let whole = device.zeros(dtype, &[64, 128])?;
            let op = device.check(&Cpy::new(&src, &whole.narrow(1, 0, 96)?))?;
            let bound = device.prepare(&op)?.bind(&op)?;
            bound.launch()?;
            Ok::<_, Error>((whole.to_vec::<f32>()?, bound.kernels().len()))
        };
        let (found, dispatches) = copy(&device)?;
        assert!(
            found == copy(&kvrope::Device::reference())?.0 && dispatches <= 8,
            "{dtype}: {dispatches}"
        );
    }
    Ok(())
}

#[test]
fn work_larger_than_a_grid() {
    let limits = wgpu::Limits { max_compute_workgroups_per_dimension: 2, ..Default::default() };
    let Some(most) = most_dispatches(limits, &["cpy/", "append_kv/"], 4) else { return };
    assert!(most.iter().all(|&dispatches| dispatches > 1), "{most:?}");
}

#[test]
fn layers_with_more_operands_than_bindings() {
    let limits = wgpu::Limits { max_storage_buffers_per_shader_stage: 7, ..Default::default() };
    let Some(most) = most_dispatches(limits, &["append_kv/batch"], 3) else { return };
    assert!(most[0] > 1);
}

#[test]
fn a_scatter_reaches_both_ends_of_a_cache_and_faults_only_past_them() -> kvrope::Result<()> {
    let Some(Engine { device, .. }) = Engine::open(small_bindings(1024)) else { return Ok(()) };
    let (src, cache) =
        (device.tensor(&[7.0_f32; 16], &[2, 8])?, device.zeros(DType::F16, &[65, 8])?);
    device.run(&SetRows::new(&src, &device.tensor(&[64, 0], &[2])?, &cache))?;
    assert!(!device.take_row_fault()?);
    device.run(&SetRows::new(&src, &device.tensor(&[65, -1], &[2])?, &cache))?;
    assert!(device.take_row_fault()?);
    assert_eq!(cache.to_vec::<f32>()?, [&[7.0; 8][..], &[0.0; 63 * 8], &[7.0; 8]].concat());
    Ok(())
}

#[test]
fn what_the_limits_cannot_hold_is_refused_by_name() -> kvrope::Result<()> {
    let few = wgpu::Limits { max_storage_buffers_per_shader_stage: 2, ..small_bindings(1024) };
    let Some(Engine { device, .. }) = Engine::open(few) else { return Ok(()) };
    let (src, dst) =
        (device.tensor(&[1.0_f32; 512], &[1, 512])?, device.zeros(DType::F32, &[1, 512])?);
    let error = device.run(&SetRows::new(&src, &device.tensor(&[0], &[1])?, &dst)).unwrap_err();
    assert!(matches!(error, Error::Limit { requested: 4, limit: 2, .. }), "{error}");
    let error = device.run(&Cpy::new(&src, &dst).hadamard(512)).unwrap_err();
    assert!(matches!(error, Error::Limit { requested: 2048, limit: 1024, .. }), "{error}");
    assert_eq!(dst.to_vec::<f32>()?, [0.0; 512]);
    device.run(&Cpy::new(&src, &dst))?;
    assert_eq!(dst.to_vec::<f32>()?, [1.0; 512]);
    Ok(())
}

#[test]
fn a_table_larger_than_a_binding_is_refused() -> kvrope::Result<()> {
    let Some(Engine { device, .. }) = Engine::open(small_bindings(1024)) else { return Ok(()) };
    // A pair takes 4 bytes of the head, and 8 of the table.
    let (head, position) = (device.zeros(DType::F16, &[1, 1, 384])?, device.tensor(&[1], &[1])?);
    let rotate = |dims| {
        let rope = device.rope(&Rope::new(RopeMode::Neox, dims, 1e4))?;
        device.run(&ApplyRope::new(&head, &position, &head, &rope))?;
        device.synchronize()
    };
    let error = rotate(384).unwrap_err();
    assert!(matches!(error, Error::Limit { requested: 1536, limit: 1024, .. }), "{error}");
    rotate(256)
}

#[test]
fn a_device_without_compute_shaders_is_not_adopted() {
    let small_groups =
        wgpu::Limits { max_compute_invocations_per_workgroup: 64, ..wgpu::Limits::defaults() };
    for limits in [wgpu::Limits::downlevel_webgl2_defaults(), small_groups] {
        let Some((_, gpu, queue)) = request(limits) else { return };
        let error = wgpu30::adopt(&gpu, &queue).unwrap_err();
        assert!(matches!(error, Error::Unavailable { .. }), "{error}");
    }
}
