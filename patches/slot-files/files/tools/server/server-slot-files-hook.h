#pragma once

// writes the notes of a slot file after its state, and checks them before the state is accepted

#include "server-slot-notes.h"
#include "server-slot-origin.h"

struct server_slot_files_hook : server_hook {
    using server_hook::server_hook;

    server_slot_lora   lora;
    server_slot_origin origin;

    // of the file that is being restored
    json notes;

    void before_load(const common_params & params) override { origin.watch(params); }

    bool after_load() override {
        if (!host.params.slot_save_path.empty()) {
            identify();
        }

        return true;
    }

    // starts to hash the weights, which only a server that stores states needs
    void identify() {
        lora.init(host.params.lora_adapters);
        origin.init(host.params, host.ctx_tgt);
    }

    // returns the size of the state and the notes, or 0 if the state cannot be written; throws if the notes cannot
    size_t save(const std::string & path, server_slot & slot, const std::vector<char> & packed) {
        hooks.each(&server_hook::before_save, slot);

        const auto * tokens   = reinterpret_cast<const llama_token *>(packed.data());
        const size_t n_packed = packed.size() / sizeof(llama_token);
        const size_t size     = llama_state_seq_save_file_no_log(host.ctx_tgt, path.c_str(), slot.id, tokens, n_packed);

        if (size == 0) {
            return 0;
        }

        json res = server_slot_sum::to_notes(path, n_packed, size, slot.prompt);

        origin.to_notes(slot.prompt.tokens, res);
        lora.to_notes(slot.prompt.lora, res);

        if (slot.prompt.i_alora >= 0) {
            res["i_alora"] = slot.prompt.i_alora;
        }

        hooks.each(&server_hook::to_notes, slot, res);

        return size + server_slot_notes::save(path, res);
    }

    // returns the size of the state and the notes, or 0 if the state cannot be read; throws if the notes refuse it
    // others: see server_slot_notes::load
    size_t load(const std::string & path, const server_slot & slot, llama_tokens & packed, size_t & n_packed,
                std::initializer_list<uint32_t> others) {
        std::string refusal;
        size_t      size_notes = 0;

        notes = json::object();

        const auto is_valid = [&](size_t end) {
            try {
                size_notes = server_slot_notes::load(path, end, others, notes);
                server_slot_sum::check_state(notes, path, n_packed, end);
                origin.check(notes);
            } catch (const std::exception & err) {
                refusal = err.what();
            }

            return refusal.empty();
        };

        const size_t size = llama_state_seq_load_file_checked(host.ctx_tgt, path.c_str(), slot.id, packed.data(),
                                                              packed.size(), &n_packed, is_valid);

        if (!refusal.empty()) {
            throw std::runtime_error(refusal);
        }

        return size == 0 ? 0 : size + size_notes;
    }

    // once the slot has the file's tokens; throws if the notes refuse them
    void after_tokens(server_slot & slot) {
        server_slot_sum::check_tokens(notes, slot.prompt.tokens);

        slot.prompt.i_alora = json_value(notes, "i_alora", -1);
        slot.prompt.lora    = lora.from_notes(notes, host.params.lora_adapters);

        hooks.each(&server_hook::from_notes, slot, notes);
    }
};

static const bool server_has_slot_files = server_hooks::add<server_slot_files_hook>();
