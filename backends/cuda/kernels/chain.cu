// `single.cu` for a dense model's quantized weights, on GPUs with much shared memory.
//
// One launch does a chain of matmuls, each of which needs all results of the one before. A block has a
// multiprocessor to itself. While it waits for the others, some of its warps go on filling a ring
// with the next weights, so memory is seldom idle. The launch is cooperative: all blocks run at once.
//
// A warp keeps a stripe of the input in registers. A team has a warp for each stripe, and takes a pair
// of rows in each turn. Row r goes with row r + rows / 2, which for GATE is its up.

#if CHAINS
constexpr int CHAIN_WARPS = 16, MULTIPLIERS = 32 * CHAIN_WARPS, STRIPE = 1024;

struct Chain {
    Single links[CHAIN_LINKS];
    u32* arrivals;
    int count;
};

// A block's part of a link. The blocks take the turns in order, so they read memory as one stream.
struct LinkShare {
    u32 half, stripes, teams, turns;

    DEVICE LinkShare(const Matrix& weights) {
        half = weights.rows / 2, stripes = (weights.cols + STRIPE - 1) / STRIPE, teams = CHAIN_WARPS / stripes;
        turns = ((half + teams - 1) / teams + gridDim.x - 1 - blockIdx.x) / gridDim.x;
    }

    DEVICE u32 first_row(u32 turn) const { return (turn * gridDim.x + blockIdx.x) * teams; }
};

// One of the runs of bytes that make up a stage, turn after turn and link after link. Runs 0 and 1 are
// the codes of the first rows and of the second rows, and 2 and 3 their block scales.
template <class Format> struct Run {
    const u8* source = nullptr;
    int link = -1, length = 0, left = 0;

    // Says whether there is another turn.
    DEVICE bool advance(const Chain& chain, int run) {
        source += gridDim.x * length, left -= gridDim.x * length;
        while (left <= 0) {
            if (++link == chain.count) return false;
            const Matrix& weights = chain.links[link].weights;
            const LinkShare share(weights);
            const u32 row_bytes = run < 2 ? weights.cols / Format::SPAN * 16 : weights.cols / 32 * Format::BLOCKS;
            source = (run < 2 ? weights.codes : weights.block_scales) + (u64)(run % 2 * share.half + share.first_row(0)) * row_bytes;
            length = share.teams * row_bytes, left = (share.half - share.first_row(0)) * row_bytes;
        }
        return true;
    }

    DEVICE int bytes() const { return min(length, left); }
};

// A barrier for one thread of each block. When all have arrived, the count's top bit has flipped and the
// rest is zero again.
struct GridBarrier {
    u32 *arrivals, before;

    DEVICE void open() { before = __ldcg(arrivals); }

    DEVICE void arrive() const {
        asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(arrivals), "r"(blockIdx.x == 0 ? (1u << 31) - (gridDim.x - 1) : 1) : "memory");
    }

    DEVICE void wait() {
        u32 now;
        do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(arrivals) : "memory");
        while ((int)(before ^ now) >= 0);
        before = now;
    }
};

// Through a shuffle. The assembler would otherwise work the address out anew in each turn of a loop.
template <class T> DEVICE T* kept_in_register(T* pointer) { return (T*)__cvta_shared_to_generic(lane_address(pointer)); }

