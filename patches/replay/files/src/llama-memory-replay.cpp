#include "llama-memory-replay.h"

#include "ggml-replay.h"

#include "llama-ext.h"
#include "llama-impl.h"
#include "llama-io.h"
#include "llama-memory-fold.h"
#include "llama-model.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>

namespace {

// up to this window, running the whole log takes about as long as moving a second state
constexpr uint32_t N_NARROW = 16;

// extra rows in the rings of a wider window, so that the anchor moves only once in this many tokens
constexpr uint32_t N_SLACK = 16;

template <typename T> void write_val(llama_io_write_i & io, T val) {
    io.write(&val, sizeof(val));
}

template <typename T> T read_val(llama_io_read_i & io) {
    T val;
    io.read(&val, sizeof(val));
    return val;
}

void require(bool ok, const char * what) {
    if (!ok) {
        throw std::runtime_error(what);
    }
}

// a padding token adds k*0 to the state, which keeps a negative zero only if k is one
llama_replay_shape delta_net_shape(uint32_t n_conv, uint32_t n_k, uint32_t n_v, uint32_t n_g, uint32_t n_beta) {
    return { n_conv, 0, { { n_k, -0.0f }, { n_v, 0.0f }, { n_g, 0.0f }, { n_beta, 0.0f } } };
}

// the step size of a padding token is softplus(dt) = 0
llama_replay_shape ssm_shape(uint32_t n_conv, uint32_t n_B, uint32_t n_x, uint32_t n_dt) {
    return { n_conv, 0, { { n_B, -0.0f }, { n_x, 0.0f }, { n_dt, -1e4f } } };
}

bool in_range(llama_pos pos, llama_pos p0, llama_pos p1) {
    return std::max(p0, 0) <= pos && (p1 < 0 || pos < p1);
}

} // namespace

int64_t llama_replay_shape::n_logged() const {
    return std::accumulate(fields.begin(), fields.end(), int64_t(0),
                           [](int64_t sum, const auto & field) { return sum + field.first; });
}

llama_replay_shape llama_memory_replay::get_shape(const llama_model & model) {
    const auto & hp = model.hparams;

    const uint32_t n_conv  = std::max(hp.ssm_d_conv, 1u) - 1;
    const uint32_t n_group = std::max(hp.ssm_n_group, 1u);

    switch (model.arch) {
        case LLM_ARCH_QWEN35:
        case LLM_ARCH_QWEN35MOE:
        case LLM_ARCH_QWEN4EXP:
        case LLM_ARCH_CLOVER_MOE:
        case LLM_ARCH_ZONOS3:
            return delta_net_shape(n_conv, hp.ssm_d_state * n_group, hp.ssm_d_inner, hp.ssm_dt_rank, hp.ssm_dt_rank);
        case LLM_ARCH_QWEN3NEXT: // repeats k for each head of v
            return delta_net_shape(n_conv, hp.ssm_d_inner, hp.ssm_d_inner, hp.ssm_dt_rank, hp.ssm_dt_rank);
        case LLM_ARCH_KIMI_K3:
        case LLM_ARCH_KIMI_K31:
        case LLM_ARCH_KIMI_LINEAR:
        case LLM_ARCH_GLM5_NEXT:
        case LLM_ARCH_BAILINGMOE3:
            return delta_net_shape(n_conv, hp.n_embd_head_kda * hp.n_head(), hp.n_embd_head_kda * hp.n_head(),
                                   hp.n_embd_head_kda * hp.n_head(), hp.n_head());
        case LLM_ARCH_MAMBA2:
        case LLM_ARCH_NEMOTRON_H:
        case LLM_ARCH_NEMOTRON_H_MOE:
        case LLM_ARCH_FALCON_H1:
        case LLM_ARCH_GRANITE_HYBRID:
        case LLM_ARCH_METIS16:
        case LLM_ARCH_PLAMO2:         return ssm_shape(n_conv, hp.ssm_d_state * n_group, hp.ssm_d_inner, hp.ssm_dt_rank);
        case LLM_ARCH_MAMBA:
        case LLM_ARCH_JAMBA:          return ssm_shape(n_conv, hp.ssm_d_state, hp.ssm_d_inner, hp.ssm_d_inner);
        case LLM_ARCH_MINIMAX_01: // its conv history is empty
            return ssm_shape(1, hp.n_embd_head_la * hp.n_head(), hp.n_embd_head_la * hp.n_head(), hp.n_head());
        // the token shift is a conv history of one token; k, v, w, and in RWKV-7 also a, b
        case LLM_ARCH_RWKV6:
        case LLM_ARCH_RWKV6QWEN2: return { 1, 0, { { hp.n_embd, -0.0f }, { hp.n_embd, 0.0f }, { hp.n_embd, 1.0f } } };
        case LLM_ARCH_RWKV7:
        case LLM_ARCH_ARWKV7:
            return { 1,
                     0,
                     { { hp.n_embd, -0.0f }, { hp.n_embd, 0.0f }, { hp.n_embd, 1.0f }, { 2 * hp.n_embd, 0.0f } } };
        // only conv histories
        case LLM_ARCH_LFM2:
        case LLM_ARCH_LFM2MOE:
        case LLM_ARCH_LFM3:
        case LLM_ARCH_INKLING2:
        case LLM_ARCH_INKLING2_LOOP: return { std::max(hp.n_shortconv_l_cache, 1u) - 1, 0 };
        case LLM_ARCH_ZAYA1:         return { 2 * n_conv, 1 };
        default:                     return {};
    }
}

