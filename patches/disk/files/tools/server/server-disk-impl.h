#pragma once

#include "server-disk.h"

#include "server-disk-io.h"
#include "server-disk-settings.h"
#include "server-disk-store.h"

#include "../../src/llama-ext.h"

struct server_disk::impl {
    using loras = std::vector<common_adapter_lora_info>;

    std::shared_ptr<server_disk_store>          store;
    std::shared_ptr<const server_disk_settings> record;

    server_disk_writer writer;
    server_disk_reader reader;

    std::atomic<uint64_t> n_hits   = 0;
    std::atomic<uint64_t> n_misses = 0;
    std::atomic<uint64_t> n_saved  = 0;

    llama_context *      ctx_tgt = nullptr;
    llama_context *      ctx_dft = nullptr;
    common_speculative * spec    = nullptr;

    const server_reuse *       reuse   = nullptr;
    const server_slot_origin * origin  = nullptr;
    const server_slot_lora *   lora    = nullptr;
    const server_metrics *     metrics = nullptr;

    std::string settings;
    float       fps     = 0.0f;
    uint64_t    drafter = 0;

    bool   needs_state     = false;
    bool   needs_state_dft = false;
    size_t size_cell       = 0;
    size_t size_state      = 0;

    server_disk_clock::duration t_token_probed = {};

    // how far the task of a slot has been saved. a job says itself what it holds, so a mistake here costs only time
    struct progress {
        bool is_open = false;

        server_disk_store::time now;

        int32_t n_found   = 0; // by load()
        int32_t n_prompt  = 0;
        int32_t n_decoded = 0; // of the prompt
        int32_t n_own     = 0; // a chat that shares this many tokens has the same first message
        int32_t n_cells   = 0;
        int32_t n_checked = 0; // the checkpoints up to here have been looked at
        bool    has_begun = false;

        // the most that has gone to the writer, which a context shift does not change
        std::shared_ptr<const server_disk_prompt> stored;

        // the writer's count, which also sees the jobs before it, and files that are missing further back
        std::shared_ptr<std::atomic<int32_t>> n_stored;
    };

    std::vector<progress> slots;

    static llama_pos get_pos_next(llama_context * ctx, llama_seq_id seq_id) {
        return llama_memory_seq_pos_max(llama_get_memory(ctx), seq_id) + 1;
    }

    static server_disk_parts get_parts(const common_prompt_checkpoint & data) {
        const auto get = [](const auto & part) {
            return server_disk_bytes{ const_cast<uint8_t *>(part.data()), part.size() };
        };

        return { get(data.data_tgt), get(data.data_dft), get(data.data_spec) };
    }

    // the tokens of a prompt that were decoded as they stand, and not with an aLoRA
    static int32_t count_plain(const server_prompt & prompt) {
        return std::min({ prompt.n_tokens(), prompt.marks.n_exact, prompt.i_alora >= 0 ? prompt.i_alora : INT32_MAX });
    }

    std::shared_ptr<const server_disk_prompt> describe(const server_tokens & tokens, int32_t n,
                                                       const loras & adapters) const;

    // decodes a few tokens. the same bits hold for one CPU and build, and these logits tell apart those that round otherwise
    std::string probe();

    server_disk_clock::duration get_decode_time(int64_t n_tokens) const;

    //
    // server-disk-load.cpp
    //

    void clear(server_prompt & prompt, llama_seq_id seq_id) const;

    struct plan {
        std::vector<server_disk_file> files; // cells, and then the state if one is needed

        int32_t n_found = 0;
        int32_t n_past  = 0;
    };

    // false if it is too slow
    bool find(const std::shared_ptr<const server_disk_prompt> & wanted, int32_t n_keep, int32_t n_have, int32_t n_want,
              plan & res);

    // false if another try may do better, since a damaged file is gone or cells are free
    bool load(server_prompt & prompt, llama_seq_id seq_id, const server_task & task, const loras & adapters,
              const std::function<bool()> & free_cells);

    //
    // server-disk-save.cpp
    //

    // the fewest tokens that a state of this size has to save, to be written
    int32_t get_min_gain(size_t size) const;

    // head has the range, and what the caller knows of the rest
    void add(const std::shared_ptr<const server_disk_prompt> & prompt, server_disk_kind kind,
             server_disk_file::header head, const std::shared_ptr<const common_prompt_checkpoint> & data,
             server_disk_store::time now);

    // false if the sequence does not have them
    bool add_cells(const std::shared_ptr<const server_disk_prompt> & stored, const server_prompt & prompt,
                   llama_seq_id seq_id, int32_t n_first, int32_t n_end, int32_t n_prompt, server_disk_store::time now);

    void add_state(const std::shared_ptr<const server_disk_prompt> &       prompt,
                   const std::shared_ptr<const common_prompt_checkpoint> & ckpt, int32_t n_prompt, int32_t n_decoded,
                   server_disk_store::time now);

    // a spare checkpoint has to save enough to be worth the bytes of a state
    static std::vector<std::shared_ptr<const common_prompt_checkpoint>> choose_states(const server_prompt & prompt,
                                                                                      size_t                size_cell);

    // false if the writer has no room for all of it
    bool save(const server_slot_info & slot);
};
