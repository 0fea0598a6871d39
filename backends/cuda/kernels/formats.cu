// Unpacks weights in registers, exactly, into pairs that the tensor cores multiply.
//
// A thread reads 16 bytes of a row, which hold SPAN weights. `unpack` gives the eight weights of
// one `octet` of them, as four pairs.

struct Matrix {
    const u8* codes;
    const u8* block_scales;
    const float* row_scales;  // these include what `unpack` is short by
    int rows;
    int cols;
};

struct Span {
    uint4 codes;
    u32 block_scales;

    DEVICE u32 word(int index) const {
        return index == 0 ? codes.x : index == 1 ? codes.y : index == 2 ? codes.z : codes.w;
    }
};

DEVICE u32 permute(u32 low, u32 high, u32 selector) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

DEVICE u32 mul_bf16(u32 a, u32 b) {
    u32 product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
    return product;
}

// Two E4M3 bytes, which `selector` sign-extends to 16 bits each. Moving their fields into those of
// bf16 leaves them 2^120 too small.
DEVICE u32 e4m3_pair(u32 word, u32 selector) {
    const u32 two_to_120 = 0x7b807b80u;
    return mul_bf16((permute(word, 0, selector) << 4) & 0x87f087f0u, two_to_120);
}

struct Dense {
    static constexpr int SPAN = 8;
    static constexpr bool BLOCK_SCALES = false;

    DEVICE static void unpack(const Span& span, int, u32 (&pairs)[4]) {
        UNROLL for (int i = 0; i < 4; i++) pairs[i] = span.word(i);
    }
};

struct Fp8 {
    static constexpr int SPAN = 16;
    static constexpr bool BLOCK_SCALES = false;

    DEVICE static void unpack(const Span& span, int octet, u32 (&pairs)[4]) {
        UNROLL for (int i = 0; i < 4; i++) {
            pairs[i] = e4m3_pair(span.word(2 * octet + i / 2), i % 2 ? 0xb3a2 : 0x9180);
        }
    }
};

struct Int8 {
    static constexpr int SPAN = 16;
    static constexpr bool BLOCK_SCALES = false;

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

// The host reorders the nibbles of each word to weights 0 2 4 6 1 3 5 7. Values come out 2^8 too
// small, because the full 2^126 that the move into bf16 loses would overflow a block's scale.
struct Nvfp4 {
    static constexpr int SPAN = 32;
    static constexpr bool BLOCK_SCALES = true;

    DEVICE static void unpack(const Span& span, int octet, u32 (&pairs)[4]) {
        const u32 two_to_118 = 0x7a807a80u;
        const u32 scale = mul_bf16(e4m3_pair(span.block_scales, octet < 2 ? 0x8080 : 0x9191), two_to_118);
        UNROLL for (int i = 0; i < 4; i++) {
            // One multiplication puts a copy of the nibble under the sign and one under the exponent.
            const u32 nibbles = (span.word(octet) >> (4 * i)) & 0x000f000fu;
            pairs[i] = mul_bf16((nibbles * 0x1040u) & 0x81c081c0u, scale);
        }
    }
};

// Weights are read once a step, so they bypass L1 and leave it to the inputs.
template <class Format> DEVICE Span load_span(const Matrix& matrix, int row, int col) {
    Span span = {};
    if (row >= matrix.rows || col >= matrix.cols) return span;
    const u64 index = (u64)row * (matrix.cols / Format::SPAN) + col / Format::SPAN;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(span.codes.x), "=r"(span.codes.y), "=r"(span.codes.z), "=r"(span.codes.w)
                 : "l"(matrix.codes + 16 * index));
    if (Format::BLOCK_SCALES) span.block_scales = __ldg((const u16*)matrix.block_scales + index);
    return span;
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