template <class Format> struct ChainBlock {
    // A stage has the runs of a turn.
    static constexpr int CODES = CHAIN_WARPS * STRIPE / Format::SPAN * 16, SCALES = CHAIN_WARPS * STRIPE / 32 * Format::BLOCKS;
    static constexpr int STAGE = 2 * (CODES + SCALES), STAGES = CHAIN_RING_BYTES / STAGE, RUNS = SCALES ? 4 : 2;
    // Enough stages on their way to keep memory busy. Between two links there is one less, or the loads
    // that all wait for would queue behind them.
    static constexpr int IN_FLIGHT = SCALES ? 3 : 2;
    // A lane's spans of a row.
    static constexpr int SPANS = 32 / Format::SPAN;
    using Place = RingPlace<STAGES>;

    Barrier full[STAGES], empty[STAGES];
    float squares[CHAIN_WARPS];
    volatile int begun;  // the latest link that has its input, or 0

    // Behind the ring is room for the normed input, and later for the sums of each pair, stripe and row.
    DEVICE static uint4* room() { return shared_pieces + STAGES * STAGE / 16; }

    // Copies one run of each turn, whose place in the first stage is `target`. Each run has a warp, for one
    // thread among the busy multipliers would take about as long to start a stage as memory takes to deliver it.
    DEVICE void fetch(const Chain& chain, int index, u32 target) {
        Place place, landed;
        int in_flight = 0;
        _Pragma("unroll 1") for (Run<Format> run; run.advance(chain, index); place.advance(), in_flight++) {
            for (const int most = IN_FLIGHT - (run.link > begun); in_flight >= most; in_flight--) landed.wait_until_full(full), landed.advance();
            place.wait_until_empty(empty);
            full[place.stage].arrive_and_expect(run.bytes());
            fetch_run_once(target + place.stage * STAGE, run.source, run.bytes(), full[place.stage]);
        }
    }

    // Calls `wait` and then reads the input at this lane's `cols`. Returns the factor that it is short by.
    template <class Wait> DEVICE float read_input(const Single& p, const u32 (&cols)[SPANS], Wait wait, uint4 (&inputs)[4]) {
        constexpr int COUNT = (HIDDEN / 4 + MULTIPLIERS - 1) / MULTIPLIERS;
        float4 weights[COUNT];
        UNROLL for (int i = 0; i < COUNT; i++) weights[i] = p.norm ? __ldcg(p.norm + min(i * MULTIPLIERS + (int)threadIdx.x, HIDDEN / 4 - 1)) : float4{};
        wait();
        auto octet = [&](int i) { return (cols[8 * i / Format::SPAN] + 8 * i % Format::SPAN) / 8; };
        if (!p.norm) {
            UNROLL for (int i = 0; i < 4; i++) inputs[i] = 8 * octet(i) < p.weights.cols ? __ldca(p.input + octet(i)) : uint4{};
            return 1.0f;
        }
        // The order spares bank conflicts.
        auto normed = [&](u32 index) { return room() + (index ^ index / 8 % 4); };
        float own = 0.0f;
        UNROLL for (int i = 0; i < COUNT; i++) {
            const u32 quad = i * MULTIPLIERS + threadIdx.x;
            const float4 v = quad < HIDDEN / 4 ? __ldcg((const float4*)p.input + quad) : float4{}, w = weights[i];
            own += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
            if (quad < HIDDEN / 4) ((uint2*)normed(quad / 2))[quad % 2] = make_uint2(pack_act(v.x * w.x, v.y * w.y), pack_act(v.z * w.z, v.w * w.w));
        }
        own = reduce_lanes<32>(own, Sum());
        if (threadIdx.x % 32 == 0) squares[threadIdx.x / 32] = own;
        sync_threads(1, MULTIPLIERS);
        UNROLL for (int i = 0; i < 4; i++) inputs[i] = 8 * octet(i) < HIDDEN ? *normed(octet(i)) : uint4{};
        own = squares[threadIdx.x % CHAIN_WARPS];
        sync_threads(1, MULTIPLIERS);
        return rsqrtf(reduce_lanes<CHAIN_WARPS>(own, Sum()) / HIDDEN + p.eps);
    }

    // Each eighth of a warp's stripe is a row of its matmul, and meets its inputs in the column of the same
    // number. So lane 4g + g / 2 has the sums. Those of even g add up the first row, and the others the second.
    DEVICE static float add_diagonal(const float (&sums)[4], u32 lane) {
        const bool is_odd = lane & 4;
        float sum = (is_odd ? sums[3] : sums[0]) + __shfl_xor_sync(ALL_LANES, is_odd ? sums[1] : sums[2], 4);
        sum += __shfl_xor_sync(ALL_LANES, sum, 9);
        return sum + __shfl_xor_sync(ALL_LANES, sum, 18);
    }

    template <class Wait> DEVICE void multiply(const Single& p, int link, u32 warp, Place& place, Wait wait) {
        const LinkShare share(p.weights);
        const u32 lane = __shfl_sync(ALL_LANES, threadIdx.x % 32, threadIdx.x), team = warp / share.stripes;
        u32 cols[SPANS];
        const uint4* codes[SPANS];
        const u16* scales[SPANS];
        UNROLL for (int s = 0; s < SPANS; s++) {
            cols[s] = warp % share.stripes * STRIPE + (32 * s + lane) * Format::SPAN;
            // Past the row's end, its last weights meet zeros.
            const u32 span = (min(team, share.teams - 1) * p.weights.cols + min(cols[s], p.weights.cols - Format::SPAN)) / Format::SPAN;
            codes[s] = kept_in_register(shared_pieces + span), scales[s] = kept_in_register((const u16*)shared_pieces + CODES + span);
        }
        ChainBlock* const block = kept_in_register(this);
        // After the turns, a thread finishes a pair of rows at a time.
        u32 row;
        float row_scales[2], biases[2];
        auto take_pair = [&](u32 pair) {
            row = pair < share.turns * share.teams ? share.first_row(pair / share.teams) + pair % share.teams : share.half;
            UNROLL for (int r = 0; r < 2 && row < share.half; r++) {
                row_scales[r] = __ldcg(p.weights.row_scales + row + r * share.half), biases[r] = BIASES && p.bias ? __ldcg(p.bias + row + r * share.half) : 0.0f;
            }
        };
        take_pair(threadIdx.x);
        uint4 inputs[4];
        const float shortfall = read_input(p, cols, wait, inputs);
        if (threadIdx.x == 0) begun = link;

        // A turn's sums are added up while the next one's weights are read.
        const bool keeps_sums = team < share.teams && (lane == 0 || lane == 4);
        const u32 turn_sums = 2 * share.teams * share.stripes;
        float *own_sum = (float*)room() + 2 * warp + lane / 4 - turn_sums, sums[4] = {};
        _Pragma("unroll 1") for (u32 turn = 0; turn < share.turns; turn++, own_sum += turn_sums, place.advance()) {
            place.wait_until_full(block->full);
            Span spans[SPANS][2];
            UNROLL for (int i = 0; i < 2 * SPANS; i++) {
                const u32 stage = place.stage * STAGE, r = i % 2;
                spans[i / 2][r] = {codes[i / 2][stage / 16 + r * CODES / 16], SCALES ? scales[i / 2][stage / 2 + r * SCALES / 2] : 0u};
            }
            fence_async_proxy();
            __syncwarp();
            if (lane == 0) block->empty[place.stage].arrive();
            const float earlier = add_diagonal(sums, lane);
            if (keeps_sums && turn > 0) *own_sum = earlier;
            UNROLL for (int i = 0; i < 4; i++) sums[i] = 0.0f;
            UNROLL for (int i = 0; i < 4; i++) {
                u32 w[2][4];
                UNROLL for (int r = 0; r < 2; r++) Format::unpack(spans[8 * i / Format::SPAN][r], i % (Format::SPAN / 8), w[r]);
                mma_octet(sums, w[0], w[1], inputs[i]);
            }
        }
        const float last = add_diagonal(sums, lane);
        if (keeps_sums && share.turns > 0) *own_sum = last;
        sync_threads(1, MULTIPLIERS);

        _Pragma("unroll 1") for (u32 pair = threadIdx.x; row < share.half; take_pair(pair += MULTIPLIERS)) {
            float totals[2] = {};
            _Pragma("unroll 4") for (int i = 0; i < share.stripes; i++) {
                const float2 part = ((const float2*)room())[pair * share.stripes + i];
                totals[0] += part.x, totals[1] += part.y;
            }
            UNROLL for (int r = 0; r < 2; r++) {
                totals[r] = totals[r] * (row_scales[r] * shortfall) + biases[r];
                if (p.finish == STORE) p.out[row + r * share.half] = totals[r];
                // Only this thread adds to it, but this way it need not wait for the old value.
                if (p.finish == ADD) atomicAdd(p.out + row + r * share.half, totals[r]);
            }
            if (p.finish == GATE) ((u16*)p.out)[row] = pack_act(gated(totals[0], totals[1]), 0.0f);
        }
    }
};

