#include "same-bits.h"

#include "ggml-impl.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ggml::cpu::same_bits {

// calls f with each of the n columns of a slice that may be visible, in the order of their positions
template <typename F> static void for_each_column(const ggml_tensor * node, int64_t i3, int64_t n, const F & f) {
    const ggml_tensor * order = node->src[GGML_SAME_BITS_SRC_ORDER];

    const int64_t   n_listed = order ? order->ne[0] : 0;
    const int32_t * listed   = order ? (const int32_t *) order->data + i3 * n_listed : nullptr;

    for (int64_t i = 0; i < n_listed && listed[i] >= 0; ++i) {
        f(listed[i]);
    }
    for (int64_t i = n_listed; i < n; ++i) {
        f((int32_t) i);
    }
}

static size_t top_k_work_size(const ggml_tensor * dst, int n_threads) {
    return 2 * dst->src[0]->ne[0] * n_threads * sizeof(int32_t);
}

static void top_k(const ggml_compute_params * params, ggml_tensor * dst) {
    const ggml_tensor * src = dst->src[0];

    const int64_t n = src->ne[0];

    int32_t * cols = (int32_t *) params->wdata + 2 * n * params->ith;
    int32_t * rank = cols + n;

    for (int64_t ir = params->ith, i3 = -1; ir < ggml_nrows(src); ir += params->nth) {
        if (i3 != ir / (src->ne[1] * src->ne[2])) {
            i3 = ir / (src->ne[1] * src->ne[2]);

            int32_t n_ranked = 0;

            std::iota(rank, rank + n, n);
            for_each_column(dst, i3, n, [&](int32_t col) { rank[col] = n_ranked++; });
        }

        const float * x = (const float *) ((const char *) src->data + ir * src->nb[1]);

        std::iota(cols, cols + n, 0);
        std::partial_sort(cols, cols + dst->ne[0], cols + n,
                          [&](int32_t a, int32_t b) { return x[a] > x[b] || (x[a] == x[b] && rank[a] < rank[b]); });
        std::copy_n(cols, dst->ne[0], (int32_t *) ((char *) dst->data + ir * dst->nb[1]));
    }
}

// the usual kernel leaves it to the compiler whether the end of a row rounds once or twice, and a row may hold tokens
static bool scale_with_bias(const ggml_compute_params * params, ggml_tensor * dst) {
    const float s = ggml_get_op_params_f32(dst, 0);
    const float b = ggml_get_op_params_f32(dst, 1);

    if (b == 0.0f || dst->type != GGML_TYPE_F32 || !ggml_is_contiguous(dst->src[0]) || !ggml_is_contiguous(dst)) {
        return false;
    }

    const int64_t n  = ggml_nelements(dst);
    const int64_t i0 = n * params->ith / params->nth;
    const int64_t i1 = n * (params->ith + 1) / params->nth;

    const float * x = (const float *) dst->src[0]->data;

    std::transform(x + i0, x + i1, (float *) dst->data + i0, [=](float v) { return std::fma(v, s, b); });

    return true;
}

static ggml_op get_op(const ggml_tensor * node) {
    // that transform works on one row at a time
    const bool is_hadamard =
        node->op == GGML_OP_MUL_MAT && ggml_get_op_params_i32(node, 1) == GGML_HINT_SRC0_IS_HADAMARD;

    return (node->flags & GGML_TENSOR_FLAG_SAME_BITS) && !is_hadamard && !ggml_is_empty(node) ? node->op : GGML_OP_NONE;
}

} // namespace ggml::cpu::same_bits

using namespace ggml::cpu::same_bits;

bool ggml_cpu_same_bits_compute(ggml_compute_params * params, ggml_tensor * node) {
    switch (get_op(node)) {
        case GGML_OP_MUL_MAT:
        case GGML_OP_MUL_MAT_ID:     product(params, node); return true;
        case GGML_OP_FLASH_ATTN_EXT: attention(params, node); return true;
        case GGML_OP_SSM_CONV:       convolution(params, node); return true;
        case GGML_OP_TOP_K:          top_k(params, node); return true;
        case GGML_OP_SCALE:          return scale_with_bias(params, node);
        default:                     return false;
    }
}

size_t ggml_cpu_same_bits_work_size(const ggml_tensor * node, int n_threads) {
    switch (get_op(node)) {
        case GGML_OP_MUL_MAT:
        case GGML_OP_MUL_MAT_ID:     return product_work_size(node, n_threads);
        case GGML_OP_FLASH_ATTN_EXT: return attention_work_size(node, n_threads);
        case GGML_OP_SSM_CONV:       return convolution_work_size(node, n_threads);
        case GGML_OP_TOP_K:          return top_k_work_size(node, n_threads);
        default:                     return 0;
    }
}
