// The inputs of the FP8 tensor cores: E4M3, with a scale for each token.

#if WIDEST_FP8_INPUT
// Rounds a token's row, of which each thread of the block has COUNT runs of eight. `value(i)` gives them in turn.
template <int COUNT, class Value> DEVICE void put_fp8_row(Value value, int width, uint2* out, float* scales) {
    float peak = 1e-30f;
    UNROLL for (int i = 0; i < 8 * COUNT; i++) peak = fmaxf(peak, fabsf(value(i)));
    peak = reduce_block(peak, Max());
    if (threadIdx.x == 0) scales[blockIdx.x] = peak / 448.0f;
    const float factor = 448.0f / peak;
    UNROLL for (int i = 0; i < COUNT; i++) {
        u16 pairs[4];
        UNROLL for (int j = 0; j < 4; j++) {
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
                : "=h"(pairs[j]) : "f"(value(8 * i + 2 * j + 1) * factor), "f"(value(8 * i + 2 * j) * factor));
        }
        const int run = i * blockDim.x + threadIdx.x;
        if (8 * run < width) out[(u64)blockIdx.x * (width / 8) + run] = make_uint2(pairs[0] | (u32)pairs[1] << 16, pairs[2] | (u32)pairs[3] << 16);
    }
}

// The matmul after this one may start to read its weights at once. Grid: tokens.
KERNEL(NORM_THREADS) rms_norm_fp8(float4* x, Parts parts, const float4* weights, float eps, uint2* out, float* scales) {
    let_next_start();
    float values[NORM_RUNS][8];
    normalize(x, parts, weights, eps, values);
    put_fp8_row<NORM_RUNS>([&](int i) { return values[i / 8][i % 8]; }, HIDDEN, out, scales);
}

// Rounds inputs that are in BF16. Grid: tokens, with a thread for each 32 columns, up to 1024.
KERNEL(1024) round_fp8(const uint4* x, int width, uint2* out, float* scales) {
    constexpr int COUNT = WIDEST_FP8_INPUT > 32 * 1024 ? (WIDEST_FP8_INPUT / 8 + 1023) / 1024 : 4;
    begin();
    Span runs[COUNT];
    UNROLL for (int i = 0; i < COUNT; i++) {
        const int run = i * blockDim.x + threadIdx.x;
        runs[i].codes = 8 * run < width ? __ldcs(x + (u64)blockIdx.x * (width / 8) + run) : uint4{};
    }
    put_fp8_row<COUNT>([&](int i) { return act_value(runs[i / 8].word(i % 8 / 2) >> i % 2 * 16); }, width, out, scales);
}
#endif
