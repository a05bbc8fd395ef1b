#pragma once

#include "lanes.h"

namespace ggml::cpu::same_bits {

constexpr int PIECE_COLS = 64; // a piece has at most this many columns

// its rows start at a multiple of this, or of the second if no piece of the product has more than one column
constexpr int TILE_ROWS     = 2 * W;
constexpr int TILE_ROWS_ONE = std::max(W, 8);

struct column {
    const char * x; // as the kernel has prepared it
    float *      res;
};

// some rows of one matrix, times some columns
struct piece {
    const ggml_tensor * weights;

    const char * matrix;
    int64_t      r0;
    int64_t      r1;

    const column * cols;
    int            n_cols;

    const char * next;    // the rows that this thread will read next
    char *       scratch; // for TILE_ROWS rows
};

struct kernel {
    // converts n values of a column, a multiple of `block`; null if a column is used as it is
    void (*prepare)(const float * x, void * y, int64_t n);

    int64_t block;
    size_t  block_size; // in bytes, once it is prepared

    void (*multiply)(const piece & p);
};

// all null if there is none for these weights on this CPU
kernel get_quantized_kernel(const ggml_tensor * weights, bool is_plain);

} // namespace ggml::cpu::same_bits
