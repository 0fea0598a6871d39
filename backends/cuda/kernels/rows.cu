// Copies, and operations on each token's row by itself.

// Either side may be pinned host memory.
KERNEL(256) copy_words(const u32* from, u32* to, u32 words) {
    begin();
    const u32 index = blockIdx.x * 256 + threadIdx.x;
    if (index < words) to[index] = from[index];
}

KERNEL(256) select_rows(const int* rows, const float4* x, float4* out) {
    begin();
    for (int i = threadIdx.x; i < HIDDEN / 4; i += 256) {
        out[(u64)blockIdx.x * (HIDDEN / 4) + i] = x[(u64)rows[blockIdx.x] * (HIDDEN / 4) + i];
    }
}

KERNEL(NORM_THREADS) rms_norm(const float4* x, const float4* weights, float eps, uint2* out) {
    constexpr int QUADS = HIDDEN / 4, PER_THREAD = (QUADS + NORM_THREADS - 1) / NORM_THREADS;
    float4 values[PER_THREAD], scales[PER_THREAD];
    UNROLL for (int i = 0; i < PER_THREAD; i++) {
        scales[i] = __ldg(weights + min(i * NORM_THREADS + threadIdx.x, QUADS - 1));
    }
    begin_between_products();

    const u64 row = (u64)blockIdx.x * QUADS;
    float squares = 0.0f;
    UNROLL for (int i = 0; i < PER_THREAD; i++) {
        const int quad = i * NORM_THREADS + threadIdx.x;
        const float4 v = values[i] = quad < QUADS ? x[row + quad] : float4{};
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    }
    const float scale = rsqrtf(reduce_block(squares, Sum()) / HIDDEN + eps);
    UNROLL for (int i = 0; i < PER_THREAD; i++) {
        const int quad = i * NORM_THREADS + threadIdx.x;
        const float4 v = values[i], w = scales[i];
        if (quad < QUADS) {
            out[row + quad] = make_uint2(pack_act(v.x * scale * w.x, v.y * scale * w.y),
                                         pack_act(v.z * scale * w.z, v.w * scale * w.w));
        }
    }
}

DEVICE float gated(float gate, float up) { return gate / (1.0f + __expf(-gate)) * up; }

// A row of `sums` holds all gates, then all ups.
KERNEL(256) silu_gate(const float4* sums, uint2* out) {
    begin_between_products();
    constexpr int QUADS = INTERMEDIATE / 4;
    const int quad = blockIdx.y * 256 + threadIdx.x;
    if (quad >= QUADS) return;
    const u64 row = (u64)blockIdx.x * QUADS;
    const float4 g = sums[2 * row + quad], u = sums[2 * row + QUADS + quad];
    out[row + quad] = make_uint2(pack_act(gated(g.x, u.x), gated(g.y, u.y)),
                                 pack_act(gated(g.z, u.z), gated(g.w, u.w)));
}
