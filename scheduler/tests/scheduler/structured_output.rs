//! Requests whose every token waits for a mask from the driver.

use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use terrace_scheduler::{
    Handoff, RankId, RequestId, Role, Sampling, Stopping, Strategy, TokenId, TokenMask,
};

use crate::rig::{FIRST, Rig, limits, rank};
use crate::toy::{VOCAB, expected};

const TOKENS: usize = 12;

/// The toy's answer if it may never say 0 or 1.
fn answer(prompt: &[TokenId]) -> (Stopping, Vec<TokenId>) {
    let stopping = Stopping { max_tokens: TOKENS, min_tokens: TOKENS, stop_tokens: vec![0, 1] };
    let tokens = expected(prompt, &stopping);
    (stopping, tokens)
}

fn mask() -> Arc<TokenMask> {
    Arc::new(TokenMask::banning(&[0, 1]))
}

/// Adds a request that gives that answer only if each of its tokens is sampled with the mask.
fn add_structured(rig: &mut Rig, id: u64, prompt: &[TokenId]) {
    let mut request = rig.request(id, prompt, answer(prompt).0);
    request.stopping = Stopping::after(TOKENS);
    request.sampling = Arc::new(Sampling { first_mask: Some(mask()), ..Sampling::default() });
    rig.scheduler.add(request).unwrap();
    rig.check();
}

#[test]
fn a_request_with_structured_output_is_not_scheduled_ahead_and_holds_up_no_other() {
    let mut rig = Rig::new(limits(4, 32));
    add_structured(&mut rig, 0, &[2, 3, 4]);
    rig.add(1, &[5, 6], 20);
    assert_eq!(rig.schedule(FIRST).unwrap().chunks.len(), 2);
    // A mask that comes before the token that it depends on is not used.
    rig.scheduler.set_mask(RequestId(0), mask());
    rig.run_steps(2);
    assert_eq!((rig.outcome(0).tokens.len(), rig.outcome(1).tokens.len()), (1, 20));

    rig.scheduler.set_mask(RequestId(0), mask());
    rig.check();
    rig.run_steps(2);
    assert_eq!(rig.outcome(0).tokens, answer(&[2, 3, 4]).1[..2]);
    rig.cancel(0);
    assert_eq!(rig.held_blocks(), 0);
}

#[test]
fn masks_that_come_at_any_time_survive_preemption_and_handoff() {
    let mut preemptions = 0;
    for seed in 0..120 {
        let mut rng = StdRng::seed_from_u64(seed);
        let roles = [&[Role::Both][..], &[Role::Prefill, Role::Decode]][seed as usize % 2];
        let handoff = [Handoff::Pull, Handoff::Push, Handoff::Layerwise][seed as usize % 3];
        let strategy = Strategy { handoff, min_prefill_tokens: 1, ..Strategy::default() };
        let mut rig = Rig::with(roles.iter().map(|&r| rank(r, [9, 0, 0])).collect(), strategy);
        let mut prompt =
            || (0..rng.random_range(1..14)).map(|_| rng.random_range(0..VOCAB)).collect();
        let prompts: [Vec<TokenId>; 4] = std::array::from_fn(|_| prompt());
        (0..).zip(&prompts).for_each(|(id, prompt)| add_structured(&mut rig, id, prompt));

        let mut masks = [0; 4];
        for _ in 0..20_000 {
            let rank = RankId(rng.random_range(0..roles.len() as u32));
            match rng.random_range(0..4) {
                0 if rig.ready.contains(&rank) => drop(rig.schedule(rank)),
                1 => drop(rig.complete(rank)),
                2 => rig.finish_copies(),
                _ => {
                    let index = rng.random_range(0..4);
                    let id = RequestId(index as u64);
                    let sampled = rig.outcomes.get(&id).map_or(0, |outcome| outcome.tokens.len());
                    assert!(sampled <= masks[index] + 1, "a token was sampled before its mask");
                    if std::mem::replace(&mut masks[index], sampled) < sampled {
                        rig.scheduler.set_mask(id, mask());
                        rig.check();
                    }
                }
            }
            if rig.scheduler.is_idle() {
                break;
            }
        }
        for (id, prompt) in (0..).zip(&prompts) {
            assert_eq!(rig.outcome(id).tokens, answer(prompt).1, "seed {seed}");
        }
        assert_eq!(rig.held_blocks(), 0);
        preemptions += rig.scheduler.stats().preemptions;
    }
    assert!(preemptions > 100, "only {preemptions} preemptions");
}
