// the kernel for quantized weights, for any number of columns
//
// a vector has 4 consecutive weights of each of W rows. it is multiplied by 4 broadcast values of a column, so the lanes
// are the rows of the result. a group of weights is unpacked once, and stays in registers while the columns pass

#include "lanes.h"
#include "product.h"

#if LANES_X86

#    include "formats.h"

#    if defined(__AVX512VNNI__) && (LANES_X86 == 512 || defined(__AVX512VL__))
#        define DPBUSD MM(dpbusd_epi32)
#    elif defined(__AVXVNNI__) && LANES_X86 == 256
#        define DPBUSD _mm256_dpbusd_avx_epi32
#    endif

namespace ggml::cpu::same_bits {

namespace {

// a group of one column. it is quantized as for vec_dot, with one scale for each block of the weights
struct col_group {
    int8_t  q[GROUP];
    int32_t init[2]; // what a sum starts from, which takes the bias of the weights out again
    float   d;
    float   sum; // of q
};

template <int N_GROUPS, int BIAS, int N_SCALES> void quantize(const float * x, void * dst, int64_t n) {
    col_group * y = (col_group *) dst;

    for (const float * end = x + n; x < end;) {
        __m256 top = _mm256_setzero_ps();

        for (int i = 0; i < N_GROUPS * GROUP; i += 8) {
            top = _mm256_max_ps(top, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(x + i)));
        }

        top = _mm256_max_ps(top, _mm256_permute2f128_ps(top, top, 1));
        top = _mm256_max_ps(top, _mm256_permute_ps(top, 0x4e));
        top = _mm256_max_ps(top, _mm256_permute_ps(top, 0xb1));

        // so that its inverse is finite
        const float amax = std::max(_mm256_cvtss_f32(top), 1e-30f);

        for (int g = 0; g < N_GROUPS; ++g, ++y, x += GROUP) {
            const auto get = [&](int i) {
                return _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x + 8 * i), _mm256_set1_ps(127.0f / amax)));
            };

            const __m256i packed =
                _mm256_packs_epi16(_mm256_packs_epi32(get(0), get(1)), _mm256_packs_epi32(get(2), get(3)));
            const __m256i q = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));

            // for each half of the group, the sums of the first and of the last 2 of the 4 values that go into a lane
            __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), q);

            sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4e));
            sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xb1));

            __m128i pairs = _mm_unpacklo_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));

            if (N_SCALES == 1) {
                pairs = _mm_add_epi16(pairs, _mm_shuffle_epi32(pairs, 0xb1));
            }

#    ifdef DPBUSD
            _mm_storel_epi64((__m128i *) y->init, _mm_madd_epi16(pairs, _mm_set1_epi16(-BIAS)));
#    else
            _mm_storel_epi64((__m128i *) y->init, _mm_mullo_epi16(pairs, _mm_set1_epi16(BIAS == 128 ? 0 : -BIAS)));
#    endif
            _mm256_storeu_si256((__m256i *) y->q, q);

            y->d   = amax / 127.0f;
            y->sum = _mm_cvtsi128_si32(_mm_madd_epi16(pairs, _mm_set1_epi16(1)));
        }
    }
}

LANES_INLINE vi broadcast(const void * x) {
    int32_t val;
    memcpy(&val, x, sizeof(val));

    return MM(set1_epi32)(val);
}

// adds the products of the weights w and 4 values of a column to the sums; u is w in a form that is unsigned
template <typename F> LANES_INLINE vi add_products(vi sum, vi w, vi u, vi q) {
#    ifdef DPBUSD
    GGML_UNUSED(w);

    sum = DPBUSD(sum, u, q);
#    else
    if (F::bias == 128) {
#        if LANES_X86 == 512
        q = _mm512_mask_sub_epi8(q, _mm512_movepi8_mask(w), _mm512_setzero_si512(), q);
#        else
        q = _mm256_sign_epi8(q, w);
#        endif
        sum = MM(add_epi32)(sum, MM(madd_epi16)(MM(maddubs_epi16)(u, q), MM(set1_epi16)(1)));
    } else {
        sum = MM(add_epi16)(sum, MM(maddubs_epi16)(u, q));
    }
#    endif
#    if defined(__GNUC__)
    // GCC would otherwise form all products first, and run out of registers
    __asm__ volatile("" : "+v"(sum));
#    endif

    return sum;
}

