#include "llama-memory-fold.h"

#include "ggml-cpp.h"

#include "llama-memory-replay.h"
#include "llama-model.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

//
// llama_io_pipe
//

void llama_io_pipe::write(const void * src, size_t size) {
    if (size > 0) {
        parts.push_back({ { (const uint8_t *) src, (const uint8_t *) src + size }, nullptr, 0, size });
        n_written += size;
    }
}

void llama_io_pipe::write_tensor(ggml_tensor * tensor, size_t offset, size_t size) {
    if (size > 0) {
        parts.push_back({ {}, tensor, offset, offset + size });
        n_written += size;
    }
}

void llama_io_pipe::read(void * dst, size_t size) {
    for (auto * out = (uint8_t *) dst; size > 0;) {
        if (parts.empty()) {
            GGML_ASSERT(rest);
            return rest->read(out, size);
        }

        auto & cur = parts.front();

        const size_t n = std::min(size, cur.end - cur.begin);

        if (cur.tensor) {
            ggml_backend_tensor_get(cur.tensor, out, cur.begin, n);
        } else {
            memcpy(out, cur.data.data() + cur.begin, n);
        }

        out += n;
        size -= n;

        if ((cur.begin += n) == cur.end) {
            parts.pop_front();
        }
    }
}

void llama_io_pipe::read_tensor(ggml_tensor * tensor, size_t offset, size_t size) {
    if (parts.empty() && rest) {
        return rest->read_tensor(tensor, offset, size);
    }

    std::vector<uint8_t> data(size);

    read(data.data(), size);
    ggml_backend_tensor_set(tensor, data.data(), offset, size);
}

//
// llama_memory_fold
//

namespace {

void require(bool ok, const char * what) {
    if (!ok) {
        throw std::runtime_error(what);
    }
}

// the A of a layer's scan
std::vector<float> get_decays(const llama_model & model, int il, int64_t n_head) {
    if (const ggml_tensor * A = model.layers[il].ssm_a) {
        std::vector<float> res(ggml_nelements(A));
        ggml_backend_tensor_get(A, res.data(), 0, res.size() * sizeof(float));

        return res;
    }

    // MiniMax-01 computes them, see its graph and build_linear_attn
    const float ratio = powf(2, -powf(2, -(log2f(n_head) - 3)));
    const float scale = 1.0 - 1.0 * il / (model.hparams.n_layer() - 1) + 1e-5;

    std::vector<float> res;

    for (int h = 0; h < n_head; ++h) {
        res.push_back(ratio * powf(ratio, h) * scale / -32.0f);
    }

    return res;
}

// runs the first n rows of a log on a state, with the ops of snapshot mode
void run_log(const llama_model & model, ggml_backend_t backend, int il, float * state, const float * log, int64_t n) {
    const auto   shape  = llama_memory_replay::get_shape(model);
    const auto & fields = shape.fields;

    const ggml_context_ptr owner(ggml_init({ 32 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true }));

    ggml_context * ctx = owner.get();

    const int64_t n_state = model.hparams.n_embd_s();
    const int64_t n_v     = fields[1].first;
    const int64_t n_col   = n_state / n_v;

    ggml_tensor * s    = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, n_state);
    ggml_tensor * rows = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, shape.n_logged(), n);
    ggml_tensor * ids  = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, 1);
    ggml_tensor * A    = nullptr;

    // takes the next n_embd values of each row
    size_t offs = 0;

    const auto next = [&](int64_t n_embd, int64_t ne0) {
        ggml_tensor * res = ggml_view_2d(ctx, rows, n_embd, n, rows->nb[1], offs);
        offs += n_embd * sizeof(float);

        return ggml_cont_3d(ctx, res, ne0, n_embd / ne0, n);
    };

    // the outputs are not used, so k stands in for q
    ggml_tensor * k = next(fields[0].first, n_col);
    ggml_tensor * res;

    std::vector<float> decays;

    if (model.hparams.wkv_head_size > 0) {
        ggml_tensor * v = next(n_v, n_col);
        ggml_tensor * w = next(n_v, n_col);

        // these two update the state alike, but round otherwise beyond the last whole vector
        if (model.layers[il].time_mix_first) {
            res = ggml_rwkv_wkv6(ctx, k, v, k, k, w, s);
        } else if (fields.size() == 3) {
            res = ggml_gated_linear_attn(ctx, k, v, k, w, s, 1.0f);
        } else {
            ggml_tensor * a = next(n_v, n_col);

            res = ggml_rwkv_wkv7(ctx, k, w, k, v, a, next(n_v, n_col), s);
        }
    } else if (fields.size() == 4) {
        const int64_t n_head = fields[3].first;

        ggml_tensor * v = next(n_v, n_col);
        ggml_tensor * g = next(fields[2].first, fields[2].first / n_head);

        res = ggml_gated_delta_net(ctx, k, k, v, g, next(n_head, 1), ggml_reshape_3d(ctx, s, n_col, n_col, n_head),
                                   /*K=*/1);
    } else {
        const int64_t n_head = fields[2].first;

        ggml_tensor * x  = next(n_v, n_v / n_head);
        ggml_tensor * dt = ggml_reshape_2d(ctx, next(n_head, n_head), n_head, n);

        decays = get_decays(model, il, n_head);

        A   = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, decays.size() / n_head, n_head);
        res = ggml_ssm_scan(ctx, ggml_reshape_3d(ctx, s, n_col, n_v / n_head, n_head), x, dt, A, k, k, ids, /*K=*/1);
    }

    ggml_cgraph * gf = ggml_new_graph(ctx);
    ggml_build_forward_expand(gf, res);

    const ggml_backend_buffer_ptr buf(ggml_backend_alloc_ctx_tensors(ctx, backend));
    require(!!buf, "failed to allocate memory to fold a replay log");

    ggml_backend_tensor_set(s, state, 0, ggml_nbytes(s));
    ggml_backend_tensor_set(rows, log, 0, ggml_nbytes(rows));
    ggml_backend_tensor_memset(ids, 0, 0, ggml_nbytes(ids));

    if (A) {
        ggml_backend_tensor_set(A, decays.data(), 0, ggml_nbytes(A));
    }

    require(ggml_backend_graph_compute(backend, gf) == GGML_STATUS_SUCCESS, "failed to fold a replay log");

    // each op puts the state after its outputs
    ggml_backend_tensor_get(res, state, n * n_v * sizeof(float), ggml_nbytes(s));
}

