//! Views and the overlap check, against lists of every address.

use std::collections::HashSet;

use kvrope::{Cpy, DType, Device, Error, Layout, LayoutError, Tensor};
use proptest::prelude::*;

use crate::properties::config;

/// Of each element, or of its block, in row-major order.
fn addresses(layout: &Layout) -> Vec<u64> {
    let (mut all, last) = (vec![layout.offset()], layout.shape().len() - 1);
    for (axis, (&size, &stride)) in layout.shape().iter().zip(layout.strides()).enumerate() {
        let per_step = if axis == last { layout.dtype().block_len() } else { 1 };
        all =
            all.iter().flat_map(|&at| (0..size).map(move |n| at + n / per_step * stride)).collect();
    }
    all
}

fn bytes(layout: &Layout) -> Vec<u64> {
    let starts = addresses(layout).into_iter().step_by(layout.dtype().block_len() as usize);
    starts.flat_map(|start| start..start + layout.dtype().block_bytes()).collect()
}

/// Strides so short that views often collide, and so varied that they often just miss.
fn layout(shape: Vec<u64>) -> impl Strategy<Value = Layout> {
    let mut dtypes = vec![DType::F32, DType::F16, DType::F8E4M3];
    dtypes.extend((shape[shape.len() - 1] == 32).then_some(DType::Q4_0));
    let strides = prop::collection::vec(prop_oneof![0..6_u64, 0..40_u64, 0..200_u64], shape.len());
    (prop::sample::select(dtypes), strides, 0..60_u64).prop_map(move |(dtype, steps, offset)| {
        let unit = if dtype == DType::Q4_0 { 2 } else { dtype.block_bytes() };
        let mut strides: Vec<u64> = steps.iter().map(|step| step * unit).collect();
        if dtype == DType::Q4_0 {
            strides[shape.len() - 1] = dtype.block_bytes();
        }
        Layout::strided(dtype, &shape, &strides, offset * unit).unwrap()
    })
}

fn shape() -> impl Strategy<Value = Vec<u64>> {
    let last = prop_oneof![4 => 1..5_u64, 1 => Just(32)];
    (prop::collection::vec(1..5_u64, 0..4), last)
        .prop_map(|(outer, last)| [outer, vec![last]].concat())
}

