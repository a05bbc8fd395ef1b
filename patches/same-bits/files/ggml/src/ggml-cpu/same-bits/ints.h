#pragma once

// vectors of W lanes of 4 bytes, in which quantized weights are unpacked. every 4 lanes are a quad

#include "lanes.h"

namespace ggml::cpu::same_bits {

// clang-format off
#if LANES_X86

LANES_INLINE vi splat32(int32_t x)   { return MM(set1_epi32)(x); }
LANES_INLINE vi bit_and(vi a, vi b)  { return SI(and)(a, b); }
LANES_INLINE vi bit_or(vi a, vi b)   { return SI(or)(a, b); }
LANES_INLINE vi bit_xor(vi a, vi b)  { return SI(xor)(a, b); }
LANES_INLINE vi add8(vi a, vi b)     { return MM(add_epi8)(a, b); }
LANES_INLINE vi sub8(vi a, vi b)     { return MM(sub_epi8)(a, b); }
LANES_INLINE vi add32(vi a, vi b)    { return MM(add_epi32)(a, b); }
LANES_INLINE vi mul32(vi a, vi b)    { return MM(mullo_epi32)(a, b); }
LANES_INLINE vi shift(vi x, int n)   { return n == 0 ? x : n > 0 ? MM(srli_epi32)(x, n) : MM(slli_epi32)(x, -n); }
LANES_INLINE vi top_byte(vi x)       { return MM(srai_epi32)(x, 24); }
LANES_INLINE vi shuffle(vi x, vi at) { return MM(shuffle_epi8)(x, at); }
LANES_INLINE vf to_floats(vi x)      { return MM(cvtepi32_ps)(x); }

LANES_INLINE vi even_lanes(vi a, vi b)  { return as_ints(MM(shuffle_ps)(as_floats(a), as_floats(b), 0x88)); }
LANES_INLINE vi odd_lanes(vi a, vi b)   { return as_ints(MM(shuffle_ps)(as_floats(a), as_floats(b), 0xdd)); }
LANES_INLINE vi zip_low32(vi a, vi b)   { return MM(unpacklo_epi32)(a, b); }
LANES_INLINE vi zip_high32(vi a, vi b)  { return MM(unpackhi_epi32)(a, b); }
LANES_INLINE vi zip_low64(vi a, vi b)   { return MM(unpacklo_epi64)(a, b); }
LANES_INLINE vi zip_high64(vi a, vi b)  { return MM(unpackhi_epi64)(a, b); }

#    if LANES_X86 == 512
LANES_INLINE vi greater8(vi a, vi b) { return _mm512_movm_epi8(_mm512_cmpgt_epi8_mask(a, b)); }
LANES_INLINE vi has_bit8(vi x, vi b) { return _mm512_movm_epi8(_mm512_test_epi8_mask(x, b)); }
#    else
LANES_INLINE vi greater8(vi a, vi b) { return _mm256_cmpgt_epi8(a, b); }
LANES_INLINE vi has_bit8(vi x, vi b) { return _mm256_cmpeq_epi8(bit_and(x, b), b); }
#    endif

#else

LANES_INLINE int8x16_t  as_bytes(vi x)          { return vreinterpretq_s8_s32(x); }
LANES_INLINE int64x2_t  as_pairs(vi x)          { return vreinterpretq_s64_s32(x); }
LANES_INLINE vi         as_ints(int8x16_t x)    { return vreinterpretq_s32_s8(x); }
LANES_INLINE vi         as_ints(uint8x16_t x)   { return vreinterpretq_s32_u8(x); }

LANES_INLINE vi splat32(int32_t x)   { return vdupq_n_s32(x); }
LANES_INLINE vi bit_and(vi a, vi b)  { return vandq_s32(a, b); }
LANES_INLINE vi bit_or(vi a, vi b)   { return vorrq_s32(a, b); }
LANES_INLINE vi bit_xor(vi a, vi b)  { return veorq_s32(a, b); }
LANES_INLINE vi add8(vi a, vi b)     { return as_ints(vaddq_s8(as_bytes(a), as_bytes(b))); }
LANES_INLINE vi sub8(vi a, vi b)     { return as_ints(vsubq_s8(as_bytes(a), as_bytes(b))); }
LANES_INLINE vi add32(vi a, vi b)    { return vaddq_s32(a, b); }
LANES_INLINE vi mul32(vi a, vi b)    { return vmulq_s32(a, b); }
LANES_INLINE vi shift(vi x, int n)   { return vreinterpretq_s32_u32(n >= 0 ? vreinterpretq_u32_s32(x) >> n : vreinterpretq_u32_s32(x) << -n); }
LANES_INLINE vi top_byte(vi x)       { return vshrq_n_s32(x, 24); }
LANES_INLINE vi shuffle(vi x, vi at) { return as_ints(vqtbl1q_s8(as_bytes(x), vreinterpretq_u8_s32(at))); }
LANES_INLINE vf to_floats(vi x)      { return vcvtq_f32_s32(x); }

LANES_INLINE vi even_lanes(vi a, vi b)  { return vuzp1q_s32(a, b); }
LANES_INLINE vi odd_lanes(vi a, vi b)   { return vuzp2q_s32(a, b); }
LANES_INLINE vi zip_low32(vi a, vi b)   { return vzip1q_s32(a, b); }
LANES_INLINE vi zip_high32(vi a, vi b)  { return vzip2q_s32(a, b); }
LANES_INLINE vi zip_low64(vi a, vi b)   { return vreinterpretq_s32_s64(vzip1q_s64(as_pairs(a), as_pairs(b))); }
LANES_INLINE vi zip_high64(vi a, vi b)  { return vreinterpretq_s32_s64(vzip2q_s64(as_pairs(a), as_pairs(b))); }

LANES_INLINE vi greater8(vi a, vi b) { return as_ints(vcgtq_s8(as_bytes(a), as_bytes(b))); }
LANES_INLINE vi has_bit8(vi x, vi b) { return as_ints(vtstq_s8(as_bytes(x), as_bytes(b))); }

#endif
// clang-format on

template <typename T> LANES_INLINE T read(const void * x) {
    T res;
    memcpy(&res, x, sizeof(res));

    return res;
}

LANES_INLINE vi splat8(int x) {
    return splat32((int32_t) ((x & 0xff) * 0x01010101u));
}

// f(i) in lane i, for constants
template <typename F> LANES_INLINE vi by_lane(const F & f) {
    uint32_t res[W];

    LANES_UNROLL
    for (int i = 0; i < W; ++i) {
        res[i] = f(i);
    }

    return read<vi>(res);
}

// 16 bytes from at(i) in quad i
template <typename F> LANES_INLINE vi load_quads(const F & at) {
#if LANES_X86
    const auto get = [&](int i) { return _mm_loadu_si128((const __m128i *) at(i)); };
#endif

#if LANES_X86 == 512
    return _mm512_inserti32x4(
        _mm512_inserti32x4(_mm512_inserti32x4(_mm512_castsi128_si512(get(0)), get(1), 1), get(2), 2), get(3), 3);
#elif LANES_X86
    return _mm256_inserti128_si256(_mm256_castsi128_si256(get(0)), get(1), 1);
#else
    return read<vi>(at(0));
#endif
}

// a vector of the values of SIZE bytes, 4 or 8, at at(0), at(1) and so on. x86's own gather is slower on most CPUs
template <int SIZE, typename F> LANES_INLINE vi gather(const F & at) {
#if LANES_X86
    const auto get = [&](int i0) LANES_LAMBDA {
        const auto word = [&](int i) LANES_LAMBDA { return read<int32_t>(at(i0 + i)); };
        const auto pair = [&](int i) LANES_LAMBDA { return _mm256_set1_pd(read<double>(at(i0 + i))); };

        if constexpr (SIZE == 4) {
            return _mm256_setr_epi32(word(0), word(1), word(2), word(3), word(4), word(5), word(6), word(7));
        } else {
            return _mm256_castpd_si256(
                _mm256_blend_pd(_mm256_blend_pd(pair(0), pair(1), 0x2), _mm256_blend_pd(pair(2), pair(3), 0x8), 0xc));
        }
    };
#endif

#if LANES_X86 == 512
    return _mm512_inserti64x4(_mm512_castsi256_si512(get(0)), get(32 / SIZE), 1);
#elif LANES_X86
    return get(0);
#else
    if constexpr (SIZE == 4) {
        return vi{ read<int32_t>(at(0)), read<int32_t>(at(1)), read<int32_t>(at(2)), read<int32_t>(at(3)) };
    } else {
        return vcombine_s32(read<int32x2_t>(at(0)), read<int32x2_t>(at(1)));
    }
#endif
}

// an F16 from at(i) in lane i
template <typename F> LANES_INLINE vf gather_halves(const F & at) {
    const auto h = [&](int i) { return read<int16_t>(at(i)); };

#if LANES_X86
    const auto get = [&](int i) LANES_LAMBDA {
        return _mm_setr_epi16(h(i), h(i + 1), h(i + 2), h(i + 3), h(i + 4), h(i + 5), h(i + 6), h(i + 7));
    };
#endif

#if LANES_X86 == 512
    return _mm512_cvtph_ps(_mm256_inserti128_si256(_mm256_castsi128_si256(get(0)), get(8), 1));
#elif LANES_X86
    return _mm256_cvtph_ps(get(0));
#else
    return vcvt_f32_f16(vreinterpret_f16_s16(int16x4_t{ h(0), h(1), h(2), h(3) }));
#endif
}

// N bytes of each of W rows into N/4 vectors, with a row in each lane
template <int N> LANES_INLINE void transpose(const char * x, size_t stride, vi * res) {
    LANES_UNROLL
    for (int i = 0; i < N; i += 16, res += 4) {
        vi r[4];

        LANES_UNROLL
        for (int j = 0; j < 4; ++j) {
            r[j] = load_quads([&](int quad) { return x + i + (4 * quad + j) * stride; });
        }

        const vi lo01 = zip_low32(r[0], r[1]);
        const vi hi01 = zip_high32(r[0], r[1]);
        const vi lo23 = zip_low32(r[2], r[3]);
        const vi hi23 = zip_high32(r[2], r[3]);

        res[0] = zip_low64(lo01, lo23);
        res[1] = zip_high64(lo01, lo23);
        res[2] = zip_low64(hi01, hi23);
        res[3] = zip_high64(hi01, hi23);
    }
}

// (x >> n) & mask in each byte. a negative n shifts to the left
LANES_INLINE vi bits(vi x, int n, int mask) {
#if LANES_NEON
    if (n > 0 && mask == 0xff >> n) {
        return as_ints(vreinterpretq_u8_s32(x) >> n);
    }
#endif

    return bit_and(shift(x, n), splat8(mask));
}

// the same for a whole lane
LANES_INLINE vi field(vi x, int n, int32_t mask) {
    return bit_and(shift(x, n), splat32(mask));
}

constexpr uint32_t ZERO = 0x80; // in place of the index of a byte

constexpr uint32_t four(uint32_t b0, uint32_t b1, uint32_t b2, uint32_t b3) {
    return b0 | b1 << 8 | b2 << 16 | b3 << 24;
}

// these bytes of each lane
LANES_INLINE vi pick(vi x, int b0, int b1, int b2, int b3) {
    return shuffle(x, by_lane([&](int i) { return four(b0, b1, b2, b3) + i % 4 * 0x04040404; }));
}

// byte k is -1 if bit 4*i + k of its lane is set, and else 0
LANES_INLINE vi spread(vi x, int i) {
    return has_bit8(pick(x, i / 2, i / 2, i / 2, i / 2), splat32(0x08040201u << i % 2 * 4));
}

// table[x] + offset for each byte, in a table of 16
LANES_INLINE vi translate(const int8_t * table, int offset, vi x) {
    return shuffle(add8(load_quads([&](int) { return table; }), splat8(offset)), x);
}

// the low 16 bits of each lane, as an F16
LANES_INLINE vf from_halves(vi x) {
    return gather_halves([&](int i) { return (const char *) &x + 4 * i; });
}

} // namespace ggml::cpu::same_bits
