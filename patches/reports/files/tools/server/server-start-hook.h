#pragma once

// says where the start of each request came from, and why no more of it was reused. it tells nothing of a prompt's text

#include "server-reuse-hook.h"

struct server_start_hook : server_hook {
    using server_hook::server_hook;

    bool after_load() override {
        found.assign(host.slots.size(), {});

        return true;
    }

    // the launch may clear or evict the nearest prompt
    void before_select(const server_task & task) override {
        const auto source = server_reuse::find_nearest(host.get_slot_infos(), host.prompt_cache.get(), task);

        next = { source.n_want };

        if (const server_prompt * prompt = source.prompt) {
            const bool is_busy = source.id_slot != -1 && host.slots[source.id_slot].is_processing();

            next.n_servable = is_busy ? 0 : server_reuse::get_servable(*prompt, source.n_want);

            if (lora_should_clear_cache(prompt->lora, host.get_task_lora(task)) ||
                (prompt->i_alora >= 0 && prompt->i_alora < source.n_want)) {
                next.why = &LORA;
            } else if (prompt->marks.shifted) {
                next.why = &SHIFTED;
            }
        }

        if (host.prompt_cache) {
            for (auto & state : host.prompt_cache->states) {
                state.prompt.marks.source = "memory";
            }
        }
    }

    void before_launch(server_slot & slot, const server_task &) override { found[slot.id] = next; }

    void after_rewind(const server_slot & slot, const server_rewind & rewind) override {
        nearest & cur = found[slot.id];

        int32_t n_match = rewind.n_common;

        hooks.each(&server_hook::find_junction, slot, n_match);

        if (n_match > cur.n_match) {
            cur = { n_match };
        }

        const bool is_recurrent = hooks.get<server_reuse_hook>().reuse.enabled;

        if (!slot.task->params.cache_prompt || slot.task->is_stateless()) {
            cur.why = &OFF;
        } else if (slot.alora_invocation_start >= 0 && slot.alora_invocation_start <= cur.n_match) {
            cur.why = &LORA;
        } else if (!cur.why) {
            const bool had_it = rewind.n_common >= cur.n_match;

            cur.why = had_it || (is_recurrent && cur.n_servable <= rewind.n_past) ? &NO_CHECKPOINT : &NOT_COPIED;
        }
    }

    void before_prompt(server_slot & slot) override {
        const nearest cur = std::exchange(found[slot.id], {});

        const char * source = std::exchange(slot.prompt.marks.source, "slot");

        if (!slot.task->need_sampling()) {
            return;
        }

        const int32_t n_kept  = slot.prompt.n_tokens();
        const int32_t n_match = std::max(cur.n_match, n_kept);
        const int32_t n_again = n_match - n_kept;

        const auto [i_message, role] = find_message(*slot.task, n_match);

        source = n_kept > 0 ? source : "none";

        // clients take each value in timings for a number, so a source or a cause is named by its key
        json & fields = slot.stats.start;

        fields = { { "cache_match_n", n_match }, { "cache_again_n", n_again } };

        if (n_kept > 0) {
            fields[string_format("cache_from_%s_n", source)] = n_kept;
        }
        if (role) {
            fields["cache_match_message"] = i_message;
        }
        if (n_again > 0 && cur.why) {
            fields[string_format("cache_again_%s_n", cur.why->name)] = n_again;
        }

        const std::string where = role ? string_format(", in message %d (%s)", i_message, role) : "";
        const std::string why = n_again > 0 && cur.why ? string_format(" (%s: %s)", cur.why->name, cur.why->text) : "";

        SLT_INF(
            slot,
            "prompt of %d tokens: %d kept, source = %s; parts from the nearest cached prompt at token %d%s; %d matching tokens decoded again%s\n",
            slot.task->n_tokens(), n_kept, source, n_match, where.c_str(), n_again, why.c_str());
    }

  private:
    struct cause {
        const char * name;
        const char * text;
    };

    static constexpr cause OFF           = { "cache_off", "the request turned cache_prompt off" };
    static constexpr cause LORA          = { "lora", "they were decoded with other LoRA adapters" };
    static constexpr cause SHIFTED       = { "shifted", "their context was shifted" };
    static constexpr cause NO_CHECKPOINT = { "no_checkpoint", "no state was kept nearer to that token" };
    static constexpr cause NOT_COPIED    = { "not_copied",
                                             "they are held elsewhere, and could not be copied or were not worth it" };

    struct nearest {
        int32_t n_match    = 0;
        int32_t n_servable = 0;

        const cause * why = nullptr;
    };

    nearest              next;
    std::vector<nearest> found;

    // the index and the role of the message that has token n, as the template marks them; no role if it marks none
    static std::pair<int32_t, const char *> find_message(const server_task & task, size_t n) {
        const auto & spans = task.params.message_spans.spans;

        if (spans.empty()) {
            return { 0, nullptr };
        }

        // a system prompt may have no mark, and a first token may come before any message
        const bool has_lead = spans[0].pos > 1 && spans[0].role != COMMON_CHAT_ROLE_SYSTEM;

        if (has_lead && n < spans[0].pos) {
            return { 0, "system" };
        }

        const int32_t i =
            std::count_if(spans.begin() + 1, spans.end(), [&](const auto & span) { return span.pos <= n; });

        return { i + has_lead, common_chat_role_to_string(spans[i].role) };
    }
};

static const bool server_has_start = server_hooks::add<server_start_hook>();