//
// llama_memory_replay
//

llama_memory_replay::llama_memory_replay(const llama_model & model, bool no_alloc, bool offload, uint32_t n_seq_max,
                                         uint32_t n_rs_seq, const layer_filter_cb & filter) :
    llama_memory_recurrent(model.hparams, no_alloc, n_seq_max), seqs(n_seq_max) {
    const int32_t n_layer = hparams.n_layer();

    const llama_replay_shape shape = get_shape(model);

    this->size     = n_seq_max;
    this->n_window = n_rs_seq;

    for (const auto & [n_embd, val] : shape.fields) {
        padding.insert(padding.end(), n_embd, val);
    }

    n_states = !padding.empty() && n_rs_seq > N_NARROW ? 2 : 1;
    n_ring   = n_rs_seq + (n_states - 1) * N_SLACK;

    cells.resize(size);

    r_l.resize(n_layer);
    s_l.resize(n_layer);
    p_l.resize(n_layer);

    // by name, so that the order is well-defined
    std::map<std::string, std::pair<ggml_backend_buffer_type_t, ggml_context_ptr>> ctx_map;

    for (int il = 0; il < n_layer; il++) {
        if (filter && !filter(il)) {
            continue;
        }

        auto * buft_l = offload ? ggml_backend_dev_buffer_type(model.dev_layer(il)) : ggml_backend_cpu_buffer_type();

        auto & entry = ctx_map[ggml_backend_buft_name(buft_l)];
        if (!entry.second) {
            entry = { buft_l, ggml_context_ptr(ggml_init({ 4 * n_layer * ggml_tensor_overhead(), nullptr, true })) };
        }

        ggml_context * ctx = entry.second.get();
        if (!ctx) {
            throw std::runtime_error("failed to create ggml context for rs cache");
        }

        const auto new_ring = [&](const char * name, uint32_t n_embd, uint32_t n_rows, uint32_t n_pad) {
            ggml_tensor * t = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, n_embd, (int64_t) n_rows * size + n_pad);
            rings[t]        = n_rows;

            return ggml_format_name(t, "cache_%s_l%d", name, il);
        };

        const auto new_conv = [&](const char * name, uint32_t n_embd, uint32_t n_conv) {
            return new_ring(name, n_embd / n_conv, n_ring + n_conv, 0);
        };

        r_l[il] = new_conv("r", hparams.n_embd_r(), shape.n_conv_r);

        if (shape.n_conv_s > 0) {
            s_l[il] = new_conv("s", hparams.n_embd_s(), shape.n_conv_s);
        } else {
            s_l[il] = ggml_format_name(ggml_new_tensor_2d(ctx, GGML_TYPE_F32, hparams.n_embd_s(), n_states * size),
                                       "cache_s_l%d", il);
        }

        if (!padding.empty()) {
            logs[s_l[il]] = new_ring("log", padding.size(), n_ring, 1);
        }

        if (hparams.ple_conv_state() > 0 && hparams.is_ple(il)) {
            p_l[il] =
                new_conv("ple_r", hparams.ple_conv_state(), (hparams.ple_conv_kernel - 1) * hparams.ple_ngram_size);
        }
    }

    for (auto & [_, entry] : ctx_map) {
        ggml_backend_buffer_t buf = ctxs_bufs.emplace(std::move(entry.second), entry.first, "rs cache");

        LLAMA_LOG_INFO("%s: %10s RS buffer size = %8.2f MiB (%u seqs, log of %u tokens)\n", __func__,
                       ggml_backend_buffer_name(buf), ggml_backend_buffer_get_size(buf) / 1024.0 / 1024.0, size,
                       n_ring);
    }
}

