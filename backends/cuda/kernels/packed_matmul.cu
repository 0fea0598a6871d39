// Matmuls of packed weights and BF16 inputs on Hopper, for dense layers and for experts.
//
// Thread blocks stay for all their jobs. One thread has TMA fetch steps of 128 columns, and two
// warpgroups unpack the weights in registers while the tensor cores multiply those before. A lane
// unpacks 32 neighbouring columns, which is not the tensor cores' order, so `interleave_inputs` comes first.

struct PackedMatmul {
    Linear linear;  // for experts, its weights are those of expert 0
    const ExpertTile* tiles;  // or null
    const float* bias;        // of each expert's rows, or null
    int tile_count;
    int splits;       // blocks that share the columns; with several, `out` has a matrix for each
    int scale_bytes;  // the block scales of a row
};

using Format = PACKED_FORMAT;

// A warpgroup has ROW_BLOCKS times 64 rows.
constexpr int TILE_ROWS = 128 * ROW_BLOCKS, ROW_BYTES = 128 / Format::SPAN * 16, WEIGHT_BYTES = TILE_ROWS * ROW_BYTES;
// The inputs follow, as two slabs of 64 columns.
constexpr int SLAB_BYTES = TILE_TOKENS * 128, STAGE_BYTES = WEIGHT_BYTES + 2 * SLAB_BYTES;

#define DEFINE_WIDTH(N) DEFINE_WGMMA_FROM_REGISTERS(multiply_pairs, N, "bf16", "0")
DEFINE_WIDTH(32) DEFINE_WIDTH(64) DEFINE_WIDTH(96) DEFINE_WIDTH(128)

// Some steps of a tile. There is none if it has no tokens.
struct Job {
    int first_token, tokens = 0, split, first_step, end_step;
    int first_row, rows_before;  // the latter are those of earlier experts

    // Jobs that share weights are close together, so that those are read from memory once.
    DEVICE Job(const PackedMatmul& p, u32 index) {
        const u32 groups = (p.linear.weights.rows + TILE_ROWS - 1) / TILE_ROWS, steps = (p.linear.weights.cols + 127) / 128;
        split = index % p.splits, index /= p.splits;
        first_step = split * steps / p.splits, end_step = (split + 1) * steps / p.splits;
        if (index >= groups * p.tile_count) return;
        if (p.tiles) {
            const ExpertTile tile = p.tiles[index / groups];
            first_token = tile.first_slot, tokens = tile.slots;
            first_row = index % groups * TILE_ROWS, rows_before = tile.expert * p.linear.weights.rows;
        } else {
            first_token = index % p.tile_count * TILE_TOKENS, tokens = min(TILE_TOKENS, p.linear.tokens - first_token);
            first_row = index / p.tile_count * TILE_ROWS, rows_before = 0;
        }
    }

    DEVICE int input_bytes() const { return (tokens + 31) / 32 * 32 * 256; }

    DEVICE void fetch_weights(const PackedMatmul& p, const TensorMap& weights, int step, u32 stage, Barrier& done) const {
        weights.fetch_box(shared_address(shared_pieces) + stage * STAGE_BYTES, step * ROW_BYTES, rows_before + first_row, done, cache_policy(p.tile_count == 1));
    }

    DEVICE int first_lap() const { return min(MATMUL_STAGES, end_step - first_step); }
};

using Place = RingPlace<MATMUL_STAGES>;

