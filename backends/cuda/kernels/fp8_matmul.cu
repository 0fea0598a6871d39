// Matmuls of E4M3 weights and E4M3 inputs on Hopper, with the scales, the gate and the residual sum fused in.
//
// A tile is 128 rows of weights by TILE_TOKENS tokens. Thread blocks stay for all their tiles, in
// clusters of two that take neighbouring rows and fetch half of the inputs each, for both. In a block,
// one thread keeps TMA busy, two warpgroups multiply 64 rows each, and three warps write out the
// tile before, which they get in bf16 through shared memory.

struct Fp8Matmul {
    const float* row_scales;
    const float* token_scales;
    void* out;  // with several splits, a matrix for each
    int rows;
    int tokens;
    int steps;   // of 128 columns
    int splits;  // blocks that share the steps of a tile; 1 if any block has several jobs
    Finish finish;
};

constexpr int WEIGHT_BYTES = 128 * 128, STAGE_BYTES = WEIGHT_BYTES + TILE_TOKENS * 128;
// A chunk is 16 tokens of a tile. Shared memory has room to hand over this many at once, behind the stages.
constexpr int CHUNKS = TILE_TOKENS / 16, HANDED = CHUNKS < 8 ? CHUNKS : 8;
// The tiles of tokens that go through all rows together, so that their inputs stay in L2.
constexpr int TOKEN_GROUP = 8;

DEFINE_WGMMA(multiply_e4m3, TILE_TOKENS, "k32.f32.e4m3.e4m3", "1, 1")

// A block's part of the work: some steps of one tile.
struct Job {
    int row_tile, first_token, split, first_step, end_step;

    DEVICE static int row_pairs(const Fp8Matmul& p) { return (p.rows + 255) / 256; }
    DEVICE static int token_tiles(const Fp8Matmul& p) { return (p.tokens + TILE_TOKENS - 1) / TILE_TOKENS; }
    DEVICE static int count(const Fp8Matmul& p) { return row_pairs(p) * token_tiles(p) * p.splits; }

    // The job of this block, of those that a cluster has at `index`.
    DEVICE Job(const Fp8Matmul& p, u32 index) {
        const u32 pair = index / p.splits, group_size = TOKEN_GROUP * row_pairs(p);
        const u32 first_of_group = pair / group_size * TOKEN_GROUP, width = min(TOKEN_GROUP, token_tiles(p) - (int)first_of_group);
        row_tile = pair % group_size / width * 2 + blockIdx.x % 2;
        first_token = (first_of_group + pair % group_size % width) * TILE_TOKENS;
        split = index % p.splits;
        first_step = (u32)(split * p.steps) / p.splits, end_step = (u32)((split + 1) * p.steps) / p.splits;
    }

    DEVICE int first_lap() const { return min(MATMUL_STAGES, end_step - first_step); }
};

struct Barriers {
    Barrier full[MATMUL_STAGES], empty[MATMUL_STAGES], landed[MATMUL_STAGES];
    // Of the room for handing over.
    Barrier handed, written;
};

// `weights` has the dimensions column, row of eight, first or second eight, and group. The second
// eight are the next rows, or for GATE the ups of the first.
DEVICE void fetch_weights(const Fp8Matmul& p, const TensorMap& weights, int row_tile, int step, u32 stage, Barrier& done) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3, %3, %4}], [%5], %6;"
                 ::"r"(shared_address(shared_pieces) + stage * STAGE_BYTES), "l"(&weights), "r"(128 * step), "r"(0), "r"(8 * row_tile),
                 "r"(done.address()), "l"(cache_policy(p.tokens <= TILE_TOKENS)) : "memory");
}

