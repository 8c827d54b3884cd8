//! However a call is cut, each element is covered once and each address lies in its binding.
//!
//! Shaders run without bounds checks, so these properties are what makes them safe.

use fastrand::Rng;
use proptest::test_runner::Config as ProptestConfig;

use super::replay::Replay;
use super::trips::Trips;
use crate::DType::{self, *};
use crate::op::{Move, Op, Role, Validate};
use crate::plan::wgsl::{Limits, kernels_to_prepare, plan, plan_counted};
use crate::*;

/// Makes tensors of any layout. No two have an address in common, even in different buffers.
struct Maker {
    rng: Rng,
    device: Device,
    arena: Buffer<'static>,
    end: u64,
    limits: Limits,
}

impl Maker {
    fn new(seed: u64) -> Self {
        let (mut rng, device) = (Rng::with_seed(seed), Device::reference());
        let limits = Limits {
            binding_bytes: 1 << rng.u32(9..14),
            binding_alignment: 16 << rng.u32(..4),
            storage_bindings: rng.usize(6..12),
            uniform_bytes: 1 << 14,
            groups_per_axis: rng.choice([2, 7, 65_535, 65_535]).unwrap(),
            deep_elements: 1 << rng.u32(6..14),
            ..Limits::WEBGPU
        };
        Self { rng, arena: device.placeholder(1 << 40), device, end: 0, limits }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn float(&mut self) -> DType {
        self.pick(&[F32, F16])
    }

    /// Picks a cache type for rows of `width`.
    fn dtype(&mut self, width: u64) -> DType {
        self.pick(&[F32, F16, F8E4M3, Q4_0, Q8_0][..if width.is_multiple_of(32) { 5 } else { 3 }])
    }

    fn tensor(&mut self, dtype: DType, shape: &[u64]) -> Tensor<'static> {
        let mut order = Vec::from_iter((0..shape.len()).rev());
        let fixed = self.pick(&[0, 1, 1, shape.len()]).max(dtype.is_block().into());
        self.rng.shuffle(&mut order[fixed..]);
        let (mut strides, mut stride) = (vec![0; shape.len()], dtype.block_bytes());
        for axis in order {
            let steps =
                if axis + 1 == shape.len() { dtype.blocks(shape[axis]) } else { shape[axis] };
            strides[axis] = stride;
            stride = stride * steps.max(1) + dtype.alignment() * self.pick(&[0, 0, 0, 0, 1, 8]);
        }
        let offset = self.end.next_multiple_of(16) + dtype.alignment() * self.pick(&[0, 0, 0, 1]);
        self.end = offset + stride;
        let buffer =
            if self.rng.bool() { self.arena.clone() } else { self.device.placeholder(1 << 40) };
        Tensor::new(buffer, Layout::strided(dtype, shape, &strides, offset).unwrap()).unwrap()
    }

