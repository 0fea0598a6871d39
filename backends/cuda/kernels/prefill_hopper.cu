// `attend_prefill` for Hopper, after FlashAttention-3 (Shah et al., 2024).
//
// One warpgroup fetches, and two attend with 64 rows each. Each works out the softmax of a tile of keys
// while the tensor cores still weigh the values of the one before. So a stage of shared memory holds the
// keys of one tile and the values of the one before it. Thread blocks stay for all their jobs, and
// fetch for the next while they end one.

#if WARPGROUP_KEYS
constexpr int SLABS = HEAD_DIM / 64, SLAB_BYTES = WARPGROUP_KEYS * 128, HALF_STAGE = SLABS * SLAB_BYTES;
// The stages come first, then the queries of each warpgroup.
constexpr int QUERY_SLAB_BYTES = 64 * 128, QUERIES_AT = WARPGROUP_STAGES * 2 * HALF_STAGE;

DEFINE_WGMMA(multiply_keys, WARPGROUP_KEYS, "k16.f32.f16.f16", "1, 1, 0, 0")
DEFINE_WGMMA_FROM_REGISTERS(multiply_values, HEAD_DIM, "f16", "1")

// The byte at which eight dimensions of a row lie, with the 128-byte swizzle.
DEVICE u32 swizzled(u32 row, u32 piece, u32 slab_bytes) { return piece / 8 * slab_bytes + row * 128 + (piece ^ row) % 8 * 16; }

// A tile of rows, with one key head.
struct Job {
    Tile tile;
    int position, head, table;
    Keys keys;

    // Tiles are sorted by size, so blocks take them in turn, and then in the opposite order.
    DEVICE static int index(int round) { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

    DEVICE Job(const Attention& a, const Tile* tiles, int round)
        : tile(tiles[index(round) / KV_HEADS]), position(a.tokens[tile.token].position), head(index(round) % KV_HEADS),
          table(a.table_of(a.tokens[tile.token])), keys(a, tile, position, gridDim.z) {
        keys.keep_own();
    }
};

using Place = RingPlace<WARPGROUP_STAGES>;

// A warp fetches a quarter of a tile's keys. A lane looks up one of them, and takes 16 bytes in each pass.
struct KeyFetcher {
    static constexpr int KEYS = WARPGROUP_KEYS / 4, ROW = HEAD_DIM * sizeof(Cached) / 16, PASSES = KEYS * ROW / 32;
    // Eight lanes that store at once take four pieces each of two E4M3 keys, to spare bank conflicts.
    const u32 lane = threadIdx.x % 32, first = threadIdx.x / 32 % 4 * KEYS;
    const u32 key = KV_FP8 ? lane / 4 % 2 + lane / (2 * ROW) * 2 : lane / ROW;
    const u32 piece = KV_FP8 ? lane % 4 + lane / 8 % (ROW / 4) * 4 : lane % ROW;

    DEVICE u32 key_of(int pass) const { return pass * (32 / ROW) + key; }
    DEVICE const uint4* source(const Cached* own, int pass) const { return (const uint4*)__shfl_sync(ALL_LANES, (u64)own, key_of(pass)) + piece; }

    DEVICE void copy(const Cached* own, u8* tile) const {
        UNROLL for (int pass = 0; pass < PASSES; pass++) fetch_piece((uint4*)(tile + swizzled(first + key_of(pass), piece, SLAB_BYTES)), source(own, pass), true);
    }

    DEVICE void read(const Cached* own, uint4 (&codes)[PASSES]) const {
        UNROLL for (int pass = 0; pass < PASSES; pass++) codes[pass] = __ldcg(source(own, pass));
    }

