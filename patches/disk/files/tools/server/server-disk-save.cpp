#include "server-disk-impl.h"

// a token is worth this many bytes of a state, and more in a larger model, where it takes longer to decode
int32_t server_disk::impl::get_min_gain(size_t size) const {
    return size / std::max<uint64_t>(256 * 1024, llama_model_size(llama_get_model(ctx_tgt)) / 2048);
}

void server_disk::impl::add(const std::shared_ptr<const server_disk_prompt> & prompt, server_disk_kind kind,
                            server_disk_file::header head, const std::shared_ptr<const common_prompt_checkpoint> & data,
                            server_disk_store::time now) {
    head.drafter    = drafter;
    head.size_model = llama_model_size(llama_get_model(ctx_tgt));

    writer.add(data->size() + prompt->size() * sizeof(int64_t), [=, store = store, record = record] {
        store->write(*prompt, kind, head, get_parts(*data), now);

        if (kind == SERVER_DISK_CELLS && head.n_first == 0) {
            record->write(server_disk_file(store->dir, *prompt, kind, 1).path);
        }
    });
}

bool server_disk::impl::add_cells(const std::shared_ptr<const server_disk_prompt> & stored,
                                  const server_prompt & prompt, llama_seq_id seq_id, int32_t n_first, int32_t n_end,
                                  int32_t n_prompt, server_disk_store::time now) {
    const auto data = std::make_shared<common_prompt_checkpoint>();

    const auto get = [&](llama_context * ctx, common_state_data & part) {
        const llama_pos p0 = prompt.tokens.pos_next(n_first);
        const llama_pos p1 = prompt.tokens.pos_next(n_end);

        part.resize(llama_state_seq_get_cells(ctx, nullptr, 0, seq_id, p0, p1));

        return llama_state_seq_get_cells(ctx, part.data(), part.size(), seq_id, p0, p1) > 0;
    };

    if (!stored->can_cut(n_first) || !get(ctx_tgt, data->data_tgt) || (ctx_dft && !get(ctx_dft, data->data_dft))) {
        return false;
    }

    server_disk_file::header head;

    head.n_first    = n_first;
    head.n_end      = n_end;
    head.n_prompt   = n_prompt;
    head.size_state = !needs_state ? 0 : prompt.checkpoints.empty() ? size_state : prompt.checkpoints.back()->size();

    add(stored, SERVER_DISK_CELLS, head, data, now);

    return true;
}

void server_disk::impl::add_state(const std::shared_ptr<const server_disk_prompt> &       prompt,
                                  const std::shared_ptr<const common_prompt_checkpoint> & ckpt, int32_t n_prompt,
                                  int32_t n_decoded, server_disk_store::time now) {
    if (ckpt->n_tokens <= 0 || ckpt->n_tokens > prompt->size() || ckpt->data_tgt.empty()) {
        return;
    }

    // a reach counts positions, which media do not take one by one
    int32_t n_first = ckpt->n_tokens;

    while (reuse->enabled && n_first > 1 && ckpt->n_tokens - n_first < ckpt->pos_max - ckpt->pos_min &&
           prompt->symbols[n_first - 1] >= 0 && prompt->symbols[n_first - 2] >= 0) {
        n_first--;
    }

    server_disk_file::header head;

    head.n_first  = n_first;
    head.n_end    = ckpt->n_tokens;
    head.n_prompt = n_prompt;
    head.n_gain   = get_min_gain(ckpt->size());

    // a long prompt pays for all of its states, however near they are to each other
    if (n_decoded >= 4 * head.n_gain) {
        head.n_gain = 0;
    }

    add(prompt, SERVER_DISK_STATE, head, ckpt, now);
}

