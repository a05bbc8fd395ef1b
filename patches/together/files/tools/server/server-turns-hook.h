#pragma once

// shares each batch among the prompts, so that a long one neither holds up the other requests nor starves

#include "server-reuse-hook.h"

struct server_turns_hook : server_hook {
    using server_hook::server_hook;

    void before_prompts(int32_t n_room) override {
        shares.assign(host.slots.size(), INT32_MAX);

        // a prompt is long if it needs more than one batch
        std::vector<prompt> short_ones;
        std::vector<prompt> long_ones;

        server_slot * oldest      = nullptr;
        bool          has_replies = false;

        for (auto * slot : host.get_running()) {
            if (hooks.any(&server_hook::is_waiting, *slot)) {
                continue;
            }

            oldest = oldest ? oldest : slot;

            if (slot->state == SLOT_STATE_GENERATING) {
                has_replies = true;
            } else if (!oldest->can_batch_with(*slot)) {
                // or requests with other adapters could keep the oldest one out for ever
                shares[slot->id] = 0;
            } else {
                const int32_t n_left = slot->task->n_tokens() - hooks.get<server_reuse_hook>().count_done(*slot);

                (n_left > (int32_t) llama_n_batch(host.ctx_tgt) ? long_ones : short_ones)
                    .push_back({ slot->id, n_left });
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