    DEVICE void widen(const uint4 (&codes)[PASSES], u8* tile) const {
        UNROLL for (int i = 0; i < 2 * PASSES; i++) {
            const uint2 low = widen_e4m3(i % 2 ? codes[i / 2].z : codes[i / 2].x), high = widen_e4m3(i % 2 ? codes[i / 2].w : codes[i / 2].y);
            *(uint4*)(tile + swizzled(first + key_of(i / 2), 2 * piece + i % 2, SLAB_BYTES)) = make_uint4(low.x, low.y, high.x, high.y);
        }
    }
};

// The last key stands in for those past the end, whose scores are masked.
DEVICE void fetch_stages(const Attention& a, Job job, Place& place, Barrier* full, Barrier* empty) {
    const Keys keys = job.keys;
    const KeyFetcher fetcher;
    auto own_key = [&](int first) { return key_at(a, job.table, job.head, min(first + (int)(fetcher.first + fetcher.lane), keys.end - 1)); };
    const Cached *values = nullptr, *current = own_key(keys.start);
    _Pragma("unroll 1") for (int first = keys.start; first < keys.end + WARPGROUP_KEYS; first += WARPGROUP_KEYS, place.advance()) {
        const bool has_keys = first < keys.end, has_values = first > keys.start;
        u8* stage = (u8*)shared_pieces + place.stage * 2 * HALF_STAGE;
        const Cached* next = own_key(first + WARPGROUP_KEYS);
        if constexpr (KV_FP8) {
            uint4 key_codes[KeyFetcher::PASSES], value_codes[KeyFetcher::PASSES];
            if (has_keys) fetcher.read(current, key_codes);
            if (has_values) fetcher.read(values, value_codes);
            place.wait_until_empty(empty);
            if (has_keys) fetcher.widen(key_codes, stage);
            if (has_values) fetcher.widen(value_codes, stage + HALF_STAGE);
            full[place.stage].arrive();
        } else {
            place.wait_until_empty(empty);
            if (has_keys) fetcher.copy(current, stage);
            if (has_values) fetcher.copy(values, stage + HALF_STAGE);
            full[place.stage].arrive_after_copies();
        }
        values = current + VALUES_OFFSET, current = next;
    }
}

// The same from `staged_keys.cu`, by one thread.
DEVICE void fetch_staged(const u8* staged, Job job, Place& place, Barrier* full, Barrier* empty) {
    constexpr u64 STRIDE = (u64)KV_HEADS * 2 * HALF_STAGE;
    const u8* keys = staged + job.tile.staged * STRIDE + job.head * 2 * HALF_STAGE;
    _Pragma("unroll 1") for (int first = 0; first < job.keys.end + WARPGROUP_KEYS; first += WARPGROUP_KEYS, keys += STRIDE, place.advance()) {
        const bool has_keys = first < job.keys.end, has_values = first > 0;
        const u32 stage = shared_address(shared_pieces) + place.stage * 2 * HALF_STAGE;
        place.wait_until_empty(empty);
        full[place.stage].arrive_and_expect((has_keys + has_values) * HALF_STAGE);
        if (has_keys) fetch_run(stage, keys, HALF_STAGE, full[place.stage]);
        if (has_values) fetch_run(stage + HALF_STAGE, keys - STRIDE + HALF_STAGE, HALF_STAGE, full[place.stage]);
    }
}

// The running softmax of a lane's part of rows g and g + 8.
struct Softmax {
    // The keys that each row sees.
    int first_keys[2], last_keys[2];
    float scale;
    float maxima[2] = {NO_SCORE, NO_SCORE}, totals[2] = {};

