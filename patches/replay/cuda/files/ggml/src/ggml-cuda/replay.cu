// ggml_replay
//
// a block has ROWS rows of one head's state in registers, with LANES threads for each. it takes the steps of its sequence
// in runs: a few threads look up where the inputs of a run lie, all fetch them into shared memory, and then no step waits
// for global memory
//
// the expressions and the order of the sums are those of gated_delta_net.cu and ssm-scan.cu, so replay rounds as they do
// where a sum has two products, fmaf says which of them nvcc leaves unrounded there

#include "replay.cuh"

#include "gated-delta-net-mma.cuh"
#include "ggml-replay-fused.h"
#include "ssm-scan.cuh"

static constexpr int REPLAY_LANES   = 8;
static constexpr int REPLAY_ROWS    = 16;
static constexpr int REPLAY_THREADS = REPLAY_LANES * REPLAY_ROWS;
static constexpr int REPLAY_PASSES  = 3;

enum replay_kind {
    REPLAY_DELTA,
    REPLAY_KDA, // a decay for each column
    REPLAY_MAMBA2,
    REPLAY_MAMBA1, // a decay for each value. its heads have one row each, and are run as the rows of one head
};

struct replay_args {
    ggml_replay_layout l;

    float *         states;
    const float *   log;
    const int32_t * rows;
    const int32_t * plan;
    const float *   in[5];
    float *         dst;

    // where the inputs 1 to 4 start in a row of the log, and its width
    int offs[5];

    int   n_block_rows; // of the head that a block sees
    float scale;

    // a launch can take only some of the steps. the first pass then goes on from carry_in, or breaks off into carry_out
    int i_begin;
    int i_end;

    const float * carry_in;
    float *       carry_out;
};

struct replay_step {
    const float * q; // null if the output is not needed
    const float * k;
    const float * v;
    const float * g;
    const float * beta;

    float * out;

    int load;  // the state to start from, or -1
    int store; // the state to write afterwards, or -1
};

// a head of input F, n values wide, at step i
template <int F>
static __device__ __forceinline__ const float * replay_input(const replay_args & a, int seq, int i, int head, int n) {
    const int n_logged = a.l.n_logged;

    if (i >= n_logged) {
        return a.in[F] + int64_t(head) * a.l.nb[F][1] + int64_t(i - n_logged) * a.l.nb[F][2] +
               int64_t(seq) * a.l.nb[F][3];
    }

    return a.log + int64_t(a.rows[seq * n_logged + i]) * a.offs[4] + a.offs[F > 0 ? F - 1 : 0] + head * n;
}

// all threads of a sequence share out its rows for the log
static __device__ __forceinline__ void replay_write_tail(const replay_args & a, int seq) {
    const ggml_replay_layout & l = a.l;

    const int width = a.offs[4];
    const int n_g   = l.is_delta ? l.n_decay : l.n_head;

    float * dst = a.dst + int64_t(l.n_seqs) * l.n_tokens * l.n_head * l.n_row + int64_t(seq) * l.n_tail * width;

    for (int e = (blockIdx.y * gridDim.x + blockIdx.x) * REPLAY_THREADS + threadIdx.x; e < int(l.n_tail) * width;
         e += gridDim.x * gridDim.y * REPLAY_THREADS) {
        const int i = l.n_logged + l.n_tokens - l.n_tail + e / width;
        const int c = e % width;

        dst[e] = c < a.offs[1]   ? replay_input<1>(a, seq, i, c / l.n_col, 0)[c % l.n_col]
                 : c < a.offs[2] ? replay_input<2>(a, seq, i, (c - a.offs[1]) / l.n_row, 0)[(c - a.offs[1]) % l.n_row]
                 : c < a.offs[3] ? replay_input<3>(a, seq, i, (c - a.offs[2]) / n_g, 0)[(c - a.offs[2]) % n_g]
                                 : replay_input<4>(a, seq, i, c - a.offs[3], 0)[0];
    }
}

