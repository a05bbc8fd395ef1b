#pragma once

// cuts each draft to what its contexts can take back, and to what pays

#include "draft-bits.h"
#include "mtp-depth.h"
#include "rollback.h"
#include "server-draft-pacer.h"

struct server_drafts_hook : server_hook {
    using server_hook::server_hook;

    bool after_load() override {
        const auto & spec = host.params.speculative;

        pacer.enabled =
            spec.pace && !spec.has_synth() && !host.ctx_dft && llama_memory_rs_size(llama_get_memory(host.ctx_tgt)) > 0;
        pacer.start = llama_pace_init(llama_get_model(host.ctx_tgt), llama_n_rs_seq(host.ctx_tgt), 0.0);

        return true;
    }

    void limit_draft(const server_slot & slot, int32_t n_generating, int & n_max) override {
        const auto & spec = host.params.speculative;

        // the draft context may have to take back the sampled token too
        n_max = common_context_limit_draft(host.ctx_dft, n_max + 1) - 1;
        n_max = common_context_limit_draft(spec.gdn_replay ? host.ctx_tgt : nullptr, n_max);
        n_max = common_mtp_depth_limit(spec, std::max(1, n_generating), n_max);

        if (n_generating == 1) {
            n_max = common_same_bits_limit_draft(host.ctx_tgt, slot.prompt.n_tokens(), n_max);
        }
    }

    void before_drafts(const std::vector<server_slot *> & slots, int32_t n_generating) override {
        for (const auto * slot : slots) {
            auto & n_max = common_speculative_get_draft_params(host.spec.get(), slot->id).n_max;

            n_max = pacer.limit(slot->id, slot->task->id, slot->spec_prompt, slot->sampled, n_max, n_generating);
        }
    }

    void after_drafts(const std::vector<server_slot *> & slots) override {
        for (auto * slot : slots) {
            pacer.drafted(slot->id, slot->spec_draft);
        }
    }

    bool can_take_back(uint32_t n) override {
        return llama_get_rs_mode(host.ctx_tgt) >= LLAMA_RS_MODE_REPLAY && n <= llama_n_rs_seq(host.ctx_tgt);
    }

    // the target takes the rejected tokens back, but a draft model without a window has to start from its checkpoint
    void after_verification(server_slot & slot, size_t n_kept, size_t n_draft) override {
        if (!host.ctx_dft || host.seq_rm_type_dft != COMMON_CONTEXT_SEQ_RM_TYPE_FULL || n_kept > n_draft) {
            return;
        }

        const auto & ckpt = slot.spec_ckpt;

        GGML_ASSERT(ckpt.load_dft(host.ctx_dft, slot.id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY));
        llama_memory_seq_rm(llama_get_memory(host.ctx_dft), slot.id, ckpt.pos_max + 1, -1);

        common_batch kept(host.ctx_tgt);

        for (size_t i = 0; i < n_kept; ++i) {
            kept.add(slot.prompt.tokens[ckpt.n_tokens + i], ckpt.pos_max + 1 + i, slot.id, false);
        }

        if (!common_speculative_process(host.spec.get(), kept)) {
            throw std::runtime_error("failed to process the accepted draft");
        }
    }

  private:
    server_draft_pacer pacer;
};

static const bool server_has_drafts = server_hooks::add<server_drafts_hook>();
