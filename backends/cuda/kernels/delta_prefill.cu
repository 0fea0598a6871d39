// The gated delta net for chunks of several tokens, on the tensor cores.
//
// This is the chunked form of Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2025), with tiles of
// 16 tokens. With S the state before a tile, and D(t, s) the decay from after token s to after token t:
//
//   residual(s) = v(s) - D(s, start) S k(s)
//   update(t)   = the sum over s <= t of solve(t, s) residual(s)
//   output(t)   = D(t, start) S q(t) + the sum over s <= t of mix(t, s) update(s)
//   the next S  = D(end, start) S + the sum over s of D(end, s) update(s) k(s)'
//
// `solve` and `mix` do not depend on S, so all tiles work them out at once. Only the four lines above
// go from tile to tile, and each row of S does so by itself. S stays in f32, and operands are f16.

constexpr int TILE_TOKENS = 16, SCAN_THREADS = 32 * SCAN_WARPS;

// Tokens of one chunk. No tile spans a checkpoint, and those of a chunk are consecutive.
struct DeltaTile {
    int sequence;
    int first;  // within the chunk
    int len;
};

// What a value head needs of a tile. Tokens past its end change nothing.
struct __align__(16) Mixing {
    u16 solve[TILE_TOKENS][TILE_TOKENS];
    u16 mix[TILE_TOKENS][TILE_TOKENS];
    float from_start[TILE_TOKENS];  // D(t, start)
    float to_end[TILE_TOKENS];      // D(end, s)
};

// The pieces of a query or a key in shared memory, padded against bank conflicts.
constexpr int KEY_PIECES = KEY_DIM / 8, KEY_ROW = KEY_PIECES + 1;
typedef uint4 KeyRows[TILE_TOKENS][KEY_ROW];

// Adds the products of 16 rows, of which `a` has the dimensions from 16 d on, with each token's.
DEVICE void multiply_tokens(float (&sums)[2][4], const u32 (&a)[4], const KeyRows& tokens, int d) {
    const int lane = threadIdx.x % 32;
    u32 m[4];
    load_matrices(m, &tokens[lane / 16 * 8 + lane % 8][2 * d + lane / 8 % 2]);
    mma_f16(sums[0], a[0], a[1], a[2], a[3], m[0], m[1]);
    mma_f16(sums[1], a[0], a[1], a[2], a[3], m[2], m[3]);
}

// Which token a lane's sum `i` of those eight belongs to.
DEVICE int token_of_sum(int i) { return i / 4 * 8 + 2 * (threadIdx.x % 4) + i % 2; }

// Works out column `s` of a head's matrices, in 16 lanes. `products` are those of each token's query,
// and then of its key, with the key of each token.
DEVICE void mix_column(Mixing* mixing, const float (&products)[2][TILE_TOKENS][TILE_TOKENS], float strength, float log_decay) {
    const int s = threadIdx.x % TILE_TOKENS;
    UNROLL for (int distance = 1; distance < TILE_TOKENS; distance *= 2) {
        const float before = __shfl_up_sync(ALL_LANES, log_decay, distance, TILE_TOKENS);
        if (s >= distance) log_decay += before;
    }
    // Forward substitution, with the decays factored out.
    float solved[TILE_TOKENS], decay;
    UNROLL for (int t = 0; t < TILE_TOKENS; t++) {
        float rest = t == s;
        UNROLL for (int j = 0; j < t; j++) rest -= products[1][t][j] * solved[j];
        solved[t] = rest * __shfl_sync(ALL_LANES, strength, t, TILE_TOKENS);
        const float since = __shfl_sync(ALL_LANES, log_decay, t, TILE_TOKENS) - log_decay;
        decay = t >= s ? __expf(since) : 0.0f;
        if (mixing) mixing->solve[t][s] = pack_f16(decay * solved[t], 0.0f), mixing->mix[t][s] = pack_f16(decay * products[0][t][s], 0.0f);
    }
    if (mixing) mixing->from_start[s] = __expf(log_decay), mixing->to_end[s] = decay;
}

