// puts the ops of ggml-replay-fused.h into a graph
//
// a fused op only takes over the users of the nodes that it stands for, and the write into its ring. whatever nothing
// uses any more then leaves the graph. so a layer that matches in part, or that has other users for a node, stays right

#include "ggml-replay-fused.h"

#include "ggml-impl.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace {

// these take null and give null, so that a pattern reads from its end to its start

ggml_tensor * is(ggml_tensor * t, ggml_op op) {
    while (t && t->op == GGML_OP_RESHAPE && op != GGML_OP_RESHAPE) {
        t = t->src[0];
    }

    return t && t->op == op ? t : nullptr;
}

ggml_tensor * src(ggml_tensor * t, int i = 0) {
    return t ? t->src[i] : nullptr;
}

ggml_tensor * is(ggml_tensor * t, ggml_unary_op op) {
    t = is(t, GGML_OP_UNARY);

    return t && ggml_get_unary_op(t) == op ? t : nullptr;
}

// a scale without a bias
ggml_tensor * is_scale(ggml_tensor * t) {
    t = is(t, GGML_OP_SCALE);

    return t && ggml_get_op_params_f32(t, 1) == 0.0f ? t : nullptr;
}

bool is_copy(const ggml_tensor * t) {
    return t->op == GGML_OP_VIEW || t->op == GGML_OP_RESHAPE || t->op == GGML_OP_TRANSPOSE || t->op == GGML_OP_CONT;
}

bool is_vector(const ggml_tensor * t, int64_t n) {
    return t && t->type == GGML_TYPE_F32 && ggml_is_contiguous(t) && ggml_nelements(t) == n;
}

// the second operand of a node, if it has n values that repeat along the node
ggml_tensor * repeated(ggml_tensor * node, int64_t n) {
    ggml_tensor * t = src(node, 1);

    return is_vector(t, n) && std::equal(t->ne, t->ne + ggml_n_dims(t), node->ne) ? t : nullptr;
}

// the second operand of a node, if it has a value for each of its heads of n
ggml_tensor * per_head(ggml_tensor * node, int64_t n, int64_t n_head) {
    ggml_tensor * t = src(node, 1);

    if (is_vector(t, n_head) && t->ne[1] == n_head && node->ne[0] == n && node->ne[1] == n_head) {
        return t;
    }

    return n == 1 ? repeated(node, n_head) : nullptr;
}

// an input of ggml_replay that is a part of a convolution
struct piece {
    ggml_tensor * node = nullptr; // what the front stands for
    ggml_tensor * view = nullptr; // of the convolution, before the norm
    ggml_tensor * silu = nullptr;
    ggml_tensor * norm = nullptr;

    // Qwen3-Next repeats the heads of q and k; node is then [n_span, 1, n_head, n_tokens]
    bool is_repeated = false;

    explicit piece(ggml_tensor * input) {
        ggml_tensor * once = src(is(input, GGML_OP_REPEAT));

        is_repeated = once && once->ne[1] == 1;
        node        = is_repeated ? once : input;

        ggml_tensor * scale = is_scale(node);

        norm = is(src(scale), GGML_OP_RMS_NORM);
        view = norm ? norm->src[0] : node;

        const bool has_heads = node->ne[0] == view->ne[0] && node->ne[1 + is_repeated] == view->ne[1];

        if (has_heads && (!norm || ggml_get_op_params_f32(scale, 0) == 1.0f / sqrtf((float) view->ne[0]))) {
            silu = is(view->view_src ? view->view_src : view, GGML_UNARY_OP_SILU);
        }
    }
};

struct fuser {
    ggml_context * ctx;

    // for each tensor, the SET_ROWS that stores it
    std::unordered_map<const ggml_tensor *, ggml_tensor *> stores;

    std::unordered_map<const ggml_tensor *, ggml_tensor *> replaced;
    std::unordered_set<const ggml_tensor *>                dropped;

