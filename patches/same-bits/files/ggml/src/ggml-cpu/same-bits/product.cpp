// MUL_MAT and MUL_MAT_ID: sorts the columns by their matrix, and hands pieces of the result to a kernel

#include "product.h"

#include "ggml-cpu.h"
#include "lanes.h"
#include "same-bits.h"
#include "traits.h"

#include <numeric>

namespace ggml::cpu::same_bits {

namespace {

template <typename T, typename COL = float> void multiply_floats(const piece & p) {
    constexpr int n_rows = 32;

    const size_t stride = p.weights->nb[1];

    // a few rows stay in the cache while all columns pass
    for (int64_t r0 = p.r0; r0 < p.r1; r0 += n_rows) {
        in_runs<DOT_COLS>(p.n_cols, [&](int c0, auto nc) {
            for (int64_t r = r0; r < std::min(p.r1, r0 + n_rows); r += 4) {
                const T *   rows[4];
                const COL * cols[nc];
                float *     res[nc];

                float last[nc][4];

                for (int i = 0; i < 4; ++i) {
                    rows[i] = (const T *) (p.matrix + std::min(r + i, p.r1 - 1) * stride);
                }
                for (int c = 0; c < nc; ++c) {
                    cols[c] = (const COL *) p.cols[c0 + c].x;
                    res[c]  = r + 4 <= p.r1 ? p.cols[c0 + c].res + r : last[c];
                }

                dot_tile<nc>(rows, cols, p.weights->ne[0], res,
                             c0 > 0         ? nullptr
                             : r + 4 < p.r1 ? p.matrix + (r + 4) * stride
                                            : p.next);

                for (int c = 0; r + 4 > p.r1 && c < nc; ++c) {
                    std::copy_n(last[c], p.r1 - r, p.cols[c0 + c].res + r);
                }
            }
        });
    }
}

// any type, with one call for each value
void multiply_by_vec_dot(const piece & p) {
    const ggml_vec_dot_t vec_dot = ggml_get_type_traits_cpu(p.weights->type)->vec_dot;

    for (int64_t r0 = p.r0; r0 < p.r1; r0 += 16) {
        for (const column * col = p.cols; col < p.cols + p.n_cols; ++col) {
            for (int64_t r = r0; r < std::min(p.r1, r0 + 16); ++r) {
                vec_dot(p.weights->ne[0], col->res + r, 0, p.matrix + r * p.weights->nb[1], 0, col->x, 0, 1);
            }
        }
    }
}

// an extra buffer type keeps its weights in a layout of its own
bool is_plain(const ggml_tensor * weights) {
    return !weights->buffer || ggml_backend_buffer_is_host(weights->buffer);
}

// for columns of F32
kernel get_tuned_kernel(const ggml_tensor * weights) {
    if ((LANES_X86 || LANES_NEON) && is_plain(weights)) {
        const ggml_from_float_t to_bf16 =
            std::is_same_v<bf16_column, float> ? nullptr : ggml_get_type_traits_cpu(GGML_TYPE_BF16)->from_float;

        switch (weights->type) {
            case GGML_TYPE_F32:  return { nullptr, 1, 0, multiply_floats<float> };
            case GGML_TYPE_F16:  return { nullptr, 1, 0, multiply_floats<ggml_fp16_t> };
            case GGML_TYPE_BF16: return { to_bf16, 1, sizeof(bf16_column), multiply_floats<ggml_bf16_t, bf16_column> };
            // stock has nothing faster
            case GGML_TYPE_F8_E4M3: return { nullptr, 1, 0, multiply_by_vec_dot };
            default:                break;
        }
    }

    return get_quantized_kernel(weights, is_plain(weights));
}

kernel get_kernel(const ggml_tensor * weights, ggml_type type_cols) {
    if (const kernel res = get_tuned_kernel(weights);
        (res.multiply && type_cols == GGML_TYPE_F32) || !is_plain(weights)) {
        return res;
    }

    const ggml_type type = ggml_get_type_traits_cpu(weights->type)->vec_dot_type;

    kernel res = { nullptr, ggml_blck_size(type), ggml_type_size(type), multiply_by_vec_dot };

    if (type_cols == GGML_TYPE_F32 && type != GGML_TYPE_F32) {
        res.prepare = ggml_get_type_traits_cpu(type)->from_float;
    } else if (type_cols == GGML_TYPE_F16 && type == GGML_TYPE_F32) {
        res.prepare = [](const float * x, void * y, int64_t n) {
            ggml_cpu_fp16_to_fp32((const ggml_fp16_t *) x, (float *) y, n);
        };
    } else if (type_cols == GGML_TYPE_BF16 && type == GGML_TYPE_F32) {
        res.prepare = [](const float * x, void * y, int64_t n) {
            ggml_cpu_bf16_to_fp32((const ggml_bf16_t *) x, (float *) y, n);
        };
    } else {
        GGML_ASSERT(type_cols == type);
    }

    return res;
}

char * get_row(const ggml_tensor * t, int64_t i1, int64_t i2, int64_t i3) {
    return (char *) t->data + i1 * t->nb[1] + i2 * t->nb[2] + i3 * t->nb[3];
}

// only the buffer type can read these weights, so it gets one token at a time
void product_by_token(ggml_compute_params * params, ggml_tensor * dst) {
    const bool has_ids = dst->op == GGML_OP_MUL_MAT_ID;

    ggml_tensor res = *dst;
    ggml_tensor col = *dst->src[1];
    ggml_tensor ids = *dst->src[has_ids ? 2 : 1];

    res.src[1] = &col;
    res.src[2] = has_ids ? &ids : nullptr;

    // the dimensions that the weights lack count tokens too
    const bool is_matrix = ggml_is_matrix(dst->src[0]);

    const int64_t n[4] = { 1, has_ids ? 1 : dst->ne[1], has_ids || is_matrix ? dst->ne[2] : 1,
                           is_matrix ? dst->ne[3] : 1 };

    for (int d = 1; d < 4; ++d) {
        res.ne[d] /= n[d];
        col.ne[d] /= n[d];
    }

    ids.ne[1] = 1;

    for (int64_t i = 0; i < n[1] * n[2] * n[3]; ++i) {
        res.data = get_row(dst, i % n[1], i / n[1] % n[2], i / n[1] / n[2]);
        col.data = get_row(dst->src[1], i % n[1], i / n[1] % n[2], i / n[1] / n[2]);
        ids.data = has_ids ? get_row(dst->src[2], i, 0, 0) : nullptr;

        GGML_ASSERT(ggml_cpu_extra_compute_forward(params, &res));

        ggml_barrier(params->threadpool);
    }
}

// up to PIECE_COLS columns that have the same matrix
struct job {
    const char *   matrix;
    const column * cols;
    int            n_cols;
};

struct work {
    const ggml_tensor * dst;
    const ggml_tensor * weights;
    const ggml_tensor * src1;

