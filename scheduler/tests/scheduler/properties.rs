//! Random arrivals, cancellations and step timings. The rig audits after every one of them.

use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use terrace_scheduler::{
    CPU_MAX_STEP, Config, FinishReason, Limits, Refusal, Sampling, Stopping, TokenId,
};

use crate::rig::{FIRST, Rig, limits};
use crate::speculation::{GUESSES, LOOKUP};
use crate::toy::{VOCAB, expected};

#[derive(Clone, Debug)]
enum Action {
    Add { prompt: Vec<TokenId>, stopping: Stopping, asked: bool },
    Cancel(u64),
    Schedule,
    Complete,
}

fn any_limits() -> impl Strategy<Value = Limits> {
    (1..6_usize, 4..24_u32, 1..7_usize, 1..24_usize).prop_map(|(size, blocks, seqs, budget)| {
        Limits { max_num_seqs: seqs, max_num_batched_tokens: budget, ..limits(size, blocks) }
    })
}

fn any_action() -> impl Strategy<Value = Action> {
    // A few stems, so that prefixes are shared.
    let prompt = (0..3_u32, 0..20_usize, vec(0..VOCAB, 1..6))
        .prop_map(|(stem, len, tail)| [vec![stem; len], tail].concat());
    let stopping = (1..30_usize, 0..8_usize, vec(0..VOCAB, 0..2)).prop_map(
        |(max_tokens, min_tokens, stop_tokens)| Stopping { max_tokens, min_tokens, stop_tokens },
    );
    prop_oneof![
        3 => (prompt, stopping, proptest::bool::weighted(0.2))
            .prop_map(|(prompt, stopping, asked)| Action::Add { prompt, stopping, asked }),
        1 => (0..20_u64).prop_map(Action::Cancel),
        6 => Just(Action::Schedule),
        5 => Just(Action::Complete),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_request_ends_with_the_tokens_that_it_would_get_alone(
        limits in any_limits(),
        actions in vec(any_action(), 1..120),
        depth in 1..3_usize,
        max_step in proptest::option::of(Just(CPU_MAX_STEP)),
        speculation in proptest::sample::select(&[None, None, LOOKUP, GUESSES]),
    ) {
        let strategy = terrace_scheduler::Strategy { max_step, speculation, ..Default::default() };
        let mut rig = Rig::with(Config::from(limits).ranks, strategy);
        let mut accepted = Vec::new();
        for action in actions {
            match action {
                Action::Add { prompt, stopping, asked } => {
                    let mut request = rig.request(accepted.len() as u64, &prompt, stopping.clone());
                    let prompt_logprobs = asked.then_some(0);
                    request.sampling = Arc::new(Sampling { prompt_logprobs, ..Sampling::default() });
                    let fits = prompt.len() + stopping.max_tokens - 1 <= limits.cache_tokens();
                    match rig.scheduler.add(request) {
                        Ok(()) => accepted.push((prompt, stopping, asked)),
                        Err(Refusal::CacheTooSmall { .. }) => prop_assert!(!fits),
                        Err(other) => prop_assert!(false, "{other}"),
                    }
                }
                Action::Cancel(id) => rig.cancel(id),
                Action::Schedule => drop(rig.schedule(FIRST)),
                Action::Complete => drop(rig.complete(FIRST)),
            }
        }
        rig.drain(depth);
        prop_assert_eq!(rig.held_blocks(), 0);

        for (id, (prompt, stopping, asked)) in (0..).zip(&accepted) {
            let (outcome, tokens) = (rig.outcome(id), expected(prompt, stopping));
            if outcome.finish == Some(FinishReason::Cancelled) {
                prop_assert!(tokens.starts_with(&outcome.tokens));
                continue;
            }
            let stopped = stopping.stop_tokens.contains(tokens.last().unwrap());
            let reason = if stopped { FinishReason::Stop } else { FinishReason::Length };
            prop_assert_eq!(outcome.finish, Some(reason));
            prop_assert_eq!(&outcome.tokens, &tokens);
            prop_assert_eq!(&outcome.prompt_logprobs, if *asked { &prompt[1..] } else { &[] });
        }
    }
}
