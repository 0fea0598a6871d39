//! Long prefills on Hopper, which stage their keys, against the CPU.

use serde_json::json;
use terrace_model::{Capacity, KvDtype, Weights};

use super::agreement::{TOLERANCE, capacity, mean_difference_of};
use super::{gpu, spec_with};
use crate::CudaBackend;

/// The first prompt takes several steps, and shares its last with the others.
#[test]
fn long_prefills_agree_with_the_cpu() {
    let Some(gpu) = gpu().filter(|gpu| gpu.target.hopper) else { return };
    for (head_dim, block_size, kv_dtype) in [
        (64, 16, KvDtype::Fp8),
        (128, 7, KvDtype::Fp8),
        (128, 16, KvDtype::Auto),
        (256, 16, KvDtype::Auto),
    ] {
        let spec = json!({"num_hidden_layers": 1, "num_attention_heads": 12, "head_dim": head_dim});
        let weights = Weights::dummy(spec_with(spec), None).unwrap();
        let capacity = Capacity { kv_dtype, max_tokens: 1000, ..capacity(block_size) };
        let mut cuda = CudaBackend::load(gpu.clone(), &weights, &capacity).unwrap();
        let difference =
            mean_difference_of(&mut cuda, &weights, capacity, &[2750, 131, 1, 64], false);
        println!("staged keys, heads of {head_dim}: mean logprob difference {difference:.4}");
        assert!(cuda.ops.has_launched("attend_prefill_staged"));
        assert!(difference <= TOLERANCE, "{head_dim}: {difference}");
    }
}