// a row that is narrower than COLS is filled up with zeros
template <int COLS, replay_kind KIND>
static __global__ void __launch_bounds__(REPLAY_THREADS,
                                         COLS <= 128 && (KIND == REPLAY_DELTA || KIND == REPLAY_MAMBA2) ? 3 : 1)
    replay_f32(const replay_args a) {
    constexpr bool IS_DELTA = KIND == REPLAY_DELTA || KIND == REPLAY_KDA;

    constexpr int LANES = REPLAY_LANES;
    constexpr int ROWS  = REPLAY_ROWS;
    constexpr int STEPS = COLS > 128 ? 8 : 16;
    constexpr int NV    = COLS / LANES;                  // lane l has the columns l, l + LANES, ...
    constexpr int NF    = STEPS * COLS / REPLAY_THREADS; // columns that a thread fetches in a run
    constexpr int NR    = STEPS * ROWS / REPLAY_THREADS; // and rows

    // the 4 more put the lanes into different banks
    __shared__ __align__(16) float ks[STEPS][LANES][NV + 4];
    __shared__ __align__(16) float qs[STEPS][LANES][NV + 4];
    __shared__ __align__(16) float ds[KIND == REPLAY_KDA ? STEPS : 1][LANES][NV + 4];

    __shared__ float vs[STEPS][ROWS]; // v, or x times the step size
    __shared__ float gs[STEPS][ROWS]; // the decay, or in Mamba-1 the step size
    __shared__ float bs[STEPS][ROWS];

    __shared__ replay_step steps[STEPS];
    __shared__ int         padded[REPLAY_PASSES];

    const ggml_replay_layout & l = a.l;

    const int tid  = threadIdx.x;
    const int lane = tid % LANES;
    const int head = blockIdx.y;
    const int seq  = blockIdx.z;

    const int n_col    = l.n_col;
    const int n_logged = l.n_logged;
    const int head_k   = IS_DELTA ? head % l.n_head_k : head / (l.n_head / l.n_head_k);

    // a thread past the last row takes its inputs, but has no state
    const bool is_real = int(blockIdx.x) * ROWS + tid / LANES < a.n_block_rows;

    const int row       = min(int(blockIdx.x) * ROWS + tid / LANES, a.n_block_rows - 1);
    const int row_fetch = min(int(blockIdx.x) * ROWS + tid % ROWS, a.n_block_rows - 1);

    const int64_t n_rows  = int64_t(l.n_row) * l.n_head;
    const int64_t s_state = n_rows * n_col;
    const int64_t i_state = (int64_t(head) * a.n_block_rows + row) * n_col;

    if (tid < REPLAY_PASSES) {
        padded[tid] = 0;
    }

    ggml_cuda_pdl_sync();

    const int32_t * plan = a.plan + seq * l.n_plan;

    const int end0 = plan[0];
    const int end1 = end0 + (l.n_plan > 3 ? plan[3] : 0);
    const int end2 = end1 + (l.n_plan > 6 ? plan[6] : 0);

    __syncthreads();

    for (int i = tid; i < n_logged; i += REPLAY_THREADS) {
        if (a.rows[seq * n_logged + i] == int(l.pad_row)) {
            atomicMax(&padded[(i >= end0) + (i >= end1)], i + 1);
        }
    }

    __syncthreads();

    // the first step of each pass that does something
    const int first0 = padded[0];
    const int first1 = max(padded[1], end0);
    const int first2 = max(padded[2], end1);

    // the steps of this launch are numbered from 0. only the first pass is ever shared with another
    const int begin0 = max(first0, a.i_begin);
    const int n0     = min(end0, a.i_end) - begin0;
    const int n1     = a.carry_out ? n0 : n0 + end1 - first1;
    const int n2     = a.carry_out ? n0 : n1 + end2 - first2;

    float s[NV];

    const auto load = [&](const float * state) {
#pragma unroll
        for (int r = 0; r < NV; ++r) {
            s[r] = is_real && r * LANES + lane < n_col ? state[i_state + r * LANES + lane] : 0.0f;
        }
    };

    const auto store = [&](float * state) {
#pragma unroll
        for (int r = 0; r < NV; ++r) {
            if (is_real && r * LANES + lane < n_col) {
                state[i_state + r * LANES + lane] = s[r];
            }
        }
    };

    const auto read = [&](float(&x)[NV], const float * from) {
#pragma unroll
        for (int r = 0; r < NV; r += 4) {
            ggml_cuda_memcpy_1<16>(x + r, from + r);
        }
    };

    // the state that s is equal to where a pass starts
    int held = plan[first0 < end0 ? 1 : first1 < end1 ? 4 : 7];

    load(a.carry_in ? a.carry_in + seq * s_state : a.states + held * s_state);

    [[maybe_unused]] float A[KIND == REPLAY_MAMBA1 ? NV : 1];

    if constexpr (KIND == REPLAY_MAMBA1) {
#pragma unroll
        for (int r = 0; r < NV; ++r) {
            A[r] = r * LANES + lane < n_col ? a.in[4][int64_t(row) * l.nb[4][1] + r * LANES + lane] : 0.0f;
        }
    } else if constexpr (KIND == REPLAY_MAMBA2) {
        A[0] = a.in[4][int64_t(head) * l.nb[4][1]];
    }

    for (int j0 = 0; j0 < n2; j0 += STEPS) {
        const int n = min(STEPS, n2 - j0);

        if (j0 > 0) {
            __syncthreads();
        }

        if (tid < n) {
            const int j     = j0 + tid;
            const int p     = (j >= n0) + (j >= n1);
            const int first = p == 0 ? first0 : p == 1 ? first1 : first2;
            const int end   = p == 0 ? end0 : p == 1 ? end1 : end2;
            const int i     = p == 0 ? begin0 + j : p == 1 ? first1 + j - n0 : first2 + j - n1;

            replay_step step;

            step.q = i >= n_logged ? replay_input<0>(a, seq, i, head_k, 0) : nullptr;
            step.k = replay_input<1>(a, seq, i, head_k, n_col);
            step.v = replay_input<2>(a, seq, i, head, l.n_row);
            step.g = IS_DELTA ? replay_input<3>(a, seq, i, head, l.n_decay) : replay_input<3>(a, seq, i, 0, 0) + head;
            step.beta  = IS_DELTA ? replay_input<4>(a, seq, i, head, 1) : nullptr;
            step.out   = i >= n_logged
                             ? a.dst + (int64_t(seq) * l.n_tokens + i - n_logged) * n_rows + head * a.n_block_rows
                             : nullptr;
            step.load  = i == first ? plan[3 * p + 1] : -1;
            step.store = i + 1 == end ? plan[3 * p + 2] : -1;

            steps[tid] = step;
        }

        __syncthreads();

        // all loads come before the first store, so that they wait together
        float k_in[NF];
        float q_in[NF];
        float d_in[NF];
        float v_in[NR];
        float g_in[NR];
        float b_in[NR];

#pragma unroll
        for (int u = 0; u < NF; ++u) {
            const int t = (u * REPLAY_THREADS + tid) / COLS;
            const int c = (u * REPLAY_THREADS + tid) % COLS;

            const bool is_used = t < n && c < n_col;

            k_in[u] = is_used ? steps[t].k[c] : 0.0f;
            q_in[u] = is_used && steps[t].q ? steps[t].q[c] : 0.0f;
            d_in[u] = is_used && KIND == REPLAY_KDA ? steps[t].g[c] : 0.0f;
        }

#pragma unroll
        for (int u = 0; u < NR; ++u) {
            const int t = (u * REPLAY_THREADS + tid) / ROWS;

            v_in[u] = t < n ? steps[t].v[row_fetch] : 0.0f;
            g_in[u] = t < n && KIND != REPLAY_KDA ? steps[t].g[KIND == REPLAY_MAMBA1 ? row_fetch : 0] : 0.0f;
            b_in[u] = t < n && IS_DELTA ? steps[t].beta[0] : 0.0f;
        }

#pragma unroll
        for (int u = 0; u < NF; ++u) {
            const int t = (u * REPLAY_THREADS + tid) / COLS;
            const int c = (u * REPLAY_THREADS + tid) % COLS;

            if (t < n) {
                ks[t][c % LANES][c / LANES] = k_in[u];
                qs[t][c % LANES][c / LANES] = q_in[u];

                if constexpr (KIND == REPLAY_KDA) {
                    ds[t][c % LANES][c / LANES] = expf(d_in[u]);
                }
            }
        }

#pragma unroll
        for (int u = 0; u < NR; ++u) {
            const int t = (u * REPLAY_THREADS + tid) / ROWS;

            if constexpr (IS_DELTA) {
                vs[t][tid % ROWS] = v_in[u];
                gs[t][tid % ROWS] = expf(g_in[u]);
                bs[t][tid % ROWS] = b_in[u];
            } else {
                const float dt = g_in[u] <= 20.0f ? log1pf(expf(g_in[u])) : g_in[u];

                vs[t][tid % ROWS] = v_in[u] * dt;
                gs[t][tid % ROWS] = KIND == REPLAY_MAMBA1 ? dt : expf(dt * A[0]);
            }
        }

        __syncthreads();

        for (int t = 0; t < n; ++t) {
            if (steps[t].load >= 0 && steps[t].load != held) {
                load(a.states + steps[t].load * s_state);
            }

            const float v = vs[t][tid / LANES];
            const float g = gs[t][tid / LANES];

            __align__(16) float x[NV];

            read(x, ks[t][lane]);

            if constexpr (KIND == REPLAY_DELTA) {
                float sum = 0.0f;
#pragma unroll
                for (int r = 0; r < NV; ++r) {
                    sum += s[r] * x[r];
                }

                const float delta = (v - g * warp_reduce_sum<LANES>(sum)) * bs[t][tid / LANES];
#pragma unroll
                for (int r = 0; r < NV; ++r) {
                    s[r] = fmaf(g, s[r], x[r] * delta);
                }
            } else if constexpr (KIND == REPLAY_KDA) {
                __align__(16) float d[NV];

                read(d, ds[t][lane]);

                float sum = 0.0f;
#pragma unroll
                for (int r = 0; r < NV; ++r) {
                    sum += d[r] * s[r] * x[r];
                }

                const float delta = (v - warp_reduce_sum<LANES>(sum)) * bs[t][tid / LANES];
#pragma unroll
                for (int r = 0; r < NV; ++r) {
                    s[r] = fmaf(d[r], s[r], x[r] * delta);
                }
            } else {
#pragma unroll
                for (int r = 0; r < NV; ++r) {
                    s[r] =
                        fmaf(x[r], v, s[r] * (KIND == REPLAY_MAMBA1 ? expf(g * A[KIND == REPLAY_MAMBA1 ? r : 0]) : g));
                }
            }

            if (steps[t].out) {
                read(x, qs[t][lane]);

                // ssm-scan.cu gives a row to a whole warp, so a lane here keeps apart the sums of four of those
                constexpr int N_SUMS = IS_DELTA ? 1 : 4;

                float sums[4] = {};
#pragma unroll
                for (int r = 0; r < NV; ++r) {
                    sums[r % N_SUMS] += s[r] * x[r];
                }

                const float sum =
                    warp_reduce_sum<LANES>(IS_DELTA ? sums[0] : (sums[0] + sums[2]) + (sums[1] + sums[3]));

                if (is_real && lane == 0) {
                    steps[t].out[row] = IS_DELTA ? sum * a.scale : sum;
                }
            }

            held = steps[t].store;

            if (held >= 0) {
                store(a.states + held * s_state);
            }
        }
    }

    ggml_cuda_pdl_lc();

    if (a.carry_out) {
        store(a.carry_out + seq * s_state);
    } else {
        replay_write_tail(a, seq);
    }
}

