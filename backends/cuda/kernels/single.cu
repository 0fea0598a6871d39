// Matmuls with one token, together with the norm before them and the gate after them.
//
// A step of one token is a series of short kernels, so each launch that is saved counts. A thread block
// keeps the input in shared memory and takes tiles of 16 rows in turn, as `matmul` takes one, with
// loads in flight from one tile into the next. As blocks end, those of the next matmul take their
// place, and wait with their first weights read.

struct Single {
    Matrix weights;
    const uint4* input;  // the residual stream if there is a norm
    const float4* norm;
    const float* bias;          // of each row, or null
    const float4* output_gate;  // as in `Gating`, for GATE
    float* out;
    float eps;
    Finish finish;
};

// Leaves the input in shared memory, with the format's boost, and returns the factor that it is short
// by. `share` becomes the factor that the output gate gives.
template <class Format> DEVICE float stage_input(const Single& p, float& share) {
    constexpr int THREADS = 32 * MATMUL_WARPS;
    if (!p.norm) {
        for (int i = threadIdx.x; i < p.weights.cols / 8; i += THREADS) fetch_piece(shared_pieces + i, p.input + i, true);
        asm volatile("cp.async.wait_all;" ::: "memory");
        for (int i = threadIdx.x; i < p.weights.cols / 8 && Format::INPUT_BOOST != 1.0f; i += THREADS) {
            const u32 boost = pack_act(Format::INPUT_BOOST, Format::INPUT_BOOST);
            const uint4 x = shared_pieces[i];
            shared_pieces[i] = make_uint4(mul_bf16(x.x, boost), mul_bf16(x.y, boost), mul_bf16(x.z, boost), mul_bf16(x.w, boost));
        }
        __syncthreads();
        return 1.0f;
    }
    // The stream is kept divided by the residual scale, and f16 may lack the range for that.
    constexpr float TRUE_SIZE = ACT_F16 ? RESIDUAL_SCALE : 1.0f, FACTOR = TRUE_SIZE * Format::INPUT_BOOST;
    float squares = 0.0f, gate = 0.0f;
    const float4* weights = (const float4*)shared_pieces + HIDDEN / 8;
    asm volatile("cp.async.wait_all;" ::: "memory");
    _Pragma("unroll 4") for (int i = threadIdx.x; i < HIDDEN / 4; i += THREADS) {
        const float4 v = ((const float4*)p.input)[i], w = weights[i];
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        if (SHARED_GATE && p.output_gate) {
            const float4 g = __ldg(p.output_gate + i);
            gate += v.x * w.x * g.x + v.y * w.y * g.y + v.z * w.z * g.z + v.w * w.w * g.w;
        }
        ((uint2*)shared_pieces)[i] = make_uint2(pack_act(v.x * w.x * FACTOR, v.y * w.y * FACTOR),
                                                pack_act(v.z * w.z * FACTOR, v.w * w.w * FACTOR));
    }
    const float scale = rsqrtf(reduce_block(squares, Sum()) / HIDDEN + p.eps);
    if (SHARED_GATE && p.output_gate) share = sigmoid(reduce_block(gate, Sum()) * scale);
    return scale / TRUE_SIZE;
}

// The sums of a warp's 16 rows. Lane t of a row reads every fourth span of it, and the tensor cores
// add up the four. Where each has scales of its own, the inputs are zeros except in column 2t of the
// product, or 2t + 1 for a second block. Each lane then gets back the sums of its own blocks.
template <class Format> struct RowSums {
    float sums[4] = {};

    // `input` has the columns of the spans, and `zeros` as many.
    DEVICE void add(const Span (&spans)[2], const uint4* input, const uint4* zeros) {
        constexpr int OCTETS = Format::SPAN / 8;
        const int own_block = threadIdx.x % 32 / 4 - threadIdx.x % 4 * 2;
        float of_blocks[4] = {};
        UNROLL for (int octet = 0; octet < OCTETS; octet++) {
            u32 w[2][4];
            UNROLL for (int r = 0; r < 2; r++) Format::unpack_bare(spans[r], octet, w[r]);
            if (Format::BLOCKS == 0) mma_octet(sums, w[0], w[1], input[octet]);
            else mma_octet(of_blocks, w[0], w[1], (own_block == octet * Format::BLOCKS / OCTETS ? input : zeros)[octet]);
        }
        if constexpr (Format::BLOCKS > 0) {
            UNROLL for (int i = 0; i < 2 * Format::BLOCKS; i++) {
                sums[i % 2 * 2] += of_blocks[i % 2 * 2 + i / 2] * Format::block_scale(spans[i % 2], i / 2);
            }
        }
    }

    // That of row g, or of row g + 8.
    DEVICE float total(int r) const { return Format::BLOCKS ? reduce_lanes<4>(sums[2 * r], Sum()) : sums[2 * r]; }
};

