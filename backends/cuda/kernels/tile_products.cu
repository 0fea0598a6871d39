// The two matmuls of attention, for a warp's 16 query rows and a tile in shared memory.
//
// Operands and sums lie in the lanes as for `mma_f16`. On Hopper, four warps that take the same whole
// tile multiply together, and the tensor cores read it straight from shared memory.

// A head wider than 256 does not fit a warp's registers, so a pair of warps takes a half of it each.
constexpr int PARTS = HEAD_DIM > 256 ? 2 : 1, OWN_DIM = HEAD_DIM / PARTS, PREFILL_THREADS = 2 * PARTS * PREFILL_ROWS;

// The first dimension of this warp's part.
DEVICE int own_start() { return threadIdx.x / 32 % PARTS * OWN_DIM; }

template <int KEYS> constexpr bool BY_WARPGROUP = HOPPER && PARTS == 1 && KEYS == KEY_TILE && HEAD_DIM % 64 == 0;

// Names a corner in a slab: its address, 1024 bytes from eight rows to the next in both strides, and
// the 128-byte swizzle.
DEVICE u64 descriptor(const uint4* corner) {
    return (u32)__cvta_generic_to_shared(corner) / 16 | 64ull << 16 | 64ull << 32 | 1ull << 62;
}

// (64 x 16) times (16 x 64), into eight groups of sums.
#define WARPGROUP_MMA                                                                                          \
    "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, "   \
    "%12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
#define GROUP_OF_SUMS(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define WARPGROUP_SUMS                                                      \
    GROUP_OF_SUMS(0), GROUP_OF_SUMS(1), GROUP_OF_SUMS(2), GROUP_OF_SUMS(3), \
    GROUP_OF_SUMS(4), GROUP_OF_SUMS(5), GROUP_OF_SUMS(6), GROUP_OF_SUMS(7)

DEVICE void start_scores(float (*sums)[4], const uint4* queries, const uint4* keys, int add) {
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0;" WARPGROUP_MMA "%32, %33, add, 1, 1, 0, 0; }"
                 : WARPGROUP_SUMS : "l"(descriptor(queries)), "l"(descriptor(keys)), "r"(add));
}

// The last 1 transposes the values, whose rows are the summed dimension.
DEVICE void start_values(float (*sums)[4], const u32 (&weights)[4], const uint4* values) {
    asm volatile(WARPGROUP_MMA "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : WARPGROUP_SUMS
                 : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(descriptor(values)));
}

// A warpgroup's queries lie as a tile's keys do, behind the two tiles. They cannot stay in registers:
// CUDA 13.0's assembler reuses those of a first operand while a loop still needs them.
DEVICE uint4* own_queries() { return shared_pieces + 2 * TILE_SIZE + threadIdx.x / 128 * KEYS_SIZE; }

DEVICE void share_queries(const u32 (&queries)[OWN_DIM / 16][4]) {
    UNROLL for (int i = 0; i < OWN_DIM / 4; i++) {
        const int row = threadIdx.x % 128 / 32 * 16 + i % 2 * 8 + threadIdx.x % 32 / 4;
        ((u32*)(own_queries() + place_of(row, i / 2)))[threadIdx.x % 4] = queries[i / 4][i % 4];
    }
}

// Runs the matmuls that `start` starts. The compiler must move no use of `sums` in between.
template <int N, class Start> DEVICE void run_warpgroup(float (&sums)[N][4], Start start) {
    auto pin = [&] { UNROLL for (int i = 0; i < 4 * N; i++) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory"); };
    pin();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    start();
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin();
}

// Adds the scores that the other warp of a pair has. The block must synchronize before the next call.
template <int N> DEVICE void add_other_half(float (&scores)[N][4]) {
    __shared__ float4 halves[N][8 * N == KEY_TILE ? PREFILL_THREADS : 128];
    UNROLL for (int i = 0; i < N; i++) halves[i][threadIdx.x] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++) {
        const float4 other = halves[i][threadIdx.x ^ 32];
        scores[i][0] += other.x, scores[i][1] += other.y, scores[i][2] += other.z, scores[i][3] += other.w;
    }
}

// The scores of KEYS keys of the tile, from `offset` on.
template <int KEYS>
DEVICE void score_keys(float (&scores)[KEYS / 8][4], const u32 (&queries)[OWN_DIM / 16][4], const uint4* tile, int offset) {
    if constexpr (BY_WARPGROUP<KEYS>) {
        run_warpgroup(scores, [&] {
            UNROLL for (int d = 0; d < HEAD_DIM / 16; d++) {
                start_scores(scores, own_queries() + place_of(0, 2 * d), tile + place_of(0, 2 * d), d > 0);
            }
        });
    } else {
        const int lane = threadIdx.x % 32;
        UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i / 4][i % 4] = 0.0f;
        UNROLL for (int d = 0; d < OWN_DIM / 16; d++) {
            const u32(&q)[4] = queries[d];
            UNROLL for (int k = 0; k < KEYS / 16; k++) {
                u32 m[4];
                load_matrices(m, tile + place_of(offset + 16 * k + lane / 16 * 8 + lane % 8, own_start() / 8 + 2 * d + lane / 8 % 2));
                mma_f16(scores[2 * k], q[0], q[1], q[2], q[3], m[0], m[1]);
                mma_f16(scores[2 * k + 1], q[0], q[1], q[2], q[3], m[2], m[3]);
            }
        }
        if constexpr (PARTS == 2) add_other_half(scores);
    }
}

// Adds the values of the same keys, weighted.
template <int KEYS>
DEVICE void add_values(float (&sums)[OWN_DIM / 8][4], u32 (&weights)[KEYS / 16][4], const uint4* tile, int offset) {
    const uint4* values = tile + KEYS_SIZE;
    if constexpr (BY_WARPGROUP<KEYS>) {
        UNROLL for (int i = 0; i < KEYS / 4; i++) asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
        run_warpgroup(sums, [&] {
            UNROLL for (int i = 0; i < KEYS / 16 * (HEAD_DIM / 64); i++) {
                const int k = i / (HEAD_DIM / 64), slab = i % (HEAD_DIM / 64);
                start_values(sums + 8 * slab, weights[k], values + place_of(16 * k, 8 * slab));
            }
        });
    } else {
        const int lane = threadIdx.x % 32;
        UNROLL for (int k = 0; k < KEYS / 16; k++) {
            const u32(&w)[4] = weights[k];
            UNROLL for (int d = 0; d < OWN_DIM / 16; d++) {
                u32 m[4];
                load_matrices_transposed(m, values + place_of(offset + 16 * k + lane % 16, own_start() / 8 + 2 * d + lane / 16));
                mma_f16(sums[2 * d], w[0], w[1], w[2], w[3], m[0], m[1]);
                mma_f16(sums[2 * d + 1], w[0], w[1], w[2], w[3], m[2], m[3]);
            }
        }
    }
}