static replay_kind replay_get_kind(const ggml_replay_layout & l) {
    return l.is_delta ? (l.n_decay > 1 ? REPLAY_KDA : REPLAY_DELTA) : (l.n_decay > 1 ? REPLAY_MAMBA1 : REPLAY_MAMBA2);
}

template <int COLS> static void replay_launch(const replay_args & a, cudaStream_t stream) {
    void (*const kernels[])(replay_args) = {
        replay_f32<COLS, REPLAY_DELTA>,
        replay_f32<COLS, REPLAY_KDA>,
        replay_f32<COLS, REPLAY_MAMBA2>,
        replay_f32<COLS, REPLAY_MAMBA1>,
    };

    const dim3 blocks((a.n_block_rows + REPLAY_ROWS - 1) / REPLAY_ROWS, a.l.n_row * a.l.n_head / a.n_block_rows,
                      a.l.n_seqs);

    ggml_cuda_kernel_launch(kernels[replay_get_kind(a.l)],
                            ggml_cuda_kernel_launch_params(blocks, dim3(REPLAY_THREADS), 0, stream), a);
}

static void replay_run(const replay_args & a, cudaStream_t stream) {
    static_assert(GGML_REPLAY_MAX_COLS == 256, "a kernel is missing");

    (a.l.n_col <= 32    ? replay_launch<32>
     : a.l.n_col <= 64  ? replay_launch<64>
     : a.l.n_col <= 128 ? replay_launch<128>
                        : replay_launch<256>) (a, stream);
}

