// runs the ops of replay once on a device and on the CPU, and compares them

#include "ggml-replay-fused.h"

#include "ggml-cpp.h"
#include "ggml-impl.h"

#include <array>
#include <cmath>
#include <map>
#include <mutex>
#include <random>
#include <vector>

namespace {

// two sequences of a few tokens, and then one prompt that is long enough for a chunked kernel
constexpr int N_FEW    = 3;
constexpr int N_PROMPT = 150;
constexpr int N_RING   = 10;

// of the relative L2 distance. a chunked kernel multiplies in 16 bits
constexpr double TOLERANCE        = 1e-4;
constexpr double TOLERANCE_PROMPT = 2e-2;

struct sample {
    const ggml_replay_layout & l;

    ggml_context_ptr ctx{ ggml_init(
        { 64 * ggml_tensor_overhead() + ggml_graph_overhead_custom(64, false), nullptr, true }) };

    ggml_cgraph * gf = ggml_new_graph_custom(ctx.get(), 64, false);

    std::map<ggml_tensor *, std::vector<int32_t>> indices{};
    std::map<ggml_tensor *, std::array<float, 2>> ranges{};

    // what the ops write, with its tolerance
    std::vector<std::pair<ggml_tensor *, double>> results{};

    ggml_tensor * noise(float lo, float hi, int64_t ne0, int64_t ne1 = 1, int64_t ne2 = 1, int64_t ne3 = 1) {
        return ranges.insert({ ggml_new_tensor_4d(ctx.get(), GGML_TYPE_F32, ne0, ne1, ne2, ne3), { lo, hi } })
            .first->first;
    }

    ggml_tensor * ints(int64_t ne1, const std::vector<int32_t> & values) {
        return indices.insert({ ggml_new_tensor_2d(ctx.get(), GGML_TYPE_I32, values.size() / ne1, ne1), values })
            .first->first;
    }

    void add(ggml_tensor * op, double tolerance) {
        ggml_build_forward_expand(gf, op);

        results.push_back({ op, tolerance });
        results.push_back({ op->src[0], tolerance });
    }

    void add_replay(int n_tokens, int n_seqs, const std::vector<int32_t> & rows, const std::vector<int32_t> & plan,
                    double tolerance) {
        // keys of about unit length and decays below 1 keep the states small
        const float k = sqrtf(3.0f / l.n_col);

        ggml_tensor * inputs[] = {
            noise(-k, k, l.n_col, l.n_head_k, n_tokens, n_seqs),
            noise(-k, k, l.n_col, l.n_head_k, n_tokens, n_seqs),
            noise(-1, 1, l.n_row, l.n_head, n_tokens, n_seqs),
            l.is_delta ? noise(-0.2f, 0, l.n_decay, l.n_head, n_tokens, n_seqs)
                       : noise(-3, 0, l.n_head, 1, n_tokens, n_seqs),
            l.is_delta ? noise(0, 1, 1, l.n_head, n_tokens, n_seqs) : noise(-1, -0.1f, l.n_decay, l.n_head),
        };

        ggml_tensor * states = noise(-k, k, l.n_col * l.n_row * l.n_head, 2 * n_seqs);
        ggml_tensor * log =
            noise(-k, k, l.n_col * l.n_head_k + (l.n_row + 1 + l.is_delta * l.n_decay) * l.n_head, N_RING);

        const auto type = l.is_delta ? GGML_REPLAY_DELTA_NET : GGML_REPLAY_SSM_SCAN;

        add(ggml_replay(ctx.get(), type, states, log, ints(n_seqs, rows), ints(n_seqs, plan), inputs, 2), tolerance);
    }

    void add_fused() {
        const int n_tokens = 2 * N_FEW;
        const int n_span   = std::min<int>(GGML_PAD(l.n_col, 4), GGML_REPLAY_MAX_SPAN);
        const int n_embd   = 4 * n_span;
        const int n_gates  = l.is_delta ? 4 * l.n_decay : 4;

        const auto delta = [&](ggml_tensor * t) { return l.is_delta ? t : nullptr; };
        const auto mamba = [&](ggml_tensor * t) { return l.is_delta ? nullptr : t; };

        add(ggml_replay_front(ctx.get(),
                              {
                                  noise(-1, 1, n_embd, N_RING),
                                  ints(2, { 4, 0, 1, 5, 6, 7 }),
                                  ints(1, { 2, 3, 4, 8, 9, 5 }),
                                  noise(-1, 1, n_embd, n_tokens),
                                  noise(-1, 1, GGML_REPLAY_TAPS, n_embd),
                                  mamba(noise(-1, 1, n_embd)),
                                  noise(-1, 1, n_gates, n_tokens),
                                  noise(-1, 1, n_gates),
                                  delta(noise(-1, 0, 4)),
                                  delta(noise(-1, 1, 4, n_tokens)),
                              },
                              { n_span, l.is_delta ? 2 : 0, 1e-6f, 0.0f,
                                l.is_delta ? GGML_REPLAY_GATE_SOFTPLUS : GGML_REPLAY_GATE_PLAIN, false }),
            TOLERANCE);

        add(ggml_replay_back(
                ctx.get(),
                {
                    noise(-1, 1, n_embd, N_RING),
                    ints(1, { 7, 2 }),
                    noise(-1, 1, n_embd * (n_tokens + 2)),
                    noise(0, 1, n_embd),
                    noise(-1, 1, n_embd, n_tokens),
                    mamba(noise(-1, 1, n_embd, n_tokens)),
                    mamba(noise(-1, 1, 4)),
                },
                { l.is_delta ? n_span : n_embd, 1e-6f, l.is_delta ? GGML_REPLAY_NORM_SILU : GGML_REPLAY_NORM_MAMBA }),
            TOLERANCE);
    }

