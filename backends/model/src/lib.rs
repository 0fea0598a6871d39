//! Checkpoints, weight formats, the transformer and the sampler of Terrace.
