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

/// Whether a tensor is no part of the text model, such as those of a vision tower or a reward head.
pub(crate) fn is_outside(modules: Modules, name: &str) -> bool {
    let roots = [modules.spec.tensor_root, modules.names.head];
    !roots.iter().any(|root| name.strip_prefix(root).is_some_and(|rest| rest.starts_with('.')))
}

pub(crate) fn check(checkpoint: &Checkpoint, spec: &ModelSpec) -> Result<()> {
    let modules = Modules::of(spec);
    let all =
        modules.in_layers().chain(modules.kept()).chain([modules.embedding(), modules.head()]);
    let matrices: HashSet<_> = all.map(|module| module.name).collect();
    let vectors: HashSet<_> = modules.vectors().into_iter().map(|vector| vector.name).collect();
    let layers = modules.in_model(modules.names.layers);
    let is_spare = |name: &str| {
        let (layer, rest) = name.strip_prefix(&layers)?.strip_prefix('.')?.split_once('.')?;
        // Such as the extra layer that predicts a second token.
        let Some(layer) = spec.layers.get(layer.parse::<usize>().ok()?) else { return Some(true) };
        // Gemma's checkpoints hold weights for the keys and values that a layer takes from another.
        let unused = [modules.names.qkv[1], modules.names.qkv[2], modules.names.qk_norms[1]];
        layer.mixer.attention()?.kv_from.map(|_| unused.iter().any(|it| rest.starts_with(it)))
    };

    for tensor in checkpoint.tensors() {
        let (module, part) = tensor.name.rsplit_once('.').unwrap_or_default();
        if FOREIGN.contains(&part) {
            return Err(tensor.error("belongs to a quantization that is not supported"));
        }
        let is_read = vectors.contains(tensor.name)
            || ["", "_blocks", "_scales"].iter().any(|suffix| {
                tensor.name.strip_suffix(suffix).is_some_and(|it| matrices.contains(it))
            })
            || matrices.contains(module) && READ.contains(&part);
        let is_unused = is_outside(modules, tensor.name) || is_spare(tensor.name) == Some(true);
        let adds_nothing = || part == "bias" && tensor.bytes.iter().all(|&byte| byte == 0);
        if !(is_read || is_unused || HARMLESS.contains(&part) || adds_nothing()) {
            return Err(tensor.error("is not part of the model that config.json describes"));
        }
    }
    Ok(())
}