struct folder {
    const llama_model & model;

    llama_io_read_i &  src;
    llama_io_write_i & dst;

    int64_t n_keep;
    bool    size_only;

    // the length of the log of each cell
    std::vector<int64_t> n_logs = {};

    ggml_backend_ptr backend = nullptr;

    template <typename T> T take() {
        T val;
        src.read(&val, sizeof(val));
        return val;
    }

    template <typename T> T put(T val) {
        dst.write(&val, sizeof(val));
        return val;
    }

    int64_t n_kept(int64_t n_log) const { return std::clamp<int64_t>(n_keep, 0, n_log); }

    // the rows that each cell has in the next tensor
    std::vector<std::vector<float>> take_rows(int64_t n_embd, int64_t n_own, bool with_log) {
        require(size_only || take<int32_t>() == GGML_TYPE_F32, "mismatched type of a recurrent tensor");
        require(size_only || take<uint64_t>() == n_embd * sizeof(float), "mismatched row size of a recurrent tensor");

        std::vector<std::vector<float>> res;

        for (const int64_t n_log : n_logs) {
            auto & rows = res.emplace_back();

            // row by row, since a damaged state can claim any number of them
            for (int64_t i = 0; i < n_own + with_log * n_log && n_embd > 0; ++i) {
                rows.resize((i + 1) * n_embd);

                if (!size_only) {
                    src.read(rows.data() + i * n_embd, n_embd * sizeof(float));
                }
            }
        }

        return res;
    }

    // the newest of them
    void put_rows(const std::vector<std::vector<float>> & cells, int64_t n_embd, int64_t n_own, bool with_log,
                  bool with_type = true) {
        if (with_type) {
            put<int32_t>(GGML_TYPE_F32);
        }
        put<uint64_t>(n_embd * sizeof(float));

        for (size_t c = 0; c < cells.size() && n_embd > 0; ++c) {
            const size_t n = (n_own + with_log * n_kept(n_logs[c])) * n_embd;

            dst.write(cells[c].data() + cells[c].size() - n, n * sizeof(float));
        }
    }

