#pragma once

// --cache-disk: stores what the slots decode, and starts a task from that if it serves better than memory
//
// the main thread only copies from and to the contexts. other threads touch the files, and it waits for them with a deadline

#include "server-reuse.h"

#include <functional>

struct server_slot_lora;
struct server_slot_origin;

struct server_disk {
    server_disk();
    ~server_disk();

    // after each load of the model; false if the folder cannot be used
    bool init(const common_params & params, llama_context * ctx_tgt, llama_context * ctx_dft, common_speculative * spec,
              const server_reuse & reuse, const server_slot_origin & origin, const server_slot_lora & lora,
              const server_metrics & metrics);

    // before the task launches, once its slot has the best prompt that memory has
    // free_cells: makes room in the KV cache, or returns false
    void load(server_prompt & prompt, llama_seq_id seq_id, const server_task & task,
              const std::vector<common_adapter_lora_info> & lora, const std::function<bool()> & free_cells);

    // how many of the task's tokens load() has found, with a state or not
    int32_t get_junction(llama_seq_id seq_id, const server_task & task) const;

    // the prompt has been cut to what the task keeps of it
    void begin(server_prompt & prompt, llama_seq_id seq_id, const server_task & task);

    // between batches: hands what is new in the slots to the writer. true if an idle slot has more, and this should be called again
    bool save(const std::vector<server_slot_info> & slots);

    // before the slot is erased: removes its conversation, but for the beginning that it shares with another
    void erase(const server_prompt & prompt, llama_seq_id seq_id);

    // before the contexts go: saves all, with the checkpoints that save() passes over
    void flush(std::vector<server_slot_info> slots, const server_prompt_cache * cache, bool is_exit);

    // for any thread; null and empty without --cache-disk
    json        to_json() const;
    std::string to_metrics() const;

  private:
    struct impl;

    std::unique_ptr<impl> pimpl;
};