    // t as a matrix with rows of this width, or null if they are not evenly spaced
    ggml_tensor * rows(ggml_tensor * t, int64_t width) const {
        if (!t || t->type != GGML_TYPE_F32) {
            return nullptr;
        }

        if (ggml_tensor * res = rows(src(is(t, GGML_OP_CONT)), width)) {
            return res;
        }

        int64_t n      = 1;
        size_t  stride = width * sizeof(float);

        for (int d = 0; d < GGML_MAX_DIMS; n *= t->ne[d++]) {
            if (n == width && t->ne[d] > 1) {
                stride = t->nb[d];
            }
            if (t->ne[d] > 1 && t->nb[d] != (n < width ? n * sizeof(float) : n / width * stride)) {
                return nullptr;
            }
        }

        return n % width == 0 ? ggml_view_2d(ctx, t, width, n / width, stride, 0) : nullptr;
    }

    void match_gates(ggml_tensor * op, ggml_replay_front_srcs & s, ggml_replay_front_params & params) const {
        const ggml_replay_layout l = ggml_replay_get_layout(op);

        const int64_t n_gates = l.is_delta ? l.n_decay * l.n_head : l.n_head;

        ggml_tensor * g     = op->src[7];
        ggml_tensor * bound = is_scale(g);
        ggml_tensor * minus = is_scale(src(is(src(bound), GGML_UNARY_OP_SIGMOID)));
        ggml_tensor * mul   = is(minus && ggml_get_op_params_f32(minus, 0) == -1.0f ? src(minus) : g, GGML_OP_MUL);
        ggml_tensor * add   = is(!l.is_delta ? g
                                 : minus     ? src(mul)
                                             : src(is(src(mul), GGML_UNARY_OP_SOFTPLUS)),
                               GGML_OP_ADD);

        ggml_tensor * gate = rows(src(add), n_gates);
        ggml_tensor * bias = repeated(add, n_gates);
        ggml_tensor * A    = l.is_delta ? per_head(mul, l.n_decay, l.n_head) : nullptr;
        ggml_tensor * beta = l.is_delta ? rows(src(is(op->src[8], GGML_UNARY_OP_SIGMOID)), l.n_head) : nullptr;

        if (gate && bias && (!l.is_delta || (A && beta))) {
            s.gate      = gate;
            s.gate_bias = bias;
            s.A         = A;
            s.beta      = beta;

            params.gate  = !l.is_delta ? GGML_REPLAY_GATE_PLAIN
                           : minus     ? GGML_REPLAY_GATE_BOUNDED
                                       : GGML_REPLAY_GATE_SOFTPLUS;
            params.bound = minus ? ggml_get_op_params_f32(bound, 0) : 0.0f;
        }
    }

    // the pieces that are normed have to be the first heads, and the others have to lie after them
    static bool match_norms(const std::vector<piece> & pieces, int64_t n_channels, ggml_replay_front_params & params) {
        int64_t n_normed = 0;

        params.n_span = GGML_REPLAY_MAX_SPAN;

        for (const piece & p : pieces) {
            if (p.norm) {
                params.n_span = p.view->ne[0];
                params.eps    = ggml_get_op_params_f32(p.norm, 0);

                n_normed += p.view->ne[0] * p.view->ne[1];
            }
        }

        params.n_normed = n_normed / params.n_span;

        return params.n_span % 4 == 0 && params.n_span <= GGML_REPLAY_MAX_SPAN &&
               std::all_of(pieces.begin(), pieces.end(), [&](const piece & p) {
                   const ggml_tensor * v = p.view;

                   const int64_t begin = v->view_offs / sizeof(float);
                   const int64_t end   = begin + v->ne[0] * v->ne[1];

                   if (v->nb[1] != v->ne[0] * sizeof(float) || v->nb[2] != n_channels * sizeof(float) ||
                       v->nb[3] != v->ne[2] * v->nb[2] || end > n_channels) {
                       return false;
                   }

                   return !p.norm ? begin >= n_normed
                                  : end <= n_normed && v->ne[0] == params.n_span && begin % params.n_span == 0 &&
                                        ggml_get_op_params_f32(p.norm, 0) == params.eps;
               });
    }

