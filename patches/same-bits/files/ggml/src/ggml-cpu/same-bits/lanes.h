#pragma once

// vectors of W floats, and the dot product that is made of them

#include "ggml-cpu-impl.h"
#include "ggml-impl.h"
#include "simd-mappings.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#if defined(__GNUC__)
#    define LANES_UNROLL _Pragma("GCC unroll 32")
#    define LANES_INLINE inline __attribute__((always_inline))
#    define LANES_LAMBDA __attribute__((always_inline))
#    define LANES_APART __attribute__((noinline))
#else
#    define LANES_UNROLL
#    define LANES_INLINE __forceinline
#    define LANES_LAMBDA
#    define LANES_APART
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

#if defined(__ARM_NEON) && defined(__aarch64__) && defined(__GNUC__)
#    define LANES_NEON 1
#else
#    define LANES_NEON 0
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
LANES_INLINE vf load(const ggml_bf16_t * x) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *) x)), 16));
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
LANES_INLINE vf load(const ggml_bf16_t * x) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *) x)), 16));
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

// the largest magnitude of N values
template <int N> LANES_INLINE float largest(const float * x) {
    __m256 top = _mm256_setzero_ps();

    for (int i = 0; i < N; i += 8) {
        top = _mm256_max_ps(top, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(x + i)));
    }

    top = _mm256_max_ps(top, _mm256_permute2f128_ps(top, top, 1));
    top = _mm256_max_ps(top, _mm256_permute_ps(top, 0x4e));
    top = _mm256_max_ps(top, _mm256_permute_ps(top, 0xb1));

    return _mm256_cvtss_f32(top);
}

// 2^n, for an n in the lowest bits of each lane
LANES_INLINE vf power_of_two(vf n) {
    return as_floats(MM(add_epi32)(MM(slli_epi32)(as_ints(n), 23), as_ints(splat(1.0f))));
}

#elif LANES_NEON

constexpr int W = 4;

using vf = float32x4_t;
using vi = int32x4_t;

// clang-format off
LANES_INLINE vf   splat(float x)                   { return vdupq_n_f32(x); }
LANES_INLINE vf   load(const float * x)            { return vld1q_f32(x); }
LANES_INLINE vf   load(const ggml_fp16_t * x)      { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(x))); }
LANES_INLINE vf   load(const ggml_bf16_t * x)      { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&x->bits), 16)); }
LANES_INLINE void store(float * y, vf x)           { vst1q_f32(y, x); }
LANES_INLINE vf   add(vf a, vf b)                  { return vaddq_f32(a, b); }
LANES_INLINE vf   mul(vf a, vf b)                  { return vmulq_f32(a, b); }
LANES_INLINE vf   fma(vf a, vf b, vf c)            { return vfmaq_f32(c, a, b); }
LANES_INLINE bool any_greater(vf a, vf b)          { return vmaxvq_u32(vcgtq_f32(a, b)) != 0; }
LANES_INLINE vf   if_less(vf a, vf b, vf x, vf y)  { return vbslq_f32(vcltq_f32(a, b), x, y); }
LANES_INLINE vi   as_ints(vf x)                    { return vreinterpretq_s32_f32(x); }
LANES_INLINE vf   as_floats(vi x)                  { return vreinterpretq_f32_s32(x); }
// clang-format on

LANES_INLINE void store_sums(float * y, const vf * x) {
    store(y, vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3])));
}

template <int N> LANES_INLINE float largest(const float * x) {
    vf top = vabsq_f32(load(x));

    for (int i = W; i < N; i += W) {
        top = vmaxq_f32(top, vabsq_f32(load(x + i)));
    }

    return vmaxvq_f32(top);
}

LANES_INLINE vf power_of_two(vf n) {
    return as_floats(vaddq_s32(vshlq_n_s32(as_ints(n), 23), as_ints(splat(1.0f))));
}

#endif

#if LANES_X86 || LANES_NEON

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

    return if_less(x, splat(EXP_MIN), splat(0.0f), mul(res, power_of_two(z)));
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
LANES_INLINE vf load(const ggml_bf16_t * x) {
    return lanes([&](int i) { return GGML_BF16_TO_FP32(x[i]); });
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

// n bytes into the cache, which need not be valid. With ONCE, the cache drops them first.
template <bool ONCE = false> LANES_INLINE void prefetch(const void * x, size_t n) {
#if defined(__GNUC__)
    for (size_t i = 0; i < n; i += 64) {
        __builtin_prefetch((const void *) ((uintptr_t) x + i), 0, ONCE ? 0 : 3);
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

constexpr int N_REGISTERS = W == 16 || LANES_NEON ? 32 : 16;

// as many columns as leave room in the registers
constexpr int DOT_COLS = N_REGISTERS == 32 ? 6 : 3;

// how dot_tile multiplies by columns of this type
template <typename COL> struct terms {
    static constexpr int n = W;

    template <typename T> static LANES_INLINE vf get(const T * x) { return load(x); }

    static LANES_INLINE vf add(vf x, vf y, vf sum) { return fma(x, y, sum); }
};

// as in stock, weights of BF16 get columns of BF16 where one instruction multiplies twice as many of those
#if LANES_X86 == 512 && defined(__AVX512BF16__)
using bf16_column = ggml_bf16_t;

template <> struct terms<ggml_bf16_t> {
    static constexpr int n = 2 * W;

    static LANES_INLINE vf get(const ggml_bf16_t * x) { return load((const float *) x); }

    static LANES_INLINE vf add(vf x, vf y, vf sum) { return _mm512_dpbf16_ps(sum, (__m512bh) x, (__m512bh) y); }
};
#else
using bf16_column = float;
#endif

// res[c][r] is the dot product of rows[r] and cols[c], for 4 rows. as many bytes are fetched from `ahead` meanwhile
template <int NC, typename T, typename COL>
LANES_INLINE void dot_tile(const T * const * rows, const COL * const * cols, int64_t n, float * const * res,
                           const char * ahead = nullptr) {
    using by = terms<COL>;

    vf acc[NC][4];

    LANES_UNROLL
    for (int i = 0; i < 4 * NC; ++i) {
        acc[i / 4][i % 4] = splat(0.0f);
    }

    const auto step = [&](const auto & get) LANES_LAMBDA {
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
                acc[c][r] = by::add(x, y[c], acc[c][r]);
            }
        }
    };

    int64_t i = 0;

    for (; i + by::n <= n; i += by::n) {
        if (ahead) {
            prefetch(ahead + 4 * i * sizeof(T), 4 * by::n * sizeof(T));
        }

        step([&](const auto * x) { return by::get(x + i); });
    }
    if (i < n) {
        step([&](const auto * x) {
            std::decay_t<decltype(*x)> padded[by::n] = {};

            std::copy(x + i, x + n, padded);

            return by::get(padded);
        });
    }

    LANES_UNROLL
    for (int c = 0; c < NC; ++c) {
        store_sums(res[c], acc[c]);
    }
}

} // namespace ggml::cpu::same_bits
