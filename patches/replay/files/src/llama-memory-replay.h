#pragma once

#include "llama-memory-recurrent.h"

#include <map>
#include <set>
#include <vector>

struct llama_replay_shape {
    uint32_t n_conv_r = 0; // tokens in the conv history of r_l, 0 if the model cannot replay
    uint32_t n_conv_s = 0; // not 0 if s_l is a conv history too

    // the inputs that are logged per token: their size, and the value with which they leave a state as it is
    std::vector<std::pair<uint32_t, float>> fields = {};

    // the size of a row of the log
    int64_t n_logged() const;
};

//
// llama_memory_replay
//

// recurrent memory that rolls back without snapshots
//
// the stored state, or anchor, lags behind its sequence, and a log keeps what the recurrence was given for the tokens
// since. a rollback only shortens the log. a ubatch runs the log and then its own tokens, and moves the anchor no nearer
// than n_rs_seq tokens before its end, so nothing that can still be rolled back is ever part of the anchor
//
// with a wide window, running the whole log would slow every token. a second state then stays near the end:
//
//   anchor                                                      near
//   |--- up to N_SLACK ---|-------------------------------------|-- last ubatch --|
//                         |<----------------------- n_rs_seq -------------------->|
//
// a ubatch starts from the near state, unless a rollback has passed it. the anchor moves when the log has no more room
//
// a sequence has a slot in each tensor, and shares it with its copies until one of them is decoded. a slot is
//   - in a state tensor: the anchor, then the near state if there is one
//   - in a log:          a ring of n_ring rows, one per token
//   - in a conv history: a ring of n_ring + n_conv rows, one per token
//
// the cells of the base class only list the sequences of the current ubatch
class llama_memory_replay : public llama_memory_recurrent {
  public:
    llama_memory_replay(const llama_model & model, bool no_alloc, bool offload, uint32_t n_seq_max, uint32_t n_rs_seq,
                        const layer_filter_cb & filter);

    // in the place of s_trans, where llama_memory_recurrent accepts only 0: "RPL", then the version
    static constexpr uint32_t STATE_FORMAT = 0x014c5052;

    static bool supports(const llama_model & model);

    static llama_replay_shape get_shape(const llama_model & model);

    // whether ggml_replay serves the states of a model that has a log, other than RWKV, on this device
    static bool has_kernel(const llama_model & model, ggml_backend_dev_t dev);

    // lets the graph use ggml_replay on the devices that have it
    void use_kernels(const llama_model & model, bool offload);

    //
    // llama_memory_i
    //

    void clear(bool data) override;

    bool seq_rm(llama_seq_id seq_id, llama_pos p0, llama_pos p1) override;
    void seq_cp(llama_seq_id seq_id_src, llama_seq_id seq_id_dst, llama_pos p0, llama_pos p1) override;
    void seq_keep(llama_seq_id seq_id) override;
    void seq_add(llama_seq_id seq_id, llama_pos p0, llama_pos p1, llama_pos shift) override;
    void seq_div(llama_seq_id seq_id, llama_pos p0, llama_pos p1, int d) override;

    llama_pos seq_pos_min(llama_seq_id seq_id) const override;
    llama_pos seq_pos_max(llama_seq_id seq_id) const override;

    bool seq_can_rewind(llama_seq_id seq_id, llama_pos p0) const override;

    void state_write(llama_io_write_i & io, llama_seq_id seq_id = -1, llama_state_seq_flags flags = 0) const override;
    void state_read(llama_io_read_i & io, llama_seq_id seq_id = -1, llama_state_seq_flags flags = 0) override;

    //
    // llama_memory_recurrent
    //

    bool prepare(const std::vector<llama_ubatch> & ubatches) override;

    bool find_slot(const llama_ubatch & ubatch) override;

    //
    // llama_memory_replay specific API
    //

    // runs the tokens [i0, i1) of a sequence through the recurrence, from one row of a state tensor into another
    struct pass {
        int64_t i0;
        int64_t i1;
        int32_t src;
        int32_t dst; // -1 if only the outputs are needed
    };

    // a sequence of the current ubatch
    struct seq_step {
        int32_t slot;
        int32_t src;    // the slot that has its data, or -1 if it starts from zero
        int64_t n_past; // number of tokens that have gone through its rings before this ubatch

        // into the anchor, into the near state if there is one, and to the end of the ubatch
        std::vector<pass> passes;
    };

    std::vector<seq_step> steps;

    // the n_rs_seq of the context. that of the base class stays 0, so that batches are not split to suit snapshots
    int64_t n_window;

    // number of states in a slot, and the longest that a log can be
    uint32_t n_states;
    uint32_t n_ring;

    // number of steps that each pass is padded to; it is the same from one ubatch to the next, as far as that is cheap
    // with reserve, the most that any ubatch of this size can need
    std::vector<int64_t> get_pass_sizes(int64_t n_tokens, bool reserve) const;

    // the devices of the states that are advanced in place, by ggml_replay
    std::map<const ggml_tensor *, ggml_backend_dev_t> in_place;

    // those of the devices on which the nodes around that op are fused
    std::set<ggml_backend_dev_t> fusing;

    // whether the whole graph runs on the CPU, and may use what is fastest there
    bool cpu_only = false;

    // with every state advanced in place, padding costs nothing, so the anchor waits until the log is full
    bool skips_padding() const;

    // the log of a state tensor; its last row is outside of the slots, and is a step that changes no bit of a state
    ggml_tensor * get_log(const ggml_tensor * s) const;

    // number of rows in a slot of t
    uint32_t get_n_rows(const ggml_tensor * t) const;

    // number of past tokens that the convolution reads, or 0 if t is not a conv history
    uint32_t get_n_conv(const ggml_tensor * t) const;

    // the row of token i in a ring; i is negative for the zeros before a sequence
    static int32_t get_row(int32_t slot, uint32_t n_rows, int64_t i);

  private:
    struct seq_state {
        int32_t slot   = -1;
        int64_t n_past = 0;
        int64_t n_near = 0; // number of tokens in the near state; it is unused unless that is more than the anchor has

        // the position of the anchor, then that of each token in the log
        std::vector<llama_pos> pos = { -1 };

        bool is_near = false; // only while it is saved: pos starts at the near state

        uint32_t n_log() const { return pos.size() - 1; }
    };

    std::vector<seq_state> seqs;

    std::map<const ggml_tensor *, uint32_t>      rings; // to their number of rows per slot
    std::map<const ggml_tensor *, ggml_tensor *> logs;

    std::vector<float> padding; // the last row of each log

    // plans n_tokens more tokens, and moves the states of seq accordingly
    std::vector<pass> advance(seq_state & seq, const llama_pos * pos, int64_t n_tokens) const;

    bool has_seq(llama_seq_id seq_id) const;

    bool slot_is_free(int32_t slot) const;

    int32_t find_free_slot();

    // the tensors in the order in which they are saved
    std::vector<ggml_tensor *> state_tensors(bool with_logs) const;

    // {first row, number of rows} of what a sequence has in t, oldest first
    std::vector<std::pair<uint32_t, uint32_t>> state_rows(const ggml_tensor * t, const seq_state & seq) const;

    void state_read_impl(llama_io_read_i & io, llama_seq_id seq_id, llama_state_seq_flags flags);
};

// the mode that LLAMA_GDN_REPLAY asks for. LLAMA_RS_WINDOW replaces a window of 0
llama_rs_mode llama_rs_mode_from_env(uint32_t & n_rs_seq);
