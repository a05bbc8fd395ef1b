#pragma once

#include "ggml.h"

// runs the op of ggml-replay.h, and rounds exactly as GGML_OP_GATED_DELTA_NET and GGML_OP_SSM_SCAN do
void ggml_cpu_replay(struct ggml_tensor * dst, int ith, int nth);

// runs an op of ggml-replay-fused.h
void ggml_cpu_replay_fused(struct ggml_tensor * dst, int ith, int nth);
