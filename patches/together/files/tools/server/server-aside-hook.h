#pragma once

// when a unified cache is full, the newest request is set aside, and goes on once there is room again

#include "server-reuse-hook.h"

struct server_aside_hook : server_hook {
    using server_hook::server_hook;

    bool after_load() override {
        size_taken = 0;

        return true;
    }

    bool make_room(server_batch & batch, int32_t off) override {
        if (host.try_clear_idle_slots()) {
            return true;
        }

        const auto started = get_started();

        auto all = get_embeddings();

        all.insert(all.end(), started.begin(), started.end());

        if (!host.params.kv_unified || started.empty() || all.size() < 2 ||
            !std::count(all.begin(), all.end(), &host.slots[batch.tokens[off].id_slot])) {
            return false;
        }

        // the others add their tokens to the next batch again. the server has taken out all drafts by now
        for (auto * slot : all) {
            const int32_t n = std::count_if(batch.tokens.begin() + off, batch.tokens.end(),
                                            [&](const auto & token) { return token.id_slot == slot->id; });

            if (n > 0) {
                slot->prompt.tokens.keep_first(slot->prompt.n_tokens() - n);
                slot->i_batch = -1;
                slot->state   = slot->state == SLOT_STATE_DONE_PROMPT ? SLOT_STATE_PROCESSING_PROMPT : slot->state;
            }
        }

        batch.truncate(off);

        set_aside(*started.back());

        return true;
    }

    // a reply shifts its context before the batch has any tokens
    bool free_cells(const server_slot & slot) override {
        auto others = get_started();

        others.erase(std::remove(others.begin(), others.end(), &slot), others.end());

        if (!host.params.kv_unified || slot.state != SLOT_STATE_GENERATING || others.empty()) {
            return false;
        }

        set_aside(*others.back());

        return true;
    }

    // the other slots may have tokens in the batch, so they give way only when this one goes on
    bool retry_media(server_slot & slot) override {
        if (!host.params.kv_unified || has_room(slot.task->n_tokens() - slot.prompt.n_tokens())) {
            return false;
        }

        if (host.try_clear_idle_slots()) {
            return true;
        }

        const auto started = get_started();

        if (started.size() < 2 || !std::count(started.begin(), started.end(), &slot)) {
            return false;
        }

        set_aside(slot);

        return true;
    }

    void before_batch() override {
        // a request that was cancelled
        for (auto it = aside.begin(); it != aside.end();) {
            const auto & task = host.slots[it->second.id_slot].task;

            it = task && task->id == it->first ? std::next(it) : aside.erase(it);
        }

        while (!aside.empty() && make_way(aside.begin()->second)) {
            resume(std::move(aside.extract(aside.begin()).mapped()));
        }

        charge_cache();
    }

    // or new embeddings could keep a request aside for ever
    bool is_waiting(const server_slot & slot) override {
        return !aside.empty() && slot.state == SLOT_STATE_STARTED && slot.task->need_embd();
    }

    void describe(const server_slot & slot, json & fields) override {
        fields["is_set_aside"] = slot.task && aside.count(slot.task->id) > 0;
    }

  private:
    // a request goes on beside older ones only if each has room for this many more tokens
    static constexpr int32_t n_margin = 64;

    struct request {
        int        id_slot;
        slot_state state;

        size_t n_beside; // the requests that went on without it

        server_prompt_cache_state saved; // without data, its tokens are decoded again
    };

    // by their tasks' ids, which is the oldest first
    std::map<int, request> aside;

    // from the limit of the prompt cache
    size_t size_taken = 0;

    // the requests that have cells of their own prompt, the oldest first
    std::vector<server_slot *> get_started() const {
        auto res = host.get_running();

        res.erase(
            std::remove_if(res.begin(), res.end(), [](const auto * slot) { return slot->state == SLOT_STATE_STARTED; }),
            res.end());

        return res;
    }

    // those that keep their cells from one batch to the next. they are never set aside
    std::vector<server_slot *> get_embeddings() const {
        std::vector<server_slot *> res;

        for (auto & slot : host.slots) {
            if ((slot.state == SLOT_STATE_PROCESSING_PROMPT || slot.state == SLOT_STATE_DONE_PROMPT) &&
                slot.task->need_embd() && slot.can_split()) {
                res.push_back(&slot);
            }
        }

        return res;
    }

    // this counts the cells that slots share once for each
    bool has_room(int64_t n_more, const std::vector<server_slot *> & slots) const {
        for (const auto * slot : slots) {
            n_more += slot->prompt.n_tokens();
        }

        return n_more <= llama_n_ctx(host.ctx_tgt);
    }

    bool has_room(int64_t n_more) const {
        std::vector<server_slot *> all;

        for (auto & slot : host.slots) {
            all.push_back(&slot);
        }

        return has_room(n_more, all);
    }

    size_t get_size() const {
        size_t res = 0;

        for (const auto & [id, cur] : aside) {
            res += cur.saved.size();
        }

        return res;
    }

