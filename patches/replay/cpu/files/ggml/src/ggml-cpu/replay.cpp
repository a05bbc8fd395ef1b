#include "replay.h"

#include "ggml-cpu-impl.h"
#include "ggml-impl.h"
#include "ggml-replay.h"
#include "ops.h"
#include "simd-mappings.h"
#include "vec.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>

// vectors of a fixed size, which can be kept in arrays
#if defined(GGML_SIMD) && !defined(__ARM_FEATURE_SVE) && !defined(__riscv_v)
#    define REPLAY_SIMD
#endif

#if defined(__GNUC__)
#    define REPLAY_UNROLL _Pragma("GCC unroll 64")
#else
#    define REPLAY_UNROLL
#endif

namespace {

constexpr int N_ROWS  = 16; // rows of a state that advance together
constexpr int N_STEPS = 16; // steps that they take at once; their k and q have to stay in L1

// n floats from x[i0] on, which need not be valid
inline void prefetch(const float * x, int64_t i0, int64_t n) {
#if defined(__GNUC__)
    for (int64_t i = i0; i < i0 + n; i += 16) {
        __builtin_prefetch((const void *) ((uintptr_t) x + i * sizeof(float)));
    }
#else
    GGML_UNUSED_VARS(x, i0, n);
#endif
}

// one token for one head; k, v, q are B, x, C in Mamba
struct step {
    const float * k;
    const float * v;
    const float * q;      // null if the output is not needed
    const float * decays; // per column, or null for `decay`

    float decay;
    float beta; // softplus(dt) in Mamba

    const float * dt;
    const float * A;

