// Causal flash attention over the paged cache.
//
// The query heads that share a key head count as rows of one matmul: row r of a chunk is head
// r % GROUP of its group, at token r / GROUP. Where a step has too few rows to fill the GPU, thread
// blocks also split the keys, and `merge_splits` joins their results.

// Stands for the maximum of no scores; unlike infinity, it can be subtracted from itself.
constexpr float NO_SCORE = -1e30f;
// The sums of a row over some of its keys, then their maximum and their total.
constexpr int PARTIAL = HEAD_DIM + 2;

// Query rows of one chunk. `rows` is 0 where a graph's batch is padded.
struct Tile {
    int token;  // the chunk's first
    int first_row;
    int rows;

    // Where a row of it lies in `queries` and `out`.
    DEVICE u64 offset(int head, int row) const {
        row += first_row;
        return ((u64)(token + row / GROUP) * HEADS + head * GROUP + row % GROUP) * HEAD_DIM;
    }
};

// The keys that any row of a tile sees, in splits of whole tiles of keys; so few keys leave splits unused.
struct Keys {
    int start, end, span;

    DEVICE Keys(const Attention& a, Tile tile, int position, int splits) {
        start = max(position + tile.first_row / GROUP + 1 - a.window, 0);
        end = position + (tile.first_row + tile.rows - 1) / GROUP + 1;
        span = (end - start + splits * KEY_TILE - 1) / (splits * KEY_TILE) * KEY_TILE;
    }

    // Keeps this block's split, and says whether it has any.
    DEVICE bool keep_own() {
        start += blockIdx.z * span;
        end = min(start + span, end);
        return start < end;
    }
};

DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The running softmax of a warp's 16 query rows. A lane has a part of rows g and g + 8.
struct Rows {
    u32 queries[HEAD_DIM / 16][4];
    int positions[2];
    float maxima[2];  // in units of log 2
    float totals[2];
    float sums[HEAD_DIM / 8][4];

    // Takes the rows from `first` on, of a chunk that starts at `position`. `query` finds one.
    template <class Query> DEVICE Rows(Tile tile, int position, int first, Query query) : totals{}, sums{} {
        UNROLL for (int h = 0; h < 2; h++) {
            const int row = min(first + 8 * h + (int)threadIdx.x % 32 / 4, tile.rows - 1);
            positions[h] = position + (tile.first_row + row) / GROUP;
            maxima[h] = NO_SCORE;
            const u32* pairs = (const u32*)query(row) + threadIdx.x % 4;
            UNROLL for (int d = 0; d < HEAD_DIM / 8; d++) queries[d / 2][d % 2 * 2 + h] = pairs[4 * d];
        }
    }