// `inputs` has boxes of 32 tokens.
DEVICE void fetch_stages(const PackedMatmul& p, const TensorMap& weights, const TensorMap& inputs, Barrier* full, Barrier* empty) {
    const u32 stages = shared_address(shared_pieces);
    // Another thread fetches the first weights of a dense layer.
    int ahead = p.tiles ? 0 : Job(p, blockIdx.x).first_lap();
    inputs.prefetch();
    wait_for_previous();

    Place place;
    for (int index = blockIdx.x;; index += gridDim.x) {
        const Job job(p, index);
        if (job.tokens == 0) return;
        _Pragma("unroll 1") for (int step = job.first_step; step < job.end_step; step++, place.advance()) {
            if (ahead > 0) {
                ahead--;
            } else {
                place.wait_until_empty(empty);
                full[place.stage].arrive_and_expect(WEIGHT_BYTES + job.input_bytes());
                job.fetch_weights(p, weights, step, place.stage, full[place.stage]);
            }
            _Pragma("unroll 1") for (int token = 0; token < job.tokens; token += 32) {
                UNROLL for (int slab = 0; slab < 2; slab++) {
                    const u32 target = stages + place.stage * STAGE_BYTES + WEIGHT_BYTES + slab * SLAB_BYTES + 128 * token;
                    inputs.fetch_box(target, 256 * step + 128 * slab, job.first_token + token, full[place.stage], cache_policy(false));
                }
            }
        }
    }
}

// Without branches. Only this thread adds to the place, but with `red` it need not wait for the old value.
DEVICE void put_sum(float* place, float sum, bool exists, bool add) {
    asm volatile("{ .reg .pred adds, stores; setp.ne.b32 adds, %2, 0; setp.ne.b32 stores, %3, 0;"
                 "@adds red.global.add.f32 [%0], %1; @stores st.global.f32 [%0], %1; }"
                 ::"l"(place), "f"(sum), "r"((int)(exists && add)), "r"((int)(exists && !add)));
}

// Does a job of up to WIDTH tokens.
template <int WIDTH> DEVICE void multiply(const PackedMatmul& p, const Job& job, Place& place, Barrier* full, Barrier* empty) {
    const Matrix& matrix = p.linear.weights;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    // The lane's rows in the tile: g and g + 8 of its warp's 16, in each block.
    auto tile_row = [&](int r) { return r / 2 * 128 + threadIdx.x / 32 * 16 + r % 2 * 8 + g; };
    auto matrix_row = [&](int r) { return job.rows_before + min(job.first_row + (int)tile_row(r), matrix.rows - 1); };
    u32 next_scales[2 * ROW_BLOCKS];
    auto fetch_scales = [&](int step) {
        UNROLL for (int r = 0; r < 2 * ROW_BLOCKS; r++) next_scales[r] = Format::block_scales(matrix, matrix_row(r), min(128 * step + 32 * t, matrix.cols - 32));
    };
    fetch_scales(job.first_step);
    UNROLL for (int r = 0; r < 2 * ROW_BLOCKS; r++) {
        if (t == 0) prefetch(matrix.row_scales + matrix_row(r));
        if (t == 1 && p.bias) prefetch(p.bias + matrix_row(r));
        _Pragma("unroll 1") for (int at = 64 * t; Format::BLOCKS > 0 && at < p.scale_bytes; at += 256) prefetch(matrix.block_scales + (u64)matrix_row(r) * p.scale_bytes + at);
    }

    float sums[ROW_BLOCKS][WIDTH / 2] = {};
    // A turn is half of a step's columns in one block. Two sets of registers take the turns alternately.
    u32 operands[2][16];
    _Pragma("unroll 1") for (int step = job.first_step; step < job.end_step; step++, place.advance()) {
        const u8* stage = (const u8*)shared_pieces + place.stage * STAGE_BYTES;
        const Descriptor inputs(shared_address(stage) + WEIGHT_BYTES);
        u32 scales[2 * ROW_BLOCKS];
        UNROLL for (int r = 0; r < 2 * ROW_BLOCKS; r++) scales[r] = next_scales[r];
        fetch_scales(step + 1);
        place.wait_until_full(full);
        // The rows of a block, in the half that a turn takes. They are read a turn ahead.
        Span spans[2];
        auto read_spans = [&](int turn) {
            UNROLL for (int r = 0; r < 2; r++) {
                const uint4* row = (const uint4*)(stage + tile_row(turn % ROW_BLOCKS * 2 + r) * ROW_BYTES);
                spans[r] = {row[ROW_BYTES == 128 ? (2 * t + turn / ROW_BLOCKS) ^ g : t], scales[turn % ROW_BLOCKS * 2 + r]};
            }
        };
        read_spans(0);
        UNROLL for (int turn = 0; turn < 2 * ROW_BLOCKS; turn++) {
            const int block = turn % ROW_BLOCKS, half = turn / ROW_BLOCKS;
            u32(&own)[16] = operands[turn % 2];
            UNROLL for (int i = 0; i < 4; i++) {
                const int octet = 2 * half + i / 2, r = i % 2;
                u32 pairs[4];
                Format::unpack(spans[r], octet % (Format::SPAN / 8), pairs);
                UNROLL for (int j = 0; j < 4; j++) own[i / 2 * 8 + 2 * j + r] = pairs[j];
            }
            if (turn + 1 < 2 * ROW_BLOCKS) read_spans(turn + 1);
            pin(own), pin(sums[block]);
            start_matmuls([&] {
                UNROLL for (int k = 0; k < 4; k++) multiply_pairs(sums[block], own + 4 * k, inputs + (half * SLAB_BYTES + 32 * k));
            });
            wait_for_matmuls<1>();
        }
        // The assembler runs matmuls one by one if any is under way at the end of this loop.
        wait_for_matmuls<0>();
        // They have used all loads from the stage, so it needs no fence.
        if (threadIdx.x % 32 == 0) empty[place.stage].arrive();
    }

    UNROLL for (int block = 0; block < ROW_BLOCKS; block++) pin(sums[block]);
    UNROLL for (int r = 0; r < 2 * ROW_BLOCKS; r++) {
        const int row = job.first_row + tile_row(r), tokens = row < matrix.rows ? job.tokens - 2 * t : 0;
        const float scale = __ldg(matrix.row_scales + matrix_row(r)), bias = p.bias ? __ldg(p.bias + matrix_row(r)) : 0.0f;
        float* out = p.linear.out + ((u64)job.split * p.linear.tokens + job.first_token + 2 * t) * p.linear.out_stride + row;
        UNROLL for (int i = 0; i < WIDTH / 4; i++) {
            const int token = i / 2 * 8 + i % 2;
            put_sum(out + token * p.linear.out_stride, sums[r / 2][i / 2 * 4 + r % 2 * 2 + i % 2] * scale + bias, token < tokens, p.linear.add);
        }
    }
}