template <class Format> DEVICE void run_chain(const Chain& chain) {
    __shared__ ChainBlock<Format> block;
    if (threadIdx.x < block.STAGES) block.full[threadIdx.x].init(block.RUNS), block.empty[threadIdx.x].init(CHAIN_WARPS);
    if (threadIdx.x == 0) block.begun = 0;
    fence_async_proxy();
    __syncthreads();
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp >= CHAIN_WARPS) {
        // The next kernel may then start as soon as the other warps allow it, if not sooner.
        let_next_start();
        const int run = warp - CHAIN_WARPS;
        const u32 target = lane_address(shared_pieces) + (run < 2 ? run * block.CODES : 2 * block.CODES + (run - 2) * block.SCALES);
        ChainBlock<Format>* const own = kept_in_register(&block);
        if (threadIdx.x % 32 == 0 && run < block.RUNS) own->fetch(chain, run, target);
        return;
    }
    typename ChainBlock<Format>::Place place;
    // The last warp seldom has rows to finish, and so no loads for the barrier to wait for.
    const bool meets_others = threadIdx.x == MULTIPLIERS - 1;
    GridBarrier barrier = {chain.arrivals};
    _Pragma("unroll 1") for (int link = 0;; link++) {
        block.multiply(chain.links[link], link, warp, place, [&] {
            if (link == 0) {
                begin_between_products();
                if (meets_others) barrier.open();
            } else {
                if (meets_others) barrier.wait();
                sync_threads(1, MULTIPLIERS);
            }
        });
        if (link + 1 == chain.count) return;
        sync_threads(1, MULTIPLIERS);
        if (meets_others) barrier.arrive();
    }
}

// The host instantiates this for each format that suits it. The bound keeps registers free for attention.
#define CHAIN_KERNEL(name, Format) \
    extern "C" __global__ void __launch_bounds__(1024, 1) chain_##name(const __grid_constant__ Chain chain) { run_chain<Format>(chain); }
#endif
