//! The CUDA backend: kernels compiled at start by NVRTC, cuBLASLt for large matmuls, and decode
//! steps replayed as graphs.
//!
//! The driver and libraries are loaded at run time, so this builds and links without CUDA.

mod attention;
mod attention_shape;
mod backend;
mod blas;
mod chain;
mod code_cache;
mod compile;
mod delta_net;
mod device;
mod experts;
mod fp4_linear;
mod fp8_linear;
mod fp8_matmul;
mod gates;
mod graph;
mod launch;
mod libraries;
mod linear;
mod memory;
mod modules;
mod ops;
mod packed_matmul;
mod packet;
mod parts;
mod pool;
mod sampler;
mod sampler_packet;
mod shares;
mod single;
mod splits;
mod stack;
mod staged_keys;
mod state_step;
mod step;
mod tensor_map;
mod tiles;
mod transfer;
mod transfer_memory;
mod wheels;

pub use backend::CudaBackend;
pub use device::Gpu;
pub use libraries::Unavailable;
pub use transfer_memory::TransferMemory;

#[cfg(test)]
mod tests;