// a group of R*W rows
template <typename F, int R> struct weights {
    row_group w[R];

    vi u[R][GROUP / 4];

    LANES_INLINE weights(const F * readers, int g) {
        LANES_UNROLL
        for (int r = 0; r < R; ++r) {
            readers[r].get(g, w[r]);

            LANES_UNROLL
            for (int i = 0; i < GROUP / 4; ++i) {
#    ifdef DPBUSD
                u[r][i] = F::bias == 128 ? SI(xor)(w[r].q[i], MM(set1_epi8)(-128)) : w[r].q[i];
#    else
                u[r][i] = F::bias == 128 ? MM(abs_epi8)(w[r].q[i]) : w[r].q[i];
#    endif
            }
        }
    }

    // adds the group to the sums of its block, and a block that it ends to the totals
    // NC columns take turns, because each integer sum waits for the one before it
    template <int NC>
    LANES_INLINE void multiply(const column * cols, size_t offset, bool ends_block, vf (*in_block)[R],
                               vf (*totals)[R]) const {
        constexpr int n = GROUP / 4 / F::n_scales;

        const col_group * y[NC];

        LANES_UNROLL
        for (int c = 0; c < NC; ++c) {
            y[c] = (const col_group *) (cols[c].x + offset);
        }

        LANES_UNROLL
        for (int h = 0; h < F::n_scales; ++h) {
            vi sums[NC][R];

            LANES_UNROLL
            for (int k = 0; k < NC * R; ++k) {
                sums[k / R][k % R] = broadcast(y[k / R]->init + h);
            }

            LANES_UNROLL
            for (int i = h * n; i < (h + 1) * n; ++i) {
                LANES_UNROLL
                for (int c = 0; c < NC; ++c) {
                    const vi q = broadcast(y[c]->q + 4 * i);

                    LANES_UNROLL
                    for (int r = 0; r < R; ++r) {
                        sums[c][r] = add_products<F>(sums[c][r], w[r].q[i], u[r][i], q);
                    }
                }
            }

            LANES_UNROLL
            for (int k = 0; k < NC * R; ++k) {
                const int c = k / R;
                const int r = k % R;

#    ifndef DPBUSD
                sums[c][r] = F::bias == 128 ? sums[c][r] : MM(madd_epi16)(sums[c][r], MM(set1_epi16)(1));
#    endif
                const vf sum = MM(cvtepi32_ps)(sums[c][r]);

                vf res = F::n_groups == 1 ? mul(sum, w[r].d[h]) : fma(sum, w[r].d[h], in_block[c][r]);

                if (F::has_mins) {
                    res = fma(w[r].m, splat(y[c]->sum), res);
                }

                if (F::n_groups == 1) {
                    totals[c][r] = fma(res, splat(y[c]->d), totals[c][r]);
                } else {
                    in_block[c][r] = res;
                }
            }
        }

        if (F::n_groups > 1 && ends_block) {
            LANES_UNROLL
            for (int k = 0; k < NC * R; ++k) {
                totals[k / R][k % R]   = fma(in_block[k / R][k % R], splat(y[k / R]->d), totals[k / R][k % R]);
                in_block[k / R][k % R] = splat(0.0f);
            }
        }
    }
};

