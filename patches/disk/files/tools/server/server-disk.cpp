#include "server-disk-impl.h"

#include "ggml-same-bits.h"

#include "server-slot-origin.h"

using namespace std::chrono_literals;

static std::vector<int64_t> get_symbols(const server_tokens & tokens, int32_t n, const server_slot_origin & origin,
                                        float fps) {
    std::vector<int64_t> res;

    while ((int32_t) res.size() < n) {
        if (tokens[res.size()] != LLAMA_TOKEN_NULL) {
            res.push_back(tokens[res.size()]);
            continue;
        }

        const mtmd_input_chunk * chunk = tokens.find_chunk(res.size()).get();

        const std::string projector = origin.get_projector();
        const std::string id        = mtmd_input_chunk_get_id(chunk);
        const size_t      n_tokens  = mtmd_input_chunk_get_n_tokens(chunk);

        if (projector.empty() || id.empty() || res.size() + n_tokens > (size_t) n) {
            break;
        }

        const std::string text =
            string_format("%s %g %zu %d ", projector.c_str(), fps, n_tokens, mtmd_input_chunk_get_n_pos(chunk)) + id;

        int64_t words[4];

        memcpy(words, hash_sha256(text.data(), text.size()).data(), sizeof(words));

        for (size_t i = 0; i < n_tokens; ++i) {
            res.push_back(((words[i % 4] | INT64_MIN) & ~(int64_t) 1) | (i == 0));
        }
    }

    return res;
}

// a partial state has no more than its header if cells are all that the context keeps
static bool has_state(llama_context * ctx) {
    return ctx && llama_state_seq_get_size_ext(ctx, 0, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) >
                      sizeof(uint32_t) + sizeof(llama_seq_id);
}

std::shared_ptr<const server_disk_prompt> server_disk::impl::describe(const server_tokens & tokens, int32_t n,
                                                                      const loras & adapters) const {
    json notes = json::object();

    if (!lora_get_enabled_ids(adapters).empty() && !lora_all_alora(adapters)) {
        lora->to_notes(adapters, notes);
    }

    const auto get_key = [get_origin = origin->get_key(), rest = settings + notes.dump()] {
        const std::string res = get_origin();

        return res.empty() ? res : res + " " + rest;
    };

    return std::make_shared<server_disk_prompt>(get_key, get_symbols(tokens, n, *origin, fps));
}

std::string server_disk::impl::probe() {
    const int32_t n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx_tgt)));
    const int32_t n       = 8;

    llama_set_adapters_lora(ctx_tgt, nullptr, 0, nullptr);
    llama_set_sampler(ctx_tgt, 0, nullptr);

    const auto t_start = server_disk_clock::now();

    common_batch batch(ctx_tgt);

    for (int32_t i = 0; i < n; ++i) {
        batch.add(i * n_vocab / n, i, 0, i == n - 1);
    }

    for (int32_t i = 0, n_batch = llama_n_batch(ctx_tgt); i < n; i += n_batch) {
        if (llama_process(ctx_tgt, LLAMA_PROCESS_TYPE_DECODE, batch.get_sub_batch(i, std::min(n_batch, n - i))) != 0) {
            throw std::runtime_error("the model cannot decode text");
        }
    }

    const float * logits = llama_get_logits_ith(ctx_tgt, -1);

    t_token_probed = (server_disk_clock::now() - t_start) / n;
    size_cell      = llama_state_seq_get_cells(ctx_tgt, nullptr, 0, 0, 0, n) / n;
    size_state     = llama_state_seq_get_size_ext(ctx_tgt, 0, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);

    llama_memory_seq_rm(llama_get_memory(ctx_tgt), 0, -1, -1);
    llama_perf_context_reset(ctx_tgt);

    // a few tokens do not show every order of additions
    return logits && llama_get_same_bits(ctx_tgt)
               ? hash_sha256_hex(logits, n_vocab * sizeof(float)) + " " + std::to_string(GGML_SAME_BITS_VERSION)
               : "";
}

