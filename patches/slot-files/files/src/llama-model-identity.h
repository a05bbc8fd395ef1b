#pragma once

// the identity of a model, see llama-identity.h
//
// It holds on to the files that the loader opened, so it hashes what was loaded, whatever their names lead to by then.

#include "llama.h"

#include <atomic>
#include <chrono>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

struct gguf_context;
struct llama_model_loader;

struct LLAMA_API llama_identity {
    using dirs = std::vector<std::filesystem::path>;

    explicit llama_identity(const llama_model_loader & ml);

    // of a GGUF that another loader reads, such as a projector
    explicit llama_identity(const std::string & path);

    ~llama_identity();

    // null for a model that has no weights from a file
    static std::shared_ptr<llama_identity> of(const llama_model * model);

    // the settings of a context that shape its states, apart from the types of its caches
    static std::string get_settings(const llama_context * ctx);

    // changes when the file is replaced or written to
    static std::string get_stamp(const std::string & path);

    // results are looked for in each of these folders, and kept in the first that takes them
    void start(const dirs & memos);

    bool wait_until(std::chrono::steady_clock::time_point deadline) const;

    // waits; empty if there is none
    std::string get() const;

    struct tensor {
        std::string name;
        std::string shape; // with the type

        size_t file;
        size_t offs;
        size_t size;
    };

    const std::vector<tensor> & get_tensors() const { return tensors; }

    // gives a part of a tensor to on_block, in blocks of 256 KiB; throws on failure
    void read(const tensor & t, size_t offs, size_t size,
              const std::function<void(const void *, size_t)> & on_block) const;

  private:
    struct file;

    std::vector<std::unique_ptr<file>> files;
    std::vector<tensor>                tensors;

    std::string header;

    dirs memos;
    int  pid = 0;

    std::atomic<bool> is_cancelled = false;

    std::shared_future<std::string> result;

    // mapped weights change with their files. these are the files' times when they last had the identity, or 0 once they have not
    mutable std::atomic<uint64_t> times_checked = 0;

    uint64_t get_times() const;

    // of the files as they are now, and only if they have not been written to; empty on failure
    std::string compute() const;
    std::string compute_as_loaded() const;
};
