#pragma once

// prompt reuse for models with a recurrent state, which cannot keep just any prefix of a cached prompt

#include "server-slot-sched.h"

#include "speculative.h"

#include <atomic>
#include <deque>

// a prompt that serves a task better than the prompt of its slot
struct server_reuse_source {
    const server_prompt * prompt = nullptr;

    int32_t n_want = 0;

    // the slot that holds the prompt, -1 for the prompt cache
    int id_slot = -1;
};

struct server_reuse {
    // false for a model without a recurrent state
    bool enabled = false;

    bool can_borrow = false;

    // what copying the sequence of another slot costs, in decoded tokens
    int32_t n_cost_borrow = 0;

    void init(const common_params & params, llama_context * ctx_tgt, llama_context * ctx_dft,
              common_speculative * spec);

    // how many tokens the sequence can take back, -1 if its state is not that of the prompt
    // saved: once its state has been saved and restored
    int32_t get_reach(const server_prompt & prompt, llama_seq_id seq_id, bool saved) const;

    // take the sequence back to n_want tokens, or as few less as possible; the caller cuts prompt.tokens
    server_prompt_reuse rewind(server_prompt & prompt, llama_seq_id seq_id, int32_t n_want, int32_t n_reach) const;

    // clear a prompt for a context shift; a recurrent state keeps its checkpoints in the first n_keep tokens
    void clear_shifted(server_prompt & prompt, int32_t n_keep) const;

    // how many of these tokens the task could keep. it has to decode its last one, for the logits
    static int32_t get_common(const server_tokens & tokens, const server_task & task) {
        return std::min<int32_t>(tokens.get_common_prefix(task.tokens), std::max(0, task.n_tokens() - 1));
    }

    // of all prompts that the server holds, the one that has the most in common with the task, servable or not
    static server_reuse_source find_nearest(const std::vector<server_slot_info> & slots,
                                            const server_prompt_cache * cache, const server_task & task);

    // the token counts at which to take a checkpoint, for a task that is decoded from n_past on
    std::deque<int32_t> plan(server_prompt & prompt, const server_task & task, int32_t n_past, int32_t n_junction,
                             const std::vector<server_slot_info> & slots) const;

    // take a checkpoint if the next stop has been reached, and return true then; all tokens of the prompt must be decoded
    bool checkpoint(server_prompt & prompt, llama_seq_id seq_id, std::deque<int32_t> & stops) const;

    // a slot file has the state without its replay log, so a checkpoint of it goes along
    void keep_reach(server_prompt & prompt, llama_seq_id seq_id) const;

    std::shared_ptr<const common_prompt_checkpoint> take(const server_prompt & prompt, llama_seq_id seq_id,
                                                         llama_state_seq_flags flags, int32_t n_reach) const;

    // for saving a state that is not a checkpoint
    llama_state_seq_flags state_flags = 0;

    // in bytes, for the checkpoints of all slots and of any model
    size_t size_limit = SIZE_MAX;

    // thin the checkpoints of the prompts that hold the most until all fit the limit; only --checkpoint-ram takes those that are not spare
    void limit(const std::vector<server_prompt *> & prompts);

    // the checkpoints to cache with a prompt; older entries lose checkpoints before they are evicted
    static decltype(server_prompt::checkpoints) make_room(server_prompt_cache & cache, const server_prompt & prompt,
                                                          size_t size_state);

    static size_t get_size(const server_prompt & prompt);

    // how many of its first n_want tokens the prompt can serve, going by marks.n_reach
    static int32_t get_servable(const server_prompt & prompt, int32_t n_want);

    // the same for the prompt of a slot, on any model
    int32_t get_kept(const server_prompt & prompt, llama_seq_id seq_id, int32_t n_want) const;

    server_reuse_source find_source(const std::vector<server_slot_info> & slots, int id_slot,
                                    const server_prompt_cache * cache, const server_task & task,
                                    const std::vector<common_adapter_lora_info> & lora) const;

    // replace the prompt of a slot with the source; on failure the caller clears the slot
    bool load(const server_reuse_source & source, server_prompt_cache * cache, server_prompt & prompt,
              llama_seq_id seq_id) const;

    // the size of the checkpoints of all slots, as the last call of limit() left it
    std::atomic<size_t> size = 0;

    // for /props, which any thread can ask for, and for /slots
    json to_json() const;
    json to_json(const server_prompt & prompt) const;

    // the marks of a prompt in a slot file
    static void to_notes(const server_prompt & prompt, json & notes);
    static void from_notes(const json & notes, server_prompt & prompt);

  private:
    llama_context * ctx_tgt = nullptr;
    llama_context * ctx_dft = nullptr;

    common_speculative * spec = nullptr;

    size_t  n_checkpoints_max = 0;
    int32_t interval          = 0;
    int32_t n_rung            = 0; // the interval in a reply
    int32_t n_turn_step       = 0;
    int32_t n_swa             = 0;

    bool few_spare     = true;
    bool few_stops     = false; // in a prompt, only those of the server without this policy, and junctions
    bool is_limit_hard = false;

    // the memory of dropped checkpoints, which can outlive this object
    std::shared_ptr<std::vector<common_state_data>> buffers = std::make_shared<std::vector<common_state_data>>();

    // drop the checkpoints that are not worth keeping beside those at the stops; returns the counts of all that are
    std::vector<int32_t> thin(server_prompt & prompt, const std::vector<int32_t> & stops, int32_t n_tokens) const;

    const char * mode   = "";
    uint32_t     window = 0;
};
