//! Profiles of whole steps, on a made-up machine whose every time is known.

use std::sync::Arc;
use std::time::Duration;

use terrace_scheduler::{
    CPU_BATCHED_TOKENS, CPU_MAX_STEP, Content, Event, Request, RequestId, Scheduler, Stopping,
};
use terrace_spec::WeightFormat;
use terrace_timing::cluster::{Cluster, Shortcuts};
use terrace_timing::profile::{Measured, Rates, Series, Subject};
use terrace_timing::{Deployment, KvFormat, Load, Options, PoolOptions, Pools, Profile};

use crate::{assert_near, model, workers};

const MODEL: &str = "Llama-3.1-8B";

/// Its milliseconds for chunks of `(cached, new)` tokens and for decodes after these contexts.
fn true_ms(chunks: &[(usize, usize)], decodes: &[usize]) -> f64 {
    let tokens = chunks.iter().map(|chunk| chunk.1).sum::<usize>() + decodes.len();
    let pairs: usize = chunks.iter().map(|(cached, new)| cached * new + new * (new + 1) / 2).sum();
    let (keys, samples) = (decodes.iter().sum::<usize>(), chunks.len() + decodes.len());
    5.0 + 0.02 * tokens as f64 + 2e-6 * pairs as f64 + 5e-5 * keys as f64 + 0.1 * samples as f64
}

fn profile(pipelined: bool) -> Profile {
    let table = |first: usize, ms: fn(usize, usize) -> f64| {
        let series = |size| {
            let ms_by_context = [0, 1024, 4096].map(|context| (context, ms(size, context))).into();
            Series { size, ms_by_context }
        };
        (first..=11).map(|power| series(1 << power)).collect()
    };
    let model = model(MODEL);
    let measured = Measured {
        model: MODEL.into(),
        subject: Subject::new(&model, model.formats(None), KvFormat::Bf16),
        pipelined,
        kv_device_tokens: 32_000,
        max_num_seqs: 64,
        max_num_batched_tokens: 2048,
        request_ms: 1.0,
        prompt_token_us: 0.5,
        decode: table(0, |size, context| true_ms(&[], &vec![context; size])),
        prefill: table(1, |size, context| true_ms(&[(context, size)], &[])),
    };
    let (copy_gb_s, to_chip_gb_s, from_chip_gb_s) = (900.0, 40.0, 30.0);
    let rates = Rates {
        tflops: 500.0,
        memory_gb: 20.0,
        copy_gb_s,
        to_chip_gb_s,
        from_chip_gb_s,
        latency_us: 9.0,
    };
    Profile::of_measured("local", "a made-up machine", rates, measured)
}

#[test]
fn steps_that_were_never_timed_follow_from_those_that_were() {
    let (profile, model) = (profile(false), model(MODEL));
    let deployment = Deployment::new(&profile, &model, Options::default()).unwrap();
    let mut steps = deployment.step_model(&deployment.pools[0]).unwrap();
    let cases: [(&[_], &[_]); 4] = [
        (&[], &[100, 3000, 9000]),
        (&[(20_000, 700)], &[]),
        (&[(0, 1000), (5000, 40), (300, 900)], &[]),
        (&[(2000, 300)], &[1500; 40]),
    ];
    for (chunks, decodes) in cases {
        let mut load = Load::default();
        chunks.iter().for_each(|&(start, len)| steps.add_prefill(&mut load, start, len, true));
        decodes.iter().for_each(|&context| steps.add_decode(&mut load, context));
        assert_near(1e3 * steps.seconds(&[load]), true_ms(chunks, decodes), 0.02);
    }
    assert_near(steps.front_end(2000, 1.0), 2e-3, 1e-9);
}

#[test]
fn a_pipelined_worker_takes_a_new_request_a_step_later() {
    let steps_until_its_token = |pipelined| {
        let (profile, model) = (profile(pipelined), model(MODEL));
        let deployment = Deployment::new(&profile, &model, Options::default()).unwrap();
        let (mut cluster, config) = Cluster::new(&deployment, Shortcuts::default()).unwrap();
        let mut core = Scheduler::new(config);
        for id in [0, 1].map(RequestId) {
            let (content, stopping) =
                (Content::from_block_hashes(9, Vec::new()), Stopping::after(50));
            core.add(Request { id, parent: None, content, sampling: Arc::default(), stopping })
                .unwrap();
            cluster.start(&mut core, Duration::ZERO);
        }
        (1..10).find(|_| {
            let now = cluster.next_due().unwrap();
            core.set_time(now);
            cluster.finish(&mut core, now).unwrap();
            cluster.start(&mut core, now);
            core.events().any(|(id, event)| id == RequestId(1) && matches!(event, Event::Token(_)))
        })
    };
    assert_eq!([false, true].map(steps_until_its_token), [Some(2), Some(3)]);
}

#[test]
fn what_was_not_measured_is_refused() {
    let profile = profile(true);
    let cases = [
        ("Qwen3-8B", Options::default(), "was measured with Llama-3.1-8B"),
        (MODEL, Options { quant: Some(WeightFormat::Fp8), ..Options::default() }, "in fp8"),
        (MODEL, Options { kv: KvFormat::Fp8, ..Options::default() }, "65536 bytes"),
        (MODEL, workers(1, 2, 1), "on one device"),
    ];
    for (name, options, cause) in cases {
        let error = Deployment::new(&profile, &model(name), options).unwrap_err().0;
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_file_reads_back_and_a_bad_edit_is_named() {
    let text = profile(true).to_toml();
    assert_eq!(Profile::from_toml(&text), Ok(profile(true)));
    for (good, bad, cause) in [
        ("size = 2,", "size = 1,", "measured.decode"),
        ("[1024, ", "[1024, -", "measured.decode"),
        ("max_num_seqs = 64", "max_num_seqs = 0", "limit of 0"),
    ] {
        let error = Profile::from_toml(&text.replacen(good, bad, 1)).unwrap_err();
        assert!(error.contains(cause), "{bad}: {error}");
    }
}

#[test]
fn only_a_cpu_with_its_default_token_budget_sizes_steps_by_time_unasked() {
    let (model, asked) = (model(MODEL), Some(Duration::from_millis(40)));
    let measured = |pipelined| {
        let mut profile = profile(pipelined);
        profile.measured.as_mut().unwrap().max_num_batched_tokens = CPU_BATCHED_TOKENS;
        profile
    };
    let (cpu, gpu, rack) = (measured(false), measured(true), Profile::find("h100").unwrap());
    for (profile, max_num_batched_tokens, max_step, expected) in [
        (&cpu, None, None, Some(CPU_MAX_STEP)),
        (&cpu, Some(CPU_BATCHED_TOKENS), None, None),
        (&cpu, Some(100), asked, asked),
        (&gpu, None, None, None),
        (&rack, None, None, None),
        (&rack, None, asked, asked),
    ] {
        let pools = Pools::One(PoolOptions { max_num_batched_tokens, ..PoolOptions::default() });
        let mut options = Options { pools, ..Options::default() };
        options.strategy.max_step = max_step;
        let config = Deployment::new(profile, &model, options).unwrap().config().unwrap();
        assert_eq!(config.strategy.max_step, expected);
    }
}
