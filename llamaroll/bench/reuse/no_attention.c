// Preloaded into llama-server while it replays a trace. The CPU's attention gives zeros, without reading the cache.
// That arithmetic would be most of the time of a long prompt, and no count depends on it, since the replies are forced.

#include "ggml.h"

#include <string.h>

void ggml_compute_forward_flash_attn_ext(const void * params, struct ggml_tensor * dst) {
    (void) params;
    memset(dst->data, 0, dst->ne[3] * dst->nb[3]);
}
