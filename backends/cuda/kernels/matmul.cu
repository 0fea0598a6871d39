// Matmuls that read packed weights directly, for 2 to 16 tokens.
//
// Such a matmul is bound by reading the weights. A thread block takes 16 of their rows, and
// its warps split the columns. A sum does not depend on the order of its terms' columns, so each
// thread uses the weights that it read as they come, and reads the inputs to match.

constexpr int MATMUL_WARPS = 8, MATMUL_ROWS = 16;

// Adds the products of eight columns of each lane, for two rows and the lane's token.
DEVICE void mma_octet(float (&sums)[4], const u32 (&top)[4], const u32 (&bottom)[4], uint4 x) {
    mma_act(sums, top[0], bottom[0], top[1], bottom[1], x.x, x.y);
    mma_act(sums, top[2], bottom[2], top[3], bottom[3], x.z, x.w);
}

template <class Format, int TOKEN_TILES> DEVICE void matmul(const Linear& p) {
    constexpr int STRIDE = MATMUL_WARPS * 4 * Format::SPAN;
    // Spans that a thread has in flight for each row.
    constexpr int DEPTH = Format::SPAN == 32 ? 2 : 4;
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int first_row = blockIdx.x * MATMUL_ROWS;
    const int cols = p.weights.cols, lane_col = (4 * warp + t) * Format::SPAN;

    Span spans[DEPTH][2];
    auto fetch = [&](int depth, int col) {
        UNROLL for (int r = 0; r < 2; r++) spans[depth][r] = load_span<Format>(p.weights, first_row + 8 * r + g, col);
    };
    let_next_start();
    UNROLL for (int depth = 0; depth < DEPTH; depth++) fetch(depth, lane_col + depth * STRIDE);
    const int slot = threadIdx.x / MATMUL_ROWS, row = first_row + threadIdx.x % MATMUL_ROWS;
    const float scale = __ldg(p.weights.row_scales + min(row, p.weights.rows - 1));
    wait_for_previous();
    float* out = p.out + (u64)slot * p.out_stride + row;
    const bool writes = slot < p.tokens && row < p.weights.rows;
    const float before = writes && p.add ? *out : 0.0f;

    float sums[TOKEN_TILES][4] = {};
    for (int base = 0; base < cols; base += DEPTH * STRIDE) {
        UNROLL for (int depth = 0; depth < DEPTH; depth++) {
            if (base + depth * STRIDE >= cols) break;
            const int col = base + depth * STRIDE + lane_col;
            UNROLL for (int octet = 0; octet < Format::SPAN / 8; octet++) {
                u32 w[2][4];
                UNROLL for (int r = 0; r < 2; r++) Format::unpack(spans[depth][r], octet, w[r]);
                UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
                    uint4 x = {};
                    if (8 * tile + g < p.tokens && col < cols) {
                        x = *(const uint4*)(p.inputs + (u64)(8 * tile + g) * cols + col + 8 * octet);
                    }
                    mma_octet(sums[tile], w[0], w[1], x);
                }
            }
            fetch(depth, col + DEPTH * STRIDE);
        }
    }

    __shared__ float partial[MATMUL_WARPS][8 * TOKEN_TILES][MATMUL_ROWS + 4];
    UNROLL for (int i = 0; i < 4 * TOKEN_TILES; i++) {
        partial[warp][i / 4 * 8 + 2 * t + i % 2][i % 4 / 2 * 8 + g] = sums[i / 4][i % 4];
    }
    __syncthreads();
    if (!writes) return;
    float sum = 0.0f;
    UNROLL for (int w = 0; w < MATMUL_WARPS; w++) sum += partial[w][slot][threadIdx.x % MATMUL_ROWS];
    *out = sum * scale + before;
}

#define MATMUL(name, Format, tokens) \
    KERNEL(32 * MATMUL_WARPS) matmul_##name##_##tokens(Linear p) { matmul<Format, tokens / 8>(p); }
#define MATMULS(name, Format) MATMUL(name, Format, 8) MATMUL(name, Format, 16)

// Writes a matrix out in the precision of the inputs, for cuBLASLt.
#define UNPACK(name, Format)                                                                      \
    KERNEL(256) unpack_##name(Matrix matrix, uint4* out) {                                        \
        begin();                                                                                  \
        const u32 spans = matrix.cols / Format::SPAN, index = blockIdx.x * 256 + threadIdx.x;     \
        if (index / spans >= matrix.rows) return;                                                 \
        read_span<Format>(matrix, index / spans, index % spans * Format::SPAN, [&](int octet, float(&v)[8]) { \
            out[(u64)index * (Format::SPAN / 8) + octet] = pack_octet(v);                         \
        });                                                                                       \
    }

// Looks up each token's row of a table, and multiplies it by `scale`. That is added to `out`, or replaces it.
#define EMBED(name, Format)                                                                       \
    KERNEL(256) embed_##name(Matrix table, const Token* tokens, const SamplerOutput* previous, float scale, int add, float* out) { \
        begin_between_products();                                                                 \
        const int id = tokens[blockIdx.x].id, row = id < 0 ? previous[~id].token : id;            \
        for (int col = threadIdx.x * Format::SPAN; col < table.cols; col += 256 * Format::SPAN) { \
            read_span<Format>(table, row, col, [&](int octet, float(&values)[8]) {                \
                float* place = out + (u64)blockIdx.x * table.cols + col + 8 * octet;              \
                UNROLL for (int i = 0; i < 8; i++) place[i] = values[i] * scale + (add ? place[i] : 0.0f); \
            });                                                                                   \
        }                                                                                         \
    }

// The host instantiates these for each format that the model has.
#define FORMAT_KERNELS(name, Format) SINGLE(name, Format) MATMULS(name, Format) UNPACK(name, Format) EMBED(name, Format)
