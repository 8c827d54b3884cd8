//! A cache's handle does what the Rust API's `Cache` does.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use kvrope::DType::{F8E4M3, F32, I32, Q8_0};
use kvrope::{Balance, ErrorCode, Formats};
use kvrope_c::*;

use crate::operations::op;
use crate::scene::{Both, Scene, dense, kind, last_error, made, sized, succeeds};

fn formats(name: &CStr) -> Formats {
    name.to_str().unwrap().parse().unwrap()
}

#[test]
fn an_allocated_cache_serves_every_operation() {
    let (scene, name, shape) = (Scene::new(), c"q8_0+hadamard=64/nvfp4+hadamard=16", [2, 2, 2, 64]);
    let (device, table) = (&scene.device, scene.neox(64));
    let layout = sized!(CacheLayout { format: name.as_ptr(), shape: shape, value_size: 32 });
    let layout = CacheLayout { head_major: 1, ..layout };
    let own = kvrope::CacheLayout::new(formats(name), shape).value_size(32);
    let cache = Both {
        rust: own.zeros(&device.rust).unwrap(),
        c: made(|out| unsafe { kvrope_cache_allocate(device.c, &layout, out) }),
    };
    let (k, v, rows) =
        (scene.floats(&[2, 2, 64]), scene.floats(&[2, 2, 32]), scene.indices(&[3, 2]));
    let (from, to, deltas) =
        (scene.indices(&[1]), scene.indices(&[0]), scene.indices(&[5, 6, 7, 8]));
    scene.reset_host();

    device.rust.run(&cache.rust.append(&k.rust, &v.rust, &rows.rust).unwrap()).unwrap();
    cache.rust.move_pages(&from.rust, &to.rust).run().unwrap();
    cache.rust.move_slots(&from.rust, &to.rust).run().unwrap();
    device.rust.run(&cache.rust.shift(&deltas.rust, &table.rust)).unwrap();
    let mut bytes = 0;
    unsafe {
        succeeds(kvrope_run(device.c, &op!(AppendKv(k, v, rows), kv: cache.c), OWN_STREAM));
        for flags in [MOVE_PAGES | MOVE_DISJOINT, MOVE_IN_ORDER] {
            succeeds(kvrope_cache_move(cache.c, &from.c, cache.c, &to.c, flags, OWN_STREAM));
        }
        succeeds(kvrope_run(device.c, &op!(Shift(deltas), kv: cache.c, rope: table.c), OWN_STREAM));
        succeeds(kvrope_cache_bytes(cache.c, &mut bytes));
    }
    assert_eq!(bytes, cache.rust.nbytes());

    let (k_out, v_out) = (scene.zeros(F32, &[2, 2, 64]), scene.zeros(F32, &[2, 2, 32]));
    let read = cache.rust.read_slots(&rows.rust, &k_out.rust, &v_out.rust).unwrap();
    scene.agree(&read, op!(ReadKv(rows, k_out, v_out), kv: cache.c));
    let (pages, k_out) = (scene.indices(&[0]), scene.zeros(F32, &[2, 2, 64]));
    let read = cache.rust.read_pages(&pages.rust, &k_out.rust, None).unwrap();
    scene.agree(&read, op!(ReadKv(pages, k_out), kv: cache.c));
    let (q, out) = (scene.floats(&[2, 1, 4, 64]), scene.zeros(F32, &[2, 1, 4, 32]));
    scene.agree(&cache.rust.attend(&q.rust, &out.rust).unwrap(), op!(Attend(q, out), kv: cache.c));

    // The cache says these itself.
    let transform = sized!(Stages { hadamard: 64 });
    let twice = [op!(Attend(q, out), k_cache: &k.c), op!(Attend(q, out), k_stages: &transform)];
    for op in twice {
        assert_eq!(unsafe { kvrope_check(device.c, &Op { kv: cache.c, ..op }) }, ERROR_ARGUMENT);
    }
    let unknown = unsafe { kvrope_cache_move(cache.c, &from.c, cache.c, &to.c, 8, OWN_STREAM) };
    assert_eq!(unknown, ERROR_ARGUMENT);
    unsafe { kvrope_cache_free(cache.c) };
}

