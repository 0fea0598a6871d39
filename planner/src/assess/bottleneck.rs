//! Names what holds a run back most.

use super::Service;
use crate::sim::{Breakdown, Simulation};

/// With more than one request in this many affected, refusals or preemptions are the story.
const ONE_IN: u64 = 20;

/// Follows the target that is nearest to being missed, or else the largest part of TTFT.
/// `decode_queues` says that more requests waited for decode workers than for prefill workers.
pub(super) fn name(simulation: &Simulation, service: &Service, decode_queues: bool) -> String {
    let Simulation { report, deployment, links, preemptions, .. } = simulation;
    if report.failed * ONE_IN > report.requests {
        return "failed requests".into();
    }
    if preemptions * ONE_IN > report.requests {
        return "KV capacity".into();
    }
    let (ms, limits) = (service.whole.ms(), service.goal.limits());
    let [ttft, tpot] = [0, 1].map(|at| Some(ms[at]? / limits[at]?));
    let is_split = deployment.pools.len() > 1;
    if tpot > ttft {
        let stalls = ms[1].zip(report.itl_ms).is_some_and(|(tpot, gaps)| tpot > 1.5 * gaps.p50);
        return if stalls && !is_split { "prompts stall decoding" } else { "decode speed" }.into();
    }
    let busiest = links.iter().max_by(|a, b| a.1.busiest_share.total_cmp(&b.1.busiest_share));
    let link = |what: &str| busiest.map_or(what.into(), |(kind, _)| format!("{what} ({kind})"));
    let cached = report.cached_tokens.unwrap_or(0);
    let avoidable = report.expected_cached_tokens.saturating_sub(cached);
    let computing_is = match 4 * avoidable > report.input_tokens - cached {
        true => "cache misses",
        false => "prefill compute",
    };
    let no_room = is_split && decode_queues;
    let Breakdown { front_end, queueing, loading, computing, handoff } =
        simulation.ttft_breakdown_ms;
    let parts = [
        (front_end, "front end".into()),
        (queueing, if no_room { "decode capacity" } else { "queueing for prefill" }.into()),
        (loading, link("loading")),
        (computing, computing_is.into()),
        (handoff, if no_room { "decode capacity".into() } else { link("handoff") }),
    ];
    parts.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).expect("there are parts").1
}
