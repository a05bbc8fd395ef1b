#include "server-reuse.h"

#include "rollback.h"

#include "server-checkpoint-policy.h"

#include "../../src/llama-ext.h"

#include <algorithm>
#include <set>
#include <thread>

#ifdef __linux__
#    include <sys/mman.h>
#endif

// a template or the tokenizer changes up to this many tokens before the end of a prompt, or before a cursor
static constexpr int32_t n_unstable = 4;

// prompts that parted once tend to part again at the same place, or up to this many tokens before it
static constexpr int32_t n_junction_slack = 8;

// a wider replay log can be larger than its state, and is not saved
static constexpr uint32_t n_log_saved = 16;

// copying the cells of a token is some hundred times faster than decoding it
static constexpr int32_t n_loaded_per_decoded = 512;

// the memory of this many dropped checkpoints is kept for the next ones, since new memory is slow to touch
static constexpr size_t n_buffers_max = 4;

// a cached prompt keeps this many checkpoints for as long as it stays in the cache
static constexpr size_t n_checkpoints_cached = 4;

static bool is_text(const server_tokens & tokens, int32_t i0, int32_t i1) {
    for (int32_t i = i0; i < i1; ++i) {
        if (tokens[i] == LLAMA_TOKEN_NULL) {
            return false;
        }
    }

    return true;
}

// the longest prefix, of at most n_want tokens, that the live state or a checkpoint reaches
static server_prompt_reuse find_prefix(const server_prompt & prompt, int32_t n_want, int32_t n_reach) {
    server_prompt_reuse res;

    const auto consider = [&](int64_t n_tokens, int64_t reach,
                              const std::shared_ptr<const common_prompt_checkpoint> & ckpt) {
        const int64_t n_past = std::min<int64_t>(n_tokens, n_want);

        if (n_past <= res.n_past || n_tokens > prompt.n_tokens() || n_tokens - n_past > reach) {
            return;
        }

        // a reach counts positions, which media do not take one by one
        if (n_past == n_tokens || is_text(prompt.tokens, n_past - 1, n_tokens)) {
            res.n_past = n_past;
            res.ckpt   = ckpt;
        }
    };

    consider(prompt.n_tokens(), n_reach, nullptr);

    for (const auto & ckpt : prompt.checkpoints) {
        consider(ckpt->n_tokens, (int64_t) ckpt->pos_max - ckpt->pos_min, ckpt);
    }

    res.pos_next = prompt.tokens.pos_next(res.n_past);

    return res;
}

// faulting new memory in by small pages takes several times longer than copying a state into it
static void reserve_huge_pages(common_state_data & data, size_t size) {
    data.reserve(size);

#ifdef MADV_HUGEPAGE
    constexpr uintptr_t page = 2 * 1024 * 1024;

    const uintptr_t begin = GGML_PAD((uintptr_t) data.data(), page);
    const uintptr_t end   = ((uintptr_t) data.data() + size) / page * page;

    if (begin < end) {
        madvise((void *) begin, end - begin, MADV_HUGEPAGE);
    }
#endif
}

static std::vector<int32_t> get_counts(const server_prompt & prompt) {
    std::vector<int32_t> res;

    for (const auto & ckpt : prompt.checkpoints) {
        res.push_back(ckpt->n_tokens);
    }

    return res;
}

static bool has_spare(const server_prompt & prompt) {
    return std::any_of(prompt.checkpoints.begin(), prompt.checkpoints.end(),
                       [&](const auto & ckpt) { return prompt.marks.spare.count(ckpt->n_tokens); });
}

// a spare one, if there is one
static void drop_checkpoint(server_prompt & prompt) {
    const size_t i =
        server_checkpoint_victim(get_counts(prompt), prompt.marks.pins, prompt.n_tokens(), prompt.marks.spare);

    prompt.checkpoints.erase(std::next(prompt.checkpoints.begin(), i));
}

