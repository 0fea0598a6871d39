// A mixture of experts, routed on the device, so that a step never waits for the host.
//
// A token with one of its experts is a slot. Slots are sorted by expert and cut into tiles, and each
// tile is an ordinary matmul with its expert's weights. An expert that no token chose is never read.
// The order of an expert's slots varies between runs, but no slot's result depends on its place.

#if EXPERTS
// One of a token's experts. `expert` is negative in the rows that pad a graph's batch.
struct Route {
    int expert;
    float weight;
    int slot;
};

struct ExpertTile {
    int expert;
    int first_slot;
    int slots;  // 0 in the tiles that a step does not need
};

// A warp chooses a token's experts, and lane k keeps the k-th. `counts` holds the slots of each expert,
// and starts as zeros. It is null for a single token, whose slots need no sorting. Grid: fours of tokens.
KERNEL(128) route_tokens(const Token* tokens, int count, const float* logits, Route* routes, int* counts) {
    begin_between_products();
    constexpr int EACH = (EXPERTS + 31) / 32;
    const int token = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (token >= count) return;
    if (tokens[token].position < 0) {
        if (lane < TOP_K) routes[token * TOP_K + lane] = {-1, 0.0f, 0};
        return;
    }
    float weights[EACH], best = NEGATIVE_INFINITY, all = 0.0f;
    UNROLL for (int i = 0; i < EACH; i++) {
        weights[i] = 32 * i + lane < EXPERTS ? logits[(u64)token * EXPERTS + 32 * i + lane] : NEGATIVE_INFINITY;
        best = fmaxf(best, weights[i]);
    }
    best = reduce_lanes<32>(best, Max());
    // Weights are never negative or NaN, so their bits are in their order. -1 marks what cannot be chosen.
    int keys[EACH];
    UNROLL for (int i = 0; i < EACH; i++) {
        const float weight = fmaxf(__expf(weights[i] - best), 0.0f);
        all += weight;
        keys[i] = 32 * i + lane < EXPERTS ? __float_as_int(weight) : -1;
    }
    Route own = {0, 0.0f, lane};
    for (int k = 0; k < TOP_K; k++) {
        int key = -1, expert = EXPERTS;
        UNROLL for (int i = 0; i < EACH; i++) {
            if (keys[i] > key) key = keys[i], expert = 32 * i + lane;
        }
        const int top = __reduce_max_sync(ALL_LANES, key);
        expert = __reduce_min_sync(ALL_LANES, key == top ? expert : EXPERTS);
        UNROLL for (int i = 0; i < EACH; i++) keys[i] = 32 * i + lane == expert ? -1 : keys[i];
        if (lane == k) own.expert = expert, own.weight = __int_as_float(top);
    }
    own.weight /= reduce_lanes<32>(RENORMALIZE ? own.weight : all, Sum());
    if (lane >= TOP_K) return;
    if (counts) own.slot = atomicAdd(counts + own.expert, 1);
    routes[token * TOP_K + lane] = own;
}

DEVICE void list_tiles(const int* counts, int tile_slots, ExpertTile* tiles, int most_tiles) {
    for (int expert = threadIdx.x; expert <= EXPERTS; expert += blockDim.x) {
        int first = 0, tile = 0;
        for (int before = 0; before < expert; before++) {
            first += counts[before];
            tile += (counts[before] + tile_slots - 1) / tile_slots;
        }
        if (expert == EXPERTS) {
            while (tile < most_tiles) tiles[tile++] = {};
            continue;
        }
        for (int done = 0; done < counts[expert]; done += tile_slots) {
            tiles[tile++] = {expert, first + done, min(tile_slots, counts[expert] - done)};
        }
    }
}

