#pragma once

// lets a saved recurrent state move between rollback modes and windows
//
// replay mode saves a state that lags behind its sequence, and a log of the tokens since. to fold the log is to run the
// recurrence over its oldest tokens, which gives a later state and a shorter log. with no log left, the result is
// written as llama_memory_recurrent writes it

#include "llama-io.h"
#include "llama-memory-recurrent.h"

#include <deque>
#include <vector>

// a queue of bytes: what is written can be read, and after that, what `rest` has
class llama_io_pipe : public llama_io_write_i, public llama_io_read_i {
  public:
    explicit llama_io_pipe(llama_io_read_i * rest = nullptr) : rest(rest) {}

    void write(const void * src, size_t size) override;
    void read(void * dst, size_t size) override;

    void write_tensor(ggml_tensor * tensor, size_t offset, size_t size) override;
    void read_tensor(ggml_tensor * tensor, size_t offset, size_t size) override;

    size_t n_bytes() override { return n_written; }

  private:
    // the bytes [begin, end) of data, or of a tensor that is not copied until it is read
    struct part {
        std::vector<uint8_t> data;
        ggml_tensor *        tensor;
        size_t               begin;
        size_t               end;
    };

    std::deque<part> parts;

    llama_io_read_i * rest;

    size_t n_written = 0;
};

// copies a saved state of mem, or of another mode's memory, with at most n_keep tokens in a log; -1 is for no log at all
// a state with no log, or with logs of up to n_fit tokens, is copied only as far as its tensors, and the rest stays in src
// with size_only, the tensors are neither read nor computed
void llama_memory_fold(const llama_model & model, const llama_memory_recurrent & mem, llama_io_read_i & src,
                       llama_io_write_i & dst, int64_t n_keep, int64_t n_fit, bool size_only);
