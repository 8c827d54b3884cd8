//! Prepare once, run many times.

use kvrope::{
    AppendKv, Cpy, DType, Device, Error, Fallback, Layout, Rope, RopeMode, RopeTable, Stages,
    Tensor,
};

use crate::{common, wave};

const MOST_TOKENS: u64 = 300;
const SLOTS: [u64; 3] = [MOST_TOKENS, 2, 64];

/// An engine's memory for one layer, of which each call takes some tokens.
struct Layer {
    qkv: Tensor<'static>,
    indices: Tensor<'static>,
    caches: [Tensor<'static>; 2],
}

impl Layer {
    /// `skew` elements of offset make the inputs less aligned.
    fn new(device: &Device, skew: u64) -> kvrope::Result<Self> {
        let (shape, len) = ([MOST_TOKENS, 8, 64], MOST_TOKENS * 8 * 64);
        let values = device.tensor(&wave((skew + len) as usize), &[skew + len])?;
        Ok(Self {
            qkv: values.narrow(0, skew, len)?.reshape(&shape)?,
            indices: device.tensor(&Vec::from_iter((0..MOST_TOKENS as i32).rev()), &shape[..1])?,
            caches: [device.zeros(DType::F32, &SLOTS)?, device.zeros(DType::Q8_0, &SLOTS)?],
        })
    }

    fn with_op<T>(
        &self,
        (first, tokens): (u64, u64),
        rope: &RopeTable,
        body: impl FnOnce(&AppendKv<'_, 'static>) -> kvrope::Result<T>,
    ) -> kvrope::Result<T> {
        let (qkv, at) =
            (self.qkv.narrow(0, first, tokens)?, self.indices.narrow(0, first, tokens)?);
        let (q, k, v) = (qkv.narrow(1, 0, 4)?, qkv.narrow(1, 4, 2)?, qkv.narrow(1, 6, 2)?);
        let op = AppendKv::new(&k, &self.caches[0], &at).rope(&at, rope);
        body(&op.queries(&q, &q).values(&v, &self.caches[1]))
    }

    fn contents(&self) -> Vec<f32> {
        self.caches.iter().chain([&self.qkv]).flat_map(|t| t.to_vec::<f32>().unwrap()).collect()
    }
}

/// Prepares for one token, and then runs other counts, offsets, alignments and tables.
fn decode(device: &Device) -> kvrope::Result<Vec<f32>> {
    let short = Rope::new(RopeMode::Neox, 64, 1e4);
    let long = short.clone().freq_factors([3.0; 32]).attn_factor(1.2);
    let other_pairs = Rope::new(RopeMode::Normal, 20, 1e4).offset(6);
    let tables = [device.rope(&short)?, device.rope(&long)?, device.rope(&other_pairs)?];
    let layers = [Layer::new(device, 0)?, Layer::new(device, 1)?];
    let prepared = layers[0].with_op((0, 1), &tables[0], |op| device.prepare(op))?;
    let compiled = device.kernel_count();
    for layer in &layers {
        let calls = [(0, 1), (1, 2), (3, 0), (3, 270), (273, 20), (293, 7)];
        for (n, tokens) in calls.into_iter().enumerate() {
            layer.with_op(tokens, &tables[n % 3], |op| match n % 2 {
                0 => prepared.run(op),
                _ => prepared.bind(op)?.launch(),
            })?;
        }
    }
    assert_eq!(device.kernel_count(), compiled, "{device:?} compiled after `prepare`");
    Ok(layers.iter().flat_map(Layer::contents).collect())
}

#[test]
fn token_counts_offsets_and_tables_compile_nothing() -> kvrope::Result<()> {
    let expected = decode(&Device::reference())?;
    for device in common::devices() {
        let errors = expected.iter().zip(decode(&device)?).map(|(a, b)| (a - b).abs());
        assert_eq!(errors.filter(|error| *error <= 5e-6).count(), expected.len(), "{device:?}");
    }
    Ok(())
}

#[test]
fn a_call_says_when_it_gets_a_general_kernel() -> kvrope::Result<()> {
    for device in common::devices() {
        let (layer, whole) = (Layer::new(&device, 0)?, Rope::new(RopeMode::Neox, 64, 1e4));
        let adjacent = device.rope(&Rope::new(RopeMode::Normal, 32, 1e4))?;
        let whole = device.rope(&whole)?;
        let prepared = layer.with_op((0, 1), &whole, |op| device.prepare(op))?;
        let answers = |table| {
            layer.with_op((0, 9), table, |op| {
                Ok([prepared.fallback(op)?, prepared.bind(op)?.fallback()?])
            })
        };
        assert_eq!(answers(&whole)?, [None; 2], "{device:?}");
        let expected = (!common::is_on_host(&device)).then_some(Fallback::Unprepared);
        assert_eq!(answers(&adjacent)?, [expected; 2], "{device:?}");
    }
    Ok(())
}

#[test]
fn placeholders_can_be_prepared_but_not_run() -> kvrope::Result<()> {
    for device in common::devices() {
        let placeholder = |dtype| {
            Layout::contiguous(dtype, &[8, 64]).map(|layout| device.placeholder_for(layout))
        };
        let (src, dst) = (placeholder(DType::F32)?, placeholder(DType::I32)?);
        let prepared = device.prepare(&Cpy::new(&src, &dst))?;
        let compiled = device.kernel_count();
        for error in [prepared.run(&Cpy::new(&src, &dst)), device.run(&Cpy::new(&src, &dst))] {
            assert!(matches!(error, Err(Error::Placeholder { operand: "src", .. })), "{error:?}");
        }
        let src = device.tensor(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3])?.permute(&[1, 0])?;
        let dst = device.zeros(DType::I32, &[3, 2])?;
        prepared.run(&Cpy::new(&src, &dst))?;
        assert_eq!((dst.to_vec()?, device.kernel_count()), (vec![1, 4, 2, 5, 3, 6], compiled));
        let error = prepared.run(&Cpy::new(&dst, &src)).unwrap_err();
        assert!(matches!(error, Error::NotPrepared { .. }) && error.to_string().contains("`src`"));
    }
    Ok(())
}