// each of these runs the first n new tokens of a sequence through a chunked kernel, or returns false if there is none
using replay_chunked_fn = bool (*)(ggml_backend_cuda_context & ctx, const replay_args & a, int64_t seq, int64_t n,
                                   float * from, float * to);

static bool replay_chunked_delta(ggml_backend_cuda_context & ctx, const replay_args & a, int64_t seq, int64_t n,
                                 float * from, float * to) {
    const ggml_replay_layout & l = a.l;

    const auto input = [&](int f) { return a.in[f] + seq * l.nb[f][3]; };

    const ggml_cuda_gdn_mma_args args = {
        input(0),
        input(1),
        input(2),
        input(3),
        input(4),
        from,
        a.dst + seq * l.n_tokens * l.n_head * l.n_row,
        to,
        l.n_head,
        l.n_head_k,
        n,
        /*n_seqs =*/1,
        /*rq3 =*/1,
        l.nb[0][1],
        l.nb[0][2],
        0,
        l.nb[2][1],
        l.nb[2][2],
        0,
        l.nb[4][1],
        l.nb[4][2],
        0,
        a.scale,
        /*eligible =*/true,
    };

    return ggml_cuda_gdn_mma_launch(ctx.device, args, ctx.stream());
}

static bool replay_chunked_scan(ggml_backend_cuda_context & ctx, const replay_args & a, int64_t seq, int64_t n,
                                float * from, float * to) {
    const ggml_replay_layout & l = a.l;

    const auto tensor = [](const void * data, int64_t ne0, int64_t ne1, int64_t ne2, int64_t s1, int64_t s2) {
        ggml_tensor t = {};

        t.type = GGML_TYPE_F32;
        t.data = const_cast<void *>(data);

        t.ne[0] = ne0;
        t.nb[0] = sizeof(float);
        t.ne[1] = ne1;
        t.nb[1] = sizeof(float) * s1;
        t.ne[2] = ne2;
        t.nb[2] = sizeof(float) * s2;
        t.ne[3] = 1;
        t.nb[3] = sizeof(float) * s2 * ne2;

        return t;
    };

    const auto input = [&](int f, int64_t ne0, int64_t ne1) {
        return tensor(a.in[f] + seq * l.nb[f][3], ne0, ne1, n, ne0, l.nb[f][2]);
    };

    const int64_t n_rows = int64_t(l.n_row) * l.n_head;

    ggml_cuda_pool_alloc<int32_t> id(ctx.pool(), 1);
    CUDA_CHECK(cudaMemsetAsync(id.get(), 0, sizeof(int32_t), ctx.stream()));

    ggml_tensor srcs[] = {
        tensor(from, l.n_col, l.n_row, l.n_head, l.n_col, l.n_col * l.n_row),
        input(2, l.n_row, l.n_head),
        tensor(a.in[3] + seq * l.nb[3][3], l.n_head, n, 1, l.nb[3][2], l.nb[3][2] * n),
        tensor(a.in[4], 1, l.n_head, 1, 1, l.n_head),
        input(1, l.n_col, l.n_head_k),
        input(0, l.n_col, l.n_head_k),
        tensor(id.get(), 1, 1, 1, 1, 1),
    };

    srcs[6].type = GGML_TYPE_I32;

    // its size counts the state, which goes elsewhere
    ggml_tensor scan = tensor(a.dst + seq * l.n_tokens * n_rows, (n + l.n_col) * n_rows, 1, 1, 0, 0);

    for (int i = 0; i < 7; ++i) {
        scan.src[i] = &srcs[i];
    }

    ggml_cuda_op_ssm_scan_fused_cache(ctx, &scan, { to, 0 });

    return true;
}