bool llama_memory_replay::supports(const llama_model & model) {
    // tensor split and OpenVINO take the layout of a cache tensor from its name
    for (const auto & dev : model.devices) {
        if (strncmp(ggml_backend_dev_name(dev.dev), "OPENVINO", 8) == 0) {
            return false;
        }
    }

    // llama_kv_cache_dsv4 needs no log: its states are rings of inputs already
    if (model.arch == LLM_ARCH_DEEPSEEK4 || model.arch == LLM_ARCH_DEEPSEEK41) {
        return model.split_mode() != LLAMA_SPLIT_MODE_TENSOR && model.hparams.causal_attn;
    }

    return !model.hparams.vocab_only && model.split_mode() != LLAMA_SPLIT_MODE_TENSOR && model.hparams.causal_attn &&
           get_shape(model).n_conv_r > 0;
}

void llama_memory_replay::clear(bool data) {
    llama_memory_recurrent::clear(data);

    seqs.assign(size, {});
}

bool llama_memory_replay::seq_rm(llama_seq_id seq_id, llama_pos p0, llama_pos p1) {
    if (seq_id < 0 && p0 <= 0 && (p1 < 0 || p1 == INT32_MAX)) {
        clear(false);
        return true;
    }

    if ((uint32_t) seq_id >= size) {
        LLAMA_LOG_ERROR("%s: invalid seq_id (%d) - larger than n_seq_max (%d)\n", __func__, seq_id, size);
        return false;
    }

    auto & seq = seqs[seq_id];

    // a range that ends before the last token leaves the state as it is
    if (p1 >= 0 && p1 <= seq.pos.back()) {
        return true;
    }

    if (p0 <= 0) {
        seq = {};
        return true;
    }

    if (!seq_can_rewind(seq_id, p0)) {
        return false;
    }

    while (seq.n_log() > 0 && seq.pos.back() >= p0) {
        seq.pos.pop_back();
        seq.n_past--;
    }

    if (seq.n_near > seq.n_past) {
        seq.n_near = 0;
    }

    // without layers only the position moves back, and by any amount
    seq.pos.back() = std::min(seq.pos.back(), p0 - 1);

    if (seq.pos.back() < 0) {
        seq = {};
    }

    return true;
}

void llama_memory_replay::seq_cp(llama_seq_id seq_id_src, llama_seq_id seq_id_dst, llama_pos p0, llama_pos p1) {
    if (seq_id_src == seq_id_dst || (uint32_t) seq_id_src >= size || (uint32_t) seq_id_dst >= size) {
        return;
    }

    seqs[seq_id_dst] = seqs[seq_id_src];

    if (p0 > 0 || (p1 >= 0 && !seq_rm(seq_id_dst, p1, -1))) {
        LLAMA_LOG_ERROR("%s: cannot copy this part of a recurrent state, leaving seq_id %d empty\n", __func__,
                        seq_id_dst);
        seqs[seq_id_dst] = {};
    }
}

void llama_memory_replay::seq_keep(llama_seq_id seq_id) {
    for (llama_seq_id i = 0; i < (llama_seq_id) size; ++i) {
        if (i != seq_id) {
            seqs[i] = {};
        }
    }
}