// Fills `convolved`, as [token][channel] with queries and keys of length 1, and `mixings`, as
// [tile][value head]. Grid: tiles, key heads.
KERNEL(128) delta_prepare(DeltaNet p, const Sequence* sequences, const DeltaTile* tiles, u16* convolved, Mixing* mixings) {
    begin();
    const DeltaTile tile = tiles[blockIdx.x];
    const Sequence sequence = sequences[tile.sequence];
    const int first_head = blockIdx.y * RATIO, first_token = sequence.token + tile.first;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    convolved += (u64)first_token * CHANNELS;

    __shared__ __align__(8) float unscaled[2][TILE_TOKENS][KEY_DIM];
    for (int index = threadIdx.x; index < 2 * KEY_DIM + RATIO * VALUE_DIM; index += 128) {
        const int channel = channel_of(index, first_head);
        float inputs[HISTORY + TILE_TOKENS], taps[CONV_KERNEL];
        UNROLL for (int t = 0; t < TILE_TOKENS; t++) inputs[HISTORY + t] = p.projection(first_token + min(t, tile.len - 1), channel);
        UNROLL for (int t = 0; t < CONV_KERNEL; t++) taps[t] = p.taps[t * CHANNELS + channel];
        UNROLL for (int t = 0; t < HISTORY; t++) inputs[t] = p.input(sequence, tile.first + t - HISTORY, channel);
        UNROLL for (int t = 0; t < TILE_TOKENS; t++) {
            float sum = 0.0f;
            UNROLL for (int tap = 0; tap < CONV_KERNEL; tap++) sum += inputs[t + tap] * taps[tap];
            sum = t < tile.len ? silu(sum) : 0.0f;
            if (index < 2 * KEY_DIM) unscaled[index / KEY_DIM][t][index % KEY_DIM] = sum;
            else if (t < tile.len) convolved[t * CHANNELS + channel] = pack_f16(sum, 0.0f);
        }
    }
    __syncthreads();

    __shared__ KeyRows scaled[2];
    UNROLL for (int row = 0; row < 2 * TILE_TOKENS / 4; row++) {
        const int part = row % 2, t = row / 2 * 4 + warp;
        const float2* pairs = (const float2*)unscaled[part][t];
        float squares = 0.0f;
        for (int i = lane; i < KEY_DIM / 2; i += 32) squares += pairs[i].x * pairs[i].x + pairs[i].y * pairs[i].y;
        const float scale = unit_scale(reduce_lanes<32>(squares, Sum()));
        for (int i = lane; i < KEY_DIM / 2; i += 32) {
            const u32 pair = ((u32*)scaled[part][t])[i] = pack_f16(pairs[i].x * scale, pairs[i].y * scale);
            if (t < tile.len) ((u32*)(convolved + t * CHANNELS + channel_of(part * KEY_DIM, first_head)))[i] = pair;
        }
    }
    __syncthreads();

    __shared__ float products[2][TILE_TOKENS][TILE_TOKENS];
    if (warp < 2) {
        float sums[2][4] = {};
        UNROLL for (int d = 0; d < KEY_DIM / 16; d++) {
            u32 a[4];
            load_matrices(a, &scaled[warp][lane % 16][2 * d + lane / 16]);
            multiply_tokens(sums, a, scaled[1], d);
        }
        UNROLL for (int i = 0; i < 8; i++) products[warp][i % 4 / 2 * 8 + lane / 4][token_of_sum(i)] = sums[i / 4][i % 4];
    }
    __syncthreads();

    for (int pair = 2 * warp; pair < RATIO; pair += 8) {
        const int head = first_head + pair + lane / 16, t = lane % 16;
        const bool has_head = head < first_head + RATIO, has_token = has_head && t < tile.len;
        mix_column(has_head ? mixings + (u64)blockIdx.x * VALUE_HEADS + head : nullptr, products,
                   has_token ? p.strength(first_token + t, head) : 0.0f, has_token ? p.log_decay(first_token + t, head) : 0.0f);
    }
}

// Saves the convolution's last inputs, once `delta_prepare` has read the old ones.
// Grid: groups of 256 channels, sequences.
KERNEL(256) delta_save_history(DeltaNet p, const Sequence* sequences) {
    begin();
    const Sequence sequence = sequences[blockIdx.y];
    const int channel = blockIdx.x * 256 + threadIdx.x;
    if (channel >= CHANNELS) return;
    // Oldest first, since what a short chunk keeps of the history moves down in place.
    auto save = [&](int table, int len) {
        for (int t = 0; t < HISTORY; t++) *p.history_at(table, t, channel) = p.input(sequence, len - HISTORY + t, channel);
    };
    if (sequence.checkpoint >= 0) save(sequence.checkpoint, sequence.checkpoint_len);
    save(sequence.state, sequence.len);
}

// A tile's inputs in shared memory, with only the values of this block's warps.
struct Stage {
    KeyRows queries, keys;
    uint4 values[TILE_TOKENS][2 * SCAN_WARPS + 1];
    Mixing mixing;
};

