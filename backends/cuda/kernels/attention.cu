// Rotary embedding, and causal flash attention over the paged cache on the tensor cores.
//
// A block of the cache is one contiguous run of f16, or of E4M3 if KV_FP8 is set:
// [layer][key or value][head][token][dimension].
// The query heads that share a key head count as rows of one product: row r of a chunk is head
// r % GROUP of its group, at token r / GROUP.

#if KV_FP8
typedef u8 Cached;
#else
typedef u16 Cached;
#endif

constexpr int GROUP = HEADS / KV_HEADS;
constexpr u64 VALUES_OFFSET = (u64)KV_HEADS * BLOCK_SIZE * HEAD_DIM;
// Keys in shared memory at a time, and the distance of their rows, padded against bank conflicts.
constexpr int KEY_TILE = 64;
constexpr int KEY_STRIDE = HEAD_DIM + 8;
// Stands for the maximum of no scores; unlike infinity, it can be subtracted from itself.
constexpr float NO_SCORE = -1e30f;

// Query rows of one chunk. `rows` is 0 where a graph's batch is padded.
struct Tile {
    int token;  // the chunk's first
    int first_row;
    int rows;
};

struct Attention {
    const Token* tokens;
    const int* tables;
    Cached* cache;
    u16* queries;     // [token][head][dimension], rotated
    float* partials;  // [tile][head][split][dimension, then maximum and total]
    u16* out;
    int layer;
};

DEVICE Cached* key_at(const Attention& a, int table, int head, int position) {
    const u64 block = a.tables[table + position / BLOCK_SIZE];
    return a.cache + (block * LAYERS + a.layer) * 2 * VALUES_OFFSET +
           (head * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM;
}

// The nearest E4M3 code, saturated, as `encode_e4m3` on the host finds it: adding a large power of
// two rounds a magnitude to the steps of its binade.
DEVICE u32 e4m3_code(float value) {
    const float clipped = fminf(fabsf(value), 448.0f);
    const u32 binade = __float_as_uint(fmaxf(clipped, 1.0f / 64)) & 0x7f800000u, rounder = binade + (20 << 23);
    const u32 steps = __float_as_uint(clipped + __uint_as_float(rounder)) - rounder;
    return ((binade >> 23) - 121) * 8 + steps | __float_as_uint(value) >> 31 << 7;
}

DEVICE void store_pair(u16* target, const float (&pair)[2]) { *(u32*)target = pack_f16(pair[0], pair[1]); }
DEVICE void store_pair(u8* target, const float (&pair)[2]) { *(u16*)target = e4m3_code(pair[0]) | e4m3_code(pair[1]) << 8; }

template <class T> DEVICE void store_halves(T* target, const float (&low)[2], const float (&high)[2]) {
    store_pair(target, low);
    store_pair(target + HEAD_DIM / 2, high);
}

// A thread takes dimensions d and d + 1 of both halves of one head.
KERNEL(256) rope_store(Attention a, const float* qkv, const float* frequencies) {
    begin_between_products();
    constexpr int HALF = HEAD_DIM / 2, ALL_HEADS = HEADS + 2 * KV_HEADS;
    const Token token = a.tokens[blockIdx.x];
    const int index = 2 * (blockIdx.y * 256 + threadIdx.x), head = index / HALF, d = index % HALF;
    if (head >= ALL_HEADS || token.position < 0) return;
    const float* source = qkv + ((u64)blockIdx.x * ALL_HEADS + head) * HEAD_DIM + d;
    float low[2] = {source[0], source[1]}, high[2] = {source[HALF], source[HALF + 1]};
    const bool is_value = head >= HEADS + KV_HEADS;
    UNROLL for (int i = 0; i < 2 && !is_value; i++) {
        float sin, cos;
        sincosf(token.position * frequencies[d + i], &sin, &cos);
        const float x = low[i], y = high[i];
        low[i] = x * cos - y * sin;
        high[i] = y * cos + x * sin;
    }
    if (head < HEADS) return store_halves(a.queries + ((u64)blockIdx.x * HEADS + head) * HEAD_DIM + d, low, high);
    store_halves(key_at(a, token.table, (head - HEADS) % KV_HEADS, token.position) + is_value * VALUES_OFFSET + d, low, high);
}

// Each thread moves pieces of eight dimensions.
constexpr int PIECES = HEAD_DIM / 8;

// Starts copying the keys, then the values, from position `first`. Those from `end` on are zeros.
DEVICE void fetch_keys(const Attention& a, int table, int head, int first, int end, u16* shared) {
    UNROLL for (int pass = 0; pass < KEY_TILE * PIECES / 128; pass++) {
        const int index = pass * 128 + threadIdx.x, key = index / PIECES, d = index % PIECES * 8;
        const Cached* source = key_at(a, table, head, min(first + key, end - 1)) + d;
        UNROLL for (int part = 0; part < 2; part++) {
            const u32 target = __cvta_generic_to_shared((Cached*)shared + (part * KEY_TILE + key) * KEY_STRIDE + d);
#if KV_FP8
            asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
#else
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
#endif
                         ::"r"(target), "l"(source + part * VALUES_OFFSET),
                         "r"(first + key < end ? 8 * (int)sizeof(Cached) : 0) : "memory");
        }
    }
}

