#pragma once

// the events of the server at which a feature can act. server-context.cpp includes this once it has defined server_slot

// what a feature may use of the server. the contexts are replaced when it sleeps
struct server_host {
    const common_params & params;

    llama_context * const & ctx_tgt;
    llama_context * const & ctx_dft;

    const common_speculative_ptr &               spec;
    const common_context_seq_rm_type &           seq_rm_type_dft;
    std::vector<server_slot> &                   slots;
    const std::unique_ptr<server_prompt_cache> & prompt_cache;
    const server_metrics &                       metrics;
    server_queue &                               queue;

    std::function<std::vector<server_slot_info>()>                            get_slot_infos;
    std::function<std::vector<common_adapter_lora_info>(const server_task &)> get_task_lora;
    std::function<bool()>                                                     try_clear_idle_slots;
    std::function<void(server_slot &, const std::string &)>                   fail;

    // the slots that complete a text and wait for no parent, the oldest task first
    std::vector<server_slot *> get_running() const {
        std::vector<server_slot *> res;

        for (auto & slot : slots) {
            if (slot.is_processing() && slot.state != SLOT_STATE_WAIT_OTHER &&
                (slot.task->type == SERVER_TASK_TYPE_COMPLETION || slot.task->type == SERVER_TASK_TYPE_INFILL)) {
                res.push_back(&slot);
            }
        }

        std::sort(res.begin(), res.end(), [](const auto * a, const auto * b) { return a->task->id < b->task->id; });

        return res;
    }

    // to the prompt cache; true if that frees cells for others
    bool move_idle_slots() const {
        const auto is_idle = [](const server_slot & slot) {
            return !slot.is_processing() && slot.prompt.n_tokens() > 0;
        };

        for (auto & slot : slots) {
            if (params.kv_unified && prompt_cache && is_idle(slot) && slot.prompt_save(*prompt_cache)) {
                prompt_cache->update();
            }
        }

        bool res = false;

        while (std::any_of(slots.begin(), slots.end(), is_idle) && try_clear_idle_slots()) {
            res = true;
        }

        return res;
    }
};

// how a slot goes back to the part of its prompt that a new task keeps
struct server_rewind {
    int32_t n_common; // the tokens that the slot shares with the task, and could keep
    int32_t n_held;   // the tokens that the server holds anywhere
    int32_t n_past;   // the tokens that it does keep

    bool from_checkpoint = false;
};

struct server_hooks;

// each event goes to the features in the order of server-hooks-list.h
struct server_hook {
    server_hook(const server_host & host, server_hooks & hooks) : host(host), hooks(hooks) {}

    virtual ~server_hook() = default;

    // the model, also around a sleep

    virtual void before_load(const common_params &) {}

    // the place to set up; false if the server cannot start
    virtual bool after_load() { return true; }

    virtual void before_unload(bool /* is_exit */) {}

    // a new task

    virtual void before_select(const server_task &) {}

    // gives the slot the best prompt in memory; true if the server need not look in its prompt cache
    virtual bool take_prompt(server_slot &, const server_task &, bool /* save_first */) { return false; }

    virtual void before_launch(server_slot &, const server_task &) {}

    // true if an idle slot is to stay in a unified cache when another task is launched
    virtual bool keeps_cells(const server_slot &) { return false; }

    // raises n to the tokens that the slot's task shares with any prompt that this feature knows
    virtual void find_junction(const server_slot &, int32_t & /* n */) {}

    virtual void rewind(server_slot &, server_rewind &) {}

    virtual void after_rewind(const server_slot &, const server_rewind &) {}

    // the prompt has been cut to what the task keeps
    virtual void before_prompt(server_slot &) {}

    // batches

    virtual void before_batch() {}

    // the replies are in the batch, and have left room for this many tokens
    virtual void before_prompts(int32_t /* n_room */) {}

    // true to keep the slot's prompt out of this batch
    virtual bool is_waiting(const server_slot &) { return false; }

    // all of the slot's tokens have been decoded, and it is about to add more
    virtual void before_tokens(server_slot &) {}

