#pragma once

// how many tokens an MTP head drafts on CUDA, if the user has not said. no clock is read, so a request repeats

#include "common.h"

constexpr int32_t COMMON_MTP_DEPTH_MAX = 5;

// sets the depth for the model's formats and cards, and the window to match
void common_mtp_depth_choose(common_params_speculative & spec, const llama_model * model,
                             llama_context_params & cparams);

// cuts a draft if n_slots share the batch
int32_t common_mtp_depth_limit(const common_params_speculative & spec, int32_t n_slots, int32_t n_draft);
