// Writes keys and values to the paged cache, and fetches tiles of them to shared memory.
//
// A layer's part of a block is one contiguous run of f16, or of E4M3 if KV_FP8 is set:
// [key or value][head][token][dimension].

#if KV_FP8
typedef u8 Cached;
#else
typedef u16 Cached;
#endif

constexpr int GROUP = HEADS / KV_HEADS, ALL_HEADS = HEADS + 2 * KV_HEADS;
// In a row of `qkv`, the gates of a query head's output follow that head, if it has any.
constexpr int QUERY_STRIDE = GATED ? 2 * HEAD_DIM : HEAD_DIM;
constexpr u64 VALUES_OFFSET = (u64)KV_HEADS * BLOCK_SIZE * HEAD_DIM;

struct Attention {
    const Token* tokens;
    const int* tables;
    u8* cache;  // the layer's part of block 0
    const float* qkv;
    const float* frequencies;  // zeros in a layer without RoPE
    const float* kv_scales;    // of each key head, then of each value head; used if KV_FP8 is set
    const float* bias;   // or null
    const float* norms;  // of a query head, then of a key head; or null
    const float* sinks;  // of each query head, in units of log 2; or null
    u16* queries;        // [token][head][dimension], rotated
    float* partials;     // [tile][key head][row][split][dimension, then maximum and total]
    u16* out;
    float eps;
    int window;  // the keys that a token sees
    float scale;  // of scores, in units of log 2
    int column;   // the layer's block among those of a row in the Window group, or -1 in the Full group
    int width;    // of a row of `qkv`
    int values_at;  // where in that row the values start, or -1 if another layer stores the keys and values
    int normalize_values;

    // Where the layer's block ids for a token's sequence start.
    DEVICE int table_of(const Token& token) const { return column < 0 ? token.tables[0] : token.tables[1] + column; }

    DEVICE bool stores() const { return values_at >= 0; }
};

DEVICE Cached* key_at(const Attention& a, int table, int head, u32 position) {
    const int row = position / BLOCK_SIZE;
    const u64 block = a.tables[table + (WINDOW_WIDTH > 1 && a.column >= 0 ? row * WINDOW_WIDTH : row)];
    return (Cached*)(a.cache + block * BLOCK_BYTES) + (head * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM;
}

// The nearest E4M3 code, saturated, as `encode_e4m3` on the host finds it: adding a large power of
// two rounds a magnitude to the steps of its binade.
DEVICE u32 e4m3_code(float value) {
    const float clipped = fminf(fabsf(value), 448.0f);
    const u32 binade = __float_as_uint(fmaxf(clipped, 1.0f / 64)) & 0x7f800000u, rounder = binade + (20 << 23);
    const u32 steps = __float_as_uint(clipped + __uint_as_float(rounder)) - rounder;
    return ((binade >> 23) - 121) * 8 + steps | __float_as_uint(value) >> 31 << 7;
}

DEVICE void store_pair(u16* target, float2 pair) { *(u32*)target = pack_f16(pair.x, pair.y); }
DEVICE void store_pair(u8* target, float2 pair) { *(u16*)target = e4m3_code(pair.x) | e4m3_code(pair.y) << 8; }

// Four E4M3 codes as two pairs of f16.
DEVICE uint2 widen_e4m3(u32 codes) {
    u32 pairs[2];
    UNROLL for (int i = 0; i < 2; i++) {
#if HOPPER || __CUDA_ARCH__ > 900
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs[i]) : "h"((u16)(codes >> 16 * i)));
#else
        // Moving their fields into those of f16 leaves them 2^8 too small.
        const u32 small = (permute(codes, 0, i ? 0xb3a2 : 0x9180) << 7) & 0xbf80bf80u;
        asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pairs[i]) : "r"(small), "r"(0x5c005c00u));
#endif
    }
    return make_uint2(pairs[0], pairs[1]);
}

