// Runs the CUDA kernel's arithmetic on the host, and prints for each case how far it is from the CPU kernel,
// as a share of how far the states moved.
// Threads stand in for the lanes of a warp.

#include "ggml-cpu.h"
#include "replay-row.cuh"

#include <algorithm>
#include <barrier>
#include <cstdio>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

constexpr int LANES = 4;

static void run_rows(const ggml_tensor * op) {
    const replay_args a = replay_get_args(op);

    std::barrier together(LANES);
    float parts[LANES];
    std::vector<std::jthread> lanes;

    for (uint32_t lane = 0; lane < LANES; ++lane) {
        lanes.emplace_back([&, lane] {
            const auto sum = [&](float x) {
                parts[lane] = x;
                together.arrive_and_wait();
                x = std::accumulate(parts, parts + LANES, 0.0f);
                together.arrive_and_wait();
                return x;
            };
            for (uint32_t i = 0; i < a.l.n_seqs*a.l.n_row*a.l.n_head; ++i) {
                replay_row<LANES>(a, i % a.l.n_seqs, i/a.l.n_seqs, lane, sum);
            }
        });
    }
}

static std::vector<float> values(const ggml_tensor * t) {
    return { (float *) t->data, (float *) t->data + ggml_nelements(t) };
}

static void compare(const char * name, bool delta, int n_col, int n_row, int n_head, int n_head_k, int n_decay) {
    const int n_tokens = 3, n_seqs = 2, pad = 9;

    ggml_context * ctx = ggml_init({ 1 << 24, nullptr, false });
    std::mt19937 rng(1);

    const auto noise = [&](int ne0, int ne1, int ne2, int ne3) {
        ggml_tensor * t = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, ne0, ne1, ne2, ne3);
        std::generate_n((float *) t->data, ggml_nelements(t), [&] { return std::uniform_real_distribution(-0.2f, 0.1f)(rng); });
        return t;
    };
    // An input is a view with gaps between its tokens, as in a model.
    const auto input = [&](int ne0, int ne1) {
        ggml_tensor * t = noise(ne0, ne1 + 1, n_tokens, n_seqs);
        return ggml_view_4d(ctx, t, ne0, ne1, n_tokens, n_seqs, t->nb[1], t->nb[2], t->nb[3], t->nb[1]);
    };
    const auto indices = [&](std::vector<int32_t> data) {
        ggml_tensor * t = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, data.size()/n_seqs, n_seqs);
        std::copy(data.begin(), data.end(), (int32_t *) t->data);
        return t;
    };

    ggml_tensor * inputs[] = {
        input(n_col, n_head_k), input(n_col, n_head_k), input(n_row, n_head),
        delta ? input(n_decay, n_head) : input(n_head, 1), delta ? input(1, n_head) : noise(n_decay, n_head, 1, 1),
    };
    ggml_tensor * states = noise(n_col*n_row*n_head, 4, 1, 1);
    ggml_tensor * log    = noise(n_col*n_head_k + (n_row + 1 + delta*n_decay)*n_head, pad + 1, 1, 1);

    // The first sequence moves its anchor and goes on from its near state. The second makes its near state again.
    ggml_tensor * rows = indices({ pad, 3, 4, pad, pad, 8,      pad, pad, pad, 7, 0, 1 });
    ggml_tensor * plan = indices({ 3, 0, 0, 3, 1, 1, 3, 1, -1,  3, 2, 2, 3, 2, 3, 3, 3, -1 });
    ggml_tensor * op   = ggml_replay(ctx, delta ? GGML_REPLAY_DELTA_NET : GGML_REPLAY_SSM_SCAN, states, log, rows, plan, inputs, 2);

    const std::vector<float> before = values(states);

    ggml_cgraph * graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, op);
    ggml_graph_compute_with_ctx(ctx, graph, 1);

    const std::vector<float> expected[] = { values(states), values(op) };

    std::copy(before.begin(), before.end(), (float *) states->data);
    std::fill_n((float *) op->data, ggml_nelements(op), 1e9f);
    run_rows(op);

    const auto difference = [](const std::vector<float> & x, const std::vector<float> & y) {
        double sum = 0; // A sum, since it keeps a NaN.
        for (size_t i = 0; i < x.size(); ++i) {
            sum += std::abs(x[i] - y[i]);
        }
        return sum;
    };
    const double change = difference(before, expected[0]);

    printf("%s %g\n", name, (difference(values(states), expected[0]) + difference(values(op), expected[1]))/change);
    ggml_free(ctx);
}

int main() {
    compare("delta-net", true,  10,  10, 4, 2, 1);
    compare("kda",       true,  7,   7,  2, 2, 7);
    compare("mamba-2",   false, 256, 3,  4, 2, 1);
    compare("mamba",     false, 16,  1,  9, 1, 16);
}
