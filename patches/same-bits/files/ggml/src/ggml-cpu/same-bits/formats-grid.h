#pragma once

// readers for the formats whose weights are entries of a table, 4 or 8 at a time

#include "formats.h"

namespace ggml::cpu::same_bits {

// bit i of `signs` negates weight i
LANES_INLINE void apply_signs(row_group & w, vi signs, int bias = 0) {
    LANES_UNROLL
    for (int i = 0; i < 8; ++i) {
        const vi mask = spread(signs, i);

        w.q[i] = add8(sub8(bit_xor(w.q[i], mask), mask), splat8(bias));
    }
}

// each byte has 7 signs, and the eighth makes their number even
LANES_INLINE vi with_parity(vi x) {
    static constexpr int8_t odd[16] = { 0, -128, -128, 0, -128, 0, 0, -128, -128, 0, 0, -128, 0, -128, -128, 0 };

    return bit_or(x, translate(odd, 0, bits(bit_xor(x, shift(x, 4)), 0, 0x0f)));
}

// 2*x + 1 for the bits of each byte
LANES_INLINE vi odd_scales(vi x, int n, int mask) {
    return bit_or(bits(x, n - 1, 2 * mask), splat8(1));
}

// a word has 4 times 7 signs, and then the scale
LANES_INLINE void apply_signs_and_scale(row_group & w, vi x) {
    apply_signs(w, with_parity(bit_or(bit_or(field(x, 0, 0x7f), field(x, -1, 0x7f00)),
                                      bit_or(field(x, -2, 0x7f0000), field(x, -3, 0x7f000000)))));

    w.scale[0] = get_scale(odd_scales(x, 4, 0x0f), 3);
}

// the indices of a block's entries. a reader writes them all first, since loading one that is just stored takes long
template <typename INDEX, int N> struct indices {
    static constexpr int n_packed = 4 / sizeof(INDEX); // in a lane

    vi raw[N / n_packed];

    // to load an index costs less than to extract it
    LANES_INLINE void spill() {
#if defined(__GNUC__)
        __asm__("" : "+m"(raw));
#endif
    }

    // from a byte at `at` for each index. high(i) gives the upper bits of the indices 2*i and 2*i + 1, in place
    template <typename F> LANES_INLINE void read_low(const plain & x, size_t at, const F & high) {
        vi low[N / 4];

        x.words<N>(at, low);

        LANES_UNROLL
        for (int i = 0; i < N / 2; ++i) {
            raw[i] = bit_or(pick(low[i / 2], i % 2 * 2, ZERO, i % 2 * 2 + 1, ZERO), high(i));
        }

        spill();
    }

    // entry k of each row, into one vector for each 4 bytes
    template <typename T> LANES_INLINE void look_up(const T * table, int k, vi * res) const {
        const auto entry = [&](int row) LANES_LAMBDA {
            return table + read<INDEX>((const INDEX *) (raw + k / n_packed) + row * n_packed + k % n_packed);
        };

        if constexpr (sizeof(T) == 4) {
            res[0] = gather<4>(entry);
        } else {
            const vi a = gather<8>([&](int i) LANES_LAMBDA { return entry(i / 2 * 4 + i % 2); });
            const vi b = gather<8>([&](int i) LANES_LAMBDA { return entry(i / 2 * 4 + i % 2 + 2); });

            res[0] = even_lanes(a, b);
            res[1] = odd_lanes(a, b);
        }
    }

    // the entries of a group, from k0 on
    template <typename T> LANES_INLINE void look_up(const T * table, int k0, row_group & w) const {
        LANES_UNROLL
        for (int i = 0; i < GROUP / (int) sizeof(T); ++i) {
            look_up(table, k0 + i, w.q + i * sizeof(T) / 4);
        }
    }
};

// two fields of N_BITS that follow each other from bit n on, as the upper bits of two indices
template <int N_BITS> LANES_INLINE vi upper_bits(vi x, int n, int step = N_BITS) {
    constexpr int mask = (1 << N_BITS) - 1;

    return bit_or(field(x, n - 8, mask << 8), field(x, n + step - 24, mask << 24));
}

// the words of a field, which are read in turn
struct words {
    vi raw[4];