    const kernel  k;
    const int64_t n_matrices;
    const size_t  col_size;
    const size_t  scratch_size;

    int64_t * n_jobs;
    int64_t * ends;
    job *     jobs;
    column *  cols;
    char *    prepared;
    char *    scratch;

    work(const ggml_tensor * dst, int n_threads, arena & mem) :
        dst(dst),
        weights(dst->src[0]),
        src1(dst->src[1]),
        k(get_kernel(weights, src1->type)),
        n_matrices(weights->ne[2] * weights->ne[3]),
        // an odd number of cache lines, so that the columns do not compete for one set of the cache
        col_size(k.prepare ? GGML_PAD(src1->ne[0] / k.block * k.block_size, 64) | 64 : 0),
        scratch_size(ggml_is_quantized(weights->type) ? TILE_ROWS * ggml_row_size(weights->type, weights->ne[0]) : 0) {
        n_jobs   = mem.take<int64_t>(1);
        ends     = mem.take<int64_t>(n_matrices + 1);
        jobs     = mem.take<job>(n_matrices + ggml_nrows(dst) / PIECE_COLS);
        cols     = mem.take<column>(ggml_nrows(dst));
        prepared = mem.take<char>(ggml_nrows(src1) * col_size);
        scratch  = mem.take<char>(n_threads * scratch_size);
    }