proptest! {
    #![proptest_config(config(4000))]

    #[test]
    fn the_overlap_check_agrees_with_brute_force(
        (src, dst) in shape().prop_flat_map(|shape| (layout(shape.clone()), layout(shape))),
    ) {
        let written: HashSet<u64> = bytes(&dst).into_iter().collect();
        let in_place = src.dtype() == dst.dtype() && addresses(&src) == addresses(&dst);
        let overlaps = !in_place && bytes(&src).iter().any(|byte| written.contains(byte));
        let overlaps_itself = written.len() < bytes(&dst).len();

        let cpu = Device::cpu();
        let buffer = cpu.placeholder_for(Layout::contiguous(DType::U8, &[1 << 20]).unwrap()).buffer().clone();
        let [src, dst] = [src, dst].map(|layout| Tensor::new(buffer.clone(), layout).unwrap());
        match cpu.prepare(&Cpy::new(&src, &dst)) {
            Ok(_) => prop_assert!(!overlaps && !overlaps_itself),
            Err(Error::SelfOverlap { .. }) => prop_assert!(overlaps_itself),
            Err(Error::Overlap { .. }) => prop_assert!(overlaps),
            Err(other) => prop_assert!(false, "{other}"),
        }
    }

    #[test]
    fn a_view_ends_with_its_last_byte(layout in shape().prop_flat_map(layout)) {
        prop_assert_eq!(Some(layout.required_bytes() - 1), bytes(&layout).into_iter().max());
        let in_order = bytes(&layout).windows(2).all(|pair| pair[0] + 1 == pair[1]);
        prop_assert_eq!(layout.is_contiguous(), in_order);
    }

    #[test]
    fn narrowing_keeps_the_chosen_elements(
        layout in shape().prop_flat_map(layout), axis in 0..4_usize, start in 0..4_u64, len in 0..4_u64,
    ) {
        let (shape, block) = (layout.shape(), layout.dtype().block_len());
        let fits = shape.get(axis).is_some_and(|&size| start + len <= size)
            && (axis + 1 < shape.len() || start % block + len % block == 0);
        let narrowed = layout.narrow(axis, start, len);
        prop_assert_eq!(narrowed.is_ok(), fits);
        if let Ok(narrowed) = narrowed {
            let inner: u64 = shape[axis + 1..].iter().product();
            let kept = (0..).zip(addresses(&layout))
                .filter(|(n, _)| (start..start + len).contains(&(n / inner % shape[axis])));
            prop_assert_eq!(addresses(&narrowed), kept.map(|(_, at)| at).collect::<Vec<_>>());
        }
    }

    #[test]
    fn reshaping_works_exactly_where_strides_can_express_it(
        (shape, other) in shape().prop_flat_map(|shape| (Just(shape.clone()), Just(shape).prop_shuffle())),
        gaps in prop::collection::vec(prop_oneof![3 => Just(0_u64), 1 => Just(1)], 4),
        merge in any::<bool>(),
    ) {
        let padded: Vec<u64> = shape.iter().zip(&gaps).map(|(size, gap)| size + gap).collect();
        let whole = Layout::contiguous(DType::F16, &padded).unwrap();
        let layout = Layout::strided(DType::F16, &shape, whole.strides(), 6).unwrap();
        let other = if merge { vec![other[0], other[1..].iter().product()] } else { other };
        // The only strides that could work are the distances to each axis's second entry.
        let all = addresses(&layout);
        let second = |axis: usize| all.get(other[axis + 1..].iter().product::<u64>() as usize);
        let strides: Vec<u64> = (0..other.len()).map(|axis| second(axis).map_or(0, |at| at - 6)).collect();
        let is_possible = addresses(&Layout::strided(DType::F16, &other, &strides, 6).unwrap()) == all;
        prop_assert_eq!(layout.reshape(&other).ok().map(|view| addresses(&view)), is_possible.then_some(all));
    }
}

#[test]
fn permuting_moves_sizes_with_their_strides() {
    let layout = Layout::contiguous(DType::Q8_0, &[2, 3, 64]).unwrap();
    let swapped = layout.permute(&[1, 0, 2]).unwrap();
    assert_eq!((swapped.shape(), swapped.strides()), (&[3, 2, 64][..], &[68, 204, 34][..]));
    for order in [&[0, 2, 1][..], &[0, 0, 2], &[1, 0], &[0, 1, 3]] {
        let error = layout.permute(order).unwrap_err();
        assert!(matches!(error, Error::Layout(LayoutError::Permute { .. })), "{error}");
    }
}

#[test]
fn ggml_lists_go_innermost_first() {
    let layout = Layout::from_ggml(DType::Q4_0, &[64, 5, 3], &[18, 36, 200], 10).unwrap();
    assert_eq!(layout, Layout::strided(DType::Q4_0, &[3, 5, 64], &[200, 36, 18], 10).unwrap());
}

#[test]
fn an_empty_view_is_valid_wherever_it_points() {
    let cpu = Device::cpu();
    let layout = Layout::strided(DType::F32, &[u64::MAX, 0], &[u64::MAX, 3], u64::MAX).unwrap();
    let empty = Tensor::new(cpu.allocate(0).unwrap(), layout).unwrap();
    cpu.run(&Cpy::new(&empty, &empty)).unwrap();
    assert_eq!(empty.to_vec::<f32>().unwrap().len(), 0);
}

#[test]
fn interleaved_views_of_a_huge_buffer_are_told_apart() {
    let cpu = Device::cpu();
    let pages = Layout::contiguous(DType::F16, &[1 << 24, 2, 16, 1024]).unwrap();
    let pages = cpu.placeholder_for(pages);
    let [k, v] = [0, 1].map(|half| pages.narrow(1, half, 1).unwrap());
    cpu.prepare(&Cpy::new(&k, &v)).unwrap();
    let [early, late] = [0, 1].map(|start| k.narrow(3, start, 1023).unwrap());
    assert!(matches!(cpu.prepare(&Cpy::new(&early, &late)), Err(Error::Overlap { .. })));
}
