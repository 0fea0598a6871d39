// Causal flash attention over the paged cache.
//
// The query heads that share a key head count as rows of one matmul: row r of a chunk is head
// r % GROUP of its group, at token r / GROUP. Where a step has too few rows to fill the GPU, thread
// blocks also split the keys, and `merge_splits` joins their results.

// Stands for the maximum of no scores; unlike infinity, it can be subtracted from itself.
constexpr float NO_SCORE = -1e30f;
// A kernel may keep its old maximum while no score is more than this above it, which spares it the
// rescaling of its sums. Weights then stay within 2^SLACK, which f16 holds.
constexpr float SLACK = 8.0f;
// The sums of a row over some of its keys, then their maximum and their total.
constexpr int PARTIAL = HEAD_DIM + 2;

// Query rows of one chunk. `rows` is 0 where a graph's batch is padded.
struct Tile {
    int token;  // the chunk's first
    int first_row;
    int rows;
    int staged;  // where the chunk's keys start, in `staged_keys.cu`

    DEVICE int token_of(int row) const { return token + (first_row + row) / GROUP; }

    // The query head of a row, given the key head.
    DEVICE int head_of(int head, int row) const { return head * GROUP + (first_row + row) % GROUP; }

    // Where a row of it lies in `queries` and `out`.
    DEVICE u64 offset(int head, int row) const { return ((u64)token_of(row) * HEADS + head_of(head, row)) * HEAD_DIM; }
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

// Turns the sums of a row into its output. A sink is one more score, whose value is zero.
struct Output {
    const float *gates, *gate_bias;
    float share;

    DEVICE Output(const Attention& a, Tile tile, int head, int row, float maximum, float total) {
        head = tile.head_of(head, row);
        const int column = head * QUERY_STRIDE + HEAD_DIM;
        gates = a.qkv + (u64)tile.token_of(row) * a.width + column, gate_bias = a.bias ? a.bias + column : nullptr;
        share = 1.0f / (a.sinks ? total + power_of_two(a.sinks[head] - maximum) : total);
    }

    DEVICE float operator()(int d, float sum) const {
        return GATED ? sum * share * sigmoid(gates[d] + (gate_bias ? gate_bias[d] : 0.0f)) : sum * share;
    }
};

// The running softmax of a warp's 16 query rows. A lane has a part of rows g and g + 8.
struct Rows {
    u32 queries[OWN_DIM / 16][4];
    int positions[2];
    float maxima[2];  // in units of log 2
    float totals[2];
    float sums[OWN_DIM / 8][4];

    // Takes the rows from `first` on, of a chunk that starts at `position`. `query` finds one.
    template <class Query> DEVICE Rows(Tile tile, int position, int first, Query query) : totals{}, sums{} {
        UNROLL for (int h = 0; h < 2; h++) {
            const int row = min(first + 8 * h + (int)threadIdx.x % 32 / 4, tile.rows - 1);
            positions[h] = position + (tile.first_row + row) / GROUP;
            maxima[h] = NO_SCORE;
            const u32* pairs = (const u32*)(query(row) + own_start()) + threadIdx.x % 4;
            UNROLL for (int d = 0; d < OWN_DIM / 8; d++) queries[d / 2][d % 2 * 2 + h] = pairs[4 * d];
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
                weights[k / 2][k % 2 * 2 + h] = round_f16(low, high);
            }
        }
        if (__any_sync(ALL_LANES, fminf(shrinks[0], shrinks[1]) < 1.0f)) {
            UNROLL for (int i = 0; i < OWN_DIM / 2; i++) sums[i / 4][i % 4] *= shrinks[i % 4 / 2];
        }
        add_values<KEYS>(sums, weights, tile, offset);
    }

