// Attention for many sequences of one token each, which is bound by reading the cache.
//
// The host cuts the keys of all sequences into equal shares, and a warp streams one share of one key
// head by itself, 16 keys at a time. Keys are the rows of its matmuls, and up to eight query heads the
// columns. Where a sequence lies in several shares, the warp that ends last joins their results.

#if DECODE_WARPS
// A run of keys of one sequence, in one share.
struct Segment {
    int token;
    int first, end;  // `first` is a multiple of 16, and may lie before the window
    int part, parts;  // its place among the segments of the sequence
    int slot;         // that of the first of them in `partials`, if there are several
};

// A warp has a key head and eight of its query heads, or fewer.
constexpr int OCTETS = (GROUP + 7) / 8, WARPS_PER_SHARE = KV_HEADS * OCTETS;
// In pieces of 16 bytes. A stage has 16 keys and then their values.
constexpr int KEY_PIECES = HEAD_DIM * sizeof(Cached) / 16, VALUES_AT = 16 * KEY_PIECES, STAGE_PIECES = 2 * VALUES_AT;

// Where a piece lies in its stage. The order within each 128 bytes spares bank conflicts.
DEVICE u32 place_in_stage(u32 key, u32 piece) {
    const u32 index = key * KEY_PIECES + piece;
    return index ^ (KEY_PIECES % 8 ? index / 8 : key) % 8;
}

// Goes through the segments of a share ahead of their use, and starts their copies.
struct ShareFetcher {
    const Segment *next, *last;
    int head, first = 0, end = 0, oldest, table, stage = 0;

