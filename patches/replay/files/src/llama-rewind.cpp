// which mode a context has, and how far each kind of memory can go back

#include "llama-context.h"
#include "llama-ext.h"
#include "llama-impl.h"
#include "llama-kv-cache-dsa-iswa.h"
#include "llama-kv-cache-dsv4.h"
#include "llama-kv-cache-iswa.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-memory-replay.h"

#include <algorithm>
#include <cstring>

llama_rs_mode llama_rs_mode_from_env(uint32_t & n_rs_seq) {
    const char * window = getenv("LLAMA_RS_WINDOW");
    const char * replay = getenv("LLAMA_GDN_REPLAY");

    if (window && *window && n_rs_seq == 0) {
        if (strlen(window) < 7 && strspn(window, "0123456789") == strlen(window)) {
            n_rs_seq = atoi(window);
        } else {
            LLAMA_LOG_WARN("%s: ignoring LLAMA_RS_WINDOW=%s, expected a number of tokens\n", __func__, window);
        }
    }

    if (!replay || !*replay || strcmp(replay, "0") == 0) {
        return LLAMA_RS_MODE_SNAPSHOTS;
    }

    if (strcmp(replay, "portable") == 0) {
        return LLAMA_RS_MODE_REPLAY_PORTABLE;
    }

    if (strcmp(replay, "1") != 0) {
        LLAMA_LOG_WARN("%s: ignoring LLAMA_GDN_REPLAY=%s, expected 0, 1 or portable\n", __func__, replay);
        return LLAMA_RS_MODE_SNAPSHOTS;
    }

    return LLAMA_RS_MODE_REPLAY;
}

llama_rs_mode llama_get_rs_mode(const llama_context * ctx) {
    return ctx->get_cparams().rs_mode;
}

llama_pos llama_memory_seq_n_rewind(llama_memory_t mem, llama_seq_id seq_id) {
    if (!mem || seq_id < 0) {
        return 0;
    }

    const llama_pos end = mem->seq_pos_max(seq_id) + 1;

    // the first position from which the rest can be removed
    llama_pos lo = 1;
    llama_pos hi = end;

    while (lo < hi) {
        const llama_pos mid = lo + (hi - lo) / 2;

        if (mem->seq_can_rewind(seq_id, mid)) {
            hi = mid;
        } else {
            lo = mid + 1;
        }
    }

    return hi > 1 ? end - hi : end;
}

size_t llama_memory_rs_size(llama_memory_t mem) {
    return mem ? mem->get_rs_size() : 0;
}

size_t llama_state_seq_save_file_no_log(llama_context * ctx, const char * filepath, llama_seq_id seq_id,
                                        const llama_token * tokens, size_t n_token_count) {
    ctx->synchronize();

    try {
        return ctx->state_seq_save_file(seq_id, filepath, tokens, n_token_count, LLAMA_STATE_SEQ_FLAGS_NO_LOG);
    } catch (const std::exception & err) {
        LLAMA_LOG_ERROR("%s: error saving sequence state file: %s\n", __func__, err.what());
        return 0;
    }
}

bool llama_kv_cache_dsa_iswa::seq_can_rewind(llama_seq_id seq_id, llama_pos p0) const {
    // removing the whole sequence always succeeds, but must not count: the caller bisects over p0
    return !kv_swa->seq_rm_breaks_swa(*kv_dsa, seq_id, std::max(p0, kv_dsa->seq_pos_min(seq_id) + 1), -1);
}

bool llama_kv_cache_iswa::seq_can_rewind(llama_seq_id seq_id, llama_pos p0) const {
    // removing the whole sequence always succeeds, but must not count: the caller bisects over p0
    return !kv_swa->seq_rm_breaks_swa(*kv_base, seq_id, std::max(p0, kv_base->seq_pos_min(seq_id) + 1), -1);
}

bool llama_kv_cache_dsv4::seq_can_rewind(llama_seq_id seq_id, llama_pos p0) const {
    return rs_idx[seq_id] == 0 && seq_pos_max(seq_id) - p0 < (llama_pos) rs_max[seq_id] &&
           kv_raw->seq_can_rewind(seq_id, p0);
}

size_t llama_kv_cache_dsv4::get_rs_size() const {
    size_t res = 0;

    for (const auto * state : { csa_state.get(), hca_state.get(), lid_state.get() }) {
        for (const auto & [_, size] : state->memory_breakdown()) {
            res += size;
        }
    }

    return res;
}

bool llama_memory_hybrid::seq_can_rewind(llama_seq_id seq_id, llama_pos p0) const {
    return mem_recr->seq_can_rewind(seq_id, p0);
}

size_t llama_memory_hybrid::get_rs_size() const {
    return mem_recr->get_rs_size();
}

bool llama_memory_hybrid_iswa::seq_can_rewind(llama_seq_id seq_id, llama_pos p0) const {
    return mem_recr->seq_can_rewind(seq_id, p0) && mem_attn->seq_can_rewind(seq_id, p0);
}

size_t llama_memory_hybrid_iswa::get_rs_size() const {
    return mem_recr->get_rs_size();
}

bool llama_memory_recurrent::seq_can_rewind(llama_seq_id seq_id, llama_pos p0) const {
    const auto & cell = cells[cells[seq_id].tail];

    return cell.seq_id.size() == 1 && (is_empty() || (rs_idx[seq_id] == 0 && cell.pos - p0 < (llama_pos) cell.rs_max));
}

size_t llama_memory_recurrent::get_rs_size() const {
    size_t res = 0;

    // unlike total_size(), this knows the size with no_alloc too
    for (const auto & [_, size] : memory_breakdown()) {
        res += size;
    }

    return res;
}
