#pragma once

// two ops that stand for all the small nodes around ggml_replay, so that a recurrent layer takes three launches:
//
//   input products -> front -> ggml_replay -> back -> output product
//
// no model builds them. ggml_replay_fuse puts them into a finished graph. like ggml_replay, each is a GGML_OP_CUSTOM with
// a tag, writes to its first source, and runs on the backend that has that source
//
// a matrix below has a row for each token, sequence after sequence. its rows may be apart

#include "ggml-replay.h"

enum ggml_replay_stage {
    GGML_REPLAY_STAGE_NONE,
    GGML_REPLAY_STAGE_FRONT,
    GGML_REPLAY_STAGE_BACK,
};

GGML_API ggml_replay_stage ggml_replay_get_stage(const ggml_tensor * op);

//
// front: the convolution with its ring, SiLU, the norms of q and k, and the gates
//

constexpr int GGML_REPLAY_TAPS     = 4;
constexpr int GGML_REPLAY_MAX_SPAN = 128;

// what becomes of z, the gate plus its bias
enum ggml_replay_gate : int16_t {
    GGML_REPLAY_GATE_NONE,
    GGML_REPLAY_GATE_PLAIN,    // z, and there is no beta
    GGML_REPLAY_GATE_SOFTPLUS, // softplus(z)*A
    GGML_REPLAY_GATE_BOUNDED,  // bound*sigmoid(-z*A)
};

struct ggml_replay_front_params {
    int32_t n_span;   // channels in a head: a multiple of 4, up to GGML_REPLAY_MAX_SPAN
    int32_t n_normed; // this many heads, the first ones, become rms_norm(x, eps)/sqrt(n_span)
    float   eps;
    float   bound;

    ggml_replay_gate gate;

    bool has_bias;
};

struct ggml_replay_front_srcs {
    ggml_tensor * ring;    // [n_channels, _], updated; n_channels is a multiple of 4
    ggml_tensor * read;    // I32 [GGML_REPLAY_TAPS - 1, n_seqs], the rows of the tokens before the new ones
    ggml_tensor * write;   // I32, the rows for the last tokens of each sequence
    ggml_tensor * x;       // a matrix
    ggml_tensor * weights; // [GGML_REPLAY_TAPS, n_channels]
    ggml_tensor * bias;    // the rest may be null
    ggml_tensor * gate;    // a matrix
    ggml_tensor * gate_bias;
    ggml_tensor * A;    // a value for each head
    ggml_tensor * beta; // a matrix, before its sigmoid
};

// the result has three matrices without gaps: the channels, the gates and beta
GGML_API ggml_tensor * ggml_replay_front(ggml_context * ctx, const ggml_replay_front_srcs & srcs,
                                         ggml_replay_front_params params);

// what a kernel needs; strides are in floats
struct ggml_replay_front_args : ggml_replay_front_params {
    float *         ring;
    const int32_t * read;
    const int32_t * write;
    const float *   x;
    const float *   weights;
    const float *   bias;
    const float *   z;
    const float *   z_bias;
    const float *   A;
    const float *   beta;

    float * dst;
    float * dst_gates;
    float * dst_beta;

    int64_t s_ring;
    int64_t s_x;
    int64_t s_z;
    int64_t s_beta;

    int32_t n_channels;
    int32_t n_gates;
    int32_t n_head; // of A and beta
    int32_t n_tokens;
    int32_t n_seqs;
    int32_t n_written;

    float scale;
};

GGML_API ggml_replay_front_args ggml_replay_get_front_args(const ggml_tensor * op);

//
// back: the write into the log, and the gated norm
//

// y is the output of the recurrence
enum ggml_replay_norm : int32_t {
    GGML_REPLAY_NORM_SILU,    // rms_norm(y)*weights*silu(z)
    GGML_REPLAY_NORM_SIGMOID, // rms_norm(y)*weights*sigmoid(z)
    GGML_REPLAY_NORM_MAMBA,   // rms_norm(silu(z)*(y + x*D))*weights
};

struct ggml_replay_back_params {
    int32_t n_span; // values that are normed together: a multiple of 4
    float   eps;

    ggml_replay_norm norm;
};

struct ggml_replay_back_srcs {
    ggml_tensor * log;     // updated
    ggml_tensor * write;   // I32, the row of the log for each that the result has
    ggml_tensor * result;  // of ggml_replay
    ggml_tensor * weights; // for one span, or for all of a token's
    ggml_tensor * z;       // a matrix
    ggml_tensor * x;       // a matrix; null but for Mamba
    ggml_tensor * D;       // a value for each head; likewise
};

// the result is a matrix without gaps
GGML_API ggml_tensor * ggml_replay_back(ggml_context * ctx, const ggml_replay_back_srcs & srcs,
                                        ggml_replay_back_params params);

struct ggml_replay_back_args : ggml_replay_back_params {
    float *         log;
    const int32_t * write;
    const float *   y;
    const float *   tail;
    const float *   weights;
    const float *   z;
    const float *   x;
    const float *   D;

    float * dst;

    int64_t s_z;
    int64_t s_x;

    int32_t n_embd;
    int32_t n_embd_head; // values that share one of D
    int32_t n_weights;
    int32_t n_tokens;  // of all sequences
    int32_t n_logged;  // the width of the log
    int32_t n_written; // of all sequences
};

GGML_API ggml_replay_back_args ggml_replay_get_back_args(const ggml_tensor * op);