    float * out;
    float * save; // where the state after this step goes, if anywhere
};

// advances the rows [r0, r1) of the state src, which are nc floats wide; tmp has room for N_ROWS*(nc + 1)
using rows_fn = void (*)(const float * src, int64_t nc, int64_t r0, int64_t r1, const step * steps, int n_steps,
                         float * tmp);

void delta_net_rows(const float * src, int64_t nc, int64_t r0, int64_t r1, const step * steps, int n_steps,
                    float * tmp) {
    const float scale = 1.0f / sqrtf((float) nc);

    for (int64_t r = r0; r < r1; ++r) {
        memcpy(tmp, src + r * nc, nc * sizeof(float));

        for (const step * t = steps; t < steps + n_steps; ++t) {
            if (t->decays) {
                ggml_vec_mul_f32(nc, tmp, tmp, t->decays);
            } else {
                ggml_vec_scale_f32(nc, tmp, t->decay);
            }

            float sum;
            ggml_vec_dot_f32(nc, &sum, 0, tmp, 0, t->k, 0, 1);
            ggml_vec_mad_f32(nc, tmp, t->k, (t->v[r] - sum) * t->beta);

            if (t->q) {
                ggml_vec_dot_f32(nc, &sum, 0, tmp, 0, t->q, 0, 1);
                t->out[r] = sum * scale;
            }
            if (t->save) {
                memcpy(t->save + r * nc, tmp, nc * sizeof(float));
            }
        }
    }
}

// how the scalar loop of SSM_SCAN rounds depends on how the compiler vectorized it, so this calls the op itself
// with ROW_HEADS, as in Mamba-1, each row is a head with its own dt and its own row of A
template <bool ROW_HEADS>
void ssm_scan_rows(const float * src, int64_t nc, int64_t r0, int64_t r1, const step * steps, int n_steps,
                   float * tmp) {
    const auto tensor = [](const void * data, int64_t ne0, int64_t ne1 = 1) {
        ggml_tensor res = {};

        res.type  = GGML_TYPE_F32;
        res.data  = const_cast<void *>(data);
        res.nb[0] = sizeof(float);
        res.ne[0] = ne0;
        res.ne[1] = ne1;
        res.ne[2] = res.ne[3] = 1;

        return res;
    };

    ggml_compute_params params = {};
    params.nth                 = 1;

    const int32_t id = 0;

    for (; r0 < r1; r0 += N_ROWS) {
        const int64_t n = std::min<int64_t>(N_ROWS, r1 - r0);

        for (const step * t = steps; t < steps + n_steps; ++t) {
            ggml_tensor args[] = {
                tensor(t == steps ? src + r0 * nc : tmp + n, nc, n),
                tensor(t->v + r0, n),
                tensor(t->dt, 1),
                tensor(t->A, 1),
                tensor(t->k, nc),
                tensor(t->q ? t->q : t->k, nc),
                tensor(&id, 1),
            };

            if (ROW_HEADS) {
                args[0].ne[1] = 1;
                args[1]       = tensor(t->v + r0, 1, n);
                args[2]       = tensor(t->dt + r0, n);
                args[3]       = tensor(t->A + r0 * nc, nc, n);
            }

            ggml_tensor res = tensor(tmp, n + n * nc);
            ggml_set_op_params_i32(&res, 0, /*K=*/1);

            std::iota(res.src, res.src + std::size(args), args + 0);

            ggml_compute_forward_ssm_scan(&params, &res);

            if (t->q) {
                memcpy(t->out + r0, tmp, n * sizeof(float));
            }
            if (t->save) {
                memcpy(t->save + r0 * nc, tmp + n, n * nc * sizeof(float));
            }
        }
    }
}

#ifdef REPLAY_SIMD
// a row in registers, as far as there are enough of them
template <int NC> struct row {
    static constexpr int NV = NC / GGML_F32_EPR;

    GGML_F32_VEC v[NV];

    explicit row(const float * x) {
        REPLAY_UNROLL
        for (int i = 0; i < NV; ++i) {
            v[i] = GGML_F32_VEC_LOAD(x + i * GGML_F32_EPR);
        }
    }

    void store(float * x) const {
        REPLAY_UNROLL
        for (int i = 0; i < NV; ++i) {
            GGML_F32_VEC_STORE(x + i * GGML_F32_EPR, v[i]);
        }
    }

    // in the order of ggml_vec_dot_f32
    float dot(const row & y) const {
        GGML_F32_VEC sum[GGML_F32_ARR] = { GGML_F32_VEC_ZERO };

        REPLAY_UNROLL
        for (int i = 0; i < NV; ++i) {
            sum[i % GGML_F32_ARR] = GGML_F32_VEC_FMA(sum[i % GGML_F32_ARR], v[i], y.v[i]);
        }

        float res;
        GGML_F32_VEC_REDUCE(res, sum);

        return res;
    }
};

// each step of a row waits for a dot product over the row, so a block of rows in L1 takes its steps together
// a row is loaded once per step: it gets the update of the step before, then the decay and the dot product of this one
template <int NC>
void delta_net_simd(const float * src, int64_t, int64_t r0, int64_t r1, const step * steps, int n_steps, float *) {
    const float scale = 1.0f / sqrtf((float) NC);

    const int n_ahead = (NC + n_steps - 1) / n_steps;

    for (; r0 < r1; r0 += N_ROWS) {
        const int n_rows = std::min<int64_t>(N_ROWS, r1 - r0);

        alignas(64) float block[N_ROWS][NC];

        float delta[N_ROWS];

        for (int j = 0; j <= n_steps; ++j) {
            const step prev = steps[std::max(j - 1, 0)];
            const step cur  = steps[std::min(j, n_steps - 1)];

            const row<NC> k_prev(prev.k);
            const row<NC> k_cur(cur.k);

            for (int r = 0; r < n_rows; ++r) {
                row<NC> s(j == 0 ? src + (r0 + r) * NC : block[r]);

                if (j > 0) {
                    prefetch(src, (r0 + N_ROWS) * NC + ((j - 1) * N_ROWS + r) * n_ahead, n_ahead);

                    REPLAY_UNROLL
                    for (int i = 0; i < s.NV; ++i) {
                        s.v[i] = GGML_F32_VEC_FMA(s.v[i], k_prev.v[i], GGML_F32_VEC_SET1(delta[r]));
                    }

                    if (prev.q) {
                        prev.out[r0 + r] = s.dot(row<NC>(prev.q)) * scale;
                    }
                    if (prev.save) {
                        s.store(prev.save + (r0 + r) * NC);
                    }
                }

                if (j == n_steps) {
                    continue;
                }

                REPLAY_UNROLL
                for (int i = 0; i < s.NV; ++i) {
                    s.v[i] = GGML_F32_VEC_MUL(s.v[i], cur.decays ? GGML_F32_VEC_LOAD(cur.decays + i * GGML_F32_EPR)
                                                                 : GGML_F32_VEC_SET1(cur.decay));
                }

                s.store(block[r]);

                delta[r] = (cur.v[r0 + r] - s.dot(k_cur)) * cur.beta;
            }
        }
    }
}

// no step waits for a dot product, so a row stays in registers for all of them
template <int NC>
void ssm_scan_simd(const float * src, int64_t, int64_t r0, int64_t r1, const step * steps, int n_steps, float *) {
    for (int64_t r = r0; r < r1; ++r) {
        row<NC> s(src + r * NC);

        prefetch(src, (r + N_ROWS) * NC, NC);

        for (const step * t = steps; t < steps + n_steps; ++t) {
            const row<NC> B(t->k);

            const GGML_F32_VEC dA   = GGML_F32_VEC_SET1(t->decay);
            const GGML_F32_VEC x_dt = GGML_F32_VEC_SET1(t->v[r] * t->beta);

            REPLAY_UNROLL
            for (int i = 0; i < s.NV; ++i) {
                const GGML_F32_VEC ax = GGML_F32_VEC_MUL(s.v[i], dA);
                const GGML_F32_VEC ay = GGML_F32_VEC_MUL(B.v[i], x_dt);

                s.v[i] = GGML_F32_VEC_ADD(ax, ay);
            }

            if (t->q) {
                t->out[r] = s.dot(row<NC>(t->q));
            }
            if (t->save) {
                s.store(t->save + r * NC);
            }
        }
    }
}
#endif

template <bool DELTA> rows_fn get_rows_fn(int64_t nc) {
#ifdef REPLAY_SIMD
    if (nc % GGML_F32_STEP == 0) {
        switch (nc) {
            case 64:  return DELTA ? delta_net_simd<64> : ssm_scan_simd<64>;
            case 128: return DELTA ? delta_net_simd<128> : ssm_scan_simd<128>;
            case 256: return DELTA ? delta_net_simd<256> : ssm_scan_simd<256>;
        }
    }
#else
    GGML_UNUSED(nc);
#endif
    return DELTA ? delta_net_rows : ssm_scan_rows<false>;
}

template <bool DELTA> void replay(ggml_tensor * dst, int ith, int nth) {
    const ggml_tensor * states = dst->src[0];
    const ggml_tensor * log    = dst->src[1];
    const ggml_tensor * q      = dst->src[4];

    ggml_tensor * const * fields = dst->src + 5;

    const ggml_replay_layout l = ggml_replay_get_layout(dst);

    // the heads of Mamba-1 have one row each, and are run as the rows of one head
    const bool row_heads = !DELTA && l.n_decay > 1;

    GGML_ASSERT(!row_heads || (l.n_row == 1 && l.n_head_k == 1 && fields[1]->nb[1] == sizeof(float)));

    const int64_t nc     = l.n_col;
    const int64_t nr     = row_heads ? l.n_head : l.n_row;
    const int64_t n_head = row_heads ? 1 : l.n_head;
    const int64_t n_log  = l.n_logged;
    const int64_t n_plan = l.n_plan;

    int64_t log_offs[4] = { 0 };

    for (int f = 1; f < 4; ++f) {
        log_offs[f] = log_offs[f - 1] + fields[f - 1]->ne[0] * fields[f - 1]->ne[1];
    }

    // the k, q and decays of the steps, a head between two runs of steps, and a block of rows
    const int64_t n_work = (3 * N_STEPS + nr) * nc + N_ROWS * (nc + 1);

    const std::unique_ptr<float[]> buffer(new float[n_work + 16]);

    float * packed = (float *) GGML_PAD((uintptr_t) buffer.get(), 64);
    float * ahead  = packed + 3 * N_STEPS * nc;
    float * tmp    = ahead + nr * nc;

    const rows_fn run_rows = row_heads ? ssm_scan_rows<true> : get_rows_fn<DELTA>(nc);

    // rows are independent, so even one head is split between threads
    const int64_t n_rows = nr * n_head * l.n_seqs;
    const int64_t dr     = GGML_PAD((n_rows + nth - 1) / nth, N_ROWS);
    const int64_t ir1    = std::min(n_rows, dr * (ith + 1));

    for (int64_t ir = dr * ith; ir < ir1; ir += nr - ir % nr) {
        const int64_t h  = ir / nr % n_head;
        const int64_t i3 = ir / nr / n_head;
        const int64_t hk = DELTA ? h % q->ne[1] : h / (n_head / q->ne[1]);

        const int32_t * log_rows = (const int32_t *) dst->src[2]->data + i3 * n_log;
        const int32_t * plan     = (const int32_t *) dst->src[3]->data + i3 * n_plan;

        const auto token = [&](const ggml_tensor * t, int64_t i1, int64_t i) {
            return (float *) ((char *) t->data + i1 * t->nb[1] + (i - n_log) * t->nb[2] + i3 * t->nb[3]);
        };

        const auto field = [&](int f, int64_t i1, int64_t i) -> const float * {
            return i >= n_log ? token(fields[f], i1, i)
                              : (float *) log->data + log_rows[i] * log->ne[0] + log_offs[f] + i1 * fields[f]->ne[0];
        };

        const auto state = [&](int32_t row) {
            return row < 0 ? nullptr : (float *) states->data + row * states->ne[0] + h * nr * nc;
        };

        step steps[N_STEPS];

        int n_steps = 0;

        const float * src = nullptr;

        // runs the steps so far; the next ones start from `next`
        const auto flush = [&](const float * next) {
            if (n_steps > 0) {
                run_rows(src, nc, ir % nr, std::min(nr, ir % nr + ir1 - ir), steps, n_steps, tmp);
            }

            src     = next;
            n_steps = 0;
        };

        for (int64_t ip = 0, i = 0, i_end = 0; ip < n_plan; ip += 3) {
            i_end += plan[ip];

            while (i < std::min(i_end, n_log) && log_rows[i] == log->ne[1] - 1) {
                i++;
            }

            // a pass that goes on where the last one ended does not read the state again
            if (i < i_end && (n_steps == 0 || steps[n_steps - 1].save != state(plan[ip + 1]))) {
                flush(state(plan[ip + 1]));
            }

            for (; i < i_end; ++i) {
                if (n_steps == N_STEPS) {
                    float *& save = steps[n_steps - 1].save;

                    save = save ? save : ahead;
                    flush(save);
                }

                float * p = packed + 3 * n_steps * nc;
                step &  t = steps[n_steps++] = {};

                t.k = (const float *) memcpy(p, field(0, hk, i), nc * sizeof(float));
                t.v = field(1, h, i);

                // this head's v, and the next head's k
                prefetch(t.v, 0, nr);
                prefetch(field(0, hk, i), nc, nc);

                if (i >= n_log) {
                    t.q   = (const float *) memcpy(p + nc, token(q, hk, i), nc * sizeof(float));
                    t.out = (float *) dst->data + ((i3 * l.n_tokens + i - n_log) * n_head + h) * nr;
                }

                if (DELTA) {
                    const float * g = field(2, h, i);

                    t.beta  = *field(3, h, i);
                    t.decay = expf(*g);

                    if (fields[2]->ne[0] > 1) {
                        t.decays = p + 2 * nc;
                        std::transform(g, g + nc, p + 2 * nc, [](float x) { return expf(x); });
                    }
                } else {
                    t.dt    = field(2, 0, i) + h;
                    t.A     = (const float *) dst->src[8]->data + h;
                    t.beta  = ggml_compute_softplus_f32(*t.dt);
                    t.decay = expf(t.beta * (*t.A));
                }

                if (i + 1 == i_end) {
                    t.save = state(plan[ip + 2]);
                }
            }
        }

        flush(nullptr);
    }
}

// the last tokens as rows for the log, after the outputs
void write_tail(ggml_tensor * dst, int ith, int nth) {
    const ggml_replay_layout l = ggml_replay_get_layout(dst);

    for (int64_t ir = ith; ir < l.n_tail * l.n_seqs; ir += nth) {
        float * out = (float *) dst->data + ggml_nelements(dst->src[6]) + ir * dst->src[1]->ne[0];

        for (int f = 0; f < (l.is_delta ? 4 : 3); ++f) {
            const ggml_tensor * t = dst->src[5 + f];

            const char * x =
                (const char *) t->data + (l.n_tokens - l.n_tail + ir % l.n_tail) * t->nb[2] + ir / l.n_tail * t->nb[3];

            const int64_t n = t->nb[1] == t->ne[0] * sizeof(float) ? t->ne[1] : 1; // heads that can be copied at once

            for (int64_t h = 0; h < t->ne[1]; h += n, out += n * t->ne[0]) {
                memcpy(out, x + h * t->nb[1], n * t->ne[0] * sizeof(float));
            }
        }
    }
}

} // namespace

void ggml_cpu_replay(ggml_tensor * dst, int ith, int nth) {
    (ggml_replay_get_type(dst) == GGML_REPLAY_DELTA_NET ? replay<true> : replay<false>) (dst, ith, nth);

    write_tail(dst, ith, nth);
}