void llama_memory_replay::seq_add(llama_seq_id seq_id, llama_pos p0, llama_pos p1, llama_pos shift) {
    if (has_seq(seq_id)) {
        for (auto & pos : seqs[seq_id].pos) {
            pos += in_range(pos, p0, p1) ? shift : 0;
        }

        if (seqs[seq_id].pos.back() < 0) {
            seqs[seq_id] = {};
        }
    }
}

void llama_memory_replay::seq_div(llama_seq_id seq_id, llama_pos p0, llama_pos p1, int d) {
    if (has_seq(seq_id)) {
        for (auto & pos : seqs[seq_id].pos) {
            pos /= in_range(pos, p0, p1) ? d : 1;
        }
    }
}

llama_pos llama_memory_replay::seq_pos_min(llama_seq_id seq_id) const {
    // as with snapshots: callers take this as the position of the state, and ask about a rollback separately
    return seq_pos_max(seq_id);
}

llama_pos llama_memory_replay::seq_pos_max(llama_seq_id seq_id) const {
    return has_seq(seq_id) ? seqs[seq_id].pos.back() : -1;
}

bool llama_memory_replay::seq_can_rewind(llama_seq_id seq_id, llama_pos p0) const {
    const auto & pos = seqs[seq_id].pos;

    return p0 > pos.front() || p0 > pos.back() || is_empty();
}

bool llama_memory_replay::prepare(const std::vector<llama_ubatch> & ubatches) {
    // there is a slot for every sequence
    for (const auto & ubatch : ubatches) {
        for (uint32_t s = 0; s < ubatch.n_seqs_unq; ++s) {
            if ((uint32_t) ubatch.seq_id_unq[s] >= size) {
                LLAMA_LOG_ERROR("%s: seq_id=%d >= n_seq_max=%u Try using a bigger --parallel value\n", __func__,
                                ubatch.seq_id_unq[s], size);
                return false;
            }
        }
    }

    return true;
}

bool llama_memory_replay::find_slot(const llama_ubatch & ubatch) {
    GGML_ASSERT(ubatch.equal_seqs());

    const uint32_t n_tokens = ubatch.n_seq_tokens;

    n = ubatch.n_seqs;

    steps.clear();

    for (uint32_t s = 0; s < n; ++s) {
        const uint32_t i = s * n_tokens;

        auto & seq_ids = cells[s].seq_id;
        seq_ids        = { ubatch.seq_id[i], ubatch.seq_id[i] + ubatch.n_seq_id[i] };

        seq_state seq = seqs[ubatch.seq_id[i][0]];

        for (const llama_seq_id seq_id : seq_ids) {
            seqs[seq_id] = {};
        }

        const int32_t src = seq.slot;

        if (src < 0 || !slot_is_free(src)) {
            seq.slot = find_free_slot();
        }

        steps.push_back({ seq.slot, src, seq.n_past, {} });
        steps.back().passes = advance(seq, ubatch.pos + i, n_tokens);

        for (const llama_seq_id seq_id : seq_ids) {
            seqs[seq_id] = seq;
        }
    }

    return true;
}

std::vector<llama_memory_replay::pass> llama_memory_replay::advance(seq_state & seq, const llama_pos * pos,
                                                                    int64_t n_tokens) const {
    const int32_t row_anchor = seq.slot * n_states;
    const int32_t row_near   = row_anchor + 1;

    const int64_t start = seq.n_past;
    const int64_t end   = start + n_tokens;

    const int64_t old_anchor = start - seq.n_log();
    const int64_t old_near   = seq.n_near;

    // a ubatch that is longer than the window is a prompt, and not a draft that may be taken back
    const bool is_long = n_tokens > n_window;
    const bool waits   = !is_long && end - old_anchor <= n_ring && skips_padding();

    const int64_t anchor = waits ? old_anchor : std::max(old_anchor, end - n_window);

    seq.n_past = end;
    seq.pos.insert(seq.pos.end(), pos, pos + n_tokens);
    seq.pos.erase(seq.pos.begin(), seq.pos.begin() + (anchor - old_anchor));

    if (n_states == 1) {
        return { { old_anchor, anchor, row_anchor, row_anchor }, { anchor, end, row_anchor, -1 } };
    }

    seq.n_near = is_long ? end - 1 : start;

    // a pass starts from the latest state that is not past its end. one that takes no step writes nothing, so it cannot
    // copy the near state into the anchor
    const auto up_to = [&](int64_t i1, int64_t i_anchor, int64_t i_near, int32_t dst) -> pass {
        const bool from_near = i_anchor < i_near && (i_near < i1 || (i_near == i1 && dst == row_near));

        return from_near ? pass{ i_near, i1, row_near, dst } : pass{ i_anchor, i1, row_anchor, dst };
    };

    return {
        up_to(anchor, old_anchor, old_near, row_anchor),
        up_to(seq.n_near, anchor, old_near, row_near),
        up_to(end, anchor, seq.n_near, -1),
    };
}

