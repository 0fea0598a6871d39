// Unpacks weights in registers into pairs that the tensor cores multiply: exactly, but for `Fp8Blocks`.
//
// A thread reads 16 bytes of a row, which hold SPAN weights. `unpack` gives the eight weights of
// one `octet` of them, as four pairs.
//
// With a single token it is cheaper to scale sums than weights. `unpack_bare` leaves out the multiplications,
// so its weights may be tiny, and the input is made INPUT_BOOST times larger to keep the products in range.
// A span has BLOCKS blocks, whose sums `block_scale` multiplies, and the row's sum lacks a factor of BARE_SCALE.

struct Matrix {
    const u8* codes;
    const u8* block_scales;
    const float* row_scales;  // these include what `unpack` is short by
    int rows;
    int cols;
};

// A matmul with inputs in 16 bits.
struct Linear {
    Matrix weights;
    const u16* inputs;
    float* out;
    int tokens;
    int out_stride;
    int add;
};

// The rows of such inputs that go to one expert.
struct ExpertTile {
    int expert;
    int first_slot;
    int slots;  // 0 in the tiles that a step does not need, which come last
};

struct Span {
    uint4 codes;
    u32 block_scales;

    DEVICE u32 word(int index) const {
        return index == 0 ? codes.x : index == 1 ? codes.y : index == 2 ? codes.z : codes.w;
    }
};

DEVICE u32 mul_bf16(u32 a, u32 b) {
    u32 product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
    return product;
}

// One half of a pair, twice. A multiplication does this for free.
DEVICE u32 repeat_half(u32 pair, int half) {
    u32 twice[2];
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; mov.b32 %0, {low, low}; mov.b32 %1, {high, high}; }" : "=r"(twice[0]), "=r"(twice[1]) : "r"(pair));
    return twice[half];
}

// Two E4M3 bytes, which `selector` sign-extends to 16 bits each. Moving their fields into those of
// bf16 leaves them 2^120 too small.
DEVICE u32 bare_e4m3_pair(u32 word, u32 selector) { return (permute(word, 0, selector) << 4) & 0x87f087f0u; }

DEVICE u32 e4m3_pair(u32 word, u32 selector) { return mul_bf16(bare_e4m3_pair(word, selector), 0x7b807b80u); }

template <class Format> DEVICE u32 span_index(const Matrix& matrix, int row, int col) {
    return row * ((u32)matrix.cols / Format::SPAN) + (u32)col / Format::SPAN;
}

struct Unblocked {
    static constexpr int BLOCKS = 0;

    DEVICE static u32 block_scales(const Matrix&, int, int) { return 0; }
};

// A format whose `unpack` multiplies nothing.
template <class Format> struct Exact : Unblocked {
    static constexpr float INPUT_BOOST = 1.0f, BARE_SCALE = 1.0f;

    DEVICE static void unpack_bare(const Span& span, int octet, u32 (&pairs)[4]) { Format::unpack(span, octet, pairs); }
};

struct Dense : Exact<Dense> {
    static constexpr int SPAN = 8;

    DEVICE static void unpack(const Span& span, int, u32 (&pairs)[4]) {
        UNROLL for (int i = 0; i < 4; i++) pairs[i] = span.word(i);
    }
};

struct E4m3 {
    static constexpr int SPAN = 16;
    static constexpr float INPUT_BOOST = 0x1p64f;

    DEVICE static void unpack_bare(const Span& span, int octet, u32 (&pairs)[4]) {
        UNROLL for (int i = 0; i < 4; i++) pairs[i] = bare_e4m3_pair(span.word(2 * octet + i / 2), i % 2 ? 0xb3a2 : 0x9180);
    }

    DEVICE static void unpack_times(const Span& span, int octet, u32 factor, u32 (&pairs)[4]) {
        unpack_bare(span, octet, pairs);
        UNROLL for (int i = 0; i < 4; i++) pairs[i] = mul_bf16(pairs[i], factor);
    }
};

struct Fp8 : E4m3, Unblocked {
    static constexpr float BARE_SCALE = 0x1p120f / INPUT_BOOST;

    DEVICE static void unpack(const Span& span, int octet, u32 (&pairs)[4]) { unpack_times(span, octet, 0x7b807b80u, pairs); }
};

// The host gives each 128 weights of a row a scale in bf16, with the 2^120 in it.
struct Fp8Blocks : E4m3 {
    static constexpr int BLOCKS = 1;
    static constexpr float BARE_SCALE = 1.0f / INPUT_BOOST;

    DEVICE static u32 block_scales(const Matrix& matrix, int row, int col) {
        return __ldg((const u16*)matrix.block_scales + (u64)row * ((matrix.cols + 127) / 128) + col / 128);
    }

    DEVICE static float block_scale(const Span& span, int) { return __uint_as_float(span.block_scales << 16); }

    DEVICE static void unpack(const Span& span, int octet, u32 (&pairs)[4]) { unpack_times(span, octet, span.block_scales * 0x10001u, pairs); }
};