// R*W rows, times one column if ONE
template <typename F, int R, bool ONE>
void multiply_tile(const piece & p, const char * rows, size_t stride, const char * ahead, int64_t r0) {
    const int     n_cols   = ONE ? 1 : p.n_cols;
    const int64_t n_groups = p.weights->ne[0] / GROUP;

    // the next rows are fetched a share with each group, in two streams, which memory serves faster than one
    const size_t n_half  = R * W * ggml_row_size(p.weights->type, p.weights->ne[0]) / 2;
    const size_t n_ahead = n_half / n_groups;

    vf in_block[ONE ? 1 : PIECE_COLS][R];
    vf totals[ONE ? 1 : PIECE_COLS][R];

    for (int k = 0; k < n_cols * R; ++k) {
        in_block[k / R][k % R] = totals[k / R][k % R] = splat(0.0f);
    }

    for (int64_t ib = 0; ib < n_groups / F::n_groups; ++ib) {
        F readers[R];

        for (int r = 0; r < R; ++r) {
            readers[r].open(rows + r * W * stride, stride, ib);
        }

        const auto add_group = [&](int g) {
            prefetch(ahead, n_ahead);
            prefetch(ahead + n_half, n_ahead);

            ahead += n_ahead;

            const weights<F, R> w(readers, g);

            in_runs<ONE ? 1 : 4>(n_cols, [&](int c, auto nc) {
                w.template multiply<nc>(p.cols + c, (ib * F::n_groups + g) * sizeof(col_group), g == F::n_groups - 1,
                                        in_block + c, totals + c);
            });
        };

        if (ONE) {
            LANES_UNROLL
            for (int g = 0; g < F::n_groups; ++g) {
                add_group(g);
            }
        } else {
            for (int g = 0; g < F::n_groups; ++g) {
                add_group(g);
            }
        }
    }

    for (int c = 0; c < n_cols; ++c) {
        if (r0 + R * W <= p.r1) {
            memcpy(p.cols[c].res + r0, totals[c], sizeof(totals[c]));
        } else {
            memcpy(p.cols[c].res + r0, totals[c], (p.r1 - r0) * sizeof(float));
        }
    }
}

template <typename F, int R, bool ONE> void multiply_tiles(const piece & p) {
    const size_t stride = p.weights->nb[1];

    for (int64_t r = p.r0; r < p.r1; r += R * W) {
        const char * rows = p.matrix + r * stride;

        if (r + R * W <= p.r1) {
            multiply_tile<F, R, ONE>(p, rows, stride, r + R * W < p.r1 ? rows + R * W * stride : p.next, r);
            continue;
        }

        const size_t size = ggml_row_size(p.weights->type, p.weights->ne[0]);

        for (int64_t i = 0; i < p.r1 - r; ++i) {
            memcpy(p.scratch + i * size, rows + i * stride, size);
        }

        memset(p.scratch + (p.r1 - r) * size, 0, (r + R * W - p.r1) * size);

        multiply_tile<F, R, ONE>(p, p.scratch, size, p.next, r);
    }
}

template <typename F> kernel make_kernel() {
    return {
        quantize<F::n_groups, F::bias, F::n_scales>,
        F::n_groups * GROUP,
        F::n_groups * sizeof(col_group),
        [](const piece & p) { (p.n_cols == 1 ? multiply_tiles<F, 1, true> : multiply_tiles<F, 2, false>) (p); },
    };
}

} // namespace

kernel get_quantized_kernel(const ggml_tensor * weights, bool is_plain) {
    if (!is_plain) {
        // on x86, these two are repacked as 8 rows that are interleaved by 8 bytes
        switch (ggml_backend_buffer_get_type(weights->buffer) == ggml_backend_cpu_repack_buffer_type()
                    ? weights->type
                    : GGML_TYPE_COUNT) {
            case GGML_TYPE_Q4_0: return make_kernel<read_q4_0x8>();
            case GGML_TYPE_Q4_K: return make_kernel<read_q4_Kx8>();
            default:             return {};
        }
    }

    switch (weights->type) {
        case GGML_TYPE_Q4_0: return make_kernel<read_q45<block_q4_0, false, false>>();
        case GGML_TYPE_Q4_1: return make_kernel<read_q45<block_q4_1, false, true>>();
        case GGML_TYPE_Q5_0: return make_kernel<read_q45<block_q5_0, true, false>>();
        case GGML_TYPE_Q5_1: return make_kernel<read_q45<block_q5_1, true, true>>();
        case GGML_TYPE_Q8_0: return make_kernel<read_q8_0>();
        case GGML_TYPE_Q4_K: return make_kernel<read_q45_K<block_q4_K, false>>();
        case GGML_TYPE_Q5_K: return make_kernel<read_q45_K<block_q5_K, true>>();
        case GGML_TYPE_Q6_K: return make_kernel<read_q6_K>();
        default:             return {};
    }
}

} // namespace ggml::cpu::same_bits

#else

ggml::cpu::same_bits::kernel ggml::cpu::same_bits::get_quantized_kernel(const ggml_tensor *, bool) {
    return {};
}

#endif
