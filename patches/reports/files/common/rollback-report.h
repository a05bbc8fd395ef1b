#pragma once

#include "common.h"
#include "speculative.h"

// how the context takes back rejected draft tokens, and the memory of its recurrent state; ctx can be null
inline std::string common_context_rollback_str(const llama_context * ctx) {
    const double size = ctx ? llama_memory_rs_size(llama_get_memory(ctx)) / 1024.0 / 1024.0 : 0.0;

    if (size == 0.0) {
        return ctx ? "KV cache" : "none";
    }

    const auto mode = llama_get_rs_mode(ctx);

    return mode == LLAMA_RS_MODE_NONE
               ? string_format("checkpoints (%.2f MiB)", size)
               : string_format("%s (window %u, %.2f MiB)", mode == LLAMA_RS_MODE_SNAPSHOTS ? "snapshots" : "replay",
                               llama_n_rs_seq(ctx), size);
}

// how the target and the drafters take back rejected tokens; spec and ctx_dft can be null
std::string common_speculative_rollback_str(const common_speculative * spec, const llama_context * ctx_tgt,
                                            const llama_context * ctx_dft);
