#pragma once

// The ops whose usual kernels round in a way that depends on the batch, the threads or the layout of the cache.
//
// There is one rule: each value of a result has ONE order of additions, which follows from that value's own inputs.
// A kernel chooses only which values it works on together, and so is free to tile and to split as it likes.
//
//   floats       term i goes into lane i % W by a fused multiply-add, and the W lanes are added in a fixed tree
//   quantized    the integer sum under one float factor is exact in any order. these sums are added up from left to
//                right. a lane is a row, so no lanes are added
//   attention    the cells of a span are added one by one, in the order of their positions, and then the spans. a masked
//                cell adds an exact zero, so it does not matter which cells and queries share a tile
//   convolution  the taps are added from the oldest token to the newest
//   top-k        of equal scores, the one at the earlier position wins
//
// These files are compiled with -ffp-contract=off, or the compiler could fuse two instances of a template differently.

#include "ggml-cpu-impl.h"
#include "ggml-same-bits.h"

#ifdef __cplusplus
extern "C" {
#endif

// returns false if the node is left to the usual kernels
bool ggml_cpu_same_bits_compute(struct ggml_compute_params * params, struct ggml_tensor * node);

size_t ggml_cpu_same_bits_work_size(const struct ggml_tensor * node, int n_threads);

bool ggml_cpu_same_bits_is_tuned(const struct ggml_tensor * weights);

#ifdef __cplusplus
}

namespace ggml::cpu::same_bits {

// lays arrays out in a work buffer, each on its own cache lines; without a buffer it only counts
struct arena {
    void * data = nullptr;
    size_t size = 0;

    template <typename T> T * take(size_t n) {
        const uintptr_t res = GGML_PAD((uintptr_t) data, 64) + size;

        size += GGML_PAD(n * sizeof(T), 64);

        return (T *) res;
    }

    size_t needed() const { return size + 64; }
};

// MUL_MAT and MUL_MAT_ID
void   product(ggml_compute_params * params, ggml_tensor * dst);
size_t product_work_size(const ggml_tensor * dst, int n_threads);

void   attention(const ggml_compute_params * params, ggml_tensor * dst);
size_t attention_work_size(const ggml_tensor * dst, int n_threads);

void   convolution(const ggml_compute_params * params, ggml_tensor * dst);
size_t convolution_work_size(const ggml_tensor * dst, int n_threads);

} // namespace ggml::cpu::same_bits

#endif
