// model: gemma3-dense

struct case_swa_closed_range : ctx_test {
    const char * name() const override { return "swa-closed-range"; }

    const char * description() const override {
        return "check the SWA window for any range that takes the last token";
    }

    std::string skip_reason(model_run & mr) const override {
        char arch[64] = {};
        llama_model_meta_val_str(mr.model, "general.architecture", arch, sizeof(arch));
        return std::string(arch) == "gemma3" ? "" : "requires gemma3";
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

        CTX_REQUIRE(decode_gen(ctx.get(), n_vocab, 0, 0, 60), "the decode of seq 0 failed");

        std::vector<uint8_t> state;
        CTX_REQUIRE(get_seq_state(ctx.get(), 0, LLAMA_STATE_SEQ_FLAGS_NONE, state), "saving seq 0 failed");

        CTX_REQUIRE(set_seq_state(ctx.get(), 1, LLAMA_STATE_SEQ_FLAGS_NONE, state), "restoring into seq 1 failed");
        CTX_REQUIRE(!llama_memory_seq_rm(mem, 1, 57, 70), "removing [57, 70) of seq 1 was not refused");

        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 0) == 59, "seq 0 does not end at position 59");
        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 1) == 59, "seq 1 does not end at position 59");

        // seq 1 must continue like a fresh context with the same tokens
        const llama_token token = gen_token(n_vocab, 0, 60);
        CTX_REQUIRE(decode_one(ctx.get(), token, 60, 1), "seq 1 cannot continue");

        llama_context_ptr ref = mr.ctx(opts);
        CTX_REQUIRE(ref, "failed to create the reference context");
        CTX_REQUIRE(decode_gen(ref.get(), n_vocab, 0, 0, 60), "the reference decode failed");
        CTX_REQUIRE(decode_one(ref.get(), token, 60, 0), "the reference decode failed");

        const double nmse = compare_logits(llama_get_logits_ith(ref.get(), -1), llama_get_logits_ith(ctx.get(), -1), n_vocab).nmse();
        CTX_REQUIRE(nmse <= NMSE_THRESHOLD, "logits mismatch in seq 1, nmse " + std::to_string(nmse));

        return case_result::pass();
    }
};
