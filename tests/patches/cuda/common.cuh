// Takes the place of ggml-cuda's common.cuh, so that a .cu file compiles for the host as it is.
//
// Each thread of a block is a thread here, and the blocks run in turn. Threads meet only where the kernel says so, which
// lets ThreadSanitizer find a missing barrier. Blocks that depend on each other show when their order is reversed.

#pragma once

#include "ggml-impl.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <barrier>
#include <climits>
#include <cmath>
#include <cstring>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(...)
#define GGML_CUDA_RESTRICT
#define CUDA_CHECK(call) (call)
#define WARP_SIZE 32

// With no product left unrounded, two kernels give the same bits if they add in the same order.
#define fmaf(a, b, c) ((a)*(b) + (c))
#define __fmul_rn(a, b) ((a)*(b))

using std::max, std::min;
using cudaStream_t = void *;

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
using uint3 = dim3;

inline thread_local dim3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

inline bool blocks_reversed = false;
inline int  n_launches      = 0;

struct meeting {
    std::barrier<> barrier;
    float values[2][WARP_SIZE]; // The next exchange may begin while a thread still reads this one.

    explicit meeting(int n) : barrier(n) {}
};

inline std::unique_ptr<meeting> block;
inline std::deque<meeting> warps, eights;

inline void __syncthreads() { block->barrier.arrive_and_wait(); }

template <int WIDTH = WARP_SIZE> float warp_reduce_sum(float x) {
    GGML_ASSERT(WIDTH == 8 || WIDTH == WARP_SIZE);

    static thread_local int turn = 0;

    const int id = threadIdx.y*blockDim.x + threadIdx.x;
    meeting & group = (WIDTH == 8 ? eights : warps)[id/WIDTH];
    float * values = group.values[turn ^= 1];

    values[id % WIDTH] = x;
    group.barrier.arrive_and_wait();

    float sums[WIDTH];
    std::copy_n(values, WIDTH, sums);
    for (int half = WIDTH/2; half > 0; half /= 2) {
        std::transform(sums, sums + half, sums + half, sums, std::plus());
    }
    return sums[0];
}

enum class block_reduce_method { SUM };

template <block_reduce_method> float block_reduce(float x, float * shared) {
    x = warp_reduce_sum(x);
    if (threadIdx.x % WARP_SIZE == 0) {
        shared[threadIdx.x/WARP_SIZE] = x;
    }
    __syncthreads();
    return warp_reduce_sum(threadIdx.x % WARP_SIZE < blockDim.x/WARP_SIZE ? shared[threadIdx.x % WARP_SIZE] : 0.0f);
}

inline void atomicMax(int * place, int value) {
    std::atomic_ref atomic(*place);
    for (int seen = atomic.load(std::memory_order_relaxed); seen < value && !atomic.compare_exchange_weak(seen, value, std::memory_order_relaxed);) {}
}

template <int N> void ggml_cuda_memcpy_1(void * to, const void * from) {
    GGML_ASSERT((uintptr_t(to) | uintptr_t(from)) % N == 0);
    memcpy(to, from, N);
}

inline float rsqrtf(float x) { return 1.0f/sqrtf(x); }
inline void ggml_cuda_pdl_sync() {}
inline void ggml_cuda_pdl_lc() {}
inline uint3 init_fastdiv_values(unsigned by) { return { by }; }
inline unsigned fastdiv(unsigned n, uint3 by) { return n/by.x; }
inline unsigned fastmodulo(unsigned n, uint3 by) { return n % by.x; }
inline void cudaMemsetAsync(void * to, int value, size_t size, cudaStream_t) { memset(to, value, size); }

constexpr int ggml_cuda_get_physical_warp_size() { return WARP_SIZE; }
inline int ggml_cuda_get_device() { return 0; }

struct device_info { struct { int warp_size = WARP_SIZE, nsm = 1; } devices[1]; };
inline device_info ggml_cuda_info() { return {}; }

struct ggml_backend_cuda_context {
    int device = 0;
    cudaStream_t stream() { return nullptr; }
    int pool() { return 0; }
};

// Its memory starts with all bits set, which is a NaN or a bad index.
template <typename T> struct ggml_cuda_pool_alloc {
    std::vector<T> data;

    explicit ggml_cuda_pool_alloc(int, size_t n = 0) { alloc(n); }
    T * alloc(size_t n) { data.resize(n); return n ? (T *) memset(get(), 0xff, n*sizeof(T)) : nullptr; }
    T * get() { return data.data(); }
};

struct ggml_cuda_kernel_launch_params {
    dim3 grid, block;
    ggml_cuda_kernel_launch_params(dim3 grid, dim3 block, size_t, cudaStream_t) : grid(grid), block(block) {}
};

template <typename Kernel, typename... Args> void ggml_cuda_kernel_launch(Kernel kernel, ggml_cuda_kernel_launch_params params, Args... args) {
    gridDim  = params.grid;
    blockDim = params.block;

    const unsigned n_threads = blockDim.x*blockDim.y, n_blocks = gridDim.x*gridDim.y*gridDim.z;

    GGML_ASSERT(n_threads % WARP_SIZE == 0 && n_threads <= 1024 && n_blocks > 0 && max(gridDim.y, gridDim.z) < 65536);

    ++n_launches;
    block = std::make_unique<meeting>(n_threads);
    while (warps.size()*WARP_SIZE < n_threads) { warps.emplace_back(WARP_SIZE); }
    while (eights.size()*8 < n_threads) { eights.emplace_back(8); }

    std::vector<std::jthread> threads;

    for (unsigned id = 0; id < n_threads; ++id) {
        threads.emplace_back([&, id] {
            threadIdx = { id % blockDim.x, id/blockDim.x, 0 };

            for (unsigned turn = 0; turn < n_blocks; ++turn) {
                const unsigned i = blocks_reversed ? n_blocks - 1 - turn : turn;

                blockIdx = { i % gridDim.x, i/gridDim.x % gridDim.y, i/gridDim.x/gridDim.y };
                kernel(args...);
                __syncthreads();
            }
        });
    }
}