    fn indices(&mut self, shape: &[u64]) -> Tensor<'static> {
        let dtype = self.pick(&[I32, I64]);
        self.tensor(dtype, shape)
    }

    fn floats(&mut self, shape: &[u64]) -> Tensor<'static> {
        let dtype = self.float();
        self.tensor(dtype, shape)
    }

    fn encoded(&mut self, shape: &[u64]) -> Tensor<'static> {
        let dtype = self.dtype(shape[shape.len() - 1]);
        self.tensor(dtype, shape)
    }

    /// Makes any side of a lane, which can have scales or runs.
    fn scaled(&mut self, shape: &[u64]) -> Tensor<'static> {
        let &[ref outer @ .., heads, size] = shape else { unreachable!() };
        let dtype = self.pick(&[I8, F8E4M3, E2M1][..if size.is_multiple_of(32) { 3 } else { 2 }]);
        match self.rng.u32(..6) {
            0 => {
                let count = self.pick(&[1, heads]);
                let scales = self.tensor(F32, &[count]);
                self.tensor(dtype, shape).with_static_scales(&scales).unwrap()
            }
            1 | 2 => {
                let (groups, kind) = (self.pick(&[1, (size / 16).max(1)]), self.pick(&[F32, U8]));
                let scales = self.tensor(kind, &[outer, &[heads, groups]].concat());
                self.tensor(dtype, shape).with_dynamic_scales(&scales).unwrap()
            }
            3 => {
                // Each run of f16s lies where an element of this wider tensor would.
                let wider = self.tensor(F32, &[outer, &[heads, size / 2]].concat());
                let (strides, offset) = (wider.layout().strides(), wider.layout().offset());
                let layout = Layout::in_runs(F16, shape, strides, offset, 2).unwrap();
                Tensor::new(wider.buffer().clone(), layout).unwrap()
            }
            _ => self.encoded(shape),
        }
    }

    /// Picks the batches, tokens, heads and head size of a call, and the pages and page size of a cache.
    fn sizes(&mut self) -> [u64; 6] {
        let [batches, tokens, heads] = [1..3, 1..14, 1..5].map(|sizes| self.rng.u64(sizes));
        [batches, tokens, heads, self.pick(&[6, 16, 32, 64]), self.rng.u64(..7), self.rng.u64(1..6)]
    }

    fn rope(&self, size: u64) -> RopeTable {
        self.device.rope(&Rope::new(RopeMode::Neox, size as u32, 1e4)).unwrap()
    }

    /// Plans `op` directly, prepared, and counted, and compares each with what it should do.
    fn check<'m>(&mut self, op: &impl Validate<'m>) {
        let (mut call, limits) = (op.validate(&self.device).unwrap(), self.limits);
        // It lies past the arena, so that no other tensor has its addresses.
        let scratch =
            self.device.placeholder_for(Layout::strided(U8, &[1 << 30], &[1], 1 << 40).unwrap());
        call.op.place_scratch(scratch.address());
        call.memory.tensors[Role::Scratch as usize] = Some(&scratch);
        let compare = |op: &Op, found: Trips| {
            let expected = Trips::of(op);
            assert!(found.sorted() == expected.sorted(), "{op:#?} on {limits:?}");
            let in_order = matches!(op, Op::Move(Move { in_order: true, .. }));
            assert!(!in_order || found.origins() == expected.origins(), "{op:#?} on {limits:?}");
        };
        let prepared = self.rng.bool().then(|| kernels_to_prepare(&call, &limits).unwrap());
        let dispatches = match plan(&call, &limits, prepared.as_deref()) {
            // A head or a block can't be cut, and its strides can spread it over more than a binding.
            Err(Error::Limit { what, .. })
                if what.contains("one head or block") && !is_cuttable(&call.op) =>
            {
                return;
            }
            // Scales and angles in buffers of their own can give one lane more than these.
            Err(Error::Limit { what, requested, limit })
                if what.contains("storage buffers") && requested > limit.max(6) =>
            {
                return;
            }
            planned => planned.unwrap(),
        };
        let mut found = Trips::default();
        dispatches
            .iter()
            .for_each(|dispatch| Replay::run(dispatch, dispatch.grid, &limits, &mut found));
        compare(&call.op, found);

        let Some(tokens) = call.op.tokens().map(|most| self.rng.u64(..=most)) else { return };
        let Some(counted) = plan_counted(&call, &limits, self.rng.bool()).unwrap() else {
            // Only tight limits, or a scatter of several batches, keep a call from counting.
            let is_batched =
                matches!(&call.op, Op::SetRows { src, .. } if src.shape[..2] != [1, 1]);
            let with_room = plan_counted(&call, &Limits::WEBGPU, false).unwrap();
            return assert!(is_batched || with_room.is_some(), "{:#?}", call.op);
        };
        let (mut found, fewer) = (Trips::default(), call.op.with_tokens(tokens));
        for (dispatch, growth) in &counted {
            let grid = growth.grid(tokens);
            grid.into_iter().for_each(|grid| Replay::run(dispatch, grid, &limits, &mut found));
        }
        compare(&fewer, found);
    }
}

/// Says whether `op` can be cut down to single elements or dense blocks.
fn is_cuttable(op: &Op) -> bool {
    match op {
        Op::Cpy { src, dst } | Op::SetRows { src, dst, .. } => {
            src.dtype == dst.dtype || !(src.dtype.is_block() || dst.dtype.is_block())
        }
        Op::Heads(heads) => {
            heads.rotation.is_none()
                && !heads.lanes.iter().any(|lane| {
                    lane.needs_whole_heads()
                        || lane.outputs().chain([&lane.src]).any(|side| side.dtype.is_block())
                })
        }
        _ => true,
    }
}