// Starts copying some channels of a tile's tokens, with zeros for those from `len` on.
template <int ROW> DEVICE void fetch_rows(uint4 (&target)[TILE_TOKENS][ROW], const u16* first, int len) {
    constexpr int PIECES = ROW - 1;
    UNROLL for (int pass = 0; pass * SCAN_THREADS < TILE_TOKENS * PIECES; pass++) {
        const u32 index = pass * SCAN_THREADS + threadIdx.x;
        const int t = index / PIECES, piece = index % PIECES;
        if (t < TILE_TOKENS) fetch_piece(&target[t][piece], first + min(t, len - 1) * CHANNELS + 8 * piece, t < len);
    }
}

// A warp's 16 rows of S, as the sums of a matmul. Its rows g and g + 8 are the values 2g and 2g + 1.
struct StateRows {
    float sums[KEY_DIM / 8][4] = {};

    // Calls `visit(low, high, place)` for each of the lane's pairs, whose first row is `value`.
    template <class Visit> DEVICE void each_pair(const DeltaNet& p, int table, int head, int value, Visit visit) {
        UNROLL for (int h = 0; h < 2; h++) {
            float2* row = (float2*)p.row_at(table, head, value + h) + threadIdx.x % 4;
            UNROLL for (int n = 0; n < KEY_DIM / 8; n++) visit(sums[n][2 * h], sums[n][2 * h + 1], row[4 * n]);
        }
    }

    // Adds `matrix` times `tokens`, which are sums by token too.
    DEVICE static void combine(float (&out)[2][4], const u16 (&matrix)[TILE_TOKENS][TILE_TOKENS], const float (&tokens)[2][4]) {
        u32 a[4];
        UNROLL for (int i = 0; i < 4; i++) a[i] = pack_f16(tokens[i / 2][i % 2 * 2], tokens[i / 2][i % 2 * 2 + 1]);
        UNROLL for (int j = 0; j < 2; j++) {
            const u32* row = (const u32*)matrix[8 * j + threadIdx.x % 32 / 4] + threadIdx.x % 4;
            mma_f16(out[j], a[0], a[1], a[2], a[3], row[0], row[4]);
        }
    }

    // Goes through one tile.
    DEVICE void advance(const Stage& stage, float (&outputs)[2][4]) {
        const Mixing& mixing = stage.mixing;
        float residuals[2][4] = {}, updates[2][4] = {};
        u32 a[4];
        UNROLL for (int d = 0; d < KEY_DIM / 16; d++) {
            UNROLL for (int i = 0; i < 4; i++) a[i] = round_f16(sums[2 * d + i / 2][i % 2 * 2], sums[2 * d + i / 2][i % 2 * 2 + 1]);
            multiply_tokens(residuals, a, stage.keys, d);
            multiply_tokens(outputs, a, stage.queries, d);
        }
        UNROLL for (int i = 0; i < 8; i++) {
            const int t = token_of_sum(i);
            const u32 values = ((const u32*)stage.values[t])[threadIdx.x / 4];
            residuals[i / 4][i % 4] = f16_value(values >> i % 4 / 2 * 16) - mixing.from_start[t] * residuals[i / 4][i % 4];
            outputs[i / 4][i % 4] *= mixing.from_start[t];
        }
        combine(updates, mixing.solve, residuals);
        combine(outputs, mixing.mix, updates);

        UNROLL for (int i = 0; i < 4; i++) {
            const float* pair = updates[i / 2] + i % 2 * 2;
            a[i] = pack_f16(pair[0] * mixing.to_end[token_of_sum(2 * i)], pair[1] * mixing.to_end[token_of_sum(2 * i + 1)]);
        }
        UNROLL for (int i = 0; i < KEY_DIM / 2; i++) sums[i / 4][i % 4] *= mixing.from_start[TILE_TOKENS - 1];
        UNROLL for (int d = 0; d < KEY_DIM / 16; d++) {
            u32 m[4];
            load_matrices_transposed(m, &stage.keys[threadIdx.x % 16][2 * d + threadIdx.x % 32 / 16]);
            mma_f16(sums[2 * d], a[0], a[1], a[2], a[3], m[0], m[1]);
            mma_f16(sums[2 * d + 1], a[0], a[1], a[2], a[3], m[2], m[3]);
        }
    }
};

