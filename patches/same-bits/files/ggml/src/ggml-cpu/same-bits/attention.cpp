// FLASH_ATTN_EXT
//
// The past is cut into spans at fixed positions. In each span, a query adds up exp(score - base)*value over its cells. The
// base is its first score, and moves to a later one only when that is too large for it. So it follows from the query's own
// scores, and not from where a tile ends. The spans are then merged from the oldest to the newest.
//
// A unit is some queries that read the same keys and values. A thread takes a unit through all spans. When there are too
// few queries for that, it takes one span of a unit at a time, and the spans are merged after a barrier.

#include "cells.h"
#include "ggml-cpu.h"
#include "ggml-impl.h"
#include "lanes.h"
#include "same-bits.h"
#include "spans.h"

#include <cfloat>
#include <numeric>

namespace ggml::cpu::same_bits {

namespace {

constexpr int N_QUERIES = 48; // in a unit
constexpr int N_CELLS   = 32; // in a tile

constexpr int N_VECTORS = N_REGISTERS / 8; // of a value, that are added up together
constexpr int N_SLICE   = 64;              // of a value, that a thread merges

constexpr int N_SHARED = 12; // with more queries than this for each thread, the spans are not shared out

constexpr float HEADROOM = 20.0f; // how far a score may exceed the base

constexpr ggml_fp16_t HIDDEN = 0xfc00; // -INFINITY

struct query {
    const float *       q;
    const ggml_fp16_t * mask;

    float * res;
    float   slope;
    float   sink;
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
    int64_t n_heads;   // of the queries, that share keys and values
    int64_t n_queries; // that share them
    int64_t n_groups;  // of such queries
    int64_t n_room;    // the spans whose sums can be kept. that is also enough for fewer threads

    layout(const ggml_tensor * dst, int nth) {
        const ggml_tensor * q     = dst->src[0];
        const ggml_tensor * order = dst->src[GGML_SAME_BITS_SRC_ORDER];

        n_heads   = std::gcd(q->ne[2] / dst->src[1]->ne[2], q->ne[2] / dst->src[2]->ne[2]);
        n_queries = n_heads * q->ne[1];
        n_groups  = q->ne[2] / n_heads * q->ne[3];
        n_room =
            order && nth > 1 && n_groups * n_queries <= N_SHARED * nth ? order->ne[0] / GGML_SAME_BITS_SPAN + 3 : 0;
    }
};

// the memory of one thread
struct buffers {
    int32_t * cols;   // of a span, that some query of the unit sees
    float *   floats; // the keys or the values of a tile, unless they are read as they are

    partials in_span;
    partials totals;

