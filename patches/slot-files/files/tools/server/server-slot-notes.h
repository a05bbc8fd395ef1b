#pragma once

// what the server knows about the prompt in a slot file, beyond its tokens and its state
// it is the first appendix, since a damaged appendix hides those after it
// layout: "SNOT", u32 version, u32 size, a JSON object of that size, and from version 2 on the u64 checksum of the object

#include "server-common.h"
#include "server-slot-sched.h"

#include "../../src/llama-ext.h"

#include "hash/hash.h"

// inline, so that it is compiled with the vector instructions of the build and takes no names of a program's own xxHash
#define XXH_INLINE_ALL
#include "hash/xxhash/xxhash.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <iterator>

// checksums for the parts of a slot file
struct server_slot_sum {
    template <typename T> static uint64_t of(const T & data, uint64_t seed = 0) {
        return XXH3_64bits_withSeed(data.data(), data.size() * sizeof(data[0]), seed);
    }

    // the bytes [begin, end) of a file; throws if it does not have them
    static uint64_t of_file(std::ifstream & ifs, size_t begin, size_t end, uint64_t seed = 0) {
        ifs.seekg(begin);

        for (common_state_data block; begin < end; begin += block.size()) {
            block.resize(std::min<size_t>(end - begin, 1024 * 1024));

            if (!ifs.read((char *) block.data(), block.size())) {
                throw std::runtime_error("failed to read the file");
            }

            seed = of(block, seed);
        }

        return seed;
    }

    // the llama state, which follows n_packed words of tokens and ends at end
    static std::string of_state(const std::string & filepath, size_t n_packed, size_t end) {
        std::ifstream ifs(filepath, std::ios::binary);

        return std::to_string(of_file(ifs, 3 * sizeof(uint32_t) + n_packed * sizeof(llama_token), end));
    }

    static std::string of_tokens(const server_tokens & tokens) { return std::to_string(of(tokens.serialize())); }

    static std::string of_checkpoint(const common_prompt_checkpoint & ckpt) {
        const std::vector<int64_t> place = { ckpt.n_tokens, ckpt.pos_min, ckpt.pos_max };

        return std::to_string(of(ckpt.data_spec, of(ckpt.data_dft, of(ckpt.data_tgt, of(place)))));
    }

    static json to_notes(const std::string & filepath, size_t n_packed, size_t end, const server_prompt & prompt) {
        json res = { { "sum", of_state(filepath, n_packed, end) },
                     { "tokens_sum", of_tokens(prompt.tokens) },
                     { "checkpoint_sums", json::array() } };

        for (const auto & ckpt : prompt.checkpoints) {
            res["checkpoint_sums"].push_back(of_checkpoint(*ckpt));
        }

        return res;
    }

    // these pass a file from before the checksums

    static void check_state(const json & notes, const std::string & filepath, size_t n_packed, size_t end) {
        if (notes.contains("sum") && notes.at("sum").get<std::string>() != of_state(filepath, n_packed, end)) {
            throw std::runtime_error("The slot save file is damaged: the checksum of its state is wrong");
        }
    }

    static void check_tokens(const json & notes, const server_tokens & tokens) {
        if (notes.contains("sum") && notes.at("tokens_sum").get<std::string>() != of_tokens(tokens)) {
            throw std::runtime_error("The slot save file is damaged: the checksum of its tokens is wrong");
        }
    }

    static bool is_listed(const json & notes, const common_prompt_checkpoint & ckpt) {
        const auto sums = json_value(notes, "checkpoint_sums", std::vector<std::string>());

        return !notes.contains("sum") || std::count(sums.begin(), sums.end(), of_checkpoint(ckpt)) > 0;
    }
};

struct server_slot_notes {
    static constexpr uint32_t magic    = 0x544f4e53;
    static constexpr uint32_t version  = 3;
    static constexpr uint32_t size_max = 1024 * 1024;

    // throws on failure
    static size_t save(const std::string & filepath, const json & notes) {
        const std::string text = notes.dump();

        const uint32_t header[3] = { magic, version, (uint32_t) text.size() };
        const uint64_t sum       = server_slot_sum::of(text);

        const std::string data =
            std::string((const char *) header, sizeof(header)) + text + std::string((const char *) &sum, sizeof(sum));

        if (!std::ofstream(filepath, std::ios::binary | std::ios::app).write(data.data(), data.size()).flush()) {
            throw std::runtime_error(std::string("failed to append the notes: ") + strerror(errno));
        }

        return data.size();
    }

    // returns the number of bytes consumed, throws if the notes are damaged
    // others: the magic numbers of the appendices that a file without notes can have here
    static size_t load(const std::string & filepath, size_t offset, std::initializer_list<uint32_t> others,
                       json & notes) {
        std::ifstream ifs(filepath, std::ios::binary);

        uint32_t header[3] = {};

        if (ifs.seekg(offset).read((char *) header, sizeof(header)).gcount() == 0 ||
            std::count(others.begin(), others.end(), header[0]) > 0) {
            return 0;
        }

        std::string text(std::min(header[2], size_max), '\0');

        ifs.read(text.data(), text.size());

        uint64_t sum = 0;

        if (header[1] > 1) {
            ifs.read((char *) &sum, sizeof(sum));
        }

        if (header[0] == magic && header[1] > version) {
            throw std::runtime_error("The slot save file is damaged, or from a later version of the server");
        }

        notes = json::parse_no_throw(text);

        if (!ifs || header[0] != magic || !notes.is_object() || (header[1] != 1 && sum != server_slot_sum::of(text))) {
            throw std::runtime_error("The slot save file is damaged: its notes are invalid");
        }

        return (size_t) ifs.tellg() - offset;
    }
};

// names the LoRA adapters of a slot file by their content, since ids and paths change between runs
struct server_slot_lora {
    std::vector<std::string> digests;

    void init(const std::vector<common_adapter_lora_info> & adapters) {
        digests.clear();

        for (const auto & adapter : adapters) {
            std::ifstream ifs(adapter.path, std::ios::binary);

            const std::string data(std::istreambuf_iterator<char>(ifs), {});

            digests.push_back(hash_sha256_hex(data.data(), data.size()));
        }
    }

    void to_notes(const std::vector<common_adapter_lora_info> & lora, json & notes) const {
        if (lora.empty()) {
            return;
        }

        notes["lora"] = json::array();

        for (size_t i : lora_get_enabled_ids(lora)) {
            notes["lora"].push_back({ { "sha256", digests.at(i) }, { "scale", lora[i].scale } });
        }
    }

    // a file that does not say gives an empty config, which a server with adapters does not reuse
    std::vector<common_adapter_lora_info> from_notes(const json &                          notes,
                                                     std::vector<common_adapter_lora_info> adapters) const {
        if (!notes.contains("lora")) {
            return {};
        }

        for (auto & adapter : adapters) {
            adapter.scale = 0.0f;
        }

        auto unused = digests;

        for (const auto & entry : notes.at("lora")) {
            const auto it = std::find(unused.begin(), unused.end(), entry.at("sha256").get<std::string>());

            if (it == unused.end()) {
                throw std::runtime_error("The slot was saved with a LoRA adapter that is not loaded");
            }

            adapters[it - unused.begin()].scale = entry.at("scale").get<float>();
            it->clear();
        }

        return adapters;
    }
};
