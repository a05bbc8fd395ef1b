#pragma once

#include "llama-pace.h"
#include "server-common.h"

#include <map>

// chooses how much of an n-gram draft to verify, from how well the drafts of its task have done
//
// such a draft is free to make, so a slot always makes one. if verifying it would not pay, its first token is kept as a
// guess, which shows when the text has become predictable again
struct server_draft_pacer {
    bool enabled = false;

    // for a new task
    llama_pace start = {};

    // call before a slot drafts after tokens and sampled, in a batch of n_slots; returns the most tokens that it should draft
    int32_t limit(int id_slot, int id_task, const llama_tokens & tokens, llama_token sampled, int32_t n_max,
                  int32_t n_slots);

    // call with the result; clears it if it is only a guess
    void drafted(int id_slot, llama_tokens & draft);

  private:
    struct slot_record {
        int id_task = -1;

        llama_pace pace = {};

        // drafts that were verified in full and failed early, less those that did not
        int32_t n_failed = 0;

        // the last draft, and the index that its first token would have in the slot
        llama_tokens guess;
        size_t       i_guess = 0;

        bool is_probe = false;
        bool is_full  = false;
    };

    std::map<int, slot_record> records;
};
