//! A planned graph on ggml's CPU back end.

use std::ffi::{c_int, c_void};

use anyhow::{Result, ensure};
use kvrope::{DType, Device, Layout, Tensor};

/// A context, a tensor, a graph, a back end or a plan.
pub type Handle = *mut c_void;

#[repr(C)]
struct InitParams {
    bytes: usize,
    memory: Handle,
    no_alloc: bool,
}

#[link(name = "ggml-base")]
#[link(name = "ggml-cpu")]
unsafe extern "C" {
    fn ggml_init(params: InitParams) -> Handle;
    fn ggml_free(context: Handle);
    fn ggml_new_tensor(context: Handle, dtype: c_int, rank: c_int, ne: *const i64) -> Handle;
    fn ggml_get_data(tensor: Handle) -> *mut u8;
    fn ggml_nbytes(tensor: Handle) -> usize;
    fn ggml_nelements(tensor: Handle) -> i64;
    fn ggml_new_graph(context: Handle) -> Handle;
    fn ggml_build_forward_expand(graph: Handle, tensor: Handle);
    fn ggml_graph_n_nodes(graph: Handle) -> c_int;
    fn ggml_graph_node(graph: Handle, index: c_int) -> Handle;
    fn ggml_graph_add_node(graph: Handle, tensor: Handle);
    fn ggml_backend_cpu_init() -> Handle;
    fn ggml_backend_cpu_set_n_threads(backend: Handle, threads: c_int);
    fn ggml_backend_graph_plan_create(backend: Handle, graph: Handle) -> Handle;
    fn ggml_backend_graph_plan_compute(backend: Handle, plan: Handle) -> c_int;
    fn ggml_backend_graph_plan_free(backend: Handle, plan: Handle);
    fn ggml_backend_free(backend: Handle);
}

fn code(dtype: DType) -> c_int {
    match dtype {
        DType::F32 => 0,
        DType::F16 => 1,
        DType::Q4_0 => 2,
        DType::Q8_0 => 8,
        DType::I32 => 26,
        DType::I64 => 27,
        DType::Bf16 => 30,
        other => unimplemented!("no workload has {other}"),
    }
}

/// Owns tensors. ggml ends the process if they outgrow it.
pub struct Context(pub Handle);

impl Context {
    /// With room for a graph, and for `bytes` of tensors.
    pub fn new(bytes: usize) -> Self {
        let params =
            InitParams { bytes: bytes + (1 << 20), memory: Handle::default(), no_alloc: false };
        // SAFETY: it allocates its own memory.
        Self(unsafe { ggml_init(params) })
    }

    /// A tensor that starts with `bytes`.
    pub fn tensor(&self, dtype: DType, ne: &[i64], bytes: &[u8]) -> Handle {
        // SAFETY: the context is alive, and the copy is no longer than the tensor.
        unsafe {
            let tensor = ggml_new_tensor(self.0, code(dtype), ne.len() as c_int, ne.as_ptr());
            assert!(bytes.len() <= ggml_nbytes(tensor));
            ggml_get_data(tensor).copy_from(bytes.as_ptr(), bytes.len());
            tensor
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        unsafe { ggml_free(self.0) }
    }
}

pub struct Graph {
    _context: Context,
    backend: Handle,
    plan: Handle,
    repeats: u64,
    outputs: Vec<(Handle, DType)>,
}

// SAFETY: nothing of ggml's is tied to the thread that made it.
unsafe impl Send for Graph {}

impl Graph {
    /// A model's graph has many nodes, which share the cost of starting its threads. So this one
    /// holds its nodes `repeats` times.
    ///
    /// # Safety
    ///
    /// The outputs are dense tensors of the context.
    pub unsafe fn new(
        context: Context,
        outputs: Vec<(Handle, DType)>,
        repeats: u64,
        threads: usize,
    ) -> Self {
        // SAFETY: every other handle comes from ggml here.
        unsafe {
            let graph = ggml_new_graph(context.0);
            outputs.iter().for_each(|&(node, _)| ggml_build_forward_expand(graph, node));
            let nodes = ggml_graph_n_nodes(graph);
            for index in nodes..nodes * repeats as c_int {
                ggml_graph_add_node(graph, ggml_graph_node(graph, index % nodes));
            }
            let backend = ggml_backend_cpu_init();
            ggml_backend_cpu_set_n_threads(backend, threads as c_int);
            let plan = ggml_backend_graph_plan_create(backend, graph);
            Self { _context: context, backend, plan, repeats, outputs }
        }
    }

    /// Says how often it has computed the outputs.
    pub fn compute(&mut self) -> Result<u64> {
        // SAFETY: the plan's graph lives as long as the context.
        let status = unsafe { ggml_backend_graph_plan_compute(self.backend, self.plan) };
        ensure!(status == 0, "ggml failed with status {status}");
        Ok(self.repeats)
    }

    /// Each output, decoded.
    pub fn values(&self) -> Result<Vec<Vec<f32>>> {
        let decode = |&(tensor, dtype): &(Handle, DType)| {
            // SAFETY: these are the tensor's bytes, and nothing is running.
            let (bytes, len) = unsafe {
                let bytes = std::slice::from_raw_parts(ggml_get_data(tensor), ggml_nbytes(tensor));
                (bytes, ggml_nelements(tensor) as u64)
            };
            Ok(Tensor::new(Device::cpu().borrow(bytes)?, Layout::contiguous(dtype, &[len])?)?
                .to_vec()?)
        };
        self.outputs.iter().map(decode).collect()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: each is freed once, after what refers to it.
        unsafe {
            ggml_backend_graph_plan_free(self.backend, self.plan);
            ggml_backend_free(self.backend);
        }
    }
}
