#pragma once

// reads a key or a value of a cache that is not F16

#include "ggml-cpu.h"
#include "lanes.h"

#include <array>

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"

namespace ggml::cpu::same_bits {

// W weights of a block
LANES_INLINE vf load(const int8_t * x) {
#if LANES_X86 == 512
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *) x)));
#elif LANES_X86
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *) x)));
#else
    return load(std::array<float, W>{ (float) x[0], (float) x[1], (float) x[2], (float) x[3] }.data());
#endif
}

LANES_INLINE void widen_block(const int8_t * q, ggml_half d, float * y) {
#if LANES_NEON
    LANES_UNROLL
    for (int i = 0; i < 32; i += 8) {
        const int16x8_t x = vmovl_s8(vld1_s8(q + i));

        store(y + i, mul(vcvtq_f32_s32(vmovl_s16(vget_low_s16(x))), splat(GGML_CPU_FP16_TO_FP32(d))));
        store(y + i + 4, mul(vcvtq_f32_s32(vmovl_high_s16(x)), splat(GGML_CPU_FP16_TO_FP32(d))));
    }
#else
    const vf factor = splat(GGML_CPU_FP16_TO_FP32(d));

    LANES_UNROLL
    for (int i = 0; i < 32; i += W) {
        store(y + i, mul(load(q + i), factor));
    }
#endif
}

// returns n values as floats, which are in y unless they were floats already
inline const float * widen(ggml_type type, const void * x, float * y, int64_t n) {
    switch (type) {
        case GGML_TYPE_F32:  return (const float *) x;
        case GGML_TYPE_F16:  ggml_cpu_fp16_to_fp32((const ggml_fp16_t *) x, y, n); break;
        case GGML_TYPE_BF16: ggml_cpu_bf16_to_fp32((const ggml_bf16_t *) x, y, n); break;
        case GGML_TYPE_Q8_0:
            for (int64_t i = 0; i < n / QK8_0; ++i) {
                widen_block(((const block_q8_0 *) x)[i].qs, ((const block_q8_0 *) x)[i].d, y + i * QK8_0);
            }
            break;
        case GGML_TYPE_Q4_0:
            for (int64_t i = 0; i < n / QK4_0; ++i) {
                const block_q4_0 & block = ((const block_q4_0 *) x)[i];

                int8_t q[QK4_0];

                for (int j = 0; j < QK4_0 / 2; ++j) {
                    q[j]             = (block.qs[j] & 0x0f) - 8;
                    q[j + QK4_0 / 2] = (block.qs[j] >> 4) - 8;
                }

                widen_block(q, block.d, y + i * QK4_0);
            }
            break;
        default: ggml_get_type_traits(type)->to_float(x, y, n);
    }

    return y;
}

} // namespace ggml::cpu::same_bits
