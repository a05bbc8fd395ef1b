// What the cases share. A case that includes this file gets the definitions that it uses, and those that they use.
// Each definition starts in the first column after an empty line, and uses only earlier ones.

// give up on the case unless this step of it passed
#define CTX_STEP(step) \
    do { \
        const case_result step_result = (step); \
        if (step_result.status != test_status::PASS) { \
            return step_result; \
        } \
    } while (0)

static std::string model_arch(const model_run & mr) {
    char arch[64] = {};
    llama_model_meta_val_str(mr.model, "general.architecture", arch, sizeof(arch));
    return arch;
}

// the context under test
struct ctx_trial {
    model_run &     mr;
    ctx_opts        opts;
    llama_context * ctx;
    llama_memory_t  mem;
    int32_t         n_vocab;
};

// a case for one architecture, on a context with an F32 cache - its constructor may change the options
struct arch_test : ctx_test {
    test_group   case_group;
    const char * case_arch;
    const char * case_name;
    const char * case_description;
    ctx_opts     opts;

    arch_test(test_group group, const char * arch, const char * name, const char * description) :
            case_group(group), case_arch(arch), case_name(name), case_description(description) {
        opts.n_ctx      = 1024;
        opts.n_batch    = 512;
        opts.n_ubatch   = 32;
        opts.n_seq_max  = 4;
        opts.kv_unified = 0;
        opts.fa         = LLAMA_FLASH_ATTN_TYPE_DISABLED;
        opts.type_k     = GGML_TYPE_F32;
        opts.type_v     = GGML_TYPE_F32;
    }

    test_group group() const override { return case_group; }

    bool uses_fill() const override { return false; }

    const char * name() const override { return case_name; }

    const char * description() const override { return case_description; }

    std::string skip_reason(model_run & mr) const override {
        return model_arch(mr) == case_arch ? "" : std::string("requires ") + case_arch;
    }

    case_result run(model_run & mr) const override {
        llama_context_ptr ctx = mr.ctx(opts);
        CTX_REQUIRE(ctx, "failed to create the context");

        return check({ mr, opts, ctx.get(), llama_get_memory(ctx.get()), llama_vocab_n_tokens(llama_model_get_vocab(mr.model)) });
    }

    virtual case_result check(const ctx_trial & t) const = 0;
};

// the positions [first, second)
using pos_ranges = std::vector<std::pair<llama_pos, llama_pos>>;

// decode the generated tokens of a seq, in one batch for each range
static case_result decode_ranges(const ctx_trial & t, llama_seq_id seq, const pos_ranges & ranges) {
    for (const auto & [p0, p1] : ranges) {
        CTX_REQUIRE(decode_gen(t.ctx, t.n_vocab, seq, p0, p1), "the decode of seq " + std::to_string(seq) + " failed");
    }
    return case_result::pass();
}

// the tokens [p0, p1) that gen_token gives the seq `text`, each of which belongs to all of `seqs`
struct token_span {
    llama_seq_id              text;
    llama_pos                 p0;
    llama_pos                 p1;
    std::vector<llama_seq_id> seqs;
};

// decode the spans in one batch, and return the status of llama_process
static int32_t decode_spans(const ctx_trial & t, const std::vector<token_span> & spans, bool output = false) {
    common_batch batch(t.ctx);
    for (const token_span & span : spans) {
        for (llama_pos pos = span.p0; pos < span.p1; ++pos) {
            batch.add(gen_token(t.n_vocab, span.text, pos), pos, span.seqs, output);
        }
    }
    return llama_process(t.ctx, LLAMA_PROCESS_TYPE_DECODE, batch.get());
}

// as decode_spans, with an embedding for every token
static int32_t embed_spans(const ctx_trial & t, const std::vector<token_span> & spans) {
    llama_set_embeddings(t.ctx, true);
    const int32_t res = decode_spans(t, spans, true);
    llama_set_embeddings(t.ctx, false);
    return res;
}