// Fills the stages, but for the first weights.
DEVICE void fetch_stages(const Fp8Matmul& p, const TensorMap& weights, const TensorMap& inputs, Barriers& barriers) {
    Barrier *const full = barriers.full, *const empty = barriers.empty;
    const u32 stages = shared_address(shared_pieces), half = blockIdx.x % 2;
    int ahead = Job(p, blockIdx.x / 2).first_lap();
    inputs.prefetch();
    wait_for_previous();

    RingPlace<MATMUL_STAGES> place;
    for (int index = blockIdx.x / 2; index < Job::count(p); index += gridDim.x / 2) {
        const Job job(p, index);
        _Pragma("unroll 1") for (int step = job.first_step; step < job.end_step; step++, place.advance()) {
            if (ahead > 0) {
                ahead--;
            } else {
                place.wait_until_empty(empty);
                full[place.stage].arrive_and_expect(STAGE_BYTES);
                fetch_weights(p, weights, job.row_tile, step, place.stage, full[place.stage]);
            }
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                         ::"r"(stages + place.stage * STAGE_BYTES + WEIGHT_BYTES + half * TILE_TOKENS * 64), "l"(&inputs), "r"(128 * step),
                         "r"(job.first_token + half * TILE_TOKENS / 2), "r"(full[place.stage].address()), "h"((u16)3) : "memory");
        }
    }
    // The block must outlive the other's last arrivals.
    for (int i = 0; i < MATMUL_STAGES; i++, place.advance()) place.wait_until_empty(empty);
}

static_assert(!ACT_F16, "sums without their scales need the range of bf16");

DEVICE float bf16_value(u32 pair, int index) { return __uint_as_float(index ? pair & 0xffff0000u : pair << 16); }

// Rounds a chunk of a warp's sums. Each pair is two tokens of a row.
DEVICE uint4 round_chunk(const float (&sums)[TILE_TOKENS / 2], int chunk) {
    const float* v = sums + 8 * chunk;
    return make_uint4(pack_act(v[0], v[1]), pack_act(v[2], v[3]), pack_act(v[4], v[5]), pack_act(v[6], v[7]));
}

// In shared memory a token has 16 pieces of eight rows, in an order that spares bank conflicts.
DEVICE int place_of(int token, int piece) { return 16 * token + (piece ^ token % 8); }

DEVICE void put_chunk(uint4 pairs, uint4* room, int chunk) {
    const u32 lane = threadIdx.x % 32;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(shared_address(room + 256 * chunk + place_of(lane / 16 * 8 + lane % 8, threadIdx.x / 32 * 2 + lane / 8 % 2))),
                 "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w) : "memory");
}

DEVICE void add_to(float4* target, float4 v) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0
    *target = *target + v;
#else
    // Only this thread adds to it, but this way it need not wait for the old value.
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
#endif
}

// Scales the sums of a tile and writes them out. A lane has four columns of the result.
struct Writer {
    float4 row_scales[2];
    float token_scales[(TILE_TOKENS + 31) / 32];
    int column, width, first_token, tokens;

    DEVICE Writer(const Fp8Matmul& p, Job job) {
        const int lane = threadIdx.x % 32;
        width = p.finish == GATE ? p.rows / 2 : p.rows;
        column = p.finish == GATE ? 64 * job.row_tile + 4 * (lane % 16) : 128 * job.row_tile + 4 * lane;
        first_token = job.split * p.tokens + job.first_token, tokens = column < width ? p.tokens - job.first_token : 0;
        UNROLL for (int i = 0; i < 2; i++) row_scales[i] = __ldg((const float4*)(p.row_scales + min(column + i * width, p.rows - 4)));
        UNROLL for (int i = 0; 32 * i < TILE_TOKENS; i++) token_scales[i] = __ldcg(p.token_scales + min(job.first_token + 32 * i + lane, p.tokens - 1));
    }