std::vector<int64_t> llama_memory_replay::get_pass_sizes(int64_t n_tokens, bool reserve) const {
    if (n_states == 1) {
        return { n_tokens, n_window };
    }

    std::vector<int64_t> res = { n_tokens, n_tokens, n_tokens };

    if (reserve || skips_padding()) {
        res = { n_tokens + N_SLACK, n_ring, std::min(n_tokens, n_window) };
    }

    if (reserve) {
        return res;
    }

    if (n_tokens > n_window) {
        res = { res[0], n_window - 1, 1 };
    }

    for (const auto & step : steps) {
        for (size_t p = 0; p < res.size(); ++p) {
            res[p] = std::max(res[p], step.passes[p].i1 - step.passes[p].i0);
        }
    }

    return res;
}

bool llama_memory_replay::has_kernel(const llama_model & model, ggml_backend_dev_t dev) {
    const auto fields = get_shape(model).fields;

    ggml_replay_layout l = {};

    l.is_delta = fields.size() == 4;
    l.n_head   = fields.back().first;
    l.n_row    = fields[1].first / l.n_head;
    l.n_col    = model.hparams.n_embd_s() / fields[1].first;
    l.n_head_k = fields[0].first / l.n_col;
    l.n_decay  = l.is_delta ? fields[2].first / l.n_head : l.n_row == 1 ? l.n_col : 1;

    return ggml_backend_dev_try_replay(dev, ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), &l);
}

void llama_memory_replay::use_kernels(const llama_model & model, bool offload) {
    cpu_only = model.devices.empty();

    std::map<ggml_backend_dev_t, bool> usable;

    for (size_t il = 0; il < s_l.size(); ++il) {
        auto * dev = offload ? model.dev_layer(il) : ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);

        if (logs.count(s_l[il]) && !usable.count(dev)) {
            usable[dev] = has_kernel(model, dev);
        }

        if (logs.count(s_l[il]) && usable[dev]) {
            in_place[s_l[il]] = dev;

            // the CPU keeps the nodes that snapshots have, and so their bits
            if (ggml_backend_dev_type(dev) != GGML_BACKEND_DEVICE_TYPE_CPU && ggml_backend_dev_fuses_replay(dev)) {
                fusing.insert(dev);
            }
        }
    }
}

bool llama_memory_replay::skips_padding() const {
    return in_place.size() == logs.size();
}

ggml_tensor * llama_memory_replay::get_log(const ggml_tensor * s) const {
    return logs.at(s);
}

uint32_t llama_memory_replay::get_n_rows(const ggml_tensor * t) const {
    return rings.count(t) ? rings.at(t) : n_states;
}

uint32_t llama_memory_replay::get_n_conv(const ggml_tensor * t) const {
    return rings.count(t) ? rings.at(t) - n_ring : 0;
}

int32_t llama_memory_replay::get_row(int32_t slot, uint32_t n_rows, int64_t i) {
    return slot * n_rows + (i + n_rows) % n_rows;
}

bool llama_memory_replay::has_seq(llama_seq_id seq_id) const {
    return (uint32_t) seq_id < size && seqs[seq_id].slot >= 0;
}

bool llama_memory_replay::slot_is_free(int32_t slot) const {
    return std::none_of(seqs.begin(), seqs.end(), [&](const seq_state & seq) { return seq.slot == slot; });
}

