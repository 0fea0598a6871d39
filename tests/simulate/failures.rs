//! Lost hardware and spares, seen in the report and in the timeline.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{error, figure, json, repository};

const RUN: &str = "simulate --model Qwen3-32B --quant fp8 --block-size 256 --isl 3000 --osl 40 \
                   --requests 120 --rate 8 --burstiness inf";

/// The report of a run, and its timeline's events.
fn traced(flags: &str) -> (Value, Vec<Value>) {
    let folder = tempfile::tempdir().unwrap();
    let report = json(folder.path(), &format!("{RUN} {flags} --timeline timeline.json"));
    let text = std::fs::read(folder.path().join("timeline.json")).unwrap();
    let timeline: Value = serde_json::from_slice(&text).unwrap();
    assert_eq!(timeline["otherData"]["version"], 1);
    (report, timeline["traceEvents"].as_array().unwrap().clone())
}

/// The workers that start a step in this time.
fn stepping(events: &[Value], seconds: std::ops::Range<f64>) -> BTreeSet<u64> {
    let steps = events.iter().filter(|event| event["ph"] == "X");
    let steps = steps.filter(|step| seconds.contains(&(figure(step, "/ts") / 1e6)));
    steps.map(|step| step["tid"].as_u64().unwrap() - 1).collect()
}

#[test]
fn a_lost_worker_costs_its_answers_and_then_latency_until_its_spare_is_in() {
    let machine = "--hardware h100 --workers 2 --ttft-ms 1000";
    let healthy = json(repository(), &format!("{RUN} {machine}"));
    let (lost, _) = traced(&format!("{machine} --fail worker:1@4"));
    let (spared, events) =
        traced(&format!("{machine} --fail worker:1@4 --spares 1 --spare-delay 3"));
    assert_eq!((&healthy["failed"], &healthy["service"]["meets"]), (&0.into(), &true.into()));
    assert_eq!(lost["service"]["meets"], false);
    assert!(figure(&lost, "/errors/disconnected") > 0.0 && lost["failed"] == spared["failed"]);
    assert_eq!(figure(&lost, "/completed") + figure(&lost, "/failed"), 120.0);
    let after = |report| figure(report, "/service/after_failures/0/on_target_share");
    assert!(after(&lost) < after(&spared));
    assert_eq!(stepping(&events, 4.5..7.0), [0].into());
    assert_eq!(stepping(&events, 7.0..15.0), [0, 1].into());
}

#[test]
fn a_tray_and_a_cube_take_every_worker_in_them() {
    let cases = [
        ("--hardware gb300 --tp 2 --workers 5 --fail tray:1@1", vec![0, 1, 4]),
        ("--hardware tpuv7 --tp 16 --workers 10 --fail cube@1", vec![8, 9]),
    ];
    for (flags, left) in cases {
        let (_, events) = traced(&format!("{flags} --routing round-robin"));
        assert_eq!(Vec::from_iter(stepping(&events, 2.0..15.0)), left, "{flags}");
    }
}

#[test]
fn decode_workers_prefill_for_themselves_once_the_prefill_pool_is_lost() {
    for mode in ["pull", "push", "layerwise"] {
        let pools = "--hardware gb300 --prefill-workers 1 --decode-workers 1";
        let report =
            json(repository(), &format!("{RUN} {pools} --kv-transfer {mode} --fail worker@5"));
        assert_eq!(report["completed"], 120, "{mode}");
        assert!((1.0..=41.0 * 3000.0).contains(&figure(&report, "/handoff_tokens")), "{mode}");
    }
}

#[test]
fn a_timeline_has_every_step_and_request_and_its_steps_do_not_overlap() {
    let (report, events) = traced("--hardware gb300 --kv-host 100GB");
    let with = |phase: &'static str| events.iter().filter(move |event| event["ph"] == phase);
    let steps: f64 = with("X").map(|step| figure(step, "/args/steps")).sum();
    assert_eq!(steps, figure(&report, "/deployment/pools/0/steps"));
    assert_eq!((with("b").count(), with("e").count()), (240, 240));
    let ends = with("X").flat_map(|s| [figure(s, "/ts"), figure(s, "/ts") + figure(s, "/dur")]);
    assert!(ends.is_sorted());
    assert!(with("C").any(|counter| counter["args"]["GB/s"].as_f64() > Some(0.0)));
}

#[test]
fn a_failure_that_does_not_fit_is_refused_with_its_cause() {
    let cases = [
        ("--fail rack@5", "worker, tray or cube"),
        ("--fail worker@-5", "worker, tray or cube"),
        ("--fail worker:2@5", "none of the 2 workers"),
        ("--fail tray@5", "leaves no worker"),
        ("--fail cube@5", "no cubes"),
        ("--spare-delay nan", "--spare-delay"),
    ];
    for (flags, cause) in cases {
        let message = error(repository(), &format!("{RUN} --hardware gb300 --workers 2 {flags}"));
        assert!(message.contains(cause), "{flags}: {message}");
    }
}
