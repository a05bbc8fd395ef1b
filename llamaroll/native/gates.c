#include "gates.h"

bool llamaroll_eval_gate(struct ggml_tensor * node, bool ask, void * slot) {
    const ggml_backend_sched_eval_callback * callbacks = slot;
    const bool views_stored = node->view_src && node->view_src->op == GGML_OP_NONE;
    const ggml_backend_sched_eval_callback callback = views_stored ? callbacks[1] : callbacks[0];
    return callback ? callback(node, ask, NULL) : !ask;
}

void llamaroll_log_gate(enum ggml_log_level level, const char * text, void * slot) {
    static bool wanted;
    if (level != GGML_LOG_LEVEL_CONT) {
        wanted = level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR;
    }
    if (wanted) {
        (*(ggml_log_callback *) slot)(level, text, NULL);
    }
}
