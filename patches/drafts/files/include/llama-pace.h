#pragma once

// Chooses how many tokens to draft, from how many guesses have been right.
//
// Only counts go into this, and never times. The sizes of its batches can round a text's logits, and a text has to repeat.

#include "llama.h"

#ifdef __cplusplus
extern "C" {
#endif

struct llama_pace {
    // Shares of a round without a draft.
    double cost_token;      // verifying one more token
    double cost_drafting;   // making one
    double cost_checkpoint; // saving a checkpoint, or restoring it

    // A longer draft needs a checkpoint.
    int32_t n_window;

    // The guesses that were right and wrong. Older ones count for less.
    double n_right;
    double n_wrong;
};

// Has the costs that were measured for the model's kind of device.
LLAMA_API struct llama_pace llama_pace_init(const struct llama_model * model, int32_t n_window, double cost_drafting);

// Returns the length that pays best, from 0 to n_max, in a batch that n_seqs sequences share.
LLAMA_API int32_t llama_pace_get_depth(const struct llama_pace * pace, int32_t n_max, int32_t n_seqs);

// Notes that n_right guesses in a row were right, and whether the one after them was wrong.
LLAMA_API void llama_pace_update(struct llama_pace * pace, int32_t n_right, bool is_wrong);

#ifdef __cplusplus
}
#endif