// Turns each slot's place among its expert's into its place among all, and copies its input there.
// Grid: one block that lists the tiles, then the tokens.
KERNEL(256) sort_slots(const int* all_counts, Route* routes, const uint4* normed, uint4* sorted, ExpertTile* tiles,
                       int tile_slots, int most_tiles) {
    begin_between_products();
    __shared__ int counts[EXPERTS];
    for (int expert = threadIdx.x; expert < EXPERTS; expert += 256) counts[expert] = all_counts[expert];
    __syncthreads();
    if (blockIdx.x == 0) return list_tiles(counts, tile_slots, tiles, most_tiles);
    const int token = blockIdx.x - 1, lane = threadIdx.x % 32;
    for (int k = threadIdx.x / 32; k < TOP_K; k += 8) {
        const Route route = routes[token * TOP_K + k];
        if (route.expert < 0) return;
        int before = 0;
        for (int expert = lane; expert < route.expert; expert += 32) before += counts[expert];
        const int slot = route.slot + __reduce_add_sync(ALL_LANES, before);
        __syncwarp();
        if (lane == 0) routes[token * TOP_K + k].slot = slot;
        for (int i = lane; i < HIDDEN / 8; i += 32) sorted[(u64)slot * (HIDDEN / 8) + i] = normed[(u64)token * (HIDDEN / 8) + i];
    }
}

// `first` is the matrix of expert 0, and each expert has `scale_bytes` of block scales.
template <class Format> DEVICE Matrix of_expert(Matrix first, u64 scale_bytes, u64 expert) {
    first.codes += expert * 16 * span_index<Format>(first, first.rows, 0);
    first.block_scales += expert * scale_bytes;
    first.row_scales += expert * first.rows;
    return first;
}

// Grid: groups of rows, tiles.
template <class Format, int SLOTS> DEVICE void grouped_matmul(Linear p, u64 scale_bytes, const ExpertTile* tiles) {
    wait_for_previous();
    const ExpertTile tile = tiles[blockIdx.y];
    if (tile.slots == 0) return;
    p.weights = of_expert<Format>(p.weights, scale_bytes, tile.expert);
    p.inputs += (u64)tile.first_slot * p.weights.cols;
    p.out += (u64)tile.first_slot * p.out_stride;
    p.tokens = tile.slots;
    matmul_batched<Format, SLOTS>(p, 0, blockIdx.x);
}

// The experts of a single token. Grid: as for `single`, slots.
template <class Format> DEVICE void single_expert(Single p, u64 scale_bytes, const Route* routes) {
    // The down projection starts only once the gate's blocks have waited for the routes.
    if (p.finish == GATE) wait_for_previous();
    p.weights = of_expert<Format>(p.weights, scale_bytes, __ldcg(&routes[blockIdx.y].expert));
    if (p.finish == GATE) {
        p.out = (float*)((u16*)p.out + blockIdx.y * (p.weights.rows / 2));
    } else {
        p.input += blockIdx.y * (p.weights.cols / 8);
        p.out += blockIdx.y * HIDDEN;
    }
    single<Format>(p);
}

// Adds each token's experts to the residual stream, and clears `counts`. Grid: tokens, groups of 512 columns.
KERNEL(128) add_experts(const Route* routes, const float4* outputs, int* counts, float4* x) {
    begin_between_products();
    for (int expert = threadIdx.x; expert < EXPERTS && blockIdx.x + blockIdx.y == 0; expert += 128) counts[expert] = 0;
    const int quad = blockIdx.y * 128 + threadIdx.x;
    routes += blockIdx.x * TOP_K;
    if (quad >= HIDDEN / 4 || routes[0].expert < 0) return;
    float4 sum = x[(u64)blockIdx.x * (HIDDEN / 4) + quad];
    UNROLL for (int k = 0; k < TOP_K; k++) {
        const float weight = routes[k].weight;
        const float4 y = outputs[(u64)routes[k].slot * (HIDDEN / 4) + quad];
        sum = {sum.x + weight * y.x, sum.y + weight * y.y, sum.z + weight * y.z, sum.w + weight * y.w};
    }
    x[(u64)blockIdx.x * (HIDDEN / 4) + quad] = sum;
}

// The host instantiates these for each format that experts may have.
#define GROUPED(name, Format, slots)                                                           \
    KERNEL(128) grouped_##name##_##slots(Linear p, u64 scale_bytes, const ExpertTile* tiles) { \
        grouped_matmul<Format, slots>(p, scale_bytes, tiles);                                  \
    }
#define EXPERT_KERNELS(name, Format)                                                           \
    GROUPED(name, Format, 16) GROUPED(name, Format, 32) GROUPED(name, Format, 64)              \
    SINGLE_KERNEL single_expert_##name(Single p, u64 scale_bytes, const Route* routes) {       \
        single_expert<Format>(p, scale_bytes, routes);                                         \
    }
#endif
