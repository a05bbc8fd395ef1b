// the ops of ggml-replay-fused.h. a thread has 4 neighbouring values, as in norm.cu, so the norms round as they do there

#include "replay.cuh"

#include "ggml-replay-fused.h"
#include "unary.cuh"

static constexpr int FRONT_TOKENS = 8; // in a block
static constexpr int BACK_COPIES  = 8; // values of the log that a thread writes
static constexpr int BACK_THREADS = 1024;

static __device__ __forceinline__ float replay_sigmoid(float x) {
    return 1.0f / (1.0f + expf(-x));
}

static __device__ __forceinline__ float replay_squares(const float (&x)[4]) {
    return x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3];
}

// gate or beta i, for n tokens
static __device__ __forceinline__ void replay_front_gates(const ggml_replay_front_args & a, int i, int64_t token,
                                                          int n) {
    const bool is_beta = i >= a.n_gates;

    i -= is_beta ? a.n_gates : 0;

    if (is_beta && i >= a.n_head) {
        return;
    }

    float z[FRONT_TOKENS];

#pragma unroll
    for (int t = 0; t < FRONT_TOKENS; ++t) {
        z[t] = t >= n    ? 0.0f
               : is_beta ? a.beta[(token + t) * a.s_beta + i]
                         : a.z[(token + t) * a.s_z + i] + a.z_bias[i];
    }

    const float A = !is_beta && a.n_head > 0 ? a.A[i / (a.n_gates / a.n_head)] : 0.0f;

#pragma unroll
    for (int t = 0; t < FRONT_TOKENS; ++t) {
        if (t < n && is_beta) {
            a.dst_beta[(token + t) * a.n_head + i] = replay_sigmoid(z[t]);
        } else if (t < n) {
            a.dst_gates[(token + t) * a.n_gates + i] =
                a.gate == GGML_REPLAY_GATE_SOFTPLUS  ? (z[t] > 20.0f ? z[t] : log1pf(expf(z[t]))) * A
                : a.gate == GGML_REPLAY_GATE_BOUNDED ? a.bound * replay_sigmoid(-(z[t] * A))
                                                     : z[t];
        }
    }
}

// a block is one warp. it has a span of channels, or after the last of those some gates
static __global__ void __launch_bounds__(WARP_SIZE)
    replay_front_f32(const ggml_replay_front_args a, const int n_spans) {
    constexpr int N_PAST = GGML_REPLAY_TAPS - 1;

    static_assert(FRONT_TOKENS >= N_PAST && 4 * WARP_SIZE >= GGML_REPLAY_MAX_SPAN, "a block is too small");

    const int span = blockIdx.x;
    const int t0   = blockIdx.y * FRONT_TOKENS;
    const int seq  = blockIdx.z;
    const int n    = min(FRONT_TOKENS, a.n_tokens - t0);

    const int64_t first = int64_t(seq) * a.n_tokens;

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    if (span >= n_spans) {
        replay_front_gates(a, (span - n_spans) * WARP_SIZE + threadIdx.x, first + t0, n);
        return;
    }

    const int c = span * a.n_span + 4 * threadIdx.x;

    // the other threads only add zeros to the norms
    const bool is_real = 4 * int(threadIdx.x) < a.n_span && c < a.n_channels;

    float x[N_PAST + FRONT_TOKENS][4] = {};
    float w[4][GGML_REPLAY_TAPS]      = {};
    float b[4]                        = {};

    if (is_real) {
#pragma unroll
        for (int i = 0; i < N_PAST + FRONT_TOKENS; ++i) {
            const int t = t0 + i - N_PAST;

            if (i < N_PAST + n) {
                const float * from = t < 0 ? a.ring + a.read[seq * N_PAST + i] * a.s_ring : a.x + (first + t) * a.s_x;
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    x[i][j] = from[c + j];
                }
            }
        }

#pragma unroll
        for (int j = 0; j < 4; ++j) {
#pragma unroll
            for (int i = 0; i < GGML_REPLAY_TAPS; ++i) {
                w[j][i] = a.weights[(c + j) * GGML_REPLAY_TAPS + i];
            }

            b[j] = a.has_bias ? a.bias[c + j] : 0.0f;
        }
    }

#pragma unroll
    for (int t = 0; t < FRONT_TOKENS; ++t) {
        if (t >= n) {
            break;
        }

        __align__(16) float y[4];

#pragma unroll
        for (int j = 0; j < 4; ++j) {
            float sum = 0.0f;
#pragma unroll
            for (int i = 0; i < GGML_REPLAY_TAPS; ++i) {
                sum += x[t + i][j] * w[j][i];
            }

            y[j] = ggml_cuda_op_silu_single(sum + b[j]);
        }

        if (span < a.n_normed) {
            const float scale = rsqrtf(warp_reduce_sum(replay_squares(y)) / a.n_span + a.eps);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                y[j] = scale * y[j] * a.scale;
            }
        }

        if (is_real) {
            ggml_cuda_memcpy_1<16>(a.dst + (first + t0 + t) * a.n_channels + c, y);
        }
    }

    // no other thread reads these columns of the ring, and this one has done so
    if (t0 > 0 || !is_real) {
        return;
    }

    for (int i0 = 0; i0 < a.n_written; i0 += FRONT_TOKENS) {
        int rows[FRONT_TOKENS];

#pragma unroll
        for (int i = 0; i < FRONT_TOKENS; ++i) {
            const int k = min(i0 + i, a.n_written - 1);

            rows[i] = a.write[seq * a.n_written + k];
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                x[i][j] = a.x[(first + a.n_tokens - a.n_written + k) * a.s_x + c + j];
            }
        }