// Takes S through a chunk, and leaves each S q in `p.out` as f16. `first_tiles` has each chunk's first.
// Grid: groups of SCAN_WARPS times 16 values of all heads, sequences.
KERNEL(SCAN_THREADS) delta_scan(DeltaNet p, const Sequence* sequences, const int* first_tiles, const u16* convolved, const Mixing* mixings) {
    constexpr int STAGES = 4;
    __shared__ Stage stages[STAGES];
    begin();
    const Sequence sequence = sequences[blockIdx.y];
    const int first_value = blockIdx.x * 16 * SCAN_WARPS, head = first_value / VALUE_DIM;
    const int value = first_value + threadIdx.x / 4 * 2;
    mixings += (u64)first_tiles[blockIdx.y] * VALUE_HEADS + head;

    StateRows rows;
    if (sequence.initial >= 0) {
        rows.each_pair(p, sequence.initial, head, value % VALUE_DIM, [](float& low, float& high, float2 pair) { low = pair.x, high = pair.y; });
    }
    // First the tokens before the checkpoint, then the others.
    _Pragma("unroll 1") for (int part = 0; part < 2; part++) {
        const int start = sequence.token + (part ? sequence.checkpoint_len : 0);
        const int len = part ? sequence.len - sequence.checkpoint_len : sequence.checkpoint_len;
        const int tiles = (len + TILE_TOKENS - 1) / TILE_TOKENS;
        auto fetch = [&](int tile) {
            Stage& stage = stages[tile % STAGES];
            if (tile < tiles) {
                const u16* first = convolved + (u64)(start + tile * TILE_TOKENS) * CHANNELS;
                const int left = len - tile * TILE_TOKENS;
                fetch_rows(stage.queries, first + channel_of(0, head), left);
                fetch_rows(stage.keys, first + channel_of(KEY_DIM, head), left);
                fetch_rows(stage.values, first + 2 * KEYS_WIDTH + first_value, left);
                for (int i = threadIdx.x; i < sizeof(Mixing) / 16; i += SCAN_THREADS) {
                    fetch_piece((uint4*)&stage.mixing + i, (const uint4*)(mixings + (u64)tile * VALUE_HEADS) + i, true);
                }
            }
            asm volatile("cp.async.commit_group;" ::: "memory");
        };
        __syncthreads();
        UNROLL for (int tile = 0; tile < STAGES - 1; tile++) fetch(tile);
        for (int tile = 0; tile < tiles; tile++) {
            asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
            __syncthreads();
            fetch(tile + STAGES - 1);
            float outputs[2][4] = {};
            rows.advance(stages[tile % STAGES], outputs);
            UNROLL for (int i = 0; i < 4; i++) {
                const int token = tile * TILE_TOKENS + token_of_sum(i / 2 * 4 + i % 2);
                const u32 pair = pack_f16(outputs[i / 2][i % 2], outputs[i / 2][2 + i % 2]);
                if (token < len) *(u32*)(p.out + (u64)(start + token) * VALUES_WIDTH + value) = pair;
            }
        }
        mixings += (u64)tiles * VALUE_HEADS;
        const int table = part ? sequence.state : sequence.checkpoint;
        if (table >= 0) rows.each_pair(p, table, head, value % VALUE_DIM, [](float low, float high, float2& pair) { pair = {low, high}; });
    }
}

// Turns those into their gated norms, in place. Sixteen lanes take a token. Grid: tiles, value heads.
KERNEL(16 * TILE_TOKENS) delta_gate(DeltaNet p, const Sequence* sequences, const DeltaTile* tiles) {
    begin_between_products();
    const DeltaTile tile = tiles[blockIdx.x];
    const int t = threadIdx.x / 16, token = sequences[tile.sequence].token + tile.first + t;
    const int value = threadIdx.x % 16 * 8, column = blockIdx.y * VALUE_DIM + value;
    const bool is_used = t < tile.len && value < VALUE_DIM;
    uint4* place = (uint4*)(p.out + (u64)token * VALUES_WIDTH + column);
    float values[8] = {}, squares = 0.0f;
    if (is_used) {
        const uint4 piece = *place;
        const u32 words[4] = {piece.x, piece.y, piece.z, piece.w};
        const float2* gates = (const float2*)(p.projected + (u64)token * PROJECTED + GATES_AT + column);
        UNROLL for (int i = 0; i < 8; i++) {
            const float output = f16_value(words[i / 2] >> i % 2 * 16);
            const float2 pair = gates[i / 2];
            squares += output * output;
            values[i] = output * p.norm[value + i] * silu(i % 2 ? pair.y : pair.x);
        }
    }
    const float scale = p.output_scale(reduce_lanes<16>(squares, Sum()));
    UNROLL for (int i = 0; i < 8; i++) values[i] *= scale;
    if (is_used) *place = pack_octet(values);
}