// A warp takes a head. A lane has this many pairs of dimensions in each half of it.
constexpr int HALF = HEAD_DIM / 2, PAIRS = (HALF + 63) / 64;

// Calls `visit(i, d)` for each of the lane's pairs, which starts at dimension `d` of a half.
template <class Visit> DEVICE void each_pair(Visit visit) {
    UNROLL for (int i = 0; i < PAIRS; i++) {
        const int d = 64 * i + 2 * (threadIdx.x % 32);
        if (d < HALF) visit(i, d);
    }
}

struct Angles {
    float2 sines[PAIRS], cosines[PAIRS];

    DEVICE Angles(const Attention& a, int position) {
        each_pair([&](int i, int d) {
            sincosf(position * a.frequencies[d], &sines[i].x, &cosines[i].x);
            sincosf(position * a.frequencies[d + 1], &sines[i].y, &cosines[i].y);
        });
    }
};

// RoPE turns dimension `d` of one half with that of the other. Where it turns only the first ROTARY
// dimensions of a head, queries and keys are held in an order that lines them up. This undoes it.
DEVICE int source_of(int half, int d) {
    if (ROTARY == HEAD_DIM) return half * HALF + d;
    return d < ROTARY / 2 ? half * (ROTARY / 2) + d : ROTARY / 2 + half * (HALF - ROTARY / 2) + d;
}

// `head` counts the query heads, then the key heads, then the value heads.
DEVICE bool is_value(int head) { return head >= HEADS + KV_HEADS; }

struct Head {
    float2 pairs[PAIRS][2] = {};

    DEVICE void add(const Attention& a, const float* row, int head) {
        if (is_value(head)) row += a.values_at + (head - HEADS - KV_HEADS) * HEAD_DIM;
        else row += head < HEADS ? head * QUERY_STRIDE : HEADS * QUERY_STRIDE + (head - HEADS) * HEAD_DIM;
        each_pair([&](int i, int d) {
            UNROLL for (int half = 0; half < 2; half++) {
                const float2 pair = *(const float2*)(row + (is_value(head) ? half * HALF + d : source_of(half, d)));
                pairs[i][half].x += pair.x, pairs[i][half].y += pair.y;
            }
        });
    }

    // `weights` may be null.
    DEVICE void normalize(const float* weights, float eps) {
        float squares = 0.0f;
        each_pair([&](int i, int) {
            for (const float2 pair : pairs[i]) squares += pair.x * pair.x + pair.y * pair.y;
        });
        const float scale = rsqrtf(reduce_lanes<32>(squares, Sum()) / HEAD_DIM + eps);
        each_pair([&](int i, int d) {
            UNROLL for (int half = 0; half < 2; half++) {
                const float2 weight = weights ? *(const float2*)(weights + source_of(half, d)) : float2{1.0f, 1.0f};
                pairs[i][half].x *= scale * weight.x, pairs[i][half].y *= scale * weight.y;
            }
        });
    }

    template <class T> DEVICE void put(T* target) const {
        each_pair([&](int i, int d) {
            UNROLL for (int half = 0; half < 2; half++) store_pair(target + half * HALF + d, pairs[i][half]);
        });
    }

    // Stores a value, or a key rotated. A query goes to `query`, rotated.
    DEVICE void store(const Attention& a, Token token, int head, const Angles& angles, u16* query) {
        if (is_value(head) ? a.normalize_values : a.norms != nullptr) {
            normalize(is_value(head) ? nullptr : a.norms + (head >= HEADS) * HEAD_DIM, a.eps);
        }
        each_pair([&](int i, int) {
            if (is_value(head)) return;
            const float2 x = pairs[i][0], y = pairs[i][1], sin = angles.sines[i], cos = angles.cosines[i];
            pairs[i][0] = {x.x * cos.x - y.x * sin.x, x.y * cos.y - y.y * sin.y};
            pairs[i][1] = {y.x * cos.x + x.x * sin.x, y.y * cos.y + x.y * sin.y};
        });
        if (head < HEADS) return put(query);
        if (KV_FP8) {
            const float scale = a.kv_scales[head - HEADS];
            each_pair([&](int i, int) {
                for (float2& pair : pairs[i]) pair.x /= scale, pair.y /= scale;
            });
        }
        put(key_at(a, a.table_of(token), (head - HEADS) % KV_HEADS, token.position) + is_value(head) * VALUES_OFFSET);
    }
};

