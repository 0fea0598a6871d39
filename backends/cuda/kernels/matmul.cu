// Products that read packed weights directly, for batches too small for cuBLASLt to pay.
//
// Such a product is bound by reading the weights. A thread block takes 16 or 32 of their rows, and
// its warps split the columns. A sum does not depend on the order of its terms' columns, so each
// thread uses the weights that it read as they come, and reads the inputs to match.

constexpr int MATMUL_WARPS = 8;

struct Product {
    Matrix weights;
    const u16* inputs;
    float* out;
    int tokens;
    int out_stride;
    int add;
};

template <class Format, int ROW_TILES, int TOKEN_TILES> DEVICE void matmul(const Product& p) {
    constexpr int ROWS = 16 * ROW_TILES;
    constexpr int STRIDE = MATMUL_WARPS * 4 * Format::SPAN;
    // Spans that a thread has in flight for each row.
    constexpr int DEPTH = 4 / ROW_TILES;
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int first_row = blockIdx.y * ROWS, first_token = blockIdx.x * 8 * TOKEN_TILES;
    const int cols = p.weights.cols, lane_col = (4 * warp + t) * Format::SPAN;

    Span spans[DEPTH][2 * ROW_TILES];
    auto fetch = [&](int depth, int col) {
        UNROLL for (int r = 0; r < 2 * ROW_TILES; r++) {
            spans[depth][r] = load_span<Format>(p.weights, first_row + 8 * r + g, col);
        }
    };
    let_next_start();
    UNROLL for (int depth = 0; depth < DEPTH; depth++) fetch(depth, lane_col + depth * STRIDE);
    wait_for_previous();

    float sums[TOKEN_TILES][ROW_TILES][4] = {};
    for (int base = 0; base < cols; base += DEPTH * STRIDE) {
        UNROLL for (int depth = 0; depth < DEPTH; depth++) {
            const int col = base + depth * STRIDE + lane_col;
            UNROLL for (int octet = 0; octet < Format::SPAN / 8; octet++) {
                u32 w[2 * ROW_TILES][4];
                UNROLL for (int r = 0; r < 2 * ROW_TILES; r++) Format::unpack(spans[depth][r], octet, w[r]);
                UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
                    const int token = first_token + 8 * tile + g;
                    uint4 x = {};
                    if (token < p.tokens && col < cols) {
                        x = *(const uint4*)(p.inputs + (u64)token * cols + col + 8 * octet);
                    }
                    UNROLL for (int r = 0; r < ROW_TILES; r++) {
                        const u32(&top)[4] = w[2 * r], (&bottom)[4] = w[2 * r + 1];
                        mma_act(sums[tile][r], top[0], bottom[0], top[1], bottom[1], x.x, x.y);
                        mma_act(sums[tile][r], top[2], bottom[2], top[3], bottom[3], x.z, x.w);
                    }
                }
            }
            fetch(depth, col + DEPTH * STRIDE);
        }
    }

    __shared__ float partial[MATMUL_WARPS][8][ROWS + 4];
    UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
        if (tile > 0) __syncthreads();
        UNROLL for (int r = 0; r < ROW_TILES; r++) {
            UNROLL for (int i = 0; i < 4; i++) {
                partial[warp][2 * t + i % 2][16 * r + 8 * (i / 2) + g] = sums[tile][r][i];
            }
        }
        __syncthreads();
        const int slot = threadIdx.x / ROWS, row = first_row + threadIdx.x % ROWS;
        const int token = first_token + 8 * tile + slot;
        if (slot < 8 && token < p.tokens && row < p.weights.rows) {
            float sum = 0.0f;
            UNROLL for (int w = 0; w < MATMUL_WARPS; w++) sum += partial[w][slot][threadIdx.x % ROWS];
            float* out = p.out + (u64)token * p.out_stride + row;
            *out = sum * p.weights.row_scales[row] + (p.add ? *out : 0.0f);
        }
    }
}

#define MATMUL(name, Format, tokens, row_tiles) \
    KERNEL(32 * MATMUL_WARPS) matmul_##name##_##tokens(Product p) { matmul<Format, row_tiles, tokens / 8>(p); }
#define MATMULS(name, Format) \
    MATMUL(name, Format, 8, 1) MATMUL(name, Format, 16, 1) MATMUL(name, Format, 32, 2) MATMUL(name, Format, 64, 2)

// Writes a matrix out in the precision of the inputs, for cuBLASLt.
#define UNPACK(name, Format)                                                                      \
    KERNEL(256) unpack_##name(Matrix matrix, uint4* out) {                                        \
        begin();                                                                                  \
        const u32 spans = matrix.cols / Format::SPAN, index = blockIdx.x * 256 + threadIdx.x;     \
        if (index / spans >= matrix.rows) return;                                                 \
        read_span<Format>(matrix, index / spans, index % spans * Format::SPAN, [&](int octet, float(&v)[8]) { \
            out[(u64)index * (Format::SPAN / 8) + octet] = make_uint4(                            \
                pack_act(v[0], v[1]), pack_act(v[2], v[3]), pack_act(v[4], v[5]), pack_act(v[6], v[7])); \
        });                                                                                       \
    }

// Looks up each token's row of a table.
#define EMBED(name, Format)                                                                       \
    KERNEL(256) embed_##name(Matrix table, const Token* tokens, const Picked* previous, float* out) { \
        begin();                                                                                  \
        const int id = tokens[blockIdx.x].id, row = id < 0 ? previous[~id].token : id;            \
        for (int col = threadIdx.x * Format::SPAN; col < HIDDEN; col += 256 * Format::SPAN) {     \
            read_span<Format>(table, row, col, [&](int octet, float(&values)[8]) {                \
                UNROLL for (int i = 0; i < 8; i++) out[(u64)blockIdx.x * HIDDEN + col + 8 * octet + i] = values[i]; \
            });                                                                                   \
        }                                                                                         \
    }

// The host instantiates these for each format that the model has.
#define FORMAT_KERNELS(name, Format) MATMULS(name, Format) UNPACK(name, Format) EMBED(name, Format)
