//! Large products through cuBLASLt: 16-bit operands, sums in `f32`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ptr::{from_ref, null_mut};

use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t as Preference;
use cudarc::cublaslt::sys::{self, cudaDataType};
use terrace_model::{Format, Result};

use crate::device::{During, Gpu};
use crate::graph::exclude_recording;
use crate::memory::{Address, Buffer};

/// What NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
/// Plans are kept for this many sizes, and then chosen anew.
const MAX_PLANS: usize = 4096;

/// The dimensions of `out[tokens, rows] = inputs[tokens, cols] weights[rows, cols]ᵀ`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Dimensions {
    pub(crate) tokens: usize,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) out_stride: usize,
}

/// The layouts of the weights, inputs and sums, and the algorithm for them.
struct Plan {
    layouts: Vec<sys::cublasLtMatrixLayout_t>,
    algorithm: Option<sys::cublasLtMatmulAlgo_t>,
}

pub(crate) struct Blas {
    gpu: Gpu,
    operands: cudaDataType,
    handle: sys::cublasLtHandle_t,
    operation: sys::cublasLtMatmulDesc_t,
    preference: sys::cublasLtMatmulPreference_t,
    workspace: Buffer,
    plans: RefCell<HashMap<Dimensions, Plan>>,
}

// SAFETY: cuBLASLt's objects may be used from any thread, and this type is not `Sync`.
unsafe impl Send for Blas {}

impl Blas {
    pub(crate) fn new(gpu: &Gpu, dense: Format) -> Result<Self> {
        let mut blas = Self {
            gpu: gpu.clone(),
            operands: if dense == Format::F16 {
                cudaDataType::CUDA_R_16F
            } else {
                cudaDataType::CUDA_R_16BF
            },
            handle: null_mut(),
            operation: null_mut(),
            preference: null_mut(),
            workspace: Buffer::zeroed(gpu, WORKSPACE_BYTES)?,
            plans: RefCell::default(),
        };
        blas.configure().during("starting cuBLASLt")?;
        Ok(blas)
    }

    fn configure(&mut self) -> std::result::Result<(), CublasError> {
        self.handle = lt::create_handle()?;
        self.operation = lt::create_matmul_desc(
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            cudaDataType::CUDA_R_32F,
        )?;
        self.preference = lt::create_matmul_pref()?;
        // cuBLASLt is column-major, so it sees the weights transposed, and 1 is `CUBLAS_OP_T`.
        let transpose = sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
        let workspace = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        // SAFETY: the objects are live, and each value has the type that its attribute documents.
        unsafe {
            lt::set_matmul_desc_attribute(self.operation, transpose, from_ref(&1_i32).cast(), 4)?;
            lt::set_matmul_pref_attribute(
                self.preference,
                workspace,
                from_ref(&(WORKSPACE_BYTES as u64)).cast(),
                8,
            )?;
            // The sums of a fused matrix's part may start at any multiple of 16 columns.
            for alignment in [
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
            ] {
                lt::set_matmul_pref_attribute(
                    self.preference,
                    alignment,
                    from_ref(&64_u32).cast(),
                    4,
                )?;
            }
        }
        Ok(())
    }

    fn plan(&self, size: Dimensions) -> std::result::Result<Plan, CublasError> {
        let mut plan = Plan { layouts: Vec::new(), algorithm: None };
        for (kind, rows, cols, stride) in [
            (self.operands, size.cols, size.rows, size.cols),
            (self.operands, size.cols, size.tokens, size.cols),
            (cudaDataType::CUDA_R_32F, size.rows, size.tokens, size.out_stride),
        ] {
            plan.layouts.push(lt::create_matrix_layout(
                kind,
                rows as u64,
                cols as u64,
                stride as i64,
            )?);
        }
        let [w, x, out] = [0, 1, 2].map(|index| plan.layouts[index]);
        // SAFETY: all the objects are live.
        let found = unsafe {
            lt::get_matmul_algo_heuristic(
                self.handle,
                self.operation,
                w,
                x,
                out,
                out,
                self.preference,
            )
        };
        plan.algorithm = Some(found?.algo);
        Ok(plan)
    }

    /// Queues a product, which is added to `out` or replaces it.
    ///
    /// # Safety
    /// The three addresses must be those of live matrices of this size.
    pub(crate) unsafe fn multiply(
        &self,
        size: Dimensions,
        weights: Address,
        inputs: Address,
        out: Address,
        add: bool,
    ) -> Result<()> {
        let mut plans = self.plans.borrow_mut();
        if plans.len() == MAX_PLANS {
            plans.clear();
        }
        let plan = match plans.entry(size) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.plan(size).during("planning a product")?),
        };
        let (alpha, beta) = (1_f32, f32::from(u8::from(add)));
        // SAFETY: by the contract above, and the plan is for this size.
        unsafe {
            lt::matmul(
                self.handle,
                self.operation,
                from_ref(&alpha).cast(),
                from_ref(&beta).cast(),
                weights.0 as _,
                plan.layouts[0],
                inputs.0 as _,
                plan.layouts[1],
                out.0 as _,
                plan.layouts[2],
                out.0 as _,
                plan.layouts[2],
                plan.algorithm.as_ref().expect("a kept plan is complete"),
                self.workspace.address.0 as _,
                WORKSPACE_BYTES,
                self.gpu.stream.cu_stream().cast(),
            )
        }
        .during("multiplying")
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        for &layout in &self.layouts {
            // SAFETY: it is destroyed once, and cuBLASLt reads it only during a call.
            let _ = unsafe { lt::destroy_matrix_layout(layout) };
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        let _ = self.gpu.synchronize();
        // Destroying the handle waits for the whole device.
        let _turn = exclude_recording();
        // SAFETY: each object that was created is destroyed once, after all work.
        unsafe {
            let _ = (!self.preference.is_null()).then(|| lt::destroy_matmul_pref(self.preference));
            let _ = (!self.operation.is_null()).then(|| lt::destroy_matmul_desc(self.operation));
            let _ = (!self.handle.is_null()).then(|| lt::destroy_handle(self.handle));
        }
    }
}