    // these states take their memory from the prompt cache, which cannot evict them
    void charge_cache() {
        server_prompt_cache * cache = host.prompt_cache.get();

        if (cache && cache->limit_size > 0 && (size_taken > 0 || !aside.empty())) {
            const size_t limit = cache->limit_size + size_taken;

            size_taken = std::min(get_size(), limit - 1);

            if (std::exchange(cache->limit_size, limit - size_taken) > limit - size_taken) {
                cache->update();
            }
        }
    }

    void set_aside(server_slot & slot) {
        request cur = { slot.id, slot.state, get_started().size() - 1, { slot.prompt.clone(), {} } };

        const llama_state_seq_flags flags = slot.state_flags | LLAMA_STATE_SEQ_FLAGS_KEEP_MASKED;

        const auto save = [&](llama_context * ctx, common_state_data & data) {
            data.resize(ctx ? llama_state_seq_get_size_ext(ctx, slot.id, flags) : 0);
            data.resize(ctx ? llama_state_seq_get_data_ext(ctx, data.data(), data.size(), slot.id, flags) : 0);
        };

        // --cache-ram 0 turns off the prompt cache only
        const int64_t mib = host.params.cache_ram_mib != 0 ? host.params.cache_ram_mib : common_params().cache_ram_mib;

        const bool fits =
            mib < 0 || get_size() + llama_state_seq_get_size_ext(host.ctx_tgt, slot.id, flags) <= (size_t) mib << 20;

        // nothing else could bring back the state of such a reply
        const bool is_needed = slot.state == SLOT_STATE_GENERATING &&
                               (slot.truncated || slot.prompt.i_alora >= 0 ||
                                slot.prompt.tokens.get_text_tokens().size() < slot.prompt.tokens.size());

        if (slot.prompt.n_tokens() > 0 && (fits || is_needed)) {
            save(host.ctx_tgt, cur.saved.data.main);
            save(host.ctx_dft, cur.saved.data.drft);
        } else {
            cur.saved.prompt.checkpoints.clear();
        }

        SLT_WRN(slot, "the KV cache is full, setting the request aside with %d tokens (%.1f MiB)\n",
                slot.prompt.n_tokens(), cur.saved.size() / 1024.0 / 1024.0);

        slot.prompt_clear();
        slot.state = SLOT_STATE_WAIT_OTHER;

        aside[slot.task->id] = std::move(cur);

        charge_cache();
    }

    // frees the cells that the request needs, unless older ones need them
    bool make_way(const request & cur) {
        const server_task & task = *host.slots[cur.id_slot].task;

        const int32_t n_need = std::max(cur.saved.prompt.n_tokens(), task.n_tokens()) + 1;

        auto started = get_started();

        if (!get_embeddings().empty()) {
            return false;
        }

        if (!started.empty() && started.front()->task->id < task.id &&
            (started.size() >= cur.n_beside || !has_room(n_need + n_margin * (started.size() + 1), started))) {
            return false;
        }

        for (; !started.empty() && !has_room(n_need, started); started.pop_back()) {
            set_aside(*started.back());
        }

        if (!has_room(n_need)) {
            hooks.each(&server_hook::before_select, task);
            host.move_idle_slots();
        }

        while (!has_room(n_need) && host.try_clear_idle_slots()) {
        }

        return true;
    }

    void resume(request cur) {
        server_slot & slot = host.slots[cur.id_slot];

        const auto load = [&](llama_context * ctx, const common_state_data & data) {
            return !data.empty() && llama_state_seq_set_data(ctx, data.data(), data.size(), slot.id) == data.size();
        };

        slot.state  = cur.state;
        slot.prompt = std::move(cur.saved.prompt);

        slot.prompt.marks.id_cells = -1;

        SLT_INF(slot, "going on with %d tokens\n", slot.prompt.n_tokens());

        if (load(host.ctx_tgt, cur.saved.data.main)) {
            // without its sequence the drafter only guesses worse
            load(host.ctx_dft, cur.saved.data.drft);
        } else if (slot.state == SLOT_STATE_PROCESSING_PROMPT) {
            slot.prompt.tokens.clear();
            slot.prompt.checkpoints.clear();
            slot.stats.n_prompt_cached = 0;
        } else if (!cur.saved.data.main.empty() || !decode_again(slot)) {
            slot.prompt_clear();
            host.fail(slot, "failed to restore the request after it was set aside");
        }
    }

    bool decode_again(server_slot & slot) const {
        common_set_adapter_lora(host.ctx_tgt, slot.lora);
        llama_set_embeddings(host.ctx_tgt, false);

        bool ok = false;

        host.queue.yield_to_queue(
            [&] { ok = common_context_redecode(host.ctx_tgt, slot.id, slot.prompt.tokens.get_text_tokens()); });

        slot.catch_up_draft();

        return ok;
    }
};

static const bool server_has_aside = server_hooks::add<server_aside_hook>();