    void fuse_front(ggml_tensor * op, const std::vector<piece> & pieces, bool with_gates) {
        ggml_tensor * add    = is(src(pieces[0].silu), GGML_OP_ADD);
        ggml_tensor * conv   = is(src(add ? add : pieces[0].silu), GGML_OP_SSM_CONV);
        ggml_tensor * concat = is(src(conv), GGML_OP_CONCAT);
        ggml_tensor * x      = is(src(concat, 1), GGML_OP_TRANSPOSE);
        ggml_tensor * load   = src(concat);

        while (load && is_copy(load)) {
            load = load->src[0];
        }

        if (!is(load, GGML_OP_GET_ROWS) || !is(load->src[1], GGML_OP_RESHAPE) || !stores.count(x) ||
            stores.at(x)->view_src != load->src[0]) {
            return;
        }

        ggml_tensor * store = stores.at(x);

        const int64_t n_channels = conv->ne[0];

        ggml_replay_front_srcs   s      = {};
        ggml_replay_front_params params = {};

        s.ring    = store->src[2];
        s.read    = load->src[1]->src[0]; // not its view, which would be copied to the device for each layer
        s.write   = store->src[1];
        s.x       = rows(x->src[0], n_channels);
        s.weights = conv->src[1];
        s.bias    = repeated(add, n_channels);

        if (!s.x || n_channels % 4 != 0 || !is_vector(s.weights, GGML_REPLAY_TAPS * n_channels) || !add != !s.bias ||
            !match_norms(pieces, n_channels, params)) {
            return;
        }

        if (with_gates) {
            match_gates(op, s, params);
        }

        ggml_tensor * front = ggml_format_name(ggml_replay_front(ctx, s, params), "%s (front)", s.ring->view_src->name);

        for (const piece & p : pieces) {
            const int64_t * ne = p.node->ne;
            const size_t *  nb = p.view->nb;

            replaced[p.node] =
                ggml_view_4d(ctx, front, ne[0], ne[1], ne[2], ne[3], nb[1], p.is_repeated ? nb[1] : nb[2],
                             p.is_repeated ? nb[2] : ne[2] * nb[2], p.view->view_offs);
        }

        size_t offs = ggml_nbytes(conv);

        for (ggml_tensor * t : { s.gate ? op->src[7] : nullptr, s.beta ? op->src[8] : nullptr }) {
            if (t) {
                replaced[t] = ggml_reshape(ctx, ggml_view_1d(ctx, front, ggml_nelements(t), offs), t);
                offs += ggml_nelements(t) * sizeof(float);
            }
        }

        dropped.insert(store);
    }

    // q, k and v come from one convolution, or in KDA from three
    void fuse_fronts(ggml_tensor * op) {
        const std::array<piece, 3> all = { piece(op->src[4]), piece(op->src[5]), piece(op->src[6]) };

        if (!all[0].silu || !all[1].silu || !all[2].silu) {
            return;
        }

        if (all[0].silu == all[2].silu && all[1].silu == all[2].silu) {
            fuse_front(op, { all.begin(), all.end() }, true);
        } else if (all[0].silu != all[1].silu && all[0].silu != all[2].silu && all[1].silu != all[2].silu) {
            for (const piece & p : all) {
                fuse_front(op, { p }, &p == &all[2]);
            }
        }
    }

    // the ggml_replay whose outputs t is, if its log is still to be written
    ggml_tensor * outputs_of(ggml_tensor * t) const {
        const int64_t n = t ? ggml_nelements(t) : 0;

        while (t && is_copy(t) && ggml_is_contiguous(t) && t->view_offs == 0) {
            t = t->src[0];
        }

        return t && ggml_replay_is_fusable(t) && ggml_nelements(t->src[6]) == n && stores.count(t) &&
                       !dropped.count(stores.at(t))
                   ? t
                   : nullptr;
    }

