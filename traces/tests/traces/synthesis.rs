//! Synthetic workloads have the shape that was asked for.

use terrace_traces::read::{ReadOptions, Source};
use terrace_traces::stats::Stats;
use terrace_traces::synth::{Kind, Synth};
use terrace_traces::write::Export;

use crate::{assert_says, ideal_hit_ratio, written};

fn stats(synth: &Synth) -> Stats {
    let file = written(&Export::terrace(synth.generate().unwrap()));
    Stats::read(Source::Bytes(&file), &ReadOptions::default(), None).unwrap()
}

#[track_caller]
fn assert_near(value: f64, expected: f64) {
    assert!((value / expected - 1.0).abs() < 0.1, "{value} is not within 10% of {expected}");
}

#[test]
fn the_seed_alone_decides() {
    for kind in [Kind::Chat, Kind::Rag, Kind::Agent] {
        let make = |seed| Synth { requests: 100, seed, ..Synth::new(kind) }.generate().unwrap();
        assert_eq!(make(1), make(1));
        assert_ne!(make(1), make(2));
    }
}

#[test]
fn arrivals_are_poisson_or_gamma() {
    for (burstiness, gap_cv) in [(1.0, 1.0), (0.25, 2.0), (4.0, 0.5)] {
        let rag = Synth { requests: 5000, rate: 20.0, block_size: 512, ..Synth::new(Kind::Rag) };
        let timing = stats(&Synth { burstiness, ..rag }).arrivals.unwrap();
        assert_near(timing.requests_per_s, 20.0);
        assert_near(timing.gap_cv, gap_cv);
    }
}

#[test]
fn a_turn_extends_the_prompt_before_it_after_a_pause() {
    let chat = Synth { requests: 5000, block_size: 64, ..Synth::new(Kind::Chat) };
    let trace = chat.generate().unwrap();
    let mut thinks = Vec::new();
    for turn in trace.requests() {
        let Some(follows) = turn.follows else { continue };
        let before = &trace.requests()[follows.request];
        assert!(turn.blocks.starts_with(&before.blocks));
        assert!(turn.input_tokens > before.input_tokens + before.output_tokens);
        assert!(turn.arrival > before.arrival + follows.think.unwrap());
        thinks.push(follows.think.unwrap().as_secs_f64());
    }
    assert_near(thinks.iter().sum::<f64>() / thinks.len() as f64, chat.think_s);
    assert_near(5000.0 / (5000 - thinks.len()) as f64, chat.turns);
    let stats = stats(&chat);
    assert_near(stats.arrivals.unwrap().requests_per_s, chat.rate);
    assert_near(stats.output_length.mean, f64::from(chat.output_tokens));
}

#[test]
fn documents_are_shared_and_the_context_is_kept() {
    let rag =
        |documents| Synth { requests: 300, documents, ..Synth::new(Kind::Rag) }.generate().unwrap();
    assert!(ideal_hit_ratio(&rag(1)) > 0.95);
    assert!(ideal_hit_ratio(&rag(1_000_000)) < 0.5);
    let agent = Synth { requests: 300, context: 12_000, ..Synth::new(Kind::Agent) };
    assert!((11_000..=12_000).contains(&agent.generate().unwrap().longest_context()));
    assert_says(&Synth { context: 100, ..agent.clone() }.generate().unwrap_err().0, &["--context"]);
    assert_says(&Synth { requests: 1 << 40, ..agent }.generate().unwrap_err().0, &["--requests"]);
}
