//! Attention, with every optional field, does what the Rust API does.

use kvrope::Attend;
use kvrope::DType::F32;
use kvrope_c::*;

use crate::operations::op;
use crate::scene::{Scene, kind, sized};

#[test]
fn every_way_to_find_entries_arrives() {
    let scene = Scene::new();
    let (q, out) = (scene.floats(&[1, 2, 4, 8]), scene.zeros(F32, &[1, 2, 4, 8]));
    let [k_cache, v_cache] = [(); 2].map(|()| scene.floats(&[1, 6, 2, 8]));
    let dense = Attend::new(&q.rust, &k_cache.rust, &v_cache.rust, &out.rust);
    scene.agree(&dense, op!(Attend(q, k_cache, v_cache, out)));
    let rows = scene.indices(&[5, 0, 2]);
    scene.agree(&dense.rows(&rows.rust), op!(Attend(q, k_cache, v_cache, out, rows)));
    let pages = scene.indices(&[-1, 0]);
    scene.agree(&dense.pages(&pages.rust), op!(Attend(q, k_cache, v_cache, out, pages)));
}

#[test]
fn every_option_arrives() {
    let scene = Scene::new();
    let (q, out) = (scene.floats(&[1, 2, 4, 8]), scene.zeros(F32, &[1, 2, 4, 8]));
    let [k_cache, v_cache] = [(); 2].map(|()| scene.floats(&[1, 9, 2, 8]));
    let (mask, sinks) = (scene.floats(&[1, 2, 1, 9]), scene.floats(&[4]));
    let (lengths, starts, lse) =
        (scene.indices(&[8]), scene.indices(&[3]), scene.zeros(F32, &[1, 2, 4]));
    let [k_stages, v_stages] = [4, 8].map(|n| sized!(Stages { hadamard: n }));
    // The narrow window hides more than `starts`, and the wide one less.
    for window in [3, 5] {
        scene.agree(
            &Attend::new(&q.rust, &k_cache.rust, &v_cache.rust, &out.rust)
                .lengths(&lengths.rust)
                .window(window)
                .starts(&starts.rust)
                .mask(&mask.rust)
                .sinks(&sinks.rust)
                .lse(&lse.rust)
                .scale(0.75)
                .soft_cap(1.5)
                .key_hadamard(4)
                .value_hadamard(8),
            op!(
                Attend(q, k_cache, v_cache, out, lengths, starts, mask, sinks, lse),
                window: window, scale: 0.75, soft_cap: 1.5,
                k_stages: &k_stages, v_stages: &v_stages,
            ),
        );
    }
}
