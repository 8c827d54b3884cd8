//! Writing into views, reading them back, and calls that are checked or built elsewhere.

use kvrope::{AppendKv, Checked, Cpy, DType, Device, Error, ErrorCode, Layout, Result, Tensor};

use crate::common;

#[test]
fn a_write_lands_in_the_view_and_nowhere_else() -> Result<()> {
    for device in common::devices() {
        let slots = device.tensor(&[9_i64; 6], &[2, 3])?;
        slots.narrow(0, 1, 1)?.narrow(1, 1, 2)?.write(&[1_i64, 2])?;
        slots.narrow(1, 0, 1)?.enqueue_write(&[3_i64, 4])?;
        assert_eq!(slots.to_vec::<i64>()?, [3, 9, 9, 4, 1, 2], "{device:?}");

        let halves = device.zeros(DType::F16, &[2, 2])?;
        halves.permute(&[1, 0])?.write(&[1.0_f32, 2.0, 3.0, 4.0])?;
        assert_eq!(halves.to_vec::<f32>()?, [1.0, 3.0, 2.0, 4.0], "{device:?}");

        assert_eq!(slots.write(&[0_i64; 5]).unwrap_err().code(), ErrorCode::Shape);
        assert_eq!(slots.write(&[0_i32; 6]).unwrap_err().code(), ErrorCode::DType);
        assert_eq!(slots.to_vec::<i64>()?, [3, 9, 9, 4, 1, 2], "{device:?}");
    }
    Ok(())
}

#[test]
fn enqueued_writes_keep_their_place_among_launches() -> Result<()> {
    // More than CUDA stages at once.
    const LEN: u64 = 20_000;
    for device in common::devices() {
        let (reused, rows) =
            (device.zeros(DType::I32, &[LEN])?, device.zeros(DType::I32, &[8, LEN])?);
        let mut values = vec![0; LEN as usize];
        for row in 0..8 {
            values.fill(row as i32 + 1);
            reused.enqueue_write(&values)?;
            device.run(&Cpy::new(&reused, &rows.narrow(0, row, 1)?))?;
        }
        let expected = (1..=8).flat_map(|value| std::iter::repeat_n(value, LEN as usize));
        assert!(rows.to_vec::<i32>()?.into_iter().eq(expected), "{device:?}");
    }
    Ok(())
}

#[test]
fn reading_a_sparse_view_takes_memory_for_the_view_alone() -> Result<()> {
    for device in common::devices() {
        let token = device.zeros(DType::F16, &[4, 1 << 16, 32])?.narrow(1, 77, 1)?;
        let values = Vec::from_iter((0..128).map(|n| n as f32));
        token.write(&values)?;
        // The first read compiles, which takes memory of its own.
        assert_eq!(token.to_vec::<f32>()?, values, "{device:?}");
        let heap = allocation_counter::measure(|| drop(token.to_vec::<f32>()));
        assert!(heap.bytes_max < 1 << 20, "{device:?} took {} bytes", heap.bytes_max);
    }
    Ok(())
}

/// The views live only in here.
fn store_keys(packed: &Tensor<'static>, cache: &Tensor<'static>) -> Result<Checked<'static>> {
    let device = cache.buffer().device();
    device.check(&AppendKv::new(&packed.narrow(1, 1, 1)?, cache, &device.tensor(&[1], &[1])?))
}

#[test]
fn a_checked_call_outlives_its_views_and_launches_nothing_until_it_is_run() -> Result<()> {
    for device in common::devices() {
        let packed = device.tensor(&[1.0_f32, 2.0, 3.0, 4.0], &[1, 2, 2])?;
        let cache = device.zeros(DType::F32, &[2, 1, 2])?;
        let kernels = device.kernel_count();
        let call = store_keys(&packed, &cache)?;
        assert_eq!((cache.to_vec::<f32>()?, device.kernel_count()), (vec![0.0; 4], kernels));
        device.stream().run(&call)?;
        assert_eq!(cache.to_vec::<f32>()?, [0.0, 0.0, 3.0, 4.0], "{device:?}");

        let other = Device::cpu();
        assert!(matches!(other.run(&call), Err(Error::WrongDevice { .. })));
        let elsewhere = device.prepare(&call)?.run_on(&other.stream(), &call);
        assert!(matches!(elsewhere, Err(Error::WrongDevice { operand: "stream", .. })));
    }
    Ok(())
}

#[test]
fn placeholders_can_be_checked_but_not_run() -> Result<()> {
    for device in common::devices() {
        let tensor =
            |dtype, len| Layout::contiguous(dtype, &[len]).map(|l| device.placeholder_for(l));
        let (src, dst) = (tensor(DType::F32, 64)?, tensor(DType::Q8_0, 64)?);
        let call = device.check(&Cpy::new(&src, &dst))?;
        assert_eq!(device.run(&call).unwrap_err().code(), ErrorCode::Placeholder);
        let refusal = |dst| device.check(&Cpy::new(&src, &dst)).unwrap_err().code();
        assert_eq!(refusal(tensor(DType::Q8_0, 32)?), ErrorCode::Shape);
        assert_eq!(refusal(tensor(DType::U8, 64)?), ErrorCode::DType);
    }
    Ok(())
}

#[test]
fn error_codes_keep_their_numbers() {
    let names = "layout config region dtype shape parameter missing self_overlap overlap \
        overlap_undecided misaligned read_only wrong_device wrong_backend placeholder not_prepared \
        limit out_of_memory unavailable device_lost driver unknown_name conflict row_fault";
    for (number, name) in (1..).zip(names.split(' ')) {
        let code = ErrorCode::ALL.iter().find(|code| code.name() == name);
        assert_eq!(code.map(|&code| code as i32), Some(number), "{name}");
    }
}

#[test]
fn a_scale_and_its_reciprocal_must_both_be_normal() -> Result<()> {
    let layout = Layout::contiguous(DType::F8E4M3, &[2])?;
    for scale in [1e-39, 2e38] {
        assert_eq!(layout.with_scale(scale).unwrap_err().code(), ErrorCode::Layout);
    }
    for device in common::devices() {
        for scale in [f32::MIN_POSITIVE, 1.0 / f32::MIN_POSITIVE] {
            let codes = device.zeros(DType::F8E4M3, &[2])?.with_scale(scale)?;
            device.run(&Cpy::new(&device.tensor(&[0.0, 2.0 * scale], &[2])?, &codes))?;
            assert_eq!(codes.buffer().read(0, 2)?, [0, 0x40], "{device:?}");
        }
    }
    Ok(())
}
