// the ops of ggml-replay-fused.h. a context on the CPU does not use them: they serve an RPC server, and as the reference
// for other devices

#include "replay.h"

#include "ggml-impl.h"
#include "ggml-replay-fused.h"
#include "vec.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

static float sigmoid(float x) {
    return 1.0f / (1.0f + expf(-x));
}

static void rms_norm(int n, float * x, float eps, float scale) {
    float sum;

    ggml_vec_dot_f32(n, &sum, 0, x, 0, x, 0, 1);
    ggml_vec_scale_f32(n, x, scale / sqrtf(sum / n + eps));
}

// a span has its columns of the ring to itself, so it can write them once it has read them
static void convolve(const ggml_replay_front_args & a, int64_t seq, int span) {
    constexpr int n_past = GGML_REPLAY_TAPS - 1;

    const int c0 = span * a.n_span;
    const int n  = std::min(a.n_span, a.n_channels - c0);

    const auto token = [&](int64_t t) {
        return c0 + (t < 0 ? a.ring + a.read[(seq + 1) * n_past + t] * a.s_ring : a.x + (seq * a.n_tokens + t) * a.s_x);
    };

    float weights[GGML_REPLAY_TAPS][GGML_REPLAY_MAX_SPAN];

    for (int i = 0; i < n * GGML_REPLAY_TAPS; ++i) {
        weights[i % GGML_REPLAY_TAPS][i / GGML_REPLAY_TAPS] = a.weights[c0 * GGML_REPLAY_TAPS + i];
    }

    for (int64_t t = 0; t < a.n_tokens; ++t) {
        float * y = a.dst + (seq * a.n_tokens + t) * a.n_channels + c0;

        for (int c = 0; c < n; ++c) {
            y[c] = a.has_bias ? a.bias[c0 + c] : 0.0f;
        }

        for (int j = 0; j < GGML_REPLAY_TAPS; ++j) {
            const float * x = token(t + j - n_past);

            for (int c = 0; c < n; ++c) {
                y[c] += x[c] * weights[j][c];
            }
        }

        ggml_vec_silu_f32(n, y, y);

        if (span < a.n_normed) {
            rms_norm(n, y, a.eps, a.scale);
        }
    }

    for (int i = 0; i < a.n_written; ++i) {
        memcpy(a.ring + a.write[seq * a.n_written + i] * a.s_ring + c0, token(a.n_tokens - a.n_written + i),
               n * sizeof(float));
    }
}

static void front(const ggml_replay_front_args & a, int ith, int nth) {
    const int64_t n_spans = (a.n_channels + a.n_span - 1) / a.n_span;

    for (int64_t i = ith; i < n_spans * a.n_seqs; i += nth) {
        convolve(a, i / n_spans, i % n_spans);
    }

    for (int64_t t = ith; t < a.n_tokens * a.n_seqs; t += nth) {
        for (int i = 0; i < a.n_gates; ++i) {
            const float z = a.z[t * a.s_z + i] + a.z_bias[i];
            const float A = a.n_head > 0 ? a.A[i / (a.n_gates / a.n_head)] : 0.0f;

            a.dst_gates[t * a.n_gates + i] = a.gate == GGML_REPLAY_GATE_SOFTPLUS  ? ggml_compute_softplus_f32(z) * A
                                             : a.gate == GGML_REPLAY_GATE_BOUNDED ? a.bound * sigmoid(-z * A)
                                                                                  : z;
        }

        for (int h = 0; h < a.n_head; ++h) {
            a.dst_beta[t * a.n_head + h] = sigmoid(a.beta[t * a.s_beta + h]);
        }
    }
}

static void back(const ggml_replay_back_args & a, int ith, int nth) {
    const int64_t n_spans = a.n_embd / a.n_span;

    std::vector<float> gates(a.n_span);

    for (int64_t i = ith; i < n_spans * a.n_tokens; i += nth) {
        const int64_t t  = i / n_spans;
        const int64_t c0 = i % n_spans * a.n_span;

        const float * z = a.z + t * a.s_z + c0;

        float * y = (float *) memcpy(a.dst + i * a.n_span, a.y + i * a.n_span, a.n_span * sizeof(float));

        if (a.norm == GGML_REPLAY_NORM_SIGMOID) {
            ggml_vec_sigmoid_f32(a.n_span, gates.data(), z);
        } else {
            ggml_vec_silu_f32(a.n_span, gates.data(), z);
        }

        for (int c = 0; c < a.n_span && a.norm == GGML_REPLAY_NORM_MAMBA; ++c) {
            y[c] = gates[c] * (y[c] + a.x[t * a.s_x + c0 + c] * a.D[(c0 + c) / a.n_embd_head]);
        }

        rms_norm(a.n_span, y, a.eps, 1.0f);
        ggml_vec_mul_f32(a.n_span, y, y, a.weights + c0 % a.n_weights);

        if (a.norm != GGML_REPLAY_NORM_MAMBA) {
            ggml_vec_mul_f32(a.n_span, y, y, gates.data());
        }
    }

    for (int64_t i = ith; i < a.n_written; i += nth) {
        memcpy(a.log + (int64_t) a.write[i] * a.n_logged, a.tail + i * a.n_logged, a.n_logged * sizeof(float));
    }
}

void ggml_cpu_replay_fused(ggml_tensor * dst, int ith, int nth) {
    if (ggml_replay_get_stage(dst) == GGML_REPLAY_STAGE_FRONT) {
        front(ggml_replay_get_front_args(dst), ith, nth);
    } else {
        back(ggml_replay_get_back_args(dst), ith, nth);
    }
}
