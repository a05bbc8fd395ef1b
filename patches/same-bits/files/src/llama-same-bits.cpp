#include "llama-same-bits.h"

#include "ggml-same-bits.h"

#include "llama-graph.h"
#include "llama-kv-cache-dsa-iswa.h"
#include "llama-kv-cache-dsv4.h"
#include "llama-memory-hybrid-idx.h"
#include "llama-memory-hybrid-iswa.h"

#include <algorithm>
#include <tuple>

namespace {

// for each slice of a ubatch, the columns of its mask in the order of their positions
class llm_graph_input_cell_order : public llm_graph_input_i {
  public:
    void set_input(const llama_ubatch * ubatch) override {
        const int64_t n_cols = order->ne[0];
        const int64_t n_tps  = ubatch->n_tokens / order->ne[1];

        for (int64_t s = 0; s < order->ne[1]; ++s) {
            const llama_kv_cells & cells = kv->get_cells(ubatch->seq_id[s * n_tps][0]);

            // a token attends to the cells of its first sequence
            std::vector<llama_seq_id> seqs;

            for (int64_t i = s * n_tps; i < (s + 1) * n_tps; ++i) {
                if (std::find(seqs.begin(), seqs.end(), ubatch->seq_id[i][0]) == seqs.end()) {
                    seqs.push_back(ubatch->seq_id[i][0]);
                }
            }

            const auto get_cell = [&](int32_t col) {
                return rows ? ((const int32_t *) rows->data)[s * n_cols + col] : col;
            };

            const auto is_before = [&](int32_t a, int32_t b) {
                a = get_cell(a);
                b = get_cell(b);

                return cells.pos_get(a) != cells.pos_get(b)
                           ? cells.pos_get(a) < cells.pos_get(b)
                           : cells.ext_get(b).is_2d_gt(cells.ext_get(a).x, cells.ext_get(a).y);
            };

            int32_t * begin = (int32_t *) order->data + s * n_cols;
            int32_t * end   = begin;

            for (int32_t col = 0; col < n_cols; ++col) {
                const int32_t cell = get_cell(col);

                if (cell >= 0 && (rows || std::any_of(seqs.begin(), seqs.end(),
                                                      [&](llama_seq_id seq) { return cells.seq_has(cell, seq); }))) {
                    *end++ = col;
                }
            }

            if (!std::is_sorted(begin, end, is_before)) {
                std::stable_sort(begin, end, is_before);
            }

            std::fill(end, begin + n_cols, -1);

            const auto get_span = [&](int32_t col) { return cells.pos_get(get_cell(col)) / GGML_SAME_BITS_SPAN; };

            int32_t * ends = (int32_t *) spans->data + s * (n_cols + 1);

            ends[0] = 0;

            for (int32_t * cur = begin; cur < end;) {
                cur = std::partition_point(cur, end,
                                           [&, span = get_span(*cur)](int32_t col) { return get_span(col) == span; });

                ends[++ends[0]] = cur - begin;
            }
        }
    }

    // its shape is that of a mask, which has its own say
    bool can_reuse(const llm_graph_params &) override { return true; }

    const llama_kv_cache * kv;
    const ggml_tensor *    rows; // the cells of the columns, if they differ

