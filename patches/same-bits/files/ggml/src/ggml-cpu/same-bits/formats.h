#pragma once

// readers, which unpack a block of W rows into groups. `open` comes first, and then `get` for each group in turn

#include "layouts.h"
#include "repack.h"
#include "sums.h"

#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace ggml::cpu::same_bits {

template <typename BLOCK, int N_WEIGHTS, int BIAS, int TOP, int N_SCALES = 1, bool MINS = false> struct format {
    using block = BLOCK;
    using math  = arithmetic<N_WEIGHTS == QK_K, BIAS, TOP, N_SCALES, MINS>;

    static constexpr int n_groups = N_WEIGHTS / GROUP;

    vf d; // of a wide block
    vf dmin;

    template <typename L> LANES_INLINE void open(const L &) {}
};

// 16 bytes whose low halves are the first 16 weights
template <typename L, typename F> LANES_INLINE void get_nibbles(const L & x, size_t at, row_group & w, const F & f) {
    vi raw[4];

    x.template words<16>(at, raw);

    LANES_UNROLL
    for (int i = 0; i < 8; ++i) {
        w.q[i] = f(bits(raw[i % 4], i / 4 * 4, 0x0f), i);
    }
}

// the unsigned byte i of each lane
LANES_INLINE vf get_min(vi x, int i) {
    return to_floats(pick(x, i, ZERO, ZERO, ZERO));
}

LANES_INLINE vf negate(vf x) {
    return mul(x, splat(-1.0f));
}

//
// formats with one d for each group
//

struct read_q8_0 : format<block_q8_0, QK8_0, SIGNED, 128> {
    template <typename L> LANES_INLINE void get(const L & x, int, row_group & w) const {
        x.template words<GROUP>(offsetof(block, qs), w.q);

        w.d[0] = x.halves(0);
    }
};

// Q4_0, Q4_1, Q5_0 and Q5_1
template <typename block, bool HIGH, bool MINS>
struct read_q45 : format<block, GROUP, MINS ? 0 : 8 << HIGH, (MINS ? 16 : 8) << HIGH, 1, MINS> {
    template <typename L> LANES_INLINE void get(const L & x, int, row_group & w) const {
        if constexpr (HIGH) {
            const vi high = x.word(offsetof(block, qh));

            get_nibbles(x, offsetof(block, qs), w,
                        [&](vi q, int i) LANES_LAMBDA { return bit_or(q, bits(spread(high, i), 0, 0x10)); });
        } else {
            // repacking has made them signed
            get_nibbles(x, offsetof(block, qs), w,
                        [](vi q, int) LANES_LAMBDA { return L::N > 1 ? bit_xor(q, splat8(8)) : q; });
        }

        w.d[0] = x.halves(0);

        if (MINS) {
            w.m[0] = x.halves(sizeof(ggml_half));
        }
    }
};

struct read_iq4_nl : format<block_iq4_nl, QK4_NL, SIGNED, 128> {
    template <typename L> LANES_INLINE void get(const L & x, int, row_group & w) const {
        get_nibbles(x, offsetof(block, qs), w, [](vi q, int) LANES_LAMBDA { return translate(kvalues_iq4nl, 0, q); });

        w.d[0] = x.halves(0);
    }
};

struct read_mxfp4 : format<block_mxfp4, QK_MXFP4, 12, 12> {
    template <typename L> LANES_INLINE void get(const L & x, int, row_group & w) const {
        get_nibbles(x, offsetof(block, qs), w, [](vi q, int) LANES_LAMBDA { return translate(kvalues_fp4, 12, q); });

        vi exponent;

        if constexpr (L::N > 1) {
            exponent = x.bytes(0, 0, [](int row) { return four(row, ZERO, ZERO, ZERO); });
        } else {
            exponent = field(x.word(0), 0, 0xff);
        }

        // the least exponent gives 0, and not 2^-128
        w.d[0] = mul(as_floats(shift(exponent, -23)), splat(0.5f));
    }
};