// Turns the E4M3 pieces that this thread fetched into f16. Moving their fields into those of f16
// leaves them 2^8 too small.
DEVICE void widen_keys(const u8* fetched, u16* widened) {
    UNROLL for (int pass = 0; pass < 2 * KEY_TILE * PIECES / 128; pass++) {
        const int index = pass * 128 + threadIdx.x, at = index / PIECES * KEY_STRIDE + index % PIECES * 8;
        const uint2 codes = *(const uint2*)(fetched + at);
        u32 pairs[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 small = (permute(i < 2 ? codes.x : codes.y, 0, i % 2 ? 0xb3a2 : 0x9180) << 7) & 0xbf80bf80u;
            asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pairs[i]) : "r"(small), "r"(0x5c005c00u));
        }
        *(uint4*)(widened + at) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
}

// Four 8 x 8 matrices; lane 8i + j gives the address of row j of matrix i.
#define DEFINE_LOAD_MATRICES(name, modifier)                                                  \
    DEVICE void name(u32 (&m)[4], const u16* row) {                                           \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                         \
                     : "r"((u32)__cvta_generic_to_shared(row)) : "memory");                   \
    }
DEFINE_LOAD_MATRICES(load_matrices, "")
DEFINE_LOAD_MATRICES(load_matrices_transposed, ".trans")

// The running softmax of a warp's 16 query rows. A lane has a part of rows g and g + 8.
struct Rows {
    u32 queries[HEAD_DIM / 16][4];
    int positions[2];
    float maxima[2];  // in units of log 2
    float totals[2];
    float sums[HEAD_DIM / 8][4];
    u64 offsets[2];  // in `queries` and `out`
    bool valid[2];

    DEVICE Rows(const Attention& a, Tile tile, int head, int first) : totals{}, sums{} {
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        UNROLL for (int h = 0; h < 2; h++) {
            valid[h] = first + 8 * h + g < tile.rows;
            const int row = tile.first_row + min(first + 8 * h + g, tile.rows - 1);
            positions[h] = a.tokens[tile.token].position + row / GROUP;
            offsets[h] = ((u64)(tile.token + row / GROUP) * HEADS + head * GROUP + row % GROUP) * HEAD_DIM;
            maxima[h] = NO_SCORE;
            UNROLL for (int d = 0; d < HEAD_DIM / 8; d++) {
                queries[d / 2][d % 2 * 2 + h] = *(const u32*)(a.queries + offsets[h] + 8 * d + 2 * t);
            }
        }
    }

