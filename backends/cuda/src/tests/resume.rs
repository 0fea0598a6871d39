//! Checkpoints, resumed states and freed windows against the reference, in a pool whose blocks are
//! shuffled and full of NaN.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::result::memset_d8_async;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use terrace_kvcache::BlockId;
use terrace_model::{Model, Quant, Weights, reference};
use terrace_scheduler::{Batch, BlockTables, Chunk, StateCheckpoint, TokenId};
use terrace_spec::ModelSpec;

use super::agreement::{TOLERANCE, prompts};
use super::{gpu, hybrids};
use crate::CudaBackend;

const TOKENS: usize = 480;
const BLOCK_SIZE: usize = 16;

/// One text, whose keys and values all chunks share.
struct Rig {
    cuda: CudaBackend,
    tokens: Vec<TokenId>,
    expected: Vec<Vec<f32>>,
    tables: BlockTables,
    free: Vec<u32>,
}

impl Rig {
    fn new(spec: &ModelSpec, quant: Option<Quant>) -> Option<Self> {
        let (gpu, weights) = (gpu()?, Weights::dummy(spec.clone(), quant).unwrap());
        let cuda = CudaBackend::load(gpu.clone(), &weights, &hybrids::roomy(BLOCK_SIZE)).unwrap();
        // SAFETY: the range is the pool. All ones are NaN in f32, f16 and E4M3.
        unsafe {
            memset_d8_async(cuda.cache.address.0, 0xff, cuda.cache.bytes, gpu.stream.cu_stream())
        }
        .unwrap();
        let mut free: Vec<_> = (0..cuda.info().blocks).collect();
        free.shuffle(&mut StdRng::seed_from_u64(0));
        let blocks = &mut std::iter::from_fn(|| free.pop());
        let tables = BlockTables::take(cuda.info().groups, TOKENS / BLOCK_SIZE, blocks);
        let tokens = prompts(&[TOKENS]).remove(0);
        let expected = reference::logits(&weights, &tokens).unwrap().to_vec2().unwrap();
        Some(Self { cuda, tokens, expected, tables, free })
    }

    fn new_state(&mut self) -> Vec<BlockId> {
        let rest = self.free.len() - self.cuda.info().groups.state_blocks;
        self.free.drain(rest..).map(BlockId).collect()
    }

    /// It has no blocks for the rows that have left its window.
    fn chunk(&self, range: Range<usize>, state: Vec<BlockId>) -> Chunk {
        let groups = self.cuda.info().groups;
        let window_start = groups.tail(range.start / BLOCK_SIZE).start;
        let window = self.tables.window[window_start * groups.window_width..].to_vec();
        let tables = BlockTables { full: self.tables.full.clone(), window, window_start, state };
        Chunk::of_tokens(range.start, self.tokens[range].into(), Arc::new(tables))
    }

    fn resumed(&mut self, checkpoint: &StateCheckpoint, len: usize) -> Chunk {
        let (start, state) = (checkpoint.position, self.new_state());
        Chunk {
            initial_state: Some(checkpoint.blocks.clone()),
            ..self.chunk(start..start + len, state)
        }
    }

    /// Runs a step, and returns each chunk's mean difference of logits.
    fn run(&mut self, chunks: Vec<Chunk>) -> Vec<f32> {
        let batch = Batch { chunks };
        let mut found = self.cuda.logits(&batch).unwrap().into_iter();
        let error = |chunk: &Chunk| {
            let expected = self.expected[chunk.start..][..chunk.len].concat();
            let errors = expected.iter().zip(&mut found).map(|(a, b)| (a - b).abs());
            errors.sum::<f32>() / expected.len() as f32
        };
        batch.chunks.iter().map(error).collect()
    }

    /// Goes through the text, and saves a checkpoint in each step that names a position.
    fn advance(
        &mut self,
        steps: &[(Range<usize>, Option<usize>)],
    ) -> (Vec<f32>, Vec<StateCheckpoint>) {
        let (mut errors, mut saved) = (Vec::new(), Vec::new());
        for (range, position) in steps.iter().cloned() {
            let checkpoint = position
                .map(|position| StateCheckpoint { position, blocks: self.new_state().into() });
            saved.extend(checkpoint.clone());
            let chunk = self.chunk(range, self.tables.state.clone());
            errors.extend(self.run(vec![Chunk { checkpoint, ..chunk }]));
        }
        (errors, saved)
    }
}

fn assert_resumes(spec: &ModelSpec, quant: Option<Quant>) {
    let Some(mut rig) = Rig::new(spec, quant) else { return };
    // Chunks that are shorter than the convolution come first, and the last four replay one graph.
    let (mut errors, saved) = rig.advance(&[
        (0..1, None),
        (1..3, Some(2)),
        (3..253, Some(208)),
        (253..420, Some(420)),
        (420..450, Some(421)),
        (450..466, None),
        (466..467, None),
        (467..468, Some(468)),
        (468..469, None),
        (469..470, None),
    ]);
    // A mixed step, then a padded one that only decodes, and again to see that checkpoints last.
    for lens in [[70, 1, 1, 2, 12], [1; 5], [1; 5]] {
        let chunks =
            saved.iter().zip(lens).map(|(checkpoint, len)| rig.resumed(checkpoint, len)).collect();
        errors.extend(rig.run(chunks));
    }
    let case = format!("{} with {:?} in {quant:?}", spec.family(), spec.activation);
    println!("{case}: mean logit differences {errors:.3?}");
    // In a chunk of one token, nothing averages out an expert that was just missed.
    let limit = if spec.moe().is_some() { 4.0 } else { 1.0 } * TOLERANCE;
    let mean = errors.iter().sum::<f32>() / errors.len() as f32;
    assert!(mean <= TOLERANCE && errors.iter().all(|&error| error <= limit), "{case}");
}

/// The tests of some of [`hybrids::families`].
macro_rules! resumes {
    ($($family:ident: $index:literal),*) => { $(
        mod $family {
            use super::*;

            #[test]
            fn resumes_in_bf16() {
                assert_resumes(&hybrids::families()[$index], None);
            }

            #[test]
            fn resumes_in_mxfp4() {
                assert_resumes(&hybrids::families()[$index], Some(Quant::Mxfp4));
            }
        }
    )* };
}

resumes!(qwen3_5: 0, qwen3_5_moe: 1, gemma4: 2, gemma4_moe: 3, gpt_oss: 4);

#[test]
fn the_wrong_checkpoint_fails_the_comparison() {
    let Some(mut rig) = Rig::new(&hybrids::families()[0], None) else { return };
    let (_, saved) = rig.advance(&[(0..60, Some(48)), (60..90, Some(64))]);
    let wrong = StateCheckpoint { position: 64, ..saved[0].clone() };
    let [right, wrong] = [&saved[1], &wrong].map(|checkpoint| {
        let chunk = rig.resumed(checkpoint, 20);
        rig.run(vec![chunk])[0]
    });
    println!("mean logit difference {right:.4} from the right checkpoint, {wrong:.4} from another");
    assert!(right <= TOLERANCE && wrong > 4.0 * TOLERANCE);
}
