// model: lfm3-dense

struct case_recurrent_moved_cell : ctx_test {
    test_group group() const override { return TEST_GROUP_RS; }

    bool uses_fill() const override { return false; }

    const char * name() const override { return "recurrent-moved-cell"; }

    const char * description() const override {
        return "move the rollback snapshots with their cell";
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
        opts.kv_unified = 0;
        opts.fa         = LLAMA_FLASH_ATTN_TYPE_DISABLED;
        opts.type_k     = GGML_TYPE_F32;
        opts.type_v     = GGML_TYPE_F32;

        llama_context_ptr ctx = mr.ctx(opts);
        CTX_REQUIRE(ctx, "failed to create the context");

        llama_memory_t mem = llama_get_memory(ctx.get());

        CTX_REQUIRE(decode_gen(ctx.get(), n_vocab, 0, 0, 9), "the decode of seq 0 failed");
        CTX_REQUIRE(decode_gen(ctx.get(), n_vocab, 0, 9, 13), "the decode of seq 0 failed");
        CTX_REQUIRE(decode_gen(ctx.get(), n_vocab, 2, 0, 9), "the decode of seq 2 failed");
        CTX_REQUIRE(decode_gen(ctx.get(), n_vocab, 2, 9, 13), "the decode of seq 2 failed");
        CTX_REQUIRE(decode_gen(ctx.get(), n_vocab, 1, 0, 9), "the decode of seq 1 failed");
        CTX_REQUIRE(decode_gen(ctx.get(), n_vocab, 1, 9, 13), "the decode of seq 1 failed");

        {
            common_batch batch(ctx.get());
            for (llama_pos pos = 13; pos < 14; ++pos) {
                batch.add(gen_token(n_vocab, 0, pos), pos, 0, false);
            }
            for (llama_pos pos = 13; pos < 14; ++pos) {
                batch.add(gen_token(n_vocab, 1, pos), pos, 1, false);
            }
            CTX_REQUIRE(llama_process(ctx.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0, "the decode failed");
        }

        CTX_REQUIRE(llama_memory_seq_rm(mem, 2, 11, -1), "the rollback of seq 2 failed");

        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 0) == 13, "seq 0 does not end at position 13");
        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 1) == 13, "seq 1 does not end at position 13");
        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 2) == 10, "seq 2 does not end at position 10");

        // seq 2 must continue like a fresh context with the same tokens
        const llama_token token = gen_token(n_vocab, 2, 11);
        CTX_REQUIRE(decode_one(ctx.get(), token, 11, 2), "seq 2 cannot continue");

        llama_context_ptr ref = mr.ctx(opts);
        CTX_REQUIRE(ref, "failed to create the reference context");
        CTX_REQUIRE(decode_gen(ref.get(), n_vocab, 2, 0, 9), "the reference decode failed");
        CTX_REQUIRE(decode_gen(ref.get(), n_vocab, 2, 9, 11), "the reference decode failed");
        CTX_REQUIRE(decode_one(ref.get(), token, 11, 2), "the reference decode failed");

        const double nmse = compare_logits(llama_get_logits_ith(ref.get(), -1), llama_get_logits_ith(ctx.get(), -1), n_vocab).nmse();
        CTX_REQUIRE(nmse <= NMSE_THRESHOLD, "logits mismatch in seq 2, nmse " + std::to_string(nmse));

        return case_result::pass();
    }
};
