#pragma once

// the arithmetic of quantized weights: how a column is quantized, and how a group of weights is added to its sums
//
// a vector has 4 consecutive weights of each of W rows. it is multiplied by 4 values of a column, so the lanes are the
// rows of the result

#include "ints.h"

#if defined(__AVX512VNNI__) && (LANES_X86 == 512 || defined(__AVX512VL__))
#    define DPBUSD MM(dpbusd_epi32)
#elif defined(__AVXVNNI__) && LANES_X86 == 256
#    define DPBUSD _mm256_dpbusd_avx_epi32
#elif LANES_X86
#    define SUMS_OF_16_BITS
#endif

namespace ggml::cpu::same_bits {

constexpr int GROUP = 32; // weights of a row that are read at once

constexpr int SIGNED = 128; // in place of a bias

// all that the arithmetic needs to know of a format. q is a weight's integer, and TOP the most that it differs from BIAS
//
//   WIDE    a block has 8 groups, and a weight is d*scale*(q - BIAS) + dmin*m. the scales are integers
//   else    a weight is d*(q - BIAS) + m
template <bool WIDE, int BIAS, int TOP, int N_SCALES, bool MINS> struct arithmetic {
    static constexpr bool is_wide   = WIDE;
    static constexpr bool is_signed = BIAS == SIGNED;
    static constexpr bool is_biased = BIAS != 0 && !is_signed;
    static constexpr int  n_scales  = N_SCALES; // in a group
    static constexpr bool has_mins  = MINS;

#ifdef SUMS_OF_16_BITS
    // the vectors whose products fit 16 bits. with a bias the sums may wrap on the way, but they fit in the end
    static constexpr int n_run = std::min(8 / N_SCALES, TOP <= 16 ? 8 : TOP <= 32 ? 4 : TOP <= 64 ? 2 : 1);
#else
    static constexpr int n_run = 8 / N_SCALES;
#endif

#ifdef DPBUSD
    static constexpr int bias = BIAS;
#else
    static constexpr int bias = is_signed ? 0 : BIAS;
#endif

    static_assert(bias == 0 || (n_run == 8 / N_SCALES && !MINS), "a column has one correction for each scale");

    // formats that differ only in what a column makes up for have the same instance of the kernel
    using shared = arithmetic<WIDE, is_biased ? 1 : BIAS, 128 / n_run, N_SCALES, MINS>;
};

// a group of W rows. a format sets what its arithmetic reads, and the second of each only if it has two scales
struct row_group {
    vi q[GROUP / 4];
    vi scale[2];
    vf d[2];
    vf m[2];
};

// byte i of each lane, as a row_group's scale
template <bool IS_SIGNED = false> LANES_INLINE vi get_scale(vi x, int i) {
#ifdef SUMS_OF_16_BITS
    return IS_SIGNED ? MM(srai_epi16)(pick(x, ZERO, i, ZERO, i), 8) : pick(x, i, ZERO, i, ZERO);
#else
    return IS_SIGNED ? top_byte(shift(x, 8 * i - 24)) : pick(x, i, ZERO, ZERO, ZERO);
#endif
}

// a group of one column. it is quantized as for vec_dot: with one d for a wide block, and else for each group
struct col_group {
    int8_t q[GROUP];

    union {
        int32_t init[2]; // what a sum starts from, which takes the bias of the weights out again
        float   sum[2];  // of q, for the mins
    };

    float d;
};

#if LANES_X86
// y->q and y->init, the latter for a bias of -factor
template <int N_SCALES> LANES_INLINE void quantize_group(const float * x, float inverse, int factor, col_group * y) {
    const auto get = [&](int i) {
        return _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x + 8 * i), _mm256_set1_ps(inverse)));
    };

    const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(get(0), get(1)), _mm256_packs_epi32(get(2), get(3)));
    const __m256i q      = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));

    // for each half of the group, the sums of the first and of the last 2 of the 4 values that go into a lane
    __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), q);

    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4e));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xb1));

    __m128i pairs = _mm_unpacklo_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));

    if (N_SCALES == 1) {
        pairs = _mm_add_epi16(pairs, _mm_shuffle_epi32(pairs, 0xb1));
    }

    __m128i init = _mm_madd_epi16(pairs, _mm_set1_epi16(factor));

#    ifdef SUMS_OF_16_BITS
    init = factor < 0 ? _mm_mullo_epi16(pairs, _mm_set1_epi16(factor)) : init;
