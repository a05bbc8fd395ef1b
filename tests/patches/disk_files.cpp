// Drives the files of the disk cache without a server. Usage: disk_files fuzz|time|show FOLDER

#include "server-disk-store.h"

#define XXH_INLINE_ALL
#include "hash/xxhash/xxhash.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iostream>
#include <random>

namespace fs = std::filesystem;

using bytes = std::vector<uint8_t>;

static std::mt19937_64 rng(1);

static void put(server_disk_store & store, const server_disk_prompt & prompt, server_disk_kind kind, int32_t n_first, int32_t n_end, bytes data) {
    server_disk_file::header head;

    head.n_first = n_first;
    head.n_end   = n_end;

    store.write(prompt, kind, head, { server_disk_bytes { data.data(), data.size() } }, server_disk_store::time::clock::now());
}

static std::unique_ptr<server_disk_prompt> put_prompt(server_disk_store & store, std::vector<int64_t> symbols, const bytes & data) {
    auto res = std::make_unique<server_disk_prompt>([] { return "key"; }, std::move(symbols));

    const auto & prompt = *res;

    for (int32_t n = 0; n < prompt.size(); n = prompt.boundary_after(n)) {
        put(store, prompt, SERVER_DISK_CELLS, n, std::min(prompt.size(), prompt.boundary_after(n)), data);
    }

    put(store, prompt, SERVER_DISK_STATE, prompt.size() - 1, prompt.size(), data);

    return res;
}

static std::vector<int64_t> extended(std::vector<int64_t> symbols, size_t n) {
    std::generate_n(std::back_inserter(symbols), n, [] { return rng() % 50000; });

    return symbols;
}

static bytes slurp(const fs::path & path) {
    std::ifstream ifs(path, std::ios::binary);

    return { std::istreambuf_iterator<char>(ifs), {} };
}

static std::vector<server_disk_file> find_all(server_disk_store & store, const server_disk_prompt & prompt) {
    auto found = store.find_cells(prompt, 0);

    if (const auto state = store.find_state(prompt, std::max(0, found.n_tokens - 4), found.n_tokens, 4)) {
        found.files.push_back(*state);
    }

    return found.files;
}

// whatever is done to a file, its data come back right or not at all. half of the headers get a matching checksum
static int fuzz(server_disk_store & store) {
    const bytes data(100, 7);

    const auto   owner  = put_prompt(store, extended({}, 270), data);
    const auto & prompt = *owner;
    const auto   files  = find_all(store, prompt);

    size_t n_whole = 0;

    for (int round = 0; round < 20000; ++round) {
        const auto & path = files[rng() % files.size()].path;

        const bytes whole = slurp(path);

        bytes bad = whole;

        for (int n = 1 + rng() % 3; n > 0; --n) {
            const int32_t values[] = { 0, -1, 1, 255, 256, 257, 270, 271, INT32_MAX, INT32_MIN, (int32_t) rng() };

            memcpy(bad.data() + (rng() % 2 ? 40 + rng() % 20*4 : rng() % (bad.size() - 3)), values + rng() % std::size(values), 4);
        }

        server_disk_file::header head;

        memcpy(&head, bad.data(), sizeof(head));

        if (const uint64_t n = ((int64_t) head.n_end - head.n_first)*8; round % 2 && n <= bad.size() - sizeof(head) - 8) {
            const uint64_t sum = XXH3_64bits_withSeed(bad.data() + sizeof(head), n, XXH3_64bits(&head, sizeof(head)));

            memcpy(bad.data() + sizeof(head) + n, &sum, 8);
        }

        bad.resize(rng() % 8 ? bad.size() : rng() % (bad.size() + 50));

        std::ofstream(path, std::ios::binary).write((const char *) bad.data(), bad.size());

        server_disk_tree tree(path.parent_path().parent_path(), {});

        tree.rank(1 << 20);
        tree.find_conversation(files, INT32_MAX);

        for (const auto & file : find_all(store, prompt)) {
            bytes parts[3] = { bytes(file.head.sizes[0]), bytes(file.head.sizes[1]), bytes(file.head.sizes[2]) };

            if (store.read(file, { { { parts[0].data(), parts[0].size() }, { parts[1].data(), parts[1].size() }, { parts[2].data(), parts[2].size() } } })) {
                if (parts[0] != data || file.n_common > prompt.size()) {
                    return 1;
                }

                n_whole++;
            }
        }

        std::ofstream(path, std::ios::binary).write((const char *) whole.data(), whole.size());
    }

    std::cout << store.n_errors << " " << n_whole << "\n";

    return 0;
}

// conversations that share a system prompt; prints the microseconds of a search, and the files that it opens
static int measure(server_disk_store & store) {
    const auto shared = extended({}, 600);

    std::vector<std::unique_ptr<server_disk_prompt>> prompts;

    for (const size_t count : { 1000, 10000 }) {
        while (prompts.size() < count) {
            prompts.push_back(put_prompt(store, extended(shared, 100), bytes(8)));
        }

        const auto t_start = std::chrono::steady_clock::now();

        size_t n_files = 0;

        for (int i = 0; i < 5000; ++i) {
            const auto files = find_all(store, *prompts[rng() % count]);

            n_files += files.back().path.extension() == ".state" ? files.size() : 1000000;
        }

        std::cout << (std::chrono::steady_clock::now() - t_start)/std::chrono::microseconds(5000) << " " << n_files/5000.0 << "\n";
    }

    return 0;
}

int main(int, char ** argv) {
    server_disk_store store(argv[2], 1 << 30, [](const std::string &) {});

    if (strcmp(argv[1], "show") == 0) {
        return find_all(store, *put_prompt(store, { 5, 6 }, { 1, 2, 3 })).size() != 2;
    }

    return strcmp(argv[1], "fuzz") == 0 ? fuzz(store) : measure(store);
}