struct read_nvfp4 : format<block_nvfp4, QK_NVFP4, 12, 12, 2> {
    vi scales;

    LANES_INLINE void open(const plain & x) {
        // a NaN counts as 0
        scales = x.word(0);
        scales = bit_xor(scales, bit_and(scales, greater8(scales, splat8(0x7e))));
    }

    LANES_INLINE void get(const plain & x, int g, row_group & w) const {
        vi raw[4];

        x.words<16>(offsetof(block, qs) + 16 * g, raw);

        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            w.q[i] = translate(kvalues_fp4, 12, bits(raw[i / 4 * 2 + i % 2], i / 2 % 2 * 4, 0x0f));
        }

        // an E4M3 has the bits of an F16 that is 256 times smaller, and the table's values are doubled
        LANES_UNROLL
        for (int h = 0; h < 2; ++h) {
            w.d[h] = mul(from_halves(field(scales, 8 * (2 * g + h) - 7, 0x7f << 7)), splat(128.0f));
        }
    }
};

struct read_q2_0 : format<block_q2_0, QK2_0, 1, 2> {
    vi raw[4];

    LANES_INLINE void open(const plain & x) {
        x.words<16>(offsetof(block, qs), raw);

        d = x.halves(0);
    }

    LANES_INLINE void get(const plain &, int g, row_group & w) const {
        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            const vi word  = raw[2 * g + i / 4];
            const vi pairs = bit_or(pick(word, i % 4, ZERO, ZERO, ZERO), pick(shift(word, 4), ZERO, ZERO, i % 4, ZERO));

            w.q[i] = bits(bit_or(pairs, shift(pairs, -6)), 0, 3);
        }

        w.d[0] = d;
    }
};

struct read_q1_0 : format<block_q1_0, QK1_0, 1, 1> {
    vi raw[4];

    template <typename L> LANES_INLINE void open(const L & x) {
        if constexpr (L::N == 1) {
            x.template words<16>(offsetof(block, qs), raw);
        }

        d = x.halves(0);
    }

    template <typename L> LANES_INLINE void get(const L & x, int g, row_group & w) const {
        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            if constexpr (L::N == 1) {
                w.q[i] = spread(raw[g], i);
            } else {
                // the rows take turns by bytes, or by half bytes
                const auto byte = [&](int row) { return (L::B == 8 ? i / 2 * 4 + row : 2 * i + row / 2) * 0x01010101; };
                const auto bit  = [&](int row) { return 0x08040201u << (L::B == 8 ? i : row) % 2 * 4; };

                w.q[i] = has_bit8(x.bytes(offsetof(block, qs), 16 * g, byte), x.by_row(bit));
            }

            w.q[i] = bits(w.q[i], 0, 2);
        }

        w.d[0] = d;
    }
};

//
// wide formats
//

// each byte of a field has bits of several groups, which follow each other. this keeps 32 of them until they are used up
template <int N_BITS> struct plane {
    vi raw[8];

    // the bits of group g, moved up to bit `to`
    template <typename L> LANES_INLINE vi get(const L & x, size_t at, int g, int i, int to = 0) {
        constexpr int n = 8 / N_BITS;

        if (g % n == 0 && i % 4 == 0) {
            x.template words<16>(at + g / n * 32 + 4 * i, raw + i);
        }

        return bits(raw[i], g % n * N_BITS - to, ((1 << N_BITS) - 1) << to);
    }
};