    // Takes in KEYS keys, the first of which has position `first`.
    template <int KEYS> DEVICE void absorb(const u16* keys, int first) {
        const int lane = threadIdx.x % 32, t = lane % 4;
        float scores[KEYS / 8][4] = {};
        UNROLL for (int d = 0; d < HEAD_DIM / 16; d++) {
            const u32(&q)[4] = queries[d];
            UNROLL for (int k = 0; k < KEYS / 16; k++) {
                u32 m[4];
                load_matrices(m, keys + (16 * k + lane / 16 * 8 + lane % 8) * KEY_STRIDE + 16 * d + (lane & 8));
                mma_f16(scores[2 * k], q[0], q[1], q[2], q[3], m[0], m[1]);
                mma_f16(scores[2 * k + 1], q[0], q[1], q[2], q[3], m[2], m[3]);
            }
        }

        const float scale = 1.44269504f / sqrtf((float)HEAD_DIM);
        u32 weights[KEYS / 8][2];
        UNROLL for (int h = 0; h < 2; h++) {
            float best = maxima[h];
            UNROLL for (int i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][2 * h + i % 2];
                score = first + i / 2 * 8 + 2 * t + i % 2 <= positions[h] ? score * scale : NEGATIVE_INFINITY;
                best = fmaxf(best, score);
            }
            best = reduce_lanes<4>(best, Max());
            const float shrink = exp2f(maxima[h] - best);
            maxima[h] = best;
            totals[h] *= shrink;
            UNROLL for (int i = 0; i < HEAD_DIM / 4; i++) sums[i / 2][2 * h + i % 2] *= shrink;
            UNROLL for (int k = 0; k < KEYS / 8; k++) {
                const float low = exp2f(scores[k][2 * h] - best), high = exp2f(scores[k][2 * h + 1] - best);
                totals[h] += low + high;
                asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(weights[k][h]) : "f"(high), "f"(low));
            }
        }

        const u16* values = keys + KEY_TILE * KEY_STRIDE;
        UNROLL for (int k = 0; k < KEYS / 16; k++) {
            const u32(&low)[2] = weights[2 * k], (&high)[2] = weights[2 * k + 1];
            UNROLL for (int d = 0; d < HEAD_DIM / 16; d++) {
                u32 m[4];
                load_matrices_transposed(m, values + (16 * k + lane % 16) * KEY_STRIDE + 16 * d + lane / 16 * 8);
                mma_f16(sums[2 * d], low[0], low[1], high[0], high[1], m[0], m[1]);
                mma_f16(sums[2 * d + 1], low[0], low[1], high[0], high[1], m[2], m[3]);
            }
        }
    }

    // Goes through the keys from `start` to `end`, fetching each tile while the one before is used.
    // The warp takes KEYS keys of each tile, from `offset` on.
    template <int KEYS>
    DEVICE void sweep(const Attention& a, int table, int head, int start, int end, int offset, u16* shared) {
        constexpr int STAGE = 2 * KEY_TILE * KEY_STRIDE;
        // Tiles of f16 take the two stages in turn. E4M3 arrives in the second and is widened into the first.
        fetch_keys(a, table, head, start, end, shared + KV_FP8 * STAGE);
        for (int first = start, stage = 0; first < end; first += KEY_TILE, stage ^= !KV_FP8) {
            asm volatile("cp.async.wait_all;" ::: "memory");
            __syncthreads();
            if (KV_FP8) {
                widen_keys((const u8*)(shared + STAGE), shared);
                __syncthreads();
            }
            if (first + KEY_TILE < end) fetch_keys(a, table, head, first + KEY_TILE, end, shared + (stage ^ 1) * STAGE);
            absorb<KEYS>(shared + stage * STAGE + offset * KEY_STRIDE, first + offset);
        }
        UNROLL for (int h = 0; h < 2; h++) totals[h] = reduce_lanes<4>(totals[h], Sum());
    }
};

extern __shared__ __align__(16) u16 shared_keys[];

// Each of four warps has 16 of the tile's rows. Grid: key heads times tiles.
KERNEL(128) attend_prefill(Attention a, const Tile* tiles) {
    begin();
    const Tile tile = tiles[blockIdx.x / KV_HEADS];
    const Token token = a.tokens[tile.token];
    const int head = blockIdx.x % KV_HEADS, end = token.position + (tile.first_row + tile.rows - 1) / GROUP + 1;
    Rows rows(a, tile, head, threadIdx.x / 32 * 16);
    rows.sweep<KEY_TILE>(a, token.table, head, 0, end, 0, shared_keys);
    UNROLL for (int h = 0; h < 2; h++) {
        const float share = 1.0f / rows.totals[h];
        UNROLL for (int d = 0; d < HEAD_DIM / 8; d++) {
            const u32 pair = pack_act(rows.sums[d][2 * h] * share, rows.sums[d][2 * h + 1] * share);
            if (rows.valid[h]) *(u32*)(a.out + rows.offsets[h] + 8 * d + 2 * (threadIdx.x % 4)) = pair;
        }
    }
}

