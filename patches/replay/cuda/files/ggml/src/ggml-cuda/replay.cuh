#pragma once

#include "common.cuh"

// the ops of ggml-replay.h and ggml-replay-fused.h
bool ggml_cuda_supports_replay(const ggml_tensor * op);

void ggml_cuda_op_replay(ggml_backend_cuda_context & ctx, ggml_tensor * dst);

void ggml_cuda_op_replay_front(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
void ggml_cuda_op_replay_back(ggml_backend_cuda_context & ctx, ggml_tensor * dst);