int32_t llama_memory_replay::find_free_slot() {
    int32_t slot = 0;

    while (!slot_is_free(slot)) {
        slot++;
    }

    GGML_ASSERT((uint32_t) slot < size);

    // the first sequence in an empty memory gets slot 0, and the buffers may have held anything before
    for (const auto & [_, log] : logs) {
        if (slot == 0) {
            ggml_backend_tensor_set(log, padding.data(), (log->ne[1] - 1) * log->nb[1], log->nb[1]);
        }
    }

    return slot;
}

std::vector<ggml_tensor *> llama_memory_replay::state_tensors(bool with_logs) const {
    std::vector<ggml_tensor *> res;

    for (size_t il = 0; il < r_l.size(); ++il) {
        res.insert(res.end(), { r_l[il], p_l[il] });
    }

    for (auto * s : s_l) {
        res.insert(res.end(), { s, with_logs && logs.count(s) ? logs.at(s) : nullptr });
    }

    res.erase(std::remove(res.begin(), res.end(), nullptr), res.end());

    return res;
}

std::vector<std::pair<uint32_t, uint32_t>> llama_memory_replay::state_rows(const ggml_tensor * t,
                                                                           const seq_state &   seq) const {
    if (ggml_is_empty(t)) {
        return {};
    }

    // the near state is not saved: the next ubatch makes it again
    if (!rings.count(t)) {
        return { { seq.slot * n_states, 1 } };
    }

    const uint32_t n_rows = get_n_rows(t);
    const uint32_t n_used = get_n_conv(t) + seq.n_log();

    std::vector<std::pair<uint32_t, uint32_t>> res;

    for (uint32_t i = 0; i < n_used; i += res.back().second) {
        const uint32_t row = get_row(seq.slot, n_rows, seq.n_past - n_used + i);

        res.emplace_back(row, std::min(n_used - i, n_rows - row % n_rows));
    }

    return res;
}

void llama_memory_replay::state_write(llama_io_write_i & io, llama_seq_id seq_id, llama_state_seq_flags flags) const {
    auto seqs = this->seqs;

    // a log that is about to be folded starts at the near state, which leaves the least to do
    for (auto & seq : seqs) {
        const int64_t n_after = seq.n_past - seq.n_near;

        if ((flags & LLAMA_STATE_SEQ_FLAGS_NO_LOG) && n_states > 1 && n_after < seq.n_log()) {
            seq.pos.erase(seq.pos.begin(), seq.pos.end() - n_after - 1);
            seq.is_near = true;
        }
    }

    std::vector<llama_seq_id> ids;

    for (llama_seq_id i = 0; i < (llama_seq_id) size; ++i) {
        if (has_seq(i) && (seq_id == -1 || seq_id == i)) {
            ids.push_back(i);
        }
    }

    // the cells as llama_memory_recurrent writes them, one per sequence
    write_val<uint32_t>(io, ids.size());

    for (const llama_seq_id id : ids) {
        write_val<llama_pos>(io, seqs[id].pos.back());
        write_val<uint32_t>(io, seq_id == -1);

        if (seq_id == -1) {
            write_val(io, id);
        }
    }

    write_val<uint32_t>(io, STATE_FORMAT);
    write_val<uint32_t>(io, hparams.n_layer());

    for (const llama_seq_id id : ids) {
        write_val<uint32_t>(io, seqs[id].n_log());
        io.write(seqs[id].pos.data(), seqs[id].n_log() * sizeof(llama_pos));
    }

    for (auto * t : state_tensors(true)) {
        write_val<int32_t>(io, t->type);
        write_val<uint64_t>(io, t->nb[1]);

        for (const llama_seq_id id : ids) {
            for (const auto & [row, n_rows] : state_rows(t, seqs[id])) {
                io.write_tensor(t, (row + (seqs[id].is_near && !rings.count(t))) * t->nb[1], n_rows * t->nb[1]);
            }
        }
    }
}

void llama_memory_replay::state_read(llama_io_read_i & io, llama_seq_id seq_id, llama_state_seq_flags flags) {
    require(seq_id >= -1 && seq_rm(seq_id, -1, -1), "invalid seq_id");

    try {
        state_read_impl(io, seq_id, flags);
    } catch (...) {
        seq_rm(seq_id, -1, -1);
        throw;
    }
}