    // Turns the scores of the tile at `first` into weights, and gives what the earlier ones shrink by.
    DEVICE void weigh(float (&scores)[WARPGROUP_KEYS / 2], int first, float (&shrinks)[2]) {
        if (__any_sync(ALL_LANES, first + WARPGROUP_KEYS - 1 > last_keys[0] || first < first_keys[1])) {
            first += 2 * (threadIdx.x % 4);
            UNROLL for (int i = 0; i < WARPGROUP_KEYS / 2; i++) {
                const int key = i / 4 * 8 + i % 2, h = i % 4 / 2;
                if (key > last_keys[h] - first || key < first_keys[h] - first) scores[i] = NEGATIVE_INFINITY;
            }
        }
        UNROLL for (int h = 0; h < 2; h++) {
            float best[2] = {NEGATIVE_INFINITY, NEGATIVE_INFINITY}, total[2] = {};
            UNROLL for (int i = 0; i < WARPGROUP_KEYS / 4; i++) best[i % 2] = fmaxf(best[i % 2], scores[i / 2 * 4 + 2 * h + i % 2]);
            const float peak = reduce_lanes<4>(fmaxf(best[0], best[1]), Max()) * scale, maximum = peak > maxima[h] + SLACK ? peak : maxima[h];
            shrinks[h] = power_of_two(maxima[h] - maximum);
            maxima[h] = maximum;
            UNROLL for (int i = 0; i < WARPGROUP_KEYS / 4; i++) {
                float& score = scores[i / 2 * 4 + 2 * h + i % 2];
                score = power_of_two(score * scale - maximum);
                total[i % 2] += score;
            }
            totals[h] = totals[h] * shrinks[h] + (total[0] + total[1]);
        }
    }
};

DEVICE u8* queries_of(int group) { return (u8*)shared_pieces + QUERIES_AT + group * SLABS * QUERY_SLAB_BYTES; }

DEVICE void fetch_queries(const Attention& a, Job job, int group) {
    UNROLL for (int pass = 0; pass < PIECES / 2; pass++) {
        const int index = 128 * pass + threadIdx.x % 128, row = index / PIECES;
        const u16* query = a.queries + job.tile.offset(job.head, min(64 * group + row, job.tile.rows - 1));
        fetch_piece((uint4*)(queries_of(group) + swizzled(row, index % PIECES, QUERY_SLAB_BYTES)), query + index % PIECES * 8, true);
    }
}

// The job's queries are under way. It calls `fetch_next` once it is done with them.
template <class FetchNext> DEVICE void attend_stages(const Attention& a, Job job, Place& place, Barrier* full, Barrier* empty, int group, FetchNext fetch_next) {
    const Tile tile = job.tile;
    const Keys keys = job.keys;
    const int head = job.head, first_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    Softmax softmax;
    softmax.scale = KV_FP8 ? a.scale * a.kv_scales[head] : a.scale;
    UNROLL for (int h = 0; h < 2; h++) {
        const int own = job.position + (tile.first_row + min(first_row + 8 * h, tile.rows - 1)) / GROUP;
        softmax.first_keys[h] = max(own + 1 - a.window, 0), softmax.last_keys[h] = min(own, keys.end - 1);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    sync_threads(1 + group, 128);

    float scores[WARPGROUP_KEYS / 2], sums[HEAD_DIM / 2] = {}, shrinks[2];
    u32 weights[WARPGROUP_KEYS / 4];
    const Descriptor stages(shared_address(shared_pieces), SLAB_BYTES), own_queries(shared_address(queries_of(group)));
    auto wait_for_next_stage = [&] {
        Place next = place;
        next.advance(), next.wait_until_full(full), fence_async_proxy();
    };
    auto start_scores = [&] {
        pin(scores);
        start_matmuls([&] {
            UNROLL for (int d = 0; d < HEAD_DIM / 16; d++) {
                multiply_keys(scores, own_queries + (d / 4 * QUERY_SLAB_BYTES + d % 4 * 32), stages + (place.stage * 2 * HALF_STAGE + d / 4 * SLAB_BYTES + d % 4 * 32), d > 0);
            }
        });
    };
    auto start_values = [&] {
        pin(sums), pin(weights);
        start_matmuls([&] {
            UNROLL for (int k = 0; k < WARPGROUP_KEYS / 16; k++) multiply_values(sums, weights + 4 * k, stages + ((2 * place.stage + 1) * HALF_STAGE + k * 16 * 128));
        });
    };
    auto leave_stage = [&] {
        if (threadIdx.x % 32 == 0) empty[place.stage].arrive();
        place.advance();
        UNROLL for (int i = 0; i < WARPGROUP_KEYS / 4; i++) weights[i] = round_f16(scores[2 * i], scores[2 * i + 1]);
    };

    place.wait_until_full(full), fence_async_proxy();
    start_scores();
    wait_for_matmuls<0>();
    pin(scores);
    softmax.weigh(scores, keys.start, shrinks);
    wait_for_next_stage();
    leave_stage();
    _Pragma("unroll 1") for (int first = keys.start + WARPGROUP_KEYS; first < keys.end; first += WARPGROUP_KEYS) {
        start_scores();
        start_values();
        wait_for_matmuls<1>();
        pin(scores);
        softmax.weigh(scores, first, shrinks);
        pin(scores);
        // Its loop also keeps the assembler from moving the next wait ahead of the softmax.
        wait_for_next_stage();
        wait_for_matmuls<0>();
        pin(sums), pin(weights);
        leave_stage();
        if (__any_sync(ALL_LANES, fminf(shrinks[0], shrinks[1]) < 1.0f)) {
            UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) sums[i] *= shrinks[i % 4 / 2];
        }
    }
    start_values();
    sync_threads(1 + group, 128);
    fetch_next();
    const float value_scale = KV_FP8 ? a.kv_scales[KV_HEADS + head] : 1.0f;
    wait_for_matmuls<0>();
    pin(sums);
    if (threadIdx.x % 32 == 0) empty[place.stage].arrive();
    place.advance();

    const int t = threadIdx.x % 4;
    UNROLL for (int h = 0; h < 2; h++) {
        const int row = min(first_row + 8 * h, tile.rows - 1);
        const bool exists = first_row + 8 * h < tile.rows;
        const float total = reduce_lanes<4>(softmax.totals[h], Sum());
        if (gridDim.z > 1) {
            float2* partial = (float2*)(partials_of(a, PREFILL_ROWS, row, gridDim.z) + blockIdx.z * PARTIAL);
            UNROLL for (int i = 0; i < HEAD_DIM / 8 && exists; i++) partial[4 * i + t] = {sums[4 * i + 2 * h] * value_scale, sums[4 * i + 2 * h + 1] * value_scale};
            if (exists && t == 0) partial[HEAD_DIM / 2] = {softmax.maxima[h], total};
            continue;
        }
        Output output(a, tile, head, row, softmax.maxima[h], total);
        output.share *= value_scale;
        auto pair = [&](int i) { return pack_act(output(8 * i + 2 * t, sums[4 * i + 2 * h]), output(8 * i + 2 * t + 1, sums[4 * i + 2 * h + 1])); };
        // Neighbouring lanes swap a pair, so that four of them write a whole sector of 32 bytes.
        uint2* out = (uint2*)(a.out + tile.offset(head, row)) + t % 2 * 2 + t / 2;
        UNROLL for (int i = 0; i < HEAD_DIM / 8; i += 2) {
            const u32 even = pair(i), odd = pair(i + 1), other = __shfl_xor_sync(ALL_LANES, t % 2 ? even : odd, 1);
            if (exists) out[2 * i] = t % 2 ? make_uint2(other, odd) : make_uint2(even, other);
        }
    }
}

template <bool STAGED> DEVICE void attend_jobs(const Attention& a, const Tile* tiles, int jobs, const u8* staged) {
    __shared__ Barrier full[WARPGROUP_STAGES], empty[WARPGROUP_STAGES];
    if (threadIdx.x < WARPGROUP_STAGES) full[threadIdx.x].init(STAGED ? 1 : 128), empty[threadIdx.x].init(8);
    const Keys keys = Job(a, tiles, 0).keys;
    begin();
    if (keys.start >= keys.end) return;
    __syncthreads();
    // E4M3 keys and values pass through the fetchers' registers.
    constexpr int FETCHER_REGISTERS = STAGED ? 40 : !KV_FP8 ? 56 : HEAD_DIM <= 128 ? 104 : 88;
    Place place;
    if (const int group = own_warpgroup(); group == 2) {
        give_up_registers<FETCHER_REGISTERS>();
        for (int round = 0; Job::index(round) < jobs; round++) {
            if (!STAGED) fetch_stages(a, Job(a, tiles, round), place, full, empty);
            else if (threadIdx.x == 256) fetch_staged(staged, Job(a, tiles, round), place, full, empty);
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
        take_registers<(504 - FETCHER_REGISTERS) / 2>();
        fetch_queries(a, Job(a, tiles, 0), group);
        for (int round = 0; Job::index(round) < jobs; round++) {
            attend_stages(a, Job(a, tiles, round), place, full, empty, group, [&] {
                if (Job::index(round + 1) < jobs) fetch_queries(a, Job(a, tiles, round + 1), group);
            });
        }
    }
}

// There are as many `jobs` as tiles times key heads. Grid: at most a block for each job, 1, splits.
// If the keys are split, each job must have a block of its own.
extern "C" __global__ void __launch_bounds__(384, 1) attend_prefill(const Attention a, const Tile* tiles, int jobs) {
    attend_jobs<false>(a, tiles, jobs, nullptr);
}

// The same after `stage_keys`, for a layer without a window, and without splits.
extern "C" __global__ void __launch_bounds__(384, 1) attend_prefill_staged(const Attention a, const Tile* tiles, int jobs, const u8* staged) {
    attend_jobs<true>(a, tiles, jobs, staged);
}
#endif
