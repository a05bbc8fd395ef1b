#pragma once

// readers that turn W rows of quantized weights into vectors with one row in each lane

#include "lanes.h"
#include "repack.h"

namespace ggml::cpu::same_bits {

constexpr int GROUP = 32; // weights of a row that are read at once

// a weight is d*(q - bias) + m
struct row_group {
    vi q[GROUP / 4]; // a lane has 4 consecutive weights
    vf d[2];         // for each half, if the format has two
    vf m;
};

// the same for each 8 rows
LANES_INLINE vi by_row(int lo0, int lo1, int lo2, int lo3, int hi0, int hi1, int hi2, int hi3) {
    const int32_t res[16] = { lo0, lo1, lo2, lo3, hi0, hi1, hi2, hi3, lo0, lo1, lo2, lo3, hi0, hi1, hi2, hi3 };

    return SI(loadu)((const vi *) res);
}

// as transpose, where each 8 rows are interleaved by 8 bytes
template <int N> LANES_INLINE void deinterleave(const void * data, size_t stride, vi * res) {
    const char * x = (const char *) data;

    LANES_UNROLL
    for (int i = 0; i < N; i += 8, x += 64, res += 2) {
#if LANES_X86 == 512
        const vi even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);

        const vi a = _mm512_loadu_si512(x);
        const vi b = _mm512_loadu_si512(x + 8 * stride);

        res[0] = _mm512_permutex2var_epi32(a, even, b);
        res[1] = _mm512_permutex2var_epi32(a, _mm512_add_epi32(even, _mm512_set1_epi32(1)), b);
#else
        GGML_UNUSED(stride);

        const vf a = as_floats(load_quads([&](int quad) { return x + 32 * quad; }));
        const vf b = as_floats(load_quads([&](int quad) { return x + 32 * quad + 16; }));

        res[0] = as_ints(_mm256_shuffle_ps(a, b, 0x88));
        res[1] = as_ints(_mm256_shuffle_ps(a, b, 0xdd));
#endif
    }
}

// an F16 from each 8 rows at(i)
template <typename F> LANES_INLINE vf join_halves(const F & at) {
#if LANES_X86 == 512
    return _mm512_cvtph_ps(_mm256_inserti128_si256(_mm256_castsi128_si256(at(0)), at(8), 1));
#else
    return _mm256_cvtph_ps(at(0));
#endif
}

LANES_INLINE vf load_halves(const char * x, size_t stride) {
    const auto at = [&](int r) { return (short) *(const ggml_half *) (x + r * stride); };

    return join_halves([&](int r) {
        return _mm_setr_epi16(at(r), at(r + 1), at(r + 2), at(r + 3), at(r + 4), at(r + 5), at(r + 6), at(r + 7));
    });
}

LANES_INLINE vf load_interleaved_halves(const ggml_half * x, size_t stride) {
    return join_halves([&](int r) { return _mm_loadu_si128((const __m128i *) ((const char *) x + r * stride)); });
}

// (x >> shift) & mask in each byte
LANES_INLINE vi bits(vi x, int shift, int mask) {
    return SI(and)(shift == 0  ? x
                   : shift > 0 ? MM(srli_epi32)(x, shift)
                               : MM(slli_epi32)(x, -shift),
                   MM(set1_epi8)(mask));
}

// the signed byte i of each row
LANES_INLINE vf get_byte(const vi * x, int i) {
    return MM(cvtepi32_ps)(MM(srai_epi32)(MM(slli_epi32)(x[i / 4], 24 - 8 * (i % 4)), 24));
}

// a reader is made for block ib of W rows, and gives its groups
// without VNNI the sums under a scale are kept in 16 bits. they may wrap on the way, but with the bias they fit in the end
template <int N_GROUPS, int BIAS, int N_SCALES, bool MINS> struct format {
    static constexpr int  n_groups = N_GROUPS;
    static constexpr int  bias     = BIAS;
    static constexpr int  n_scales = N_SCALES;
    static constexpr bool has_mins = MINS;
};

