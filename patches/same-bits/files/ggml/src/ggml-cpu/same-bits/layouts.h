#pragma once

// where the bytes of one block of W rows lie. a field is named by its offset in the block of a single row

#include "ints.h"

namespace ggml::cpu::same_bits {

// as in a file, one row after the other
struct plain {
    static constexpr int N = 1;
    static constexpr int B = 0;

    const char * x;
    size_t       stride;

    LANES_INLINE void open(const char * rows, size_t row_stride, int first, size_t offset) {
        x      = rows + first * row_stride + offset;
        stride = row_stride;
    }

    template <int SIZE> LANES_INLINE void words(size_t at, vi * res) const { transpose<SIZE>(x + at, stride, res); }

    LANES_INLINE vi word(size_t at) const {
        return gather<4>([&](int i) { return x + at + i * stride; });
    }

    LANES_INLINE vf halves(size_t at) const {
        return gather_halves([&](int i) { return x + at + i * stride; });
    }
};

// as repack.cpp has it: N rows share a block, and take turns in each field. its quants go B bytes at a time
template <int N_ROWS, int N_BYTES> struct interleaved {
    static constexpr int N = N_ROWS;
    static constexpr int B = N_BYTES;

    const char * x;
    size_t       stride;
    int          skip; // rows of the block that come before the first lane

    LANES_INLINE void open(const char * rows, size_t row_stride, int first, size_t offset) {
        skip   = first % N;
        x      = rows + (first - skip) * row_stride + N * offset;
        stride = row_stride;
    }

    // where a quad's rows start in a field of which each row has `size` bytes at a time
    LANES_INLINE const char * find(int quad, size_t at, int size) const {
        const int row = skip + 4 * quad;

        return x + row / N * N * stride + N * at + row % N * size;
    }

    template <int SIZE> LANES_INLINE void words(size_t at, vi * res) const {
        LANES_UNROLL
        for (int i = 0; i < SIZE; i += B, res += B / 4) {
#if LANES_X86 == 512
            const vi a = _mm512_loadu_si512(find(0, at + i, B));
            const vi b = _mm512_loadu_si512(find(2, at + i, B));

            res[0] = _mm512_permutex2var_epi32(a, by_lane([](int lane) { return 2 * lane; }), b);
            res[1] = _mm512_permutex2var_epi32(a, by_lane([](int lane) { return 2 * lane + 1; }), b);
#else
            res[0] = load_quads([&](int quad) { return find(quad, at + i, B); });

            if constexpr (B == 8) {
                const vi rest = load_quads([&](int quad) { return find(quad, at + i, B) + 16; });

                res[1] = odd_lanes(res[0], rest);
                res[0] = even_lanes(res[0], rest);
            }
#endif
        }
    }

    LANES_INLINE vf halves(size_t at) const {
#if LANES_X86 == 512
        return _mm512_cvtph_ps(_mm256_inserti128_si256(_mm256_castsi128_si256(read<__m128i>(find(0, at, 2))),
                                                       read<__m128i>(find(2, at, 2)), 1));
#else
        return load((const ggml_fp16_t *) find(0, at, 2));
#endif
    }

    // f(row in its block) in each lane
    template <typename F> LANES_INLINE vi by_row(const F & f) const {
        return by_lane([&](int lane) { return f((skip + lane) % N); });
    }

    // of the 16 bytes that come `offset` after the start of a field, each row gets those that f(row) names
    template <typename F> LANES_INLINE vi bytes(size_t at, size_t offset, const F & f) const {
        return shuffle(load_quads([&](int quad) { return find(quad, at, 0) + offset; }), by_row(f));
    }
};

} // namespace ggml::cpu::same_bits