#    endif

    _mm_storel_epi64((__m128i *) y->init, init);
    _mm256_storeu_si256((__m256i *) y->q, q);
}
#else
template <int N_SCALES> LANES_INLINE void quantize_group(const float * x, float inverse, int factor, col_group * y) {
    const auto get  = [&](int i) { return vreinterpretq_s16_s32(vcvtnq_s32_f32(mul(load(x + i), splat(inverse)))); };
    const auto pack = [&](int i) { return vreinterpretq_s8_s16(vuzp1q_s16(get(i), get(i + 4))); };

    for (int h = 0; h < 2; ++h) {
        const int8x16_t q = vuzp1q_s8(pack(16 * h), pack(16 * h + 8));

        vst1q_s8(y->q + 16 * h, q);

        y->init[h] = factor * vaddlvq_s8(q);
    }

    y->init[0] += N_SCALES == 1 ? y->init[1] : 0;
}
#endif

template <typename A> void quantize(const float * x, void * dst, int64_t n) {
    constexpr int n_groups = A::is_wide ? 8 : 1;

    col_group * y = (col_group *) dst;

    for (const float * end = x + n; x < end;) {
        // so that its inverse is finite
        const float amax = std::max(largest<n_groups * GROUP>(x), 1e-30f);

        for (int g = 0; g < n_groups; ++g, ++y, x += GROUP) {
            quantize_group<A::n_scales>(x, 127.0f / amax, A::has_mins ? 1 : -A::bias, y);

            for (int h = 0; A::has_mins && h < A::n_scales; ++h) {
                y->sum[h] = (float) y->init[h];
            }

            y->d = amax / 127.0f;
        }
    }
}

// GCC would otherwise form all products first and run out of registers, or load the weights for each column again
LANES_INLINE vi in_order(vi x) {
#if defined(__GNUC__) && LANES_X86
    __asm__ volatile("" : "+v"(x));
#endif

    return x;
}

// the weights as the instructions want them, before any column passes
template <typename A, bool PAIRED> LANES_INLINE void settle(row_group & w) {
    LANES_UNROLL
    for (int i = 0; i < GROUP / 4; i += 2) {
        [[maybe_unused]] vi * q = w.q + i;

#if defined(DPBUSD)
        if (A::is_signed) {
            q[0] = bit_xor(q[0], splat8(0x80));
            q[1] = bit_xor(q[1], splat8(0x80));
        }
#elif LANES_NEON
        if (PAIRED) {
            const vi low = zip_low32(q[0], q[1]);

            q[1] = sub8(zip_high32(q[0], q[1]), splat8(A::bias));
            q[0] = sub8(low, splat8(A::bias));
        }
#endif
    }
}

// with i8mm, an instruction multiplies 8 weights of 2 rows by 2 columns
#if defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool HAS_PAIRS = true;
#else
constexpr bool HAS_PAIRS = false;
#endif