std::vector<std::shared_ptr<const common_prompt_checkpoint>> server_disk::impl::choose_states(
    const server_prompt & prompt, size_t size_cell) {
    std::vector<std::shared_ptr<const common_prompt_checkpoint>> res;

    int64_t n_plain  = 0;
    int64_t n_chosen = 0;

    for (const auto & ckpt : prompt.checkpoints) {
        const int64_t n = ckpt->n_tokens;

        const bool is_spare  = prompt.marks.spare.count(n);
        const bool is_pinned = std::count(prompt.marks.pins.begin(), prompt.marks.pins.end(), n);

        if (!is_spare || (is_pinned && n - n_plain >= 256) ||
            n - n_chosen >= std::clamp<int64_t>(ckpt->size() / std::max<size_t>(1, size_cell), 256, 2048)) {
            res.push_back(ckpt);

            n_chosen = n;
            n_plain  = is_spare ? n_plain : n;
        }
    }

    return res;
}

bool server_disk::impl::save(const server_slot_info & slot) {
    auto & cur = slots[slot.id];

    const server_prompt & prompt = *slot.prompt;

    const llama_pos pos_next = get_pos_next(ctx_tgt, slot.id);

    // a request that failed can leave tokens that were never decoded. media do not end at their last position
    if (!prompt.marks.t_stored || prompt.tokens.empty() || pos_next != prompt.tokens.pos_next()) {
        return true;
    }

    if (const int32_t n = cur.n_stored->exchange(-1); n >= 0 && (!cur.has_begun || n < cur.n_found)) {
        cur.n_cells = n;
    }

    const int32_t n_plain = count_plain(prompt);

    // its cells are of no use without a state
    if (needs_state && n_plain < get_min_gain(size_state)) {
        return true;
    }

    const int32_t n_last =
        prompt.checkpoints.empty() ? 0 : std::min<int32_t>(n_plain, prompt.checkpoints.back()->n_tokens);

    // the prompt goes out while its reply is made, so that another server can take the next turn at once
    const bool wants_states = !slot.is_processing || (n_last > cur.n_checked && cur.n_checked < cur.n_prompt);
    const bool wants_rest   = wants_states || (cur.n_cells < cur.n_prompt && n_plain >= cur.n_prompt);

    if (!wants_rest && n_plain / server_disk_prompt::n_boundary <= cur.n_cells / server_disk_prompt::n_boundary) {
        return true;
    }

    if (!writer.has_room()) {
        return false;
    }

    const auto stored = describe(prompt.tokens, n_plain, prompt.lora);

    cur.has_begun = true;
    cur.stored    = cur.stored && cur.stored->size() > stored->size() ? cur.stored : stored;

    while (cur.n_cells < stored->size() && (wants_rest || stored->boundary_after(cur.n_cells) <= stored->size())) {
        if (!writer.has_room()) {
            return false;
        }

        const int32_t n_end = std::min(stored->size(), stored->boundary_after(cur.n_cells));

        if (!add_cells(stored, prompt, slot.id, cur.n_cells, n_end, cur.n_prompt, cur.now)) {
            return true;
        }

        cur.n_cells = n_end;
    }

    if (!needs_state || !wants_states) {
        return true;
    }

    for (const auto & ckpt : choose_states(prompt, size_cell)) {
        if (ckpt->n_tokens > cur.n_checked) {
            if (!writer.has_room()) {
                return false;
            }

            add_state(stored, ckpt, cur.n_prompt, cur.n_decoded, cur.now);

            cur.n_checked = ckpt->n_tokens;
        }
    }

    cur.n_checked = std::max(cur.n_checked, n_last);

    // after a short reply, the checkpoint at the end of its prompt is near enough
    if (!slot.is_processing && stored->size() == prompt.n_tokens() &&
        (n_last == 0 || prompt.marks.spare.count(n_last) || n_plain - n_last > 8)) {
        add_state(stored,
                  reuse->take(prompt, slot.id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY | reuse->state_flags,
                              reuse->get_reach(prompt, slot.id, true)),
                  cur.n_prompt, cur.n_decoded, cur.now);
    }

    return true;
}
