// Matmuls with packed weights for tens of tokens, where reading the inputs again for every few rows
// would cost more than reading the weights.
//
// A thread block takes 128 rows and a part of the columns. Its four warps have 32 rows each and share
// the inputs, which arrive in shared memory with the weights, some stages ahead of their use.

constexpr int BATCHED_ROWS = 128, BATCHED_COLS = 128;

// Takes one group of tokens and one of rows. The grid's third dimension is the parts of the columns.
// With several, `p.out` has a matrix for each: see `Parts`.
// A `bias` is only for sums that replace `p.out`.
template <class Format, int TOKENS> DEVICE void matmul_batched(const Linear& p, int token_group, int row_group, const float* bias) {
    constexpr int OCTETS = Format::SPAN / 8, SPANS = BATCHED_COLS / (4 * Format::SPAN);
    // In pieces of 16 bytes. A token's inputs are padded against bank conflicts.
    constexpr int INPUTS = BATCHED_COLS / 8 + 1, WEIGHTS = SPANS * 4 * 128, STAGE = WEIGHTS + TOKENS * INPUTS;
    constexpr int BATCHED_STAGES = 3 * 16 * STAGE <= BATCHED_BYTES ? 3 : 2;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, cols = p.weights.cols;
    const int first_row = row_group * BATCHED_ROWS + threadIdx.x / 32 * 32 + g, first_token = token_group * TOKENS;
    const int steps = (cols + BATCHED_COLS - 1) / BATCHED_COLS;
    const int first = blockIdx.z * steps / gridDim.z, end = (blockIdx.z + 1) * steps / gridDim.z;

    auto row_of = [&](int r) { return min(first_row + 8 * r, p.weights.rows - 1); };
    auto col_of = [&](int step, int s) { return min(step * BATCHED_COLS + (4 * s + t) * Format::SPAN, cols - Format::SPAN); };
    auto fetch_weights = [&](int step) {
        uint4* stage = shared_pieces + step % BATCHED_STAGES * STAGE;
        UNROLL for (int i = 0; i < 4 * SPANS && step < end; i++) {
            fetch_piece(stage + (i % SPANS * 4 + i / SPANS) * 128 + threadIdx.x,
                        p.weights.codes + 16ull * span_index<Format>(p.weights, row_of(i / SPANS), col_of(step, i % SPANS)), true);
        }
    };
    // Columns past the end get zeros here, and so any weights.
    auto fetch_inputs = [&](int step) {
        uint4* stage = shared_pieces + step % BATCHED_STAGES * STAGE + WEIGHTS;
        const int piece = threadIdx.x % 16, col = step * BATCHED_COLS + 8 * piece;
        UNROLL for (int i = 0; i < TOKENS / 8 && step < end; i++) {
            const int token = 8 * i + threadIdx.x / 16;
            const bool valid = first_token + token < p.tokens && col < cols;
            fetch_piece(stage + token * INPUTS + piece, p.inputs + (valid ? (u64)(first_token + token) * cols + col : 0), valid);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    // A thread's spans of one row and step share their block scales.
    u32 next_scales[4] = {};
    auto fetch_scales = [&](int step) {
        UNROLL for (int r = 0; r < 4; r++) next_scales[r] = Format::block_scales(p.weights, row_of(r), col_of(step, 0));
    };

    let_next_start();
    UNROLL for (int i = 0; i < BATCHED_STAGES - 1; i++) fetch_weights(first + i);
    fetch_scales(first);
    wait_for_previous();
    UNROLL for (int i = 0; i < BATCHED_STAGES - 1; i++) fetch_inputs(first + i);

    float sums[TOKENS / 8][2][4] = {};
    for (int step = first; step < end; step++) {
        asm volatile("cp.async.wait_group %0;" ::"n"(BATCHED_STAGES - 2) : "memory");
        __syncthreads();
        fetch_weights(step + BATCHED_STAGES - 1);
        fetch_inputs(step + BATCHED_STAGES - 1);
        const u32 scales[4] = {next_scales[0], next_scales[1], next_scales[2], next_scales[3]};
        fetch_scales(step + 1);
        const uint4* stage = shared_pieces + step % BATCHED_STAGES * STAGE;
        UNROLL for (int s = 0; s < SPANS; s++) {
            Span spans[4];
            UNROLL for (int r = 0; r < 4; r++) spans[r] = {stage[(4 * s + r) * 128 + threadIdx.x], scales[r]};
            UNROLL for (int octet = 0; octet < OCTETS; octet++) {
                u32 w[4][4];
                UNROLL for (int r = 0; r < 4; r++) Format::unpack(spans[r], octet, w[r]);
                UNROLL for (int tile = 0; tile < TOKENS / 8; tile++) {
                    const uint4 x = stage[WEIGHTS + (8 * tile + g) * INPUTS + (4 * s + t) * OCTETS + octet];
                    UNROLL for (int r = 0; r < 2; r++) mma_octet(sums[tile][r], w[2 * r], w[2 * r + 1], x);
                }
            }
        }
    }

    UNROLL for (int r = 0; r < 4; r++) {
        const int row = first_row + 8 * r;
        if (row >= p.weights.rows) continue;
        const float scale = p.weights.row_scales[row], offset = bias ? bias[row] : 0.0f;
        UNROLL for (int i = 0; i < TOKENS / 4; i++) {
            const int token = first_token + i / 2 * 8 + 2 * t + i % 2;
            float* out = p.out + ((u64)blockIdx.z * p.tokens + token) * p.out_stride + row;
            if (token < p.tokens) *out = sums[i / 2][r / 2][r % 2 * 2 + i % 2] * scale + (p.add ? *out : offset);
        }
    }
}

// The host instantiates these for each quantized format that the model has.
#define BATCHED(name, Format, tokens) KERNEL(128) batched_##name##_##tokens(Linear p) { matmul_batched<Format, tokens>(p, blockIdx.x, blockIdx.y, nullptr); }
#define BATCHED_KERNELS(name, Format) BATCHED(name, Format, 32) BATCHED(name, Format, 64)
