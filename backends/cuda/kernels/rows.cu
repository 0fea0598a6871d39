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

// Each thread of a norm has this many runs of eight values.
constexpr int NORM_RUNS = (HIDDEN / 8 + NORM_THREADS - 1) / NORM_THREADS;

// Adds `parts` to the block's row, and gives its RMS norm, with zeros past its end. This begins a kernel.
DEVICE void normalize(float4* x, Parts parts, const float4* weights, float eps, float (&values)[NORM_RUNS][8]) {
    constexpr int QUADS = HIDDEN / 4;
    auto quad_of = [](int i) { return 2 * (i / 2 * NORM_THREADS + threadIdx.x) + i % 2; };
    float4 scales[2 * NORM_RUNS];
    UNROLL for (int i = 0; i < 2 * NORM_RUNS; i++) scales[i] = __ldg(weights + min(quad_of(i), QUADS - 1));
    begin_between_products();

    auto read = [&](const float4* rows, int i) { return quad_of(i) < QUADS ? rows[(u64)blockIdx.x * QUADS + quad_of(i)] : float4{}; };
    float4 row[2 * NORM_RUNS];
    UNROLL for (int i = 0; i < 2 * NORM_RUNS; i++) row[i] = read(x, i);
    _Pragma("unroll 1") for (u32 part = 0; part < parts.count; part++) {
        UNROLL for (int i = 0; i < 2 * NORM_RUNS; i++) row[i] = row[i] + read((const float4*)(parts.first + part * parts.size), i);
    }
    float squares = 0.0f;
    UNROLL for (int i = 0; i < 2 * NORM_RUNS; i++) {
        const float4 v = row[i], w = scales[i];
        if (parts.count > 0 && quad_of(i) < QUADS) x[(u64)blockIdx.x * QUADS + quad_of(i)] = v;
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        float* quad = values[i / 2] + i % 2 * 4;
        quad[0] = v.x * w.x, quad[1] = v.y * w.y, quad[2] = v.z * w.z, quad[3] = v.w * w.w;
    }
    const float scale = rsqrtf(reduce_block(squares, Sum()) / HIDDEN + eps);
    UNROLL for (int i = 0; i < 8 * NORM_RUNS; i++) values[i / 8][i % 8] *= scale;
}

// If it `interleaves`, the order is that of `interleave_inputs`, and the matmul after it may start to read
// its weights at once. Grid: tokens.
KERNEL(NORM_THREADS) rms_norm(float4* x, Parts parts, const float4* weights, float eps, int interleaves, uint4* out) {
    if (interleaves) let_next_start();
    float values[NORM_RUNS][8];
    normalize(x, parts, weights, eps, values);
    out += (u64)blockIdx.x * (HIDDEN / 8);
    UNROLL for (int i = 0; i < NORM_RUNS; i++) {
        const int run = i * NORM_THREADS + threadIdx.x;
        const uint4 octet = pack_octet(values[i]);
        if (run >= HIDDEN / 8) break;
        if (interleaves) {
            u32* first = (u32*)(out + run / 16 * 16 + run % 4 * 4) + run % 16 / 4;
            first[0] = octet.x, first[4] = octet.y, first[8] = octet.z, first[12] = octet.w;
        } else {
            out[run] = octet;
        }
    }
}

// Adds the norm of `branch` to `out`, scales the sum, and clears `branch`. Grid: tokens.
KERNEL(NORM_THREADS) add_normed(float4* branch, Parts parts, const float4* weights, float eps, float scale, float4* out) {
    float values[NORM_RUNS][8];
    normalize(branch, parts, weights, eps, values);
    UNROLL for (int i = 0; i < 2 * NORM_RUNS; i++) {
        const int quad = 2 * (i / 2 * NORM_THREADS + threadIdx.x) + i % 2;
        if (quad >= HIDDEN / 4) continue;
        const u64 at = (u64)blockIdx.x * (HIDDEN / 4) + quad;
        const float* v = values[i / 2] + i % 2 * 4;
        const float4 sum = out[at] + float4{v[0], v[1], v[2], v[3]};
        out[at] = {sum.x * scale, sum.y * scale, sum.z * scale, sum.w * scale};
        branch[at] = {};
    }
}

// Adds up parts where no norm or RoPE does. Grid: groups of 256 columns, tokens.
KERNEL(256) sum_parts(Parts parts, int width, int out_stride, int add, float* out) {
    begin();
    const int column = blockIdx.x * 256 + threadIdx.x;
    if (column >= width) return;
    out += (u64)blockIdx.y * out_stride + column;
    float sum = add ? *out : 0.0f;
    _Pragma("unroll 8") for (u32 part = 0; part < parts.count; part++) sum += parts.first[part * parts.size + blockIdx.y * width + column];
    *out = sum;
}

// The stream as the input of a matmul, without a norm. Grid: tokens.
KERNEL(256) round_rows(const float4* x, uint2* out) {
    begin_between_products();
    for (int i = threadIdx.x; i < HIDDEN / 4; i += 256) {
        const float4 v = x[(u64)blockIdx.x * (HIDDEN / 4) + i];
        out[(u64)blockIdx.x * (HIDDEN / 4) + i] = make_uint2(pack_act(v.x, v.y), pack_act(v.z, v.w));
    }
}

// Orders the inputs of a matmul for `packed_matmul.cu`. Of each 128 columns, which it pads with zeros, the
// first pairs of the four quarters come first, then the second pairs, and so on. Grid: tokens.
KERNEL(256) interleave_inputs(const u32* x, int cols, uint4* out) {
    begin();
    const int pieces = (cols + 127) / 128 * 16;
    _Pragma("unroll 2") for (int piece = threadIdx.x; piece < pieces; piece += 256) {
        auto pair = [&](int quarter) {
            const int at = piece / 16 * 64 + 16 * quarter + piece % 16;
            return 2 * at < cols ? x[(u64)blockIdx.x * (cols / 2) + at] : 0;
        };
        out[(u64)blockIdx.x * pieces + piece] = make_uint4(pair(0), pair(1), pair(2), pair(3));
    }
}

// The RMS norm of each run of `width` in `x`, in place. Grid: runs.
KERNEL(32) norm_runs(const float* weights, float eps, int width, float* x) {
    begin();
    x += (u64)blockIdx.x * width;
    float squares = 0.0f;
    for (int i = threadIdx.x; i < width; i += 32) squares += x[i] * x[i];
    const float scale = rsqrtf(reduce_lanes<32>(squares, Sum()) / width + eps);
    for (int i = threadIdx.x; i < width; i += 32) x[i] *= scale * weights[i];
}

// Grid: groups of 256 tokens of the vocabulary, rows.
KERNEL(256) cap_logits(float cap, float* logits) {
    begin();
    const int token = blockIdx.x * 256 + threadIdx.x;
    logits += (u64)blockIdx.y * VOCAB + token;
    if (token < VOCAB) *logits = cap * tanhf(*logits / cap);
}

// Grid: tokens.
KERNEL(256) add_bias(const float4* bias, float4* x) {
    begin_between_products();
    x += (u64)blockIdx.x * (HIDDEN / 4);
    for (int i = threadIdx.x; i < HIDDEN / 4; i += 256) x[i] = x[i] + bias[i];
}
