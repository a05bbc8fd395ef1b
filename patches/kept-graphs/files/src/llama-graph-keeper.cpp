#include "llama-graph-keeper.h"

#include "ggml-sched-swap.h"

#include <algorithm>
#include <set>
#include <string>

// CUDA does not say what a captured graph takes. this is meant to be more than that, and counts views as nodes
static constexpr size_t CAPTURED_NODE_SIZE = 2048;

static std::string get_backend_name(ggml_backend_t backend) {
    ggml_backend_reg_t reg = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend));

    return reg ? ggml_backend_reg_name(reg) : "";
}

void llama_graph_keeper::init(ggml_backend_sched_t sched, llm_arch arch, bool enabled) {
    // the buffers of some other backends drop what they know of a graph's tensors when the next graph is allocated
    static const std::set<std::string> known = { "BLAS", "CPU", "CUDA", "RPC", "Vulkan" };

    for (int i = 0; i < ggml_backend_sched_get_n_backends(sched); ++i) {
        enabled &= known.count(get_backend_name(ggml_backend_sched_get_backend(sched, i))) > 0;
    }

    this->sched   = sched;
    this->enabled = enabled;

    // the drafters that are given vectors in every round are not among these
    embd_is_media = llm_arch_supports_mixed_batch(arch);

    forget();

    kept.clear();
    current = &others;
}

void llama_graph_keeper::forget() {
    others.active = nullptr;

    for (graph & g : kept) {
        g.active = nullptr;
    }

    bound = nullptr;
    bound_inputs.clear();
}

llama_graph_keeper::graph * llama_graph_keeper::find(const llama_ubatch & ubatch, uint32_t n_outputs,
                                                     int64_t max_nodes) {
    // a picture's graph can have other nodes, which makes the allocator drop its plan. the graphs of the text after it
    // are built again, so that the next plan is made for the same graph as when none is kept
    if (ubatch.embd && embd_is_media) {
        for (graph & g : kept) {
            g.active = nullptr;
        }

        return &others;
    }

    // the end of a prompt has a few outputs, and its shape seldom comes again
    if (ubatch.n_tokens > N_TOKENS || (n_outputs > 0 && n_outputs < ubatch.n_tokens)) {
        return &others;
    }

    std::vector<int64_t> shape = { ubatch.n_tokens, ubatch.n_seqs, n_outputs, !ubatch.token, !ubatch.embd_row };

    // see llm_graph_params::allow_reuse
    if (ubatch.equal_seqs() || bound) {
        shape.insert(shape.end(), ubatch.seq_id_unq, ubatch.seq_id_unq + ubatch.n_seqs_unq);
    }

    auto it = std::find_if(kept.begin(), kept.end(), [&](const graph & g) { return g.shape == shape; });

    if (it == kept.end()) {
        if (kept.size() < N_GRAPHS && (kept.empty() || kept.back().active)) {
            kept.push_back({ {},
                             std::make_unique<llm_graph_result>(max_nodes),
                             ggml_backend_sched_ptr(ggml_backend_sched_new_holder(sched)),
                             nullptr,
                             {} });
        }

        it = std::prev(kept.end());

        it->shape  = std::move(shape);
        it->active = nullptr;
    }

    if (!it->active) {
        it->res->set_max_nodes(max_nodes);
    }

    kept.splice(kept.begin(), kept, it);

    return &*it;
}

llm_graph_result * llama_graph_keeper::select(const llama_ubatch & ubatch, uint32_t n_outputs, llm_graph_result * usual,
                                              llm_graph_result *& active) {
    if (!enabled) {
        return usual;
    }

    // the last graph has failed, or the scheduler was reset because the context has changed
    if (!active) {
        forget();
    }

    current->active = active;

    graph * next = find(ubatch, n_outputs, usual->get_max_nodes());

    if (next != current) {
        // the inputs of the next graph may lie where the last one is still at work
        ggml_backend_sched_synchronize(sched);

        for (graph * g : { current, next }) {
            if (g->holder) {
                ggml_backend_sched_swap_graph(sched, g->holder.get());
            }
        }

        current = next;
    }

    if (!current->inputs.empty() && current->inputs.size() != bound_inputs.size()) {
        current->active = nullptr;
    }

    for (size_t i = 0; current->active && i < current->inputs.size(); ++i) {
        std::tie(bound_inputs[i]->buffer, bound_inputs[i]->data) = current->inputs[i];
    }

    active = current->active;

    return current->res ? current->res.get() : usual;
}

void llama_graph_keeper::built(llm_graph_result & res) {
    if (!enabled) {
        return;
    }

    std::vector<size_t> sizes_new;

    for (int i = 0; i < ggml_backend_sched_get_n_backends(sched); ++i) {
        sizes_new.push_back(ggml_backend_sched_get_buffer_size(sched, ggml_backend_sched_get_backend(sched, i)));
    }

    if (sizes_new != sizes) {
        sizes = std::move(sizes_new);
        forget();
    }

    // every graph has the same chains of samplers, and they start with a padded copy of the logits
    // that is known by its shape, since the scheduler may have put a copy in place of its source
    ggml_tensor * logits = res.get_logits();
    ggml_tensor * t      = logits;

    while (t && !(t->op == GGML_OP_PAD && t->ne[0] == logits->ne[0] && t->ne[1] == logits->ne[1] + 1)) {
        t = ggml_get_next_tensor(res.get_ctx(), t);
    }

    if (t || bound == current) {
        bound = t ? current : nullptr;
        bound_inputs.clear();
    }

    current->inputs.clear();

    for (; t; t = ggml_get_next_tensor(res.get_ctx(), t)) {
        if (t->flags & GGML_TENSOR_FLAG_INPUT) {
            bound_inputs.push_back(t);
            current->inputs.emplace_back(t->buffer, t->data);
        }
    }
}

size_t llama_graph_keeper::get_captured_size(ggml_backend_t backend, size_t n_nodes) const {
    if (!enabled || get_backend_name(backend) != "CUDA") {
        return 0;
    }

    size_t n_devices = 0;

    for (int i = 0; i < ggml_backend_sched_get_n_backends(sched); ++i) {
        n_devices += get_backend_name(ggml_backend_sched_get_backend(sched, i)) == "CUDA";
    }

    return N_GRAPHS * CAPTURED_NODE_SIZE * n_nodes / n_devices;
}