server_disk_clock::duration server_disk::impl::get_decode_time(int64_t n_tokens) const {
    const auto & seen = metrics->prompt;

    return seen.count < 256 ? t_token_probed * n_tokens : std::chrono::microseconds(seen.time * n_tokens / seen.count);
}

server_disk::server_disk()  = default;
server_disk::~server_disk() = default;

bool server_disk::init(const common_params & params, llama_context * ctx_tgt, llama_context * ctx_dft,
                       common_speculative * spec, const server_reuse & reuse, const server_slot_origin & origin,
                       const server_slot_lora & lora, const server_metrics & metrics) {
    const llama_model * model = llama_get_model(ctx_tgt);

    // a router gives its options to all of its models
    if (params.cache_disk.empty() || params.embedding || !llama_get_memory(ctx_tgt) ||
        !llama_get_causal_attn(ctx_tgt) || llama_model_has_encoder(model)) {
        return true;
    }

    try {
        if (!pimpl) {
            const auto store = std::make_shared<server_disk_store>(
                params.cache_disk, (uint64_t) (params.cache_disk_mib * 1024 * 1024),
                [](const std::string & text) { SRV_WRN("disk cache: %s\n", text.c_str()); });

            pimpl = std::make_unique<impl>();

            pimpl->store = store;
            pimpl->writer.add(0, [store] { store->trim(); });
        }

        auto & d = *pimpl;

        d.ctx_tgt = ctx_tgt;
        d.ctx_dft = ctx_dft && llama_get_memory(ctx_dft) ? ctx_dft : nullptr;
        d.spec    = spec;
        d.reuse   = &reuse;
        d.origin  = &origin;
        d.lora    = &lora;
        d.metrics = &metrics;

        d.needs_state     = has_state(d.ctx_tgt);
        d.needs_state_dft = has_state(d.ctx_dft);

        // after a sleep, a slot can still be erased
        d.slots.resize(params.n_parallel);

        for (auto & slot : d.slots) {
            slot.is_open = false;
        }

        const std::string arithmetic = d.probe();

        d.fps      = params.video_fps;
        d.settings = string_format("%u %s %s %d %s", server_disk_file::header().version,
                                   ggml_type_name(params.cache_type_k), ggml_type_name(params.cache_type_v),
                                   params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_DISABLED, arithmetic.c_str());

        d.record = std::make_shared<server_disk_settings>(
            d.store->dir, origin.get_key(),
            server_disk_settings::values{
                { "-ctk", ggml_type_name(params.cache_type_k) },
                { "-ctv", ggml_type_name(params.cache_type_v) },
                { "--flash-attn", params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_DISABLED ? "off" : "on" },
                { "--same-bits", arithmetic.empty() ? "off" : "on" },
            },
            arithmetic);

        d.writer.add(0, [record = d.record] {
            for (const auto & text : record->compare()) {
                SRV_WRN(
                    "disk cache: it has prompts of this model that cannot be used, since they were stored with %s\n",
                    text.c_str());
            }
        });

        // cells of another drafter of the same size would only make it guess worse
        d.drafter = d.ctx_dft ? llama_model_size(llama_get_model(d.ctx_dft)) : 0;
    } catch (const std::exception & err) {
        SRV_ERR("--cache-disk %s cannot be used: %s\n", params.cache_disk.c_str(), err.what());
        return false;
    }

    SRV_INF("disk cache: up to %.0f MiB in %s\n", params.cache_disk_mib, params.cache_disk.c_str());

    return true;
}

static bool uses_disk(const server_task & task) {
    return task.params.cache_prompt &&
           (task.type == SERVER_TASK_TYPE_COMPLETION || task.type == SERVER_TASK_TYPE_INFILL) && !task.is_child();
}

