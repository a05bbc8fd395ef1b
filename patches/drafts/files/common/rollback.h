#pragma once

// how a context takes tokens back, if the user has not said

#include "common.h"

#include <functional>

// call once the speculative types are final
void common_params_settle_drafts(common_params & params);

// gives a target on the CPU snapshots for the drafts of a draft model
void common_add_draft_window(const common_params & params, llama_context_params & cparams);

// whether all of the model runs on the CPU
bool common_params_is_cpu(const common_params & params);

// these create the target's and the draft model's context, with the rollback that suits the model's devices
// they refer to params, which for the draft model come from common_base_params_to_speculative
std::function<llama_context *(llama_model *, llama_context_params)> common_target_init(const common_params & params);
std::function<llama_context *(llama_model *, llama_context_params)> common_draft_init(const common_params & params);

// a context with a replay log takes no checkpoints, so a draft is cut to the length of the log; ctx can be null
int32_t common_context_limit_draft(const llama_context * ctx, int32_t n_draft);
