#pragma once

// the spans into which attention cuts the past, and how their sums are merged

#include "ggml-same-bits.h"
#include "lanes.h"

#include <cfloat>
#include <numeric>

namespace ggml::cpu::same_bits {

// the spans of a slice. the columns that its order leaves out are the last
struct spans {
    const int32_t * listed   = nullptr;
    const int32_t * ends     = nullptr;
    int64_t         n_listed = 0;
    int64_t         n_ends   = 0;
    int64_t         n_cols;

    spans(const ggml_tensor * dst, int64_t i3) : n_cols(count_columns(dst)) {
        if (const ggml_tensor * order = dst->src[GGML_SAME_BITS_SRC_ORDER]) {
            n_listed = order->ne[0];
            listed   = (const int32_t *) order->data + i3 * n_listed;
            ends     = (const int32_t *) dst->src[GGML_SAME_BITS_SRC_SPANS]->data + i3 * (n_listed + 1);
            n_ends   = *ends++;
        }
    }

    static int64_t count_columns(const ggml_tensor * dst) {
        return dst->src[5] ? dst->src[5]->ne[0] : dst->src[1]->ne[1];
    }

    int64_t size() const { return n_ends + (n_listed < n_cols); }

    // writes the columns of a span, if there is one, and returns their end
    int32_t * get(int64_t i, int32_t * res) const {
        if (i < n_ends) {
            return std::copy(listed + (i > 0 ? ends[i - 1] : 0), listed + ends[i], res);
        }

        const int64_t n = i == n_ends ? n_cols - n_listed : 0;

        std::iota(res, res + n, n_listed);

        return res + n;
    }
};

// the sums of one query over some spans. the values follow it in memory
struct alignas(64) partial {
    float base;
    float sum;

    float * values() { return (float *) (this + 1); }

    static size_t size(int64_t width) { return sizeof(partial) + GGML_PAD(width * sizeof(float), 64); }

    void clear(int64_t i0, int64_t i1) {
        std::fill(values() + i0, values() + GGML_PAD(i1, W), 0.0f);

        base = -FLT_MAX;
        sum  = 0.0f;
    }

    void rebase(float to, int64_t i0, int64_t i1) {
        const float factor = expf(base - to);

        for (int64_t i = i0; i < i1; i += W) {
            store(values() + i, mul(load(values() + i), splat(factor)));
        }

        sum *= factor;
        base = to;
    }

    // a span in which the query sees nothing changes no bit
    void merge(partial & later, int64_t i0, int64_t i1) {
        if (later.sum == 0.0f) {
            return;
        }

        if (later.base > base) {
            rebase(later.base, i0, i1);
        }

        const float factor = expf(later.base - base);

        for (int64_t i = i0; i < i1; i += W) {
            store(values() + i, fma(load(later.values() + i), splat(factor), load(values() + i)));
        }

        sum += later.sum * factor;
    }

    void finish(float sink, float * res, int64_t i0, int64_t i1) {
        if (sink > base) {
            rebase(sink, i0, i1);
        }

        const float all    = sum + expf(sink - base);
        const float factor = all == 0.0f ? 0.0f : 1.0f / all;

        std::transform(values() + i0, values() + i1, res + i0, [&](float x) { return x * factor; });
    }
};

// an array of them
struct partials {
    char * data;
    size_t stride;

    partial & operator[](int64_t i) const { return *(partial *) (data + i * stride); }

    partials from(int64_t i) const { return { data + i * stride, stride }; }
};

} // namespace ggml::cpu::same_bits
