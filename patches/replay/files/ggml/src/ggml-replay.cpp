#include "ggml-replay.h"

#include "ggml-cpp.h"
#include "ggml-impl.h"

#include <string>

// the parameters that follow those of a custom op
enum { PARAM_TAG = 8, PARAM_TYPE, PARAM_N_TAIL, PARAM_FUSABLE };

static_assert(sizeof(ggml_custom_op_params) <= PARAM_TAG * sizeof(int32_t),
              "the tag overlaps the parameters of a custom op");

static constexpr int32_t REPLAY_TAG = 0x014c5052; // "RPL", then the version

ggml_tensor * ggml_replay(ggml_context * ctx, ggml_replay_type type, ggml_tensor * states, ggml_tensor * log,
                          ggml_tensor * rows, ggml_tensor * plan, ggml_tensor * inputs[5], int n_tail) {
    ggml_tensor * args[] = { states, log, rows, plan, inputs[0], inputs[1], inputs[2], inputs[3], inputs[4] };

    const ggml_tensor * v = inputs[2];

    int64_t n_logged = 0;

    for (int i = 0; i < 5; ++i) {
        GGML_ASSERT(inputs[i]->type == GGML_TYPE_F32 && (inputs[i]->ne[0] == 1 || inputs[i]->nb[0] == sizeof(float)));

        n_logged += i == 0 || (i == 4 && type == GGML_REPLAY_SSM_SCAN) ? 0 : inputs[i]->ne[0] * inputs[i]->ne[1];
    }

    GGML_ASSERT(log->ne[0] == n_logged && states->ne[0] == inputs[0]->ne[0] * v->ne[0] * v->ne[1] &&
                n_tail <= v->ne[2]);

    ggml_tensor * res = ggml_custom_4d(ctx, GGML_TYPE_F32, ggml_nelements(v) + log->ne[0] * n_tail * v->ne[3], 1, 1, 1,
                                       args, sizeof(args) / sizeof(args[0]), nullptr, GGML_N_TASKS_MAX, nullptr);

    ggml_set_op_params_i32(res, PARAM_TAG, REPLAY_TAG);
    ggml_set_op_params_i32(res, PARAM_TYPE, type);
    ggml_set_op_params_i32(res, PARAM_N_TAIL, n_tail);

    return res;
}

ggml_replay_type ggml_replay_get_type(const ggml_tensor * op) {
    const bool is_replay = op->op == GGML_OP_CUSTOM && ggml_get_op_params_i32(op, PARAM_TAG) == REPLAY_TAG;

    return is_replay ? (ggml_replay_type) ggml_get_op_params_i32(op, PARAM_TYPE) : GGML_REPLAY_NONE;
}

void ggml_replay_set_fusable(ggml_tensor * op) {
    ggml_set_op_params_i32(op, PARAM_FUSABLE, true);
}

bool ggml_replay_is_fusable(const ggml_tensor * op) {
    return ggml_replay_get_type(op) != GGML_REPLAY_NONE && ggml_get_op_params_i32(op, PARAM_FUSABLE);
}

bool ggml_backend_dev_supports_replay(ggml_backend_dev_t dev) {
    // these backends can be loaded from a build that lacks the op. they then accept it, and call a null pointer
    ggml_backend_reg_t reg = ggml_backend_dev_backend_reg(dev);

    const std::string name = reg ? ggml_backend_reg_name(reg) : "";

    if ((name == "CPU" || name == "RPC") && !ggml_backend_reg_get_proc_address(reg, "ggml_replay")) {
        return false;
    }

    const ggml_context_ptr ctx(ggml_init({ 4 * ggml_tensor_overhead(), nullptr, true }));

    ggml_tensor * one = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, 1);
    ggml_tensor * log = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, 4);
    ggml_tensor * ids = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I32, 3);

    ggml_tensor * inputs[] = { one, one, one, one, one };

    return ggml_backend_dev_supports_op(dev,
                                        ggml_replay(ctx.get(), GGML_REPLAY_DELTA_NET, one, log, ids, ids, inputs, 1));
}

ggml_replay_layout ggml_replay_get_layout(const ggml_tensor * op) {
    const ggml_tensor * const * inputs = op->src + 4;

    ggml_replay_layout res = {};

    res.is_delta = ggml_replay_get_type(op) == GGML_REPLAY_DELTA_NET;
    res.n_col    = inputs[0]->ne[0];
    res.n_row    = inputs[2]->ne[0];
    res.n_head   = inputs[2]->ne[1];
    res.n_head_k = inputs[0]->ne[1];
    res.n_decay  = inputs[res.is_delta ? 3 : 4]->ne[0];
    res.n_tokens = inputs[2]->ne[2];
    res.n_seqs   = inputs[2]->ne[3];
    res.n_logged = op->src[2]->ne[0];
    res.n_plan   = op->src[3]->ne[0];
    res.n_tail   = ggml_get_op_params_i32(op, PARAM_N_TAIL);
    res.pad_row  = op->src[1]->ne[1] - 1;

    for (int i = 0; i < 5; ++i) {
        for (int d = 1; d < 4; ++d) {
            res.nb[i][d] = inputs[i]->nb[d] / sizeof(float);
        }
    }

    return res;
}
