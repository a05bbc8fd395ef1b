// saves and loads the compressor states of DSV4 in replay mode
//
// a state is saved as a smaller ring: the rows that the compressor reads, and one more for each token that can be rolled
// back. with none of those, this is what llama_dsv4_comp_state::state_write writes

#include "llama-kv-cache-dsv4.h"

#include "llama-io.h"

#include <algorithm>
#include <stdexcept>

template <typename V, typename R>
void llama_dsv4_comp_state::ring_visit(const std::vector<ring_span> & spans, const V & val, const R & rows) const {
    const uint32_t version = 1;
    const uint32_t n_read  = state_size - n_extra;

    for (const uint32_t x :
         { version, ratio, n_read, n_embd_state, (uint32_t) spans.size(), (uint32_t) layers.size() }) {
        val(x);
    }

    for (const auto & layer : layers) {
        val(layer.il);

        for (ggml_tensor * t : { layer.kv, layer.score }) {
            val((int32_t) t->type);
            val((uint64_t) t->ne[0]);
            val((uint64_t) n_read);
            val((uint64_t) t->nb[1]);

            for (const auto & span : spans) {
                const int64_t n = n_read + span.n_rewind;

                // saved row r has the last position that is r modulo n, which is negative if there is none
                for (int64_t r = 0; r < n;) {
                    const int64_t back = (span.pos_max + n - r) % n;

                    // saved with a wider window
                    if (back >= state_size) {
                        rows(nullptr, 0, t->nb[1]);
                        r++;
                        continue;
                    }

                    const int64_t row   = (span.pos_max - back + state_size) % state_size;
                    const int64_t n_run = std::min({ n - r, back + 1, state_size - row });

                    rows(t, span.stream * t->nb[2] + row * t->nb[1], n_run * t->nb[1]);

                    r += n_run;
                }
            }
        }
    }
}

void llama_dsv4_comp_state::ring_write(llama_io_write_i & io, const std::vector<ring_span> & spans) const {
    ring_visit(
        spans, [&](auto x) { io.write(&x, sizeof(x)); },
        [&](ggml_tensor * t, size_t offs, size_t size) { io.write_tensor(t, offs, size); });
}

void llama_dsv4_comp_state::ring_read(llama_io_read_i & io, const std::vector<ring_span> & spans) {
    const auto expect = [&](auto x) {
        auto saved = x;
        io.read(&saved, sizeof(saved));

        if (saved != x) {
            throw std::runtime_error("DSV4 compressor state metadata mismatch");
        }
    };

    ring_visit(spans, expect, [&](ggml_tensor * t, size_t offs, size_t size) {
        if (t) {
            io.read_tensor(t, offs, size);
        } else {
            io.read(std::vector<uint8_t>(size).data(), size);
        }
    });
}

std::vector<llama_dsv4_comp_state::ring_span> llama_kv_cache_dsv4::ring_spans(llama_seq_id seq_id) const {
    std::vector<llama_dsv4_comp_state::ring_span> res;

    for (uint32_t s = 0; s < n_seq_max; ++s) {
        if (seq_id < 0 || (uint32_t) seq_id == s) {
            res.push_back({ s, seq_pos_max(s), rs_max[s] });
        }
    }

    return res;
}

void llama_kv_cache_dsv4::ring_write(llama_io_write_i & io, llama_seq_id seq_id, bool has_extra) const {
    auto spans = ring_spans(seq_id);

    for (auto & span : spans) {
        if (has_extra) {
            io.write(&span.n_rewind, sizeof(span.n_rewind));
        } else {
            span.n_rewind = 0;
        }
    }

    for (const auto * state : { csa_state.get(), hca_state.get(), lid_state.get() }) {
        state->ring_write(io, spans);
    }
}

void llama_kv_cache_dsv4::ring_read(llama_io_read_i & io, llama_seq_id seq_id, bool has_extra) {
    auto spans = ring_spans(seq_id);

    for (auto & span : spans) {
        span.n_rewind = 0;

        if (has_extra) {
            io.read(&span.n_rewind, sizeof(span.n_rewind));
        }

        rs_idx[span.stream] = 0;
        rs_max[span.stream] = std::min(span.n_rewind, n_ring);
    }

    for (auto * state : { csa_state.get(), hca_state.get(), lid_state.get() }) {
        state->ring_read(io, spans);
    }
}
