// Prints the microseconds of the busiest thread for each op, at each number of threads. It runs with shares.c preloaded.

#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "ggml-same-bits.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <vector>

extern "C" double shares_taken(void);

static ggml_context * ctx;

// every format has moderate values with this byte
static ggml_tensor * tensor(ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2 = 1, int byte = 0x2b) {
    ggml_tensor * res = ggml_new_tensor_3d(ctx, type, ne0, ne1, ne2);
    memset(res->data, byte, ggml_nbytes(res));
    return res;
}

static void time_op(const char * name, ggml_tensor * node, bool same_bits = true) {
    static ggml_backend_t backend = ggml_backend_cpu_init();

    ggml_cgraph * graph = ggml_new_graph_custom(ctx, 16, false);
    ggml_build_forward_expand(graph, node);
    node->flags = (node->flags & ~GGML_TENSOR_FLAG_SAME_BITS) | same_bits * GGML_TENSOR_FLAG_SAME_BITS;

    printf("%s", name);

    for (int threads = 2; threads <= 64; threads *= 2) {
        ggml_backend_cpu_set_n_threads(backend, threads);

        double least = 1e9;

        for (int i = 0; i < 7; ++i) {
            ggml_backend_graph_compute(backend, graph);
            least = std::min(least, shares_taken());
        }

        printf(",%.0f", least * 1e6);
    }

    printf("\n");
}

// the sizes are Qwen3.5-35B-A3B's
int main() {
    ctx = ggml_init({ 1 << 30, nullptr, false });

    const int n_cells = 32000, n_spans = n_cells / GGML_SAME_BITS_SPAN + 1;

    ggml_tensor * order = tensor(GGML_TYPE_I32, n_cells, 1);
    ggml_tensor * spans = tensor(GGML_TYPE_I32, n_cells + 1, 1);

    std::iota((int32_t *) order->data, (int32_t *) order->data + n_cells, 0);

    for (int i = 0; i <= n_spans; ++i) {
        ((int32_t *) spans->data)[i] = i ? std::min(n_cells, i * GGML_SAME_BITS_SPAN) : n_spans;
    }

    const auto cells = [&] { return ggml_permute(ctx, tensor(GGML_TYPE_F16, 256, 2, n_cells), 0, 2, 1, 3); };

    ggml_tensor * attention = ggml_flash_attn_ext(ctx, tensor(GGML_TYPE_F32, 256, 1, 16), cells(), cells(),
                                                  tensor(GGML_TYPE_F16, n_cells, 1, 1, 0), 1.0f, 0.0f, 0.0f);

    time_op("stock's attention", attention, false);

    attention->src[GGML_SAME_BITS_SRC_ORDER] = order;
    attention->src[GGML_SAME_BITS_SRC_SPANS] = spans;

    time_op("attention", attention);

    ggml_tensor * dense   = tensor(GGML_TYPE_Q4_K, 2048, 8192);
    ggml_tensor * experts = tensor(GGML_TYPE_Q4_K, 2048, 512, 256);

    for (const int n : { 1, 8 }) {
        ggml_tensor * ids = tensor(GGML_TYPE_I32, 8, n);

        // two experts serve every token, and the others one each
        for (int i = 0; i < 8 * n; ++i) {
            ((int32_t *) ids->data)[i] = i % 8 < 2 ? i % 8 : 3 * i;
        }

        time_op(n == 1 ? "a product" : "a product of 8", ggml_mul_mat(ctx, dense, tensor(GGML_TYPE_F32, 2048, n)));
        time_op(n == 1 ? "experts" : "experts of 8", ggml_mul_mat_id(ctx, experts, tensor(GGML_TYPE_F32, 2048, 1, n), ids));
    }

    time_op("a convolution of 8", ggml_ssm_conv(ctx, tensor(GGML_TYPE_F32, 11, 8192), tensor(GGML_TYPE_F32, 4, 8192)));
}