// The rows are the sum of `qkv`, which may be one matrix. Grid: tokens, groups of 16 heads.
KERNEL(128) rope_store(Attention a, Parts qkv) {
    const Token token = a.tokens[blockIdx.x];
    if (token.position < 0) return begin_between_products();
    const int first = 16 * blockIdx.y + threadIdx.x / 32 * 4, end = a.stores() ? ALL_HEADS : HEADS;
    const Angles angles(a, token.position);
    Head heads[4];
    auto add = [&](const float* row) {
        UNROLL for (int i = 0; i < 4; i++) heads[i].add(a, row, min(first + i, end - 1));
    };
    if (a.bias) add(a.bias);
    begin_between_products();
    _Pragma("unroll 2") for (u32 part = 0; part < qkv.count; part++) add(qkv.first + part * qkv.size + (u64)blockIdx.x * a.width);
    UNROLL for (int i = 0; i < 4 && first + i < end; i++) {
        heads[i].store(a, token, first + i, angles, a.queries + ((u64)blockIdx.x * HEADS + first + i) * HEAD_DIM);
    }
}

// A tile has KEY_TILE keys, and as many values. They move in pieces of eight dimensions.
constexpr int PIECES = HEAD_DIM / 8;
// In shared memory, 64 dimensions of all keys make a slab. These sizes are in pieces.
constexpr int SLAB = KEY_TILE * 8, KEYS_SIZE = (HEAD_DIM + 63) / 64 * SLAB, TILE_SIZE = 2 * KEYS_SIZE;

// The order within a row spares bank conflicts.
DEVICE int place_of(int key, int piece) { return piece / 8 * SLAB + key * 8 + (piece ^ key) % 8; }

// Calls `visit(key, piece)` for this thread's share of a tile.
template <int THREADS, class Visit> DEVICE void each_piece(Visit visit) {
    UNROLL for (int pass = 0; pass * THREADS < KEY_TILE * PIECES; pass++) {
        const u32 index = pass * THREADS + threadIdx.x;
        if ((pass + 1) * THREADS <= KEY_TILE * PIECES || index < KEY_TILE * PIECES) visit(index / PIECES, index % PIECES);
    }
}

// Starts copying the keys and values from position `first`. Those from `end` on are zeros.
template <int THREADS> DEVICE void fetch_tile(const Attention& a, int table, int head, int first, int end, uint4* tile) {
    each_piece<THREADS>([&](int key, int piece) {
        const Cached* source = key_at(a, table, head, min(first + key, end - 1)) + 8 * piece;
        UNROLL for (int part = 0; part < 2; part++) {
            const u32 target = shared_address(tile + part * KEYS_SIZE + place_of(key, piece));
#if KV_FP8
            asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
#else
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
#endif
                         ::"r"(target), "l"(source + part * VALUES_OFFSET),
                         "r"(first + key < end ? 8 * (int)sizeof(Cached) : 0) : "memory");
        }
    });
}

// Turns the E4M3 pieces that this thread fetched into f16.
template <int THREADS> DEVICE void widen_tile(uint4* tile) {
    each_piece<THREADS>([&](int key, int piece) {
        UNROLL for (int part = 0; part < 2; part++) {
            uint4& place = tile[part * KEYS_SIZE + place_of(key, piece)];
            const uint2 low = widen_e4m3(place.x), high = widen_e4m3(place.y);
            place = make_uint4(low.x, low.y, high.x, high.y);
        }
    });
}
