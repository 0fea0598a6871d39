// The gated delta net: its inputs, its state in the paged cache, and a step of one token.
//
// For each token, a value head decays its state S, moves S k a share of the way to v, and gives S q.
// A layer's state is S as [head][value][key], and then the convolution's earlier inputs as
// [token][channel]. It is f32, and no run of KEY_DIM lies in two blocks.

constexpr int RATIO = VALUE_HEADS / KEY_HEADS, KEYS_WIDTH = KEY_HEADS * KEY_DIM, VALUES_WIDTH = VALUE_HEADS * VALUE_DIM;
// The convolution's channels are the queries, the keys and the values.
constexpr int CHANNELS = 2 * KEYS_WIDTH + VALUES_WIDTH, HISTORY = CONV_KERNEL - 1;
// A token's projections are those channels, the output's gates, and two numbers for each value head.
constexpr int GATES_AT = CHANNELS, STRENGTHS_AT = GATES_AT + VALUES_WIDTH, DECAYS_AT = STRENGTHS_AT + VALUE_HEADS;
constexpr int PROJECTED = DECAYS_AT + VALUE_HEADS;

// One chunk of a step. `len` is 0 where a graph's batch is padded.
struct Sequence {
    int token;  // its first
    int len;
    // Where the block ids of three states start.
    int initial;  // or -1 to start from zeros
    int state;
    int checkpoint;    // or -1
    int checkpoint_len;  // the tokens that go before the checkpoint; all if there is none
};

struct DeltaNet {
    const int* tables;
    u8* cache;
    const float* projected;
    const float* taps;   // [token][channel]
    const float* rates;  // of each value head's decay
    const float* decay_bias;
    const float* norm;
    u16* out;
    float eps;
    u32 offset;  // of the layer in the array of all states

    DEVICE float* state_at(int table, u32 index) const {
        index += offset;
        return (float*)(cache + (u64)tables[table + index / STATE_PER_BLOCK] * BLOCK_BYTES) + index % STATE_PER_BLOCK;
    }

    // The KEY_DIM numbers of S for one value of one head.
    DEVICE float* row_at(int table, int head, int value) const { return state_at(table, (head * VALUE_DIM + value) * KEY_DIM); }

    DEVICE float* history_at(int table, int token, int channel) const {
        return state_at(table, VALUES_WIDTH * KEY_DIM + token * CHANNELS + channel);
    }

    DEVICE float projection(int token, int column) const { return projected[(u64)token * PROJECTED + column]; }

    // The convolution's input at a token of a chunk, or at one of the HISTORY before it.
    DEVICE float input(const Sequence& sequence, int token, int channel) const {
        if (token >= 0) return projection(sequence.token + token, channel);
        return sequence.initial < 0 ? 0.0f : *history_at(sequence.initial, HISTORY + token, channel);
    }

    DEVICE float strength(int token, int head) const { return sigmoid(projection(token, STRENGTHS_AT + head)); }

    DEVICE float log_decay(int token, int head) const {
        const float x = projection(token, DECAYS_AT + head) + decay_bias[head];
        return -rates[head] * (x > 20.0f ? x : log1pf(__expf(x)));
    }

    // What turns a head's S q into its RMS norm, given its sum of squares. A query's length is 1 here,
    // and 1 / sqrt(KEY_DIM) in the model.
    DEVICE float output_scale(float squares) const { return rsqrtf(squares / VALUE_DIM + eps * KEY_DIM); }
};

DEVICE float unit_scale(float squares) { return rsqrtf(squares + 1e-6f); }

// Counts through a key head's queries, its keys, and then the values from `value_head` on.
DEVICE int channel_of(int index, int value_head) {
    if (index >= 2 * KEY_DIM) return 2 * KEYS_WIDTH + value_head * VALUE_DIM + index - 2 * KEY_DIM;
    return index / KEY_DIM * KEYS_WIDTH + value_head / RATIO * KEY_DIM + index % KEY_DIM;
}

DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// All of a layer between its projections, for chunks of one token. Eight lanes take a row of S.
// Grid: value heads, sequences.
//
// The value heads of a key head all read its history, so the last to have done so writes it.
// `arrivals` counts them, and is zeros between launches.
KERNEL(256) delta_decode(DeltaNet p, const Sequence* sequences, u32* arrivals) {
    constexpr int ROWS = (VALUE_DIM + 31) / 32, QUADS = (KEY_DIM + 31) / 32;
    constexpr int OWN_CHANNELS = 2 * KEY_DIM + VALUE_DIM, EACH = (OWN_CHANNELS + 255) / 256;
    const Sequence sequence = sequences[blockIdx.y];
    if (sequence.len == 0) return begin();
    const int head = blockIdx.x;
    auto row_of = [](int r) { return 32 * r + (int)threadIdx.x / 8; };
    auto quad_of = [](int i) { return 8 * i + (int)threadIdx.x % 8; };
    auto index_of = [](int i) { return 256 * i + (int)threadIdx.x; };

    // The state is of an earlier step, so it is read while the projection still runs.
    float4 state[ROWS][QUADS] = {};
    UNROLL for (int r = 0; r < ROWS && sequence.initial >= 0 && row_of(r) < VALUE_DIM; r++) {
        const float4* row = (const float4*)p.row_at(sequence.initial, head, row_of(r));
        UNROLL for (int i = 0; i < QUADS && quad_of(i) < KEY_DIM / 4; i++) state[r][i] = row[quad_of(i)];
    }
    float inputs[EACH][CONV_KERNEL], earlier[EACH] = {}, last_taps[EACH];
    UNROLL for (int i = 0; i < EACH; i++) {
        const int channel = channel_of(min(index_of(i), OWN_CHANNELS - 1), head);
        UNROLL for (int t = 0; t < HISTORY; t++) {
            inputs[i][t] = p.input(sequence, t - HISTORY, channel);
            earlier[i] += inputs[i][t] * p.taps[t * CHANNELS + channel];
        }
        last_taps[i] = p.taps[HISTORY * CHANNELS + channel];
    }
    const int value = threadIdx.x % VALUE_DIM;
    const float weight = p.norm[value];
    if (threadIdx.x < 2) prefetch((threadIdx.x ? p.rates : p.decay_bias) + head);
    begin_between_products();

    __shared__ __align__(16) float convolved[OWN_CHANNELS];
    UNROLL for (int i = 0; i < EACH; i++) {
        inputs[i][HISTORY] = p.projection(sequence.token, channel_of(min(index_of(i), OWN_CHANNELS - 1), head));
    }
    const float gate = p.projection(sequence.token, GATES_AT + head * VALUE_DIM + value);
    const float strength = p.strength(sequence.token, head), decay = __expf(p.log_decay(sequence.token, head));
    UNROLL for (int i = 0; i < EACH && index_of(i) < OWN_CHANNELS; i++) {
        convolved[index_of(i)] = silu(earlier[i] + inputs[i][HISTORY] * last_taps[i]);
    }
    __syncthreads();
    u32 arrived = 0;
    if (threadIdx.x == 0) arrived = atomicInc(arrivals + blockIdx.y * KEY_HEADS + head / RATIO, RATIO - 1);

    float4 query[QUADS] = {}, key[QUADS] = {};
    float query_squares = 0.0f, key_squares = 0.0f;
    UNROLL for (int i = 0; i < QUADS && quad_of(i) < KEY_DIM / 4; i++) {
        query[i] = ((const float4*)convolved)[quad_of(i)], key[i] = ((const float4*)(convolved + KEY_DIM))[quad_of(i)];
        query_squares += dot(query[i], query[i]), key_squares += dot(key[i], key[i]);
    }
    const float query_scale = unit_scale(reduce_lanes<8>(query_squares, Sum()));
    const float key_scale = unit_scale(reduce_lanes<8>(key_squares, Sum()));
    __shared__ float outputs[32 * ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        float recalled = 0.0f, output = 0.0f;
        UNROLL for (int i = 0; i < QUADS; i++) recalled += dot(state[r][i], key[i]);
        recalled = reduce_lanes<8>(recalled, Sum()) * key_scale * decay;
        const float wanted = row_of(r) < VALUE_DIM ? convolved[2 * KEY_DIM + row_of(r)] : 0.0f;
        const float step = (wanted - recalled) * strength * key_scale;
        UNROLL for (int i = 0; i < QUADS; i++) {
            const float4 s = state[r][i], k = key[i];
            state[r][i] = {s.x * decay + step * k.x, s.y * decay + step * k.y, s.z * decay + step * k.z, s.w * decay + step * k.w};
            output += dot(state[r][i], query[i]);
        }
        output = reduce_lanes<8>(output, Sum());
        if (threadIdx.x % 8 == 0) outputs[row_of(r)] = output * query_scale;
    }
    __shared__ bool is_last;
    if (threadIdx.x == 0) is_last = arrived == RATIO - 1;
    __syncthreads();

    float squares = 0.0f;
    UNROLL for (int r = 0; r < ROWS; r++) squares += outputs[32 * r + threadIdx.x % 32] * outputs[32 * r + threadIdx.x % 32];
    const float result = outputs[value] * p.output_scale(reduce_lanes<32>(squares, Sum())) * weight * silu(gate);
    if (threadIdx.x < VALUE_DIM) p.out[(u64)sequence.token * VALUES_WIDTH + head * VALUE_DIM + value] = pack_act(result, 0.0f);

    auto save = [&](int table) {
        UNROLL for (int r = 0; r < ROWS && row_of(r) < VALUE_DIM; r++) {
            float4* row = (float4*)p.row_at(table, head, row_of(r));
            UNROLL for (int i = 0; i < QUADS && quad_of(i) < KEY_DIM / 4; i++) row[quad_of(i)] = state[r][i];
        }
        UNROLL for (int i = 0; i < EACH; i++) {
            if (index_of(i) >= OWN_CHANNELS || (index_of(i) < 2 * KEY_DIM && !is_last)) continue;
            UNROLL for (int t = 0; t < HISTORY; t++) *p.history_at(table, t, channel_of(index_of(i), head)) = inputs[i][t + 1];
        }
    };
    save(sequence.state);
    if (sequence.checkpoint >= 0) save(sequence.checkpoint);
}