// where the user messages start
static std::vector<int32_t> find_turns(const server_task & task) {
    std::vector<int32_t> res;

    for (const auto & span : task.params.message_spans.spans) {
        if (span.role == COMMON_CHAT_ROLE_USER) {
            res.push_back(span.pos);
        }
    }

    return res;
}

// without delimiters, a message starts after each end-of-turn token, and the last one is the reply
static std::vector<int32_t> guess_turns(const server_task & task, const llama_vocab * vocab) {
    std::vector<int32_t> res;

    for (int32_t i = 0; i < task.n_tokens(); ++i) {
        if (llama_vocab_is_eog(vocab, task.tokens[i])) {
            res.push_back(i + 1);
        }
    }

    res.resize(std::max<size_t>(1, res.size()) - 1);

    return res;
}

// where the messages of any role start, and where the prompt ends
static std::vector<int32_t> find_messages(const server_task & task, const llama_vocab * vocab) {
    const auto & spans = task.params.message_spans.spans;

    std::set<int32_t> res = { 0, task.n_tokens() };

    for (const auto & span : spans) {
        res.insert(span.pos);
    }

    for (const int32_t n : spans.empty() ? guess_turns(task, vocab) : std::vector<int32_t>()) {
        res.insert(n);
    }

    return { res.begin(), res.end() };
}

// the first place after the last image or sound that can have a checkpoint, or 0
static int32_t find_media_end(const server_tokens & tokens) {
    int32_t n = tokens.has_mtmd ? tokens.size() : 0;

    while (n > 0 && tokens[n - 1] != LLAMA_TOKEN_NULL) {
        n--;
    }

    return n > 0 && tokens.pos_next(n) != n ? n + 1 : n;
}

void server_reuse::init(const common_params & params, llama_context * ctx_tgt, llama_context * ctx_dft,
                        common_speculative * spec) {
    this->ctx_tgt = ctx_tgt;
    this->ctx_dft = ctx_dft;
    this->spec    = spec;

    const llama_model * model = llama_get_model(ctx_tgt);

    enabled = llama_get_memory(ctx_tgt) && (llama_model_is_recurrent(model) || llama_model_is_hybrid(model));

    // a context shift would move the cells that two slots share
    can_borrow = !(params.kv_unified && params.ctx_shift);

    // without a unified cache, a copy moves every cell of the stream, used or not
    const bool copies_stream = !llama_model_is_recurrent(model) && !params.kv_unified;

    n_cost_borrow = n_unstable + (copies_stream ? llama_n_ctx_seq(ctx_tgt) / n_loaded_per_decoded : 0);

    n_swa = params.swa_full ? 0 : llama_model_n_swa(model);

    const auto rs_mode = llama_get_rs_mode(ctx_tgt);

    mode   = !enabled                             ? "attention"
             : rs_mode == LLAMA_RS_MODE_NONE      ? "checkpoints"
             : rs_mode == LLAMA_RS_MODE_SNAPSHOTS ? "snapshots"
                                                  : "replay";
    window = llama_n_rs_seq(ctx_tgt);

    n_checkpoints_max = std::max(0, params.n_ctx_checkpoints);

    const bool is_cpu = common_params_is_cpu(params);

    // a stop waits for all devices, so that they no longer work on several ubatches at once
    few_spare = params.checkpoint_interval == 0;
    few_stops = few_spare && !is_cpu;

    interval = params.checkpoint_interval > 0 ? params.checkpoint_interval
               : is_cpu                       ? 256
                                              : std::max<int32_t>(512, llama_n_ubatch(ctx_tgt));

    // on a GPU, a checkpoint takes as long as several tokens of a reply, and holds up all slots
    n_rung = few_stops ? 1024 : std::max(1, interval / 4);

    n_turn_step = params.checkpoint_min_step;

    state_flags = window > n_log_saved ? LLAMA_STATE_SEQ_FLAGS_NO_LOG : LLAMA_STATE_SEQ_FLAGS_NONE;

    buffers->clear();

    is_limit_hard = params.checkpoint_ram_mib != 0.0f;

    double mib = params.checkpoint_ram_mib;

    if (mib == 0.0) {
        // --cache-ram 0 turns off the prompt cache only
        mib = !enabled ? -1 : params.cache_ram_mib != 0 ? params.cache_ram_mib : common_params().cache_ram_mib;
    }

    size_limit = mib < 0.0 || mib * 1024 * 1024 >= (double) SIZE_MAX ? SIZE_MAX : (size_t) (mib * 1024 * 1024);
}

