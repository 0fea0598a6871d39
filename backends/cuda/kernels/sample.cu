// Turns each row of logits into a token, by the same rules as the host's sampler.

constexpr int SAMPLE_THREADS = 1024;

struct Adjustment {
    int token;
    float repetition;
    float offset;  // holds the raw logit while the adjustment is applied
};

struct SamplerInput {
    int target;       // the prompt token whose logprob is wanted, or -1 to sample
    int top;          // alternatives to list, or -1 for no logprobs
    float sharpness;  // 1 / temperature, or 0 to take the likeliest
    float min_p;
    int top_k;  // or 0 for all
    float top_p;
    float uniform;
    int first_adjustment;
    int adjustments;
    int mask;  // where its banned tokens start among the masks, one bit each, or -1
};

// A row of logits, without the tokens that a mask bans.
struct Logits {
    float* values;
    const u32* mask;

    DEVICE float operator[](int token) const {
        const float value = values[token];
        return mask && mask[token / 32] >> token % 32 & 1 ? NEGATIVE_INFINITY : value;
    }
};

// Orders by logit, then by lower token id.
DEVICE u64 rank_of(float logit, int token) {
    const u32 bits = __float_as_uint(logit);
    return (u64)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | (u32)~token;
}

DEVICE int token_of(u64 rank) { return ~(u32)rank; }

// The highest rank under `limit`.
DEVICE u64 best_under(Logits logits, u64 limit) {
    u64 best = 0;
    _Pragma("unroll 16") for (int token = threadIdx.x; token < VOCAB; token += SAMPLE_THREADS) {
        const u64 rank = rank_of(logits[token], token);
        if (rank < limit && rank > best) best = rank;
    }
    return reduce_block(best, Max());
}

// The highest of all. One block reads the whole row, so each thread first finds its best four.
DEVICE u64 best_of(Logits logits) {
    if (VOCAB % 4 || VOCAB < 4 * SAMPLE_THREADS || logits.mask) return best_under(logits, ~0ull);
    float most = NEGATIVE_INFINITY;
    int first = 4 * threadIdx.x;
    _Pragma("unroll 8") for (int token = first; token < VOCAB; token += 4 * SAMPLE_THREADS) {
        const float4 four = *(const float4*)(logits.values + token);
        const float value = fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w));
        if (value > most) most = value, first = token;
    }
    u64 best = 0;
    UNROLL for (int token = first; token < first + 4; token++) best = Max()(best, rank_of(logits.values[token], token));
    return reduce_block(best, Max());
}

// The unnormalized probabilities of a row. The likeliest token weighs 1.
struct Weights {
    Logits logits;
    float best;
    float sharpness;
    float floor;

    DEVICE float operator[](int token) const {
        const float weight = __expf((logits[token] - best) * sharpness);
        return weight >= floor ? weight : 0.0f;
    }

    // Their total, or how many are not zero.
    DEVICE float measure(bool count) const {
        float sum = 0.0f;
        _Pragma("unroll 16") for (int token = threadIdx.x; token < VOCAB; token += SAMPLE_THREADS) {
            const float weight = (*this)[token];
            sum += count ? weight > 0.0f : weight;
        }
        return reduce_block(sum, Sum());
    }

    // Raises the floor as far as leaves a measure of `needed`, by bisecting its bits.
    DEVICE void cut(bool count, float needed) {
        u32 low = __float_as_uint(floor), high = __float_as_uint(1.0f);
        while (low < high) {
            const u32 middle = low + (high - low + 1) / 2;
            floor = __uint_as_float(middle);
            if (measure(count) >= needed) low = middle; else high = middle - 1;
        }
        floor = __uint_as_float(low);
    }

    // The token at `uniform` of the cumulative weight. Each round the warps total 32 parts of the
    // range, and the part that holds the mark becomes the range.
    DEVICE int draw(float uniform) const {
        __shared__ float parts[32];
        int start = 0, end = VOCAB;
        float mark = -1.0f;
        while (end - start > 1) {
            const int size = (end - start + 31) / 32, first = start + threadIdx.x / 32 * size;
            float sum = 0.0f;
            _Pragma("unroll 8") for (int token = first + threadIdx.x % 32; token < min(first + size, end); token += 32) {
                sum += (*this)[token];
            }
            sum = reduce_lanes<32>(sum, Sum());
            __syncthreads();
            if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = sum;
            __syncthreads();
            if (mark < 0.0f) mark = uniform * reduce_lanes<32>(parts[threadIdx.x % 32], Sum());
            // If rounding leaves the mark past the end, the last part with any weight has it.
            int chosen = 0;
            float before = 0.0f, passed = 0.0f;
            for (int part = 0; part < 32; part++) {
                if (parts[part] > 0.0f && passed <= mark) chosen = part, before = passed;
                passed += parts[part];
            }
            mark -= before;
            start += chosen * size;
            end = min(start + size, end);
        }
        return start;
    }
};

DEVICE int choose(Logits logits, const SamplerInput& choice, Adjustment* adjustments) {
    for (int i = threadIdx.x; i < choice.adjustments; i += SAMPLE_THREADS) {
        Adjustment& change = adjustments[i];
        const float raw = logits.values[change.token];
        const float penalized = raw > 0.0f ? raw / change.repetition : raw * change.repetition;
        logits.values[change.token] = fminf(fmaxf(penalized, -1e30f), 1e30f) + change.offset;
        change.offset = raw;
    }
    __syncthreads();
    int token = token_of(best_of(logits));
    if (choice.sharpness > 0.0f) {
        Weights weights = {logits, logits[token], choice.sharpness, fabsf(choice.min_p)};
        if (choice.top_k > 0) weights.cut(true, choice.top_k);
        if (choice.top_p < 1.0f) weights.cut(false, choice.top_p * weights.measure(false));
        token = weights.draw(choice.uniform);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < choice.adjustments; i += SAMPLE_THREADS) {
        logits.values[adjustments[i].token] = adjustments[i].offset;
    }
    __syncthreads();
    return token;
}

KERNEL(SAMPLE_THREADS) sample(float* all_logits, const SamplerInput* choices, Adjustment* adjustments, const u32* masks, SamplerOutput* results) {
    begin();
    const Logits logits = {all_logits + (u64)blockIdx.x * VOCAB, nullptr};
    const SamplerInput choice = choices[blockIdx.x];
    SamplerOutput& result = results[blockIdx.x];
    adjustments += choice.first_adjustment;
    // Two calls, so that the compiler leaves the test for a mask out of the usual one.
    const int token = choice.target >= 0 ? choice.target
                      : choice.mask < 0  ? choose(logits, choice, adjustments)
                                         : choose({logits.values, masks + choice.mask}, choice, adjustments);
    if (threadIdx.x == 0) result.token = token;
    if (choice.top < 0) return;

    u64 rank = best_of(logits);
    const Weights raw = {logits, logits[token_of(rank)], 1.0f, 0.0f};
    const float offset = raw.best + logf(raw.measure(false));
    if (threadIdx.x == 0) result.logprob = logits[token] - offset;
    for (int i = 0; i < choice.top; i++) {
        if (i > 0) rank = best_under(logits, rank);
        if (threadIdx.x == 0) {
            result.top_tokens[i] = token_of(rank);
            result.top_logprobs[i] = logits[token_of(rank)] - offset;
        }
    }
}