    // Writes the tokens from FIRST to END, which `room` holds, together with the other `warps`.
    template <int FIRST, int END> DEVICE void write(const Fp8Matmul& p, const uint4* room, int warp, int warps) const {
        const int lane = threadIdx.x % 32;
        auto scaled = [&](int token, int piece, float of_token, float4 rows) {
            const uint2 sums = ((const uint2*)(room + place_of(token - FIRST, piece)))[lane % 2];
            return float4{bf16_value(sums.x, 0) * rows.x * of_token, bf16_value(sums.x, 1) * rows.y * of_token,
                          bf16_value(sums.y, 0) * rows.z * of_token, bf16_value(sums.y, 1) * rows.w * of_token};
        };
        // A warp takes four tokens at a time.
        _Pragma("unroll 1") for (int first = FIRST + 4 * warp; first < END; first += 4 * warps) {
            float own_scale = token_scales[FIRST / 32];
            UNROLL for (int i = FIRST / 32 + 1; 32 * i < END; i++) own_scale = first >= 32 * i ? token_scales[i] : own_scale;
            auto scale_of = [&](int token) { return __shfl_sync(ALL_LANES, own_scale, token); };
            const u64 at = (u64)(first_token + first) * width + column;
            if (p.finish == GATE) {
                uint2 results[2];
                UNROLL for (int i = 0; i < 2; i++) {
                    const int token = first + 2 * i + lane / 16;
                    const float scale = scale_of(token);
                    const float4 g = scaled(token, lane % 16 / 2 * 2, scale, row_scales[0]), u = scaled(token, lane % 16 / 2 * 2 + 1, scale, row_scales[1]);
                    results[i] = make_uint2(pack_act(gated(g.x, u.x), gated(g.y, u.y)), pack_act(gated(g.z, u.z), gated(g.w, u.w)));
                }
                UNROLL for (int i = 0; i < 2; i++) {
                    if (first + 2 * i + lane / 16 < tokens) *(uint2*)((u16*)p.out + at + (2 * i + lane / 16) * width) = results[i];
                }
                continue;
            }
            float4 results[4];
            UNROLL for (int i = 0; i < 4; i++) results[i] = scaled(first + i, lane / 2, scale_of(first + i), row_scales[0]);
            UNROLL for (int i = 0; i < 4; i++) {
                float4* out = (float4*)((float*)p.out + at + i * width);
                if (first + i < tokens && p.finish == ADD) add_to(out, results[i]);
                if (first + i < tokens && p.finish == STORE) *out = results[i];
            }
        }
    }
};

DEVICE uint4* handing_room() { return shared_pieces + MATMUL_STAGES * STAGE_BYTES / 16; }

// Writes out all of the block's tiles but the last, as one of three warps.
DEVICE void write_tiles(const Fp8Matmul& p, Barriers& barriers, int warp) {
    wait_for_previous();
    RingPlace<1> place;
    for (int index = blockIdx.x / 2; index + gridDim.x / 2 < Job::count(p); index += gridDim.x / 2) {
        const Writer writer(p, Job(p, index));
        UNROLL for (int part = 0; part * HANDED < CHUNKS; part++, place.advance()) {
            place.wait_until_full(&barriers.handed);
            if (part == 0) writer.write<0, 16 * HANDED>(p, handing_room(), warp, 3);
            else if constexpr (CHUNKS > HANDED) writer.write<16 * HANDED, TILE_TOKENS>(p, handing_room(), warp, 3);
            __syncwarp();
            if (threadIdx.x % 32 == 0) barriers.written.arrive();
        }
    }
}

template <int COUNT, class Chunk> DEVICE void hand_over(Barriers& barriers, RingPlace<1>& place, Chunk chunk) {
    place.wait_until_empty(&barriers.written);
    UNROLL for (int c = 0; c < COUNT; c++) put_chunk(chunk(c), handing_room(), c);
    __syncwarp();
    if (threadIdx.x % 32 == 0) barriers.handed.arrive();
    place.advance();
}

