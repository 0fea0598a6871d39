//! Refuses a checkpoint with a tensor that would change the arithmetic, and that nothing reads.

use std::collections::HashSet;

use terrace_spec::ModelSpec;

use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::modules::Modules;

/// The parts of a module that [`layouts`](crate::layouts) reads.
const READ: &[&str] = &[
    "weight",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "weight_zero_point",
];

/// Those of quantizations that are not implemented.
const FOREIGN: &[&str] = &["qweight", "weight_g_idx", "pre_quant_scale", "svdquant_lora_a", "SCB"];

/// Parts that say how another engine is to round activations or its cache, and tables that follow
/// from the configuration.
const HARMLESS: &[&str] = &[
    "input_scale",
    "input_scale_ub",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "output_zero_point",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
    "q_zero_point",
    "k_zero_point",
    "v_zero_point",
    "weight_shape",
    "inv_freq",
    "cos_cached",
    "sin_cached",
];

pub(crate) fn check(checkpoint: &Checkpoint, spec: &ModelSpec) -> Result<()> {
    let modules = Modules::of(spec);
    let all =
        modules.in_layers().chain(modules.routers()).chain([modules.embedding(), modules.head()]);
    let matrices: HashSet<_> = all.map(|module| module.name).collect();
    let vectors: HashSet<_> = modules.vectors().into_iter().map(|(name, _)| name).collect();
    let root = |name: &'_ str| name.split('.').next().map(str::to_owned);
    let roots = [modules.names.layers, modules.names.head].map(root);
    let layer_of = |name: &str| {
        name.strip_prefix(modules.names.layers)?.split('.').nth(1)?.parse::<usize>().ok()
    };

    for tensor in checkpoint.tensors() {
        let (module, part) = tensor.name.rsplit_once('.').unwrap_or_default();
        if FOREIGN.contains(&part) {
            return Err(tensor.error("belongs to a quantization that is not supported"));
        }
        let is_read = vectors.contains(tensor.name)
            || matrices.contains(tensor.name)
            || matrices.contains(module) && READ.contains(&part);
        // Such as a reward head, or the extra layer that predicts a second token.
        let is_outside = !roots.contains(&root(tensor.name))
            || layer_of(tensor.name).is_some_and(|layer| layer >= spec.layers.len());
        let adds_nothing = || part == "bias" && tensor.bytes.iter().all(|&byte| byte == 0);
        if !(is_read || is_outside || HARMLESS.contains(&part) || adds_nothing()) {
            return Err(tensor.error("is not part of the model that config.json describes"));
        }
    }
    Ok(())
}
