#include "llama-graph-replay.h"

#include "llama-memory-replay.h"

#include <algorithm>
#include <array>
#include <numeric>

using seq_step = llama_memory_replay::seq_step;

// from this many tokens on, a GPU may have a chunked kernel for the usual op. only those that fuse ggml_replay use it there
static constexpr int64_t N_CHUNKED = 64;

static bool is_copy(const seq_step & step) {
    return step.src >= 0 && step.src != step.slot;
}
static bool is_zero(const seq_step & step) {
    return step.src < 0;
}

static int64_t count_steps(const llama_memory_replay & mem, bool (*fn)(const seq_step &)) {
    return std::count_if(mem.steps.begin(), mem.steps.end(), fn);
}

static void set_indices(ggml_tensor * t, const std::vector<int32_t> & data) {
    // an input that no layer uses is not allocated
    if (t->buffer && !data.empty()) {
        GGML_ASSERT((int64_t) data.size() == ggml_nelements(t));
        ggml_backend_tensor_set(t, data.data(), 0, ggml_nbytes(t));
    }
}

llm_graph_replay::llm_graph_replay(ggml_context * ctx, const llama_memory_replay & mem, const llama_ubatch & ubatch,
                                   bool reserve) :
    ctx(ctx),
    mem(mem),
    n_seq_tokens(ubatch.n_seq_tokens),
    n_seqs(ubatch.n_seqs),
    n_copy(reserve ? 0 : count_steps(mem, is_copy)),
    n_zero(reserve ? n_seqs : count_steps(mem, is_zero)),
    pass_sizes(mem.get_pass_sizes(n_seq_tokens, reserve)),
    n_logged(std::accumulate(pass_sizes.begin(), pass_sizes.end(), -n_seq_tokens)),
    init_src(new_input(n_copy + n_zero)),
    init_dst(new_input(n_copy + n_zero)),
    plan(new_input(3 * pass_sizes.size(), n_seqs)) {
    while (passes.size() < pass_sizes.size()) {
        passes.push_back({ new_input(n_seqs), new_input(n_seqs) });
    }
}

void llm_graph_replay::set_input() {
    std::vector<int32_t> src;
    std::vector<int32_t> dst;

    for (const auto fn : { is_zero, is_copy }) {
        for (const auto & step : mem.steps) {
            if (fn(step)) {
                src.push_back(std::max(step.src, 0));
                dst.push_back(step.slot);
            }
        }
    }

    set_indices(init_src, src);
    set_indices(init_dst, dst);

    src.clear();

    for (const auto & step : mem.steps) {
        for (size_t p = 0; p < passes.size(); ++p) {
            src.insert(src.end(), { (int32_t) pass_sizes[p], step.passes[p].src, step.passes[p].dst });
        }
    }

    set_indices(plan, src);

    for (size_t p = 0; p < passes.size(); ++p) {
        src.clear();
        dst.clear();

        for (const auto & step : mem.steps) {
            src.push_back(step.passes[p].src);
            dst.push_back(step.passes[p].dst);
        }

        set_indices(passes[p].src, src);
        set_indices(passes[p].dst, dst);
    }

    for (const auto & [n_conv, ring] : rows) {
        const int64_t n_rows = mem.n_ring + n_conv;

        src.clear();
        dst.clear();

        for (const auto & step : mem.steps) {
            for (int64_t back = n_conv; back > 0; --back) {
                src.push_back(mem.get_row(step.slot, n_rows, step.n_past - back));
            }

            // each pass is padded at its front
            for (size_t p = 0; p < passes.size() && n_conv == 0; ++p) {
                const auto & pass = step.passes[p];

                for (int64_t i = pass.i1 - pass_sizes[p]; i < std::min(pass.i1, step.n_past); ++i) {
                    src.push_back(i < pass.i0 ? mem.size * n_rows : mem.get_row(step.slot, n_rows, i));
                }
            }

            for (int64_t i = std::max<int64_t>(0, n_seq_tokens - n_rows); i < n_seq_tokens; ++i) {
                dst.push_back(mem.get_row(step.slot, n_rows, step.n_past + i));
            }
        }

        set_indices(ring.read, src);
        set_indices(ring.write, dst);
    }
}

