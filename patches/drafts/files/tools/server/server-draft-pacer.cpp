#include "server-draft-pacer.h"

#include <algorithm>

// a text whose last tokens, this many, stand earlier in it is taken for a copy
static constexpr size_t N_COPIED = 8;

// whether the last n of tokens and sampled stand earlier in tokens
static bool is_repeated(const llama_tokens & tokens, llama_token sampled, size_t n) {
    for (size_t end = tokens.size(); end >= n; --end) {
        if (tokens[end - 1] == sampled &&
            std::equal(tokens.begin() + end - n, tokens.begin() + end - 1, tokens.end() - (n - 1))) {
            return true;
        }
    }

    return false;
}

int32_t server_draft_pacer::limit(int id_slot, int id_task, const llama_tokens & tokens, llama_token sampled,
                                  int32_t n_max, int32_t n_slots) {
    if (!enabled) {
        return n_max;
    }

    auto & rec = records[id_slot];

    if (rec.id_task != id_task) {
        rec         = {};
        rec.id_task = id_task;
        rec.pace    = start;
    }

    size_t n_same = 0;

    for (; n_same < rec.guess.size() && rec.i_guess + n_same <= tokens.size(); ++n_same) {
        const bool is_wrong =
            rec.guess[n_same] != (rec.i_guess + n_same < tokens.size() ? tokens[rec.i_guess + n_same] : sampled);

        llama_pace_update(&rec.pace, !is_wrong, is_wrong);

        if (is_wrong) {
            break;
        }
    }

    if (rec.is_full && !rec.guess.empty()) {
        rec.n_failed = std::clamp(rec.n_failed + (2 * n_same < rec.guess.size() ? 1 : -1), 0, 6);
    }

    rec.i_guess  = tokens.size() + 1;
    rec.is_probe = false;
    rec.is_full  = is_repeated(tokens, sampled, N_COPIED << rec.n_failed);

    // a draft that is cut would also go on from wherever the drafter finds its last few tokens
    if (rec.is_full) {
        return n_max;
    }

    const int32_t best = llama_pace_get_depth(&rec.pace, n_max, n_slots);

    rec.is_probe = best == 0;

    return std::max(best, 1);
}

void server_draft_pacer::drafted(int id_slot, llama_tokens & draft) {
    if (enabled) {
        auto & rec = records[id_slot];

        rec.guess = draft;

        if (rec.is_probe) {
            draft.clear();
        }
    }
}
