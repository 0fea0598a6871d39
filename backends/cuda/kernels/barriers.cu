// Barriers in shared memory, and the plain copies of the tensor memory accelerator (TMA), from Hopper on.

#if __CUDA_ARCH__ >= 900
// An mbarrier. A phase ends once all arrivals, and all the bytes that were announced, have come.
struct Barrier {
    u64 state;

    DEVICE u32 address() const { return shared_address(this); }
    DEVICE void init(int arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory"); }
    DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

    DEVICE void arrive_and_expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
    }

    // Arrives once this thread's `cp.async` copies are done.
    DEVICE void arrive_after_copies() { asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory"); }

    // Arrives at the same barrier of a block of the cluster.
    DEVICE void arrive_in(int block) {
        asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }"
                     ::"r"(address()), "r"(block) : "memory");
    }

    DEVICE void wait(u32 parity) {
        asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
                     ::"r"(address()), "r"(parity) : "memory");
    }
};

// A place in a ring of STAGES buffers, each with a barrier that says it is full and one that says it is empty.
template <int STAGES> struct RingPlace {
    u32 stage = 0, parity = 0;

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }

    DEVICE void wait_until_full(Barrier* full) const { full[stage].wait(parity); }
    // On the first lap this returns at once.
    DEVICE void wait_until_empty(Barrier* empty) const { empty[stage].wait(parity ^ 1); }
};

// Barriers 1 to 15 join some of a block's threads.
DEVICE void sync_threads(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

// Between ordinary accesses to shared memory and those of wgmma or TMA. An arrival alone does not wait for
// earlier loads, so TMA could refill a stage that is still being read.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts copying consecutive bytes to shared memory by TMA.
DEVICE void fetch_run(u32 target, const void* source, int bytes, Barrier& done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(target), "l"(source), "r"(bytes), "r"(done.address()) : "memory");
}

DEVICE void fetch_run_once(u32 target, const void* source, int bytes, Barrier& done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(target), "l"(source), "r"(bytes), "r"(done.address()), "l"(cache_policy(true)) : "memory");
}

// Fills the first `count` stages of a ring with weights, while the kernel before this one still runs.
// That one's loads would queue behind them, so only a few are on their way at a time. `fetch(stage, done)`
// starts the copy of `bytes`. Once it has `landed`, a stage is `full` when its `input_bytes` have come too.
template <class Fetch> DEVICE void fetch_first_weights(int count, int bytes, int input_bytes, Barrier* landed, Barrier* full, Fetch fetch) {
    constexpr int IN_FLIGHT = 2;
    _Pragma("unroll 1") for (int i = 0; i < count + IN_FLIGHT; i++) {
        if (i >= IN_FLIGHT) landed[i - IN_FLIGHT].wait(0);
        if (i < count) landed[i].arrive_and_expect(bytes), fetch(i, landed[i]);
        if (i >= IN_FLIGHT) full[i - IN_FLIGHT].arrive_and_expect(input_bytes);
    }
}
#endif
