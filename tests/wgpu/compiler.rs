//! A Vulkan driver's compiler on its own. wgpu shows none of its statistics, and can't open a device
//! that only compiles.

#![expect(unsafe_code, reason = "every call of Vulkan is unsafe")]

use std::collections::HashMap;

use ash::khr::pipeline_executable_properties as statistics;
use ash::vk;
use naga::back::spv;
use naga::valid::{Capabilities, ValidationFlags, Validator};

/// Nothing that it creates is destroyed before the process ends.
pub struct Compiler {
    device: ash::Device,
    statistics: statistics::Device,
    /// Keeps the loader's library open.
    _entry: ash::Entry,
}

impl Compiler {
    pub fn of_the_first_device() -> Self {
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
        let instance = vk::InstanceCreateInfo::default().application_info(&application);
        let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
        let extensions = [statistics::NAME.as_ptr()];
        // wgpu asks for this too, and it changes the code.
        let features = vk::PhysicalDeviceFeatures::default().robust_buffer_access(true);
        let mut reports = vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default()
            .pipeline_executable_info(true);
        let device = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .enabled_features(&features)
            .push_next(&mut reports);
        // SAFETY: The descriptions are complete, and outlive the calls that read them.
        unsafe {
            let entry = ash::Entry::load().unwrap();
            let instance = entry.create_instance(&instance, None).unwrap();
            let card = instance.enumerate_physical_devices().unwrap()[0];
            let device = instance.create_device(card, &device, None).unwrap();
            Self { statistics: statistics::Device::new(&instance, &device), device, _entry: entry }
        }
    }

    /// Compiles a kernel as the back end would, and gives the subgroup's size and the driver's
    /// statistics by their names.
    pub fn compile(&self, source: &str) -> (u32, HashMap<String, u64>) {
        let module = naga::front::wgsl::parse_str(source).unwrap();
        let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
        let options = spv::Options {
            force_loop_bounding: false,
            fake_missing_bindings: true,
            zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
            ..Default::default()
        };
        let words = spv::write_vec(&module, &info.unwrap(), &options, None).unwrap();
        let bindings =
            Vec::from_iter(module.global_variables.iter().filter_map(|(_, v)| binding(v)));
        let device = &self.device;
        // SAFETY: naga has validated the module, the layout has its bindings, and every handle is
        // this device's. The statistics that callers read are integers.
        unsafe {
            let set = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let sets = [device.create_descriptor_set_layout(&set, None).unwrap()];
            let layout = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets);
            let shader = vk::ShaderModuleCreateInfo::default().code(&words);
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(vk::ShaderStageFlags::COMPUTE)
                .module(device.create_shader_module(&shader, None).unwrap())
                .name(c"main");
            let pipeline = vk::ComputePipelineCreateInfo::default()
                .stage(stage)
                .layout(device.create_pipeline_layout(&layout, None).unwrap())
                .flags(vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR);
            let made =
                device.create_compute_pipelines(vk::PipelineCache::null(), &[pipeline], None);
            let pipeline = made.unwrap()[0];
            let whole = vk::PipelineInfoKHR::default().pipeline(pipeline);
            let parts = self.statistics.get_pipeline_executable_properties(&whole).unwrap();
            let executable = vk::PipelineExecutableInfoKHR::default().pipeline(pipeline);
            let found = self.statistics.get_pipeline_executable_statistics(&executable).unwrap();
            let name = |s: &vk::PipelineExecutableStatisticKHR<'_>| {
                s.name_as_c_str().unwrap().to_string_lossy().into_owned()
            };
            let by_name = found.iter().map(|statistic| (name(statistic), statistic.value.u64));
            (parts[0].subgroup_size, by_name.collect())
        }
    }
}

fn binding(variable: &naga::GlobalVariable) -> Option<vk::DescriptorSetLayoutBinding<'static>> {
    let kind = match variable.space {
        naga::AddressSpace::Uniform => vk::DescriptorType::UNIFORM_BUFFER,
        _ => vk::DescriptorType::STORAGE_BUFFER,
    };
    let binding = vk::DescriptorSetLayoutBinding::default().binding(variable.binding?.binding);
    Some(
        binding
            .descriptor_type(kind)
            .descriptor_count(1)
            .stage_flags(vk::ShaderStageFlags::COMPUTE),
    )
}
