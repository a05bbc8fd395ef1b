#pragma once

// vectors of W floats, and the dot product that is made of them

#include "ggml-cpu-impl.h"
#include "simd-mappings.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#if defined(__GNUC__)
#    define LANES_UNROLL _Pragma("GCC unroll 32")
#    define LANES_INLINE inline __attribute__((always_inline))
#else
#    define LANES_UNROLL
#    define LANES_INLINE __forceinline
#endif

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#    define LANES_X86 512
#    define MM(op) _mm512_##op
#    define SI(op) _mm512_##op##_si512
#elif defined(__AVX2__) && (defined(_MSC_VER) || (defined(__FMA__) && defined(__F16C__)))
#    define LANES_X86 256
#    define MM(op) _mm256_##op
#    define SI(op) _mm256_##op##_si256
#else
#    define LANES_X86 0
#endif

namespace ggml::cpu::same_bits {

// below this, exp() is 0
constexpr float EXP_MIN = -80.0f;

#if LANES_X86

constexpr int W = LANES_X86 / 32;

#    if LANES_X86 == 512
using vf = __m512;
using vi = __m512i;

LANES_INLINE vf load(const ggml_fp16_t * x) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *) x));
}
LANES_INLINE bool any_greater(vf a, vf b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0;
}
LANES_INLINE vf if_less(vf a, vf b, vf x, vf y) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), y, x);
}
LANES_INLINE vi as_ints(vf x) {
    return _mm512_castps_si512(x);
}
LANES_INLINE vf as_floats(vi x) {
    return _mm512_castsi512_ps(x);
}
LANES_INLINE __m256 fold(vf x) {
    return _mm256_add_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1));
}
#    else
using vf = __m256;
using vi = __m256i;

LANES_INLINE vf load(const ggml_fp16_t * x) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *) x));
}
LANES_INLINE bool any_greater(vf a, vf b) {
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)) != 0;
}
LANES_INLINE vf if_less(vf a, vf b, vf x, vf y) {
    return _mm256_blendv_ps(y, x, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}
LANES_INLINE vi as_ints(vf x) {
    return _mm256_castps_si256(x);
}
LANES_INLINE vf as_floats(vi x) {
    return _mm256_castsi256_ps(x);
}
LANES_INLINE __m256 fold(vf x) {
    return x;
}
#    endif

LANES_INLINE vf splat(float x) {
    return MM(set1_ps)(x);
}
LANES_INLINE vf load(const float * x) {
    return MM(loadu_ps)(x);
}
LANES_INLINE void store(float * y, vf x) {
    MM(storeu_ps)(y, x);
}
LANES_INLINE vf add(vf a, vf b) {
    return MM(add_ps)(a, b);
}
LANES_INLINE vf mul(vf a, vf b) {
    return MM(mul_ps)(a, b);
}
LANES_INLINE vf fma(vf a, vf b, vf c) {
    return MM(fmadd_ps)(a, b, c);
}

// the sums of 4 vectors, each by the same tree
LANES_INLINE void store_sums(float * y, const vf * x) {
    const vf a = add(MM(unpacklo_ps)(x[0], x[1]), MM(unpackhi_ps)(x[0], x[1]));
    const vf b = add(MM(unpacklo_ps)(x[2], x[3]), MM(unpackhi_ps)(x[2], x[3]));

    const __m256 c = fold(add(MM(shuffle_ps)(a, b, 0x44), MM(shuffle_ps)(a, b, 0xee)));

    _mm_storeu_ps(y, _mm_add_ps(_mm256_castps256_ps128(c), _mm256_extractf128_ps(c, 1)));
}

// 16 bytes from at(i) for the rows 4*i to 4*i + 3
template <typename F> LANES_INLINE vi load_quads(const F & at) {
    const auto get = [&](int i) { return _mm_loadu_si128((const __m128i *) at(i)); };

#    if LANES_X86 == 512
    return _mm512_inserti32x4(
        _mm512_inserti32x4(_mm512_inserti32x4(_mm512_castsi128_si512(get(0)), get(1), 1), get(2), 2), get(3), 3);
#    else
    return _mm256_inserti128_si256(_mm256_castsi128_si256(get(0)), get(1), 1);
#    endif
}

// N bytes of each row into N/4 vectors
template <int N> LANES_INLINE void transpose(const char * x, size_t stride, vi * res) {
    for (int i = 0; i < N; i += 16, res += 4) {
        vi r[4];

        LANES_UNROLL
        for (int j = 0; j < 4; ++j) {
            r[j] = load_quads([&](int quad) { return x + i + (4 * quad + j) * stride; });
        }

        const vi lo01 = MM(unpacklo_epi32)(r[0], r[1]);
        const vi hi01 = MM(unpackhi_epi32)(r[0], r[1]);
        const vi lo23 = MM(unpacklo_epi32)(r[2], r[3]);
        const vi hi23 = MM(unpackhi_epi32)(r[2], r[3]);

        res[0] = MM(unpacklo_epi64)(lo01, lo23);
        res[1] = MM(unpackhi_epi64)(lo01, lo23);
        res[2] = MM(unpacklo_epi64)(hi01, hi23);
        res[3] = MM(unpackhi_epi64)(hi01, hi23);
    }
}

// for x up to 80
LANES_INLINE vf exp(vf x) {
    // x = n*log(2) + r. the sum rounds n into the lowest bits of z
    const vf z = fma(x, splat(1.44269504f), splat(0x1.8p23f));
    const vf n = add(z, splat(-0x1.8p23f));
    const vf r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));

    vf res = splat(1.0f / 720);

    for (const float c : { 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f }) {
        res = fma(res, r, splat(c));
    }

    const vf power = as_floats(MM(add_epi32)(MM(slli_epi32)(as_ints(z), 23), as_ints(splat(1.0f))));

    return if_less(x, splat(EXP_MIN), splat(0.0f), mul(res, power));
}