// A thread has two spans of each row in flight while it multiplies two others. Weights that need no
// unpacking leave little to overlap, so for long rows of them it is DEEP: it reads six, then uses them.
template <class Format, bool DEEP> DEVICE void single(const Single& p) {
    constexpr int STRIDE = MATMUL_WARPS * 4 * Format::SPAN, DEPTH = DEEP ? 6 : 2;
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int rows = p.weights.rows, cols = p.weights.cols, lane_col = (4 * warp + t) * Format::SPAN;
    // A tile is two runs of eight rows. If it is gated, they are gates and their ups.
    const bool is_gated = p.finish == GATE;
    const int second = is_gated ? rows / 2 : 8, end = is_gated ? rows / 2 : rows;
    const int start = blockIdx.x * (is_gated ? 8 : 16), advance = gridDim.x * (is_gated ? 8 : 16);

    // The warps go through whole strides. Outside the matrix a span keeps its old weights, and meets zeros.
    const int padded_cols = (cols + STRIDE - 1) / STRIDE * STRIDE;
    Span spans[DEPTH][2] = {};
    int next_row = start + g, next_col = lane_col;
    auto fetch = [&] {
        UNROLL for (int i = 0; i < 2 * DEPTH; i++) {
            const int row = next_row + i % 2 * second;
            if (next_col < cols && next_row < (i % 2 ? rows - second : end)) spans[i / 2][i % 2] = load_inner_span<Format>(p.weights, row, next_col);
            if (i % 2 && (next_col += STRIDE) >= padded_cols) next_col -= padded_cols, next_row += advance;
        }
    };
    auto own_row = [&](int first) { return first + (int)(threadIdx.x / 8 % 2 * second + threadIdx.x % 8); };
    auto own_scale = [&](int first) { return __ldg(p.weights.row_scales + min(own_row(first), rows - 1)); };
    auto own_bias = [&](int first) { return BIASES && p.bias ? __ldg(p.bias + min(own_row(first), rows - 1)) : 0.0f; };
    fetch();
    float scale = own_scale(start), bias = own_bias(start);
    __shared__ uint4 zeros[Format::SPAN / 8];
    if (threadIdx.x < Format::SPAN / 8) zeros[threadIdx.x] = {};
    for (int i = 2 * threadIdx.x; SHARED_GATE && p.output_gate && i < HIDDEN / 4; i += 64 * MATMUL_WARPS) prefetch(p.output_gate + i);
    // The norm's weights go behind the input.
    for (int i = threadIdx.x; i < HIDDEN / 4 && p.norm; i += 32 * MATMUL_WARPS) fetch_piece(shared_pieces + HIDDEN / 8 + i, p.norm + i, true);
    begin_between_products();
    float share = 1.0f;
    const float shortfall = stage_input<Format>(p, share) * Format::BARE_SCALE;

    __shared__ float partials[2][MATMUL_WARPS][MATMUL_ROWS];
    RowSums<Format> sums;
    auto finish = [&](int first, float (&partial)[MATMUL_WARPS][MATMUL_ROWS]) {
        const float top = sums.total(0), bottom = sums.total(1);
        if (t == 0) partial[warp][g] = top, partial[warp][8 + g] = bottom;
        sums = {};
        __syncthreads();
        if (warp > 0) return;
        float sum = 0.0f;
        UNROLL for (int w = 0; w < MATMUL_WARPS; w++) sum += partial[w][threadIdx.x % MATMUL_ROWS];
        sum = sum * (scale * shortfall) + bias;
        const float up = __shfl_down_sync(ALL_LANES, sum, 8);
        const int row = own_row(first);
        scale = own_scale(first + advance), bias = own_bias(first + advance);
        if (threadIdx.x >= (is_gated ? 8 : 16) || row >= rows) return;
        if (p.finish == STORE) p.out[row] = sum;
        // Only this thread adds to it, but this way it need not wait for the old value.
        if (p.finish == ADD) atomicAdd(p.out + row, sum);
        if (is_gated) ((u16*)p.out)[row] = pack_act(gated(sum, up) * share, 0.0f);
    };
    for (int first = start, col = lane_col, turn = 0; first < end;) {
        // A wait for one load is a wait for all that were issued. So the next ones start only once
        // these have arrived.
        Span arrived[DEPTH][2];
        UNROLL for (int i = 0; i < 2 * DEPTH; i++) arrived[i / 2][i % 2] = spans[i / 2][i % 2];
        if (!DEEP) fetch();
        UNROLL for (int depth = 0; depth < DEPTH; depth++) {
            sums.add(arrived[depth], col < cols ? shared_pieces + (u32)col / 8 : zeros, zeros);
            if ((col += STRIDE) >= padded_cols) {
                finish(first, partials[turn ^= 1]);
                col -= padded_cols, first += advance;
                if (first >= end) return;
            }
        }
        if (DEEP) fetch();
    }
}

// With more blocks, a thread has too few registers for both sets of spans.
#define SINGLE_KERNEL extern "C" __global__ void __launch_bounds__(32 * MATMUL_WARPS, SINGLE_BLOCKS)
#define SINGLE(name, Format) SINGLE_KERNEL single_##name(Single p) { single<Format, Format::SPAN == Dense::SPAN>(p); }
