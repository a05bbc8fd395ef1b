// Runs replay's CUDA code on the host. For each case it prints the name, the launches, and the largest error.
// The arguments select cases by the start of their names.

#include "gated-delta-net-mma.cuh"
#include "gated_delta_net.cuh"
#include "ggml-cpu.h"
#include "ggml-replay-fused.h"
#include "replay.cuh"
#include "ssm-scan.cuh"

#include <cstdio>
#include <numeric>
#include <random>
#include <string>

using indices_t = std::vector<int32_t>;

constexpr int PAD = 39; // The last row of a log.

static ggml_context * ctx;
static ggml_backend_cuda_context cuda;
static std::vector<std::string> wanted;
static bool card_has_chunked_kernel;

static ggml_tensor * noise(int ne0, int ne1 = 1, int ne2 = 1, int ne3 = 1, float scale = 0.1f) {
    static std::minstd_rand rng;
    ggml_tensor * t = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, ne0, ne1, ne2, ne3);
    std::generate_n((float *) t->data, ggml_nelements(t), [&] { return scale*std::uniform_real_distribution(-1.5f, 1.0f)(rng); });
    return t;
}

// A view with gaps between its tokens, as in a model.
static ggml_tensor * spaced(int ne0, int ne1, int ne2, int ne3, float scale = 0.1f) {
    ggml_tensor * t = noise(ne0*ne1 + 3, 1, ne2, ne3, scale);
    return ggml_view_4d(ctx, t, ne0, ne1, ne2, ne3, ne0*sizeof(float), t->nb[2], t->nb[3], sizeof(float));
}

static ggml_tensor * matrix(int width, int n_rows, float scale = 1.0f) {
    ggml_tensor * t = noise(width + 3, n_rows, 1, 1, scale);
    return ggml_view_2d(ctx, t, width, n_rows, t->nb[1], sizeof(float));
}

static ggml_tensor * indices(int n_rows, const indices_t & data) {
    ggml_tensor * t = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, data.size()/n_rows, n_rows);
    std::copy(data.begin(), data.end(), (int32_t *) t->data);
    return t;
}

static std::vector<float> values(const ggml_tensor * t) {
    return { (float *) t->data, (float *) t->data + ggml_nbytes(t)/sizeof(float) };
}

static void on_cpu(ggml_tensor * op) {
    ggml_cgraph * graph = ggml_new_graph_custom(ctx, 64, false);
    ggml_build_forward_expand(graph, op);
    ggml_graph_compute_with_ctx(ctx, graph, 1);
}

// The largest difference, as a share of the largest value.
static double error(const float * got, const std::vector<float> & expected) {
    double worst = 0, largest = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
        worst   = std::isnan(got[i]) ? INFINITY : std::max<double>(worst, std::abs(got[i] - expected[i]));
        largest = std::max<double>(largest, std::abs(expected[i]));
    }
    return worst/largest;
}

// The real one needs tensor cores. This takes its arguments at their word, and lets the CPU compute.
bool ggml_cuda_gdn_mma_launch(int, const ggml_cuda_gdn_mma_args & a, cudaStream_t) {
    if (!card_has_chunked_kernel) {
        return false;
    }
    const auto copy = [&](const float * data, int64_t ne0, int64_t ne1, int64_t ne2, int64_t s1, int64_t s2) {
        ggml_tensor * t = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, ne0, ne1, ne2);
        for (int64_t i = 0; i < ne1*ne2; ++i) {
            std::copy_n(data + i % ne1*s1 + i/ne1*s2, ne0, (float *) t->data + i*ne0);
        }
        return t;
    };
    GGML_ASSERT(a.n_seqs == 1 && a.rq3 == 1 && a.eligible && a.scale == 1.0f/sqrtf(128));

    const int64_t n = a.n_tokens;

    ggml_tensor * op = ggml_gated_delta_net(ctx, copy(a.q, 128, a.H_k, n, a.sq1, a.sq2), copy(a.k, 128, a.H_k, n, a.sq1, a.sq2),
        copy(a.v, 128, a.H, n, a.sv1, a.sv2), copy(a.g, 1, a.H, n, a.sb1, a.sb2), copy(a.beta, 1, a.H, n, a.sb1, a.sb2),
        copy(a.state, 128, 128, a.H, 128, 128*128), 1);
    on_cpu(op);
    std::copy_n((float *) op->data, 128*a.H*n, a.dst);
    std::copy_n((float *) op->data + 128*a.H*n, 128*128*a.H, a.state_out);
    ++n_launches;
    return true;
}

static bool is_wanted(const std::string & name) {
    return wanted.empty() || std::any_of(wanted.begin(), wanted.end(), [&](const auto & start) { return name.starts_with(start); });
}