    // Takes in KEYS keys from `offset` on, of a tile that starts at position `first`.
    template <int KEYS> DEVICE void absorb(const uint4* tile, int first, int offset, int window, float scale) {
        float scores[KEYS / 8][4];
        score_keys<KEYS>(scores, queries, tile, offset);
        first += offset;
        if (__any_sync(ALL_LANES, first + KEYS - 1 > positions[0] || positions[1] - first >= window)) {
            UNROLL for (int i = 0; i < KEYS / 2; i++) {
                const u32 age = positions[i % 4 / 2] - (first + i / 4 * 8 + 2 * (threadIdx.x % 4) + i % 2);
                if (age >= window) scores[i / 4][i % 4] = NEGATIVE_INFINITY;
            }
        }

        u32 weights[KEYS / 16][4];
        float shrinks[2];
        UNROLL for (int h = 0; h < 2; h++) {
            float best = NEGATIVE_INFINITY;
            UNROLL for (int i = 0; i < KEYS / 4; i++) best = fmaxf(best, scores[i / 2][2 * h + i % 2]);
            best = fmaxf(maxima[h], reduce_lanes<4>(best, Max()) * scale);
            shrinks[h] = power_of_two(maxima[h] - best);
            maxima[h] = best;
            totals[h] *= shrinks[h];
            UNROLL for (int k = 0; k < KEYS / 8; k++) {
                const float low = power_of_two(scores[k][2 * h] * scale - best), high = power_of_two(scores[k][2 * h + 1] * scale - best);
                totals[h] += low + high;
                asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(weights[k / 2][k % 2 * 2 + h]) : "f"(high), "f"(low));
            }
        }
        if (__any_sync(ALL_LANES, fminf(shrinks[0], shrinks[1]) < 1.0f)) {
            UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) sums[i / 4][i % 4] *= shrinks[i % 4 / 2];
        }
        add_values<KEYS>(sums, weights, tile, offset);
    }

    // Goes through the keys, fetching each tile while the one before is used if shared memory has
    // room for two. The first is under way. The warp takes KEYS keys of each tile, from `offset` on.
    template <int THREADS, int KEYS> DEVICE void sweep(const Attention& a, int table, int head, Keys keys, int offset) {
        if constexpr (BY_WARPGROUP<KEYS>) share_queries(queries);
        constexpr int LAST_STAGE = (ATTENTION_STAGES - 1) * TILE_SIZE;
        const float scale = KV_FP8 ? a.scale * a.kv_scales[head] : a.scale;
        for (int first = keys.start, stage = 0; first < keys.end; first += KEY_TILE, stage = LAST_STAGE - stage) {
            asm volatile("cp.async.wait_all;" ::: "memory");
            if (KV_FP8) widen_tile<THREADS>(shared_pieces + stage);
            if constexpr (BY_WARPGROUP<KEYS>) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            __syncthreads();
            if (ATTENTION_STAGES == 1) {
                absorb<KEYS>(shared_pieces, first, offset, a.window, scale);
                __syncthreads();
            }
            if (first + KEY_TILE < keys.end) {
                fetch_tile<THREADS>(a, table, head, first + KEY_TILE, keys.end, shared_pieces + (LAST_STAGE - stage));
            }
            if (ATTENTION_STAGES == 2) absorb<KEYS>(shared_pieces + stage, first, offset, a.window, scale);
        }
        if (KV_FP8) {
            const float value_scale = a.kv_scales[KV_HEADS + head];
            UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) sums[i / 4][i % 4] *= value_scale;
        }
        UNROLL for (int h = 0; h < 2; h++) totals[h] = reduce_lanes<4>(totals[h], Sum());
    }

    // Writes the lane's part of its row `h`.
    DEVICE void put_partial(int h, float* partial) const {
        const int t = threadIdx.x % 4;
        UNROLL for (int d = 0; d < HEAD_DIM / 8; d++) ((float2*)partial)[4 * d + t] = {sums[d][2 * h], sums[d][2 * h + 1]};
        if (t == 0) *(float2*)(partial + HEAD_DIM) = {maxima[h], totals[h]};
    }
};

// The partial results of a row of this block's tile and key head. A tile has up to `rows`.
DEVICE float* partials_of(const Attention& a, int rows, int row, int splits) {
    return a.partials + ((u64)blockIdx.x * rows + row) * splits * PARTIAL;
}

// Each warp has 16 of the tile's rows. Grid: tiles times key heads, 1, splits.
KERNEL(2 * PREFILL_ROWS) attend_prefill(Attention a, const Tile* tiles) {
    begin();
    const Tile tile = tiles[blockIdx.x / KV_HEADS];
    const Token token = a.tokens[tile.token];
    const int head = blockIdx.x % KV_HEADS, first = threadIdx.x / 32 * 16;
    Keys keys(a, tile, token.position, gridDim.z);
    if (!keys.keep_own()) return;
    fetch_tile<2 * PREFILL_ROWS>(a, token.table, head, keys.start, keys.end, shared_pieces);
    Rows rows(tile, token.position, first, [&](int row) { return a.queries + tile.offset(head, row); });
    rows.sweep<2 * PREFILL_ROWS, KEY_TILE>(a, token.table, head, keys, 0);
    UNROLL for (int h = 0; h < 2; h++) {
        const int row = first + 8 * h + threadIdx.x % 32 / 4;
        if (row >= tile.rows) continue;
        if (gridDim.z > 1) {
            rows.put_partial(h, partials_of(a, PREFILL_ROWS, row, gridDim.z) + blockIdx.z * PARTIAL);
            continue;
        }
        const float share = 1.0f / rows.totals[h];
        u32* out = (u32*)(a.out + tile.offset(head, row)) + threadIdx.x % 4;
        UNROLL for (int d = 0; d < HEAD_DIM / 8; d++) out[4 * d] = pack_act(rows.sums[d][2 * h] * share, rows.sums[d][2 * h + 1] * share);
    }
}

