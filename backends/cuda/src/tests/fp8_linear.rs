//! Linear operations on the FP8 tensor cores against plain sums of the same rounded inputs.

use half::bf16;
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::json;
use terrace_model::minifloat::{decode_e4m3, encode_e4m3};
use terrace_model::{Format, KvDtype};

use super::linear::random_matrix;
use super::{gpu, spec_with};
use crate::Gpu;
use crate::blas::Blas;
use crate::fp8_linear::Fp8Linear;
use crate::launch::Kernels;
use crate::linear::Finish;
use crate::memory::Buffer;
use crate::modules::KernelConfig;
use crate::pool::PoolLayout;
use crate::stack::Stack;

/// Neither side is a whole number of tiles.
const ROWS: usize = 1104;
const COLS: usize = 4640;

fn round_rows(mut values: Vec<f32>) -> Vec<f32> {
    for row in values.chunks_mut(COLS) {
        let factor = 448.0 / row.iter().fold(0.0, |peak, x| x.abs().max(peak));
        row.iter_mut().for_each(|x| *x = decode_e4m3(encode_e4m3(*x * factor)) / factor);
    }
    values
}

fn check(gpu: &Gpu) {
    let spec = &spec_with(json!({"intermediate_size": COLS}));
    let (pool, dense) = (&PoolLayout::new(spec, 16, KvDtype::Auto), Format::Bf16);
    let config =
        KernelConfig { spec, pool, target: gpu.target, dense, quantized: vec![Format::Fp8] };
    let (kernels, blas) =
        (Kernels::load(gpu, &config.main()).unwrap(), Blas::new(gpu, dense).unwrap());
    let Some(fp8) = Fp8Linear::new(gpu, &config, 1000, ROWS).unwrap() else { return };
    let rng = &mut StdRng::seed_from_u64(0);
    let matrix = random_matrix(rng, ROWS, COLS, 0.5, Format::Fp8);
    let (weights, stacks) = (matrix.values(), Stack::upload_all(gpu, &[matrix], dense).unwrap());

    for tokens in [33, 64, 130, 250, 999] {
        let x = random_matrix(rng, tokens, COLS, 1.0, dense);
        let (inputs, rounded) =
            (Buffer::holding(gpu, &[x.codes()]).unwrap(), round_rows(x.values()));
        let run = |finish, out: &Buffer| {
            assert!(fp8.takes(tokens, &stacks));
            // SAFETY: the buffers have these sizes.
            unsafe {
                fp8.round(&kernels, tokens, &inputs, COLS).unwrap();
                let unsummed =
                    fp8.multiply((&kernels, &blas), tokens, &stacks[0], finish, out).unwrap();
                unsummed.into_iter().for_each(|it| it.sum(&kernels).unwrap());
            }
        };
        // A row beyond the last must stay as it is.
        let poisoned = || Buffer::holding(gpu, &[&vec![u32::MAX; (tokens + 1) * ROWS]]).unwrap();
        let (twice, gated) = (poisoned(), poisoned());
        run(Finish::Store, &twice);
        run(Finish::Add, &twice);
        run(Finish::Gate, &gated);
        let twice = twice.read::<f32>((tokens + 1) * ROWS).unwrap();
        let gated = gated.read::<u16>((tokens + 1) * ROWS / 2).unwrap();
        let gated = Vec::from_iter(gated.into_iter().map(|bits| bf16::from_bits(bits).to_f32()));
        assert!(
            twice[tokens * ROWS..].iter().chain(&gated[tokens * ROWS / 2..]).all(|it| it.is_nan())
        );
        assert!(
            twice[..tokens * ROWS]
                .iter()
                .chain(&gated[..tokens * ROWS / 2])
                .all(|it| it.is_finite())
        );

        // Every seventh token, which reaches each place in a chunk of 16, and the last.
        for token in (0..tokens).step_by(7).chain([tokens - 1]) {
            let dot =
                |w: &[f32]| w.iter().zip(&rounded[token * COLS..]).map(|(w, x)| w * x).sum::<f32>();
            let sums = Vec::from_iter(weights.chunks(COLS).map(dot));
            let gate = |row: usize| sums[row] / (1.0 + (-sums[row]).exp()) * sums[ROWS / 2 + row];
            for (found, expected) in [
                (&twice, Vec::from_iter(sums.iter().map(|sum| 2.0 * sum))),
                (&gated, Vec::from_iter((0..ROWS / 2).map(gate))),
            ] {
                let pairs = expected.iter().zip(&found[token * expected.len()..]);
                let error: f32 = pairs.map(|(a, b)| (a - b).powi(2)).sum();
                let error = (error / expected.iter().map(|a| a * a).sum::<f32>()).sqrt();
                // Sums pass through BF16. Unrounded inputs would differ by 0.025.
                assert!(
                    error < 0.012,
                    "token {token} of {tokens}, {} wide: {error}",
                    expected.len()
                );
            }
        }
    }
}

#[test]
fn tiles_that_are_split_agree() {
    gpu().iter().for_each(check);
}

#[test]
fn blocks_that_take_many_tiles_agree() {
    gpu().into_iter().for_each(|gpu| check(&Gpu { multiprocessors: 4, ..gpu }));
}

/// As on Ada and Blackwell.
#[test]
fn cublaslt_agrees() {
    let Some(mut gpu) = gpu() else { return };
    gpu.target.hopper = false;
    check(&gpu);
}
