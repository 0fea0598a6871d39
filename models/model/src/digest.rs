//! What changes a model's output but is in no tensor, for the digest on which block hashes rest.
//!
//! A setting that is as in Llama adds nothing, so that blocks on disk keep their hashes when the spec
//! learns a new one.

use terrace_spec::{Activation, Attention, GatedDeltaNet, Mixer, ModelSpec};

/// Starts the digest of a model.
pub(crate) fn digest_of(spec: &ModelSpec) -> blake3::Hasher {
    let mut digest = blake3::Hasher::new();
    let frequencies = |it: Attention| it.rope.map(|rope| rope.frequencies(it.heads.dim));
    let first = spec.attentions().find_map(frequencies).unwrap_or_default();
    digest.update(bytemuck::cast_slice(&first));
    digest.update(&spec.norm_eps.to_le_bytes());
    for layer in &spec.layers {
        digest.update(&(layer.mixer.window().unwrap_or(0) as u64).to_le_bytes());
    }
    let multipliers = [spec.embedding_scale, spec.residual_scale, spec.logit_scale];
    hash_unless_one(&mut digest, "multipliers", &multipliers);
    for (index, layer) in spec.layers.iter().enumerate() {
        if let Mixer::Attention(it) = layer.mixer {
            let scale = it.score_scale() / Attention::new(it.heads, None).scale;
            let rotates = f32::from(it.rope.is_some());
            hash_unless_one(&mut digest, &format!("attention {index}"), &[scale, rotates]);
            if let Some(own) = frequencies(it).filter(|own| *own != first) {
                digest
                    .update(format!("rope {index}").as_bytes())
                    .update(bytemuck::cast_slice(&own));
            }
            if let Some(source) = it.kv_from {
                digest.update(format!("keys {index} from {source}").as_bytes());
            }
            let switches = [it.value_norm, it.values_from_keys, it.gate].map(|on| f32::from(!on));
            hash_unless_one(&mut digest, &format!("values {index}"), &switches);
        }
        if let Mixer::Linear(GatedDeltaNet { key_heads, key_dim, value_dim, .. }) = layer.mixer {
            digest
                .update(format!("delta net {index} {key_heads} {key_dim} {value_dim}").as_bytes());
        }
        if let Some(moe) = layer.mlp.moe() {
            digest.update(format!("experts {index} {} {}", moe.top_k, moe.renormalize).as_bytes());
        }
    }
    let activation = match spec.activation {
        Activation::Silu => String::new(),
        Activation::GeluTanh => "gelu".into(),
        Activation::ClampedSwiglu { alpha, limit } => format!("swiglu {alpha} {limit}"),
    };
    digest.update(activation.as_bytes());
    digest.update(spec.logit_cap.map(|cap| format!("cap {cap}")).unwrap_or_default().as_bytes());
    digest
}

pub(crate) fn hash_unless_one(digest: &mut blake3::Hasher, label: &str, factors: &[f32]) {
    if factors.iter().any(|&factor| factor != 1.0) {
        digest.update(label.as_bytes()).update(bytemuck::cast_slice(factors));
    }
}
