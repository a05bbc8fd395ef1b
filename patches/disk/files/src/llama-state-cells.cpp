#include "llama-state-cells.h"

#include "llama-context.h"
#include "llama-ext.h"
#include "llama-impl.h"
#include "llama-io.h"
#include "llama-memory.h"

#include <cstring>
#include <stdexcept>

namespace {

// T is const for reading. without data it only counts
template <typename T> struct io_buffer : llama_io_cells {
    T *    data = nullptr;
    size_t size = 0;
    size_t used = 0;

    T * take(size_t n) {
        if (data && n > size - used) {
            throw std::runtime_error("unexpectedly reached end of buffer");
        }

        used += n;

        return data ? data + used - n : nullptr;
    }

    size_t get_offset(const ggml_tensor * tensor, size_t offset, size_t n) const {
        if (row0 > 0 && offset % tensor->nb[2] + row0 * tensor->nb[1] + n > tensor->nb[2]) {
            throw std::runtime_error("the cells do not fit in the cache");
        }

        return offset + row0 * tensor->nb[1];
    }
};

struct io_write : llama_io_write_i, io_buffer<uint8_t> {
    void write(const void * src, size_t n) override {
        if (auto * dst = take(n)) {
            memcpy(dst, src, n);
        }
    }

    void write_tensor(ggml_tensor * tensor, size_t offset, size_t n) override {
        if (auto * dst = take(n)) {
            ggml_backend_tensor_get(tensor, dst, get_offset(tensor, offset, n), n);
        }
    }

    size_t n_bytes() override { return used; }
};

struct io_read : llama_io_read_i, io_buffer<const uint8_t> {
    void read(void * dst, size_t n) override { memcpy(dst, take(n), n); }

    void read_tensor(ggml_tensor * tensor, size_t offset, size_t n) override {
        ggml_backend_tensor_set(tensor, take(n), get_offset(tensor, offset, n), n);
    }

    size_t n_bytes() override { return used; }
};

// with its pending copies and shifts done
llama_memory_i & get_memory(llama_context * ctx, llama_seq_id seq_id) {
    if (!ctx->get_memory() || seq_id < 0 || (uint32_t) seq_id >= ctx->n_seq_max()) {
        throw std::runtime_error("there is no such sequence");
    }

    ctx->sched_reserve();
    ctx->memory_update(false);
    ctx->synchronize();

    return *ctx->get_memory();
}

} // namespace

size_t llama_state_seq_get_cells(llama_context * ctx, uint8_t * dst, size_t size, llama_seq_id seq_id, llama_pos p0,
                                 llama_pos p1) {
    io_write io;

    io.data = dst;
    io.size = size;
    io.p0   = p0;
    io.p1   = p1;

    try {
        if (p0 < 0 || p1 < p0) {
            throw std::runtime_error("invalid range");
        }

        io.write(&p0, sizeof(p0));

        get_memory(ctx, seq_id).state_write(io, seq_id, LLAMA_STATE_SEQ_FLAGS_CELLS);
    } catch (const std::exception & err) {
        LLAMA_LOG_ERROR("%s: %s\n", __func__, err.what());
        return 0;
    }

    return io.used;
}

bool llama_state_seq_set_cells(llama_context * ctx, const uint8_t * src, size_t size, llama_seq_id seq_id) {
    io_read io;

    io.data = src;
    io.size = size;

    try {
        if (size >= sizeof(io.p0)) {
            io.read(&io.p0, sizeof(io.p0));
        }

        if (io.used == 0 || io.p0 < 0) {
            throw std::runtime_error("invalid range");
        }

        get_memory(ctx, seq_id).state_read(io, seq_id, LLAMA_STATE_SEQ_FLAGS_CELLS);
    } catch (const std::exception & err) {
        LLAMA_LOG_ERROR("%s: %s\n", __func__, err.what());
        return false;
    }

    return io.used == size;
}
