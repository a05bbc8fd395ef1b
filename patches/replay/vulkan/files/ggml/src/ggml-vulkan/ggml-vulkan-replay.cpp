#include "ggml-vulkan-common.h"

void ggml_vk_replay(ggml_backend_vk_context * ctx, vk_context & subctx, ggml_tensor * dst) {
    ggml_replay_layout layout = ggml_replay_get_layout(dst);

    vk_pipeline pipeline =
        ctx->device->pipeline_replay[(layout.n_col > 32) + (layout.n_col > 64) + (layout.n_col > 128)];

    ggml_pipeline_request_descriptor_sets(ctx, pipeline, 1);

    // the heads of Mamba-1 are run as the rows of one head
    const uint32_t n_head = !layout.is_delta && layout.n_decay > 1 ? 1 : layout.n_head;

    vk_subbuffer src[9];

    // the inputs can be views at any offset
    for (int i = 0; i < 9; ++i) {
        src[i] = ggml_vk_tensor_subbuffer(ctx, dst->src[i], i >= 4);
    }
    for (int i = 0; i < 5; ++i) {
        layout.nb[i][0] = get_misalign_bytes(ctx, dst->src[4 + i]) / sizeof(float);
    }

    ggml_vk_dispatch_pipeline(
        ctx, subctx, pipeline,
        { src[0], src[1], src[2], src[3], src[4], src[5], src[6], src[7], src[8], ggml_vk_tensor_subbuffer(ctx, dst) },
        layout, { layout.n_row * layout.n_head / n_head, n_head, layout.n_seqs });
}