    void copy_conv(int64_t n_all, int64_t n_conv, bool is_ple) {
        const int64_t n_embd = n_all / n_conv;

        auto cells = take_rows(n_embd, n_conv, true);

        if (n_keep >= 0) {
            return put_rows(cells, n_embd, n_conv, true);
        }

        // without a log, a conv history is one row with the tokens of each channel side by side
        for (auto & rows : cells) {
            const std::vector<float> last(rows.end() - n_all, rows.end());

            rows.resize(n_all);

            for (int64_t i = 0; i < n_all; ++i) {
                rows[i] = last[(i % n_conv) * n_embd + i / n_conv];
            }
        }

        put_rows(cells, n_all, 1, false, !is_ple);
    }

    void copy_state(int il, int64_t n_logged) {
        auto states = take_rows(model.hparams.n_embd_s(), 1, false);
        auto logs   = n_logged > 0 ? take_rows(n_logged, 0, true) : decltype(states)();

        for (size_t c = 0; c < logs.size() && !size_only; ++c) {
            if (const int64_t n = n_logs[c] - n_kept(n_logs[c])) {
                if (!backend) {
                    backend.reset(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
                }

                run_log(model, backend.get(), il, states[c].data(), logs[c].data(), n);
            }
        }

        put_rows(states, model.hparams.n_embd_s(), 1, false);

        if (n_logged > 0 && n_keep >= 0) {
            put_rows(logs, n_logged, 0, true);
        }
    }
};

} // namespace

void llama_memory_fold(const llama_model & model, const llama_memory_recurrent & mem, llama_io_read_i & src,
                       llama_io_write_i & dst, int64_t n_keep, int64_t n_fit, bool size_only) {
    const auto & hp    = model.hparams;
    const auto   shape = llama_memory_replay::get_shape(model);

    folder f = { model, src, dst, n_keep, size_only };

    const uint32_t n_cells = f.put(f.take<uint32_t>());
    require(n_cells <= mem.size, "too many cells in the recurrent state");

    for (uint32_t c = 0; c < n_cells; ++c) {
        f.put(f.take<llama_pos>());

        const uint32_t n_seq_id = f.put(f.take<uint32_t>());
        require(n_seq_id <= LLAMA_MAX_SEQ, "invalid number of sequences in a recurrent cell");

        for (uint32_t i = 0; i < n_seq_id; ++i) {
            f.put(f.take<llama_seq_id>());
        }
    }

    const uint32_t format = f.take<uint32_t>();

    if (format != llama_memory_replay::STATE_FORMAT || shape.n_conv_r == 0) {
        f.put(format);
        return;
    }

    f.put<uint32_t>(n_keep < 0 ? 0 : format);
    f.put(f.take<uint32_t>());

    std::vector<std::vector<llama_pos>> positions(n_cells);

    for (auto & pos : positions) {
        for (uint32_t n = f.take<uint32_t>(); n > 0; --n) {
            pos.push_back(f.take<llama_pos>());
        }

        f.n_logs.push_back(pos.size());
    }

    const bool fits =
        n_keep >= 0 && std::all_of(f.n_logs.begin(), f.n_logs.end(), [&](int64_t n) { return n <= n_fit; });

    for (size_t c = 0; c < n_cells && n_keep >= 0; ++c) {
        const uint32_t n = f.put<uint32_t>(fits ? f.n_logs[c] : f.n_kept(f.n_logs[c]));

        dst.write(positions[c].data() + f.n_logs[c] - n, n * sizeof(llama_pos));
    }

    if (fits) {
        return;
    }

    for (size_t il = 0; il < mem.r_l.size(); ++il) {
        if (mem.r_l[il]) {
            f.copy_conv(hp.n_embd_r(), shape.n_conv_r, false);
        }
        if (mem.p_l[il]) {
            f.copy_conv(hp.ple_conv_state(), (hp.ple_conv_kernel - 1) * hp.ple_ngram_size, true);
        }
    }

    for (size_t il = 0; il < mem.s_l.size(); ++il) {
        if (mem.s_l[il] && shape.n_conv_s > 0) {
            f.copy_conv(hp.n_embd_s(), shape.n_conv_s, false);
        } else if (mem.s_l[il]) {
            f.copy_state(il, shape.n_logged());
        }
    }
}
