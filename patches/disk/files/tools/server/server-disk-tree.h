#pragma once

// the folder of --cache-disk as a tree, in which each file hangs from the cells before it. it says which files to remove
//
// A file's time is that of the last request that used it, so the files of one time are what that request alone needs.
// They are worth the decoding that they save for each byte, and less the more has been used since. Cells are worth as much
// as the best file after them, so a conversation loses its spare states first, and then shrinks from its end.

#include "server-disk-file.h"

struct server_disk_tree {
    using time = std::filesystem::file_time_type;

    struct entry {
        std::filesystem::path path;

        time     used;
        uint64_t size;
        int32_t  n_named;

        // none if the file is being written, is damaged or has another version
        std::optional<server_disk_file::header> head = {};

        entry * parent = nullptr;
        double  worth  = 0.0;

        bool is_state() const { return path.extension() == ".state"; }
        bool is_partial() const { return path.extension() == ".partial"; }
    };

    // a small file takes a block all the same
    static uint64_t in_blocks(uint64_t size) { return (size + 4095) / 4096 * 4096; }

    // lists the folder. it removes what a killed server left, and gives files from the future a time before now
    server_disk_tree(const std::filesystem::path & dir, time now);

    std::vector<entry> entries;

    uint64_t get_size() const;

    // all entries, from the one that is worth least
    std::vector<const entry *> rank(uint64_t limit);

    struct conversation {
        std::vector<const entry *> own;

        // another conversation begins with this many of its tokens
        int32_t n_shared = 0;
    };

    // path: the files that hold a prompt's cells. any text that begins with n_own of its tokens is the same conversation
    conversation find_conversation(const std::vector<server_disk_file> & path, int32_t n_own);

  private:
    // reads the headers, and puts each entry after its parent
    void link();
};
