#include "server-disk-impl.h"

using namespace std::chrono_literals;

// loading this share of the model's size costs as much as decoding a token
static constexpr size_t n_tokens_per_model = 64;

// a slot that has a useful prompt keeps it until this much has been read
static constexpr size_t size_read_ahead = 512 * 1024 * 1024;

void server_disk::impl::clear(server_prompt & prompt, llama_seq_id seq_id) const {
    common_memory mem;

    mem.init(ctx_tgt, ctx_dft);
    mem.seq_rm(seq_id, -1, -1);

    prompt.clear();
}

bool server_disk::impl::find(const std::shared_ptr<const server_disk_prompt> & wanted, int32_t n_keep, int32_t n_have,
                             int32_t n_want, plan & res) {
    const int32_t n_reach =
        reuse->enabled && llama_get_rs_mode(ctx_tgt) >= LLAMA_RS_MODE_REPLAY ? llama_n_rs_seq(ctx_tgt) : 0;

    const auto found = std::make_shared<plan>();

    const auto job = [=, store = store, needs_state = needs_state] {
        auto cells = store->find_cells(*wanted, wanted->boundary_before(n_keep));

        found->n_found = cells.n_tokens;
        found->n_past  = std::min(cells.n_tokens, n_want);

        const auto state = needs_state ? store->find_state(*wanted, n_have, found->n_past, n_reach) : std::nullopt;

        if (needs_state) {
            found->n_past = state ? state->n_common : 0;
        }

        int32_t n_covered = n_keep;

        for (auto & file : cells.files) {
            if (n_covered < std::min(file.n_common, found->n_past)) {
                n_covered = file.n_common;
                found->files.push_back(std::move(file));
            }
        }

        if (state) {
            found->files.push_back(*state);
        }
    };

    if (!reader.run(server_disk_clock::now() + 500ms +
                        std::min<server_disk_clock::duration>(2s, get_decode_time(n_want - n_have) / 4),
                    job)) {
        return false;
    }

    res = *found;

    return true;
}

