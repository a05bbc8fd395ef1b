#pragma once

#include "ggml.h"

// With this flag on a node, the CPU backend gives each token the same bits whatever else the node computes, and with any
// number of threads. See ggml-cpu/same-bits/same-bits.h, and ggml-few-tokens.h for CUDA.
#define GGML_TENSOR_FLAG_SAME_BITS (1 << 16)

// Such a node of GGML_OP_FLASH_ATTN_EXT or GGML_OP_TOP_K may have a source at this index: I32 [n, ne3], for each slice the
// columns below n in the order of their positions, then -1. A column below n that is left out has to be masked.
// The columns from n on follow as they are.
#define GGML_SAME_BITS_SRC_ORDER 6

// With that source, GGML_OP_FLASH_ATTN_EXT also has one at this index: I32 [n + 1, ne3], for each slice the number of its
// spans, and then where each ends in the order. The cells of a span have the same position/GGML_SAME_BITS_SPAN.
#define GGML_SAME_BITS_SRC_SPANS 7
#define GGML_SAME_BITS_SPAN 512

// Goes up whenever a kernel changes its order of additions, so that stored states can be told apart.
#define GGML_SAME_BITS_VERSION 2

// "ggml_backend_same_bits_is_tuned": whether the flag costs no time in a product with these weights
typedef bool (*ggml_backend_same_bits_is_tuned_t)(const struct ggml_tensor * weights);