struct Int8 : Exact<Int8> {
    static constexpr int SPAN = 16;

    // A byte, offset by 128, goes into the mantissa of 2^23.
    DEVICE static u32 float_bits(u32 word, int byte) {
        const u32 bits = permute(word ^ 0x80808080u, 0x4b000000u, 0x7440 + byte);
        return __float_as_uint(__uint_as_float(bits) - 8388736.0f);
    }

    DEVICE static void unpack(const Span& span, int octet, u32 (&pairs)[4]) {
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 word = span.word(2 * octet + i / 2);
            pairs[i] = permute(float_bits(word, i % 2 * 2), float_bits(word, i % 2 * 2 + 1), 0x7632);
        }
    }
};

// Eight E2M1 weights, 2^126 too small. The host lays their bits out so that few instructions bring
// each pair under the sign and the low end of the exponent: see `scatter_bits` in `stack.rs`.
DEVICE void e2m1_pairs(u32 word, u32 (&pairs)[4]) {
    const u32 fields = 0x81c081c0u;
    pairs[0] = word & fields;
    pairs[1] = (word << 3) & fields;
    // A multiplication shifts magnitudes and signs by different amounts.
    pairs[2] = ((word & 0x40074007u) * 66) & fields;
    pairs[3] = (((word >> 3) & 0x05c005c0u) * 33) & fields;
}

// 2^126 would overflow a block's scale; so `scale` has 2^118 in it, and the row's has 2^8.
DEVICE void unpack_e2m1(u32 word, u32 scale, u32 (&pairs)[4]) {
    e2m1_pairs(word, pairs);
    UNROLL for (int i = 0; i < 4; i++) pairs[i] = mul_bf16(pairs[i], scale);
}

struct E2m1 {
    static constexpr int SPAN = 32;
    static constexpr float INPUT_BOOST = 0x1p64f;

    DEVICE static void unpack_bare(const Span& span, int octet, u32 (&pairs)[4]) { e2m1_pairs(span.word(octet), pairs); }
};

struct Nvfp4 : E2m1 {
    static constexpr int BLOCKS = 2;
    static constexpr float BARE_SCALE = 0x1p118f / INPUT_BOOST;

    DEVICE static float block_scale(const Span& span, int block) {
        return act_value(e4m3_pair(span.block_scales, 0x9180) >> 16 * block);
    }

    DEVICE static u32 block_scales(const Matrix& matrix, int row, int col) {
        return __ldg((const u16*)matrix.block_scales + span_index<Nvfp4>(matrix, row, col));
    }

    DEVICE static void unpack(const Span& span, int octet, u32 (&pairs)[4]) {
        const u32 two_to_118 = 0x7a807a80u;
        const u32 scales = mul_bf16(e4m3_pair(span.block_scales, 0x9180), two_to_118);
        unpack_e2m1(span.word(octet), repeat_half(scales, octet / 2), pairs);
    }
};

// The host gives each block the exponent field of its scale in bf16.
struct Mxfp4 : E2m1 {
    static constexpr int BLOCKS = 1;
    static constexpr float BARE_SCALE = 1.0f / INPUT_BOOST;

    DEVICE static float block_scale(const Span& span, int) { return __uint_as_float(span.block_scales << 23); }

    DEVICE static u32 block_scales(const Matrix& matrix, int row, int col) {
        return __ldg(matrix.block_scales + span_index<Mxfp4>(matrix, row, col));
    }

    DEVICE static void unpack(const Span& span, int octet, u32 (&pairs)[4]) {
        unpack_e2m1(span.word(octet), span.block_scales * 0x00800080u, pairs);
    }
};

// Weights are read once a step, so they bypass L1 and leave it to the inputs.
template <class Format> DEVICE Span load_inner_span(const Matrix& matrix, int row, int col) {
    Span span;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(span.codes.x), "=r"(span.codes.y), "=r"(span.codes.z), "=r"(span.codes.w)
                 : "l"(matrix.codes + 16ull * span_index<Format>(matrix, row, col)));
    span.block_scales = Format::block_scales(matrix, row, col);
    return span;
}

// The same, with zeros outside the matrix.
template <class Format> DEVICE Span load_span(const Matrix& matrix, int row, int col) {
    return row < matrix.rows && col < matrix.cols ? load_inner_span<Format>(matrix, row, col) : Span{};
}

// The scaled values of the span at `row` and `col`, passed to `put(octet, values)`.
template <class Format, class Put> DEVICE void read_span(const Matrix& matrix, int row, int col, Put put) {
    const Span span = load_span<Format>(matrix, row, col);
    const float scale = matrix.row_scales[row];
    UNROLL for (int octet = 0; octet < Format::SPAN / 8; octet++) {
        u32 pairs[4];
        float values[8];
        Format::unpack(span, octet, pairs);
        UNROLL for (int i = 0; i < 8; i++) values[i] = act_value(pairs[i / 2] >> (i % 2 * 16)) * scale;
        put(octet, values);
    }
}
