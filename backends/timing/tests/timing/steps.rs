//! The time of a step.

use proptest::prelude::*;
use terrace_spec::{Mlp, ModelSpec, WeightFormat};
use terrace_timing::links::Wiring;
use terrace_timing::work::ExpertLayer;
use terrace_timing::{KvFormat, Load, ParallelLayout, Part, Parts, Profile, Setup, StepModel};

use crate::{assert_near, machine, model};

fn setup<'a>(
    profile: &'a Profile,
    model: &'a ModelSpec,
    quant: WeightFormat,
    tp: usize,
) -> Setup<'a> {
    Setup {
        profile,
        wiring: Wiring::default(),
        model,
        formats: model.formats(Some(quant)),
        kv: KvFormat::Bf16,
        layout: ParallelLayout::new(model, tp, 1, None).unwrap(),
        speculation: None,
        factors: Parts::splat(1.0),
    }
}

/// A step with a chunk of `len` tokens after `start`, beside `decoding` sequences of that length.
fn step(setup: &Setup, (start, len): (usize, usize), decoding: usize) -> (f64, Parts) {
    let (mut model, mut load) = (StepModel::new(setup).unwrap(), Load::default());
    if len > 0 {
        model.add_prefill(&mut load, start, len, true);
    }
    (0..decoding).for_each(|_| model.add_decode(&mut load, start));
    model.itemized(&[load])
}

#[test]
fn no_step_beats_the_datasheet_even_with_software_that_costs_nothing() {
    let profiles = Profile::built_in_names().map(machine);
    let models =
        ["Llama-3.1-70B", "Qwen3-0.6B", "DeepSeek-R1", "Qwen3.5-397B-A17B", "gpt-oss-120b"]
            .map(model);
    let formats = [WeightFormat::Bf16, WeightFormat::Fp8, WeightFormat::Nvfp4];
    let cases = (
        0..8_usize,
        0..5_usize,
        0..3_usize,
        0..4_u32,
        0..100_000_usize,
        0..9000_usize,
        1..300_usize,
    );
    proptest!(|((hw, name, format, tp, start, len, decoding) in cases, factor in 0.0..1.0)| {
        let (profile, model, format) = (&profiles[hw], &models[name], formats[format]);
        let setup = Setup { factors: Parts::splat(factor), ..setup(profile, model, format, 1 << tp) };
        let chips = f64::from(1 << tp) / profile.chip.devices.value;
        let fp8 = &profile.chip.fp8_tflops;
        let peak = [&profile.chip.bf16_tflops, fp8, profile.chip.fp4_tflops.as_ref().unwrap_or(fp8)];
        let peak = peak[format as usize].value * 1e12 * chips;

        let layers = model.active_parameters() - (model.vocab * model.hidden) as f64;
        let arithmetic = 2.0 * layers * (len + decoding) as f64 / peak;
        let cache = if name == 0 { (80 * 8 * 128 * 4 * start * decoding) as f64 } else { 0.0 };
        let bytes = model.active_parameters() * format.bytes() + cache;
        let traffic = bytes / (profile.chip.hbm_gb_s.giga() * chips);
        prop_assert!(step(&setup, (start, len), decoding).0 >= arithmetic.max(traffic));
    });
}

#[test]
fn a_cached_prefix_costs_attention_and_nothing_else() {
    let (gb300, llama) = (machine("gb300"), model("Llama-3.1-70B"));
    let setup = setup(&gb300, &llama, WeightFormat::Fp8, 4);
    let [cold, warm, warmer] = [0, 50_000, 100_000].map(|start| step(&setup, (start, 2048), 0).1);
    assert_eq!(cold[Part::Products], warm[Part::Products]);
    assert_near(warmer[Part::PrefillAttention] / warm[Part::PrefillAttention], 2.0, 0.05);
}

