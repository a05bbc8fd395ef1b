#pragma once

// gives server_reuse the slots: it chooses a task's prompt, takes it back, and takes checkpoints at its stops

#include "server-checkpoint-policy.h"
#include "server-reuse.h"

struct server_reuse_hook : server_hook {
    using server_hook::server_hook;

    server_reuse reuse;

    bool after_load() override {
        reuse.init(host.params, host.ctx_tgt, host.ctx_dft, host.spec.get());

        stops.assign(host.slots.size(), {});

        for (auto & slot : host.slots) {
            slot.state_flags = reuse.state_flags;
        }

        return true;
    }

    void before_select(const server_task &) override {
        for (auto & slot : host.slots) {
            if (reuse.enabled && !slot.is_processing()) {
                slot.prompt.marks.n_reach = reuse.get_reach(slot.prompt, slot.id, true);

                stops[slot.id].clear();
            }
        }
    }

    bool take_prompt(server_slot & slot, const server_task & task, bool save_first) override {
        if (!reuse.enabled || task.is_stateless()) {
            return false;
        }

        // a slot that has just reached a stop would take its checkpoint only with its next batch
        for (auto & other : host.slots) {
            reuse.checkpoint(other.prompt, other.id, stops[other.id]);
        }

        server_prompt_cache * const cache = host.prompt_cache.get();

        const auto find_source = [&](const server_prompt_cache * among) {
            return reuse.find_source(host.get_slot_infos(), slot.id, among, task, host.get_task_lora(task));
        };

        // note: saving can evict the source
        if (cache && (save_first || find_source(cache).prompt)) {
            slot.prompt_save(*cache);
        }

        // a cached prompt may not fit in the KV cache
        for (auto * among : { cache, (server_prompt_cache *) nullptr }) {
            const auto source = find_source(among);

            if (!source.prompt || reuse.load(source, among, slot.prompt, slot.id)) {
                break;
            }

            SLT_WRN(slot, "%s", "failed to load the prompt to reuse\n");
            slot.prompt_clear();
        }

        if (cache) {
            cache->update();
        }

        return true;
    }

    void find_junction(const server_slot & slot, int32_t & n) override {
        n = std::max(n, server_reuse::find_nearest(host.get_slot_infos(), host.prompt_cache.get(), *slot.task).n_want);
    }

    void rewind(server_slot & slot, server_rewind & res) override {
        if (!reuse.enabled) {
            return;
        }

        int32_t n_junction = 0;

        hooks.each(&server_hook::find_junction, slot, n_junction);

        const auto kept =
            reuse.rewind(slot.prompt, slot.id, res.n_common, reuse.get_reach(slot.prompt, slot.id, false));

        stops[slot.id] = reuse.plan(slot.prompt, *slot.task, kept.n_past, n_junction, host.get_slot_infos());

        res.n_held          = slot.task->params.cache_prompt ? n_junction : 0;
        res.n_past          = kept.n_past;
        res.from_checkpoint = !!kept.ckpt;
    }

    // checkpoints may have been restored since, or dropped with their prompt
    void before_batch() override { after_checkpoints_grew(); }

    void before_tokens(server_slot & slot) override {
        if (reuse.checkpoint(slot.prompt, slot.id, stops[slot.id])) {
            after_checkpoints_grew();
        }
    }

    bool is_stop(const server_slot & slot) override {
        return !stops[slot.id].empty() && slot.prompt.n_tokens() >= stops[slot.id].front();
    }

    bool takes_checkpoints() override { return reuse.enabled; }

    void after_checkpoints_grew() override {
        std::vector<server_prompt *> prompts;

        for (auto & slot : host.slots) {
            prompts.push_back(&slot.prompt);
        }

        reuse.limit(prompts);
    }

    bool clear_shifted(server_slot & slot, int32_t n_keep) override {
        reuse.clear_shifted(slot.prompt, n_keep);

        return true;
    }

    void after_shift(server_slot & slot, int32_t n) override {
        slot.prompt.marks.n_exact = std::min(slot.prompt.marks.n_exact, n);
    }

    void before_save(server_slot & slot) override {
        reuse.keep_reach(slot.prompt, slot.id);

        after_checkpoints_grew();
    }

    void to_notes(const server_slot & slot, json & notes) override { server_reuse::to_notes(slot.prompt, notes); }

    void from_notes(server_slot & slot, const json & notes) override { server_reuse::from_notes(notes, slot.prompt); }

    // how many of its task's tokens the slot has or will keep
    int32_t count_done(const server_slot & slot) const {
        return slot.state == SLOT_STATE_STARTED && slot.task->params.cache_prompt
                   ? reuse.get_kept(slot.prompt, slot.id, server_reuse::get_common(slot.prompt.tokens, *slot.task))
               : slot.state == SLOT_STATE_STARTED ? 0
                                                  : slot.prompt.n_tokens();
    }

    // another prompt parts from the slot's where that now ends
    void pin(server_slot & slot) {
        auto & prompt = slot.prompt;
        auto & cur    = stops[slot.id];

        const int32_t n = prompt.n_tokens();

        if (cur.empty() || (!prompt.checkpoints.empty() && prompt.checkpoints.back()->n_tokens == n)) {
            return;
        }

        if (cur.front() > n) {
            cur.push_front(n);
            prompt.marks.spare.insert(n);
        }

        prompt.marks.pins = server_checkpoint_pins(prompt.marks.pins, { n });

        before_tokens(slot);
    }

  private:
    // for each slot, the token counts at which its task takes checkpoints
    std::vector<std::deque<int32_t>> stops;
};

static const bool server_has_reuse = server_hooks::add<server_reuse_hook>();