// start to decode the spans, and abort after a few nodes of the graph
static case_result abort_spans(const ctx_trial & t, const std::vector<token_span> & spans) {
    int n_nodes = 5;
    llama_set_abort_callback(t.ctx, [](void * data) { return (*(int *) data)-- <= 0; }, &n_nodes);
    const int32_t res = decode_spans(t, spans);
    llama_set_abort_callback(t.ctx, nullptr, nullptr);
    if (res == 0) {
        return case_result::skip("the backend does not call the abort callback");
    }
    CTX_REQUIRE(res == 2, "the decode failed before the abort");
    return case_result::pass();
}

// save the state of one seq, and restore it into another
static case_result copy_by_state(const ctx_trial & t, llama_seq_id src, llama_seq_id dst) {
    std::vector<uint8_t> state;
    CTX_REQUIRE(get_seq_state(t.ctx, src, LLAMA_STATE_SEQ_FLAGS_NONE, state), "saving seq " + std::to_string(src) + " failed");
    CTX_REQUIRE(set_seq_state(t.ctx, dst, LLAMA_STATE_SEQ_FLAGS_NONE, state), "restoring into seq " + std::to_string(dst) + " failed");
    return case_result::pass();
}

// seqs 0, 1, ... must end at these positions, where -1 is an empty seq
static case_result seqs_end_at(const ctx_trial & t, const std::vector<llama_pos> & ends) {
    for (llama_seq_id seq = 0; seq < (llama_seq_id) ends.size(); ++seq) {
        const llama_pos end = llama_memory_seq_pos_max(t.mem, seq);
        CTX_REQUIRE(end == ends[seq], "seq " + std::to_string(seq) + " ends at position " + std::to_string(end) + ", not " + std::to_string(ends[seq]));
    }
    return case_result::pass();
}

// a seq must continue like a fresh context that has decoded these ranges of the tokens of the seq `text`
static case_result continues_like_fresh(const ctx_trial & t, llama_seq_id seq, llama_seq_id text, const pos_ranges & ranges) {
    const llama_pos   pos   = ranges.empty() ? 0 : ranges.back().second;
    const llama_token token = gen_token(t.n_vocab, text, pos);
    CTX_REQUIRE(decode_one(t.ctx, token, pos, seq), "seq " + std::to_string(seq) + " cannot continue");

    llama_context_ptr ref = t.mr.ctx(t.opts);
    CTX_REQUIRE(ref, "failed to create the reference context");
    for (const auto & [p0, p1] : ranges) {
        CTX_REQUIRE(decode_gen(ref.get(), t.n_vocab, text, p0, p1), "the reference decode failed");
    }
    CTX_REQUIRE(decode_one(ref.get(), token, pos, text), "the reference decode failed");

    const double nmse = compare_logits(llama_get_logits_ith(ref.get(), -1), llama_get_logits_ith(t.ctx, -1), t.n_vocab).nmse();
    CTX_REQUIRE(nmse <= NMSE_THRESHOLD, "logits mismatch in seq " + std::to_string(seq) + ", nmse " + std::to_string(nmse));
    return case_result::pass();
}

// roll n_tokens back to p0, copy the seq while that rollback is pending, then decode the same token on both sides
static case_result copy_pending_rollback(model_run & mr, llama_pos n_tokens, llama_pos p0) {
    ctx_opts opts;
    opts.n_seq_max  = 2;
    opts.n_rs_seq   = 8;
    opts.kv_unified = 0;

    llama_context_ptr ctx = mr.ctx(opts);
    CTX_REQUIRE(ctx, "failed to create the context");
    if (llama_n_rs_seq(ctx.get()) == 0) {
        return case_result::skip("n_rs_seq is disabled");
    }

    const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(mr.model));

    llama_memory_t mem = llama_get_memory(ctx.get());

    CTX_REQUIRE(decode_gen(ctx.get(), n_vocab, 0, 0, n_tokens) && llama_memory_seq_rm(mem, 0, p0, -1), "the rollback failed");

    llama_memory_seq_cp(mem, 0, 1, -1, -1);

    std::vector<float> logits[2];
    for (llama_seq_id s : { 1, 0 }) {
        CTX_REQUIRE(decode_one(ctx.get(), gen_token(n_vocab, 1, p0), p0, s) && get_current_logits(ctx.get(), logits[s]),
                "the decode after the copy failed");
    }
    CTX_REQUIRE(logits[0] == logits[1], "the copy does not continue like its source");
    return case_result::pass();
}
