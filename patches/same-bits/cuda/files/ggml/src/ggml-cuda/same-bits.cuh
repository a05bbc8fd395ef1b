#pragma once

// the kernels for nodes of a few tokens that have GGML_TENSOR_FLAG_SAME_BITS, see ggml-few-tokens.h

#include "common.cuh"
#include "ggml-few-tokens.h"
#include "ggml-same-bits.h"

// the number of tokens by which to choose the kernel for a node that has n
static inline int64_t ggml_cuda_same_bits_width(const ggml_tensor * node, int64_t n) {
    return node->flags & GGML_TENSOR_FLAG_SAME_BITS && n <= GGML_FEW_TOKENS ? GGML_FEW_TOKENS : n;
}

// these return false if the product is for the usual kernels
bool ggml_cuda_same_bits_mul_mat(ggml_backend_cuda_context & ctx, const ggml_tensor * src0, const ggml_tensor * src1,
                                 ggml_tensor * dst);
bool ggml_cuda_same_bits_mul_mat_id(ggml_backend_cuda_context & ctx, ggml_tensor * dst);

// false if a fusion that starts with this node would depend on its number of tokens
bool ggml_cuda_same_bits_may_fuse(int device, const ggml_tensor * node);

enum ggml_few_tokens ggml_cuda_few_tokens(int device, const ggml_tensor * weights);