void llama_memory_replay::state_read_impl(llama_io_read_i & io, llama_seq_id seq_id, llama_state_seq_flags flags) {
    const uint32_t n_cells = read_val<uint32_t>(io);
    require(n_cells <= (seq_id == -1 ? size : 1), "too many cells in the recurrent state");

    std::vector<seq_state> saved(n_cells);

    for (auto & cell : saved) {
        cell.slot = find_free_slot();
        cell.pos  = { read_val<llama_pos>(io) };
        require(cell.pos[0] >= 0 && cell.pos[0] < INT32_MAX, "invalid position in a recurrent cell");

        const uint32_t n_seq_id = read_val<uint32_t>(io);
        require((n_seq_id > 0) == (seq_id == -1), "invalid number of sequences in a recurrent cell");

        for (uint32_t i = 0; i < std::max(n_seq_id, 1u); ++i) {
            const llama_seq_id id = seq_id == -1 ? read_val<llama_seq_id>(io) : seq_id;
            require((uint32_t) id < size && !has_seq(id), "invalid seq_id in a recurrent cell");

            seqs[id] = cell;
        }
    }

    // a state of llama_memory_recurrent loads with an empty log; it cannot be on the device of this context
    const uint32_t format  = read_val<uint32_t>(io);
    const bool     has_log = format == STATE_FORMAT;

    require(has_log || (format == 0 && !(flags & LLAMA_STATE_SEQ_FLAGS_ON_DEVICE)),
            "unknown format of the recurrent state");
    require(read_val<uint32_t>(io) == hparams.n_layer(), "mismatched layer count");

    for (auto & cell : saved) {
        cell.n_past = has_log ? read_val<uint32_t>(io) : 0;
        require(cell.n_past <= n_ring, "the replay log of the state is longer than n_rs_seq");

        cell.pos.insert(cell.pos.begin(), cell.n_past, 0);
        io.read(cell.pos.data(), cell.n_past * sizeof(llama_pos));

        std::replace_if(seqs.begin(), seqs.end(), [&](const seq_state & seq) { return seq.slot == cell.slot; }, cell);
    }

    for (auto * t : state_tensors(has_log)) {
        // without a log, a conv history is one row with the tokens of each channel side by side
        const uint32_t n_cols = has_log || ggml_is_empty(t) ? 0 : get_n_conv(t);

        if (has_log || std::find(p_l.begin(), p_l.end(), t) == p_l.end()) {
            require(read_val<int32_t>(io) == t->type, "mismatched type of a recurrent tensor");
        }
        require(read_val<uint64_t>(io) == t->nb[1] * std::max(n_cols, 1u), "mismatched row size of a recurrent tensor");

        for (const auto & cell : saved) {
            if (n_cols == 0) {
                for (const auto & [row, n_rows] : state_rows(t, cell)) {
                    io.read_tensor(t, row * t->nb[1], n_rows * t->nb[1]);
                }
                continue;
            }

            std::vector<float> cols(n_cols * t->ne[0]);
            std::vector<float> rows(cols.size());

            io.read(cols.data(), cols.size() * sizeof(float));

            for (size_t i = 0; i < cols.size(); ++i) {
                rows[(i % n_cols) * t->ne[0] + i / n_cols] = cols[i];
            }

            ggml_backend_tensor_set(t, rows.data(), state_rows(t, cell)[0].first * t->nb[1], n_cols * t->nb[1]);
        }
    }
}

//
// llama_memory_recurrent
//