proptest::proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..ProptestConfig::with_cases(96) })]

    #[test]
    fn a_copy_between_any_shapes(seed: u64) {
        let mut make = Maker::new(seed);
        let mut sizes = [make.pick(&[1, 3, 4]), make.pick(&[5, 8, 12]), make.pick(&[7, 20, 32, 96])];
        let src = make.encoded(&sizes);
        if make.rng.bool() {
            make.rng.shuffle(&mut sizes);
        }
        let dst = match src.dtype() {
            F32 | F16 => make.encoded(&sizes),
            own if make.rng.bool() && sizes[2].is_multiple_of(32) => make.tensor(own, &sizes),
            _ => make.floats(&sizes),
        };
        make.check(&Cpy::new(&src, &dst));
    }

    #[test]
    fn a_scatter_of_rows(seed: u64) {
        let mut make = Maker::new(seed);
        let [outer, tokens, _, width, pages, page_size] = make.sizes();
        let (inner, shared) = (make.pick(&[1, 1, 2, 4]), make.pick(&[1, 2]));
        let src = make.floats(&[outer, inner, tokens, width]);
        let rows = make.indices(&[outer, inner.min(shared), tokens]);
        let dst = make.encoded(&[outer, inner, pages * page_size, width]);
        make.check(&SetRows::new(&src, &rows, &dst));
    }

    #[test]
    fn a_rotation_into_each_batch(seed: u64) {
        let mut make = Maker::new(seed);
        let [batches, tokens, heads, size, pages, page_size] = make.sizes();
        let src = make.floats(&[batches, tokens, heads, size]);
        let (positions, rows) = (make.indices(&[tokens]), make.indices(&[batches, tokens]));
        let (dst, rope) = (make.encoded(&[batches, pages * page_size, heads, size]), make.rope(size));
        make.check(&RopeSetRows::new(&src, &positions, &rows, &dst, &rope));
    }

    #[test]
    fn a_layer(seed: u64) {
        let mut make = Maker::new(seed);
        let [batches, tokens, heads, size, pages, page_size] = make.sizes();
        let [q, k, v] = [2 * heads, heads, heads].map(|heads| make.floats(&[batches, tokens, heads, size]));
        let [positions, rows] = [(); 2].map(|()| make.indices(&[batches, tokens]));
        let k_cache = make.encoded(&[pages, page_size, heads, size]);
        let (v_cache, rope) = (make.encoded(&[pages * page_size, heads, size]), make.rope(size));
        let layer = AppendKv::new(&k, &k_cache, &rows).rope(&positions, &rope);
        make.check(&layer.queries(&q, &q).values(&v, &v_cache).keys_out(&k));
    }

    #[test]
    fn a_layer_with_scales_and_angles(seed: u64) {
        let mut make = Maker::new(seed);
        let [batches, tokens, heads, size, pages, page_size] = make.sizes();
        let [q, k, v] = [(); 3].map(|()| make.floats(&[batches, tokens, heads, size]));
        let q_copy = make.scaled(q.shape());
        let (indexed, angles) = (make.rng.u64(..=tokens), make.rng.u64(1..40));
        let [positions, rows] = [tokens, indexed].map(|tokens| make.indices(&[batches, tokens]));
        let [k_cache, v_cache] = [(); 2].map(|()| make.scaled(&[pages, page_size, heads, size]));
        let (rope, cos_sin) = (make.rope(size), make.floats(&[angles, size]));
        let layer = AppendKv::new(&k, &k_cache, &rows).rope(&positions, &rope).allow_fewer_rows(true);
        let layer = layer.queries(&q, &q).queries_copy(&q_copy).values(&v, &v_cache).keys_out(&k);
        let layer = layer.value_stages(Stages::new().scale_by_position(0.1, 8, 0));
        let layer = make.pick(&[layer, layer.cos_sin(&cos_sin)]);
        make.check(&layer);
    }

    #[test]
    fn a_read(seed: u64) {
        let mut make = Maker::new(seed);
        let [batches, tokens, heads, size, pages, page_size] = make.sizes();
        let [k_cache, v_cache] = [(); 2].map(|()| make.scaled(&[pages, page_size, heads, size]));
        let [k, v] = [(); 2].map(|()| make.scaled(&[batches, tokens, heads, size]));
        let ([indices, deltas], rope) = ([(); 2].map(|()| make.indices(&[batches, tokens])), make.rope(size));
        let read = make.pick(&[ReadKv::by_rows, ReadKv::by_pages])(&k_cache, &indices, &k).values(&v_cache, &v);
        let read = make.pick(&[read, read, read.rope(&deltas, &rope)]);
        make.check(&read);
    }

    #[test]
    fn a_move(seed: u64) {
        let mut make = Maker::new(seed);
        let [_, pairs, heads, size, pages, page_size] = make.sizes();
        let src = make.encoded(&[pages, page_size, heads, size]);
        let dst = if make.rng.bool() { src.clone() } else { make.tensor(src.dtype(), &[3, page_size, heads, size]) };
        let [from, to] = [(); 2].map(|()| make.indices(&[pairs]));
        let moves = make.pick(&[MoveKv::slots, MoveKv::pages])(&src, &from, &dst, &to);
        let in_order = make.rng.bool();
        make.check(&moves.in_order(in_order));
    }

    #[test]
    fn a_move_with_scales(seed: u64) {
        let mut make = Maker::new(seed);
        let [_, pairs, heads, size, pages, page_size] = make.sizes();
        let scales = make.tensor(U8, &[pages, page_size, heads, (size / 16).max(1)]);
        let cache = make.tensor(I8, &[pages, page_size, heads, size]).with_dynamic_scales(&scales).unwrap();
        let [from, to] = [(); 2].map(|()| make.indices(&[pairs]));
        let moves = make.pick(&[MoveKv::slots, MoveKv::pages])(&cache, &from, &cache, &to);
        let in_order = make.rng.bool();
        make.check(&moves.in_order(in_order));
    }

    #[test]
    fn a_shift(seed: u64) {
        let mut make = Maker::new(seed);
        let [_, listed, heads, size, pages, page_size] = make.sizes();
        let (cache, rope) = (make.scaled(&[pages, page_size, heads, size]), make.rope(size));
        let [rows, deltas, all] = [listed, listed, pages * page_size].map(|len| make.indices(&[len]));
        make.check(&Shift::new(&cache, &deltas, &rope).rows(&rows));
        make.check(&Shift::new(&cache, &all, &rope));
    }
}