    sample(const ggml_replay_layout & l, bool fused) : l(l) {
        constexpr int pad = N_RING - 1;

        // the first sequence moves its anchor and goes on from its near state. the second makes its near state again
        add_replay(N_FEW, 2, { pad, 3, 4, pad, pad, 8, pad, pad, pad, 7, 0, 1 },
                   { 3, 0, 0, 3, 1, 1, 3, 1, -1, 3, 2, 2, 3, 2, 3, 3, 3, -1 }, TOLERANCE);
        add_replay(N_PROMPT, 1, { pad, 5, 6 }, { N_PROMPT, 1, 1, 3, 1, -1 }, TOLERANCE_PROMPT);

        if (fused) {
            add_fused();
        }
    }

    // the values of the results, or nothing if the device cannot run the ops
    std::vector<std::vector<float>> run(ggml_backend_dev_t dev) {
        for (int i = 0; i < gf->n_nodes; ++i) {
            if (!ggml_backend_dev_supports_op(dev, gf->nodes[i])) {
                return {};
            }
        }

        const ggml_backend_ptr        backend(ggml_backend_dev_init(dev, nullptr));
        const ggml_backend_buffer_ptr buffer(backend ? ggml_backend_alloc_ctx_tensors(ctx.get(), backend.get())
                                                     : nullptr);

        if (!buffer) {
            return {};
        }

        ggml_backend_buffer_clear(buffer.get(), 0);

        for (const auto & [t, values] : indices) {
            ggml_backend_tensor_set(t, values.data(), 0, ggml_nbytes(t));
        }

        std::minstd_rand rng;

        for (const auto & [t, range] : ranges) {
            std::vector<float> values(ggml_nelements(t));

            for (float & x : values) {
                x = range[0] + (range[1] - range[0]) * (rng() / (float) rng.max());
            }

            ggml_backend_tensor_set(t, values.data(), 0, ggml_nbytes(t));
        }

        if (ggml_backend_graph_compute(backend.get(), gf) != GGML_STATUS_SUCCESS) {
            return {};
        }

        std::vector<std::vector<float>> res;

        for (const auto & [t, _] : results) {
            ggml_backend_tensor_get(t, res.emplace_back(ggml_nelements(t)).data(), 0, ggml_nbytes(t));
        }

        return res;
    }
};

enum class verdict { unable, differs, agrees };

verdict run_trial(ggml_backend_dev_t dev, ggml_backend_dev_t cpu, const ggml_replay_layout & shape) {
    const bool fused = ggml_backend_dev_fuses_replay(dev);

    sample tried(shape, fused);

    const auto got = tried.run(dev);

    if (got.empty()) {
        return verdict::unable;
    }

    const auto expected = sample(shape, fused).run(cpu);

    for (size_t i = 0; i < expected.size(); ++i) {
        double error = 0.0;
        double size  = 0.0;

        for (size_t j = 0; j < got[i].size(); ++j) {
            error += (got[i][j] - expected[i][j]) * (got[i][j] - expected[i][j]);
            size += expected[i][j] * expected[i][j];
        }

        if (!(sqrt(error / size) <= tried.results[i].second)) {
            return verdict::differs;
        }
    }

    return expected.empty() ? verdict::unable : verdict::agrees;
}

} // namespace

bool ggml_backend_dev_try_replay(ggml_backend_dev_t dev, ggml_backend_dev_t cpu, const ggml_replay_layout * shape) {
    static std::mutex                                                                mutex;
    static std::map<std::pair<ggml_backend_dev_t, std::array<uint32_t, 6>>, verdict> known;

    if (const bool has_op = ggml_backend_dev_supports_replay(dev); !has_op || dev == cpu) {
        return has_op;
    }

    const std::lock_guard<std::mutex> lock(mutex);

    verdict & res =
        known[{ dev, { shape->is_delta, shape->n_col, shape->n_row, shape->n_head, shape->n_head_k, shape->n_decay } }];

    // a device that was out of memory gets another try
    if (res == verdict::unable && ggml_backend_dev_supports_replay(cpu)) {
        res = run_trial(dev, cpu, *shape);
    }

    if (res == verdict::differs) {
        GGML_LOG_WARN("%s: the replay op gives other results on %s than on the CPU, so it is not used\n", __func__,
                      ggml_backend_dev_name(dev));
    }

    return res == verdict::agrees;
}
