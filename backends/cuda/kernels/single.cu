// Matmuls with one token, together with the norm before them and the gate after them.
//
// A step of one token is a chain of short kernels, so each link that is saved counts. A thread block
// keeps the input in shared memory and takes tiles of 16 rows in turn, as `matmul` takes one, with
// loads in flight from one tile into the next. As blocks end, those of the next matmul take their
// place, and wait with their first weights read.

enum Finish { STORE, ADD, GATE };

struct Single {
    Matrix weights;      // for GATE, all gates and then all ups
    const uint4* input;  // the residual stream if there is a norm
    const float4* norm;
    float* out;  // for GATE, the input of a matmul
    float eps;
    Finish finish;
};

// Leaves the input in shared memory, and returns the factor that it is short by.
DEVICE float stage_input(const Single& p) {
    constexpr int THREADS = 32 * MATMUL_WARPS;
    if (!p.norm) {
        for (int i = threadIdx.x; i < p.weights.cols / 8; i += THREADS) fetch_piece(shared_pieces + i, p.input + i, true);
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        return 1.0f;
    }
    // The stream is kept divided by the residual scale, and f16 may lack the range for that.
    constexpr float TRUE_SIZE = ACT_F16 ? RESIDUAL_SCALE : 1.0f;
    float squares = 0.0f;
    const float4* weights = (const float4*)shared_pieces + HIDDEN / 8;
    asm volatile("cp.async.wait_all;" ::: "memory");
    _Pragma("unroll 4") for (int i = threadIdx.x; i < HIDDEN / 4; i += THREADS) {
        const float4 v = ((const float4*)p.input)[i], w = weights[i];
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        ((uint2*)shared_pieces)[i] = make_uint2(pack_act(v.x * w.x * TRUE_SIZE, v.y * w.y * TRUE_SIZE),
                                                pack_act(v.z * w.z * TRUE_SIZE, v.w * w.w * TRUE_SIZE));
    }
    return rsqrtf(reduce_block(squares, Sum()) / HIDDEN + p.eps) / TRUE_SIZE;
}

template <class Format> DEVICE void single(const Single& p) {
    constexpr int STRIDE = MATMUL_WARPS * 4 * Format::SPAN, DEPTH = 2;
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int rows = p.weights.rows, cols = p.weights.cols, lane_col = (4 * warp + t) * Format::SPAN;
    // A tile is two runs of eight rows. If it is gated, they are gates and their ups.
    const bool is_gated = p.finish == GATE;
    const int second = is_gated ? rows / 2 : 8, end = is_gated ? rows / 2 : rows;
    const int start = blockIdx.x * (is_gated ? 8 : 16), advance = gridDim.x * (is_gated ? 8 : 16);

    Span spans[DEPTH][2];
    int next_row = start + g, next_col = lane_col;
    auto fetch = [&](int depth) {
        UNROLL for (int r = 0; r < 2; r++) spans[depth][r] = load_span<Format>(p.weights, next_row + r * second, next_row < end ? next_col : cols);
        next_col += STRIDE;
        if (next_col - lane_col >= cols) next_col = lane_col, next_row += advance;
    };
    auto own_row = [&](int first) { return first + (int)(threadIdx.x / 8 % 2 * second + threadIdx.x % 8); };
    auto own_scale = [&](int first) { return __ldg(p.weights.row_scales + min(own_row(first), rows - 1)); };
    UNROLL for (int depth = 0; depth < DEPTH; depth++) fetch(depth);
    float scale = own_scale(start);
    // The norm's weights go behind the input.
    for (int i = threadIdx.x; i < HIDDEN / 4 && p.norm; i += 32 * MATMUL_WARPS) fetch_piece(shared_pieces + HIDDEN / 8 + i, p.norm + i, true);
    begin_between_products();
    const float shortfall = stage_input(p);

    __shared__ float partials[2][MATMUL_WARPS][MATMUL_ROWS];
    float sums[4] = {};
    auto finish = [&](int first, float (&partial)[MATMUL_WARPS][MATMUL_ROWS]) {
        if (t == 0) partial[warp][g] = sums[0], partial[warp][8 + g] = sums[2];
        UNROLL for (int i = 0; i < 4; i++) sums[i] = 0.0f;
        __syncthreads();
        if (warp > 0) return;
        float sum = 0.0f;
        UNROLL for (int w = 0; w < MATMUL_WARPS; w++) sum += partial[w][threadIdx.x % MATMUL_ROWS];
        sum *= scale * shortfall;
        const float up = __shfl_down_sync(ALL_LANES, sum, 8);
        const int row = own_row(first);
        scale = own_scale(first + advance);
        if (threadIdx.x >= (is_gated ? 8 : 16) || row >= rows) return;
        if (p.finish == STORE) p.out[row] = sum;
        // Only this thread adds to it, but this way it need not wait for the old value.
        if (p.finish == ADD) atomicAdd(p.out + row, sum);
        if (is_gated) ((u16*)p.out)[row] = pack_act(gated(sum, up), 0.0f);
    };
    for (int first = start, col = 0, turn = 0; first < end;) {
        // A wait for one load is a wait for all that were issued. So the next ones start only once
        // these have arrived, and then have the whole turn to do so.
        Span arrived[DEPTH][2];
        UNROLL for (int depth = 0; depth < DEPTH; depth++) {
            UNROLL for (int r = 0; r < 2; r++) arrived[depth][r] = spans[depth][r];
        }
        UNROLL for (int depth = 0; depth < DEPTH; depth++) fetch(depth);
        UNROLL for (int depth = 0; depth < DEPTH; depth++) {
            UNROLL for (int octet = 0; octet < Format::SPAN / 8; octet++) {
                u32 w[2][4];
                UNROLL for (int r = 0; r < 2; r++) Format::unpack(arrived[depth][r], octet, w[r]);
                uint4 x = {};
                if (g == 0 && col + lane_col < cols) x = shared_pieces[(col + lane_col) / 8 + octet];
                mma_octet(sums, w[0], w[1], x);
            }
            col += STRIDE;
            if (col >= cols && first < end) {
                finish(first, partials[turn ^= 1]);
                col = 0, first += advance;
            }
        }
    }
}

// With more blocks, a thread has too few registers for both sets of spans.
#define SINGLE_KERNEL extern "C" __global__ void __launch_bounds__(32 * MATMUL_WARPS, SINGLE_BLOCKS)
#define SINGLE(name, Format) SINGLE_KERNEL single_##name(Single p) { single<Format>(p); }
