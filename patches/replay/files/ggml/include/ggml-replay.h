#pragma once

#include "ggml.h"
#include "ggml-backend.h"

// an op that runs a recurrence on its states in place, over a log of earlier inputs and then new tokens
//
// it is a GGML_OP_CUSTOM with a tag and no function. a backend that does not know the tag refuses it like any custom op,
// and ggml_op, and with it the RPC protocol, stay as they are

#ifdef __cplusplus
extern "C" {
#endif

enum ggml_replay_type {
    GGML_REPLAY_NONE,      // not this op
    GGML_REPLAY_DELTA_NET, // as ggml_gated_delta_net; the inputs are q, k, v, g, beta
    GGML_REPLAY_SSM_SCAN,  // as ggml_ssm_scan;        the inputs are C, B, x, dt [n_head, 1, n_tokens, n_seqs], A
};

// the widest row of a state that a backend other than the CPU has to take
#define GGML_REPLAY_MAX_COLS 256

// states: one per row; updated. the op runs on the backend that has them
// log:    one token per row: k, v, g, beta, or B, x, dt. its last row stands for a step that does nothing
// rows:   I32 [n_logged, n_seqs], the rows of the log to run before the new tokens
// plan:   I32 [3*n_passes, n_seqs], for each pass: its number of steps, the state to start from, the state to write or -1
//
// the passes share out the n_logged + n_tokens steps in order. steps that do nothing come first in a pass, and a pass
// that has no others writes nothing
// there are up to 3 passes, and the first has at least n_tokens steps
//
// the result has the outputs [n_embd_head, n_head, n_tokens, n_seqs], then the last n_tail tokens of each sequence
// as rows for the log
GGML_API struct ggml_tensor * ggml_replay(struct ggml_context * ctx, enum ggml_replay_type type,
                                          struct ggml_tensor * states, struct ggml_tensor * log,
                                          struct ggml_tensor * rows, struct ggml_tensor * plan,
                                          struct ggml_tensor * inputs[5], int n_tail);

GGML_API enum ggml_replay_type ggml_replay_get_type(const struct ggml_tensor * op);

// whether the device has the op for states of ordinary size
GGML_API bool ggml_backend_dev_supports_replay(ggml_backend_dev_t dev);

// whether the device also has the ops that ggml_replay_fuse puts into a graph
GGML_API bool ggml_backend_dev_fuses_replay(ggml_backend_dev_t dev);

// marks an op whose states are on such a device
GGML_API void ggml_replay_set_fusable(struct ggml_tensor * op);
GGML_API bool ggml_replay_is_fusable(const struct ggml_tensor * op);

// replaces the small nodes before and after each marked op by one node on either side
GGML_API void ggml_replay_fuse(struct ggml_context * ctx, struct ggml_cgraph * gf);

// what a kernel needs to know, in floats; it fits in the push constants of any Vulkan device
struct ggml_replay_layout {
    uint32_t is_delta;
    uint32_t n_col; // of a head's state
    uint32_t n_row;
    uint32_t n_head;
    uint32_t n_head_k;
    uint32_t n_decay; // values of g or A per head: 1 or n_col
    uint32_t n_tokens;
    uint32_t n_seqs;
    uint32_t n_logged;
    uint32_t n_plan;
    uint32_t n_tail;
    uint32_t pad_row;
    uint32_t nb[5][4]; // of each input: an offset, which is 0 unless the backend sets it, then its strides
};

GGML_API struct ggml_replay_layout ggml_replay_get_layout(const struct ggml_tensor * op);

// whether the device has the op for states of this shape, is_delta to n_decay, and gives the CPU's results with it
// the first call runs the op, and those that are fused around it, on a small input. warns if they differ
GGML_API bool ggml_backend_dev_try_replay(ggml_backend_dev_t dev, ggml_backend_dev_t cpu,
                                          const struct ggml_replay_layout * shape);

#ifdef __cplusplus
}
#endif
