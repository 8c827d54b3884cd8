//! ggml: the nodes of a workload.

use std::ffi::c_int;

use anyhow::Result;
use kvrope::{Cpy, DType, Device};

use crate::graph::{Context, Graph, Handle};
use crate::workload::{BASE, Contender, HEAD, Op, Workload};

unsafe extern "C" {
    fn ggml_reshape_2d(context: Handle, tensor: Handle, ne0: i64, ne1: i64) -> Handle;
    #[rustfmt::skip]
    fn ggml_rope_ext(
        context: Handle,
        src: Handle,
        positions: Handle,
        factors: Handle,
        dims: c_int,
        mode: c_int,
        orig_ctx: c_int,
        base: f32,
        scale: f32,
        ext: f32,
        attn: f32,
        fast: f32,
        slow: f32,
    ) -> Handle;
    fn ggml_set_rows(context: Handle, dst: Handle, src: Handle, rows: Handle) -> Handle;
    fn ggml_cpy(context: Handle, src: Handle, dst: Handle) -> Handle;
}

const NEOX: c_int = 2;

pub fn graph(workload: &Workload, threads: usize) -> Result<Graph> {
    let (op, tokens, cpu) = (workload.op, workload.tokens as i64, Device::cpu());
    let context = Context::new(2 * op.bytes() * workload.tokens);
    let positions =
        context.tensor(DType::I32, &[tokens], bytemuck::cast_slice(&workload.positions()));
    let slots = context.tensor(DType::I64, &[tokens], bytemuck::cast_slice(&workload.slots()));
    let mut outputs = Vec::new();
    for (index, (heads, from, to)) in op.lanes().into_iter().enumerate() {
        let values = &workload.inputs[index];
        let (len, width) = (values.len() as u64, (heads * HEAD) as i64);
        let input = cpu.zeros(from, &[len])?;
        cpu.run(&Cpy::new(&cpu.tensor(values, &[len])?, &input))?;
        let input = input.buffer().read(0, input.buffer().len())?;
        let mut node = context.tensor(from, &[HEAD as i64, heads as i64, tokens], &input);
        let output = || context.tensor(to, &[width, tokens], &[]);
        // SAFETY: every tensor is the context's.
        unsafe {
            if matches!(op, Op::Rope | Op::Layer(_)) && index < 2 {
                let (factors, dims) = (Handle::default(), HEAD as c_int);
                node = ggml_rope_ext(
                    context.0, node, positions, factors, dims, NEOX, 0, BASE, 1.0, 0.0, 1.0, 0.0,
                    0.0,
                );
            }
            let rows = ggml_reshape_2d(context.0, node, width, tokens);
            if matches!(op, Op::Cpy(..)) {
                node = ggml_cpy(context.0, rows, output());
            } else if to != DType::F32 {
                node = ggml_set_rows(context.0, output(), rows, slots);
            }
        }
        outputs.push((node, to));
    }
    // SAFETY: those nodes are dense, and the context's.
    Ok(unsafe { Graph::new(context, outputs, if tokens <= 32 { 64 } else { 1 }, threads) })
}

impl Contender for Graph {
    fn run(&mut self) -> Result<u64> {
        self.compute()
    }

    fn outputs(&self) -> Result<Vec<Vec<f32>>> {
        self.values()
    }
}