// Compares the result, and the source that the op writes to, with the CPU's. The blocks run in both orders.
static void against_cpu(const std::string & name, ggml_tensor * op) {
    if (!is_wanted(name)) {
        return;
    }
    const auto before = values(op->src[0]);
    on_cpu(op);
    const auto written = values(op->src[0]), result = values(op);

    double worst = written == before ? INFINITY : 0;

    for (bool reversed : { false, true }) {
        std::copy(before.begin(), before.end(), (float *) op->src[0]->data);
        std::fill_n((float *) op->data, result.size(), NAN);
        blocks_reversed = reversed;
        n_launches = 0;
        ggml_cuda_op_replay(cuda, op);
        worst = std::max({ worst, error((float *) op->src[0]->data, written), error((float *) op->data, result) });
    }
    printf("%s %d %g\n", name.c_str(), n_launches, worst);
}

struct shape {
    bool delta;
    int n_col, n_row, n_head, n_head_k, n_decay;

    ggml_tensor * replay(int n_tokens, int n_seqs, const indices_t & rows, const indices_t & plan, int n_tail, bool has_gaps = true) const {
        const auto input = [&](int ne0, int ne1, float scale = 0.1f) {
            return has_gaps ? spaced(ne0, ne1, n_tokens, n_seqs, scale) : noise(ne0, ne1, n_tokens, n_seqs, scale);
        };
        ggml_tensor * inputs[] = {
            input(n_col, n_head_k), input(n_col, n_head_k), input(n_row, n_head, 1),
            delta ? input(n_decay, n_head) : input(n_head, 1, 1), delta ? input(1, n_head, 0.5f) : noise(n_decay, n_head),
        };
        ggml_tensor * log = noise(n_col*n_head_k + (n_row + 1 + delta*n_decay)*n_head, PAD + 1);

        return ggml_replay(ctx, delta ? GGML_REPLAY_DELTA_NET : GGML_REPLAY_SSM_SCAN, noise(n_col*n_row*n_head, 2*n_seqs), log,
            indices(n_seqs, rows), indices(n_seqs, plan), inputs, n_tail);
    }
};

static void rounds(const std::string & name, const shape & s) {
    // The first sequence moves its anchor and goes on from its near state. The second makes its near state again.
    against_cpu("round-" + name, s.replay(3, 2,
        { PAD, 3, 4, PAD, PAD, 8,   PAD, PAD, PAD, 7, 0, 1 }, { 3, 0, 0, 3, 1, 1, 3, 1, -1,   3, 2, 2, 3, 2, 3, 3, 3, -1 }, 2));
}

// More steps than one run has, with a pass that ends inside the second run.
static void deep(const std::string & name, const shape & s) {
    indices_t rows(36, PAD);
    std::iota(rows.begin() + 2, rows.begin() + 21, 11);
    std::iota(rows.begin() + 22, rows.end(), 0);
    against_cpu("deep-" + name, s.replay(1, 1, rows, { 21, 1, 0, 16, 0, -1 }, 1));
}

static void prompt(const std::string & name, const shape & s, int n_tokens, bool has_kernel) {
    card_has_chunked_kernel = has_kernel;
    against_cpu("prompt-" + name, s.replay(n_tokens, 2,
        { PAD, 5, 6,   PAD, PAD, PAD }, { n_tokens, 0, 0, 3, 0, -1,   n_tokens, 3, 2, 3, 2, -1 }, 3));
    card_has_chunked_kernel = false;
}

// The kernel that snapshots use takes 5 tokens. Replay takes 2 of them, and then those from its log with the other 3.
static void against_snapshots(const std::string & name, const shape & s) {
    if (!is_wanted("bits-" + name)) {
        return;
    }
    ggml_tensor * all = s.replay(5, 1, { PAD }, { 6, 0, 0 }, 0, false);
    ggml_tensor * states = all->src[0], * log = all->src[1], ** in = all->src + 4;
    ggml_tensor * state = ggml_view_4d(ctx, states, s.n_col, s.n_row, s.n_head, 1, 4*s.n_col, 4*s.n_col*s.n_row, states->nb[1], 0);

    ggml_tensor * usual = s.delta ? ggml_gated_delta_net(ctx, in[0], in[1], in[2], in[3], in[4], state, 2) :
        ggml_ssm_scan(ctx, state, in[2], ggml_reshape_2d(ctx, in[3], s.n_head, 5), in[4], in[1], in[0], indices(1, { 0 }), 2);
    (s.delta ? ggml_cuda_op_gated_delta_net : ggml_cuda_op_ssm_scan)(cuda, usual);

    std::vector<float> got;
    n_launches = 0;

    for (int first : { 0, 2 }) {
        ggml_tensor * part[5] = { nullptr, nullptr, nullptr, nullptr, in[4] };
        for (int f = 0; f < 4 + s.delta; ++f) {
            const ggml_tensor * t = in[f];
            part[f] = ggml_view_4d(ctx, in[f], t->ne[0], t->ne[1], first ? 3 : 2, 1, t->nb[1], t->nb[2], t->nb[3], first*t->nb[2]);
        }
        ggml_tensor * op = ggml_replay(ctx, ggml_replay_get_type(all), states, log,
            indices(1, first ? indices_t{ 0, 1 } : indices_t{ PAD, PAD }), indices(1, first ? indices_t{ 5, 0, 0 } : indices_t{ 2, 0, 0, 2, 0, -1 }), part, 2);
        ggml_cuda_op_replay(cuda, op);

        const float * tail = (float *) op->data + ggml_nelements(part[2]);
        got.insert(got.end(), (const float *) op->data, tail);
        std::copy_n(tail, 2*log->ne[0], (float *) log->data);
    }
    got.insert(got.end(), (float *) states->data, (float *) states->data + states->ne[0]);
    printf("bits-%s %d %g\n", name.c_str(), n_launches, error((float *) usual->data, got));
}

