//! Finds the devices, and the sub-group size to use on each.

use std::ffi::CStr;

use bytemuck::Zeroable;

use super::interface::Description;
use super::library::interface;
use super::unavailable;
use crate::error::{Result, parse_name};
use crate::{Backend, DeviceInfo, DeviceKind};

/// The sizes that the kernels can be built for, the preferred first. A smaller one leaves a thread
/// more registers, and the GPUs that have 8, such as Arc, spill with 16.
const GPU_SUBGROUPS: [u32; 3] = [8, 16, 32];
/// A processor stands in for the later GPUs, whose least is 16.
const CPU_SUBGROUPS: [u32; 3] = [16, 32, 8];

pub(crate) fn list() -> Result<Vec<DeviceInfo>> {
    let (interface, mut count) = (interface()?, 0);
    // SAFETY: this has no preconditions.
    unsafe { (interface.count_devices)(&mut count) }
        .check()
        .map_err(|error| unavailable(format!("the SYCL runtime doesn't start: {error}")))?;
    if count == 0 {
        return Err(unavailable(
            "the SYCL runtime sees no device; install Intel's GPU driver (Level Zero or OpenCL), \
             and check ONEAPI_DEVICE_SELECTOR. If `sycl-ls` does list one, an older libstdc++ was \
             loaded first: name oneAPI's in LD_PRELOAD",
        ));
    }
    let describe = |index| {
        let mut description = Description::zeroed();
        // SAFETY: the library checks the index.
        unsafe { (interface.describe)(index, &mut description) }.check()?;
        Ok(description.info())
    };
    (0..count).map(describe).collect()
}

impl Description {
    pub fn info(&self) -> DeviceInfo {
        let text = |bytes| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy();
        let subgroups = self.subgroup().map(|size| format!(", sub-groups of {size}"));
        DeviceInfo {
            backend: Backend::Sycl,
            index: self.index as usize,
            name: text(&self.name).trim().into(),
            driver: format!("{}{}", text(&self.driver), subgroups.unwrap_or_default()),
            kind: match (self.is_gpu, self.shares_host_memory) {
                (0, _) => DeviceKind::Cpu,
                (_, 0) => DeviceKind::DiscreteGpu,
                _ => DeviceKind::IntegratedGpu,
            },
            vendor: self.vendor,
            memory: Some(self.memory),
            largest_buffer: self.largest_buffer,
        }
    }

    /// The sub-group size to use, if the kernels can run on this device at all.
    pub fn subgroup(&self) -> Result<u32> {
        if self.has_aspects == 0 {
            return Err(unavailable("the device lacks f16 or USM device memory"));
        }
        let asked = std::env::var("KVROPE_SYCL_SUBGROUP").unwrap_or_default();
        let built = if self.is_gpu == 0 { CPU_SUBGROUPS } else { GPU_SUBGROUPS };
        choose_subgroup(built, self.subgroups, &asked)
    }
}

/// `listed` is the bitwise or of the device's sizes. An empty `asked` leaves the choice free.
fn choose_subgroup(built: [u32; 3], listed: u32, asked: &str) -> Result<u32> {
    let usable: Vec<u32> = built.into_iter().filter(|size| listed & size != 0).collect();
    match (usable.first(), asked) {
        (None, _) => {
            Err(unavailable("the device has no sub-group size that the kernels were built for"))
        }
        (Some(&size), "") => Ok(size),
        _ => parse_name("KVROPE_SYCL_SUBGROUP", &usable, asked),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn only_a_listed_size_is_chosen() {
        assert_eq!(choose_subgroup(GPU_SUBGROUPS, 8 | 16 | 32, ""), Ok(8));
        assert_eq!(choose_subgroup(GPU_SUBGROUPS, 16 | 32, ""), Ok(16));
        assert_eq!(choose_subgroup(GPU_SUBGROUPS, 32, ""), Ok(32));
        assert_eq!(choose_subgroup(CPU_SUBGROUPS, 8 | 16 | 32, ""), Ok(16));
        assert_eq!(choose_subgroup(CPU_SUBGROUPS, 4 | 8, ""), Ok(8));
        assert!(matches!(choose_subgroup(GPU_SUBGROUPS, 64, ""), Err(Error::Unavailable { .. })));
    }

    #[test]
    fn a_size_can_be_asked_for_if_it_is_listed_and_built() {
        assert_eq!(choose_subgroup(GPU_SUBGROUPS, 16 | 32 | 64, "32"), Ok(32));
        for asked in ["8", "64", "48", "wide"] {
            let message =
                choose_subgroup(GPU_SUBGROUPS, 16 | 32 | 64, asked).unwrap_err().to_string();
            assert!(message.contains(asked) && message.ends_with("16, 32"), "{message}");
        }
    }
}