#pragma unroll
        for (int i = 0; i < FRONT_TOKENS; ++i) {
#pragma unroll
            for (int j = 0; j < 4 && i0 + i < a.n_written; ++j) {
                a.ring[rows[i] * a.s_ring + c + j] = x[i][j];
            }
        }
    }
}

// a block has a span of a token, or after the last of those a part of the rows for the log
static __global__ void __launch_bounds__(BACK_THREADS)
    replay_back_f32(const ggml_replay_back_args a, const int n_spans) {
    __shared__ float sums[WARP_SIZE];

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    if (int(blockIdx.x) >= n_spans) {
        const int e0 = (blockIdx.x - n_spans) * blockDim.x * BACK_COPIES + threadIdx.x;

        float x[BACK_COPIES];
        int   rows[BACK_COPIES];

#pragma unroll
        for (int u = 0; u < BACK_COPIES; ++u) {
            const int e = min(e0 + u * int(blockDim.x), a.n_written * a.n_logged - 1);

            x[u]    = a.tail[e];
            rows[u] = a.write[e / a.n_logged];
        }

#pragma unroll
        for (int u = 0; u < BACK_COPIES; ++u) {
            const int e = e0 + u * blockDim.x;

            if (e < a.n_written * a.n_logged) {
                a.log[int64_t(rows[u]) * a.n_logged + e % a.n_logged] = x[u];
            }
        }

        return;
    }

    const int64_t token = blockIdx.x / (a.n_embd / a.n_span);
    const int     c0    = blockIdx.x % (a.n_embd / a.n_span) * a.n_span;

    const float * z       = a.z + token * a.s_z;
    const float * weights = a.weights + c0 % a.n_weights;

    // what is normed
    const auto fetch = [&](float(&y)[4], int i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const int c = c0 + i + j;

            y[j] = a.y[token * a.n_embd + c];

            if (a.norm == GGML_REPLAY_NORM_MAMBA) {
                y[j] =
                    ggml_cuda_op_silu_single(z[c]) * (y[j] + __fmul_rn(a.x[token * a.s_x + c], a.D[c / a.n_embd_head]));
            }
        }
    };

    __align__(16) float y[4];

    float sum = 0.0f;

    for (int i = 4 * threadIdx.x; i < a.n_span; i += 4 * blockDim.x) {
        fetch(y, i);
        sum += replay_squares(y);
    }

    const float scale = rsqrtf(block_reduce<block_reduce_method::SUM>(sum, sums) / a.n_span + a.eps);

    for (int i = 4 * threadIdx.x; i < a.n_span; i += 4 * blockDim.x) {
        if (a.n_span > 4 * BACK_THREADS) {
            fetch(y, i);
        }

#pragma unroll
        for (int j = 0; j < 4; ++j) {
            y[j] = scale * y[j] * weights[i + j];

            if (a.norm != GGML_REPLAY_NORM_MAMBA) {
                y[j] *= a.norm == GGML_REPLAY_NORM_SILU ? ggml_cuda_op_silu_single(z[c0 + i + j])
                                                        : replay_sigmoid(z[c0 + i + j]);
            }
        }

        ggml_cuda_memcpy_1<16>(a.dst + token * a.n_embd + c0 + i, y);
    }
}

static int64_t replay_ceil_div(int64_t n, int64_t by) {
    return (n + by - 1) / by;
}

void ggml_cuda_op_replay_front(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_replay_front_args a = ggml_replay_get_front_args(dst);

    const int n_spans = replay_ceil_div(a.n_channels, a.n_span);

    const dim3 blocks(n_spans + replay_ceil_div(a.n_gates + a.n_head, WARP_SIZE),
                      replay_ceil_div(a.n_tokens, FRONT_TOKENS), a.n_seqs);

    ggml_cuda_kernel_launch(replay_front_f32, ggml_cuda_kernel_launch_params(blocks, dim3(WARP_SIZE), 0, ctx.stream()),
                            a, n_spans);
}

void ggml_cuda_op_replay_back(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_replay_back_args a = ggml_replay_get_back_args(dst);

    const int n_spans   = a.n_embd / a.n_span * a.n_tokens;
    const int n_threads = std::min<int>(GGML_PAD(a.n_span / 4, WARP_SIZE), BACK_THREADS);

    const dim3 blocks(n_spans + replay_ceil_div(int64_t(a.n_written) * a.n_logged, n_threads * BACK_COPIES));

    ggml_cuda_kernel_launch(replay_back_f32, ggml_cuda_kernel_launch_params(blocks, dim3(n_threads), 0, ctx.stream()),
                            a, n_spans);
}