// The rings have 12 rows for each of two sequences, and the rows that are written include some that are read.
static void front(const std::string & name, int n_tokens, int n_channels, ggml_replay_front_params params, int n_head, int n_gates) {
    const bool is_delta = params.gate > GGML_REPLAY_GATE_PLAIN, has_gate = params.gate != GGML_REPLAY_GATE_NONE;

    indices_t write;
    for (int i = 0, n = std::min(n_tokens, 12); i < 2*n; ++i) {
        write.push_back(i/n*12 + (i % n + 2) % 12);
    }
    against_cpu("front-" + name, ggml_replay_front(ctx, {
        matrix(n_channels, 24), indices(2, { 11, 0, 2,   13, 14, 15 }), indices(1, write), matrix(n_channels, 2*n_tokens),
        noise(4, n_channels, 1, 1, 1), params.has_bias ? noise(n_channels) : nullptr,
        has_gate ? matrix(n_gates, 2*n_tokens, 30) : nullptr, has_gate ? noise(n_gates) : nullptr,
        is_delta ? noise(n_head) : nullptr, is_delta ? matrix(n_head, 2*n_tokens) : nullptr,
    }, params));
}

static void back(const std::string & name, int n_embd, ggml_replay_back_params params, int n_weights) {
    const bool is_mamba = params.norm == GGML_REPLAY_NORM_MAMBA;
    const int width = 301, n_tokens = 2;

    against_cpu("back-" + name, ggml_replay_back(ctx, {
        noise(width, 5), indices(1, { 3, 0 }), noise(n_embd*n_tokens + 2*width), noise(n_weights), matrix(n_embd, n_tokens),
        is_mamba ? matrix(n_embd, n_tokens) : nullptr, is_mamba ? noise(4) : nullptr,
    }, params));
}

int main(int argc, char ** argv) {
    wanted.assign(argv + 1, argv + argc);
    ctx = ggml_init({ 1 << 27, nullptr, false });

    rounds("delta",       { true,  128, 128, 1,  1, 1 });
    rounds("delta-odd",   { true,  10,  10,  4,  2, 1 });
    rounds("kda",         { true,  33,  33,  2,  2, 33 });
    rounds("mamba-2",     { false, 256, 3,   4,  2, 1 });
    rounds("mamba-2-odd", { false, 96,  17,  2,  1, 1 });
    rounds("mamba",       { false, 16,  1,   19, 1, 16 });

    deep("delta",   { true,  16,  16, 2, 1, 1 });
    deep("kda",     { true,  7,   7,  1, 1, 7 });
    deep("mamba-2", { false, 130, 5,  2, 2, 1 });

    prompt("chunked",   { true,  128, 128, 1, 1, 1 }, 81,  true);
    prompt("unchunked", { true,  128, 128, 1, 1, 1 }, 81,  false);
    prompt("mamba-2",   { false, 64,  16,  1, 1, 1 }, 146, false);

    against_snapshots("delta",       { true,  128, 128, 1, 1, 1 });
    against_snapshots("delta-32",    { true,  32,  32,  4, 2, 1 });
    against_snapshots("kda",         { true,  64,  64,  2, 2, 64 });
    against_snapshots("mamba-2",     { false, 128, 16,  2, 1, 1 });
    against_snapshots("mamba-2-96",  { false, 96,  16,  2, 2, 1 });
    against_snapshots("mamba-2-256", { false, 256, 16,  1, 1, 1 });

    front("delta",   1,  512, { 128, 2, 1e-6f, 0,  GGML_REPLAY_GATE_SOFTPLUS, false }, 2,  2);
    front("prompt",  19, 72,  { 12,  4, 1e-6f, 0,  GGML_REPLAY_GATE_SOFTPLUS, false }, 33, 33);
    front("kda-q",   4,  64,  { 32,  2, 1e-6f, 0,  GGML_REPLAY_GATE_NONE,     false }, 0,  0);
    front("kda-v",   9,  64,  { 128, 0, 0,     -5, GGML_REPLAY_GATE_BOUNDED,  false }, 2,  64);
    front("mamba-2", 3,  140, { 128, 0, 0,     0,  GGML_REPLAY_GATE_PLAIN,    true },  0,  5);

    back("delta",        384,  { 128,  1e-6f, GGML_REPLAY_NORM_SILU },    128);
    back("kda",          24,   { 12,   1e-6f, GGML_REPLAY_NORM_SIGMOID }, 12);
    back("mamba-2",      400,  { 200,  1e-5f, GGML_REPLAY_NORM_MAMBA },   400);
    back("mamba-2-wide", 4400, { 4400, 1e-5f, GGML_REPLAY_NORM_MAMBA },   4400);
}