bool llm_graph_replay::can_reuse() const {
    return n_copy == count_steps(mem, is_copy) && n_zero == count_steps(mem, is_zero) &&
           pass_sizes == mem.get_pass_sizes(n_seq_tokens, false);
}

ggml_tensor * llm_graph_replay::new_input(int64_t ne0, int64_t ne1) const {
    ggml_tensor * res = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, ne0, ne1);
    ggml_set_input(res);

    return res;
}

const llm_graph_replay::ring_rows & llm_graph_replay::get_rows(const ggml_tensor * t) {
    const uint32_t n_conv = mem.get_n_conv(t);

    if (!rows.count(n_conv)) {
        rows[n_conv] = {
            new_input(n_conv > 0 ? n_conv : n_logged, n_seqs),
            new_input(std::min<int64_t>(n_seq_tokens, mem.get_n_rows(t)) * n_seqs),
        };
    }

    return rows[n_conv];
}

ggml_tensor * llm_graph_replay::view_tokens(ggml_tensor * x, int64_t i0, int64_t n) const {
    return ggml_view_4d(ctx, x, x->ne[0], x->ne[1], n, n_seqs, x->nb[1], x->nb[2], x->nb[3], i0 * x->nb[2]);
}

void llm_graph_replay::build_init(ggml_cgraph * gf, ggml_tensor * t) const {
    const int64_t ne = t->ne[0] * mem.get_n_rows(t);
    const size_t  nb = ggml_row_size(t->type, ne);

    // with nothing to do the nodes are empty, and the backends skip them
    ggml_tensor * all = ggml_view_2d(ctx, t, ne, n_copy + n_zero > 0 ? mem.size : 0, nb, 0);
    ggml_tensor * cur = ggml_get_rows(ctx, all, init_src);

    ggml_build_forward_expand(gf, ggml_fill_inplace(ctx, ggml_view_2d(ctx, cur, ne, n_zero, nb, 0), 0.0f));
    ggml_build_forward_expand(gf, ggml_set_rows(ctx, all, cur, init_dst));
}

ggml_tensor * llm_graph_replay::build_load(ggml_cgraph * gf, ggml_tensor * t) {
    build_init(gf, t);

    const int64_t n_conv = mem.get_n_conv(t);

    if (n_conv == 0) {
        // not expanded: build_delta_net reads the state itself
        return ggml_get_rows(ctx, t, passes[0].src);
    }

    ggml_tensor * cur = ggml_get_rows(ctx, t, ggml_reshape_1d(ctx, get_rows(t).read, n_conv * n_seqs));

    cur = ggml_transpose(ctx, ggml_reshape_3d(ctx, cur, t->ne[0], n_conv, n_seqs));

    // on the CPU, CONCAT transposes several times faster than CONT
    cur = mem.cpu_only ? ggml_concat(ctx, ggml_view_3d(ctx, t, 0, t->ne[0], n_seqs, 0, 0, 0), cur, 0)
                       : ggml_cont(ctx, cur);
    cur = ggml_reshape_2d(ctx, cur, n_conv * t->ne[0], n_seqs);

    ggml_build_forward_expand(gf, cur);

    return cur;
}

void llm_graph_replay::build_store(ggml_cgraph * gf, ggml_tensor * t, ggml_tensor * x, int64_t i0) {
    ggml_tensor * idx = get_rows(t).write;

    const int64_t n  = idx->ne[0] / n_seqs;
    const int64_t ne = x->ne[0] * x->ne[1];

    GGML_ASSERT(i0 + ne <= t->ne[0]);

    ggml_build_forward_expand(gf,
                              ggml_set_rows(ctx, ggml_view_2d(ctx, t, ne, t->ne[1], t->nb[1], i0 * t->nb[0]),
                                            ggml_cont_2d(ctx, view_tokens(x, x->ne[2] - n, n), ne, n * n_seqs), idx));
}

void llm_graph_replay::build_conv_store(ggml_cgraph * gf, ggml_tensor * t, ggml_tensor * conv_x, size_t offs) {
    // conv_x usually ends in a transposed view of the very rows to store, which saves transposing them back
    ggml_tensor * x = ggml_transpose(ctx, conv_x->op == GGML_OP_CONCAT ? conv_x->src[1] : conv_x);

    if (conv_x->op != GGML_OP_CONCAT || x->nb[0] != t->nb[0]) {
        x = ggml_cont(ctx, x);
    }

    x = ggml_view_4d(ctx, x, x->ne[0], 1, x->ne[1], n_seqs, x->ne[0] * x->nb[0], x->nb[1], x->nb[2], 0);

    build_store(gf, t, x, offs / (mem.get_n_conv(t) * t->nb[0]));
}