    LANES_INLINE vi get(const plain & x, size_t at, int i) {
        if (i % 4 == 0) {
            x.words<16>(at + 4 * i, raw);
        }

        return raw[i % 4];
    }
};

struct read_iq2_xxs : format<block_iq2_xxs, QK_K, SIGNED, 43> {
    indices<uint8_t, 64> qs; // every other word has signs

    LANES_INLINE void open(const plain & x) {
        x.words<64>(offsetof(block, qs), qs.raw);
        qs.spill();

        d = mul(x.halves(0), splat(0.125f));
    }

    LANES_INLINE void get(const plain &, int g, row_group & w) const {
        qs.look_up(iq2xxs_grid, 8 * g, w);

        apply_signs_and_scale(w, qs.raw[2 * g + 1]);
    }
};

// a byte for each group has the scales of its halves
template <typename block> struct read_iq2 : format<block, QK_K, SIGNED, 43, 2> {
    vi last[4]; // 16 bytes that end in the scales

    LANES_INLINE void open(const plain & x) {
        x.words<16>(sizeof(block) - 16, last);

        this->d = mul(x.halves(0), splat(0.125f));
    }

    LANES_INLINE void get_scales(int g, row_group & w) const {
        w.scale[0] = get_scale(odd_scales(last[2 + g / 4], 0, 0x0f), g % 4);
        w.scale[1] = get_scale(odd_scales(last[2 + g / 4], 4, 0x0f), g % 4);
    }
};

struct read_iq2_xs : read_iq2<block_iq2_xs> {
    indices<uint16_t, 32> qs;

    vi signs[8];

    LANES_INLINE void open(const plain & x) {
        read_iq2::open(x);

        x.words<64>(offsetof(block, qs), qs.raw);

        LANES_UNROLL
        for (int g = 0; g < 8; ++g) {
            vi * both = qs.raw + 2 * g;

            signs[g] = bit_or(pick(both[0], 1, 3, ZERO, ZERO), pick(both[1], ZERO, ZERO, 1, 3));
            both[0]  = field(both[0], 0, 0x01ff01ff);
            both[1]  = field(both[1], 0, 0x01ff01ff);
        }

        qs.spill();
    }

    LANES_INLINE void get(const plain &, int g, row_group & w) const {
        qs.look_up(iq2xs_grid, 4 * g, w);

        apply_signs(w, with_parity(bits(signs[g], 1, 0x7f)));
        get_scales(g, w);
    }
};

struct read_iq2_s : read_iq2<block_iq2_s> {
    indices<uint16_t, 32> qs;

    words signs;

    LANES_INLINE void open(const plain & x) {
        read_iq2::open(x);

        qs.read_low(x, offsetof(block, qs), [&](int i) LANES_LAMBDA { return upper_bits<2>(last[i / 8], i % 8 * 4); });
    }

    LANES_INLINE void get(const plain & x, int g, row_group & w) {
        qs.look_up(iq2s_grid, 4 * g, w);

        apply_signs(w, signs.get(x, offsetof(block, qs) + QK_K / 8, g));
        get_scales(g, w);
    }
};

struct read_iq3_xxs : format<block_iq3_xxs, QK_K, SIGNED, 62> {
    words rest;

    LANES_INLINE void open(const plain & x) { d = mul(x.halves(0), splat(0.25f)); }

    LANES_INLINE void get(const plain & x, int g, row_group & w) {
        const uint8_t * qs = (const uint8_t *) x.x + offsetof(block, qs) + 8 * g;

        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            w.q[i] = gather<4>([&](int row) LANES_LAMBDA { return iq3xxs_grid + qs[row * x.stride + i]; });
        }

