// Types, conversions and reductions that all kernels share.
//
// The files of this folder have no headers: `compile.rs` joins them into modules, each after this one.
// It defines a module's dimensions (HIDDEN, HEADS and so on), and ACT_F16 if matmuls are in f16 and not bf16.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define UNROLL _Pragma("unroll")
#define ALL_LANES 0xffffffffu
#define NEGATIVE_INFINITY __int_as_float(0xff800000)

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOPPER 1
#else
#define HOPPER 0
#endif

#if ACT_F16
#define ACT "f16"
#else
#define ACT "bf16"
#endif

// One token of a step. `position` is negative in the rows that pad a graph's batch.
struct Token {
    int id;  // or, if negative, the complement of the index of a result of the step before
    int position;
    int tables[2];  // where the block ids of its sequence's row 0 start, in the Full and the Window group
};

// What the sampler found for one row of logits.
struct SamplerOutput {
    int token;
    float logprob;
    int top_tokens[MAX_TOP];
    float top_logprobs[MAX_TOP];
};

// Kernels are launched so that each may start while the one before it still runs. Until it has
// waited for that one, a kernel may read only what no kernel still running can write, such as weights.
DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void begin() {
    let_next_start();
    wait_for_previous();
}

// Keeps the next kernel from starting while the one before this still runs, for its blocks would then
// crowd onto the few multiprocessors that come free first. A step's embedding begins like this, so the
// kernels after it may read the step's packet, and what earlier steps have cached, at once.
DEVICE void begin_between_products() {
    wait_for_previous();
    let_next_start();
}

// What becomes of a matmul's sums. For GATE the weights are all gates and then all ups, and the result
// is the input of another matmul.
enum Finish { STORE, ADD, GATE };

// The matrices of sums that the splits of a matmul's columns have left, one after the other. The kernel
// that next needs the result adds them up.
struct Parts {
    const float* first;
    u32 count, size;
};

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts bringing the line at `address` to L2.
DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Sixteen bytes, or zeros if `valid` is false.
DEVICE void fetch_piece(uint4* target, const void* source, bool valid) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
                 "l"(source), "r"(valid ? 16 : 0) : "memory");
}

// How L2 treats a load. What is read `once` is the first to leave, which keeps the small things there.
DEVICE u64 cache_policy(bool once) {
    u64 policy;
    if (once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// A lane's address in shared memory, through a shuffle, which the assembler cannot see through. CUDA 13.0's
// makes an illegal instruction of a copy with a cache policy if it sees a term that the whole warp shares.
// So `fetch_piece_once` takes such an address, plus only constants and the lane's own values.
DEVICE u32 lane_address(const void* pointer) { return __shfl_sync(ALL_LANES, shared_address(pointer), threadIdx.x); }

DEVICE void fetch_piece_once(u32 target, const void* source, bool valid) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(target),
                 "l"(source), "r"(valid ? 16 : 0), "l"(cache_policy(true)) : "memory");
}

// The block's dynamic shared memory. Tiles for the warpgroup instructions must start at 1024 bytes.
extern __shared__ __align__(1024) uint4 shared_pieces[];

DEVICE u32 permute(u32 low, u32 high, u32 selector) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

// Two f16 values.
DEVICE u32 round_f16(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// The same, but it saturates, and turns NaN into a number, so that the cache stays finite.
DEVICE u32 pack_f16(float low, float high) {
    const float limit = 65504.0f;
    return round_f16(fminf(fmaxf(low, -limit), limit), fminf(fmaxf(high, -limit), limit));
}

// The f16 in the low half of `bits`.
DEVICE float f16_value(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
    return value;
}

// Two inputs of a matmul.
DEVICE u32 pack_act(float low, float high) {
#if ACT_F16
    return pack_f16(low, high);
#else
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#endif
}

DEVICE uint4 pack_octet(const float (&v)[8]) {
    return make_uint4(pack_act(v[0], v[1]), pack_act(v[2], v[3]), pack_act(v[4], v[5]), pack_act(v[6], v[7]));
}

// The input of a matmul in the low half of `bits`.
DEVICE float act_value(u32 bits) { return ACT_F16 ? f16_value(bits) : __uint_as_float(bits << 16); }

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
DEVICE float silu(float x) { return __fdividef(x, 1.0f + __expf(-x)); }

// A warp adds (16 x 16) times (16 x 8) to 16 x 8 sums in f32. With g = lane / 4 and t = lane % 4,
// a lane holds, as pairs along the summed dimension k:
//   a0: row g, k = 2t    a1: row g + 8, k = 2t    a2, a3: the same rows at k = 2t + 8
//   b0: column g, k = 2t    b1: column g, k = 2t + 8
// and the sums of row g, then of row g + 8, in columns 2t and 2t + 1.
#define DEFINE_MMA(name, type)                                                          \
    DEVICE void name(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) { \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "              \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                \
            : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                    \
    }
DEFINE_MMA(mma_act, ACT)
DEFINE_MMA(mma_f16, "f16")

// Four 8 x 8 matrices; lane 8i + j gives the address of row j of matrix i.
#define DEFINE_LOAD_MATRICES(name, modifier)                                                  \
    DEVICE void name(u32 (&m)[4], const uint4* row) {                                         \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                         \
                     : "r"(shared_address(row)) : "memory");                   \
    }
DEFINE_LOAD_MATRICES(load_matrices, "")
DEFINE_LOAD_MATRICES(load_matrices_transposed, ".trans")

// Counts one of `all` arrivals, and returns those so far. The last clears the count, and sees what
// was written before each of them.
DEVICE int count_arrival(int* count, int all) {
    int before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(count), "r"(all - 1) : "memory");
    return before + 1;
}

// The sum over this lane and those before it.
template <class T> DEVICE T scan_lanes(T value) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const T before = __shfl_up_sync(ALL_LANES, value, distance);
        if (threadIdx.x % 32 >= distance) value += before;
    }
    return value;
}

struct Sum {
    DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Max {
    template <class T> DEVICE T operator()(T a, T b) const { return a > b ? a : b; }
};

// Combines over each aligned group of LANES lanes.
template <int LANES, class T, class Op> DEVICE T reduce_lanes(T value, Op op) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Combines over the thread block, in a fixed order. Zero must be neutral for `op`.
template <class T, class Op> DEVICE T reduce_block(T value, Op op) {
    __shared__ T of_warp[32];
    const u32 lane = threadIdx.x % 32;
    value = reduce_lanes<32>(value, op);
    __syncthreads();
    if (lane == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return reduce_lanes<32>(lane < blockDim.x / 32 ? of_warp[lane] : T(0), op);
}