int32_t server_reuse::get_reach(const server_prompt & prompt, llama_seq_id seq_id, bool saved) const {
    const int32_t n_tokens = prompt.n_tokens();

    if (n_tokens == 0 || !is_text(prompt.tokens, n_tokens - 1, n_tokens)) {
        return 0;
    }

    const llama_pos pos_next = prompt.tokens.pos_next();

    // a request that failed can leave tokens that were never decoded
    if (prompt.marks.shifted || llama_memory_seq_pos_max(llama_get_memory(ctx_tgt), seq_id) + 1 != pos_next) {
        return -1;
    }

    llama_pos pos_first = 0;

    for (llama_context * ctx : { ctx_tgt, ctx_dft }) {
        if (auto * mem = ctx ? llama_get_memory(ctx) : nullptr) {
            // a narrow replay log is saved with a state, but snapshots are not
            const bool is_lost = saved && llama_memory_rs_size(mem) > 0 &&
                                 (llama_get_rs_mode(ctx) < LLAMA_RS_MODE_REPLAY || state_flags);

            pos_first = std::max(pos_first, llama_memory_seq_pos_max(mem, seq_id) + 1 -
                                                (is_lost ? 0 : llama_memory_seq_n_rewind(mem, seq_id)));
        }
    }

    return std::max(0, pos_next - pos_first);
}