    // the node itself becomes the op, since views lead on from it
    void fuse_back(ggml_tensor * node) {
        ggml_tensor * gate   = is(node->src[1], GGML_UNARY_OP_SILU) ? is(node->src[1], GGML_UNARY_OP_SILU)
                                                                    : is(node->src[1], GGML_UNARY_OP_SIGMOID);
        ggml_tensor * scaled = gate ? is(node->src[0], GGML_OP_MUL) : node;
        ggml_tensor * norm   = is(src(scaled), GGML_OP_RMS_NORM);
        ggml_tensor * glu    = gate ? nullptr : is(src(norm), GGML_OP_GLU);
        ggml_tensor * sum    = is(src(glu, 1), GGML_OP_ADD);
        ggml_tensor * skip   = is(src(sum, 1), GGML_OP_MUL);
        ggml_tensor * op     = outputs_of(gate ? src(norm) : src(sum));

        if (!op || node->view_src || norm->ne[0] % 4 != 0) {
            return;
        }

        ggml_tensor * v     = op->src[6];
        ggml_tensor * store = stores.at(op);

        const int64_t n_embd = v->ne[0] * v->ne[1];

        ggml_replay_back_srcs   s      = { op->src[1], store->src[1], op, nullptr, rows(src(gate ? gate : glu), n_embd),
                                           nullptr,    nullptr };
        ggml_replay_back_params params = { (int32_t) norm->ne[0], ggml_get_op_params_f32(norm, 0),
                                           GGML_REPLAY_NORM_MAMBA };

        s.weights = repeated(scaled, norm->ne[0]) ? repeated(scaled, norm->ne[0]) : repeated(scaled, n_embd);

        if (gate) {
            params.norm =
                ggml_get_unary_op(gate) == GGML_UNARY_OP_SILU ? GGML_REPLAY_NORM_SILU : GGML_REPLAY_NORM_SIGMOID;
        } else if (src(skip) == v && ggml_get_glu_op(glu) == GGML_GLU_OP_SWIGLU &&
                   ggml_get_op_params_i32(glu, 1) == 0) {
            s.x = rows(v, n_embd);
            s.D = per_head(skip, v->ne[0], v->ne[1]);
        }

        if (!s.weights || !s.z || ggml_nelements(s.z) != ggml_nelements(v) || n_embd % norm->ne[0] != 0 ||
            !(gate || (s.x && s.D))) {
            return;
        }

        const ggml_tensor * back = ggml_replay_back(ctx, s, params);

        node->op = back->op;

        std::copy_n(back->src, GGML_MAX_SRC, node->src);
        std::copy_n(back->op_params, GGML_MAX_OP_PARAMS / sizeof(int32_t), node->op_params);

        dropped.insert(store);
    }
};

} // namespace

void ggml_replay_fuse(ggml_context * ctx, ggml_cgraph * gf) {
    std::vector<ggml_tensor *> nodes(gf->nodes, gf->nodes + gf->n_nodes);

    if (std::none_of(nodes.begin(), nodes.end(), ggml_replay_is_fusable)) {
        return;
    }

    const std::vector<ggml_tensor *> leafs(gf->leafs, gf->leafs + gf->n_leafs);

    fuser f = { ctx, {}, {}, {} };

    // the nodes that are there for their own sake
    std::vector<ggml_tensor *> roots;

    for (int i = 0; i < gf->n_nodes; ++i) {
        ggml_tensor * node = nodes[i];

        if (ggml_node_get_use_count(gf, i) == 0 || node->flags & GGML_TENSOR_FLAG_OUTPUT) {
            roots.push_back(node);
        }

        for (ggml_tensor * t = node; node->op == GGML_OP_SET_ROWS && (t == node || is_copy(t)); t = t->src[0]) {
            f.stores[t->src[0]] = node;
        }
    }

    for (ggml_tensor * node : nodes) {
        if (ggml_replay_is_fusable(node)) {
            f.fuse_fronts(node);
        }
    }

    for (ggml_tensor * node : nodes) {
        // a view knows where its source lies, so it keeps that source
        for (int i = 0; i < GGML_MAX_SRC && node->src[i] && !node->view_src; ++i) {
            if (const auto it = f.replaced.find(node->src[i]); it != f.replaced.end()) {
                node->src[i] = it->second;
            }
        }

        if (node->op == GGML_OP_MUL) {
            f.fuse_back(node);
        }
    }

    // the roots lead to the nodes that stay. these then keep their order, on which the writes into the memory rely
    ggml_graph_clear(gf);

    for (ggml_tensor * root : roots) {
        if (!f.dropped.count(root)) {
            ggml_build_forward_order(gf, root);
        }
    }

    nodes.erase(std::remove_if(nodes.begin(), nodes.end(),
                               [&](ggml_tensor * t) { return !ggml_hash_contains(&gf->visited_hash_set, t); }),
                nodes.end());
    nodes.insert(nodes.begin(), leafs.begin(), leafs.end());

    ggml_graph_clear(gf);

    for (ggml_tensor * t : nodes) {
        (t->flags & GGML_TENSOR_FLAG_COMPUTE ? ggml_build_forward_expand : ggml_build_forward_order)(gf, t);
    }
}