    ggml_tensor * order;
    ggml_tensor * spans;
};

// the cache with these keys, unless it keeps them in the order of their positions anyway
const llama_kv_cache * find_cache(const llama_memory_i * mem, const ggml_tensor * keys) {
    if (const auto * kv = dynamic_cast<const llama_kv_cache *>(mem)) {
        const auto ids = kv->get_layer_ids();

        return std::any_of(ids.begin(), ids.end(), [&](uint32_t il) { return kv->get_k_storage(il) == keys; })
                   ? kv
                   : nullptr;
    }

    const auto either = [&](const llama_memory_i * a, const llama_memory_i * b = nullptr) {
        const llama_kv_cache * res = find_cache(a, keys);

        return res ? res : find_cache(b, keys);
    };

    if (const auto * m = dynamic_cast<const llama_kv_cache_iswa *>(mem)) {
        return either(m->get_base(), m->get_swa());
    }
    if (const auto * m = dynamic_cast<const llama_kv_cache_dsa *>(mem)) {
        return either(m->get_mla(), m->get_lid());
    }
    if (const auto * m = dynamic_cast<const llama_kv_cache_dsa_iswa *>(mem)) {
        return either(m->get_dsa(), m->get_swa());
    }
    if (const auto * m = dynamic_cast<const llama_kv_cache_dsv4 *>(mem)) {
        return either(m->get_raw());
    }
    if (const auto * m = dynamic_cast<const llama_memory_hybrid_idx *>(mem)) {
        return either(m->get_mem_attn(), m->get_mem_idx());
    }
    if (const auto * m = dynamic_cast<const llama_memory_hybrid *>(mem)) {
        return either(m->get_mem_attn());
    }
    if (const auto * m = dynamic_cast<const llama_memory_hybrid_iswa *>(mem)) {
        return either(m->get_mem_attn());
    }

    return nullptr;
}

// the view of a cache that these keys start with, or null
const ggml_tensor * find_view(const ggml_tensor * k) {
    static const ggml_op copies[] = { GGML_OP_VIEW, GGML_OP_RESHAPE, GGML_OP_PERMUTE, GGML_OP_CPY,
                                      GGML_OP_CONT, GGML_OP_CONCAT,  GGML_OP_REPEAT };

    for (; k->src[0]; k = k->src[0]) {
        if (k->op == GGML_OP_VIEW && k->src[0]->op == GGML_OP_NONE) {
            return k;
        }

        if (std::find(std::begin(copies), std::end(copies), k->op) == std::end(copies)) {
            break;
        }
    }

    return nullptr;
}

} // namespace

void llama_same_bits_apply(llm_graph_result & res, llama_memory_i * memory, ggml_backend_sched_t sched,
                           ggml_backend_t backend_cpu) {
    ggml_cgraph * gf = res.get_gf();

    std::map<std::tuple<const llama_kv_cache *, const ggml_tensor *, int64_t, int64_t>,
             const llm_graph_input_cell_order *>
        orders;

    for (int i = 0; i < ggml_graph_n_nodes(gf); ++i) {
        ggml_tensor * node = ggml_graph_node(gf, i);

        node->flags |= GGML_TENSOR_FLAG_SAME_BITS;

        if (node->op == GGML_OP_MUL_MAT && ggml_backend_sched_get_n_backends(sched) > 1) {
            ggml_backend_sched_set_tensor_backend(sched, node, backend_cpu);
        }

        // the op whose columns are cells
        const ggml_tensor * reader = node->op == GGML_OP_TOP_K ? node->src[0] : node;

        if (reader->op != (node->op == GGML_OP_TOP_K ? GGML_OP_LIGHTNING_INDEXER : GGML_OP_FLASH_ATTN_EXT)) {
            continue;
        }

        const ggml_tensor *    view = find_view(reader->src[1]);
        const llama_kv_cache * kv   = view ? find_cache(memory, view->src[0]) : nullptr;

        if (!kv) {
            continue;
        }

        const ggml_tensor * rows = reader == node ? node->src[5] : nullptr;

        const int64_t n_cols = rows ? rows->ne[0] : view->ne[2];

        const auto *& inp = orders[{ kv, rows, n_cols, node->ne[3] }];

        if (!inp) {
            const auto add_input = [&](const char * name, int64_t n) {
                ggml_tensor * t = ggml_new_tensor_2d(res.get_ctx(), GGML_TYPE_I32, n, node->ne[3]);

                ggml_set_name(t, name);
                ggml_set_input(t);
                ggml_build_forward_expand(gf, t);

                return t;
            };

            auto made = std::make_unique<llm_graph_input_cell_order>();

            made->kv    = kv;
            made->rows  = rows;
            made->order = add_input("attn_inp_cell_order", n_cols);
            made->spans = add_input("attn_inp_cell_spans", n_cols + 1);

            inp = made.get();

            res.add_input(std::move(made));
        }

        node->src[GGML_SAME_BITS_SRC_ORDER] = inp->order;
        node->src[GGML_SAME_BITS_SRC_SPANS] = inp->spans;
    }
}
