#pragma once

// shares each batch among the prompts, so that a long one neither holds up the other requests nor starves

#include "server-sharing-hook.h"

struct server_turns_hook : server_hook {
    using server_hook::server_hook;

    void before_prompts(int32_t n_room) override {
        shares.assign(host.slots.size(), INT32_MAX);

        std::vector<prompt> prompts;

        const server_slot * first       = nullptr;
        bool                has_replies = false;

        for (const auto * slot : host.get_running()) {
            if (hooks.any(&server_hook::is_waiting, *slot)) {
                continue;
            }

            first = first ? first : slot;

            if (slot->state == SLOT_STATE_GENERATING) {
                has_replies = true;
            } else {
                prompts.push_back({ slot->id, hooks.get<server_sharing_hook>().count_nearest_end(*slot) -
                                                  hooks.get<server_reuse_hook>().count_done(*slot) });
            }
        }

        // a prompt is long if it needs more than one batch
        const auto is_short = [&](const prompt & cur) { return cur.n_left <= (int32_t) llama_n_batch(host.ctx_tgt); };

        // a batch has one set of adapters. the oldest request chooses it, and a short prompt does so every other time
        if (!has_replies) {
            const auto it = std::find_if(prompts.begin(), prompts.end(), is_short);

            has_overtaken = !has_overtaken && it != prompts.end() && !first->can_batch_with(host.slots[it->id]);

            first = has_overtaken ? &host.slots[it->id] : first;
        }

        std::vector<prompt> short_ones;
        std::vector<prompt> long_ones;

        for (const auto & cur : prompts) {
            if (first->can_batch_with(host.slots[cur.id])) {
                (is_short(cur) ? short_ones : long_ones).push_back(cur);
            } else {
                shares[cur.id] = 0;
            }
        }

        if (short_ones.size() + long_ones.size() == 1 && (long_ones.empty() || !has_replies)) {
            return;
        }

        // the others wait for the whole batch
        int32_t n_long = has_replies || !short_ones.empty() ? llama_n_ubatch(host.ctx_tgt) : n_room;

        if (long_ones.empty() || (has_replies && ++n_rounds % n_rounds_per_turn != 0)) {
            n_long = 0;
        }

        const int32_t n_reserved = std::min(n_long, n_room / 2);

        for (const auto & cur : short_ones) {
            // a prompt of no tokens still has to get its answer
            shares[cur.id] = std::min(std::max(1, cur.n_left), n_room - n_reserved);
            n_room -= shares[cur.id];
        }

        share_out(long_ones, std::min(n_long, n_room));
    }

    bool is_waiting(const server_slot & slot) override { return shares[slot.id] <= 0; }

    bool is_stop(const server_slot & slot) override { return --shares[slot.id] <= 0; }

  private:
    // on a CPU, a round of replies takes about as long as ten tokens of a prompt, and on a GPU as forty
    static constexpr uint32_t n_rounds_per_turn = 8;

    struct prompt {
        int     id;
        int32_t n_left;
    };

    // for each slot, the tokens that its prompt may still add to this batch
    std::vector<int32_t> shares;

    uint32_t n_rounds = 0;

    bool has_overtaken = false;

    // prompts of like length end sooner one after the other. so only a far shorter one gets a half beside the oldest
    void share_out(const std::vector<prompt> & prompts, int32_t n_room) {
        if (prompts.empty()) {
            return;
        }

        for (const auto & cur : prompts) {
            shares[cur.id] = 0;
        }

        const auto shortest = std::min_element(prompts.begin(), prompts.end(),
                                               [](const auto & a, const auto & b) { return a.n_left < b.n_left; });

        shares[shortest->id]  = shortest->n_left <= prompts[0].n_left / 2 ? n_room / 2 : 0;
        shares[prompts[0].id] = n_room - shares[shortest->id];
    }
};

static const bool server_has_turns = server_hooks::add<server_turns_hook>();
