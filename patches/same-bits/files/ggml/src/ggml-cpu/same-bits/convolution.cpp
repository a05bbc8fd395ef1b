// SSM_CONV, with one channel in each lane

#include "lanes.h"
#include "same-bits.h"

#if LANES_X86 || LANES_NEON
#    include "ints.h"
#endif

namespace ggml::cpu::same_bits {

// the values of the rows from r0 on, as one vector for each index
static void rows_to_lanes(const ggml_tensor * t, int64_t r0, int64_t i2, float * res) {
    const char * x = (const char *) t->data + r0 * t->nb[1] + i2 * t->nb[2];

    const int64_t n      = t->ne[0];
    const int64_t n_rows = std::min<int64_t>(W, t->ne[1] - r0);

#if LANES_X86 || LANES_NEON
    if (n >= 4 && n_rows == W) {
        for (int64_t i = 0; i < n; i += 4) {
            const int64_t from = std::min(i, n - 4);

            vi columns[4];

            transpose<16>(x + from * sizeof(float), t->nb[1], columns);
            memcpy(res + from * W, columns, sizeof(columns));
        }

        return;
    }
#endif

    for (int64_t r = 0; r < W; ++r) {
        for (int64_t i = 0; i < n; ++i) {
            res[i * W + r] = r < n_rows ? ((const float *) (x + r * t->nb[1]))[i] : 0.0f;
        }
    }
}

static size_t count_floats(const ggml_tensor * dst) {
    return GGML_PAD((dst->src[0]->ne[0] + dst->src[1]->ne[0]) * W, 32);
}

size_t convolution_work_size(const ggml_tensor * dst, int n_threads) {
    arena mem;

    mem.take<float>(n_threads * count_floats(dst));

    return mem.needed();
}

void convolution(const ggml_compute_params * params, ggml_tensor * dst) {
    for (int i = 0; i < 2; ++i) {
        GGML_ASSERT(dst->src[i]->type == GGML_TYPE_F32 && dst->src[i]->nb[0] == sizeof(float));
    }

    const int64_t n_taps  = dst->src[1]->ne[0];
    const int64_t n_tiles = (dst->ne[0] + W - 1) / W;

    float * taps   = arena{ params->wdata }.take<float>(0) + params->ith * count_floats(dst);
    float * inputs = taps + n_taps * W;

    for (int64_t r0 = n_tiles * params->ith / params->nth * W; r0 < n_tiles * (params->ith + 1) / params->nth * W;
         r0 += W) {
        rows_to_lanes(dst->src[1], r0, 0, taps);

        for (int64_t i2 = 0; i2 < dst->ne[2]; ++i2) {
            rows_to_lanes(dst->src[0], r0, i2, inputs);

            for (int64_t i1 = 0; i1 < dst->ne[1]; ++i1) {
                vf sum = splat(0.0f);

                for (int64_t i = 0; i < n_taps; ++i) {
                    sum = fma(load(inputs + (i1 + i) * W), load(taps + i * W), sum);
                }

                float * res = (float *) ((char *) dst->data + i1 * dst->nb[1] + i2 * dst->nb[2]) + r0;

                if (r0 + W <= dst->ne[0]) {
                    store(res, sum);
                } else {
                    memcpy(res, &sum, (dst->ne[0] - r0) * sizeof(float));
                }
            }
        }
    }
}

} // namespace ggml::cpu::same_bits