    DEVICE void fetch(const Attention& a, uint4* stages) {
        const int lane = threadIdx.x % 32;
        if (first >= end && next < last) {
            const Token token = a.tokens[next->token];
            first = next->first, end = next->end, oldest = token.position + 1 - a.window, table = a.table_of(token);
            if (lane < GROUP * HEAD_DIM / 64) prefetch(a.queries + ((u64)next->token * HEADS + head * GROUP) * HEAD_DIM + 64 * lane);
            next++;
        }
        if (first < end) {
            const u32 own = lane_address(stages + stage * STAGE_PIECES);
            const Cached* block = BLOCK_SIZE % 16 ? nullptr : key_at(a, table, head, first);
            UNROLL for (int pass = 0; pass < KEY_PIECES / 2; pass++) {
                const int index = 32 * pass + lane, key = index / KEY_PIECES, piece = index % KEY_PIECES;
                const uint4* source = BLOCK_SIZE % 16 ? (const uint4*)key_at(a, table, head, min(max(first + key, oldest), end - 1)) + piece : (const uint4*)block + index;
                const u32 target = own + 16 * place_in_stage(key, piece);
                const bool is_seen = first + key >= oldest && first + key < end;
                fetch_piece_once(target, source, is_seen);
                fetch_piece_once(target + 16 * VALUES_AT, (const Cached*)source + VALUES_OFFSET, is_seen);
            }
            first += 16;
            if (++stage == DECODE_STAGES) stage = 0;
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    }
};

// An 8 x 8 matrix of f16, of which a lane has two columns of row g.
DEVICE u32 transpose(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

template <class Op> DEVICE float reduce_rows(float value, Op op) {
    UNROLL for (int distance = 4; distance < 32; distance *= 2) value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// The running softmax of a warp's query heads. A lane has a part of heads 2t and 2t + 1.
struct Columns {
    float maxima[2] = {NO_SCORE, NO_SCORE}, totals[2] = {};
    float sums[HEAD_DIM / 16][4] = {};

    // The dimension of `sums[i][2 * r]`, and of the sum after it. Two E4M3 values load as one f16 would.
    DEVICE static int dimension(int i, int r) { return 16 * i + (KV_FP8 ? threadIdx.x % 32 / 4 * 2 + r : threadIdx.x % 32 / 4 + 8 * r); }

    // Moves to a new maximum for head 2t + h.
    DEVICE void raise(int h, float maximum) {
        const float shrink = power_of_two(maxima[h] - maximum);
        maxima[h] = maximum, totals[h] *= shrink;
        UNROLL for (int i = 0; i < HEAD_DIM / 8; i++) sums[i / 2][i % 2 * 2 + h] *= shrink;
    }

    // Takes in the 16 keys of a stage. The first of them is `age` positions before the query.
    DEVICE void absorb(const uint4* stage, const uint2 (&queries)[HEAD_DIM / 16], int age, int window, float scale) {
        const int lane = threadIdx.x % 32;
        auto row = [&](int i) { return stage + place_in_stage(lane % 16, 2 * i + lane / 16); };
        float halves[2][4] = {}, scores[4];
        UNROLL for (int i = 0; i < KEY_PIECES / 2; i++) {
            u32 m[4];
            load_matrices(m, row(i));
            if constexpr (KV_FP8) {
                UNROLL for (int p = 0; p < 2; p++) {
                    const uint2 top = widen_e4m3(m[2 * p]), bottom = widen_e4m3(m[2 * p + 1]);
                    mma_f16(halves[p], top.x, bottom.x, top.y, bottom.y, queries[2 * i + p].x, queries[2 * i + p].y);
                }
            } else {
                mma_f16(halves[i % 2], m[0], m[1], m[2], m[3], queries[i].x, queries[i].y);
            }
        }
        UNROLL for (int i = 0; i < 4; i++) {
            scores[i] = (u32)(age - lane / 4 - i / 2 * 8) < window ? (halves[0][i] + halves[1][i]) * scale : NEGATIVE_INFINITY;
        }
        const float best[2] = {fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
        if (__any_sync(ALL_LANES, best[0] > maxima[0] + SLACK || best[1] > maxima[1] + SLACK)) {
            UNROLL for (int h = 0; h < 2; h++) raise(h, fmaxf(maxima[h], reduce_rows(best[h], Max())));
        }
        UNROLL for (int i = 0; i < 4; i++) scores[i] = power_of_two(scores[i] - maxima[i % 2]), totals[i % 2] += scores[i];
        const u32 early = transpose(round_f16(scores[0], scores[1])), late = transpose(round_f16(scores[2], scores[3]));
        UNROLL for (int i = 0; i < KEY_PIECES / 2; i++) {
            u32 m[4];
            load_matrices_transposed(m, row(i) + VALUES_AT);
            if constexpr (KV_FP8) {
                UNROLL for (int p = 0; p < 2; p++) {
                    const uint2 top = widen_e4m3(permute(m[2 * p], 0, 0x3120)), bottom = widen_e4m3(permute(m[2 * p + 1], 0, 0x3120));
                    mma_f16(sums[2 * i + p], top.x, top.y, bottom.x, bottom.y, early, late);
                }
            } else {
                mma_f16(sums[i], m[0], m[2], m[1], m[3], early, late);
            }
        }
    }

    // Leaves these results for the sequence's last segment to end, and says whether this is that one.
    // It joins them all in one order, so that a result does not depend on which came last.
    DEVICE bool join_parts(Segment segment, int warp, bool has_heads, float4* partials, int* arrivals) {
        constexpr int SIZE = (HEAD_DIM / 16 + 1) * 32;
        const int lane = threadIdx.x % 32;
        auto partial_of = [&](int part) { return partials + ((segment.slot + part) * WARPS_PER_SHARE + warp) * SIZE + lane % 4 * 8 + lane / 4; };
        if (has_heads) {
            float4* own = partial_of(segment.part);
            UNROLL for (int i = 0; i < HEAD_DIM / 16; i++) __stcg(own + 32 * i, float4{sums[i][0], sums[i][1], sums[i][2], sums[i][3]});
            __stcg(own + SIZE - 32, float4{maxima[0], maxima[1], totals[0], totals[1]});
        }
        __syncwarp();
        const int arrived = lane == 0 ? count_arrival(arrivals + segment.slot * WARPS_PER_SHARE + warp, segment.parts) : 0;
        __syncwarp();
        if (__shfl_sync(ALL_LANES, arrived, 0) < segment.parts) return false;
        *this = {};
        constexpr int AT_ONCE = HEAD_DIM <= 128 ? 2 : 1;
        for (int first = 0; first < segment.parts && has_heads; first += AT_ONCE) {
            float4 read[AT_ONCE][HEAD_DIM / 16 + 1];
            UNROLL for (int i = 0; i < AT_ONCE * SIZE / 32; i++) {
                read[i / (SIZE / 32)][i % (SIZE / 32)] = __ldcg(partial_of(min(first + i / (SIZE / 32), segment.parts - 1)) + i % (SIZE / 32) * 32);
            }
            UNROLL for (int part = 0; part < AT_ONCE && first + part < segment.parts; part++) {
                const float* other = &read[part][0].x;
                UNROLL for (int h = 0; h < 2; h++) {
                    raise(h, fmaxf(maxima[h], other[HEAD_DIM / 4 + h]));
                    const float share = power_of_two(other[HEAD_DIM / 4 + h] - maxima[h]);
                    totals[h] += other[HEAD_DIM / 4 + 2 + h] * share;
                    UNROLL for (int i = 0; i < HEAD_DIM / 8; i++) sums[i / 2][i % 2 * 2 + h] += other[2 * i + h] * share;
                }
            }
        }
        return true;
    }
};

// `rope_store` comes first. Share i has the segments from `starts[i]` to `starts[i + 1]`, and
// `arrivals` is zeros between launches. Grid: as many blocks as have a warp for each of those.
KERNEL(32 * DECODE_WARPS) attend_decode_batch(const Attention a, const Segment* segments, const int* starts, int shares, float4* partials, int* arrivals) {
    const int index = __shfl_sync(ALL_LANES, blockIdx.x * DECODE_WARPS + threadIdx.x / 32, 0), share = index / WARPS_PER_SHARE, warp = index % WARPS_PER_SHARE;
    const int head = warp / OCTETS, first_row = warp % OCTETS * 8, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    if (share >= shares || starts[share] == starts[share + 1]) return begin();
    const Segment *const first = segments + starts[share], *const last = segments + starts[share + 1];
    uint4* stages = shared_pieces + threadIdx.x / 32 * DECODE_STAGES * STAGE_PIECES;

    // Older keys are in the cache already.
    ShareFetcher fetcher = {first, last, head};
    if (first->first + 16 * DECODE_STAGES >= first->end) wait_for_previous();
    _Pragma("unroll 1") for (int i = 1; i < DECODE_STAGES; i++) fetcher.fetch(a, stages);
    const float scale = KV_FP8 ? a.scale * a.kv_scales[head] : a.scale, value_scale = KV_FP8 ? a.kv_scales[KV_HEADS + head] : 1.0f;
    begin_between_products();

    int stage = 0;
    for (const Segment* next = first; next < last; next++) {
        const Segment segment = *next;
        const Tile tile = {segment.token, 0, GROUP};
        const int position = a.tokens[segment.token].position;
        const u32* query = (const u32*)(a.queries + tile.offset(head, min(first_row + g, GROUP - 1)));
        uint2 queries[HEAD_DIM / 16];
        UNROLL for (int i = 0; i < HEAD_DIM / 16; i++) {
            queries[i] = KV_FP8 ? __ldcg((const uint2*)query + 4 * i + t) : make_uint2(__ldcg(query + 8 * i + t), __ldcg(query + 8 * i + 4 + t));
            // Columns without a head multiply zeros, which takes less power.
            if (first_row + g >= GROUP) queries[i] = {};
        }
        // They also see no keys, so their weights are zeros too.
        const int window = first_row + 2 * t < GROUP ? a.window : 0;
        Columns columns;
        _Pragma("unroll 1") for (int key = segment.first; key < segment.end; key += 16) {
            __syncwarp();
            fetcher.fetch(a, stages);
            asm volatile("cp.async.wait_group %0;" ::"n"(DECODE_STAGES - 1) : "memory");
            __syncwarp();
            columns.absorb(stages + stage * STAGE_PIECES, queries, position - key, window, scale);
            if (++stage == DECODE_STAGES) stage = 0;
        }
        UNROLL for (int h = 0; h < 2; h++) columns.totals[h] = reduce_rows(columns.totals[h], Sum());
        if (segment.parts > 1 && !columns.join_parts(segment, warp, first_row + 2 * t < GROUP, partials, arrivals)) continue;
        UNROLL for (int h = 0; h < 2; h++) {
            const int row = first_row + 2 * t + h;
            if (row >= GROUP) continue;
            Output output(a, tile, head, row, columns.maxima[h], columns.totals[h]);
            output.share *= value_scale;
            u16* out = a.out + tile.offset(head, row);
            UNROLL for (int i = 0; i < HEAD_DIM / 16; i++) {
                const int low = Columns::dimension(i, 0), high = Columns::dimension(i, 1);
                const u32 pair = pack_act(output(low, columns.sums[i][h]), output(high, columns.sums[i][2 + h]));
                if (KV_FP8) *(u32*)(out + low) = pair;
                else out[low] = pair, out[high] = pair >> 16;
            }
        }
    }
}
#endif
