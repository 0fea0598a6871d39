// Turns each row of logits into a token, by the same rules as the host's sampler.
//
// A thread block takes a row, and reads it once to learn the largest logit and the total weight of each
// *part* of it. That is all that greedy and plain sampling need. A cut-off reads only the parts that have
// a token which could be kept: a few if the model is sure, and all of them twice if it has no idea.
// Whatever threads add up in no fixed order is an integer, so the same row always gives the same token.

constexpr int SAMPLE_THREADS = 1024;
constexpr int SAMPLE_WARPS = SAMPLE_THREADS / 32;
// A warp takes a part, 16 logits for each lane.
constexpr int PART = 512;
constexpr int PARTS = (VOCAB + PART - 1) / PART;
// The tokens near a cut-off that fit in the dynamic shared memory. `MAX_LISTED` in `sampler.rs`.
constexpr int MAX_LISTED = 4096;

// Places are counted in words from the start of the sampler's packet.
struct SamplerInput {
    int target;       // the prompt token whose logprob is wanted, or -1 to sample
    int top;          // alternatives to list, or -1 for no logprobs
    float sharpness;  // 1 / temperature, or 0 to take the likeliest
    float min_p;
    int top_k;  // or 0 for all
    float top_p;
    float uniform;
    float repetition;
    float frequency;
    float presence;
    int history;  // where the tokens that penalties count are
    int prompt_len;
    int history_len;
    int biases;
    int bias_count;
    int mask;   // where its banned tokens are, one bit each, or -1
    int saved;  // where there is room for the raw logits of the history and the biases, or -1
};

struct Bias {
    int token;
    float offset;
};

// Completes the histories whose last token the step before sampled. Each pair is the index of a result
// and a place in the packet.
KERNEL(256) append_sampled(const SamplerOutput* previous, const int* pairs, int count, int* packet) {
    begin();
    const int index = blockIdx.x * 256 + threadIdx.x;
    if (index < count) packet[pairs[2 * index + 1]] = previous[pairs[2 * index]].token;
}

// Orders by logit, then by lower index.
DEVICE u64 rank_of(float logit, int index) {
    const u32 bits = __float_as_uint(logit);
    return (u64)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | (u32)~index;
}

DEVICE int index_of(u64 rank) { return ~(u32)rank; }

DEVICE float logit_of(u64 rank) {
    const u32 key = rank >> 32;
    return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key);
}

// A row of logits. NaN, the tokens that a mask bans and those past the end read as minus infinity.
struct Logits {
    const float* values;
    const u32* mask;

    DEVICE float operator[](int token) const {
        const bool is_out = token >= VOCAB || (mask && mask[token / 32] >> token % 32 & 1);
        return is_out ? NEGATIVE_INFINITY : fmaxf(values[token], NEGATIVE_INFINITY);
    }

    // The token of this lane's logit `i` of a part.
    static DEVICE int token_at(int part, int i) { return part * PART + i / 4 * 128 + threadIdx.x % 32 * 4 + i % 4; }

    DEVICE void load(int part, float (&logits)[16]) const {
        float4 fours[4];
        u32 banned[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const int token = token_at(part, 4 * i), inside = min(token, (VOCAB - 1) / 4 * 4);
            const auto at = [&](int j) { return values[min(inside + j, VOCAB - 1)]; };
            fours[i] = VOCAB % 4 ? float4{at(0), at(1), at(2), at(3)} : *(const float4*)(values + inside);
            banned[i] = (mask ? mask[inside / 32] >> inside % 32 : 0) | 15 << min(max(VOCAB - token, 0), 4);
        }
        UNROLL for (int i = 0; i < 4; i++) {
            const float four[4] = {fours[i].x, fours[i].y, fours[i].z, fours[i].w};
            UNROLL for (int j = 0; j < 4; j++) {
                logits[4 * i + j] = banned[i] >> j & 1 ? NEGATIVE_INFINITY : fmaxf(four[j], NEGATIVE_INFINITY);
            }
        }
    }
};

// What a block knows of each part of its row.
struct RowParts {
    float most[PARTS];
    // The weight of its tokens that are kept so far.
    float weight[PARTS];
    // That of its listed tokens that a cut-off keeps, in fixed point.
    u32 kept[PARTS];
};

// Where a cut-off is known to lie. Weights are not negative, so their bits order them.
struct Bracket {
    u32 low, high;
    // What the tokens within it must add to those above it.
    u32 needed;

    DEVICE bool holds(float weight) const { return __float_as_uint(weight) - low <= high - low; }
};

// A token within a bracket.
struct Listed {
    float weight;
    int part;
};

// The mass of the tokens in each of 1,024 steps of a bracket, from its top.
struct Bins {
    u32* masses;
    Bracket bracket;
    int shift;
    // A token's mass is its weight times this, or 1 if this is 0.
    float scale;