    void prepare(int ith, int nth) const {
        const int64_t n_blocks = src1->ne[0] / k.block;
        const int64_t n_all    = n_blocks * ggml_nrows(src1);

        for (int64_t i = n_all * ith / nth, n; i < n_all * (ith + 1) / nth; i += n) {
            const int64_t c  = i / n_blocks;
            const int64_t ib = i % n_blocks;

            const char * x =
                get_row(src1, c % src1->ne[1], c / src1->ne[1] % src1->ne[2], c / src1->ne[1] / src1->ne[2]);

            n = std::min(n_blocks - ib, n_all * (ith + 1) / nth - i);

            k.prepare((const float *) (x + ib * k.block * src1->nb[0]), prepared + c * col_size + ib * k.block_size,
                      n * k.block);
        }
    }

    // calls f(matrix, column) for each column of the result; the matrix of an expert that is skipped is -1
    template <typename F> void for_each_result(const F & f) const {
        const ggml_tensor * ids = dst->op == GGML_OP_MUL_MAT_ID ? dst->src[2] : nullptr;

        for (int64_t i3 = 0; i3 < dst->ne[3]; ++i3) {
            for (int64_t i2 = 0; i2 < dst->ne[2]; ++i2) {
                const int64_t shared =
                    ids ? 0 : i2 / (dst->ne[2] / weights->ne[2]) + i3 / (dst->ne[3] / weights->ne[3]) * weights->ne[2];

                for (int64_t i1 = 0; i1 < dst->ne[1]; ++i1) {
                    const int64_t j1 = src1->ne[1] == dst->ne[1] ? i1 : i1 % src1->ne[1];

                    const char * x = k.prepare ? prepared + ((i3 * src1->ne[2] + i2) * src1->ne[1] + j1) * col_size
                                               : get_row(src1, j1, i2, i3);

                    f(ids ? *(const int32_t *) (get_row(ids, i2, 0, 0) + i1 * ids->nb[0]) : shared,
                      column{ x, (float *) get_row(dst, i1, i2, i3) });
                }
            }
        }
    }

    void make_jobs() const {
        std::fill_n(ends, n_matrices + 1, 0);

        for_each_result([&](int64_t m, const column & col) {
            GGML_ASSERT(m >= -1 && m < n_matrices);

            if (m < 0) {
                std::fill_n(col.res, dst->ne[0], 0.0f);
            } else {
                ends[m + 1]++;
            }
        });

        std::partial_sum(ends, ends + n_matrices, ends);

        for_each_result([&](int64_t m, const column & col) {
            if (m >= 0) {
                cols[ends[m]++] = col;
            }
        });

        *n_jobs = 0;

        for (int64_t m = 0, c = 0; m < n_matrices; ++m) {
            while (c < ends[m]) {
                const int64_t n_left = ends[m] - c;
                const int64_t n      = std::min(n_left, GGML_PAD(n_left / ((n_left + PIECE_COLS - 1) / PIECE_COLS), 4));

                jobs[(*n_jobs)++] = { get_row(weights, 0, m % weights->ne[2], m / weights->ne[2]), cols + c, (int) n };

                c += n;
            }
        }
    }