DEVICE void multiply_tiles(const Fp8Matmul& p, Barriers& barriers, int group) {
    const int lane = threadIdx.x % 32;
    const Descriptor stages(shared_address(shared_pieces));
    RingPlace<MATMUL_STAGES> place;
    RingPlace<1> handing;
    // The chunks that found no room wait in registers until the middle of the next tile.
    uint4 held[CHUNKS > HANDED ? CHUNKS - HANDED : 1];
    float sums[TILE_TOKENS / 2];
    auto multiply = [&](int steps, bool holds) {
        u32 last_stage;
        _Pragma("unroll 1") for (int step = 0; step < steps; step++, place.advance()) {
            const Descriptor stage = stages + place.stage * STAGE_BYTES;
            place.wait_until_full(barriers.full);
            pin(sums);
            start_matmuls([&] {
                UNROLL for (int k = 0; k < 128; k += 32) multiply_e4m3(sums, stage + (group * WEIGHT_BYTES / 2 + k), stage + (WEIGHT_BYTES + k), k > 0 || step > 0);
            });
            wait_for_matmuls<1>();
            if (step > 0 && lane < 2) barriers.empty[last_stage].arrive_in(lane);
            last_stage = place.stage;
            if (CHUNKS > HANDED && holds && step == steps / 2) hand_over<CHUNKS - HANDED>(barriers, handing, [&](int c) { return held[c]; });
        }
        wait_for_matmuls<0>();
        pin(sums);
        if (lane < 2) barriers.empty[last_stage].arrive_in(lane);
    };

    const int earlier = (Job::count(p) - 1 - blockIdx.x / 2) / (gridDim.x / 2);
    for (int tile = 0; tile < earlier; tile++) {
        multiply(p.steps, tile > 0);
        hand_over<HANDED>(barriers, handing, [&](int c) { return round_chunk(sums, c); });
        UNROLL for (int c = HANDED; c < CHUNKS; c++) held[c - HANDED] = round_chunk(sums, c);
    }
    // These warps write the last tile out themselves, through the stages.
    const Job last(p, blockIdx.x / 2 + earlier * (gridDim.x / 2));
    wait_for_previous();
    const Writer writer(p, last);
    multiply(last.end_step - last.first_step, earlier > 0);
    sync_threads(1, 256);
    UNROLL for (int c = 0; c < CHUNKS; c++) put_chunk(round_chunk(sums, c), shared_pieces, c);
    sync_threads(1, 256);
    writer.write<0, TILE_TOKENS>(p, shared_pieces, threadIdx.x / 32, 8);
}

// Grid: an even number of blocks. Those without a job keep the next kernel from crowding onto their multiprocessors.
extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(2, 1, 1)
fp8_matmul(const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap inputs, const Fp8Matmul p) {
    __shared__ Barriers barriers;
    let_next_start();
    if (blockIdx.x / 2 >= Job::count(p)) return wait_for_previous();
    if (threadIdx.x == 0) {
        // A stage is empty once the eight warps of both blocks are done with it.
        UNROLL for (int i = 0; i < MATMUL_STAGES; i++) barriers.full[i].init(1), barriers.empty[i].init(16), barriers.landed[i].init(1);
        barriers.handed.init(8), barriers.written.init(3);
    }
    if (threadIdx.x == 256) weights.prefetch();
    __syncwarp();
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    // Narrow tiles need few registers, and leave the rest to the small kernels before and after.
    constexpr bool WIDE = TILE_TOKENS > 128;
    if (const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); warp >= 8) {
        if (WIDE) give_up_registers<72>();
        if (threadIdx.x == 288) {
            const Job job(p, blockIdx.x / 2);
            fetch_first_weights(job.first_lap(), WEIGHT_BYTES, STAGE_BYTES - WEIGHT_BYTES, barriers.landed, barriers.full, [&](int stage, Barrier& done) {
                fetch_weights(p, weights, job.row_tile, job.first_step + stage, stage, done);
            });
        }
        __syncwarp();
        if (warp > 8) write_tiles(p, barriers, warp - 9);
        else if (threadIdx.x == 256) fetch_stages(p, weights, inputs, barriers);
    } else {
        if (WIDE) take_registers<216>();
        multiply_tiles(p, barriers, warp / 4);
    }
}
