// Hopper's own instructions: TMA's copies of tensors, and matmuls by a warpgroup of four warps (wgmma).

#if HOPPER
// Through a shuffle, so that the compiler knows it to be the same in all lanes.
DEVICE int own_warpgroup() { return __shfl_sync(ALL_LANES, threadIdx.x / 128, 0); }

template <int COUNT> DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A `CUtensorMap`, which tells TMA the shape of a tensor and of the boxes to copy.
struct __align__(64) TensorMap {
    u64 opaque[16];

    DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

    // Starts copying a box of a matrix to shared memory.
    DEVICE void fetch_box(u32 target, int column, int row, Barrier& done, u64 policy) const {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
                     ::"r"(target), "l"(this), "r"(column), "r"(row), "r"(done.address()), "l"(policy) : "memory");
    }
};

// Describes an operand in rows of 128 bytes with the 128-byte swizzle. One that is read transposed
// may be wider, in slabs that are `slab_bytes` apart.
struct Descriptor {
    u32 low, high;

    DEVICE Descriptor(u32 address, u32 slab_bytes = 1024) : low(address / 16 | slab_bytes / 16 << 16), high(1024 / 16 | 1 << 30) {}

    DEVICE Descriptor operator+(u32 bytes) const {
        Descriptor moved = *this;
        moved.low += bytes / 16;
        return moved;
    }
};

// A matmul's sums are operands 5 and up of its instruction. SUMS_N names those of N columns.
#define SUMS_16 "%5, %6, %7, %8, %9, %10, %11, %12"
#define SUMS_32 SUMS_16 ", %13, %14, %15, %16, %17, %18, %19, %20"
#define SUMS_48 SUMS_32 ", %21, %22, %23, %24, %25, %26, %27, %28"
#define SUMS_64 SUMS_48 ", %29, %30, %31, %32, %33, %34, %35, %36"
#define SUMS_80 SUMS_64 ", %37, %38, %39, %40, %41, %42, %43, %44"
#define SUMS_96 SUMS_80 ", %45, %46, %47, %48, %49, %50, %51, %52"
#define SUMS_112 SUMS_96 ", %53, %54, %55, %56, %57, %58, %59, %60"
#define SUMS_128 SUMS_112 ", %61, %62, %63, %64, %65, %66, %67, %68"
#define SUMS_144 SUMS_128 ", %69, %70, %71, %72, %73, %74, %75, %76"
#define SUMS_160 SUMS_144 ", %77, %78, %79, %80, %81, %82, %83, %84"
#define SUMS_176 SUMS_160 ", %85, %86, %87, %88, %89, %90, %91, %92"
#define SUMS_192 SUMS_176 ", %93, %94, %95, %96, %97, %98, %99, %100"
#define SUMS_208 SUMS_192 ", %101, %102, %103, %104, %105, %106, %107, %108"
#define SUMS_224 SUMS_208 ", %109, %110, %111, %112, %113, %114, %115, %116"
#define SUMS_240 SUMS_224 ", %117, %118, %119, %120, %121, %122, %123, %124"
#define SUMS_256 SUMS_240 ", %125, %126, %127, %128, %129, %130, %131, %132"
#define EIGHT(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define OPERANDS_16 EIGHT(0)
#define OPERANDS_32 OPERANDS_16, EIGHT(8)
#define OPERANDS_48 OPERANDS_32, EIGHT(16)
#define OPERANDS_64 OPERANDS_48, EIGHT(24)
#define OPERANDS_80 OPERANDS_64, EIGHT(32)
#define OPERANDS_96 OPERANDS_80, EIGHT(40)
#define OPERANDS_112 OPERANDS_96, EIGHT(48)
#define OPERANDS_128 OPERANDS_112, EIGHT(56)
#define OPERANDS_144 OPERANDS_128, EIGHT(64)
#define OPERANDS_160 OPERANDS_144, EIGHT(72)
#define OPERANDS_176 OPERANDS_160, EIGHT(80)
#define OPERANDS_192 OPERANDS_176, EIGHT(88)
#define OPERANDS_208 OPERANDS_192, EIGHT(96)
#define OPERANDS_224 OPERANDS_208, EIGHT(104)
#define OPERANDS_240 OPERANDS_224, EIGHT(112)
#define OPERANDS_256 OPERANDS_240, EIGHT(120)

// Defines `name`, which starts a matmul of 64 rows by N columns over 32 bytes of each, both in shared
// memory. Sums lie as for `mma_f16`, eight columns after another, and each warp has 16 of the rows.
#define DEFINE_WGMMA(name, N, shape_and_types, options) DEFINE_WGMMA_OF(name, N, shape_and_types, options)
#define DEFINE_WGMMA_OF(name, N, shape_and_types, options)                                                        \
    DEVICE void name(float (&sums)[N / 2], Descriptor a, Descriptor b, u32 add) {                                 \
        asm volatile("{ .reg .b64 a, b; .reg .pred add; mov.b64 a, {%0, %1}; mov.b64 b, {%2, %3};"                \
                     "setp.ne.b32 add, %4, 0; wgmma.mma_async.sync.aligned.m64n" #N shape_and_types               \
                     " {" SUMS_##N "}, a, b, add, " options "; }"                                                 \
                     : "+r"(a.low), "+r"(a.high), "+r"(b.low), "+r"(b.high), "+r"(add), OPERANDS_##N);            \
    }

// The same for a 16-bit type, with the first operand in registers. If `transposed` is "1", the rows of
// the second are the summed dimension.
#define DEFINE_WGMMA_FROM_REGISTERS(name, N, type, transposed) DEFINE_WGMMA_FROM_REGISTERS_OF(name, N, type, transposed)
#define DEFINE_WGMMA_FROM_REGISTERS_OF(name, N, type, transposed)                                                 \
    DEVICE void name(float (&sums)[N / 2], u32* a, Descriptor b) {                                                \
        u64 whole = b.low | (u64)b.high << 32;                                                                    \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type " {" SUMS_##N "},"           \
                     "{%0, %1, %2, %3}, %4, 1, 1, 1, " transposed ";"                                             \
                     : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(whole), OPERANDS_##N);                \
    }

// Keeps the compiler from moving a use of these registers past this point.
template <int N> DEVICE void pin(float (&values)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N> DEVICE void pin(u32 (&values)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(values[i])::"memory");
}

// The matmuls that `start` starts form a group.
template <class Start> DEVICE void start_matmuls(Start start) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    start();
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all groups but the LATEST.
template <int LATEST> DEVICE void wait_for_matmuls() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATEST) : "memory"); }
#endif