    // into how many pieces each job is cut. more let the threads end together, but they all claim them from one counter
    int64_t count_chunks(int64_t n_cols, int nth) const {
        constexpr int64_t n_least = 128 * 1024; // bytes in a piece of one column. 4 more columns cost as much again

        const int64_t cost   = weights->nb[2] * (3 * *n_jobs + n_cols) / 4;
        const int64_t wanted = nth * std::clamp<int64_t>(cost / (nth * n_least), 1, 32);

        // a few pieces have to be a multiple of the threads
        const int64_t even = std::lcm<int64_t>(nth, *n_jobs);

        return (std::min((wanted + even - 1) / even * even, std::max<int64_t>(wanted, 8 * nth)) + *n_jobs - 1) /
               *n_jobs;
    }

    void multiply(const ggml_compute_params * params) const {
        if (*n_jobs == 0) {
            return;
        }

        const int64_t n_cols  = ends[n_matrices - 1];
        const int64_t n_rows  = n_cols == *n_jobs ? TILE_ROWS_ONE : TILE_ROWS;
        const int64_t n_tiles = (weights->ne[1] + n_rows - 1) / n_rows;

        // with NUMA, a thread keeps to its rows
        const bool is_fixed = ggml_is_numa();

        const int64_t n_chunks = is_fixed ? params->nth : std::min(n_tiles, count_chunks(n_cols, params->nth));
        const int64_t n_pieces = n_chunks * (*n_jobs);

        // the jobs vary fastest, so that threads read the same weights at the same time
        const auto get_piece = [&](int64_t i) {
            const job &   j     = jobs[is_fixed ? i / n_chunks : i % *n_jobs];
            const int64_t chunk = is_fixed ? i % n_chunks : i / *n_jobs;

            const int64_t r0 = n_tiles * chunk / n_chunks * n_rows;
            const int64_t r1 = std::min(weights->ne[1], n_tiles * (chunk + 1) / n_chunks * n_rows);

            return piece{ weights, j.matrix, r0, r1, j.cols, j.n_cols, nullptr, scratch + params->ith * scratch_size };
        };

        // a piece is claimed one ahead, so that the kernel can fetch its weights
        for (int64_t i = params->ith, i_next = i + params->nth; i < n_pieces;) {
            piece cur = get_piece(i);

            const piece next = i_next < n_pieces ? get_piece(i_next) : cur;

            cur.next = next.matrix + next.r0 * weights->nb[1];

            // nothing has fetched the start of the first piece
            if (i == params->ith) {
                prefetch(cur.matrix + cur.r0 * weights->nb[1], std::min<size_t>(W * weights->nb[1], 16384));
            }

            k.multiply(cur);

            i      = i_next;
            i_next = is_fixed || i >= n_pieces || n_pieces <= 2 * params->nth
                         ? i + params->nth
                         : ggml_threadpool_chunk_add(params->threadpool, 1);
        }
    }
};

} // namespace

size_t product_work_size(const ggml_tensor * dst, int n_threads) {
    arena mem;

    return work(dst, n_threads, mem).k.multiply ? mem.needed() : 0;
}

void product(ggml_compute_params * params, ggml_tensor * dst) {
    arena mem = { params->wdata };

    const work w(dst, params->nth, mem);

    if (!w.k.multiply) {
        product_by_token(params, dst);
        return;
    }

    GGML_ASSERT(mem.needed() <= params->wsize);
    GGML_ASSERT(w.weights->nb[0] == ggml_type_size(w.weights->type) && w.src1->nb[0] == ggml_type_size(w.src1->type));

    if (params->ith == 0) {
        w.make_jobs();

        ggml_threadpool_chunk_set(params->threadpool, 2 * params->nth);
    }

    if (w.k.prepare) {
        w.prepare(params->ith, params->nth);
    }

    ggml_barrier(params->threadpool);

    w.multiply(params);
}

} // namespace ggml::cpu::same_bits

bool ggml_cpu_same_bits_is_tuned(const ggml_tensor * weights) {
    return ggml::cpu::same_bits::get_tuned_kernel(weights).multiply != nullptr;
}