// The sums of a row over some of its keys, then their maximum and their total.
constexpr int PARTIAL = HEAD_DIM + 2;

// The keys of each split of a sequence: whole tiles, so a short sequence leaves splits unused.
DEVICE int split_keys(int keys, int splits) { return (keys + splits * KEY_TILE - 1) / (splits * KEY_TILE) * KEY_TILE; }

// Merges dimension `d` of `count` partial results, as (sum, maximum, total).
DEVICE float3 merge(const float* partials, int count, int d) {
    float3 merged = {0.0f, NO_SCORE, 0.0f};
    _Pragma("unroll 4") for (int i = 0; i < count; i++) {
        const float* partial = partials + i * PARTIAL;
        const float best = fmaxf(merged.y, partial[HEAD_DIM]);
        const float kept = exp2f(merged.y - best), added = exp2f(partial[HEAD_DIM] - best);
        merged = {merged.x * kept + partial[d] * added, best, merged.z * kept + partial[HEAD_DIM + 1] * added};
    }
    return merged;
}

// One token has too few rows to share out, so thread blocks and their warps share out the keys.
// Grid: tiles, key heads, splits.
KERNEL(128) attend_decode(Attention a, const Tile* tiles) {
    begin();
    const Tile tile = tiles[blockIdx.x];
    const Token token = a.tokens[tile.token];
    const int head = blockIdx.y, warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int span = split_keys(token.position + 1, gridDim.z), start = blockIdx.z * span;
    if (tile.rows == 0 || start > token.position) return;
    Rows rows(a, tile, head, 0);
    rows.sweep<KEY_TILE / 4>(a, token.table, head, start, min(start + span, token.position + 1), 16 * warp, shared_keys);

    float* of_warps = (float*)shared_keys;  // [row][warp][PARTIAL]
    __syncthreads();
    UNROLL for (int h = 0; h < 2; h++) {
        if (!rows.valid[h]) continue;
        float* partial = of_warps + ((8 * h + g) * 4 + warp) * PARTIAL;
        UNROLL for (int i = 0; i < HEAD_DIM / 4; i++) partial[i / 2 * 8 + 2 * t + i % 2] = rows.sums[i / 2][2 * h + i % 2];
        if (t < 2) partial[HEAD_DIM + t] = t == 0 ? rows.maxima[h] : rows.totals[h];
    }
    __syncthreads();
    for (int index = threadIdx.x; index < GROUP * HEAD_DIM; index += 128) {
        const int row = index / HEAD_DIM, d = index % HEAD_DIM;
        const float3 merged = merge(of_warps + row * 4 * PARTIAL, 4, d);
        float* partial = a.partials + (((u64)blockIdx.x * HEADS + head * GROUP + row) * gridDim.z + blockIdx.z) * PARTIAL;
        partial[d] = merged.x;
        if (d < 2) partial[HEAD_DIM + d] = d == 0 ? merged.y : merged.z;
    }
}

// Grid: tiles, heads.
KERNEL(HEAD_DIM) merge_splits(Attention a, const Tile* tiles, int splits) {
    begin_between_products();
    const Tile tile = tiles[blockIdx.x];
    if (tile.rows == 0) return;
    const int keys = a.tokens[tile.token].position + 1, span = split_keys(keys, splits);
    const float* partials = a.partials + ((u64)blockIdx.x * HEADS + blockIdx.y) * splits * PARTIAL;
    const float3 merged = merge(partials, (keys + span - 1) / span, threadIdx.x);
    a.out[((u64)tile.token * HEADS + blockIdx.y) * HEAD_DIM + threadIdx.x] = (u16)pack_act(merged.x / merged.z, 0.0f);
}