void server_disk::load(server_prompt & prompt, llama_seq_id seq_id, const server_task & task,
                       const std::vector<common_adapter_lora_info> & lora, const std::function<bool()> & free_cells) {
    if (!pimpl) {
        return;
    }

    pimpl->slots[seq_id]     = {};
    pimpl->slots[seq_id].now = server_disk_store::time::clock::now();

    if (!uses_disk(task) || task.tokens.empty() || !task.tokens.validate(pimpl->ctx_tgt)) {
        return;
    }

    // the weights are hashed only the first time that a file is served
    const auto t_wait =
        pimpl->store->is_empty
            ? server_disk_clock::duration()
            : 500ms + pimpl->get_decode_time(task.n_tokens() - prompt.tokens.get_common_prefix(task.tokens)) / 4;

    if (!pimpl->origin->wait_until(server_disk_clock::now() + t_wait)) {
        pimpl->n_misses += prompt.tokens.empty();
        return;
    }

    try {
        for (int i = 0; i < 4 && pimpl->reader.is_ready() && !pimpl->load(prompt, seq_id, task, lora, free_cells);
             ++i) {
        }
    } catch (const std::exception & err) {
        SRV_WRN("disk cache: %s\n", err.what());

        pimpl->clear(prompt, seq_id);
    }
}

int32_t server_disk::get_junction(llama_seq_id seq_id, const server_task & task) const {
    return pimpl && uses_disk(task) ? std::min(pimpl->slots[seq_id].n_found, task.n_tokens() - 1) : 0;
}

void server_disk::begin(server_prompt & prompt, llama_seq_id seq_id, const server_task & task) {
    if (prompt.n_tokens() <= prompt.marks.n_exact) {
        prompt.marks.n_exact = INT32_MAX;
    }

    prompt.marks.t_stored.reset();

    if (!pimpl || !uses_disk(task) || pimpl->store->is_read_only) {
        return;
    }

    auto & cur = pimpl->slots[seq_id];

    prompt.marks.t_stored = cur.now;

    cur.is_open   = true;
    cur.n_prompt  = task.n_tokens();
    cur.n_decoded = task.n_tokens() - prompt.n_tokens();
    cur.n_cells   = cur.n_found;
    cur.n_stored  = std::make_shared<std::atomic<int32_t>>(-1);

    const auto & spans = task.params.message_spans.spans;
    const auto   first =
        std::find_if(spans.begin(), spans.end(), [](const auto & span) { return span.role == COMMON_CHAT_ROLE_USER; });

    cur.n_own = first == spans.end() ? INT32_MAX : first->pos + first->len;

    if (pimpl->writer.has_room()) {
        pimpl->writer.add(task.n_tokens() * sizeof(int64_t),
                          [store = pimpl->store, wanted = pimpl->describe(task.tokens, task.n_tokens(), prompt.lora),
                           cur = cur] { *cur.n_stored = store->touch(*wanted, cur.now); });
    }
}

bool server_disk::save(const std::vector<server_slot_info> & slots) {
    bool has_more = false;
    bool is_idle  = true;

    for (const auto & slot : slots) {
        is_idle &= !slot.is_processing;

        if (pimpl && pimpl->slots[slot.id].is_open) {
            const bool is_done = pimpl->save(slot) || pimpl->writer.is_stuck();

            pimpl->slots[slot.id].is_open = slot.is_processing || !is_done;

            has_more |= !is_done;
        }
    }

    if (has_more && is_idle) {
        pimpl->writer.wait(server_disk_clock::now() + 5ms);
    }

    return has_more && is_idle;
}

