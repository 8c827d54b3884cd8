//! AMD's compiler, which Mesa's RADV runs for a card that isn't there. `.ci/amd` sets that up.

use std::collections::HashSet;

use kvrope::{Backend, bench};

use crate::compiler::Compiler;

#[test]
#[ignore = "needs RADV"]
fn no_kernel_of_the_benchmark_spills() {
    let wave: u32 = std::env::var("KVROPE_WAVE").unwrap().parse().unwrap();
    let (compiler, mut seen) = (Compiler::of_the_first_device(), HashSet::new());
    let (mut most_registers, mut spilling) = (0, Vec::new());
    for workload in bench::standard() {
        for source in workload.sources(Backend::Wgpu).unwrap() {
            if !seen.insert(source.clone()) {
                continue;
            }
            let (subgroup_size, found) = compiler.compile(&source);
            assert_eq!(subgroup_size, wave);
            most_registers = most_registers.max(found["VGPRs"]);
            // An array that is indexed at run time can take scratch memory without any spill.
            if found["Spilled VGPRs"] + found["Scratch size"] > 0 {
                spilling.push(format!("{workload}: {found:?}"));
            }
        }
    }
    println!("{} kernels take at most {most_registers} VGPRs in waves of {wave}", seen.len());
    assert!(spilling.is_empty(), "{spilling:#?}");
}