ggml_tensor * llm_graph_replay::pack(const fields_t & fields, int64_t n) const {
    ggml_tensor * cur = nullptr;

    for (ggml_tensor * x : fields) {
        x = view_tokens(x, n_seq_tokens - n, n);

        if (x->ne[1] > 1 && x->nb[1] != x->ne[0] * x->nb[0]) {
            x = ggml_cont(ctx, x);
        }

        x   = ggml_view_4d(ctx, x, x->ne[0] * x->ne[1], 1, n, n_seqs, x->ne[0] * x->ne[1] * sizeof(float), x->nb[2],
                           x->nb[3], 0);
        cur = cur ? ggml_concat(ctx, cur, x, 0) : x;
    }

    return cur;
}

ggml_tensor * llm_graph_replay::build_in_place(ggml_cgraph * gf, ggml_replay_type type, ggml_tensor * s,
                                               ggml_tensor * q, const fields_t & fields, ggml_tensor * last) {
    if (!mem.in_place.count(s)) {
        return nullptr;
    }

    ggml_tensor * log      = mem.get_log(s);
    ggml_tensor * idx      = get_rows(log).write;
    ggml_tensor * v        = fields[1];
    ggml_tensor * inputs[] = { q, fields[0], v, fields[2], last };

    ggml_tensor * res = ggml_replay(ctx, type, s, log, get_rows(log).read, plan, inputs, idx->ne[0] / n_seqs);

    if (!ggml_backend_dev_supports_op(mem.in_place.at(s), res)) {
        return nullptr;
    }

    if (mem.fusing.count(mem.in_place.at(s))) {
        ggml_replay_set_fusable(res);
    } else if (n_seq_tokens >= N_CHUNKED && n_seq_tokens > mem.n_window + 1 &&
               ggml_backend_dev_type(mem.in_place.at(s)) != GGML_BACKEND_DEVICE_TYPE_CPU) {
        return nullptr;
    }

    build_init(gf, log);

    ggml_tensor * tail = ggml_view_2d(ctx, res, log->ne[0], idx->ne[0], log->nb[1], ggml_nelements(v) * sizeof(float));
    ggml_build_forward_expand(gf, ggml_set_rows(ctx, log, tail, idx));

    return ggml_reshape_4d(ctx, ggml_view_1d(ctx, res, ggml_nelements(v), 0), v->ne[0], v->ne[1], n_seq_tokens, n_seqs);
}

