//! The I/O-free scheduler of Terrace: requests in, batches out.
