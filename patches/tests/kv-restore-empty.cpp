// model: llama-dense

struct case_kv_restore_empty : ctx_test {
    const char * name() const override { return "kv-restore-empty"; }

    const char * description() const override {
        return "let an empty state replace a sequence";
    }

    std::string skip_reason(model_run & mr) const override {
        char arch[64] = {};
        llama_model_meta_val_str(mr.model, "general.architecture", arch, sizeof(arch));
        return std::string(arch) == "llama" ? "" : "requires llama";
    }

    case_result run(model_run & mr) const override {
        const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(mr.model));

        ctx_opts opts;
        opts.n_ctx      = 1024;
        opts.n_batch    = 512;
        opts.n_ubatch   = 32;
        opts.n_seq_max  = 4;
        opts.kv_unified = 0;
        opts.fa         = LLAMA_FLASH_ATTN_TYPE_DISABLED;
        opts.type_k     = GGML_TYPE_F32;
        opts.type_v     = GGML_TYPE_F32;

        llama_context_ptr ctx = mr.ctx(opts);
        CTX_REQUIRE(ctx, "failed to create the context");

        llama_memory_t mem = llama_get_memory(ctx.get());

        CTX_REQUIRE(decode_gen(ctx.get(), n_vocab, 0, 0, 9), "the decode of seq 0 failed");

        std::vector<uint8_t> state;
        CTX_REQUIRE(get_seq_state(ctx.get(), 1, LLAMA_STATE_SEQ_FLAGS_NONE, state), "saving seq 1 failed");

        CTX_REQUIRE(set_seq_state(ctx.get(), 0, LLAMA_STATE_SEQ_FLAGS_NONE, state), "restoring into seq 0 failed");

        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 0) == -1, "seq 0 is not empty");
        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 1) == -1, "seq 1 is not empty");

        // seq 0 must continue like a fresh context with the same tokens
        const llama_token token = gen_token(n_vocab, 0, 0);
        CTX_REQUIRE(decode_one(ctx.get(), token, 0, 0), "seq 0 cannot continue");

        llama_context_ptr ref = mr.ctx(opts);
        CTX_REQUIRE(ref, "failed to create the reference context");
        CTX_REQUIRE(decode_one(ref.get(), token, 0, 0), "the reference decode failed");

        const double nmse = compare_logits(llama_get_logits_ith(ref.get(), -1), llama_get_logits_ith(ctx.get(), -1), n_vocab).nmse();
        CTX_REQUIRE(nmse <= NMSE_THRESHOLD, "logits mismatch in seq 0, nmse " + std::to_string(nmse));

        return case_result::pass();
    }
};