// the steps of each sequence are cut into passes at the same places. with one state:
//
//   [ padding | log | new tokens ]
//   [ n_seq_tokens steps into the anchor | n_rs_seq steps whose state is dropped ]
ggml_tensor * llm_graph_replay::build_recurrence(ggml_cgraph * gf, ggml_tensor * s, ggml_tensor * q,
                                                 const fields_t & fields, const recurrence_fn & fn) {
    ggml_tensor * log = mem.get_log(s);

    build_init(gf, log);

    ggml_tensor * logged = ggml_get_rows(ctx, log, ggml_reshape_1d(ctx, get_rows(log).read, n_logged * n_seqs));
    ggml_build_forward_expand(gf, logged);

    // the ops need the fields after the first two to be contiguous in each pass, so until then they go together
    ggml_tensor * rest = pack({ fields.begin() + 2, fields.end() }, n_seq_tokens);
    ggml_tensor * idx  = get_rows(log).write;
    ggml_tensor * tail = pack({ fields[0], fields[1], rest }, idx->ne[0] / n_seqs);

    ggml_build_forward_expand(gf, ggml_set_rows(ctx, log, ggml_reshape_2d(ctx, tail, log->ne[0], idx->ne[0]), idx));

    const auto join = [&](ggml_tensor * t, size_t offs) {
        return ggml_concat(ctx,
                           ggml_view_4d(ctx, logged, t->ne[0], t->ne[1], n_logged, n_seqs, t->ne[0] * logged->nb[0],
                                        logged->nb[1], n_logged * logged->nb[1], offs),
                           t, 2);
    };

    // q does not change the state, so the first field stands in for it where the output is not used
    q = join(q, 0);

    const size_t offs_rest = (log->ne[0] - rest->ne[0]) * sizeof(float);

    fields_t all = { join(fields[0], 0), join(fields[1], fields[0]->ne[0] * fields[0]->ne[1] * sizeof(float)) };

    rest = join(rest, offs_rest);

    for (size_t i = 2, offs = 0; i < fields.size(); ++i) {
        const int64_t * ne = fields[i]->ne;

        all.push_back(ggml_view_4d(ctx, rest, ne[0], ne[1], rest->ne[2], n_seqs, ne[0] * sizeof(float), rest->nb[2],
                                   rest->nb[3], offs));

        offs += ne[0] * ne[1] * sizeof(float);
    }

    const size_t * nb = all[1]->nb;

    ggml_tensor * cur    = nullptr;
    ggml_tensor * states = nullptr;

    for (size_t p = 0; p < passes.size(); ++p) {
        const int64_t i0 = cur ? cur->ne[2] : 0;
        const int64_t n  = pass_sizes[p];

        fields_t part;

        for (auto * t : all) {
            part.push_back(view_tokens(t, i0, n));
        }

        // with one state, each sequence goes on where the pass before ended
        ggml_tensor * res = fn(s, passes[p].src, mem.n_states == 1 ? states : nullptr, view_tokens(q, i0, n), part);
        ggml_tensor * out = ggml_view_4d(ctx, res, all[1]->ne[0], all[1]->ne[1], n, n_seqs, nb[1], nb[2], n * nb[2], 0);

        if (p + 1 < passes.size()) {
            states = ggml_view_2d(ctx, res, s->ne[0], n_seqs, s->nb[1], n * n_seqs * nb[2]);

            // not CPY, which a backend may fuse into the op, and then not write the states to its result
            s = ggml_set_rows(ctx, s, states, passes[p].dst);
            ggml_build_forward_expand(gf, s);
        }

        cur = cur ? ggml_concat(ctx, cur, out, 2) : out;
    }

    cur = ggml_cont(ctx, view_tokens(cur, n_logged, n_seq_tokens));
    ggml_build_forward_expand(gf, cur);

    return cur;
}

ggml_tensor * llm_graph_replay::build_delta_net(ggml_cgraph * gf, ggml_tensor * s, ggml_tensor * q, ggml_tensor * k,
                                                ggml_tensor * v, ggml_tensor * g, ggml_tensor * b) {
    const fields_t fields = { k, v, g, b };

    if (auto * cur = build_in_place(gf, GGML_REPLAY_DELTA_NET, s, q, fields, b)) {
        return cur;
    }

    return build_recurrence(
        gf, s, q, fields,
        [&](ggml_tensor * from, ggml_tensor * ids, ggml_tensor * states, ggml_tensor * q_part, const fields_t & f) {
            ggml_tensor * state = ggml_reshape_4d(ctx, states ? states : ggml_get_rows(ctx, from, ids), v->ne[0],
                                                  v->ne[0], v->ne[1], n_seqs);

            return ggml_gated_delta_net(ctx, q_part, f[0], f[1], ggml_cont(ctx, f[2]), ggml_cont(ctx, f[3]), state,
                                        /*K=*/1);
        });
}

ggml_tensor * llm_graph_replay::build_ssm_scan(ggml_cgraph * gf, ggml_tensor * s, ggml_tensor * x, ggml_tensor * dt,
                                               ggml_tensor * A, ggml_tensor * B, ggml_tensor * C) {
    build_init(gf, s);

    const int64_t n_head = x->ne[1];

    const fields_t fields = { B, x, ggml_reshape_4d(ctx, dt, n_head, 1, n_seq_tokens, n_seqs) };

    if (auto * cur = build_in_place(gf, GGML_REPLAY_SSM_SCAN, s, C, fields, A)) {
        return cur;
    }

    return build_recurrence(
        gf, s, C, fields,
        [&](ggml_tensor * from, ggml_tensor * ids, ggml_tensor *, ggml_tensor * C_part, const fields_t & f) {
            ggml_tensor * states = ggml_reshape_4d(ctx, from, B->ne[0], x->ne[0], n_head, from->ne[1]);

            return ggml_ssm_scan(ctx, states, f[1], ggml_cont_3d(ctx, f[2], n_head, f[2]->ne[2], n_seqs), A, f[0],
                                 C_part, ids, /*K=*/1);
        });
}