// its q is left signed
struct read_q8_0 : format<1, 128, 1, false> {
    const char * x;
    size_t       stride;

    LANES_INLINE void open(const char * rows, size_t row_stride, int64_t ib) {
        x      = rows + ib * sizeof(block_q8_0);
        stride = row_stride;
    }

    LANES_INLINE void get(int, row_group & w) const {
        transpose<GROUP>(x + offsetof(block_q8_0, qs), stride, w.q);

        w.d[0] = load_halves(x, stride);
    }
};

// Q4_0, Q4_1, Q5_0 and Q5_1
template <typename block, bool HIGH, bool MINS> struct read_q45 : format<1, HIGH ? 16 : 8, 1, MINS> {
    const char * x;
    size_t       stride;

    LANES_INLINE void open(const char * rows, size_t row_stride, int64_t ib) {
        x      = rows + ib * sizeof(block);
        stride = row_stride;
    }

    LANES_INLINE void get(int, row_group & w) const {
        vi low[4];
        vi high[4];

        transpose<16>(x + offsetof(block, qs), stride, low);

        if (HIGH) {
            transpose<16>(x + offsetof(block, qs) - 4, stride, high);
        }

        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            w.q[i] = bits(low[i % 4], i / 4 * 4, 0x0f);

            if (HIGH) {
                // 4 bits select one bit each from a copy of their byte, and a bit that is set becomes 16
                constexpr int all = 0x01010101;

                const vi copies = MM(shuffle_epi8)(
                    high[0], MM(add_epi8)(by_row(0, 4 * all, 8 * all, 12 * all, 0, 4 * all, 8 * all, 12 * all),
                                          MM(set1_epi8)(i / 2)));
                const vi chosen = SI(and)(copies, MM(set1_epi32)(0x08040201u << i % 2 * 4));

                w.q[i] = SI(or)(w.q[i], MM(slli_epi32)(MM(min_epu8)(chosen, MM(set1_epi8)(1)), 4));
            }
        }

        w.d[0] = load_halves(x, stride);

        if (MINS) {
            w.m = fma(w.d[0], splat(this->bias), load_halves(x + sizeof(ggml_half), stride));
        }
    }
};

struct read_q4_0x8 : format<1, 8, 1, false> {
    const block_q4_0x8 * x;
    size_t               stride;

    LANES_INLINE void open(const char * rows, size_t row_stride, int64_t ib) {
        x      = (const block_q4_0x8 *) rows + ib;
        stride = row_stride;
    }

    LANES_INLINE void get(int, row_group & w) const {
        deinterleave<GROUP / 2>(x->qs, stride, w.q);

        LANES_UNROLL
        for (int i = 0; i < 4; ++i) {
            const vi q = SI(xor)(w.q[i], MM(set1_epi8)((char) 0x88));

            w.q[i]     = bits(q, 0, 0x0f);
            w.q[i + 4] = bits(q, 4, 0x0f);
        }

        w.d[0] = load_interleaved_halves(x->d, stride);
    }
};

template <typename block, bool HIGH> struct read_q45_K : format<QK_K / GROUP, HIGH ? 16 : 0, 1, true> {
    vi raw[sizeof(block) / 4]; // d and dmin, the scales, qh if there is one, qs
    vi scales[4];              // 8 bytes of scales, and 8 of mins
    vf d;
    vf dmin;

    LANES_INLINE void open(const char * rows, size_t stride, int64_t ib) {
        const char * x = rows + ib * sizeof(block);

        transpose<sizeof(block)>(x, stride, raw);

        scales[0] = bits(raw[1], 0, 0x3f);
        scales[1] = SI(or)(bits(raw[3], 0, 0x0f), bits(raw[1], 2, 0x30));
        scales[2] = bits(raw[2], 0, 0x3f);
        scales[3] = SI(or)(bits(raw[3], 4, 0x0f), bits(raw[2], 2, 0x30));

        d    = load_halves(x, stride);
        dmin = mul(load_halves(x + sizeof(ggml_half), stride), splat(-1.0f));
    }

    LANES_INLINE void get(int g, row_group & w) const {
        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            w.q[i] = bits(raw[offsetof(block, qs) / 4 + g / 2 * 8 + i], g % 2 * 4, 0x0f);

            if (HIGH) {
                w.q[i] = SI(or)(w.q[i], bits(raw[4 + i], g - 4, 0x10));
            }
        }

        w.d[0] = mul(d, get_byte(scales, g));
        w.m    = mul(dmin, get_byte(scales, 8 + g));

        if (HIGH) {
            w.m = fma(w.d[0], splat(this->bias), w.m);
        }
    }
};

