// Copies the keys and values of a step's prefills out of the paged cache, once for all their queries.
//
// Every tile of queries in a long prefill reads the same keys. Here they are looked up, widened to f16
// and laid out as `prefill_hopper.cu` holds them in shared memory: [tile of keys][head][keys or values].

#if WARPGROUP_KEYS
// A tile of a chunk's keys.
struct StagedTile {
    int token;  // any of the chunk's
    int first, end;
};

// Keys from `end` on are zeros. Grid: tiles, key heads, keys or values.
KERNEL(256) stage_keys(const Attention a, const StagedTile* tiles, u8* staged) {
    constexpr int PASSES = WARPGROUP_KEYS * PIECES / 256;
    const StagedTile tile = tiles[blockIdx.x];
    const int table = a.table_of(a.tokens[tile.token]), piece = threadIdx.x % PIECES;
    auto key_of = [](int pass) { return pass * (256 / PIECES) + (int)threadIdx.x / PIECES; };
    const Cached* sources[PASSES];
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        sources[pass] = key_at(a, table, blockIdx.y, min(tile.first + key_of(pass), tile.end - 1)) + blockIdx.z * VALUES_OFFSET + 8 * piece;
    }
    begin_between_products();
    uint4 pieces[PASSES];
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        if constexpr (KV_FP8) {
            const uint2 codes = __ldcg((const uint2*)sources[pass]), low = widen_e4m3(codes.x), high = widen_e4m3(codes.y);
            pieces[pass] = make_uint4(low.x, low.y, high.x, high.y);
        } else {
            pieces[pass] = __ldcg((const uint4*)sources[pass]);
        }
    }
    staged += (((u64)blockIdx.x * KV_HEADS + blockIdx.y) * 2 + blockIdx.z) * HALF_STAGE;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        *(uint4*)(staged + swizzled(key_of(pass), piece, SLAB_BYTES)) = tile.first + key_of(pass) < tile.end ? pieces[pass] : uint4{};
    }
}
#endif