    DEVICE void add(float weight) const {
        if (!bracket.holds(weight)) return;
        const u32 mass = weight * scale + (scale > 0.0f ? 0.5f : 1.0f);
        atomicAdd(&masses[(bracket.high - __float_as_uint(weight)) >> shift], mass);
    }
};

// Narrows a bracket to one bin, given a function that adds each token in some thread. If they do not make
// up what is needed, all of them are kept.
template <class Fill> DEVICE void narrow(Bracket& bracket, float scale, Fill fill) {
    __shared__ u32 bins[SAMPLE_THREADS], of_warp[SAMPLE_WARPS];
    const int shift = max(0, 22 - __clz(bracket.high - bracket.low));
    bins[threadIdx.x] = 0;
    __syncthreads();
    fill(Bins{bins, bracket, shift, scale});
    __syncthreads();
    const u32 own = bins[threadIdx.x], lane = threadIdx.x % 32;
    u32 through = scan_lanes(own);
    if (lane == 31) of_warp[threadIdx.x / 32] = through;
    __syncthreads();
    through += __reduce_add_sync(ALL_LANES, lane < threadIdx.x / 32 ? of_warp[lane] : 0);
    const bool is_it = through - own < bracket.needed && bracket.needed <= through;
    const u64 found = reduce_block(is_it ? (u64)(threadIdx.x + 1) << 32 | (through - own) : 0, Max());
    if (!found) {
        bracket.high = bracket.low;
        return;
    }
    bracket.high -= ((u32)(found >> 32) - 1) << shift;
    bracket.low = bracket.high - min(bracket.high - bracket.low, (1u << shift) - 1);
    bracket.needed -= (u32)found;
}

// Each lane of a warp has N consecutive weights. This finds the one that holds `mark` of their running
// total, and takes those before it off the mark. If rounding leaves the mark past the end, the last with
// any weight has it.
template <int N, class WeightAt> DEVICE int find_mark(float& mark, WeightAt weight_at) {
    const int first = threadIdx.x % 32 * N;
    float weights[N], sum = 0.0f;
    UNROLL for (int i = 0; i < N; i++) sum += weights[i] = weight_at(first + i);
    float passed = __shfl_up_sync(ALL_LANES, scan_lanes(sum), 1), before = 0.0f;
    if (first == 0) passed = 0.0f;
    int chosen = 0;
    UNROLL for (int i = 0; i < N; i++) {
        if (weights[i] > 0.0f && passed <= mark) chosen = first + i, before = passed;
        passed += weights[i];
    }
    chosen = __reduce_max_sync(ALL_LANES, chosen);
    mark -= __shfl_sync(ALL_LANES, before, chosen / N);
    return chosen;
}

// The unnormalized probabilities of a row. The likeliest token weighs 1, and those under `floor` are cut.
struct Weights {
    Logits logits;
    RowParts& parts;
    float sharpness;
    float best = 0.0f;
    float floor = 0.0f;

    DEVICE float of(float logit) const { return fmaxf(__expf((logit - best) * sharpness), 0.0f); }

    // Reads the row, and fills in `best` and the parts. Their weights need a sharpness.
    DEVICE void survey() {
        float most_of_all = NEGATIVE_INFINITY;
        __syncthreads();
        for (int part = threadIdx.x / 32; part < PARTS; part += SAMPLE_WARPS) {
            float row[16], sum = 0.0f;
            logits.load(part, row);
            best = row[0];
            UNROLL for (int i = 1; i < 16; i++) best = fmaxf(best, row[i]);
            best = reduce_lanes<32>(best, Max());
            if (sharpness > 0.0f) {
                UNROLL for (int i = 0; i < 16; i++) sum += of(row[i]);
                sum = reduce_lanes<32>(sum, Sum());
            }
            if (threadIdx.x % 32 == 0) parts.most[part] = best, parts.weight[part] = sum;
            most_of_all = fmaxf(most_of_all, best);
        }
        best = logit_of(reduce_block(rank_of(most_of_all, 0), Max()));
        for (int part = threadIdx.x; part < PARTS; part += SAMPLE_THREADS) parts.weight[part] *= of(parts.most[part]);
        __syncthreads();
    }

    DEVICE float total() const {
        float sum = 0.0f;
        for (int part = threadIdx.x; part < PARTS; part += SAMPLE_THREADS) sum += parts.weight[part];
        return reduce_block(sum, Sum());
    }