// Merges dimension `d` of `count` partial results, as (sum, maximum, total).
DEVICE float3 merge(const float* partials, int count, int d) {
    float3 merged = {0.0f, NO_SCORE, 0.0f};
    for (int first = 0; first < count; first += 8) {
        float3 parts[8];
        UNROLL for (int i = 0; i < 8; i++) {
            const float* partial = partials + (first + i) * PARTIAL;
            parts[i] = first + i < count ? float3{partial[d], partial[HEAD_DIM], partial[HEAD_DIM + 1]} : float3{0.0f, NO_SCORE, 0.0f};
        }
        UNROLL for (int i = 0; i < 8; i++) {
            const float best = fmaxf(merged.y, parts[i].y), kept = power_of_two(merged.y - best), added = power_of_two(parts[i].y - best);
            merged = {merged.x * kept + parts[i].x * added, best, merged.z * kept + parts[i].z * added};
        }
    }
    return merged;
}

// One token has too few rows to share out, so the warps share out the keys. This also rotates the
// token's queries and stores its key and value. The grid is as for `attend_prefill`.
KERNEL(128) attend_decode(Attention a, const Tile* tiles) {
    const Tile tile = tiles[blockIdx.x / KV_HEADS];
    if (tile.rows == 0) return begin();
    const Token token = a.tokens[tile.token];
    const int head = blockIdx.x % KV_HEADS, warp = threadIdx.x / 32;
    Keys keys(a, tile, token.position, gridDim.z);
    if (!keys.keep_own()) return begin();
    // Older keys are in the cache already. The tile with the new one waits in L2 for it.
    const bool is_last = keys.end > token.position, is_new = keys.start + KEY_TILE > token.position;
    if (!is_new) fetch_tile<128>(a, token.table, head, keys.start, keys.end, shared_pieces);
    for (int key = keys.start + threadIdx.x / 2; is_new && key < keys.end; key += KEY_TILE) {
        const Cached* row = key_at(a, token.table, head, key) + threadIdx.x % 2 * VALUES_OFFSET;
        UNROLL for (int d = 0; d < HEAD_DIM; d += 128 / sizeof(Cached)) prefetch(row + d);
    }
    const Angles angles(a, token.position);
    begin_between_products();

    __shared__ __align__(4) u16 rotated[GROUP][HEAD_DIM];
    for (int row = warp; row < GROUP + 2 * is_last; row += 4) {
        const int index = row < GROUP ? head * GROUP + row : HEADS + (row - GROUP) * KV_HEADS + head;
        Head values;
        values.read(a, tile.token, index);
        values.store(a, token, index, angles, rotated[row % GROUP]);
    }
    __syncthreads();
    if (is_new) fetch_tile<128>(a, token.table, head, keys.start, keys.end, shared_pieces);
    Rows rows(tile, token.position, 0, [&](int row) { return rotated[row]; });
    rows.sweep<128, KEY_TILE / 4>(a, token.table, head, keys, 16 * warp);

    float* of_warps = (float*)shared_pieces;  // [row][warp][PARTIAL]
    __syncthreads();
    UNROLL for (int h = 0; h < 2; h++) {
        const int row = 8 * h + threadIdx.x % 32 / 4;
        if (row < GROUP) rows.put_partial(h, of_warps + (row * 4 + warp) * PARTIAL);
    }
    __syncthreads();
    for (int index = threadIdx.x; index < GROUP * HEAD_DIM; index += 128) {
        const int row = index / HEAD_DIM, d = index % HEAD_DIM;
        const float3 merged = merge(of_warps + row * 4 * PARTIAL, 4, d);
        if (gridDim.z == 1) {
            a.out[tile.offset(head, row) + d] = pack_act(merged.x / merged.z, 0.0f);
            continue;
        }
        float* partial = partials_of(a, GROUP, row, gridDim.z) + blockIdx.z * PARTIAL;
        partial[d] = merged.x;
        if (d < 2) partial[HEAD_DIM + d] = d == 0 ? merged.y : merged.z;
    }
}

// Grid: tiles times key heads, the most rows of a tile.
KERNEL(HEAD_DIM) merge_splits(Attention a, const Tile* tiles, int splits) {
    const Tile tile = tiles[blockIdx.x / KV_HEADS];
    if (blockIdx.y >= tile.rows) return begin();
    const Keys keys(a, tile, a.tokens[tile.token].position, splits);
    begin();
    const int used = (keys.end - keys.start + keys.span - 1) / keys.span;
    const float3 merged = merge(partials_of(a, gridDim.y, blockIdx.y, splits), used, threadIdx.x);
    a.out[tile.offset(blockIdx.x % KV_HEADS, blockIdx.y) + threadIdx.x] = pack_act(merged.x / merged.z, 0.0f);
}
