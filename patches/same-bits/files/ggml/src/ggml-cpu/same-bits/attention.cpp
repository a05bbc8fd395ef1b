// FLASH_ATTN_EXT
//
// A query adds up exp(score - base)*value over its cells. The base is its first score, and moves to a later one only when
// that is too large for it. So it follows from the query's own scores, and not from where a tile ends.
//
// A unit is some queries that read the same keys and values. When there are fewer units than threads, the threads of a
// unit first share out its cells, for the scores, and then the width of its values.

#include "ggml-cpu.h"
#include "ggml-impl.h"
#include "lanes.h"
#include "same-bits.h"

#include <cfloat>
#include <numeric>

namespace ggml::cpu::same_bits {

namespace {

constexpr int N_QUERIES = 48; // in a unit
constexpr int N_CELLS   = 32; // in a tile

constexpr int N_VECTORS = W == 16 ? 4 : 2; // of a value, that are added up together
constexpr int N_SLICE   = 32;              // the least of a value that a thread takes

constexpr int64_t N_CELLS_SHARED = 512; // with fewer, a barrier costs more than sharing a unit saves

constexpr float HEADROOM = 20.0f; // how far a score may exceed the base

constexpr ggml_fp16_t HIDDEN = 0xfc00; // -INFINITY

struct query {
    const float *       q;
    const ggml_fp16_t * mask;

    float * res;
    float   slope;
    float   sink;
    float   base;
    float   sum;
};

// acc[r] += p[r][j]*values[j] for the cells [j0, j1), at NV vectors from i0, of which the last may have only n_last values
template <int NQ, int NV, bool WHOLE, typename T>
LANES_INLINE void add_values(float * acc, int64_t stride, const float (*p)[N_CELLS], const T * const * values, int j0,
                             int j1, int64_t i0, int64_t n_last) {
    vf sums[NQ][NV];

    LANES_UNROLL
    for (int i = 0; i < NQ * NV; ++i) {
        sums[i / NV][i % NV] = load(acc + i / NV * stride + i0 + i % NV * W);
    }

    for (int j = j0; j < j1; ++j) {
        vf v[NV];

        LANES_UNROLL
        for (int i = 0; i < NV; ++i) {
            v[i] = WHOLE ? load(values[j] + i0 + i * W) : load_part(values[j] + i0, n_last);
        }

        LANES_UNROLL
        for (int i = 0; i < NQ * NV; ++i) {
            sums[i / NV][i % NV] = fma(v[i % NV], splat(p[i / NV][j]), sums[i / NV][i % NV]);
        }
    }

    LANES_UNROLL
    for (int i = 0; i < NQ * NV; ++i) {
        store(acc + i / NV * stride + i0 + i % NV * W, sums[i / NV][i % NV]);
    }
}

struct layout {
    int64_t n_cols;
    int64_t n_heads;   // of the queries, that share keys and values
    int64_t n_queries; // that share them
    int64_t n_units;   // for those queries
    int64_t n_groups;  // of such queries
    int     n_parts;   // threads for each unit

    layout(const ggml_tensor * dst, int nth) {
        const ggml_tensor * q = dst->src[0];

        n_cols    = dst->src[5] ? dst->src[5]->ne[0] : dst->src[1]->ne[1];
        n_heads   = std::gcd(q->ne[2] / dst->src[1]->ne[2], q->ne[2] / dst->src[2]->ne[2]);
        n_queries = n_heads * q->ne[1];
        n_groups  = q->ne[2] / n_heads * q->ne[3];
        n_units   = std::max((n_queries + N_QUERIES - 1) / N_QUERIES,
                             std::min((nth + n_groups - 1) / n_groups, n_queries / (n_cols < N_CELLS_SHARED ? 1 : 12)));
        n_parts   = n_cols < N_CELLS_SHARED ? 1 : std::max<int64_t>(1, nth / (n_groups * n_units));
    }
};

// the memory of one thread
struct buffers {
    ggml_fp16_t * seen;   // not 0 for a column that some query of the unit sees
    int32_t *     cols;   // those columns, in order
    float *       acc;    // [N_QUERIES][acc_stride]
    float *       floats; // the keys and values of a tile, unless they are F16

