#pragma once

#include "ggml-replay.h"
#include "llama-graph.h"

#include <map>
#include <vector>

class llama_memory_replay;

// as llm_graph_replay::build_linear_attn, for the other modes. it takes one token after another, whatever the ubatch
ggml_tensor * llm_build_linear_attn(const llm_graph_context & g, llm_graph_input_rs * inp, ggml_tensor * s,
                                    ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, ggml_tensor * slope);

// reads and writes a llama_memory_replay in a graph
//
// slots, ring offsets and log lengths are the values of index inputs, so a rollback never changes the graph
class llm_graph_replay {
  public:
    // with reserve, the graph is the largest that a ubatch of this shape can need
    llm_graph_replay(ggml_context * ctx, const llama_memory_replay & mem, const llama_ubatch & ubatch, bool reserve);

    void set_input();

    bool can_reuse() const;

    // the rows of t that llama_memory_recurrent would have for the ubatch; a state among them lags behind its log
    ggml_tensor * build_load(ggml_cgraph * gf, ggml_tensor * t);

    // see llm_graph_context::build_conv_state_store
    void build_conv_store(ggml_cgraph * gf, ggml_tensor * t, ggml_tensor * conv_x, size_t offs);

    // the output of ggml_gated_delta_net and of ggml_ssm_scan, {n_embd_head, n_head, n_seq_tokens, n_seqs}
    // these advance the state tensor s and its log
    ggml_tensor * build_delta_net(ggml_cgraph * gf, ggml_tensor * s, ggml_tensor * q, ggml_tensor * k, ggml_tensor * v,
                                  ggml_tensor * g, ggml_tensor * b);

    ggml_tensor * build_ssm_scan(ggml_cgraph * gf, ggml_tensor * s, ggml_tensor * x, ggml_tensor * dt, ggml_tensor * A,
                                 ggml_tensor * B, ggml_tensor * C);

    // the output of linear attention whose state decays by exp(-slope) per token, with one slope per head
    ggml_tensor * build_linear_attn(ggml_cgraph * gf, ggml_tensor * s, ggml_tensor * q, ggml_tensor * k,
                                    ggml_tensor * v, ggml_tensor * slope);

    // stores the inputs of the token shifts of a layer, each {n_embd, n_seq_tokens, n_seqs}
    void build_token_shift_store(ggml_cgraph * gf, int il, const std::vector<ggml_tensor *> & inputs);

    // one of the ops of RWKV, given r, the inputs that change the state, and the state
    using wkv_fn =
        std::function<ggml_tensor *(ggml_tensor * r, const std::vector<ggml_tensor *> & inputs, ggml_tensor * state)>;

    // the output of that op, {n_embd*n_tokens}; r and the inputs are {head_size, n_head, n_tokens}
    ggml_tensor * build_wkv(ggml_cgraph * gf, ggml_tensor * s, ggml_tensor * r, std::vector<ggml_tensor *> inputs,
                            const wkv_fn & fn);

  private:
    // the inputs of the recurrence that the log keeps, each {_, _, n_seq_tokens, n_seqs}
    using fields_t = std::vector<ggml_tensor *>;

    // runs the recurrence on q and the fields, from the rows ids of the state tensor s
    // if states is not null, it has those rows already
    // the result has the outputs, then the final states
    using recurrence_fn = std::function<ggml_tensor *(ggml_tensor * s, ggml_tensor * ids, ggml_tensor * states,
                                                      ggml_tensor * q, const fields_t & fields)>;

    struct pass_rows {
        ggml_tensor * src; // I32 [n_seqs]
        ggml_tensor * dst; // I32 [n_seqs]
    };

    struct ring_rows {
        ggml_tensor * read;  // I32 [n_conv or n_logged, n_seqs]
        ggml_tensor * write; // I32 [min(n_seq_tokens, n_rows)*n_seqs]
    };

    ggml_context * ctx;

    const llama_memory_replay & mem;

    const int64_t n_seq_tokens;
    const int64_t n_seqs;

    // the slots to fill before they are used: those that start from zero, then those that are copied
    const int64_t n_copy;
    const int64_t n_zero;

    // the steps of all passes are n_logged rows of the log, and then the new tokens
    const std::vector<int64_t> pass_sizes;

    const int64_t n_logged;

    ggml_tensor * init_src; // I32 [n_copy + n_zero]
    ggml_tensor * init_dst; // I32 [n_copy + n_zero]
    ggml_tensor * plan;     // I32 [3*n_passes, n_seqs], the passes as ggml_replay takes them

    std::vector<pass_rows> passes;

    std::map<uint32_t, ring_rows> rows; // by n_conv, 0 for the logs

    ggml_tensor * new_input(int64_t ne0, int64_t ne1 = 1) const;

    const ring_rows & get_rows(const ggml_tensor * t);

    // n tokens of x {_, _, n_tokens, n_seqs} from i0 on
    ggml_tensor * view_tokens(ggml_tensor * x, int64_t i0, int64_t n) const;

    void build_init(ggml_cgraph * gf, ggml_tensor * t) const;

    // the last tokens of x into the ring t, from column i0 on
    void build_store(ggml_cgraph * gf, ggml_tensor * t, ggml_tensor * x, int64_t i0);

    // the fields side by side, {_, 1, n, n_seqs}, for the last n tokens
    ggml_tensor * pack(const fields_t & fields, int64_t n) const;

    // build_recurrence as one op, or nullptr if that cannot run on s
    ggml_tensor * build_in_place(ggml_cgraph * gf, ggml_replay_type type, ggml_tensor * s, ggml_tensor * q,
                                 const fields_t & fields, ggml_tensor * last);

    // q has the shape of the first field, and the output that of the second
    ggml_tensor * build_recurrence(ggml_cgraph * gf, ggml_tensor * s, ggml_tensor * q, const fields_t & fields,
                                   const recurrence_fn & fn);
};