    // Weighs each part again, as the sum of `keep(weight, part)` over its tokens. One that has no token as
    // heavy as `least` weighs nothing, and is not read.
    template <class Keep> DEVICE void weigh(float least, Keep keep) {
        __syncthreads();
        for (int part = threadIdx.x / 32; part < PARTS; part += SAMPLE_WARPS) {
            float row[16], sum = 0.0f;
            if (of(parts.most[part]) >= least) {
                logits.load(part, row);
                UNROLL for (int i = 0; i < 16; i++) sum += keep(of(row[i]), part);
                sum = reduce_lanes<32>(sum, Sum());
            }
            if (threadIdx.x % 32 == 0) parts.weight[part] = sum, parts.kept[part] = 0;
        }
        __syncthreads();
    }

    DEVICE void cut_at(float least) {
        floor = least;
        weigh(least, [&](float weight, int) { return weight >= least ? weight : 0.0f; });
    }

    // Raises the floor as far as leaves a mass of `needed`, which is known to be at least to `least`.
    DEVICE void cut(float least, float scale, u32 needed) {
        __shared__ u32 count;
        Listed* listed = (Listed*)shared_pieces;
        Bracket bracket = {__float_as_uint(fmaxf(fmaxf(floor, least), 1e-30f)), __float_as_uint(1.0f), needed};
        bracket.low = min(bracket.low, bracket.high);
        do {
            narrow(bracket, scale, [&](Bins bins) {
                // Backwards, since the end of the row is the likeliest to be in the cache still.
                for (int part = PARTS - 1 - threadIdx.x / 32; part >= 0; part -= SAMPLE_WARPS) {
                    if (of(parts.most[part]) < __uint_as_float(bracket.low)) continue;
                    float row[16];
                    logits.load(part, row);
                    UNROLL for (int i = 0; i < 16; i++) bins.add(of(row[i]));
                }
            });
            if (bracket.low == bracket.high) return cut_at(__uint_as_float(bracket.low));
            if (threadIdx.x == 0) count = 0;
            weigh(__uint_as_float(bracket.low), [&](float weight, int part) {
                if (bracket.holds(weight)) {
                    const u32 index = atomicAdd(&count, 1u);
                    if (index < MAX_LISTED) listed[index] = {weight, part};
                }
                return weight > __uint_as_float(bracket.high) ? weight : 0.0f;
            });
        } while (count > MAX_LISTED);

        // The listed tokens differ little in weight, and a part has at most 2^9 of them.
        const float unit = __uint_as_float(bracket.high) / (1 << 22);
        while (bracket.low < bracket.high) {
            narrow(bracket, scale, [&](Bins bins) {
                for (u32 i = threadIdx.x; i < count; i += SAMPLE_THREADS) bins.add(listed[i].weight);
            });
        }
        floor = __uint_as_float(bracket.low);
        for (u32 i = threadIdx.x; i < count; i += SAMPLE_THREADS) {
            if (listed[i].weight >= floor) atomicAdd(&parts.kept[listed[i].part], (u32)(listed[i].weight / unit + 0.5f));
        }
        __syncthreads();
        for (int part = threadIdx.x; part < PARTS; part += SAMPLE_THREADS) parts.weight[part] += parts.kept[part] * unit;
        __syncthreads();
    }

    // A weight that at least `k` tokens have: that of the best token of the k-th best part, or 0.
    DEVICE float reached_by(int k) const {
        float found = 0.0f;
        for (int part = threadIdx.x; part < PARTS && k <= PARTS; part += SAMPLE_THREADS) {
            int as_good = 0;
            for (int other = 0; other < PARTS; other++) as_good += parts.most[other] >= parts.most[part];
            if (as_good >= k) found = fmaxf(found, of(parts.most[part]));
        }
        return reduce_block(found, Max());
    }

    // For one warp: the token at `mark` of the cumulative weight.
    DEVICE int draw(float mark) const {
        const int part = find_mark<(PARTS + 31) / 32>(mark, [&](int i) { return i < PARTS ? parts.weight[i] : 0.0f; });
        return part * PART + find_mark<PART / 32>(mark, [&](int i) {
                   const float weight = of(logits[part * PART + i]);
                   return weight >= floor ? weight : 0.0f;
               });
    }

    // For one warp: the highest rank under `limit`, which is what the call before gave, if there was one.
    DEVICE u64 next_best(u64 limit) {
        u64 best_part = 0, first = 0, second = 0;
        for (int part = threadIdx.x % 32; part < PARTS; part += 32) best_part = Max()(best_part, rank_of(parts.most[part], part));
        const int part = index_of(reduce_lanes<32>(best_part, Max()));
        float row[16];
        logits.load(part, row);
        UNROLL for (int i = 0; i < 16; i++) {
            const int token = Logits::token_at(part, i);
            const u64 rank = rank_of(row[i], token);
            if (token >= VOCAB || rank >= limit) continue;
            second = Max()(second, rank < first ? rank : first);
            first = Max()(first, rank);
        }
        const u64 found = reduce_lanes<32>(first, Max());
        const u64 next = reduce_lanes<32>(first == found ? second : first, Max());
        __syncwarp();
        if (threadIdx.x % 32 == 0) parts.most[part] = logit_of(next);
        __syncwarp();
        return found;
    }
};