    // true to end the slot's part of the batch here
    virtual bool is_stop(const server_slot &) { return false; }

    // true if the server should take no checkpoints of its own
    virtual bool takes_checkpoints() { return false; }

    virtual void after_checkpoints_grew() {}

    // not even one of the batch's tokens from off on fits the cache; true to go on with what is left of the batch
    virtual bool make_room(server_batch &, int32_t /* off */) { return false; }

    // frees cells for a slot that is about to shift its context, or returns false
    virtual bool free_cells(const server_slot &) { return false; }

    // an image or a sound has failed to decode; true to try it again in a later batch
    virtual bool retry_media(server_slot &) { return false; }

    // clears the prompt for a context shift; true if the server need not
    virtual bool clear_shifted(server_slot &, int32_t /* n_keep */) { return false; }

    // --cache-reuse moves the cells from this token on
    virtual void after_shift(server_slot &, int32_t /* n */) {}

    // drafts

    virtual void limit_draft(const server_slot &, int32_t /* n_generating */, int & /* n_max */) {}

    virtual void before_drafts(const std::vector<server_slot *> &, int32_t /* n_generating */) {}

    virtual void after_drafts(const std::vector<server_slot *> &) {}

    // true if the target can take this many tokens of a draft back, however long that was
    virtual bool can_take_back(uint32_t /* n */) { return false; }

    // with a checkpoint, the accepted tokens are decoded again
    virtual void after_rejection(bool /* from_checkpoint */, size_t /* n_accepted */) {}

    // the prompt now ends in the n_kept tokens of the round that stay
    virtual void after_verification(server_slot &, size_t /* n_kept */, size_t /* n_draft */) {}

    // the routes of /slots

    virtual void before_save(server_slot &) {}

    virtual void to_notes(const server_slot &, json & /* notes */) {}

    virtual void from_notes(server_slot &, const json & /* notes */) {}

    virtual void before_erase(server_slot &) {}

    virtual void describe(const server_slot &, json & /* fields */) {}

    // /props and /metrics, which any thread asks for, also during a sleep

    virtual void add_props(json & /* props */) {}

    virtual void add_metrics(std::string & /* text */) {}

  protected:
    const server_host & host;
    server_hooks &      hooks;
};

struct server_hooks {
    explicit server_hooks(server_host host_) : host(std::move(host_)) {
        for (const auto & make : makers()) {
            all.push_back(make(host, *this));
        }
    }

    template <typename Event, typename... Args> void each(Event event, Args &&... args) const {
        for (const auto & hook : all) {
            (*hook.*event)(args...);
        }
    }

    // stops at the first feature that returns true
    template <typename Event, typename... Args> bool any(Event event, Args &&... args) const {
        return std::any_of(all.begin(), all.end(), [&](const auto & hook) { return (*hook.*event)(args...); });
    }

    // stops at the first feature that returns false
    bool every(bool (server_hook::*event)()) const {
        return std::all_of(all.begin(), all.end(), [&](const auto & hook) { return (*hook.*event)(); });
    }

    // returns the value as the features leave it
    template <typename T> T pass(void (server_hook::*event)(T &), T value) const {
        each(event, value);

        return value;
    }

    template <typename T> T & get() const {
        for (const auto & hook : all) {
            if (auto * res = dynamic_cast<T *>(hook.get())) {
                return *res;
            }
        }

        GGML_ABORT("the feature is not in server-hooks-list.h");
    }

    // a feature's header ends in a call of this
    template <typename T> static bool add() {
        makers().push_back([](const server_host & host, server_hooks & hooks) -> std::unique_ptr<server_hook> {
            return std::make_unique<T>(host, hooks);
        });

        return true;
    }

  private:
    using maker = std::unique_ptr<server_hook> (*)(const server_host &, server_hooks &);

    static std::vector<maker> & makers() {
        static std::vector<maker> res;

        return res;
    }

    const server_host host;

    std::vector<std::unique_ptr<server_hook>> all;
};

#include "server-hooks-list.h"