// the limits are those of the kernels
static replay_chunked_fn replay_get_chunked(const ggml_replay_layout & l, int n) {
    const auto same_strides = [&](int f0, int f1) { return l.nb[f0][1] == l.nb[f1][1] && l.nb[f0][2] == l.nb[f1][2]; };

    switch (replay_get_kind(l)) {
        case REPLAY_DELTA:
            return n >= 64 && l.n_col == 128 && l.n_row == 128 && same_strides(0, 1) && same_strides(3, 4)
                       ? replay_chunked_delta
                       : nullptr;
        case REPLAY_MAMBA2:
            return n > 128 && (l.n_col == 64 || l.n_col == 96 || l.n_col == 128 || l.n_col == 256) &&
                           l.n_row % 16 == 0 && l.nb[0][1] == l.n_col && l.nb[1][1] == l.n_col &&
                           l.nb[2][1] == l.n_row && l.nb[4][1] == 1
                       ? replay_chunked_scan
                       : nullptr;
        default: return nullptr;
    }
}

bool ggml_cuda_supports_replay(const ggml_tensor * op) {
    return ggml_replay_get_stage(op) != GGML_REPLAY_STAGE_NONE ||
           (ggml_replay_get_type(op) != GGML_REPLAY_NONE && op->src[4]->ne[0] <= GGML_REPLAY_MAX_COLS);
}