    int64_t acc_stride;

    buffers(const ggml_tensor * dst, const layout & l, arena & mem) : acc_stride(GGML_PAD(dst->ne[0], W)) {
        seen   = mem.take<ggml_fp16_t>(l.n_cols);
        cols   = mem.take<int32_t>(l.n_cols);
        acc    = mem.take<float>(N_QUERIES * acc_stride);
        floats = mem.take<float>(N_CELLS * (dst->src[1]->ne[0] + dst->src[2]->ne[0]));
    }
};

// T is the type in which keys and values are read
template <typename T> struct unit : buffers {
    const ggml_tensor * dst;
    const layout &      l;

    int64_t i3;

    const char *    data[2]; // of the keys and the values
    const int32_t * rows;    // of the columns, if they differ

    float scale;
    float softcap;

    query queries[N_QUERIES];
    int   n_queries;
    int   n_visible = 0;

    unit(const ggml_tensor * dst, const layout & l, const buffers & mem, int64_t index) : buffers(mem), dst(dst), l(l) {
        const ggml_tensor * q     = dst->src[0];
        const ggml_tensor * mask  = dst->src[3];
        const ggml_tensor * sinks = dst->src[4];

        // later tokens see more cells, so they go first
        const int64_t iu = l.n_units - 1 - index / l.n_groups;
        const int64_t h0 = index % l.n_groups * l.n_heads % q->ne[2];

        i3   = index % l.n_groups * l.n_heads / q->ne[2];
        rows = dst->src[5] ? (const int32_t *) dst->src[5]->data + i3 * l.n_cols : nullptr;

        for (int i = 0; i < 2; ++i) {
            const ggml_tensor * t = dst->src[1 + i];

            data[i] =
                (const char *) t->data + h0 / (q->ne[2] / t->ne[2]) * t->nb[2] + i3 / (q->ne[3] / t->ne[3]) * t->nb[3];
        }

        softcap = ggml_get_op_params_f32(dst, 2);
        scale   = ggml_get_op_params_f32(dst, 0) / (softcap != 0.0f ? softcap : 1.0f);

        const float   max_bias = ggml_get_op_params_f32(dst, 1);
        const int64_t n_pow2   = max_bias > 0.0f ? (int64_t) 1 << (int) log2(q->ne[2]) : 0;

        const int64_t r0 = l.n_queries * iu / l.n_units;

        n_queries = l.n_queries * (iu + 1) / l.n_units - r0;

        for (int r = 0; r < n_queries; ++r) {
            const int64_t i1 = (r0 + r) / l.n_heads;
            const int64_t h  = (r0 + r) % l.n_heads + h0;

            query & cur = queries[r];

            cur.q     = (const float *) ((const char *) q->data + i1 * q->nb[1] + h * q->nb[2] + i3 * q->nb[3]);
            cur.mask  = mask ? (const ggml_fp16_t *) ((const char *) mask->data + i1 * mask->nb[1] +
                                                     h % mask->ne[2] * mask->nb[2] + i3 % mask->ne[3] * mask->nb[3])
                             : nullptr;
            cur.res   = (float *) ((char *) dst->data + h * dst->nb[1] + i1 * dst->nb[2] + i3 * dst->nb[3]);
            cur.slope = max_bias > 0.0f ? exp2f(-max_bias / n_pow2 * (h < n_pow2 ? h + 1 : h - n_pow2 + 0.5f)) : 1.0f;
            cur.sink  = sinks ? ((const float *) sinks->data)[h] : -INFINITY;
        }
    }

    void find_visible() {
        const int64_t n = l.n_cols;

        std::fill_n(seen, n, !queries[0].mask);

        for (int r = 0; r < n_queries && queries[r].mask; ++r) {
            if (r == 0 || queries[r].mask != queries[r - 1].mask) {
                std::transform(seen, seen + n, queries[r].mask, seen,
                               [](ggml_fp16_t a, ggml_fp16_t b) { return a | (b ^ HIDDEN); });
            }
        }

        int count = 0;

        for_each_column(dst, i3, n, [&](int32_t col) {
            cols[count] = col;
            count += seen[col] && (!rows || rows[col] >= 0);
        });

        n_visible = count;
    }

    // which: 0 for the keys, 1 for the values. past the last cell, that one is repeated
    const char * get_cell(int which, int j) const {
        const int32_t col = cols[std::min(j, n_visible - 1)];

        return data[which] + (rows ? rows[col] : col) * dst->src[1 + which]->nb[1];
    }

    void get_tile(int which, int j0, const T ** res) const {
        const ggml_tensor * t = dst->src[1 + which];

        for (int j = 0; j < N_CELLS; ++j) {
            res[j] = (const T *) get_cell(which, j0 + j);

            if constexpr (std::is_same_v<T, float>) {
                if (t->type != GGML_TYPE_F32) {
                    float * y = floats + which * N_CELLS * dst->src[1]->ne[0] + j * t->ne[0];

                    ggml_get_type_traits(t->type)->to_float(res[j], y, t->ne[0]);

                    res[j] = y;
                }
            }
        }
    }

    // the dot products of all queries with a tile of keys. the values in [i0, i1) and the next keys are fetched meanwhile
    void get_dots(int j0, float * res, int64_t stride, int64_t i0, int64_t i1) const {
        const T * keys[N_CELLS];

        get_tile(0, j0, keys);

        const size_t key_size = ggml_row_size(dst->src[1]->type, dst->src[1]->ne[0]);

        in_runs<DOT_COLS>(n_queries, [&](int r0, auto nq) {
            for (int j = 0; j < N_CELLS && j0 + j < n_visible; j += 4) {
                const float * q[nq];
                float *       out[nq];

                for (int r = 0; r < nq; ++r) {
                    q[r]   = queries[r0 + r].q;
                    out[r] = res + (r0 + r) * stride + j;
                }

                for (int i = j; r0 == 0 && i < j + 4; ++i) {
                    prefetch(get_cell(0, j0 + N_CELLS + i), key_size);
                    prefetch(get_cell(1, j0 + i) + i0 * sizeof(T), (i1 - i0) * sizeof(T));
                }

                dot_tile<nq>(keys + j, q, dst->src[1]->ne[0], out);
            }
        });
    }

    // for the queries [r0, r1) and the cells [j0, j1) of a tile
    void accumulate(int r0, int r1, const float (*p)[N_CELLS], const T * const * values, int j0, int j1, int64_t i0,
                    int64_t i1) {
        in_runs<6>(r1 - r0, [&](int dr, auto nq) {
            const int r = r0 + dr;

            float sums[nq];

            for (int i = 0; i < nq; ++i) {
                sums[i] = queries[r + i].sum;
            }
            for (int j = j0; j < j1; ++j) {
                for (int i = 0; i < nq; ++i) {
                    sums[i] += p[r + i][j];
                }
            }
            for (int i = 0; i < nq; ++i) {
                queries[r + i].sum = sums[i];
            }

            in_runs<N_VECTORS>((i1 - i0) / W, [&](int i, auto nv) {
                add_values<decltype(nq)::value, nv, true>(acc + r * acc_stride, acc_stride, p + r, values, j0, j1,
                                                          i0 + i * W, W);
            });

            if (const int64_t n_last = (i1 - i0) % W) {
                add_values<nq, 1, false>(acc + r * acc_stride, acc_stride, p + r, values, j0, j1, i1 - n_last, n_last);
            }
        });
    }

    void rebase(int r, float base, int64_t i0, int64_t i1) {
        const float factor = expf(queries[r].base - base);

        for (int64_t i = i0; i < i1; ++i) {
            acc[r * acc_stride + i] *= factor;
        }

        queries[r].sum *= factor;
        queries[r].base = base;
    }

    void add_tile(int j0, float (*p)[N_CELLS], int64_t i0, int64_t i1) {
        const int n = std::min(N_CELLS, n_visible - j0);

        const T * values[N_CELLS];

        get_tile(1, j0, values);

        const bool is_run = n == N_CELLS && std::adjacent_find(cols + j0, cols + j0 + n, [](int32_t a, int32_t b) {
                                                return b != a + 1;
                                            }) == cols + j0 + n;

        ggml_fp16_t gathered[N_CELLS];

        const ggml_fp16_t * bias = nullptr;

        for (int r = 0; r < n_queries; ++r) {
            query & cur = queries[r];

            if (cur.mask && is_run) {
                bias = cur.mask + cols[j0];
            } else if (r == 0 || cur.mask != queries[r - 1].mask) {
                for (int j = 0; j < N_CELLS; ++j) {
                    gathered[j] = j >= n ? HIDDEN : cur.mask ? cur.mask[cols[j0 + j]] : 0;
                }

                bias = gathered;
            }

            for (int j = 0; softcap != 0.0f && j < n; ++j) {
                p[r][j] = tanhf(p[r][j] * scale);
            }

            float scores[N_CELLS];

            bool fits = true;

            for (int j = 0; j < N_CELLS; j += W) {
                const vf b = load(bias + j);
                const vf s =
                    if_less(b, splat(-FLT_MAX), b,
                            fma(b, splat(cur.slope), mul(load(p[r] + j), splat(softcap != 0.0f ? softcap : scale))));

                store(scores + j, s);

                fits &= !any_greater(s, splat(cur.base + HEADROOM));
            }

            const auto weigh = [&]() {
                for (int j = 0; j < N_CELLS; j += W) {
                    store(p[r] + j, exp(add(load(scores + j), splat(-cur.base))));
                }
            };

            // the cells before a new base are added here, and the rest with those of the other queries
            int n_done = 0;

            for (int j = 0; !fits && j < n; ++j) {
                if (scores[j] > cur.base + HEADROOM) {
                    if (cur.base > -FLT_MAX) {
                        weigh();
                        accumulate(r, r + 1, p, values, n_done, j, i0, i1);
                    }

                    rebase(r, scores[j], i0, i1);

                    n_done = j;
                }
            }

            weigh();
            std::fill_n(p[r], n_done, 0.0f);
        }

        accumulate(0, n_queries, p, values, 0, n, i0, i1);
    }

    // the values [i0, i1) of the results; dots has those of all visible cells, or is null
    void attend(const float * dots, int64_t i0, int64_t i1) {
        for (int r = 0; r < n_queries; ++r) {
            std::fill(acc + r * acc_stride + i0, acc + r * acc_stride + GGML_PAD(i1, W), 0.0f);

            queries[r].base = -FLT_MAX;
            queries[r].sum  = 0.0f;
        }

        alignas(64) float p[N_QUERIES][N_CELLS] = {};

        for (int j0 = 0; j0 < n_visible; j0 += N_CELLS) {
            if (!dots) {
                get_dots(j0, p[0], N_CELLS, i0, i1);
            }
            for (int r = 0; dots && r < n_queries; ++r) {
                std::copy_n(dots + r * dots_stride(l) + j0, N_CELLS, p[r]);
            }
            for (int j = 0; dots && j < N_CELLS; ++j) {
                prefetch(get_cell(1, j0 + N_CELLS + j) + i0 * sizeof(T), (i1 - i0) * sizeof(T));
            }

            add_tile(j0, p, i0, i1);
        }

        int n_nan = 0;

        for (int r = 0; r < n_queries; ++r) {
            query & cur = queries[r];

            if (cur.sink > cur.base) {
                rebase(r, cur.sink, i0, i1);
            }

            const float sum    = cur.sum + expf(cur.sink - cur.base);
            const float factor = sum == 0.0f ? 0.0f : 1.0f / sum;

            for (int64_t i = i0; i < i1; ++i) {
                cur.res[i] = acc[r * acc_stride + i] * factor;

                n_nan += cur.res[i] != cur.res[i];
            }
        }

        // zero times a value that is not finite is not zero, so a cell of one query must not be read for another
        for (int r = 0; n_nan > 0 && n_queries > 1 && r < n_queries; ++r) {
            unit alone = *this;

            alone.queries[0] = queries[r];
            alone.n_queries  = 1;

            alone.find_visible();
            alone.attend(nullptr, i0, i1);
        }
    }

    static int64_t dots_stride(const layout & l) { return GGML_PAD(l.n_cols, N_CELLS); }
};

// the floats that the threads of all units share; also enough for fewer threads
size_t count_shared(const layout & l, int nth) {
    return l.n_groups * l.n_queries <= N_QUERIES * (nth / 2) ? l.n_groups * l.n_queries * unit<float>::dots_stride(l)
                                                             : 0;
}

template <typename T> void attend_all(const ggml_compute_params * params, ggml_tensor * dst) {
    const layout l(dst, params->nth);

    arena mem = { params->wdata };

    float * shared = mem.take<float>(count_shared(l, params->nth));

    for (int i = 0; i < params->ith; ++i) {
        buffers(dst, l, mem);
    }

    const buffers own(dst, l, mem);

    GGML_ASSERT(mem.needed() <= params->wsize);

    const int64_t n_all = l.n_groups * l.n_units;
    const int64_t width = dst->ne[0];

    if (l.n_parts == 1) {
        if (params->ith == 0) {
            ggml_threadpool_chunk_set(params->threadpool, params->nth);
        }

        ggml_barrier(params->threadpool);

        for (int64_t i = params->ith; i < n_all; i = ggml_threadpool_chunk_add(params->threadpool, 1)) {
            unit<T> u(dst, l, own, i);

            u.find_visible();
            u.attend(nullptr, 0, width);
        }

        return;
    }

    const int64_t index = params->ith / l.n_parts;
    const int64_t part  = params->ith % l.n_parts;

    if (index >= n_all) {
        ggml_barrier(params->threadpool);
        return;
    }

    unit<T> u(dst, l, own, index);

    u.find_visible();

    float * dots =
        shared + (index % l.n_groups * l.n_queries + l.n_queries * (l.n_units - 1 - index / l.n_groups) / l.n_units) *
                     u.dots_stride(l);

    const int64_t n_tiles = (u.n_visible + N_CELLS - 1) / N_CELLS;

    for (int64_t i = n_tiles * part / l.n_parts; i < n_tiles * (part + 1) / l.n_parts; ++i) {
        u.get_dots(i * N_CELLS, dots + i * N_CELLS, u.dots_stride(l), 0, 0);
    }

    ggml_barrier(params->threadpool);

    const int64_t n_slices = (width + N_SLICE - 1) / N_SLICE;

    const int64_t i0 = n_slices * part / l.n_parts * N_SLICE;
    const int64_t i1 = std::min(width, n_slices * (part + 1) / l.n_parts * N_SLICE);

    if (i0 < i1) {
        u.attend(dots, i0, i1);
    }
}

} // namespace

size_t attention_work_size(const ggml_tensor * dst, int n_threads) {
    const layout l(dst, n_threads);

    arena mem;

    mem.take<float>(count_shared(l, n_threads));

    for (int i = 0; i < n_threads; ++i) {
        buffers(dst, l, mem);
    }

    return mem.needed();
}

void attention(const ggml_compute_params * params, ggml_tensor * dst) {
    GGML_ASSERT(dst->src[0]->type == GGML_TYPE_F32);

    for (int i = 0; i < 3; ++i) {
        GGML_ASSERT(dst->src[i]->nb[0] == ggml_type_size(dst->src[i]->type));
    }

    (dst->src[1]->type == GGML_TYPE_F16 && dst->src[2]->type == GGML_TYPE_F16 ? attend_all<ggml_fp16_t>
                                                                              : attend_all<float>) (params, dst);
}

} // namespace ggml::cpu::same_bits