template <typename block, bool HIGH> struct read_q45_K : format<block, QK_K, 0, 16 << HIGH, 1, true> {
    plane<4> low;
    plane<1> high;

    vi scales[4]; // 8 bytes of scales, and 8 of mins

    template <typename L> LANES_INLINE void open(const L & x) {
        if constexpr (L::N == 1) {
            vi raw[4];

            x.template words<16>(0, raw);

            scales[0] = bits(raw[1], 0, 0x3f);
            scales[1] = bit_or(bits(raw[3], 0, 0x0f), bits(raw[1], 2, 0x30));
            scales[2] = bits(raw[2], 0, 0x3f);
            scales[3] = bit_or(bits(raw[3], 4, 0x0f), bits(raw[2], 2, 0x30));
        }

        this->d    = x.halves(0);
        this->dmin = negate(x.halves(sizeof(ggml_half)));
    }

    template <typename L> LANES_INLINE void get(const L & x, int g, row_group & w) {
        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            w.q[i] = low.get(x, offsetof(block, qs), g, i);

            if constexpr (HIGH) {
                w.q[i] = bit_or(w.q[i], high.get(x, offsetof(block, qh), g, i, 4));
            }
        }

        if constexpr (L::N == 1) {
            w.scale[0] = get_scale(scales[g / 4], g % 4);
            w.m[0]     = get_min(scales[2 + g / 4], g % 4);
        } else {
            // 12 bytes have one group of 8 rows, packed as a plain block packs 8 groups. a lane's low half gets the scale
            const vi packed = x.bytes(offsetof(block, scales), 12 * g, [](int row) {
                return row < 4 ? four(row, ZERO, row + 4, ZERO) : four(row + 4, row - 4, row + 4, row);
            });

            const auto take = [&](int n, int of_first, int of_last) LANES_LAMBDA {
                return bit_and(shift(packed, n), x.by_row([&](int row) { return row < 4 ? of_first : of_last; }));
            };

            const vi both = bit_or(take(0, 0x3f003f, 0x0f), bit_or(take(4, 0, 0x0f0000), take(10, 0, 0x300030)));

            w.scale[0] = get_scale(both, 0);
            w.m[0]     = to_floats(shift(both, 16));
        }
    }
};

struct read_q6_K : format<block_q6_K, QK_K, 32, 32, 2> {
    plane<4> low[2]; // of the even groups, and of the odd ones
    plane<2> high;

    vi scales[4];

    template <typename L> LANES_INLINE void open(const L & x) {
        if constexpr (L::N == 1) {
            x.template words<16>(offsetof(block, scales), scales);
        }

        d = x.halves(L::N == 1 ? offsetof(block, d) : 0);
    }

    template <typename L> LANES_INLINE void get(const L & x, int g, row_group & w) {
        constexpr size_t ql = L::N == 1 ? 0 : offsetof(block_q6_Kx8, ql) / 8;

        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            w.q[i] = bit_or(low[g % 2].get(x, ql + g / 4 * 64 + g % 2 * 32, g / 2 % 2, i),
                            high.get(x, ql + QK_K / 2, g, i, 4));
        }

        LANES_UNROLL
        for (int h = 0; h < 2; ++h) {
            if constexpr (L::N == 1) {
                w.scale[h] = get_scale<true>(scales[g / 2], g % 2 * 2 + h);
            } else {
                const auto byte = [&](int row) { return four(ZERO, ZERO, ZERO, 8 * h + row); };

                w.scale[h] = get_scale<true>(x.bytes(sizeof(ggml_half), 16 * g, byte), 3);
            }
        }
    }
};

struct read_q3_K : format<block_q3_K, QK_K, 4, 4, 2> {
    plane<2> low;
    plane<1> high;

    vi scales[4];

    LANES_INLINE void open(const plain & x) {
        vi raw[4];

        x.words<16>(offsetof(block, scales) - 4, raw);

        LANES_UNROLL
        for (int i = 0; i < 4; ++i) {
            scales[i] = sub8(bit_or(bits(raw[1 + i % 2], i / 2 * 4, 0x0f), bits(raw[3], 2 * i - 4, 0x30)), splat8(32));
        }

        d = x.halves(offsetof(block, d));
    }

    LANES_INLINE void get(const plain & x, int g, row_group & w) {
        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            w.q[i] = bit_or(low.get(x, offsetof(block, qs), g, i), high.get(x, offsetof(block, hmask), g, i, 2));
        }

        w.scale[0] = get_scale<true>(scales[g / 2], g % 2 * 2);
        w.scale[1] = get_scale<true>(scales[g / 2], g % 2 * 2 + 1);
    }
};