struct read_q4_Kx8 : format<QK_K / GROUP, 0, 1, true> {
    const block_q4_Kx8 * x;
    size_t               stride;

    vf d;
    vf dmin;

    LANES_INLINE void open(const char * rows, size_t row_stride, int64_t ib) {
        x      = (const block_q4_Kx8 *) rows + ib;
        stride = row_stride;

        d    = load_interleaved_halves(x->d, stride);
        dmin = mul(load_interleaved_halves(x->dmin, stride), splat(-1.0f));
    }

    LANES_INLINE void get(int g, row_group & w) const {
        deinterleave<GROUP>(x->qs + g / 2 * GROUP * 8, stride, w.q);

        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            w.q[i] = bits(w.q[i], g % 2 * 4, 0x0f);
        }

        // here 12 bytes have the scales and the mins of one group of 8 rows. a lane gets the bytes with the low and the
        // high bits of its scale, and then those of its min
        const vi packed = load_quads([&](int quad) { return x->scales + 12 * g + quad / 2 * 8 * stride; });
        const vi bytes  = MM(shuffle_epi8)(packed, by_row(0x04040000, 0x05050101, 0x06060202, 0x07070303, 0x04080008,
                                                          0x05090109, 0x060a020a, 0x070b030b));

        const auto field = [&](int low0, int low1, int high0, int high1) {
            const vi low  = MM(srlv_epi32)(bytes, by_row(low0, low0, low0, low0, low1, low1, low1, low1));
            const vi high = MM(srlv_epi32)(bytes, by_row(high0, high0, high0, high0, high1, high1, high1, high1));

            return MM(cvtepi32_ps)(SI(or)(SI(and)(low, MM(set1_epi32)(0x0f)), SI(and)(high, MM(set1_epi32)(0x30))));
        };

        w.d[0] = mul(d, field(0, 0, 8, 10));
        w.m    = mul(dmin, field(16, 20, 24, 26));
    }
};

struct read_q6_K : format<QK_K / GROUP, 32, 2, false> {
    vi raw[offsetof(block_q6_K, d) / 4]; // ql, qh, the scales
    vf d;

    LANES_INLINE void open(const char * rows, size_t stride, int64_t ib) {
        const char * x = rows + ib * sizeof(block_q6_K);

        transpose<offsetof(block_q6_K, d)>(x, stride, raw);

        d = load_halves(x + offsetof(block_q6_K, d), stride);
    }

    LANES_INLINE void get(int g, row_group & w) const {
        const vi * ql = raw + g / 4 * 16 + g % 2 * 8;
        const vi * qh = raw + offsetof(block_q6_K, qh) / 4 + g / 4 * 8;

        LANES_UNROLL
        for (int i = 0; i < 8; ++i) {
            w.q[i] = SI(or)(bits(ql[i], g / 2 % 2 * 4, 0x0f), bits(qh[i], g % 4 * 2 - 4, 0x30));
        }

        LANES_UNROLL
        for (int h = 0; h < 2; ++h) {
            w.d[h] = mul(d, get_byte(raw + offsetof(block_q6_K, scales) / 4, 2 * g + h));
        }
    }
};

} // namespace ggml::cpu::same_bits
