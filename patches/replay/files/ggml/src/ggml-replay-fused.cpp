#include "ggml-replay-fused.h"

#include "ggml-cpp.h"
#include "ggml-impl.h"

#include <cmath>
#include <cstring>
#include <vector>

// the parameters that follow those of a custom op; the tag lies where that of ggml_replay does
enum { PARAM_TAG = 8, PARAM_STAGE, PARAM_OWN };

static constexpr int32_t FUSED_TAG = 0x01465052; // "RPF", then the version

template <typename params_t>
static ggml_tensor * new_op(ggml_context * ctx, ggml_replay_stage stage, int64_t ne, std::vector<ggml_tensor *> srcs,
                            const params_t & params) {
    static_assert(PARAM_OWN * sizeof(int32_t) + sizeof(params) <= GGML_MAX_OP_PARAMS, "too many parameters");

    ggml_tensor * res = ggml_custom_4d(ctx, GGML_TYPE_F32, ne, 1, 1, 1, nullptr, 0, nullptr, GGML_N_TASKS_MAX, nullptr);

    // some loops over the sources end at the first null, so another source stands in for one that is missing
    for (size_t i = 0; i < srcs.size(); ++i) {
        res->src[i] = srcs[i] ? srcs[i] : srcs[0];
    }

    ggml_set_op_params_i32(res, PARAM_TAG, FUSED_TAG);
    ggml_set_op_params_i32(res, PARAM_STAGE, stage);

    memcpy(res->op_params + PARAM_OWN, &params, sizeof(params));

    return res;
}

static float * floats(const ggml_tensor * op, int i) {
    return (float *) op->src[i]->data;
}

static int64_t stride(const ggml_tensor * op, int i) {
    return op->src[i]->nb[1] / sizeof(float);
}

ggml_replay_stage ggml_replay_get_stage(const ggml_tensor * op) {
    const bool is_fused = op->op == GGML_OP_CUSTOM && ggml_get_op_params_i32(op, PARAM_TAG) == FUSED_TAG;

    return is_fused ? (ggml_replay_stage) ggml_get_op_params_i32(op, PARAM_STAGE) : GGML_REPLAY_STAGE_NONE;
}

ggml_tensor * ggml_replay_front(ggml_context * ctx, const ggml_replay_front_srcs & s, ggml_replay_front_params params) {
    GGML_ASSERT(s.x->ne[0] == s.ring->ne[0] && s.x->ne[0] % 4 == 0 && s.read->ne[0] == GGML_REPLAY_TAPS - 1);
    GGML_ASSERT(params.n_span % 4 == 0 && params.n_span <= GGML_REPLAY_MAX_SPAN);
    GGML_ASSERT(!s.gate == (params.gate == GGML_REPLAY_GATE_NONE) &&
                !s.beta == (params.gate <= GGML_REPLAY_GATE_PLAIN));

    params.has_bias = s.bias != nullptr;

    const int64_t ne = (s.x->ne[0] + (s.gate ? s.gate->ne[0] : 0) + (s.beta ? s.beta->ne[0] : 0)) * s.x->ne[1];

    return new_op(ctx, GGML_REPLAY_STAGE_FRONT, ne,
                  { s.ring, s.read, s.write, s.x, s.weights, s.bias, s.gate, s.gate_bias, s.A, s.beta }, params);
}

ggml_replay_front_args ggml_replay_get_front_args(const ggml_tensor * op) {
    ggml_replay_front_args a = {};

    memcpy(static_cast<ggml_replay_front_params *>(&a), op->op_params + PARAM_OWN, sizeof(ggml_replay_front_params));

    const int64_t n_rows = op->src[3]->ne[1];

    a.n_channels = op->src[3]->ne[0];
    a.n_gates    = a.gate > GGML_REPLAY_GATE_NONE ? op->src[6]->ne[0] : 0;
    a.n_head     = a.gate > GGML_REPLAY_GATE_PLAIN ? op->src[9]->ne[0] : 0;
    a.n_seqs     = op->src[1]->ne[1];
    a.n_tokens   = n_rows / a.n_seqs;
    a.n_written  = op->src[2]->ne[0] / a.n_seqs;
    a.scale      = 1.0f / sqrtf((float) a.n_span);

    a.ring    = floats(op, 0);
    a.read    = (const int32_t *) op->src[1]->data;
    a.write   = (const int32_t *) op->src[2]->data;
    a.x       = floats(op, 3);
    a.weights = floats(op, 4);
    a.bias    = floats(op, 5);
    a.z       = floats(op, 6);
    a.z_bias  = floats(op, 7);
    a.A       = floats(op, 8);
    a.beta    = floats(op, 9);

    a.dst       = (float *) op->data;
    a.dst_gates = a.dst + n_rows * a.n_channels;
    a.dst_beta  = a.dst_gates + n_rows * a.n_gates;

    a.s_ring = stride(op, 0);
    a.s_x    = stride(op, 3);
    a.s_z    = stride(op, 6);
    a.s_beta = stride(op, 9);

    return a;
}

ggml_tensor * ggml_replay_back(ggml_context * ctx, const ggml_replay_back_srcs & s, ggml_replay_back_params params) {
    GGML_ASSERT(params.n_span % 4 == 0 && s.z->ne[0] % params.n_span == 0 &&
                !s.x == (params.norm != GGML_REPLAY_NORM_MAMBA));
    GGML_ASSERT(ggml_nelements(s.result) == ggml_nelements(s.z) + s.write->ne[0] * s.log->ne[0]);

    return new_op(ctx, GGML_REPLAY_STAGE_BACK, ggml_nelements(s.z),
                  { s.log, s.write, s.result, s.weights, s.z, s.x, s.D }, params);
}

ggml_replay_back_args ggml_replay_get_back_args(const ggml_tensor * op) {
    ggml_replay_back_args a = {};

    memcpy(static_cast<ggml_replay_back_params *>(&a), op->op_params + PARAM_OWN, sizeof(ggml_replay_back_params));

    a.n_embd      = op->src[4]->ne[0];
    a.n_embd_head = a.norm == GGML_REPLAY_NORM_MAMBA ? a.n_embd / ggml_nelements(op->src[6]) : 0;
    a.n_weights   = ggml_nelements(op->src[3]);
    a.n_tokens    = op->src[4]->ne[1];
    a.n_logged    = op->src[0]->ne[0];
    a.n_written   = op->src[1]->ne[0];

    a.log     = floats(op, 0);
    a.write   = (const int32_t *) op->src[1]->data;
    a.y       = floats(op, 2);
    a.tail    = a.y + ggml_nelements(op);
    a.weights = floats(op, 3);
    a.z       = floats(op, 4);
    a.x       = floats(op, 5);
    a.D       = floats(op, 6);
    a.dst     = (float *) op->data;

    a.s_z = stride(op, 4);
    a.s_x = stride(op, 5);

    return a;
}

bool ggml_backend_dev_fuses_replay(ggml_backend_dev_t dev) {
    const ggml_context_ptr ctx(ggml_init({ 4 * ggml_tensor_overhead(), nullptr, true }));

    ggml_tensor * row    = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, 4);
    ggml_tensor * result = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, 8);
    ggml_tensor * write  = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I32, 1);

    ggml_tensor * op = ggml_replay_back(ctx.get(), { row, write, result, row, row, nullptr, nullptr },
                                        { 4, 0.0f, GGML_REPLAY_NORM_SILU });

    return ggml_backend_dev_supports_replay(dev) && ggml_backend_dev_supports_op(dev, op);
}
