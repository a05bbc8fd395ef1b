#pragma once

// a request whose prefix another slot is still decoding waits for that, and forks from it

#include "server-reuse-hook.h"

struct server_sharing_hook : server_hook {
    using server_hook::server_hook;

    bool after_load() override {
        waits.assign(host.slots.size(), {});

        return true;
    }

    // a prompt that comes back from the prompt cache has cells of its own
    void before_select(const server_task &) override {
        if (host.prompt_cache) {
            for (auto & state : host.prompt_cache->states) {
                state.prompt.marks.id_cells = -1;
            }
        }
    }

    // clearing it would free few cells, and its next turn would need room for a copy of the shared ones
    bool keeps_cells(const server_slot & slot) override {
        const server_prompt & prompt  = slot.prompt;
        const auto            running = host.get_running();

        return prompt.marks.id_cells >= 0 && std::any_of(running.begin(), running.end(), [&](const auto * other) {
                   return other->prompt.marks.id_cells == prompt.marks.id_cells &&
                          2 * server_reuse::get_common(prompt.tokens, *other->task) >= prompt.n_tokens();
               });
    }

    void before_prompt(server_slot & slot) override {
        if (slot.prompt.marks.id_cells < 0 || slot.prompt.tokens.empty()) {
            slot.prompt.marks.id_cells = slot.task->id;
        }
    }

    void before_batch() override {
        for (const auto & slot : host.slots) {
            if (!is_waiting(slot)) {
                waits[slot.id] = {};
            }
        }

        for (auto * slot : host.get_running()) {
            if (slot->state == SLOT_STATE_STARTED && can_follow(*slot)) {
                follow(*slot);
            }
        }
    }

    bool is_waiting(const server_slot & slot) override {
        return slot.state == SLOT_STATE_STARTED && waits[slot.id].id_task == slot.task->id;
    }

    bool is_stop(const server_slot & slot) override {
        return std::any_of(waits.begin(), waits.end(), [&](const wait & cur) {
            return cur.id_owner == slot.task->id && cur.n_tokens == slot.prompt.n_tokens();
        });
    }

    // the fewest tokens of a request that cannot end before this slot has decoded more
    int32_t count_nearest_end(const server_slot & slot) const {
        int32_t res = slot.task->n_tokens();

        for (const auto & other : host.slots) {
            if (other.state == SLOT_STATE_STARTED && waits[other.id].id_owner == slot.task->id) {
                res = std::min(res, other.task->n_tokens());
            }
        }

        return res;
    }

  private:
    // fewer tokens are not worth a batch that ends early
    static constexpr int32_t n_gain_min = 32;

    struct wait {
        int id_task  = -1;
        int id_owner = -1;

        const server_slot * owner = nullptr;

        int32_t n_tokens = 0;
    };

    std::vector<wait> waits;

    server_reuse_hook & get_reuse() const { return hooks.get<server_reuse_hook>(); }

    // with cache_prompt off, an answer must not depend on other requests
    static bool can_share(const server_slot & slot) {
        return slot.task->params.cache_prompt && slot.alora_invocation_start < 0;
    }

    // --cache-reuse may keep more of the slot's own prompt than its start
    bool can_follow(const server_slot & slot) const {
        const server_reuse & reuse = get_reuse().reuse;

        return can_share(slot) && reuse.can_borrow && llama_get_memory(host.ctx_tgt) &&
               llama_get_causal_attn(host.ctx_tgt) &&
               (reuse.enabled || slot.task->params.n_cache_reuse == 0 || slot.prompt.tokens.empty());
    }

    void follow(server_slot & slot) {
        const bool has_waited = is_waiting(slot);

        wait & cur = waits[slot.id];

        if (has_waited && cur.owner->task && cur.owner->task->id == cur.id_owner &&
            cur.owner->state != SLOT_STATE_STARTED && cur.owner->prompt.n_tokens() < cur.n_tokens) {
            return;
        }

        const int32_t n_enough = get_reuse().count_done(slot) + get_reuse().reuse.n_cost_borrow + n_gain_min;

        const auto [source, n_ready] = find_ready(slot, has_waited);

        cur = find_owner(slot, std::max(n_enough, n_ready + n_gain_min));

        if (cur.owner) {
            SLT_TRC(slot, "waiting for slot %d to decode %d shared tokens\n", cur.owner->id, cur.n_tokens);
        } else if (n_ready >= n_enough) {
            fork(*source, slot);
        } else if (has_waited) {
            // the owner has gone past the place, or its prompt to the prompt cache
            hooks.each(&server_hook::before_select, *slot.task);

            if (!hooks.any(&server_hook::take_prompt, slot, *slot.task, false) && host.prompt_cache &&
                !slot.prompt_load(*host.prompt_cache, slot.task->tokens, slot.lora)) {
                slot.prompt_clear();
            }

            slot.prompt.lora = slot.lora;
        }
    }

    // the slot whose sequence serves the most tokens as it stands. an idle one counts only as an owner that has ended
    std::pair<server_slot *, int32_t> find_ready(const server_slot & slot, bool has_waited) const {
        const bool can_cut = !get_reuse().reuse.enabled && llama_model_n_swa(llama_get_model(host.ctx_tgt)) == 0;

        std::pair<server_slot *, int32_t> res = { nullptr, 0 };

        for (auto & other : host.slots) {
            const server_prompt & prompt = other.prompt;

            const bool is_own = other.state == SLOT_STATE_PROCESSING_PROMPT || other.state == SLOT_STATE_GENERATING;

            if (!(is_own || (has_waited && !other.is_processing())) || prompt.marks.n_exact < prompt.n_tokens() ||
                prompt.marks.shifted || prompt.i_alora >= 0 || !are_lora_equal(prompt.lora, slot.lora) ||
                llama_memory_seq_pos_max(llama_get_memory(host.ctx_tgt), other.id) + 1 != prompt.tokens.pos_next()) {
                continue;
            }

            const int32_t n = server_reuse::get_common(prompt.tokens, *slot.task);

            if (n > res.second && (can_cut || n == prompt.n_tokens())) {
                res = { &other, n };
            }
        }

        return res;
    }

    // the slot that is going to decode the most of these tokens. one that has not begun must be older, so none wait in a circle
    wait find_owner(const server_slot & slot, int32_t n_min) {
        wait res;

        for (const auto * other : host.get_running()) {
            const bool has_begun = other->state == SLOT_STATE_PROCESSING_PROMPT;
            const bool is_next =
                other->state == SLOT_STATE_STARTED && other->task->id < slot.task->id && !is_waiting(*other);

            if (!(has_begun || is_next) || !can_share(*other) || !are_lora_equal(other->lora, slot.lora)) {
                continue;
            }

            const int32_t n = server_reuse::get_common(other->task->tokens, *slot.task);

            if (n >= n_min && n > res.n_tokens && n > get_reuse().count_done(*other)) {
                res = { slot.task->id, other->task->id, other, n };
            }
        }

        return res;
    }

    void fork(server_slot & source, server_slot & slot) {
        // all of the forks then share one checkpoint
        get_reuse().pin(source);

        source.copy_prompt_to(slot);

        std::vector<uint8_t> data;

        if (common_speculative_get_state(host.spec.get(), source.id, data)) {
            common_speculative_set_state(host.spec.get(), slot.id, data);
        }

        slot.prompt.marks.source = "other_slot";
    }
};

static const bool server_has_sharing = server_hooks::add<server_sharing_hook>();