#[test]
fn a_models_cache_gets_its_remedies() {
    let (scene, shape) = (Scene::new(), [1, 64, 1, 32]);
    let (device, formats) = (&scene.device, formats(c"q4_0").for_model(32, 32).unwrap());
    let layout = sized!(CacheLayout { format: c"q4_0".as_ptr(), shape: shape, for_model: 1 });
    let cache = Both {
        rust: kvrope::Cache::zeros(&device.rust, formats, shape).unwrap(),
        c: made(|out| unsafe { kvrope_cache_allocate(device.c, &layout, out) }),
    };
    let (q, k, v) =
        (scene.floats(&[60, 2, 32]), scene.floats(&[60, 1, 32]), scene.floats(&[60, 1, 32]));
    let rows = scene.indices(&Vec::from_iter(0..60));
    scene.reset_host();

    cache.rust.set_balance(&Balance::measure_tensors(&q.rust, &k.rust).unwrap()).unwrap();
    cache.rust.start_sequence(0, 5).unwrap();
    device.rust.run(&cache.rust.append(&k.rust, &v.rust, &rows.rust).unwrap()).unwrap();
    unsafe {
        assert_eq!(kvrope_cache_balance(cache.c, &rows.c, &k.c), ErrorCode::Shape as i32);
        succeeds(kvrope_cache_balance(cache.c, &q.c, &k.c));
        succeeds(kvrope_cache_start_sequence(cache.c, 0, 5));
        succeeds(kvrope_run(device.c, &op!(AppendKv(k, v, rows), kv: cache.c), OWN_STREAM));
    }
    let out = scene.zeros(F32, &[60, 2, 32]);
    scene.agree(&cache.rust.attend(&q.rust, &out.rust).unwrap(), op!(Attend(q, out), kv: cache.c));
    unsafe { kvrope_cache_free(cache.c) };
}

#[test]
fn a_cache_lies_over_an_engines_tensors() {
    let (scene, name) = (Scene::new(), c"q8_0+hadamard=32/f8e4m3+scale=0.25");
    let (keys, values) = (scene.zeros(Q8_0, &[4, 1, 32]), scene.zeros(F8E4M3, &[4, 1, 32]));
    let over = |name: &CStr, v, out| unsafe {
        kvrope_cache_over(scene.device.c, name.as_ptr(), &keys.c, v, out)
    };
    let cache = Both {
        rust: kvrope::Cache::over(formats(name), keys.rust.clone(), values.rust.clone()).unwrap(),
        c: made(|out| over(name, &raw const values.c, out)),
    };
    let (k, v, rows) = (scene.floats(&[1, 1, 32]), scene.floats(&[1, 1, 32]), scene.indices(&[2]));
    let append = cache.rust.append(&k.rust, &v.rust, &rows.rust).unwrap();
    scene.agree(&append, op!(AppendKv(k, v, rows), kv: cache.c));
    unsafe { kvrope_cache_free(cache.c) };

    let mut unmade = null_mut();
    assert_eq!(over(c"q4_0", null(), &raw mut unmade), ErrorCode::DType as i32);
    assert_eq!(over(c"q3", null(), &raw mut unmade), ErrorCode::UnknownName as i32);
    assert!(unmade.is_null() && last_error().contains("mxfp4"));
}

#[test]
fn a_swap_reads_both_slots_before_it_writes_one() {
    let (scene, mut keys, lists) = (Scene::new(), [1.0_f32, 2.0], [[0_i32, 1], [1, 0]]);
    let k = Tensor { data: keys.as_mut_ptr().cast(), ..dense(F32, &[2, 1, 1]) };
    let [from, to] = [0, 1].map(|n| Tensor { data: lists[n].as_ptr().cast(), ..dense(I32, &[2]) });
    let cache =
        made(|out| unsafe { kvrope_cache_over(scene.device.c, c"f32".as_ptr(), &k, null(), out) });
    unsafe {
        succeeds(kvrope_cache_move(cache, &from, cache, &to, 0, OWN_STREAM));
        kvrope_cache_free(cache);
    }
    assert_eq!(keys, [2.0, 1.0]);
}