    // Goes through the keys, fetching each tile while the one before is used if shared memory has
    // room for two. The first is under way. The warp takes KEYS keys of each tile, from `offset` on.
    template <int THREADS, int KEYS> DEVICE void sweep(const Attention& a, int table, int head, Keys keys, int offset) {
        constexpr int LAST_STAGE = (ATTENTION_STAGES - 1) * TILE_SIZE;
        const float scale = KV_FP8 ? a.scale * a.kv_scales[head] : a.scale;
        for (int first = keys.start, stage = 0; first < keys.end; first += KEY_TILE, stage = LAST_STAGE - stage) {
            asm volatile("cp.async.wait_all;" ::: "memory");
            if (KV_FP8) widen_tile<THREADS>(shared_pieces + stage);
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
            UNROLL for (int i = 0; i < OWN_DIM / 2; i++) sums[i / 4][i % 4] *= value_scale;
        }
        UNROLL for (int h = 0; h < 2; h++) totals[h] = reduce_lanes<4>(totals[h], Sum());
    }

    // Writes the lane's part of its row `h`.
    DEVICE void put_partial(int h, float* partial) const {
        const int t = threadIdx.x % 4;
        UNROLL for (int d = 0; d < OWN_DIM / 8; d++) ((float2*)(partial + own_start()))[4 * d + t] = {sums[d][2 * h], sums[d][2 * h + 1]};
        if (t == 0 && own_start() == 0) *(float2*)(partial + HEAD_DIM) = {maxima[h], totals[h]};
    }
};

// The partial results of a row of this block's tile and key head. A tile has up to `rows`.
DEVICE float* partials_of(const Attention& a, int rows, int row, int splits) {
    return a.partials + ((u64)blockIdx.x * rows + row) * splits * PARTIAL;
}

#if !WARPGROUP_KEYS
// Each warp, or pair of them, has 16 of the tile's rows. Grid: tiles times key heads, 1, splits.
KERNEL(PREFILL_THREADS) attend_prefill(Attention a, const Tile* tiles) {
    begin();
    const Tile tile = tiles[blockIdx.x / KV_HEADS];
    const Token token = a.tokens[tile.token];
    const int head = blockIdx.x % KV_HEADS, table = a.table_of(token), first = threadIdx.x / (32 * PARTS) * 16;
    Keys keys(a, tile, token.position, gridDim.z);
    if (!keys.keep_own()) return;
    fetch_tile<PREFILL_THREADS>(a, table, head, keys.start, keys.end, shared_pieces);
    Rows rows(tile, token.position, first, [&](int row) { return a.queries + tile.offset(head, row); });
    rows.sweep<PREFILL_THREADS, KEY_TILE>(a, table, head, keys, 0);
    UNROLL for (int h = 0; h < 2; h++) {
        const int row = first + 8 * h + threadIdx.x % 32 / 4;
        if (row >= tile.rows) continue;
        if (gridDim.z > 1) {
            rows.put_partial(h, partials_of(a, PREFILL_ROWS, row, gridDim.z) + blockIdx.z * PARTIAL);
            continue;
        }
        const Output output(a, tile, head, row, rows.maxima[h], rows.totals[h]);
        u16* out = a.out + tile.offset(head, row);
        UNROLL for (int i = 0; i < OWN_DIM / 8; i++) {
            const int d = own_start() + 8 * i + 2 * (threadIdx.x % 4);
            *(u32*)(out + d) = pack_act(output(d, rows.sums[i][2 * h]), output(d + 1, rows.sums[i][2 * h + 1]));
        }
    }
}
#endif

// Merges dimension `d` of `count` partial results, as (sum, maximum, total).
template <int AT_ONCE> DEVICE float3 merge(const float* partials, int count, int d) {
    float3 merged = {0.0f, NO_SCORE, 0.0f};
    for (int first = 0; first < count; first += AT_ONCE) {
        float3 parts[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const float* partial = partials + (first + i) * PARTIAL;
            parts[i] = first + i < count ? float3{partial[d], partial[HEAD_DIM], partial[HEAD_DIM + 1]} : float3{0.0f, NO_SCORE, 0.0f};
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const float best = fmaxf(merged.y, parts[i].y), kept = power_of_two(merged.y - best), added = power_of_two(parts[i].y - best);
            merged = {merged.x * kept + parts[i].x * added, best, merged.z * kept + parts[i].z * added};
        }
    }
    return merged;
}

DEVICE void put_merged(const Attention& a, Tile tile, int head, int row, int d, float3 merged) {
    a.out[tile.offset(head, row) + d] = pack_act(Output(a, tile, head, row, merged.y, merged.z)(d, merged.x), 0.0f);
}

