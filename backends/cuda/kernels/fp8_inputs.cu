// The inputs of a dense MLP for the FP8 tensor cores: E4M3, with a scale for each token.

#if HOPPER && INTERMEDIATE
// Rounds a token's row, of which each thread of the block has COUNT runs of eight values.
template <int COUNT> DEVICE void put_fp8_row(const float (&values)[COUNT][8], int width, uint2* out, float* scales) {
    float peak = 1e-30f;
    UNROLL for (int i = 0; i < 8 * COUNT; i++) peak = fmaxf(peak, fabsf(values[i / 8][i % 8]));
    peak = reduce_block(peak, Max());
    if (threadIdx.x == 0) scales[blockIdx.x] = peak / 448.0f;
    const float factor = 448.0f / peak;
    UNROLL for (int i = 0; i < COUNT; i++) {
        u16 pairs[4];
        UNROLL for (int j = 0; j < 4; j++) {
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
                : "=h"(pairs[j]) : "f"(values[i][2 * j + 1] * factor), "f"(values[i][2 * j] * factor));
        }
        const int run = i * blockDim.x + threadIdx.x;
        if (8 * run < width) out[(u64)blockIdx.x * (width / 8) + run] = make_uint2(pairs[0] | (u32)pairs[1] << 16, pairs[2] | (u32)pairs[3] << 16);
    }
}

KERNEL(NORM_THREADS) rms_norm_fp8(const float4* x, const float4* weights, float eps, uint2* out, float* scales) {
    float values[NORM_RUNS][8];
    normalize(x, weights, eps, values);
    put_fp8_row(values, HIDDEN, out, scales);
}

// A row of `sums` holds `width` gates, then as many ups, in BF16.
KERNEL(GATE_THREADS) gate_rows_fp8(const uint4* sums, int width, uint2* out, float* scales) {
    begin_between_products();
    constexpr int COUNT = (INTERMEDIATE / 8 + GATE_THREADS - 1) / GATE_THREADS;
    const int runs = width / 8;
    float values[COUNT][8];
    UNROLL for (int i = 0; i < COUNT; i++) {
        const int run = i * GATE_THREADS + threadIdx.x;
        const uint4* row = sums + (u64)blockIdx.x * 2 * runs;
        const Span gates = {run < runs ? row[run] : uint4{}}, ups = {run < runs ? row[runs + run] : uint4{}};
        UNROLL for (int j = 0; j < 8; j++) {
            values[i][j] = gated(act_value(gates.word(j / 2) >> j % 2 * 16), act_value(ups.word(j / 2) >> j % 2 * 16));
        }
    }
    put_fp8_row(values, width, out, scales);
}

// Adds sums that lack their scales to the residual stream. Grid: tokens, groups of 1024 columns.
KERNEL(256) add_scaled(const float4* sums, const float4* row_scales, const float* token_scales, float4* x) {
    begin();
    const int quad = blockIdx.y * 256 + threadIdx.x;
    if (quad >= HIDDEN / 4) return;
    const u64 at = (u64)blockIdx.x * (HIDDEN / 4) + quad;
    const float4 sum = sums[at], row = row_scales[quad], old = x[at];
    const float token = token_scales[blockIdx.x];
    x[at] = {old.x + sum.x * row.x * token, old.y + sum.y * row.y * token, old.z + sum.z * row.z * token,
             old.w + sum.w * row.w * token};
}
#endif