void server_disk::erase(const server_prompt & prompt, llama_seq_id seq_id) {
    if (!pimpl) {
        return;
    }

    const auto cur = std::exchange(pimpl->slots[seq_id], {});

    // an idle slot may have given its prompt to the prompt cache
    const bool is_last = cur.stored && (prompt.tokens.empty() || prompt.marks.t_stored == cur.now);

    const auto stored = is_last ? cur.stored : pimpl->describe(prompt.tokens, prompt.n_tokens(), prompt.lora);
    const auto shared = std::make_shared<std::promise<std::vector<server_disk_file>>>();

    auto done = shared->get_future();

    pimpl->writer.add(
        0, [=, store = pimpl->store] { shared->set_value(store->erase(*stored, is_last ? cur.n_own : INT32_MAX)); });

    if (done.wait_for(10s) != std::future_status::ready) {
        return;
    }

    // if the slot still has the shared cells, they replace those that end in the conversation's
    for (const auto & file : done.get()) {
        if (file.head.n_end <= impl::count_plain(prompt)) {
            pimpl->writer.add(0, [path = file.path.string()] { std::remove(path.c_str()); });
            pimpl->add_cells(stored, prompt, seq_id, file.head.n_first, file.head.n_end, 0,
                             server_disk_store::time::clock::now());
        }
    }
}

void server_disk::flush(std::vector<server_slot_info> slots, const server_prompt_cache * cache, bool is_exit) {
    if (!pimpl) {
        return;
    }

    // llama-swap and the router wait ten seconds for an exit, and a request may be waiting for the sleep to end
    const auto deadline = server_disk_clock::now() + (is_exit ? 7s : 1s);

    std::vector<const server_prompt *> prompts;

    for (auto & slot : slots) {
        slot.is_processing = false;

        prompts.push_back(slot.prompt);
    }

    while (save(slots) && server_disk_clock::now() < deadline) {
    }

    if (cache) {
        std::transform(cache->states.rbegin(), cache->states.rend(), std::back_inserter(prompts),
                       [](const auto & state) { return &state.prompt; });
    }

    for (const auto * prompt : prompts) {
        if (prompt->marks.t_stored && !prompt->checkpoints.empty() && pimpl->needs_state && !pimpl->writer.is_stuck()) {
            const auto stored = pimpl->describe(prompt->tokens, impl::count_plain(*prompt), prompt->lora);

            for (const auto & ckpt : prompt->checkpoints) {
                pimpl->add_state(stored, ckpt, 0, 0, *prompt->marks.t_stored);
            }
        }
    }

    if (is_exit) {
        pimpl->writer.wait(deadline);
    }
}

json server_disk::to_json() const {
    if (!pimpl) {
        return nullptr;
    }

    return json{
        { "hits", pimpl->n_hits.load() },
        { "misses", pimpl->n_misses.load() },
        { "tokens_saved", pimpl->n_saved.load() },
        { "bytes_read", pimpl->store->n_read.load() },
        { "bytes_written", pimpl->store->n_written.load() },
        { "errors", pimpl->store->n_errors.load() },
        { "bytes", pimpl->store->size.load() },
        { "bytes_limit", pimpl->store->limit },
    };
}

std::string server_disk::to_metrics() const {
    static const std::pair<std::string, const char *> items[] = {
        { "hits_total", "Number of requests that started from the disk cache" },
        { "misses_total", "Number of requests that neither memory nor the disk cache could serve" },
        { "tokens_saved_total", "Number of prompt tokens that the disk cache served beyond memory" },
        { "bytes_read_total", "Number of bytes read from the disk cache" },
        { "bytes_written_total", "Number of bytes written to the disk cache" },
        { "errors_total", "Number of damaged files and failed writes in the disk cache" },
        { "bytes", "Size of the disk cache" },
        { "bytes_limit", "Limit on the size of the disk cache" },
    };

    const json values = to_json();

    std::string res;

    for (const auto & [name, help] : items) {
        const size_t n_field = name.find("_total");

        if (!values.is_null()) {
            const std::string metric = "llamacpp:cache_disk_" + name;

            res += "# HELP " + metric + " " + help + "\n# TYPE " + metric +
                   (n_field == name.npos ? " gauge\n" : " counter\n");
            res += metric + " " + values.at(name.substr(0, n_field)).dump() + "\n";
        }
    }

    return res;
}