#[test]
fn windows_and_linear_layers_do_not_read_the_whole_context() {
    let gb300 = machine("gb300");
    let attention = |model: &ModelSpec| {
        step(&setup(&gb300, model, WeightFormat::Fp8, 1), (100_000, 0), 64).1[Part::DecodeAttention]
    };
    for (name, share) in [("gpt-oss-120b", 0.5), ("Qwen3.5-397B-A17B", 0.25)] {
        let (mixed, mut full) = (model(name), model(name));
        full.layers.iter_mut().for_each(|layer| layer.mixer = mixed.mixers()[1].0);
        assert_near(attention(&mixed) / attention(&full), share, 0.15);
    }
}

#[test]
fn uneven_routing_touches_fewer_experts_and_overloads_one_group() {
    let format = WeightFormat::Fp8;
    let layer = ExpertLayer {
        hidden: 7168.0,
        inner: 2048.0,
        experts: 256.0,
        active: 8.0,
        ep: 32.0,
        format,
    };
    assert_near(layer.uneven_loads(1.0, 1.0)[0].touched * 32.0, 8.0, 1e-9);
    assert!(layer.uneven_loads(32.0, 1.0)[0].touched < 0.6 * layer.even_load(32.0).touched);
    let [mean, busiest] = layer.uneven_loads(8192.0, 1.0);
    assert!(mean.pairs == 2048.0 && (1.5..2.2).contains(&(busiest.pairs / mean.pairs)));
}

#[test]
fn the_ranks_of_a_worker_wait_for_the_slowest() {
    let (gb300, mut deepseek) = (machine("gb300"), model("DeepSeek-R1"));
    let dense = Mlp::Dense { intermediate: 2048, bias: false };
    deepseek.layers.iter_mut().for_each(|layer| layer.mlp = dense);
    let layout = ParallelLayout::new(&deepseek, 1, 2, None).unwrap();
    let mut model =
        StepModel::new(&Setup { layout, ..setup(&gb300, &deepseek, WeightFormat::Fp8, 1) })
            .unwrap();
    let [mut light, mut heavy] = [Load::default(); 2];
    model.add_decode(&mut light, 100);
    model.add_prefill(&mut heavy, 0, 8000, true);
    assert_eq!(model.seconds(&[light, heavy]), model.seconds(&[heavy, heavy]));
    assert!(model.seconds(&[light, heavy]) > 5.0 * model.seconds(&[light, light]));
}

#[test]
fn sharp_gains_nothing_on_four_gpus_and_much_on_a_rack() {
    let (gb300, llama) = (machine("gb300"), model("Llama-3.1-405B"));
    let gain = |tp| {
        let [off, on] = [false, true].map(|sharp| {
            let wiring = Wiring { sharp, ..Wiring::default() };
            step(&Setup { wiring, ..setup(&gb300, &llama, WeightFormat::Fp8, tp) }, (0, 8192), 0).1
        });
        off[Part::CollectiveBytes] / on[Part::CollectiveBytes]
    };
    assert_eq!(gain(4), 1.0);
    assert_near(gain(64), 2.0, 0.05);
}

#[test]
fn an_all_reduce_that_leaves_the_server_is_slower() {
    let (h100, llama) = (machine("h100"), model("Llama-3.1-405B"));
    let [within, across] =
        [8, 16].map(|tp| step(&setup(&h100, &llama, WeightFormat::Fp8, tp), (0, 8192), 0).1);
    assert!(across[Part::CollectiveBytes] > 1.3 * within[Part::CollectiveBytes]);
}

#[test]
fn a_tpu_pads_to_buckets_and_gains_only_memory_from_four_bits() {
    let (tpu, llama) = (machine("tpuv7"), model("Llama-3.1-70B"));
    let parts = |format, len| step(&setup(&tpu, &llama, format, 8), (0, len), 0).1;
    let linears = |len| parts(WeightFormat::Fp8, len)[Part::Products];
    assert!(linears(1025) == linears(1536) && linears(1025) > 1.4 * linears(1024));
    assert!(parts(WeightFormat::Nvfp4, 8192)[Part::Products] >= linears(8192));
    assert!(
        parts(WeightFormat::Nvfp4, 1)[Part::Weights]
            < 0.7 * parts(WeightFormat::Fp8, 1)[Part::Weights]
    );
}