// the sums of NC columns and R*W rows. the columns take turns, because each sum waits for the one before it
template <typename A, int NC, int R, bool PAIRED> struct sums {
    const col_group * y[NC];

    vi scaled[NC][R]; // in a wide block
    vf mins[NC][R];
    vf totals[NC][R];

    template <typename F> static LANES_INLINE void each(const F & f) {
        LANES_UNROLL
        for (int k = 0; k < NC * R; ++k) {
            f(k / R, k % R);
        }
    }

    // the products of the vectors from i0 on
    LANES_INLINE void multiply_run(const row_group * w, int g, int i0, vi (*res)[R]) const {
#if defined(__ARM_FEATURE_MATMUL_INT8)
        if constexpr (PAIRED) {
            LANES_UNROLL
            for (int c = 0; c < NC; c += 2) {
                const int other = std::min(c + 1, NC - 1);

                vi tiles[R][2] = {};

                LANES_UNROLL
                for (int i = i0; i < i0 + A::n_run; i += 2) {
                    const int8x16_t q = vcombine_s8(vld1_s8(y[c][g].q + 4 * i), vld1_s8(y[other][g].q + 4 * i));

                    LANES_UNROLL
                    for (int k = 0; k < 2 * R; ++k) {
                        tiles[k / 2][k % 2] = vmmlaq_s32(tiles[k / 2][k % 2], q, as_bytes(w[k / 2].q[i + k % 2]));
                    }
                }

                LANES_UNROLL
                for (int r = 0; r < R; ++r) {
                    res[other][r] = zip_high64(tiles[r][0], tiles[r][1]);
                    res[c][r]     = zip_low64(tiles[r][0], tiles[r][1]);
                }
            }

            return;
        }
#endif

        each([&](int c, int r) LANES_LAMBDA { res[c][r] = splat32(A::bias ? y[c][g].init[i0 / A::n_run] : 0); });

        LANES_UNROLL
        for (int i = i0; i < i0 + A::n_run; ++i) {
            vi held[R];

            LANES_UNROLL
            for (int r = 0; r < R; ++r) {
                held[r] = NC > 1 ? in_order(w[r].q[i]) : w[r].q[i];
            }

            each([&](int c, int r) LANES_LAMBDA {
                const vi x = held[r];

#if LANES_X86
                vi q = as_ints(splat(read<float>(y[c][g].q + 4 * i)));
#endif

#if defined(DPBUSD)
                res[c][r] = in_order(DPBUSD(res[c][r], x, q));
#elif LANES_X86
                // one factor has to be unsigned
                if (A::is_signed) {
#    if LANES_X86 == 512
                    q = _mm512_mask_sub_epi8(q, _mm512_movepi8_mask(x), _mm512_setzero_si512(), q);
#    else
                    q = _mm256_sign_epi8(q, x);
#    endif
                }

                res[c][r] = MM(add_epi16)(res[c][r], MM(maddubs_epi16)(A::is_signed ? MM(abs_epi8)(x) : x, q));
                res[c][r] = A::n_run > 1 ? in_order(res[c][r]) : res[c][r];
#else
                const int8x16_t q = vld1q_s8(y[c][g].q + i / 4 * 16);

                res[c][r] = i % 4 == 0   ? vdotq_laneq_s32(res[c][r], as_bytes(x), q, 0)
                            : i % 4 == 1 ? vdotq_laneq_s32(res[c][r], as_bytes(x), q, 1)
                            : i % 4 == 2 ? vdotq_laneq_s32(res[c][r], as_bytes(x), q, 2)
                                         : vdotq_laneq_s32(res[c][r], as_bytes(x), q, 3);
#endif
            });
        }
    }

    // w has R elements. a wide block also needs start_block, add_mins and end_block
    LANES_INLINE void add(const row_group * w, int g) {
        LANES_UNROLL
        for (int h = 0; h < A::n_scales; ++h) {
            if (!A::is_wide) {
                each([&](int c, int r) LANES_LAMBDA { scaled[c][r] = splat32(0); });
            }

            LANES_UNROLL
            for (int i = h * 8 / A::n_scales; i < (h + 1) * 8 / A::n_scales; i += A::n_run) {
                vi run[NC][R];

                multiply_run(w, g, i, run);

                each([&](int c, int r) LANES_LAMBDA {
#ifdef SUMS_OF_16_BITS
                    const vi term = MM(madd_epi16)(run[c][r], A::is_wide ? w[r].scale[h] : splat32(0x00010001));
#else
                    const vi term = A::is_wide ? mul32(run[c][r], w[r].scale[h]) : run[c][r];
#endif
                    scaled[c][r] = in_order(add32(scaled[c][r], term));
                });
            }

            if (!A::is_wide) {
                each([&](int c, int r) LANES_LAMBDA {
                    const vf res = mul(to_floats(scaled[c][r]), w[r].d[h]);

                    totals[c][r] = fma(A::has_mins ? fma(w[r].m[h], splat(y[c][g].sum[h]), res) : res, splat(y[c][g].d),
                                       totals[c][r]);
                });
            }
        }
    }

    LANES_INLINE void start_block() {
        each([&](int c, int r) LANES_LAMBDA {
            scaled[c][r] = splat32(0);
            mins[c][r]   = splat(0.0f);
        });
    }

    LANES_INLINE void add_mins(const row_group * w, int g) {
        LANES_UNROLL
        for (int h = 0; h < A::n_scales * A::has_mins; ++h) {
            each([&](int c, int r) LANES_LAMBDA { mins[c][r] = fma(w[r].m[h], splat(y[c][g].sum[h]), mins[c][r]); });
        }
    }

    LANES_INLINE void end_block(const vf * d, const vf * dmin) {
        each([&](int c, int r) LANES_LAMBDA {
            const vf res = mul(to_floats(scaled[c][r]), d[r]);

            totals[c][r] = fma(A::has_mins ? fma(mins[c][r], dmin[r], res) : res, splat(y[c]->d), totals[c][r]);
        });
    }
};

} // namespace ggml::cpu::same_bits
