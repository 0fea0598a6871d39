//! Long prompts of hybrid models outgrow a small pool while they prefill, and every request still ends.

use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use terrace_kvcache::Size;
use terrace_timing::{PoolOptions, Pools};

use crate::{Rig, pool, workload_of};

fn run(seed: u64) -> u64 {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let (mut lines, mut time) = (String::new(), 0);
    for _ in 0..30 {
        time += [0, 0, 5, 50, 300].choose(rng).unwrap();
        let (input, output) = (rng.random_range(600..6000), [1, 2, 5, 100].choose(rng).unwrap());
        lines += &format!(
            "{{\"timestamp\":{time},\"input_length\":{input},\"output_length\":{output},\"hash_ids\":[]}}\n"
        );
    }
    let model = ["Gemma-4-26B-A4B", "Gemma-4-26B-A4B", "gpt-oss-20b"].choose(rng).unwrap();
    let pool = PoolOptions { max_num_batched_tokens: Some(512), ..pool(1, 1, 1) };
    let rig = Rig::new("gb300", model, Pools::One(pool)).with(|options| {
        options.kv_device = Some(Size::Tokens(rng.random_range(7800..16_000)));
        options.kv_host = Some(Size::Tokens(*[0, 0, 3000].choose(rng).unwrap()));
        options.block_size = 16;
        options.strategy.max_step = rng.random_bool(0.75).then_some(Duration::from_millis(500));
    });
    rig.run(&workload_of(&lines)).preemptions
}

#[test]
fn every_request_ends() {
    assert!((0..64).into_par_iter().map(run).sum::<u64>() > 0);
}