/// Llama 4's layers with and without RoPE have the same operands, and both need whole heads.
#[test]
fn a_call_prepared_without_a_rotation_is_refused_with_one() -> kvrope::Result<()> {
    let cpu = Device::cpu();
    let (k, at) = (cpu.zeros(DType::F32, &[1, 1, 8])?, cpu.zeros(DType::I32, &[1])?);
    let stages = Stages::new().norm(1e-6).scale_by_position(0.1, 8192, 1);
    let unrotated = AppendKv::uncached(&k).keys_out(&k).key_stages(stages).positions(&at);
    let rope = cpu.rope(&Rope::new(RopeMode::Neox, 8, 1e4))?;
    let error = cpu.prepare(&unrotated)?.run(&unrotated.rope(&at, &rope));
    assert!(matches!(error, Err(Error::NotPrepared { .. })), "{error:?}");
    Ok(())
}

#[test]
fn scales_may_change_unless_a_conversion_becomes_a_copy() -> kvrope::Result<()> {
    let cpu = Device::reference();
    let (src, dst) = (cpu.zeros(DType::F8E4M3, &[1])?, cpu.zeros(DType::F8E4M3, &[1])?);
    src.buffer().write(0, &[0x38_u8])?;
    let prepared = cpu.prepare(&Cpy::new(&src.with_scale(2.0)?, &dst))?;
    prepared.run(&Cpy::new(&src.with_scale(4.0)?, &dst))?;
    assert_eq!(dst.to_vec::<f32>()?, [4.0]);
    let error = prepared.run(&Cpy::new(&src, &dst)).unwrap_err();
    assert!(matches!(error, Error::NotPrepared { .. }) && error.to_string().contains("one scale"));
    Ok(())
}

#[test]
fn a_bound_call_keeps_its_operands_and_sees_their_latest_values() -> kvrope::Result<()> {
    for device in common::devices() {
        let (slot, cache) =
            (device.zeros(DType::I32, &[1])?, device.zeros(DType::F32, &[3, 1, 1])?);
        let bound = {
            let k = device.tensor(&[5.0_f32], &[1, 1, 1])?;
            let op = AppendKv::new(&k, &cache, &slot);
            device.prepare(&op)?.bind(&op)?
        };
        bound.launch()?;
        slot.buffer().write(0, &[2])?;
        bound.launch()?;
        assert_eq!(cache.to_vec::<f32>()?, [5.0, 0.0, 5.0], "{device:?}");
    }
    Ok(())
}
