// The checksum of KV blocks that move between GPUs without passing through the host.

// Each word is mixed with its position by SplitMix64's finalizer (Steele, Lea and Flood). That is one
// to one, so a change of a single word always changes the sum. The host adds up the warps' sums.
KERNEL(256) checksum(const u32* words, u64 count, u64* sums) {
    begin();
    const u32 thread = blockIdx.x * 256 + threadIdx.x;
    u64 sum = 0;
    _Pragma("unroll 4") for (u64 index = thread; index < count; index += gridDim.x * 256) {
        u64 x = index << 32 | words[index];
        x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
        x = (x ^ x >> 27) * 0x94d049bb133111ebull;
        sum += x ^ x >> 31;
    }
    for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
    if (threadIdx.x % 32 == 0) sums[thread / 32] = sum;
}