// Blocks without a job keep the next kernel from crowding onto their multiprocessors.
extern "C" __global__ void __launch_bounds__(384, 1)
packed_matmul(const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap inputs, const PackedMatmul p) {
    __shared__ Barrier full[MATMUL_STAGES], empty[MATMUL_STAGES], landed[MATMUL_STAGES];
    let_next_start();
    if (!p.tiles && Job(p, blockIdx.x).tokens == 0) return wait_for_previous();
    if (threadIdx.x < MATMUL_STAGES) full[threadIdx.x].init(1), empty[threadIdx.x].init(8), landed[threadIdx.x].init(1);
    if (threadIdx.x == 256) weights.prefetch();
    fence_async_proxy();
    __syncthreads();
    if (own_warpgroup() == 2) {
        if (ROW_BLOCKS > 1) give_up_registers<40>();
        if (threadIdx.x == 256) fetch_stages(p, weights, inputs, full, empty);
        if (threadIdx.x == 288 && !p.tiles) {
            const Job job(p, blockIdx.x);
            fetch_first_weights(job.first_lap(), WEIGHT_BYTES, job.input_bytes(), landed, full, [&](int stage, Barrier& done) {
                job.fetch_weights(p, weights, job.first_step + stage, stage, done);
            });
        }
    } else {
        if (ROW_BLOCKS > 1) take_registers<232>();
        wait_for_previous();
        Place place;
        for (int index = blockIdx.x;; index += gridDim.x) {
            const Job job(p, index);
            const int width = __shfl_sync(ALL_LANES, (job.tokens + 31) / 32 * 32, 0);
            if (width == 0) return;
            if (width == 32) multiply<32>(p, job, place, full, empty);
            else if (width == 64) multiply<64>(p, job, place, full, empty);
            else if (TILE_TOKENS > 64 && width == 96) multiply<96>(p, job, place, full, empty);
            else if (TILE_TOKENS > 64) multiply<128>(p, job, place, full, empty);
        }
    }
}
