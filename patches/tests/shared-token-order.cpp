// model: lfm3-dense

struct case_shared_token_order : ctx_test {
    test_group group() const override { return TEST_GROUP_RS; }

    bool uses_fill() const override { return false; }

    const char * name() const override { return "shared-token-order"; }

    const char * description() const override {
        return "sort the sequence ids of a token";
    }

    std::string skip_reason(model_run & mr) const override {
        char arch[64] = {};
        llama_model_meta_val_str(mr.model, "general.architecture", arch, sizeof(arch));
        return std::string(arch) == "lfm3" ? "" : "requires lfm3";
    }

    case_result run(model_run & mr) const override {
        const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(mr.model));

        ctx_opts opts;
        opts.n_ctx      = 1024;
        opts.n_batch    = 512;
        opts.n_ubatch   = 32;
        opts.n_seq_max  = 4;
        opts.n_rs_seq   = 4;
        opts.kv_unified = 1;
        opts.fa         = LLAMA_FLASH_ATTN_TYPE_DISABLED;
        opts.type_k     = GGML_TYPE_F32;
        opts.type_v     = GGML_TYPE_F32;

        llama_context_ptr ctx = mr.ctx(opts);
        CTX_REQUIRE(ctx, "failed to create the context");

        llama_memory_t mem = llama_get_memory(ctx.get());

        CTX_REQUIRE(decode_gen(ctx.get(), n_vocab, 0, 0, 9), "the decode of seq 0 failed");
        CTX_REQUIRE(decode_gen(ctx.get(), n_vocab, 0, 9, 14), "the decode of seq 0 failed");
        CTX_REQUIRE(llama_memory_seq_rm(mem, 0, 11, -1), "the rollback of seq 0 failed");

        std::vector<uint8_t> state;
        CTX_REQUIRE(get_seq_state(ctx.get(), 0, LLAMA_STATE_SEQ_FLAGS_NONE, state), "saving seq 0 failed");

        CTX_REQUIRE(set_seq_state(ctx.get(), 1, LLAMA_STATE_SEQ_FLAGS_NONE, state), "restoring into seq 1 failed");

        {
            common_batch batch(ctx.get());
            for (llama_pos pos = 11; pos < 12; ++pos) {
                batch.add(gen_token(n_vocab, 0, pos), pos, { 0, 1 }, false);
            }
            CTX_REQUIRE(llama_process(ctx.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0, "the decode failed");
        }

        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 0) == 11, "seq 0 does not end at position 11");
        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 1) == 11, "seq 1 does not end at position 11");

        // seq 0 must continue like a fresh context with the same tokens
        const llama_token token = gen_token(n_vocab, 0, 12);
        CTX_REQUIRE(decode_one(ctx.get(), token, 12, 0), "seq 0 cannot continue");

        llama_context_ptr ref = mr.ctx(opts);
        CTX_REQUIRE(ref, "failed to create the reference context");
        CTX_REQUIRE(decode_gen(ref.get(), n_vocab, 0, 0, 9), "the reference decode failed");
        CTX_REQUIRE(decode_gen(ref.get(), n_vocab, 0, 9, 11), "the reference decode failed");
        CTX_REQUIRE(decode_gen(ref.get(), n_vocab, 0, 11, 12), "the reference decode failed");
        CTX_REQUIRE(decode_one(ref.get(), token, 12, 0), "the reference decode failed");

        const double nmse = compare_logits(llama_get_logits_ith(ref.get(), -1), llama_get_logits_ith(ctx.get(), -1), n_vocab).nmse();
        CTX_REQUIRE(nmse <= NMSE_THRESHOLD, "logits mismatch in seq 0, nmse " + std::to_string(nmse));

        return case_result::pass();
    }
};