    buffers(const ggml_tensor * dst, arena & mem) {
        const size_t size = partial::size(dst->ne[0]);

        cols    = mem.take<int32_t>(spans::count_columns(dst));
        floats  = mem.take<float>(N_CELLS * std::max(dst->src[1]->ne[0], dst->src[2]->ne[0]));
        in_span = { mem.take<char>(N_QUERIES * size), size };
        totals  = { mem.take<char>(N_QUERIES * size), size };
    }
};

// T is the type in which keys and values are read
template <typename T> struct unit : buffers {
    const ggml_tensor * dst;

    int64_t i3;
    int64_t first; // of its queries, among those of all units

    const char *    data[2]; // of the keys and the values
    const int32_t * rows;    // of the columns, if they differ

    float scale;
    float softcap;

    query queries[N_QUERIES];
    int   n_queries;
    int   n_visible = 0;

    unit(const ggml_tensor * dst, const layout & l, const buffers & mem, int64_t index, int64_t n_units) :
        buffers(mem), dst(dst) {
        const ggml_tensor * q     = dst->src[0];
        const ggml_tensor * mask  = dst->src[3];
        const ggml_tensor * sinks = dst->src[4];

        // later tokens see more cells, so they go first
        const int64_t iu = n_units - 1 - index / l.n_groups;
        const int64_t h0 = index % l.n_groups * l.n_heads % q->ne[2];

        i3   = index % l.n_groups * l.n_heads / q->ne[2];
        rows = dst->src[5] ? (const int32_t *) dst->src[5]->data + i3 * dst->src[5]->ne[0] : nullptr;

        for (int i = 0; i < 2; ++i) {
            const ggml_tensor * t = dst->src[1 + i];

            data[i] =
                (const char *) t->data + h0 / (q->ne[2] / t->ne[2]) * t->nb[2] + i3 / (q->ne[3] / t->ne[3]) * t->nb[3];
        }

        softcap = ggml_get_op_params_f32(dst, 2);
        scale   = ggml_get_op_params_f32(dst, 0) / (softcap != 0.0f ? softcap : 1.0f);

        const float   max_bias = ggml_get_op_params_f32(dst, 1);
        const int64_t n_pow2   = max_bias > 0.0f ? (int64_t) 1 << (int) log2(q->ne[2]) : 0;

        const int64_t r0 = l.n_queries * iu / n_units;

        first     = index % l.n_groups * l.n_queries + r0;
        n_queries = l.n_queries * (iu + 1) / n_units - r0;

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

    void find_visible(int64_t span) {
        // the last query tends to see the most
        const auto is_hidden = [&](int32_t col) {
            for (int r = n_queries - 1; r >= 0; --r) {
                if (!queries[r].mask || queries[r].mask[col] != HIDDEN) {
                    return rows && rows[col] < 0;
                }
            }

            return true;
        };

        n_visible = std::remove_if(cols, spans(dst, i3).get(span, cols), is_hidden) - cols;
    }

    // which: 0 for the keys, 1 for the values. past the last cell, that one is repeated
    const char * get_cell(int which, int j) const {
        const int32_t col = cols[std::min(j, n_visible - 1)];

        return data[which] + (rows ? rows[col] : col) * dst->src[1 + which]->nb[1];
    }

    // the cells [j1, j1 + n) of the tile at j0
    void get_tile(int which, int j0, int j1, int n, const T ** res) const {
        const ggml_tensor * t = dst->src[1 + which];

        for (int j = j1; j < j1 + n; ++j) {
            res[j] = (const T *) get_cell(which, j0 + j);

            if constexpr (std::is_same_v<T, float>) {
                res[j] = widen(t->type, res[j], floats + j * t->ne[0], t->ne[0]);
            }
        }
    }

    // the dot products of all queries with a tile of keys. its values and the next keys are fetched meanwhile
    void get_dots(int j0, float (*res)[N_CELLS]) const {
        const T * keys[N_CELLS];

        const size_t key_size   = ggml_row_size(dst->src[1]->type, dst->src[1]->ne[0]);
        const size_t value_size = ggml_row_size(dst->src[2]->type, dst->src[2]->ne[0]);

        in_runs<DOT_COLS>(n_queries, [&](int r0, auto nq) {
            for (int j = 0; j < N_CELLS && j0 + j < n_visible; j += 4) {
                const float * q[nq];
                float *       out[nq];

                for (int r = 0; r < nq; ++r) {
                    q[r]   = queries[r0 + r].q;
                    out[r] = res[r0 + r] + j;
                }

                for (int i = j; r0 == 0 && i < j + 4; ++i) {
                    prefetch(get_cell(0, j0 + N_CELLS + i), key_size);
                    prefetch(get_cell(1, j0 + i), value_size);
                }

                if (r0 == 0) {
                    get_tile(0, j0, j, 4, keys);
                }

                dot_tile<nq>(keys + j, q, dst->src[1]->ne[0], out);
            }
        });
    }

    // for the queries [r0, r1) and the cells [j0, j1) of a tile
    void accumulate(const partials & acc, int r0, int r1, const float (*p)[N_CELLS], const T * const * values, int j0,
                    int j1) const {
        const int64_t width  = dst->ne[0];
        const int64_t stride = acc.stride / sizeof(float);

        in_runs<6>(r1 - r0, [&](int dr, auto nq) {
            const int r = r0 + dr;

            float sums[nq];

            for (int i = 0; i < nq; ++i) {
                sums[i] = acc[r + i].sum;
            }
            for (int j = j0; j < j1; ++j) {
                for (int i = 0; i < nq; ++i) {
                    sums[i] += p[r + i][j];
                }
            }
            for (int i = 0; i < nq; ++i) {
                acc[r + i].sum = sums[i];
            }

            in_runs<N_VECTORS>(width / W, [&](int i, auto nv) {
                add_values<decltype(nq)::value, nv, true>(acc[r].values(), stride, p + r, values, j0, j1, i * W, W);
            });

            if (const int64_t n_last = width % W) {
                add_values<nq, 1, false>(acc[r].values(), stride, p + r, values, j0, j1, width - n_last, n_last);
            }
        });
    }

    void add_tile(const partials & acc, int j0, float (*p)[N_CELLS]) const {
        const int n = std::min(N_CELLS, n_visible - j0);

        const T * values[N_CELLS];

        get_tile(1, j0, 0, n, values);

        const bool is_run = n == N_CELLS && std::adjacent_find(cols + j0, cols + j0 + n, [](int32_t a, int32_t b) {
                                                return b != a + 1;
                                            }) == cols + j0 + n;

        ggml_fp16_t gathered[N_CELLS];

        const ggml_fp16_t * bias = nullptr;

        for (int r = 0; r < n_queries; ++r) {
            const query & cur  = queries[r];
            const float & base = acc[r].base;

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

                fits &= !any_greater(s, splat(base + HEADROOM));
            }

            const auto weigh = [&]() {
                for (int j = 0; j < N_CELLS; j += W) {
                    store(p[r] + j, exp(add(load(scores + j), splat(-base))));
                }
            };

            // the cells before a new base are added here, and the rest with those of the other queries
            int n_done = 0;

            for (int j = 0; !fits && j < n; ++j) {
                if (scores[j] > base + HEADROOM) {
                    if (base > -FLT_MAX) {
                        weigh();
                        accumulate(acc, r, r + 1, p, values, n_done, j);
                    }

                    acc[r].rebase(scores[j], 0, dst->ne[0]);

                    n_done = j;
                }
            }

            weigh();
            std::fill_n(p[r], n_done, 0.0f);
        }

        accumulate(acc, 0, n_queries, p, values, 0, n);
    }

    void attend_span(int64_t span, const partials & acc) {
        const int64_t width = dst->ne[0];

        find_visible(span);

        alignas(64) float p[N_QUERIES][N_CELLS];

        for (int r = 0; r < n_queries; ++r) {
            acc[r].clear(0, width);

            std::fill_n(p[r], N_CELLS, 0.0f);
        }

        for (int j0 = 0; j0 < n_visible; j0 += N_CELLS) {
            get_dots(j0, p);
            add_tile(acc, j0, p);
        }

        // zero times a value that is not finite is not zero, so a cell of one query must not be read for another
        for (int r = 0; n_queries > 1 && r < n_queries; ++r) {
            if (std::count_if(acc[r].values(), acc[r].values() + width, [](float x) { return x != x; }) > 0) {
                unit alone = *this;

                alone.queries[0] = queries[r];
                alone.n_queries  = 1;

                alone.attend_span(span, acc.from(r));
            }
        }
    }

    void attend() {
        const int64_t width = dst->ne[0];

        for (int r = 0; r < n_queries; ++r) {
            totals[r].clear(0, width);
        }

        for (int64_t span = 0; span < spans(dst, i3).size(); ++span) {
            attend_span(span, in_span);

            for (int r = 0; r < n_queries; ++r) {
                totals[r].merge(in_span[r], 0, width);
            }
        }

        for (int r = 0; r < n_queries; ++r) {
            totals[r].finish(queries[r].sink, queries[r].res, 0, width);
        }
    }
};

partials take_shared(const ggml_tensor * dst, const layout & l, arena & mem) {
    const size_t size = partial::size(dst->ne[0]);

    return { mem.take<char>(l.n_room * l.n_groups * l.n_queries * size), size };
}

template <typename T> void attend_all(const ggml_compute_params * params, ggml_tensor * dst) {
    const int ith = params->ith;
    const int nth = params->nth;

    const layout l(dst, nth);

    arena mem = { params->wdata };

    const partials shared = take_shared(dst, l, mem);

    for (int i = 0; i < ith; ++i) {
        buffers(dst, mem);
    }

    const buffers own(dst, mem);

    GGML_ASSERT(mem.needed() <= params->wsize);

    int64_t n_spans = 0;

    for (int64_t i3 = 0; i3 < dst->ne[3]; ++i3) {
        n_spans = std::max(n_spans, spans(dst, i3).size());
    }

    // the columns that are not listed are one span, which would keep a few threads busy while the others wait
    const spans first(dst, 0);

    const bool is_even   = first.n_cols - first.n_listed <= GGML_SAME_BITS_SPAN;
    const bool is_shared = is_even && n_spans > 1 && n_spans <= l.n_room && l.n_groups % nth != 0;

    const int64_t n_parts = l.n_groups * (is_shared ? n_spans : 1);
    const int64_t n_units = std::clamp(is_shared ? nth / n_parts : (nth + n_parts - 1) / n_parts,
                                       (l.n_queries + N_QUERIES - 1) / N_QUERIES, l.n_queries);
    const int64_t n_tasks = n_parts * n_units;
    const int64_t n_all   = l.n_groups * l.n_queries;

    if (n_tasks > nth) {
        if (ith == 0) {
            ggml_threadpool_chunk_set(params->threadpool, nth);
        }

        ggml_barrier(params->threadpool);
    }

    for (int64_t i = ith; i<n_tasks; i = n_tasks> nth ? ggml_threadpool_chunk_add(params->threadpool, 1) : n_tasks) {
        unit<T> u(dst, l, own, i % (l.n_groups * n_units), n_units);

        const int64_t span = i / (l.n_groups * n_units);

        is_shared ? u.attend_span(span, shared.from(span * n_all + u.first)) : u.attend();
    }

    if (!is_shared) {
        return;
    }

    ggml_barrier(params->threadpool);

    const int64_t n_slices = (dst->ne[0] + N_SLICE - 1) / N_SLICE;

    for (int64_t i = n_all * n_slices * ith / nth; i < n_all * n_slices * (ith + 1) / nth; ++i) {
        const unit<T> u(dst, l, own, i / n_slices, l.n_queries);

        const int64_t i0 = i % n_slices * N_SLICE;
        const int64_t i1 = std::min(dst->ne[0], i0 + N_SLICE);

        own.totals[0].clear(i0, i1);

        for (int64_t span = 0; span < n_spans; ++span) {
            own.totals[0].merge(shared[span * n_all + u.first], i0, i1);
        }

        own.totals[0].finish(u.queries[0].sink, u.queries[0].res, i0, i1);
    }
}

} // namespace

size_t attention_work_size(const ggml_tensor * dst, int n_threads) {
    arena mem;

    take_shared(dst, layout(dst, n_threads), mem);

    for (int i = 0; i < n_threads; ++i) {
        buffers(dst, mem);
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