// One token has too few rows to share out, so the warps share out the keys. This also rotates the
// token's queries and stores its key and value. The grid is as for `attend_prefill`.
KERNEL(128) attend_decode(Attention a, const Tile* tiles) {
    // The blocks of a chain cannot crowd, and should start to read their weights early.
    if (CHAINS && gridDim.x == KV_HEADS) let_next_start();
    const Tile tile = tiles[blockIdx.x / KV_HEADS];
    if (tile.rows == 0) return begin();
    const Token token = a.tokens[tile.token];
    const int head = blockIdx.x % KV_HEADS, table = a.table_of(token), warp = threadIdx.x / 32;
    Keys keys(a, tile, token.position, gridDim.z);
    if (!keys.keep_own()) return begin();
    // Older keys are in the cache already. The next tile, which may be the one with the new key, waits in L2.
    const bool is_new = keys.start + KEY_TILE > token.position;
    if (!is_new) fetch_tile<128>(a, table, head, keys.start, keys.end, shared_pieces);
    if (const int key = keys.start + !is_new * KEY_TILE + threadIdx.x / 2; key < keys.end) {
        const Cached* row = key_at(a, table, head, key) + threadIdx.x % 2 * VALUES_OFFSET;
        UNROLL for (int d = 0; d < HEAD_DIM; d += 128 / sizeof(Cached)) prefetch(row + d);
    }
    if (a.norms && threadIdx.x < (1 + a.stores()) * HEAD_DIM / 8) prefetch(a.norms + 8 * threadIdx.x);
    if (a.sinks && threadIdx.x < GROUP) prefetch(a.sinks + head * GROUP + threadIdx.x);
    const Angles angles(a, token.position);

    // The warps take in turn the group's query heads, and the key and the value if this block stores them.
    constexpr int TURNS = (GROUP + 2 + 3) / 4;
    const int heads = GROUP + (a.stores() && keys.end > token.position ? 2 : 0);
    auto index_of = [&](int row) { return row < GROUP ? head * GROUP + row : HEADS + (row - GROUP) * KV_HEADS + head; };
    Head values[TURNS];
    UNROLL for (int i = 0; i < TURNS && a.bias; i++) values[i].add(a, a.bias, index_of(min(4 * i + warp, heads - 1)));
    begin_between_products();
    UNROLL for (int i = 0; i < TURNS; i++) values[i].add(a, a.qkv + (u64)tile.token * a.width, index_of(min(4 * i + warp, heads - 1)));
    __shared__ __align__(4) u16 rotated[GROUP][HEAD_DIM];
    UNROLL for (int i = 0; i < TURNS; i++) {
        const int row = 4 * i + warp;
        if (row < heads) values[i].store(a, token, index_of(row), angles, rotated[row % GROUP]);
    }
    __syncthreads();
    if (is_new) fetch_tile<128>(a, table, head, keys.start, keys.end, shared_pieces);
    Rows rows(tile, token.position, 0, [&](int row) { return rotated[row]; });
    constexpr int SHARES = KEY_TILE / 16;
    static_assert(SHARES * PARTS == 4, "each warp takes 16 keys of a tile");
    rows.sweep<128, 16>(a, table, head, keys, warp / PARTS * 16);

    float* of_warps = (float*)shared_pieces;  // [row][share][PARTIAL]
    __syncthreads();
    UNROLL for (int h = 0; h < 2; h++) {
        const int row = 8 * h + threadIdx.x % 32 / 4;
        if (row < GROUP) rows.put_partial(h, of_warps + (row * SHARES + warp / PARTS) * PARTIAL);
    }
    __syncthreads();
    for (int index = threadIdx.x; index < GROUP * HEAD_DIM; index += 128) {
        const int row = index / HEAD_DIM, d = index % HEAD_DIM;
        const float3 merged = merge<SHARES>(of_warps + row * SHARES * PARTIAL, SHARES, d);
        if (gridDim.z == 1) {
            put_merged(a, tile, head, row, d, merged);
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
    const float3 merged = merge<16>(partials_of(a, gridDim.y, blockIdx.y, splits), used, threadIdx.x);
    put_merged(a, tile, blockIdx.x % KV_HEADS, blockIdx.y, threadIdx.x, merged);
}