/// Plans on WebGPU's default limits.
fn dispatches<'m>(device: &Device, op: &impl Validate<'m>) -> Result<usize> {
    Ok(plan(&op.validate(device)?, &Limits::WEBGPU, None)?.len())
}

fn placeholder(
    device: &Device,
    dtype: DType,
    shape: &[u64],
    strides: &[u64],
) -> Result<Tensor<'static>> {
    let layout = Layout::strided(dtype, shape, strides, 0)?;
    Tensor::new(device.placeholder(layout.required_bytes()), layout)
}

#[test]
fn a_copy_whose_axes_do_not_nest_takes_a_few_dispatches() -> Result<()> {
    let device = Device::reference();
    let transposed = placeholder(&device, F16, &[34_000, 2001], &[2, 68_000])?;
    let window = placeholder(&device, F16, &[2001, 34_000], &[68_200, 2])?;
    let columns = placeholder(&device, F16, &[2001, 34_000], &[2, 4002])?;
    for (src, dst) in [(&transposed, &window), (&window, &transposed), (&transposed, &columns)] {
        let count = dispatches(&device, &Cpy::new(src, dst))?;
        assert!((2..=4).contains(&count), "{count}");
    }
    Ok(())
}

#[test]
fn a_scatter_takes_a_dispatch_for_each_pair_of_windows() -> Result<()> {
    // A binding holds 2¹⁵ of these rows.
    let device = Device::reference();
    let matrix = |windows: u64| placeholder(&device, F32, &[windows << 15, 1024], &[4096, 4]);
    let rows = placeholder(&device, I32, &[3 << 15], &[4])?;
    assert_eq!(dispatches(&device, &SetRows::new(&matrix(3)?, &rows, &matrix(5)?))?, 3 * 5);
    Ok(())
}

#[test]
fn a_call_of_endless_dispatches_is_refused() -> Result<()> {
    let device = Device::reference();
    let src = placeholder(&device, F32, &[1 << 48, 1], &[0, 4])?;
    let rows = placeholder(&device, I32, &[1 << 48], &[0])?;
    let refusal = dispatches(
        &device,
        &SetRows::new(&src, &rows, &placeholder(&device, F32, &[4, 1], &[4, 4])?),
    );
    assert!(matches!(refusal, Err(Error::Limit { limit: 16_384, .. })), "{refusal:?}");
    Ok(())
}