#else

constexpr int W = 4;

struct vf {
    float v[W];
};

template <typename F> LANES_INLINE vf lanes(const F & f) {
    return { { f(0), f(1), f(2), f(3) } };
}

LANES_INLINE vf splat(float x) {
    return lanes([&](int) { return x; });
}
LANES_INLINE vf load(const float * x) {
    return lanes([&](int i) { return x[i]; });
}
LANES_INLINE vf load(const ggml_fp16_t * x) {
    return lanes([&](int i) { return GGML_CPU_FP16_TO_FP32(x[i]); });
}
LANES_INLINE void store(float * y, vf x) {
    std::copy_n(x.v, W, y);
}
LANES_INLINE vf add(vf a, vf b) {
    return lanes([&](int i) { return a.v[i] + b.v[i]; });
}
LANES_INLINE vf mul(vf a, vf b) {
    return lanes([&](int i) { return a.v[i] * b.v[i]; });
}
LANES_INLINE vf if_less(vf a, vf b, vf x, vf y) {
    return lanes([&](int i) { return a.v[i] < b.v[i] ? x.v[i] : y.v[i]; });
}
LANES_INLINE vf exp(vf x) {
    return lanes([&](int i) { return x.v[i] < EXP_MIN ? 0.0f : expf(x.v[i]); });
}
LANES_INLINE bool any_greater(vf a, vf b) {
    return !std::equal(a.v, a.v + W, b.v, [](float x, float y) { return !(x > y); });
}

#    ifdef FP_FAST_FMAF
LANES_INLINE vf fma(vf a, vf b, vf c) {
    return lanes([&](int i) { return fmaf(a.v[i], b.v[i], c.v[i]); });
}
#    else
LANES_INLINE vf fma(vf a, vf b, vf c) {
    return add(mul(a, b), c);
}
#    endif

LANES_INLINE void store_sums(float * y, const vf * x) {
    store(y, lanes([&](int i) { return (x[i].v[0] + x[i].v[2]) + (x[i].v[1] + x[i].v[3]); }));
}

#endif

// fewer than W values, and zeros
template <typename T> vf load_part(const T * x, int64_t n) {
    T tmp[W] = {};

    std::copy_n(x, n, tmp);

    return load(tmp);
}

// n bytes into the cache, which need not be valid
LANES_INLINE void prefetch(const void * x, size_t n) {
#if defined(__GNUC__)
    for (size_t i = 0; i < n; i += 64) {
        __builtin_prefetch((const void *) ((uintptr_t) x + i), 0, 3);
    }
#else
    GGML_UNUSED_VARS(x, n);
#endif
}

// calls f(i, n) to cover [0, count) with runs of at most N, where n is a constant that f can use in a template
template <int N, typename F> LANES_INLINE void in_runs(int count, const F & f, int i = 0) {
    for (; i + N <= count; i += N) {
        f(i, std::integral_constant<int, N>());
    }
    if constexpr (N > 1) {
        in_runs<N == 6 ? 4 : N - 1 - (N == 4)>(count, f, i);
    }
}

// as many columns as leave room in the registers
constexpr int DOT_COLS = W == 16 ? 6 : 3;

// res[c][r] is the dot product of rows[r] and cols[c], for 4 rows. as many bytes are fetched from `ahead` meanwhile
template <int NC, typename T>
LANES_INLINE void dot_tile(const T * const * rows, const float * const * cols, int64_t n, float * const * res,
                           const char * ahead = nullptr) {
    vf acc[NC][4];

    LANES_UNROLL
    for (int i = 0; i < 4 * NC; ++i) {
        acc[i / 4][i % 4] = splat(0.0f);
    }

    const auto step = [&](const auto & get) {
        vf y[NC];

        LANES_UNROLL
        for (int c = 0; c < NC; ++c) {
            y[c] = get(cols[c]);
        }

        LANES_UNROLL
        for (int r = 0; r < 4; ++r) {
            const vf x = get(rows[r]);

            LANES_UNROLL
            for (int c = 0; c < NC; ++c) {
                acc[c][r] = fma(x, y[c], acc[c][r]);
            }
        }
    };

    int64_t i = 0;

    for (; i + W <= n; i += W) {
        if (ahead) {
            prefetch(ahead + 4 * i * sizeof(T), 4 * W * sizeof(T));
        }

        step([&](const auto * x) { return load(x + i); });
    }
    if (i < n) {
        step([&](const auto * x) { return load_part(x + i, n - i); });
    }

    LANES_UNROLL
    for (int c = 0; c < NC; ++c) {
        store_sums(res[c], acc[c]);
    }
}

} // namespace ggml::cpu::same_bits