server_prompt_reuse server_reuse::rewind(server_prompt & prompt, llama_seq_id seq_id, int32_t n_want,
                                         int32_t n_reach) const {
    auto * mem = llama_get_memory(ctx_tgt);

    auto res = find_prefix(prompt, n_want, n_reach);

    while (res.n_past > 0) {
        if (res.ckpt) {
            // one from a slot file may not load, which empties the sequence
            if (!res.ckpt->load_tgt(ctx_tgt, seq_id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) ||
                llama_memory_seq_pos_max(mem, seq_id) + 1 != prompt.tokens.pos_next(res.ckpt->n_tokens)) {
                SRV_WRN("failed to restore the checkpoint of sequence %d at %d tokens\n", seq_id,
                        (int) res.ckpt->n_tokens);
                res = {};
                break;
            }

            // without its state the drafter only guesses worse
            res.ckpt->load_dft(ctx_dft, seq_id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
            common_speculative_set_state(spec, seq_id, res.ckpt->data_spec);
        }

        if (llama_memory_seq_rm(mem, seq_id, res.pos_next, -1)) {
            break;
        }

        prompt.checkpoints.remove(res.ckpt);

        res = find_prefix(prompt, n_want, -1);
    }

    prompt.checkpoints.remove_if([&](const auto & ckpt) { return ckpt->n_tokens > res.n_past; });
    prompt.marks.shifted = false;

    auto & pins = prompt.marks.pins;

    pins.erase(std::upper_bound(pins.begin(), pins.end(), res.n_past > 0 ? n_want : 0), pins.end());

    return res;
}

void server_reuse::clear_shifted(server_prompt & prompt, int32_t n_keep) const {
    prompt.tokens.clear();
    prompt.checkpoints.remove_if([&](const auto & ckpt) { return !enabled || ckpt->n_tokens > n_keep; });
    prompt.marks.shifted = enabled;
    prompt.marks.n_exact = std::min(prompt.marks.n_exact, n_keep);
}

server_reuse_source server_reuse::find_nearest(const std::vector<server_slot_info> & slots,
                                               const server_prompt_cache * cache, const server_task & task) {
    server_reuse_source res;

    const auto consider = [&](const server_prompt & prompt, int id) {
        if (const int32_t n = get_common(prompt.tokens, task); n > res.n_want) {
            res = { &prompt, n, id };
        }
    };

    for (const auto & slot : slots) {
        consider(*slot.prompt, slot.id);
    }

    if (cache) {
        for (const auto & state : cache->states) {
            consider(state.prompt, -1);
        }
    }

    return res;
}

std::deque<int32_t> server_reuse::plan(server_prompt & prompt, const server_task & task, int32_t n_past,
                                       int32_t n_junction, const std::vector<server_slot_info> & slots) const {
    if (n_checkpoints_max == 0 || (task.type != SERVER_TASK_TYPE_COMPLETION && task.type != SERVER_TASK_TYPE_INFILL)) {
        return {};
    }

    const llama_vocab * vocab = llama_model_get_vocab(llama_get_model(ctx_tgt));

    const int32_t n_prompt = task.n_tokens();
    const int32_t n_last   = prompt.checkpoints.empty() ? 0 : prompt.checkpoints.back()->n_tokens;

    // how far a checkpoint will reach
    int32_t n_window = state_flags ? 0 : window;

    for (llama_context * ctx : { ctx_tgt, ctx_dft }) {
        if (ctx && llama_memory_rs_size(llama_get_memory(ctx)) > 0) {
            n_window =
                std::min<int32_t>(n_window, llama_get_rs_mode(ctx) >= LLAMA_RS_MODE_REPLAY ? llama_n_rs_seq(ctx) : 0);
        }
    }

    const int32_t n_before = n_window < n_unstable ? n_unstable : 0;

    auto turns = find_turns(task);

    // the stops that are not spare: those of the server without this policy, and an editor's cursor
    std::vector<int32_t> plain;
    std::vector<int32_t> pins;

    auto & spare = prompt.marks.spare;

    if (task.type == SERVER_TASK_TYPE_COMPLETION) {
        int32_t n_prev = n_last;

        for (const int32_t n : turns) {
            if (n >= n_past && n > 0 && (n_prev == 0 || n - n_prev > n_turn_step || n == turns.back())) {
                plain.push_back(n_prev = n);
            }
        }

        const int32_t n_tail = std::max<int32_t>(
            n_past, n_prompt - std::min(llama_n_batch(ctx_tgt), n_unstable + llama_n_ubatch(ctx_tgt)));

        if (n_tail < n_prompt - n_unstable) {
            plain.push_back(n_tail);
        }

        // a reply of one token ends before the checkpoint at the end of its prompt is taken
        if (n_before == 0 && (n_past < n_prompt - n_window || n_past - n_last >= n_window) &&
            std::count(prompt.marks.pins.begin(), prompt.marks.pins.end(), n_past) > 0) {
            plain.push_back(n_past);
        }

        plain.push_back(std::max(n_past, n_prompt - n_before));
        pins.push_back(plain.back());

        // the next question about a picture parts from this one behind it
        if (const int32_t n = find_media_end(task.tokens); n > n_past) {
            pins.push_back(n);
        }

        auto messages = find_messages(task, vocab);

        // a client that moves a note along with its conversation parts at a new place each time
        if (task.params.cache_prompt && n_junction > prompt.marks.n_parted + n_junction_slack) {
            const int32_t n = server_checkpoint_next_junction(prompt.marks.messages, messages, n_junction);

            if (n > std::max(n_past, n_junction)) {
                plain.push_back(n);
                pins.push_back(n);
            }
        }

        prompt.marks.messages = std::move(messages);
        prompt.marks.n_parted = n_junction;

        // a question at the end of a document is short
        if (!few_stops && n_prompt - interval / 4 > n_past + interval / 4) {
            pins.push_back(n_prompt - interval / 4);
        }
    } else {
        // the cursor has moved on from them
        for (const int32_t n : get_counts(prompt)) {
            spare.insert(n);
        }
    }

    // the next request of an editor parts from this one at the cursor
    for (int32_t i = n_prompt - 1; i > 0 && llama_vocab_fim_suf(vocab) != LLAMA_TOKEN_NULL; --i) {
        if (task.tokens[i] == llama_vocab_fim_suf(vocab)) {
            plain.push_back(std::max(n_past, i - n_before));
            pins.push_back(i - n_before);
            break;
        }
    }

    if (turns.empty() && !few_stops) {
        turns = guess_turns(task, vocab);
    }

    // where the system prompt ends, and where the last user message starts
    if (!turns.empty()) {
        pins.insert(pins.end(), { turns.front(), turns.back() });
    }

    // a task that runs at the same time may not have been decoded up to its junction with this one
    int32_t n_ahead = n_junction;

    for (const auto & slot : slots) {
        if (slot.task && slot.task != &task) {
            const int32_t n_common = slot.task->tokens.get_common_prefix(task.tokens);

            n_ahead = n_common < n_prompt ? std::max(n_ahead, n_common) : n_ahead;
        }
    }

    for (const int32_t n : { n_junction, n_ahead }) {
        // a stop ends a batch and so changes the rounding, and this answer must not depend on other prompts
        if (!task.params.cache_prompt) {
            break;
        }

        // a prompt that only goes on has parted from none
        const bool goes_on = n == n_past && n == prompt.n_tokens();

        if (few_stops && goes_on) {
            continue;
        }

        pins.push_back(n);

        if (n_window < n_junction_slack && !goes_on) {
            pins.push_back(n - n_junction_slack);
        }
    }

    // the checkpoint at the end serves its window
    for (int32_t & pin : pins) {
        pin = task.type == SERVER_TASK_TYPE_COMPLETION && n_before == 0 && pin >= std::max(n_past, n_prompt - n_window)
                  ? n_prompt
                  : pin;
    }

    // every prompt shares the first tokens of its template
    pins.erase(std::remove_if(pins.begin(), pins.end(), [](int32_t pin) { return pin <= n_junction_slack; }),
               pins.end());

    // the guess of where a question starts was wrong if this prompt shares all of the one that it was made for
    const auto is_wrong_guess = [&](int32_t pin) {
        const int32_t n_end = pin + interval / 4 - n_before;

        return task.params.cache_prompt && pin < n_end && n_end <= n_junction &&
               std::count(prompt.marks.pins.begin(), prompt.marks.pins.end(), n_end) > 0;
    };

    std::vector<int32_t> pins_old;

    std::remove_copy_if(prompt.marks.pins.begin(), prompt.marks.pins.end(), std::back_inserter(pins_old),
                        is_wrong_guess);

    prompt.marks.pins = server_checkpoint_pins(pins_old, pins);

    spare.erase(spare.upper_bound(n_last), spare.end());

    const auto stops = server_checkpoint_stops(plain, pins, n_last, n_past, n_prompt, few_stops ? 0 : interval);

    spare.insert(stops.begin(), stops.end());

    for (const int32_t n : plain) {
        spare.erase(n);
    }

    const auto kept = thin(prompt, stops, n_prompt);

    std::deque<int32_t> res(std::upper_bound(kept.begin(), kept.end(), n_last), kept.end());

    // the first rung of the reply
    res.push_back(n_prompt + n_rung);

    return res;
}

std::vector<int32_t> server_reuse::thin(server_prompt & prompt, const std::vector<int32_t> & stops,
                                        int32_t n_tokens) const {
    auto counts = get_counts(prompt);

    counts.insert(counts.end(), stops.begin(), stops.end());
    counts = server_checkpoint_thin(counts, prompt.marks.pins, prompt.marks.spare, n_tokens, n_checkpoints_max,
                                    few_spare ? 2 * interval : 0);

    const auto is_dropped = [&](int32_t n) { return std::find(counts.begin(), counts.end(), n) == counts.end(); };

    prompt.checkpoints.remove_if([&](const auto & ckpt) { return is_dropped(ckpt->n_tokens); });

    for (auto it = prompt.marks.spare.begin(); it != prompt.marks.spare.end();) {
        it = is_dropped(*it) ? prompt.marks.spare.erase(it) : std::next(it);
    }

    return counts;
}

bool server_reuse::checkpoint(server_prompt & prompt, llama_seq_id seq_id, std::deque<int32_t> & stops) const {
    const int32_t n_tokens = prompt.n_tokens();

    // after an image that does not end at its last position, the checkpoint waits for one token of text
    if (stops.empty() || n_tokens < stops.front() || prompt.marks.shifted ||
        (!is_text(prompt.tokens, n_tokens - 1, n_tokens) && prompt.tokens.pos_next() != n_tokens)) {
        return false;
    }

    bool is_spare = true;

    for (; !stops.empty() && stops.front() <= n_tokens; stops.pop_front()) {
        // the last stop is the next rung of the reply
        is_spare &= prompt.marks.spare.erase(stops.front()) > 0 || stops.size() == 1;
    }

    if (is_spare) {
        prompt.marks.spare.insert(n_tokens);
    }

    // the others were thinned when they were planned
    if (stops.empty()) {
        stops.push_back(n_tokens + n_rung);

        const auto kept = thin(prompt, { n_tokens }, stops.back());

        if (kept.empty() || kept.back() != n_tokens) {
            return false;
        }
    }

    const llama_state_seq_flags flags = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY | state_flags;

    if (is_spare && llama_state_seq_get_size_ext(ctx_tgt, seq_id, flags) > size_limit) {
        return false;
    }

    prompt.checkpoints.push_back(take(prompt, seq_id, flags, get_reach(prompt, seq_id, true)));

    return true;
}

void server_reuse::keep_reach(server_prompt & prompt, llama_seq_id seq_id) const {
    const int32_t n_tokens = prompt.n_tokens();

    // it must not take the place of the checkpoint at the end of the prompt
    if (n_checkpoints_max < 2 || llama_get_rs_mode(ctx_tgt) < LLAMA_RS_MODE_REPLAY ||
        get_reach(prompt, seq_id, false) <= 0) {
        return;
    }

    prompt.checkpoints.remove_if([&](const auto & ckpt) { return ckpt->n_tokens >= n_tokens; });
    prompt.marks.spare.erase(n_tokens);

    thin(prompt, { n_tokens }, n_tokens);

    prompt.checkpoints.push_back(
        take(prompt, seq_id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY, get_reach(prompt, seq_id, false)));
}

std::shared_ptr<const common_prompt_checkpoint> server_reuse::take(const server_prompt & prompt, llama_seq_id seq_id,
                                                                   llama_state_seq_flags flags, int32_t n_reach) const {
    const std::shared_ptr<common_prompt_checkpoint> ckpt(
        new common_prompt_checkpoint(),
        [buffers = buffers, owner = std::this_thread::get_id()](common_prompt_checkpoint * old) {
            if (std::this_thread::get_id() == owner && buffers->size() < n_buffers_max) {
                buffers->push_back(std::move(old->data_tgt));
            }

            delete old;
        });

    if (!buffers->empty()) {
        ckpt->data_tgt = std::move(buffers->back());
        ckpt->data_tgt.clear();
        buffers->pop_back();
    }

    reserve_huge_pages(ckpt->data_tgt, llama_state_seq_get_size_ext(ctx_tgt, seq_id, flags));

    const llama_pos pos_max = prompt.tokens.pos_next() - 1;

    ckpt->update_pos(prompt.n_tokens(), pos_max - n_reach, pos_max);
    ckpt->update_tgt(ctx_tgt, seq_id, flags);
    ckpt->update_dft(ctx_dft, seq_id, flags);
    common_speculative_get_state(spec, seq_id, ckpt->data_spec);

    SRV_TRC("created context checkpoint of sequence %d (n_tokens = %d, size = %.3f MiB)\n", seq_id, prompt.n_tokens(),
            ckpt->size() / 1024.0 / 1024.0);

    return ckpt;
}

size_t server_reuse::get_size(const server_prompt & prompt) {
    size_t res = 0;

    for (const auto & ckpt : prompt.checkpoints) {
        res += ckpt->size();
    }

    return res;
}

void server_reuse::limit(const std::vector<server_prompt *> & prompts) {
    while (true) {
        // prompts share checkpoints
        std::set<const common_prompt_checkpoint *> seen;

        size_t size = 0;

        for (const auto * prompt : prompts) {
            for (const auto & ckpt : prompt->checkpoints) {
                size += seen.insert(ckpt.get()).second ? ckpt->size() : 0;
            }
        }

        this->size = size;

        while (!buffers->empty() && size + buffers->size() * buffers->back().capacity() > size_limit) {
            buffers->pop_back();
        }

        if (size <= size_limit) {
            return;
        }

        auto & prompt = **std::max_element(prompts.begin(), prompts.end(), [](const auto * a, const auto * b) {
            return std::make_pair(has_spare(*a), get_size(*a)) < std::make_pair(has_spare(*b), get_size(*b));
        });

        if (!is_limit_hard && !has_spare(prompt)) {
            return;
        }

        drop_checkpoint(prompt);
    }
}

decltype(server_prompt::checkpoints) server_reuse::make_room(server_prompt_cache & cache, const server_prompt & prompt,
                                                             size_t size_state) {
    // only a recurrent state has pins, and more than a few checkpoints
    if (prompt.marks.pins.empty() || cache.limit_size == 0 || size_state > cache.limit_size) {
        return prompt.checkpoints;
    }

    server_prompt res = prompt.clone();

    for (const bool only_spare : { true, false }) {
        const auto thin = [&](server_prompt & cur) {
            while ((only_spare ? has_spare(cur) : cur.checkpoints.size() > n_checkpoints_cached) &&
                   cache.size() + size_state + get_size(res) > cache.limit_size) {
                drop_checkpoint(cur);
            }
        };

        for (auto & state : cache.states) {
            thin(state.prompt);
        }

        thin(res);
    }

    while (size_state + get_size(res) > cache.limit_size) {
        drop_checkpoint(res);
    }

    return res.checkpoints;
}

int32_t server_reuse::get_servable(const server_prompt & prompt, int32_t n_want) {
    return prompt.marks.n_reach == INT32_MAX ? n_want : find_prefix(prompt, n_want, prompt.marks.n_reach).n_past;
}

int32_t server_reuse::get_kept(const server_prompt & prompt, llama_seq_id seq_id, int32_t n_want) const {
    n_want = prompt.i_alora >= 0 ? std::min(n_want, prompt.i_alora) : n_want;

    if (n_want <= 0) {
        return 0;
    }

    return enabled ? find_prefix(prompt, n_want, get_reach(prompt, seq_id, false)).n_past
                   : prompt.get_reuse(n_want, true, n_swa, llama_memory_seq_pos_min(llama_get_memory(ctx_tgt), seq_id))
                         .n_past;
}

server_reuse_source server_reuse::find_source(const std::vector<server_slot_info> & slots, int id_slot,
                                              const server_prompt_cache * cache, const server_task & task,
                                              const std::vector<common_adapter_lora_info> & lora) const {
    server_reuse_source res;

    int32_t n_best = 0;

    // n_cost: what taking the prompt costs, in decoded tokens
    const auto consider = [&](const server_prompt & prompt, int32_t n_reach, int32_t n_cost, int id = -1) {
        if (!task.params.cache_prompt || task.tokens.empty() || lora_should_clear_cache(prompt.lora, lora)) {
            return;
        }

        const int32_t n_want = get_common(prompt.tokens, task);
        const int32_t n_gain = find_prefix(prompt, n_want, n_reach).n_past - n_cost;

        if (n_gain > n_best) {
            n_best = n_gain;
            res    = { &prompt, n_want, id };
        }
    };

    const server_prompt & own = *slots[id_slot].prompt;

    consider(own, get_reach(own, id_slot, false), 0);

    res = {};

    for (const auto & slot : slots) {
        // only through a checkpoint, so that the two slots do not share a recurrent state or a sliding window
        if (can_borrow && slot.id != id_slot) {
            consider(*slot.prompt, -1, n_cost_borrow, slot.id);
        }
    }

    if (cache) {
        for (const auto & state : cache->states) {
            consider(state.prompt, state.prompt.marks.n_reach,
                     std::max(n_unstable, state.prompt.n_tokens() / n_loaded_per_decoded));
        }
    }

    return res;
}

bool server_reuse::load(const server_reuse_source & source, server_prompt_cache * cache, server_prompt & prompt,
                        llama_seq_id seq_id) const {
    prompt = source.prompt->clone();

    prompt.marks.source = source.id_slot == -1 ? "memory" : "other_slot";

    if (source.id_slot != -1) {
        common_memory mem;

        mem.init(ctx_tgt, ctx_dft);
        mem.seq_rm(seq_id, -1, -1);
        mem.seq_cp(source.id_slot, seq_id, -1, -1);

        prompt.tokens.keep_first(rewind(prompt, seq_id, source.n_want, -1).n_past);

        return !prompt.tokens.empty();
    }

    const auto it = std::find_if(cache->states.begin(), cache->states.end(),
                                 [&](const auto & state) { return &state.prompt == source.prompt; });

    const auto set_state = [&](llama_context * ctx, const common_state_data & data) {
        return !ctx || data.empty() ||
               llama_state_seq_set_data_ext(ctx, data.data(), data.size(), seq_id, 0) == data.size();
    };

    if (!set_state(ctx_tgt, it->data.main) || !set_state(ctx_dft, it->data.drft)) {
        return false;
    }

    // a prompt that the task does not continue stays in the cache, as its newest entry
    if (source.n_want < prompt.n_tokens() / 2) {
        cache->states.splice(cache->states.end(), cache->states, it);
    } else {
        cache->states.erase(it);
    }

    return true;
}

json server_reuse::to_json() const {
    return json{
        { "mode", mode },
        { "window", window },
        { "checkpoint_bytes", size.load() },
        { "checkpoint_bytes_limit", size_limit == SIZE_MAX ? json(nullptr) : json(size_limit) },
    };
}

json server_reuse::to_json(const server_prompt & prompt) const {
    return json{
        { "mode", mode },
        { "window", window },
        { "checkpoints", prompt.checkpoints.size() },
        { "checkpoint_bytes", get_size(prompt) },
    };
}

void server_reuse::to_notes(const server_prompt & prompt, json & notes) {
    if (prompt.marks.shifted) {
        notes["shifted"] = true;
    }

    if (!prompt.marks.pins.empty()) {
        notes["pins"] = prompt.marks.pins;
    }

    if (!prompt.marks.spare.empty()) {
        notes["spare"] = std::vector<int32_t>(prompt.marks.spare.begin(), prompt.marks.spare.end());
    }
}

void server_reuse::from_notes(const json & notes, server_prompt & prompt) {
    prompt.marks.shifted = json_value(notes, "shifted", false);
    prompt.marks.n_exact = 0;

    auto pins = json_value(notes, "pins", std::vector<int32_t>());

    // a file can hold any number
    pins.resize(std::min<size_t>(pins.size(), 256));

    prompt.marks.pins = server_checkpoint_pins(pins, {});

    const auto spare = json_value(notes, "spare", std::vector<int32_t>());

    prompt.marks.spare = { spare.begin(), spare.end() };
}