        apply_signs_and_scale(w, rest.get(x, offsetof(block, qs) + QK_K / 4, g));
    }
};

struct read_iq3_s : format<block_iq3_s, QK_K, 16, 15> {
    indices<uint16_t, 64> qs;

    words signs;

    vi scales;

    LANES_INLINE void open(const plain & x) {
        vi high[4];

        x.words<16>(offsetof(block, qh), high);
        qs.read_low(x, offsetof(block, qs),
                    [&](int i) LANES_LAMBDA { return upper_bits<1>(high[i / 16], i % 16 * 2); });

        scales = x.word(offsetof(block, scales));
        d      = x.halves(0);
    }

    LANES_INLINE void get(const plain & x, int g, row_group & w) {
        qs.look_up(iq3s_grid, 8 * g, w);

        apply_signs(w, signs.get(x, offsetof(block, signs), g), 16);

        w.scale[0] = get_scale(odd_scales(scales, g % 2 * 4, 0x0f), g / 2);
    }
};

// the table has -1, 0 and 1, to which an eighth is added or, where the bytes of lower(i) are -1, from which it is taken
template <typename F> LANES_INLINE void add_eighths(row_group & w, const F & lower) {
    LANES_UNROLL
    for (int i = 0; i < 8; ++i) {
        w.q[i] = add8(bits(w.q[i], -3, 0xf8), add8(splat8(10), add8(lower(i / 2), lower(i / 2))));
    }
}

struct read_iq1_s : format<block_iq1_s, QK_K, 9, 9> {
    indices<uint16_t, 32> qs;

    vi high[4];

    LANES_INLINE void open(const plain & x) {
        x.words<16>(offsetof(block, qh), high);
        qs.read_low(x, offsetof(block, qs),
                    [&](int i) LANES_LAMBDA { return upper_bits<3>(high[i / 4], i / 2 % 2 * 16 + i % 2 * 6); });

        d = mul(x.halves(0), splat(0.125f));
    }

    LANES_INLINE void get(const plain &, int g, row_group & w) const {
        const int top = g % 2 * 2 + 1;

        qs.look_up(iq1s_grid, 4 * g, w);

        add_eighths(w, [&](int) LANES_LAMBDA { return greater8(splat8(0), pick(high[g / 2], top, top, top, top)); });

        w.scale[0] = get_scale(odd_scales(high[g / 2], 4, 0x07), top);
    }
};

struct read_iq1_m : format<block_iq1_m, QK_K, 9, 9, 2> {
    indices<uint16_t, 32> qs;

    vi high[4];
    vi last[4]; // 16 bytes that end in the scales

    LANES_INLINE void open(const plain & x) {
        x.words<16>(offsetof(block, qh), high);
        x.words<16>(sizeof(block) - 16, last);
        qs.read_low(x, 0, [&](int i) LANES_LAMBDA { return upper_bits<3>(high[i / 4], i % 4 * 8, 4); });

        // the top 4 bits of each 16
        const vi half = bit_or(bit_or(field(last[2], 12, 0x000f), field(last[2], 24, 0x00f0)),
                               bit_or(field(last[3], 4, 0x0f00), field(last[3], 16, 0xf000)));

        d = mul(from_halves(half), splat(0.125f));
    }

    LANES_INLINE void get(const plain &, int g, row_group & w) const {
        qs.look_up(iq1s_grid, 4 * g, w);

        add_eighths(w, [&](int i) LANES_LAMBDA {
            const int byte = g % 2 * 2 + i / 2;

            return has_bit8(pick(high[g / 2], byte, byte, byte, byte), splat8(8 << i % 2 * 4));
        });

        LANES_UNROLL
        for (int h = 0; h < 2; ++h) {
            w.scale[h] = get_scale(odd_scales(last[2 + g / 4], g / 2 % 2 * 16 + g % 2 * 6 + 3 * h, 0x07), 0);
        }
    }
};

} // namespace ggml::cpu::same_bits
