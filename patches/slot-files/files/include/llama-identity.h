#pragma once

// Tells whether a stored state was computed by the model that is loaded.

#include "llama.h"

#ifdef __cplusplus
extern "C" {
#endif

// Starts to hash the model's weights in the background. Call it once, before any other thread uses the model.
// The result for each large file is kept in the folder dir, which may be NULL, so that the next load need not read it.
LLAMA_API void llama_model_identify(const struct llama_model * model, const char * dir);

// Waits for the identity, which is 32 hexadecimal digits and a null. It covers every byte of the weights, and every key
// and override but those that only describe the model. The file's name and its split into parts do not count.
// Returns false if the model has none, because its file cannot be read or has changed since it was loaded.
LLAMA_API bool llama_model_get_identity(const struct llama_model * model, char * identity);

#ifdef __cplusplus
}
#endif