struct read_q2_K : format<block_q2_K, QK_K, 0, 3, 2, true> {
    plane<2> quants;

    vi scales[4];

    template <typename L> LANES_INLINE void open(const L & x) {
        constexpr size_t at = L::N == 1 ? sizeof(block) - 2 * sizeof(ggml_half) : 0;

        if constexpr (L::N == 1) {
            x.template words<16>(0, scales);
        }

        d    = x.halves(at);
        dmin = negate(x.halves(at + sizeof(ggml_half)));
    }

    template <typename L> LANES_INLINE void get(const L & x, int g, row_group & w) {
        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            w.q[i] = quants.get(x, L::N == 1 ? offsetof(block, qs) : offsetof(block_q2_Kx8, qs) / 8, g, i);
        }

        if constexpr (L::N > 1) {
            scales[g / 2] = x.bytes(2 * sizeof(ggml_half), 16 * g,
                                    [](int row) { return four(2 * row, 2 * row + 1, 2 * row, 2 * row + 1); });
        }

        LANES_UNROLL
        for (int h = 0; h < 2; ++h) {
            w.scale[h] = get_scale(bits(scales[g / 2], 0, 0x0f), g % 2 * 2 + h);
            w.m[h]     = get_min(bits(scales[g / 2], 4, 0x0f), g % 2 * 2 + h);
        }
    }
};

struct read_iq4_xs : format<block_iq4_xs, QK_K, SIGNED, 128> {
    vi scales[2]; // of the even groups, and of the odd ones

    LANES_INLINE void open(const plain & x) {
        vi raw[4];

        x.words<16>(0, raw);

        // each byte gets the 4 high bits of its two groups
        const vi high = bit_or(pick(raw[0], 2, ZERO, 3, ZERO), pick(shift(raw[0], 4), ZERO, 2, ZERO, 3));

        LANES_UNROLL
        for (int i = 0; i < 2; ++i) {
            scales[i] = sub8(bit_or(bits(raw[1], 4 * i, 0x0f), bits(high, 2 * i - 4, 0x30)), splat8(32));
        }

        d = x.halves(0);
    }

    LANES_INLINE void get(const plain & x, int g, row_group & w) const {
        get_nibbles(x, offsetof(block, qs) + 16 * g, w,
                    [](vi q, int) LANES_LAMBDA { return translate(kvalues_iq4nl, 0, q); });

        w.scale[0] = get_scale<true>(scales[g % 2], g / 2);
    }
};

struct read_tq2_0 : format<block_tq2_0, QK_K, 1, 2> {
    plane<2> quants;

    LANES_INLINE void open(const plain & x) { d = x.halves(offsetof(block, d)); }

    LANES_INLINE void get(const plain & x, int g, row_group & w) {
        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            w.q[i] = quants.get(x, 0, g, i);
        }

        w.scale[0] = get_scale(splat8(1), 0);
    }
};

// a byte is a fraction in base 3. its third gives the first digit, and tripling it brings up the next
struct read_tq1_0 : format<block_tq1_0, QK_K, 1, 1> {
    vi raw[13];

    LANES_INLINE void open(const plain & x) {
        x.words<48>(0, raw);

        raw[12] = x.word(offsetof(block, qh));

        LANES_UNROLL
        for (vi & each : raw) {
            each = bit_xor(each, splat8(0x80));
        }

        d = x.halves(offsetof(block, d));
    }

    LANES_INLINE void get(const plain &, int g, row_group & w) {
        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            vi & cur = raw[g < 5 ? i : 8 * g + i < 60 ? 8 + i % 4 : 12];

            w.q[i] = sub8(add8(splat8(1), greater8(splat8(86 - 128), cur)), greater8(cur, splat8(170 - 128)));

            cur = add8(cur, add8(cur, cur));
        }

        w.scale[0] = get_scale(splat8(1), 0);
    }
};

} // namespace ggml::cpu::same_bits
