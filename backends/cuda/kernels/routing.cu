// Chooses each token's experts, and their weights.

#if EXPERTS
// One of a token's experts. `expert` is negative in the rows that pad a graph's batch.
struct Route {
    int expert;
    float weight;
    int slot;
};

struct Routing {
    const float* logits;
    const float* bias;    // of each logit, or null
    const float* scales;  // of each expert's weight, or null
    Route* routes;
};

// The logits of a single token, which a matmul's tiles of 16 rows would leave to too few blocks.
// Grid: 1, experts.
KERNEL(NORM_THREADS) router_logits(Matrix router, float4* x, const float4* norm, float eps, Routing routing, float* logits) {
    Span spans[NORM_RUNS];
    UNROLL for (int i = 0; i < NORM_RUNS; i++) spans[i] = load_span<Dense>(router, blockIdx.y, 8 * (i * NORM_THREADS + threadIdx.x));
    const float scale = __ldg(router.row_scales + blockIdx.y);
    if (threadIdx.x == 0 && routing.bias) prefetch(routing.bias + blockIdx.y);
    if (threadIdx.x == 0 && routing.scales) prefetch(routing.scales + blockIdx.y);
    float values[NORM_RUNS][8], sum = 0.0f;
    normalize(x, {}, norm, eps, values);
    UNROLL for (int i = 0; i < 8 * NORM_RUNS; i++) sum += values[i / 8][i % 8] * act_value(spans[i / 8].word(i % 8 / 2) >> i % 2 * 16);
    sum = reduce_block(sum, Sum());
    if (threadIdx.x == 0) logits[blockIdx.y] = sum * scale;
}

// A warp chooses a token's best `count` experts, and lane k gets the k-th. The weights are right if
// that is all TOP_K.
DEVICE Route choose_experts(const Routing& routing, int token, int count) {
    constexpr int EACH = (EXPERTS + 31) / 32;
    const int lane = threadIdx.x % 32;
    float weights[EACH], best = NEGATIVE_INFINITY, all = 0.0f;
    UNROLL for (int i = 0; i < EACH; i++) {
        const int expert = min(32 * i + lane, EXPERTS - 1);
        const float logit = routing.logits[(u64)token * EXPERTS + expert] + (BIASES && routing.bias ? routing.bias[expert] : 0.0f);
        weights[i] = 32 * i + lane < EXPERTS ? logit : NEGATIVE_INFINITY;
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
    for (int k = 0; k < count; k++) {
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
    if (routing.scales && count == TOP_K) own.weight *= routing.scales[own.expert];
    return own;
}

// `counts` holds the slots of each expert, and starts as zeros. Grid: fours of tokens.
KERNEL(128) route_tokens(const Token* tokens, int count, Routing routing, int* counts) {
    begin_between_products();
    const int token = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (token >= count) return;
    Route own = {-1, 0.0f, 0};
    if (tokens[token].position >= 0) own = choose_experts(routing, token, TOP_K);
    if (lane >= TOP_K) return;
    if (own.expert >= 0) own.slot = atomicAdd(counts + own.expert, 1);
    routing.routes[token * TOP_K + lane] = own;
}

// The expert of this block's slot of a single token. Each block works it out from the logits, which
// saves a kernel, and one of them writes all the routes.
DEVICE int route_single(const Routing& routing) {
    __shared__ int expert;
    wait_for_previous();
    if (threadIdx.x < 32) {
        const Route own = choose_experts(routing, 0, blockIdx.y + 1);
        if (threadIdx.x == blockIdx.y) expert = own.expert;
        if (blockIdx.x == 0 && blockIdx.y == TOP_K - 1 && threadIdx.x < TOP_K) {
            routing.routes[threadIdx.x] = own;
            // The down projection reads them before it waits, but starts only once this block lets it.
            __threadfence();
        }
    }
    __syncthreads();
    return expert;
}
#endif