bool server_disk::impl::load(server_prompt & prompt, llama_seq_id seq_id, const server_task & task,
                             const loras & adapters, const std::function<bool()> & free_cells) {
    const auto wanted = describe(task.tokens, task.n_tokens(), adapters);

    // [TAG_PROMPT_LOGITS]
    int32_t n_want = std::min(wanted->size(), task.n_tokens() - 1);

    while (!wanted->can_cut(n_want)) {
        n_want--;
    }

    const int32_t n_common = lora_should_clear_cache(prompt.lora, adapters)
                                 ? 0
                                 : std::min<int32_t>(n_want, prompt.tokens.get_common_prefix(task.tokens));
    const int32_t n_have   = reuse->get_kept(prompt, seq_id, n_common);

    // the cells that need not move
    const int32_t n_keep =
        get_pos_next(ctx_tgt, seq_id) == prompt.tokens.pos_next() ? std::min(n_common, count_plain(prompt)) : 0;

    plan found;

    if (!find(wanted, n_keep, n_have, n_want, found)) {
        SRV_WRN("%s", "disk cache: the search is too slow, going on without it\n");
        return true;
    }

    slots[seq_id].n_found = found.n_found;

    size_t size = 0;

    for (const auto & file : found.files) {
        size += file.size();
    }

    const int32_t n_gain = found.n_past - n_have;

    if (n_gain <= (int64_t) (1 + size * n_tokens_per_model / llama_model_size(llama_get_model(ctx_tgt)))) {
        n_misses += n_have == 0;
        return true;
    }

    const auto t_start = server_disk_clock::now();

    std::deque<std::pair<const server_disk_file *, std::shared_ptr<common_prompt_checkpoint>>> ahead;

    size_t size_read  = 0;
    bool   is_touched = false;
    bool   has_draft  = ctx_dft && (needs_state || !needs_state_dft) &&
                     (n_keep == 0 || get_pos_next(ctx_dft, seq_id) + 1 >= prompt.tokens.pos_next(n_keep));
    bool has_spec = false;

    for (const auto & file : found.files) {
        const auto data = std::make_shared<common_prompt_checkpoint>();
        const auto ok   = std::make_shared<bool>();

        data->data_tgt.resize(file.head.sizes[0]);
        data->data_dft.resize(file.head.sizes[1]);
        data->data_spec.resize(file.head.sizes[2]);

        size_read += file.size();

        // the disk has to keep up with what decoding would have done, and give each file at 10 MB/s
        const auto deadline =
            std::min(t_start + 1s + get_decode_time((double) n_gain * size_read / std::max<size_t>(1, size)),
                     server_disk_clock::now() + 2s + std::chrono::microseconds(file.size() / 10));

        const bool in_time = reader.run(deadline, [=, store = store] { *ok = store->read(file, get_parts(*data)); });

        if (!in_time || !*ok) {
            if (!in_time) {
                SRV_WRN("%s", "disk cache: reading is slower than decoding, going on without it\n");
            }

            if (is_touched) {
                clear(prompt, seq_id);
            }

            return !in_time;
        }

        ahead.emplace_back(&file, data);

        if (n_have > 0 && size_read < size_read_ahead && &file != &found.files.back()) {
            continue;
        }

        if (!std::exchange(is_touched, true) && n_keep == 0) {
            clear(prompt, seq_id);
        }

        for (; !ahead.empty(); ahead.pop_front()) {
            const auto & cur = *ahead.front().second;

            has_draft &= ahead.front().first->head.drafter == drafter;

            const bool is_state = needs_state && ahead.front().first == &found.files.back();

            const auto set = [&](llama_context * ctx, const common_state_data & part) {
                return is_state ? llama_state_seq_set_data_ext(ctx, part.data(), part.size(), seq_id,
                                                               LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) == part.size() &&
                                      !part.empty()
                                : llama_state_seq_set_cells(ctx, part.data(), part.size(), seq_id);
            };

            if (!set(ctx_tgt, cur.data_tgt)) {
                clear(prompt, seq_id);

                if (free_cells()) {
                    return false;
                }

                SRV_WRN("disk cache: failed to load %s, the KV cache may be full\n",
                        ahead.front().first->path.string().c_str());
                return true;
            }

            has_draft = has_draft && set(ctx_dft, cur.data_dft);
            has_spec  = has_draft && !cur.data_spec.empty();

            if (has_spec) {
                common_speculative_set_state(spec, seq_id, cur.data_spec);
            }
        }
    }

    const llama_pos pos_next = task.tokens.pos_next(found.n_past);

    if (!llama_memory_seq_rm(llama_get_memory(ctx_tgt), seq_id, pos_next, -1) ||
        (task.tokens[found.n_past - 1] != LLAMA_TOKEN_NULL && get_pos_next(ctx_tgt, seq_id) != pos_next)) {
        SRV_WRN("disk cache: failed to go back to %d tokens\n", found.n_past);
        clear(prompt, seq_id);
        return true;
    }

    // without its sequence the drafter only guesses worse. one that has a state of its own may lag by a token
    if (ctx_dft && !(has_draft && llama_memory_seq_rm(llama_get_memory(ctx_dft), seq_id, pos_next, -1) &&
                     get_pos_next(ctx_dft, seq_id) + has_spec >= pos_next)) {
        llama_memory_seq_rm(llama_get_memory(ctx_dft), seq_id, -1, -1);
    }

    // a later task may bring media, whatever this one has
    const bool has_mtmd = prompt.tokens.has_mtmd;

    prompt.tokens          = task.tokens.clone();
    prompt.tokens.has_mtmd = has_mtmd;
    prompt.tokens.keep_first(found.n_past);
    prompt.checkpoints.remove_if([&](const auto & ckpt) { return ckpt->n_tokens > std::min(n_keep, found.n_past); });

    prompt.lora          = adapters;
    prompt.i_alora       = -1;
    prompt.marks.shifted = false;
    prompt.marks.n_exact = INT32_MAX;
    prompt.marks.source  = "disk";

    prompt.marks.pins.erase(std::upper_bound(prompt.marks.pins.begin(), prompt.marks.pins.end(), n_keep),
                            prompt.marks.pins.end());

    // the state is used now, although the slot may never take a checkpoint there
    if (needs_state) {
        writer.add(0, [file = found.files.back(), now = slots[seq_id].now] { server_disk_store::touch(file, now); });
    }

    n_hits++;
    n_saved += n_gain;

    SRV_INF("disk cache: sequence %d starts at %d tokens instead of %d, after reading %.1f MiB\n", seq_id, found.n_past,
            n_have, size / 1024.0 / 1024.0);

    return true;
}