// linear attention is a scan with a constant step size; these are its x, dt and A
static std::array<ggml_tensor *, 3> linear_attn_as_scan(ggml_context * ctx, ggml_tensor * v, ggml_tensor * slope) {
    // softplus leaves a step above 20 as it is, and a power of two divides out exactly
    constexpr float step = 32.0f;

    return {
        ggml_scale(ctx, ggml_cont(ctx, v), 1.0f / step),
        ggml_repeat_4d(ctx, ggml_fill(ctx, slope, step), v->ne[1], v->ne[2], v->ne[3], 1),
        ggml_reshape_2d(ctx, ggml_scale(ctx, slope, -1.0f / step), 1, v->ne[1]),
    };
}

ggml_tensor * llm_graph_replay::build_linear_attn(ggml_cgraph * gf, ggml_tensor * s, ggml_tensor * q, ggml_tensor * k,
                                                  ggml_tensor * v, ggml_tensor * slope) {
    const auto [x, dt, A] = linear_attn_as_scan(ctx, v, slope);

    return build_ssm_scan(gf, s, x, dt, A, k, q);
}

ggml_tensor * llm_build_linear_attn(const llm_graph_context & g, llm_graph_input_rs * inp, ggml_tensor * s,
                                    ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, ggml_tensor * slope) {
    ggml_context * ctx = g.ctx0;

    const auto in = linear_attn_as_scan(ctx, v, slope);

    const int64_t n_seqs = v->ne[3];

    ggml_tensor * res =
        g.build_rs(inp, s, s->ne[0], n_seqs, [&](ggml_context *, ggml_tensor * states, ggml_tensor * ids) {
            states = ggml_reshape_4d(ctx, states, k->ne[0], v->ne[0], v->ne[1], states->ne[1]);

            return ggml_ssm_scan(ctx, states, in[0], in[1], in[2], ggml_cont(ctx, k), ggml_cont(ctx, q), ids, /*K=*/1);
        });

    ggml_build_forward_expand(g.gf,
                              ggml_cpy(ctx, ggml_view_1d(ctx, res, s->ne[0] * n_seqs, ggml_nbytes(in[0])),
                                       ggml_view_1d(ctx, s, s->ne[0] * n_seqs, inp->mctx->get_head() * s->nb[1])));

    return ggml_view_4d(ctx, res, v->ne[0], v->ne[1], v->ne[2], n_seqs, in[0]->nb[1], in[0]->nb[2], in[0]->nb[3], 0);
}

void llm_graph_replay::build_token_shift_store(ggml_cgraph * gf, int il, const std::vector<ggml_tensor *> & inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) {
        const int64_t n_embd = inputs[i]->ne[0];

        build_store(gf, mem.r_l[il], ggml_reshape_4d(ctx, inputs[i], n_embd, 1, n_seq_tokens, n_seqs), i * n_embd);
    }
}

ggml_tensor * llm_graph_replay::build_wkv(ggml_cgraph * gf, ggml_tensor * s, ggml_tensor * r,
                                          std::vector<ggml_tensor *> inputs, const wkv_fn & fn) {
    build_init(gf, s);

    // the ops have the tokens of all sequences in one dimension
    const auto split = [&](ggml_tensor * t) {
        return ggml_reshape_4d(ctx, t, t->ne[0], t->ne[1], n_seq_tokens, n_seqs);
    };
    const auto merge = [&](ggml_tensor * t) { return ggml_cont_3d(ctx, t, t->ne[0], t->ne[1], t->ne[2] * n_seqs); };

    std::transform(inputs.begin(), inputs.end(), inputs.begin(), split);

    ggml_tensor * cur = build_recurrence(
        gf, s, split(r), inputs,
        [&](ggml_tensor * from, ggml_tensor * ids, ggml_tensor * states, ggml_tensor * r_part, fields_t f) {
            std::transform(f.begin(), f.end(), f.begin(), merge);

            return fn(merge(r_part), f, states ? states : ggml_get_rows(ctx, from, ids));
        });

    return ggml_reshape_1d(ctx, cur, ggml_nelements(cur));
}
