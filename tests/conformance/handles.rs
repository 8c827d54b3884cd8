//! Devices, buffers and borrowed memory.

use kvrope::{
    ApplyRope, Bound, Buffer, Cpy, DType, Device, Error, Layout, Prepared, Rope, RopeMode,
    RopeTable, SetRows, Tensor,
};

use crate::common;

const _: () = {
    const fn is_shared<T: Send + Sync>() {}
    is_shared::<(Device, Buffer<'_>, Tensor<'_>, RopeTable, Prepared, Bound<'_>, Error)>();
};

fn view<'m>(buffer: Buffer<'m>, dtype: DType, shape: &[u64]) -> Tensor<'m> {
    Tensor::new(buffer, Layout::contiguous(dtype, shape).unwrap()).unwrap()
}

#[test]
fn the_cpu_works_on_borrowed_slices() -> kvrope::Result<()> {
    let (cpu, keys, mut cache) = (Device::cpu(), [1.0_f32, -2.0], [7_u16; 6]);
    {
        let src = view(cpu.borrow(&keys)?, DType::F32, &[1, 2]);
        let rows = view(cpu.borrow(&[1_i64])?, DType::I64, &[1]);
        let dst = view(cpu.borrow_mut(&mut cache)?, DType::F16, &[3, 2]);
        cpu.run(&SetRows::new(&src, &rows, &dst))?;
        let backwards = cpu.run(&Cpy::new(&dst.narrow(0, 0, 1)?, &src));
        assert!(matches!(backwards, Err(Error::ReadOnly { operand: "dst", .. })));
        assert!(matches!(src.buffer().write(0, &[0_u8]), Err(Error::ReadOnly { .. })));
    }
    assert_eq!(cache, [7, 7, 0x3c00, 0xc000, 7, 7]);
    Ok(())
}

#[test]
fn only_the_cpu_borrows() {
    for device in common::devices() {
        let is_refused = matches!(device.borrow(&[0_u8]), Err(Error::WrongBackend { .. }));
        assert_eq!(is_refused, !common::is_on_host(&device), "{device:?}");
    }
}

#[test]
fn operands_of_another_device_are_refused() -> kvrope::Result<()> {
    let rope = Rope::new(RopeMode::Neox, 2, 1e4);
    for device in common::devices() {
        for other in [Device::open(device.backend())?, Device::cpu()] {
            let (own, foreign) =
                (device.zeros(DType::F32, &[1, 1, 2])?, other.zeros(DType::F32, &[2])?);
            let error = device.run(&Cpy::new(&own, &foreign));
            assert!(matches!(error, Err(Error::WrongDevice { operand: "dst", .. })), "{error:?}");
            let positions = device.zeros(DType::I32, &[1])?;
            let error = device.run(&ApplyRope::new(&own, &positions, &own, &other.rope(&rope)?));
            assert!(matches!(error, Err(Error::WrongDevice { operand: "rope", .. })), "{error:?}");
        }
    }
    Ok(())
}

#[test]
fn the_row_fault_stays_with_its_device_until_one_wait_reports_it() -> kvrope::Result<()> {
    for device in common::devices() {
        let bystander = Device::open(device.backend())?;
        let (src, dst) = (device.tensor(&[1.0_f32], &[1, 1])?, device.zeros(DType::F32, &[2, 1])?);
        let lose_a_token = || {
            let scatter =
                |row| device.run(&SetRows::new(&src, &device.tensor(&[row], &[1])?, &dst));
            [2, 1, -1].into_iter().try_for_each(scatter)
        };
        let waits: [&dyn Fn() -> kvrope::Result<()>; 4] = [
            &|| device.synchronize(),
            &|| device.stream().synchronize(),
            &|| dst.buffer().read(1, 2).map(drop),
            &|| dst.to_vec::<f32>().map(drop),
        ];
        for wait in waits {
            lose_a_token()?;
            bystander.synchronize()?;
            assert!(matches!(wait(), Err(Error::RowFault)), "{device:?}");
            wait()?;
        }
        lose_a_token()?;
        assert!(device.take_row_fault()? && !device.take_row_fault()?, "{device:?}");
        assert_eq!(dst.to_vec::<f32>()?, [0.0, 1.0], "{device:?}");
    }
    Ok(())
}

#[test]
fn a_destination_without_rows_may_point_anywhere() -> kvrope::Result<()> {
    let layout = Layout::strided(DType::F32, &[3, 2, 0, 5], &[u64::MAX; 4], u64::MAX)?;
    for device in common::devices() {
        let (src, dst) =
            (device.zeros(DType::F32, &[3, 2, 1, 5])?, Tensor::new(device.allocate(0)?, layout)?);
        for (row, faults) in [(-1, false), (0, true)] {
            device.run(&SetRows::new(&src, &device.tensor(&[row], &[1])?, &dst))?;
            assert_eq!(device.take_row_fault()?, faults, "{device:?}");
        }
    }
    Ok(())
}

#[test]
fn buffers_are_written_and_read_at_any_byte() -> kvrope::Result<()> {
    for device in common::devices() {
        let (buffer, mut expected) = (device.allocate(11)?, [0_u8; 11]);
        for (fill, (start, end)) in (1..).zip([(1, 2), (3, 9), (10, 11), (2, 4), (5, 5)]) {
            expected[start..end].fill(fill);
            buffer.write(start as u64, &expected[start..end])?;
            assert_eq!(buffer.read(0, 11)?, expected, "{device:?}");
            assert_eq!(buffer.read(start as u64, 11 - start as u64)?, expected[start..]);
        }
        assert!(matches!(buffer.write(10, &[0_u16]), Err(Error::Layout(_))));
        assert!(matches!(buffer.read(u64::MAX, 2), Err(Error::Layout(_))));
    }
    Ok(())
}

#[test]
fn host_writes_and_drops_wait_for_work_in_flight() -> kvrope::Result<()> {
    const LEN: u64 = 4096;
    for device in common::devices() {
        let (dst, reused) =
            (device.zeros(DType::I32, &[16, LEN])?, device.zeros(DType::I32, &[LEN])?);
        for row in 0..16 {
            let values = [row as i32 + 1; LEN as usize];
            reused.buffer().write(0, &values)?;
            let src = if row % 2 == 0 { reused.clone() } else { device.tensor(&values, &[LEN])? };
            device.run(&Cpy::new(&src, &dst.narrow(0, row, 1)?))?;
        }
        let expected: Vec<i32> = (1..=16).flat_map(|value| [value; LEN as usize]).collect();
        assert!(dst.to_vec::<i32>()? == expected, "{device:?}");
        assert!(device.zeros(DType::I32, &[LEN])?.to_vec::<i32>()? == [0; LEN as usize]);
    }
    Ok(())
}
