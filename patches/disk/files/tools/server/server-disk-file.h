#pragma once

// the files of --cache-disk
//
// A file of cells holds a run of tokens, and is named by the hash of the prompt up to the first token in which it differs
// from what the folder had. So the files form a radix tree, in which a prompt is found by opening one name after another:
// there is no index to lock, and no folder to list. A state is named by the hash of the shortest prompt that it serves.

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

using server_disk_hash = std::array<uint8_t, 32>;

struct server_disk_prompt {
    // get_key: all that shapes the cells, apart from the tokens, or nothing if that is unknown. it may have to wait
    // symbols: text tokens as they are; those of media are negative, and odd only where a chunk starts
    server_disk_prompt(std::function<std::string()> get_key, std::vector<int64_t> symbols) :
        get_key(std::move(get_key)), symbols(std::move(symbols)) {}

    const std::function<std::string()> get_key;

    const std::vector<int64_t> symbols;

    int32_t size() const { return symbols.size(); }

    // of the key and the first n symbols; not for the main thread
    server_disk_hash hash(int32_t n) const;

    bool can_cut(int32_t n) const { return n >= size() || symbols[n] >= 0 || (symbols[n] & 1); }

    // no file of cells crosses a boundary, so a search can start at any
    static constexpr int32_t n_boundary = 256;

    int32_t boundary_after(int32_t n) const;
    int32_t boundary_before(int32_t n) const; // or at n

  private:
    mutable std::once_flag                is_hashed;
    mutable std::vector<server_disk_hash> chain;
};

enum server_disk_kind {
    SERVER_DISK_CELLS,
    SERVER_DISK_STATE,
};

struct server_disk_bytes {
    uint8_t * data = nullptr;
    size_t    size = 0;
};

// of the target, the draft context and the drafter
using server_disk_parts = std::array<server_disk_bytes, 3>;

struct server_disk_file {
    // the file starts with this. then come the symbols, the XXH3 of both, and the parts
    struct header {
        char     magic[4] = { 'L', 'P', 'D', 'C' };
        uint32_t version  = 2;

        server_disk_hash name = {};

        // cells: those of these tokens. a state: it comes after n_end tokens, and can go back to n_first
        int32_t n_first = 0;
        int32_t n_end   = 0;

        uint64_t drafter  = 0; // what made the last two parts
        uint64_t sizes[3] = {};
        uint64_t sum      = 0; // XXH3 of the parts, each seeded by that of the one before

        // the rest serves only to choose what to remove
        uint64_t parent     = 0; // the id of the cells before these, or of those at a state
        uint64_t size_state = 0; // of a state of this model
        uint64_t size_model = 0; // which stands for the work of decoding a token
        int32_t  n_prompt   = 0; // of the request that wrote it
        int32_t  n_gain     = 0; // a state: the tokens since the one before it

        uint64_t get_id() const;
    } head;

    std::filesystem::path path;

    // how far the file agrees with the prompt that it was opened for
    int32_t n_common = 0;

    size_t size() const { return head.sizes[0] + head.sizes[1] + head.sizes[2]; }

    size_t size_on_disk() const;

    // the file that is named for the first n tokens, not yet opened
    server_disk_file(const std::filesystem::path & dir, const server_disk_prompt & prompt, server_disk_kind kind,
                     int32_t n);

    // the n that a path was named for, if it is one of ours
    static std::optional<int32_t> parse_name(const std::filesystem::path & path);

    // the header of a file of this version, unchecked
    static std::optional<header> peek(const std::filesystem::path & path);

    // false if there is no such file. these two throw if it is damaged
    bool open(const server_disk_prompt & prompt);
    void read(const server_disk_parts & parts) const;

    // the header has the sizes of the parts. the file appears whole, or this throws
    void write(const server_disk_prompt & prompt, const server_disk_parts & parts);

    // writes the file again, with only the tokens up to n_end
    void shorten(const server_disk_prompt & prompt, int32_t n_end);

  private:
    server_disk_kind kind;
    int32_t          n_named;
};