// Applies the penalties and the biases to a row.
DEVICE void adjust(float* logits, const SamplerInput& input, const int* history, const Bias* biases) {
    if (input.history_len > 0) {
        u32* seen = (u32*)shared_pieces;
        for (int i = threadIdx.x; i < (VOCAB + 31) / 32; i += SAMPLE_THREADS) seen[i] = 0;
        const auto penalize_once = [&](int start, int end, float presence) {
            __syncthreads();
            for (int i = start + threadIdx.x; i < end; i += SAMPLE_THREADS) {
                const int token = history[i];
                if (atomicOr(&seen[token / 32], 1u << token % 32) >> token % 32 & 1) continue;
                const float raw = logits[token];
                const float penalized = raw > 0.0f ? raw / input.repetition : raw * input.repetition;
                logits[token] = fminf(fmaxf(penalized, -1e30f), 1e30f) - presence;
            }
        };
        penalize_once(input.prompt_len, input.history_len, input.presence);
        penalize_once(0, input.prompt_len, 0.0f);
        __syncthreads();
        // All that are added to one logit are equal, so their order does not matter.
        for (int i = input.prompt_len + threadIdx.x; i < input.history_len && input.frequency != 0.0f; i += SAMPLE_THREADS) {
            atomicAdd(&logits[history[i]], -input.frequency);
        }
        __syncthreads();
    }
    for (int i = threadIdx.x; i < input.bias_count; i += SAMPLE_THREADS) atomicAdd(&logits[biases[i].token], biases[i].offset);
}

// The token that a row samples. Only the first warp learns it.
DEVICE int choose(Logits logits, RowParts& parts, const SamplerInput& input) {
    Weights weights = {logits, parts, input.sharpness};
    weights.survey();
    if (input.sharpness == 0.0f) return threadIdx.x < 32 ? index_of(weights.next_best(~0ull)) : 0;
    if (input.min_p > 0.0f) weights.cut_at(input.min_p);
    if (input.top_k > 0) weights.cut(weights.reached_by(input.top_k), 0.0f, input.top_k);
    if (input.top_p < 1.0f) {
        // All tokens lighter than the first argument weigh less together than what is left out.
        const float total = weights.total(), whole = 1u << 31;
        weights.cut((1.0f - input.top_p) * total / VOCAB, whole / total, max(1u, (u32)(input.top_p * whole)));
    }
    const float mark = input.uniform * weights.total();
    return threadIdx.x < 32 ? weights.draw(mark) : 0;
}

// Its dynamic shared memory holds `MAX_LISTED` tokens, or a bit for each of the vocabulary.
KERNEL(SAMPLE_THREADS) sample(float* all_logits, const SamplerInput* inputs, u32* packet, SamplerOutput* results) {
    __shared__ RowParts parts;
    begin();
    float* logits = all_logits + (u64)blockIdx.x * VOCAB;
    const SamplerInput& input = inputs[blockIdx.x];
    SamplerOutput& result = results[blockIdx.x];
    int token = input.target;
    if (token < 0) {
        const int* history = (const int*)packet + input.history;
        const Bias* biases = (const Bias*)(packet + input.biases);
        const int saved = input.saved < 0 ? 0 : input.history_len + input.bias_count;
        const auto changed = [&](int i) { return i < input.history_len ? history[i] : biases[i - input.history_len].token; };
        for (int i = threadIdx.x; i < saved; i += SAMPLE_THREADS) packet[input.saved + i] = __float_as_uint(logits[changed(i)]);
        __syncthreads();
        adjust(logits, input, history, biases);
        token = choose({logits, input.mask < 0 ? nullptr : packet + input.mask}, parts, input);
        __syncthreads();
        for (int i = threadIdx.x; i < saved; i += SAMPLE_THREADS) logits[changed(i)] = __uint_as_float(packet[input.saved + i]);
    }
    if (threadIdx.x == 0) result.token = token;
    if (input.top < 0) return;

    Weights raw = {{logits, nullptr}, parts, 1.0f};
    raw.survey();
    const float offset = raw.best + logf(raw.total());
    if (threadIdx.x >= 32) return;
    if (threadIdx.x == 0) result.logprob = logits[token] - offset;
    u64 rank = ~0ull;
    for (int i = 0; i < input.top; i++) {
        rank = raw.next_best(rank);
        if (threadIdx.x == 0) result.top_tokens[i] = index_of(rank), result.top_logprobs[i] = logit_of(rank) - offset;
    }
}
