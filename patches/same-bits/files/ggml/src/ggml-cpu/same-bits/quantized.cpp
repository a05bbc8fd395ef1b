// the kernel for quantized weights
//
// a reader unpacks up to 8 groups of some rows into a tile, which stays in the cache while the columns pass. a single
// column takes each group as it comes. both add through sums.h, so they agree to the bit

#include "lanes.h"
#include "product.h"

#if LANES_X86 || (LANES_NEON && defined(__ARM_FEATURE_DOTPROD))

#    include "formats-grid.h"
#    include "ggml-cpu.h"

namespace ggml::cpu::same_bits {

namespace {

constexpr int R     = 2;              // vectors of rows in a tile
constexpr int R_ONE = W == 4 ? 2 : 1; // and for a single column

static_assert(R * W == TILE_ROWS && R_ONE * W == TILE_ROWS_ONE);

struct tile {
    row_group groups[8][R];

    vf d[R];
    vf dmin[R];
};

// the rows of a tile, and those that the thread will read next
struct source {
    const char * rows;
    size_t       stride;
    const char * ahead;
};

// a block of NR*W rows
template <typename F, typename L, int NR, bool PAIRED> struct block_reader {
    L at[NR];
    F readers[NR];

    LANES_INLINE block_reader(const source & src, int64_t ib, int r0 = 0) {
        LANES_UNROLL
        for (int r = 0; r < NR; ++r) {
            at[r].open(src.rows, src.stride, (r0 + r) * W, ib * sizeof(typename F::block));
            readers[r].open(at[r]);
        }
    }

    LANES_INLINE void get(int g, row_group * w) {
        LANES_UNROLL
        for (int r = 0; r < NR; ++r) {
            readers[r].get(at[r], g, w[r]);

            settle<typename F::math, PAIRED>(w[r]);
        }
    }

    LANES_INLINE void get_factors(vf * d, vf * dmin) const {
        LANES_UNROLL
        for (int r = 0; r < NR; ++r) {
            d[r]    = readers[r].d;
            dmin[r] = F::math::has_mins ? readers[r].dmin : d[r];
        }
    }
};

// A token reads each weight once. Zen 4 and later can fetch such bytes without pushing others out of their caches.
// Intel's cores would fetch them into L1 alone, which is too small for the distance.
bool can_fetch_once() {
#    if defined(__GNUC__) && LANES_X86 == 512
    return __builtin_cpu_is("amd");
#    else
    return false;
#    endif
}

// group g's share of SIZE bytes
template <size_t SIZE, int N_GROUPS> LANES_INLINE void prefetch_share(const char * x, int g, bool once = false) {
    constexpr int n_lines = (SIZE + 63) / 64;

    const char * start = x + g * n_lines / N_GROUPS * 64;
    const size_t n     = ((g + 1) * n_lines / N_GROUPS - g * n_lines / N_GROUPS) * 64;

    once ? prefetch<true>(start, n) : prefetch(start, n);
}

template <typename F, typename L>
void multiply_one(const source & src, int64_t n_blocks, const column * col, int, vf * totals) {
    using A = typename F::math;

    constexpr size_t n_ahead = R_ONE * W * sizeof(typename F::block);

    const bool once = can_fetch_once();

    sums<A, 1, R_ONE, false> s;

    std::fill_n(s.totals[0], R_ONE, splat(0.0f));

    for (int64_t ib = 0; ib < n_blocks; ++ib) {
        block_reader<F, L, R_ONE, false> block(src, ib);

        s.y[0] = (const col_group *) col->x + ib * F::n_groups;
        s.start_block();

        LANES_UNROLL
        for (int g = 0; g < F::n_groups; ++g) {
            prefetch_share<n_ahead, F::n_groups>(src.ahead + ib * n_ahead, g, once);

            row_group w[R_ONE];

            block.get(g, w);
            s.add(w, g);

            if (A::is_wide) {
                s.add_mins(w, g);
            }
        }

        if constexpr (A::is_wide) {
            vf d[R_ONE];
            vf dmin[R_ONE];

            block.get_factors(d, dmin);
            s.end_block(d, dmin);
        }
    }

    std::copy_n(s.totals[0], R_ONE, totals);
}

// adds the groups of a tile, which start at group g0 of the rows. n_ahead bytes are fetched with each
template <typename A>
LANES_APART void add_tile(const tile & t, int64_t g0, int n_groups, const column * cols, int n_cols, vf * totals,
                          const char * ahead, size_t n_ahead) {
    in_runs<4>(n_cols, [&](int c0, auto nc) LANES_LAMBDA {
        sums<A, nc, R, HAS_PAIRS> s;

        s.start_block();
        s.each([&](int c, int r) LANES_LAMBDA {
            s.y[c]         = (const col_group *) cols[c0 + c].x + g0;
            s.totals[c][r] = totals[(c0 + c) * R + r];
        });

        for (int g = 0; g < n_groups; ++g) {
            if (c0 == 0) {
                prefetch(ahead + g * n_ahead, n_ahead);
            }

            s.add(t.groups[g], g);
        }

        if (A::is_wide) {
            for (int g = 0; g < n_groups; ++g) {
                s.add_mins(t.groups[g], g);
            }

            s.end_block(t.d, t.dmin);
        }

        s.each([&](int c, int r) LANES_LAMBDA { totals[(c0 + c) * R + r] = s.totals[c][r]; });
    });
}

template <typename F, typename L>
void multiply_many(const source & src, int64_t n_blocks, const column * cols, int n_cols, vf * totals) {
    // half of the next rows are fetched while unpacking, and half while adding
    constexpr size_t n_ahead = R * W * sizeof(typename F::block) / 2;

    std::fill_n(totals, n_cols * R, splat(0.0f));

    for (int64_t ib0 = 0; ib0 < n_blocks; ib0 += 8 / F::n_groups) {
        const int n = std::min<int64_t>(8 / F::n_groups, n_blocks - ib0);

        tile t;

        for (int r = 0; r < R; r += R_ONE) {
            for (int i = 0; i < n; ++i) {
                block_reader<F, L, R_ONE, HAS_PAIRS> block(src, ib0 + i, r);

                LANES_UNROLL
                for (int g = 0; g < F::n_groups; ++g) {
                    prefetch_share<n_ahead * R_ONE / R, F::n_groups>(
                        src.ahead + (R * ib0 + r * n + R_ONE * i) * (n_ahead / R), g);

                    block.get(g, t.groups[i * F::n_groups + g] + r);
                }

                if constexpr (F::math::is_wide) {
                    block.get_factors(t.d + r, t.dmin + r);
                }
            }
        }

        add_tile<typename F::math::shared>(t, ib0 * F::n_groups, n * F::n_groups, cols, n_cols, totals,
                                           src.ahead + (n_blocks + ib0) * n_ahead, n_ahead / F::n_groups);
    }
}

void multiply_tiles(const piece & p, int n_rows, void (*multiply)(const source &, int64_t, const column *, int, vf *)) {
    const size_t  size     = ggml_row_size(p.weights->type, p.weights->ne[0]);
    const int64_t n_blocks = size / ggml_type_size(p.weights->type);

    for (int64_t r = p.r0; r < p.r1; r += n_rows) {
        const int64_t n = std::min<int64_t>(n_rows, p.r1 - r);

        source src = { p.matrix + r * p.weights->nb[1], p.weights->nb[1], p.next };

        if (r + n < p.r1) {
            src.ahead = src.rows + n * src.stride;
        }

        if (n < n_rows) {
            for (int64_t i = 0; i < n; ++i) {
                memcpy(p.scratch + i * size, src.rows + i * src.stride, size);
            }

            memset(p.scratch + n * size, 0, (n_rows - n) * size);

            src = { p.scratch, size, p.next };
        }

        vf totals[PIECE_COLS * R];

        multiply(src, n_blocks, p.cols, p.n_cols, totals);

        for (int c = 0; c < p.n_cols; ++c) {
            int64_t i = 0;

            for (; i + W <= n; i += W) {
                store(p.cols[c].res + r + i, totals[c * R + i / W]);
            }
            if (i < n) {
                memcpy(p.cols[c].res + r + i, totals + c * R + i / W, (n - i) * sizeof(float));
            }
        }
    }
}

template <typename F, typename L = plain> kernel make_kernel() {
    constexpr int n_groups = F::math::is_wide ? 8 : 1;

    return {
        quantize<typename F::math>,
        n_groups * GROUP,
        n_groups * sizeof(col_group),
        [](const piece & p) {
            p.n_cols == 1 ? multiply_tiles(p, R_ONE * W, multiply_one<F, L>)
                          : multiply_tiles(p, R * W, multiply_many<F, L>);
        },
    };
}

using read_q4_0 = read_q45<block_q4_0, false, false>;
using read_q4_K = read_q45_K<block_q4_K, false>;
using read_q5_K = read_q45_K<block_q5_K, true>;

// the layouts are those of ggml_repack_get_optimal_repack_type
kernel get_repacked_kernel(const ggml_tensor * weights) {
#    if LANES_X86
    using usual = interleaved<8, 8>;
    using table = usual;
    using wide  = usual;
#    else
    using usual = interleaved<4, HAS_PAIRS ? 8 : 4>;
    using table = interleaved<4, 4>;
    using wide  = interleaved<8, usual::B>;
#    endif

#    if defined(__ARM_FEATURE_SVE) && defined(__ARM_FEATURE_MATMUL_INT8)
    if (weights->type == GGML_TYPE_Q4_0 && ggml_cpu_get_sve_cnt() == QK8_0 && weights->ne[1] % 8 == 0) {
        return make_kernel<read_q4_0, wide>();
    }
#    endif

    switch (weights->type) {
        case GGML_TYPE_Q4_0:   return make_kernel<read_q4_0, usual>();
        case GGML_TYPE_IQ4_NL: return make_kernel<read_iq4_nl, table>();
        case GGML_TYPE_MXFP4:  return make_kernel<read_mxfp4, table>();
        case GGML_TYPE_Q4_K:   return make_kernel<read_q4_K, wide>();
#    if LANES_NEON
        case GGML_TYPE_Q1_0: return make_kernel<read_q1_0, usual>();
        case GGML_TYPE_Q8_0: return make_kernel<read_q8_0, usual>();
        case GGML_TYPE_Q5_K: return make_kernel<read_q5_K, wide>();
        case GGML_TYPE_Q6_K: return make_kernel<read_q6_K, wide>();
#    elif defined(__AVX512F__)
        case GGML_TYPE_Q2_K: return make_kernel<read_q2_K, wide>();
#    endif
        default: return {};
    }
}

} // namespace

kernel get_quantized_kernel(const ggml_tensor * weights, bool is_plain) {
    if (!is_plain) {
        const bool is_repacked = ggml_backend_buffer_get_type(weights->buffer) == ggml_backend_cpu_repack_buffer_type();

        return is_repacked ? get_repacked_kernel(weights) : kernel{};
    }

    switch (weights->type) {
        case GGML_TYPE_Q1_0:    return make_kernel<read_q1_0>();
        case GGML_TYPE_Q2_0:    return make_kernel<read_q2_0>();
        case GGML_TYPE_Q4_0:    return make_kernel<read_q4_0>();
        case GGML_TYPE_Q4_1:    return make_kernel<read_q45<block_q4_1, false, true>>();
        case GGML_TYPE_Q5_0:    return make_kernel<read_q45<block_q5_0, true, false>>();
        case GGML_TYPE_Q5_1:    return make_kernel<read_q45<block_q5_1, true, true>>();
        case GGML_TYPE_Q8_0:    return make_kernel<read_q8_0>();
        case GGML_TYPE_Q2_K:    return make_kernel<read_q2_K>();
        case GGML_TYPE_Q3_K:    return make_kernel<read_q3_K>();
        case GGML_TYPE_Q4_K:    return make_kernel<read_q4_K>();
        case GGML_TYPE_Q5_K:    return make_kernel<read_q5_K>();
        case GGML_TYPE_Q6_K:    return make_kernel<read_q6_K>();
        case GGML_TYPE_IQ1_S:   return make_kernel<read_iq1_s>();
        case GGML_TYPE_IQ1_M:   return make_kernel<read_iq1_m>();
        case GGML_TYPE_IQ2_XXS: return make_kernel<read_iq2_xxs>();
        case GGML_TYPE_IQ2_XS:  return make_kernel<read_iq2_xs>();
        case GGML_TYPE_IQ2_S:   return make_kernel<read_iq2_s>();
        case GGML_TYPE_IQ3_XXS: return make_kernel<read_iq3_xxs>();
        case GGML_TYPE_IQ3_S:   return make_kernel<read_iq3_s>();
        case GGML_TYPE_IQ4_NL:  return make_kernel<read_iq4_nl>();
        case GGML_TYPE_IQ4_XS:  return make_kernel<read_iq4_xs>();
        case GGML_TYPE_TQ1_0:   return make_kernel<read_tq1_0>();
        case GGML_TYPE_TQ2_0:   return make_kernel<read_tq2_0>();
        case GGML_TYPE_MXFP4:   return make_kernel<read_mxfp4>();
        case GGML_TYPE_NVFP4:   return make_kernel<read_nvfp4>();
        default:                return {};
    }
}

} // namespace ggml::cpu::same_bits

#else

ggml::cpu::same_bits::kernel ggml::cpu::same_bits::get_quantized_kernel(const ggml_tensor *, bool) {
    return {};
}

#endif
