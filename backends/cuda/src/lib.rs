//! The CUDA backend of Terrace: NVRTC kernels, cuBLASLt and CUDA graphs.