namespace {

// a memory that loads what any mode and window has saved
template <typename T> class llama_memory_folding : public T {
  public:
    template <typename... Args>
    llama_memory_folding(const llama_model & model, Args... args) : T(model, args...), model(model) {}

    void state_write(llama_io_write_i & io, llama_seq_id seq_id, llama_state_seq_flags flags) const override {
        if (flags & LLAMA_STATE_SEQ_FLAGS_CELLS) {
            return;
        }

        if (!is_replay || !(flags & LLAMA_STATE_SEQ_FLAGS_NO_LOG)) {
            return T::state_write(io, seq_id, flags);
        }

        require(!(flags & LLAMA_STATE_SEQ_FLAGS_ON_DEVICE), "a state on the device keeps its replay log");

        llama_io_pipe pipe;

        T::state_write(pipe, seq_id, flags);
        llama_memory_fold(model, *this, pipe, io, -1, -1, flags & LLAMA_STATE_SEQ_FLAGS_SIZE_ONLY);
    }

    void state_read(llama_io_read_i & io, llama_seq_id seq_id, llama_state_seq_flags flags) override {
        if (flags & LLAMA_STATE_SEQ_FLAGS_CELLS) {
            return;
        }

        llama_io_pipe pipe(&io);

        if constexpr (is_replay) {
            llama_memory_fold(model, *this, io, pipe, this->n_window, this->n_ring, false);
        } else {
            llama_memory_fold(model, *this, io, pipe, -1, -1, false);
        }

        T::state_read(pipe, seq_id, flags);
    }

  private:
    static constexpr bool is_replay = std::is_same_v<T, llama_memory_replay>;

    const llama_model & model;
};

} // namespace

llama_memory_recurrent * llama_memory_recurrent::create(const llama_model & model, bool no_alloc, ggml_type type_r,
                                                        ggml_type type_s, bool offload, uint32_t mem_size,
                                                        uint32_t n_seq_max, uint32_t n_rs_seq, llama_rs_mode rs_mode,
                                                        const layer_filter_cb & filter) {
    if (rs_mode >= LLAMA_RS_MODE_REPLAY) {
        auto * res =
            new llama_memory_folding<llama_memory_replay>(model, no_alloc, offload, n_seq_max, n_rs_seq, filter);

        // RWKV has no kernel
        if (rs_mode == LLAMA_RS_MODE_REPLAY && model.hparams.wkv_head_size == 0) {
            res->use_kernels(model, offload);
        }

        return res;
    }

    return new llama_memory_folding<llama_memory_recurrent>(model, no_alloc, type_r, type_s, offload, mem_size,
                                                            n_seq_max, n_rs_seq, filter);
}

static llama_replay_cost get_replay_cost(const llama_model & model, ggml_backend_dev_t dev) {
    // RWKV has no kernel, and a step of Mamba-1 takes an exponential for each value of the state
    const bool is_rwkv   = model.hparams.wkv_head_size > 0;
    const bool is_mamba1 = model.arch == LLM_ARCH_MAMBA || model.arch == LLM_ARCH_JAMBA;

    if (ggml_backend_dev_type(dev) == GGML_BACKEND_DEVICE_TYPE_CPU) {
        return is_rwkv || is_mamba1 || !ggml_backend_dev_supports_replay(dev) ? LLAMA_REPLAY_COST_SLOW
                                                                              : LLAMA_REPLAY_COST_FREE;
    }

    if (is_rwkv || llama_memory_replay::get_shape(model).fields.empty() ||
        !llama_memory_replay::has_kernel(model, dev)) {
        return LLAMA_REPLAY_COST_PORTABLE;
    }

    // these have products between the convolution and the scan, so nothing is fused
    const bool is_apart = is_mamba1 || model.arch == LLM_ARCH_PLAMO2;

    return ggml_backend_dev_fuses_replay(dev) && !is_apart ? LLAMA_REPLAY_COST_FREE : LLAMA_REPLAY_COST_SMALL;
}

llama_replay_cost llama_model_get_replay_cost(const llama_model * model, bool offload_kqv) {
    if (!llama_memory_replay::supports(*model)) {
        return LLAMA_REPLAY_COST_SLOW;
    }

    std::set<ggml_backend_dev_t> devices;

    for (uint32_t il = 0; il < model->hparams.n_layer(); ++il) {
        devices.insert(offload_kqv ? model->dev_layer(il) : ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    }

    llama_replay_cost res = LLAMA_REPLAY_COST_FREE;

    for (ggml_backend_dev_t dev : devices) {
        res = std::max(res, get_replay_cost(*model, dev));
    }

    return res;
}

//
// llama_memory_recurrent_context
//

const llama_memory_replay * llama_memory_recurrent_context::get_replay() const {
    return dynamic_cast<const llama_memory_replay *>(mem);
}
