//! C++ exceptions come back as errors, and leave the device working.

use kvrope::{Backend, Device, Error, sycl};

use crate::Outcome;
use crate::caller::Caller;

fn driver_message(result: kvrope::Result<()>) -> String {
    match result {
        Err(Error::Driver { backend: Backend::Sycl, message, .. }) => message,
        other => panic!("{other:?} is no error of SYCL's"),
    }
}

#[test]
fn an_exception_of_the_runtime_is_an_error() -> Outcome {
    let Some(caller) = Caller::get() else { return Ok(()) };
    let (device, mut waited) = (Device::open(Backend::Sycl)?, Ok(()));
    // SAFETY: the queue lives as long as the device.
    unsafe { caller.while_recording(sycl::queue(&device)?, || waited = device.synchronize()) };
    assert!(driver_message(waited).contains("recording"));
    Ok(device.synchronize()?)
}

#[test]
fn an_asynchronous_exception_is_the_next_waits_error() -> Outcome {
    let Some(caller) = Caller::get() else { return Ok(()) };
    let device = Device::open(Backend::Sycl)?;
    let buffer = device.allocate(4)?;
    // SAFETY: the queue lives as long as the device.
    unsafe { (caller.fail_later)(sycl::queue(&device)?) };
    // This waits too, but has nobody to tell.
    drop(buffer);
    assert_eq!(driver_message(device.synchronize()), "the engine's task failed");
    assert_eq!(device.tensor(&[7], &[1])?.to_vec::<i32>()?, [7]);
    Ok(())
}

#[test]
fn an_adopted_queue_keeps_its_asynchronous_exceptions() -> Outcome {
    let Some(caller) = Caller::get() else { return Ok(()) };
    let queue = (caller.new_queue)(true);
    // SAFETY: the queue is alive until the last line.
    unsafe {
        (caller.fail_later)(queue);
        sycl::adopt_queue(queue)?.synchronize()?;
        assert_eq!((caller.take_errors)(queue), 1);
        (caller.delete_queue)(queue);
    }
    Ok(())
}