void ggml_cuda_op_replay(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    if (const ggml_replay_stage stage = ggml_replay_get_stage(dst); stage != GGML_REPLAY_STAGE_NONE) {
        (stage == GGML_REPLAY_STAGE_FRONT ? ggml_cuda_op_replay_front : ggml_cuda_op_replay_back)(ctx, dst);
        return;
    }

    replay_args a = {};

    const ggml_replay_layout & l = a.l = ggml_replay_get_layout(dst);

    const bool row_heads = replay_get_kind(l) == REPLAY_MAMBA1;

    GGML_ASSERT(l.n_plan <= 3 * REPLAY_PASSES && (!row_heads || (l.n_row == 1 && l.n_head_k == 1 && l.nb[2][1] == 1)));

    a.states = (float *) dst->src[0]->data;
    a.log    = (const float *) dst->src[1]->data;
    a.rows   = (const int32_t *) dst->src[2]->data;
    a.plan   = (const int32_t *) dst->src[3]->data;
    a.dst    = (float *) dst->data;

    for (int f = 0; f < 5; ++f) {
        const ggml_tensor * t = dst->src[4 + f];

        a.in[f]   = (const float *) t->data;
        a.offs[f] = f == 0 ? 0 : a.offs[f - 1] + (f < 4 || l.is_delta ? t->ne[0] * t->ne[1] : 0);
    }

    a.n_block_rows = row_heads ? l.n_head : l.n_row;
    a.scale        = 1.0f / sqrtf((float) l.n_col);
    a.i_end        = l.n_logged + l.n_tokens;

    // most of a prompt lies inside the first pass, where no state is needed until the end:
    //
    //   [ log | new tokens                                        ]
    //   [ ours| chunked                    | ours | later passes  ]
    //
    // every window of up to 16 cuts at the same token, and so rounds alike
    const int n_chunked = int(l.n_tokens) - std::max<int>(l.n_logged, 16) - 1;

    const replay_chunked_fn chunked = replay_get_chunked(l, n_chunked);

    ggml_cuda_pool_alloc<float> carry(ctx.pool());

    if (chunked) {
        const int64_t n_state = dst->src[0]->ne[0];

        float * before = carry.alloc(2 * l.n_seqs * n_state);
        float * after  = before + l.n_seqs * n_state;

        replay_args logged = a;

        logged.i_end     = l.n_logged;
        logged.carry_out = before;

        replay_run(logged, ctx.stream());

        bool is_done = true;

        for (int64_t seq = 0; seq < l.n_seqs && is_done; ++seq) {
            is_done = chunked(ctx, a, seq, n_chunked, before + seq * n_state, after + seq * n_state);
        }

        a.i_begin  = l.n_logged + (is_done ? n_chunked : 0);
        a.carry_in = is_done ? after : before;
    }

    replay_run(a, ctx.stream());
}
