#pragma once

#include "ggml-backend.h"

// a GPU backend that has the function below heeds GGML_TENSOR_FLAG_SAME_BITS in a narrower way than the CPU: a node of
// up to this many tokens of one sequence takes the kernels that a node of one token takes
#define GGML_FEW_TOKENS 8

enum ggml_few_tokens {
    GGML_FEW_TOKENS_NONE, // this device does not heed the flag
    GGML_FEW_TOKENS_SLOW, // each further token takes time
    GGML_FEW_TOKENS_FAST, // a kernel needs about as long for GGML_FEW_TOKENS as for one, and serves without the flag too
};

// "ggml_backend_few_tokens": how the device multiplies these weights
typedef enum ggml_few_tokens (*ggml_backend_few_tokens_t)(ggml_backend_dev_t dev, const struct ggml_tensor * weights);
