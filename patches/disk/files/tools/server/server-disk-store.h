#pragma once

// the folder of --cache-disk, which servers share without locks
//
// Each server has an empty file whose name says how much it has written. From these names the others know when the folder
// may be over its limit, and only then do they list it.

#include "server-disk-tree.h"

#include <atomic>
#include <functional>
#include <map>

struct server_disk_store {
    using time = std::filesystem::file_time_type;

    static constexpr const char * folder = "prompt-cache";

    // creates a private folder in dir, or finds one that it can only read, or throws
    server_disk_store(const std::filesystem::path & dir, uint64_t limit, std::function<void(const std::string &)> warn);

    const uint64_t limit;

    const std::filesystem::path dir;

    bool is_read_only = false;

    std::atomic<bool> is_empty = false; // at the last listing, and nothing was written since

    std::atomic<uint64_t> size      = 0; // as far as this server knows
    std::atomic<uint64_t> n_written = 0;
    std::atomic<uint64_t> n_read    = 0;
    std::atomic<uint64_t> n_errors  = 0;

    //
    // for any thread; a damaged file is reported and removed
    //

    struct chain {
        std::vector<server_disk_file> files;

        int32_t n_tokens;
    };

    // the cells of the prompt from a boundary on, as far as the folder has them
    chain find_cells(const server_disk_prompt & prompt, int32_t n_from);

    // the state that serves the most tokens in (n_min, n_max], for a context that can go back by n_reach
    std::optional<server_disk_file> find_state(const server_disk_prompt & prompt, int32_t n_min, int32_t n_max,
                                               int32_t n_reach);

    bool read(const server_disk_file & file, const server_disk_parts & parts);

    //
    // for one thread
    //

    // marks the cells of the prompt as used, and returns their number
    int32_t touch(const server_disk_prompt & prompt, time now);

    static void touch(const server_disk_file & file, time now);

    // does nothing if the folder has it already, lacks the cells before it, or has no room that is worth less
    // head.n_gain: the fewest tokens that a state has to save beyond the one before it
    void write(const server_disk_prompt & prompt, server_disk_kind kind, server_disk_file::header head,
               const server_disk_parts & parts, time now);

    // keeps the folder within its limit
    void trim() { make_room(nullptr); }

    // removes the conversation. a file in which another parts from it is shortened, and returned: its data still has the rest
    std::vector<server_disk_file> erase(const server_disk_prompt & prompt, int32_t n_own);

  private:
    const std::function<void(const std::string &)> warn;

    bool open(server_disk_file & file, const server_disk_prompt & prompt);
    void drop(const std::filesystem::path & path, const char * cause);

    // false if the new file, if any, is worth less than those that it would replace; throws if it could never fit
    bool make_room(const server_disk_tree::entry * added);

    using tally = std::map<std::string, uint64_t>; // what each server has written

    tally read_tally() const;
    void  add_to_tally(uint64_t n);

    const std::string id;

    uint64_t n_tallied = 0;

    // at the last listing
    std::optional<tally> tally_listed;
    uint64_t             size_listed = 0;

    // a large folder is not listed for each file that it turns away
    std::chrono::steady_clock::time_point t_full;

    bool is_failing = false;
};
