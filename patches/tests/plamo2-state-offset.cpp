// model: plamo2-dense

struct case_plamo2_state_offset : ctx_test {
    test_group group() const override { return TEST_GROUP_RS; }

    bool uses_fill() const override { return false; }

    const char * name() const override { return "plamo2-state-offset"; }

    const char * description() const override {
        return "fix the offset of the stored SSM states";
    }

    std::string skip_reason(model_run & mr) const override {
        char arch[64] = {};
        llama_model_meta_val_str(mr.model, "general.architecture", arch, sizeof(arch));
        return std::string(arch) == "plamo2" ? "" : "requires plamo2";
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

        {
            common_batch batch(ctx.get());
            for (llama_pos pos = 0; pos < 1; ++pos) {
                batch.add(gen_token(n_vocab, 0, pos), pos, 0, false);
            }
            for (llama_pos pos = 0; pos < 1; ++pos) {
                batch.add(gen_token(n_vocab, 1, pos), pos, 1, false);
            }
            CTX_REQUIRE(llama_process(ctx.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0, "the decode failed");
        }

        {
            common_batch batch(ctx.get());
            for (llama_pos pos = 0; pos < 1; ++pos) {
                batch.add(gen_token(n_vocab, 2, pos), pos, 2, false);
            }
            for (llama_pos pos = 0; pos < 1; ++pos) {
                batch.add(gen_token(n_vocab, 3, pos), pos, 3, false);
            }
            CTX_REQUIRE(llama_process(ctx.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0, "the decode failed");
        }

        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 0) == 0, "seq 0 does not end at position 0");
        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 1) == 0, "seq 1 does not end at position 0");
        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 2) == 0, "seq 2 does not end at position 0");
        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 3) == 0, "seq 3 does not end at position 0");

        // seq 3 must continue like a fresh context with the same tokens
        const llama_token token = gen_token(n_vocab, 3, 1);
        CTX_REQUIRE(decode_one(ctx.get(), token, 1, 3), "seq 3 cannot continue");

        llama_context_ptr ref = mr.ctx(opts);
        CTX_REQUIRE(ref, "failed to create the reference context");
        CTX_REQUIRE(decode_gen(ref.get(), n_vocab, 3, 0, 1), "the reference decode failed");
        CTX_REQUIRE(decode_one(ref.get(), token, 1, 3), "the reference decode failed");

        const double nmse = compare_logits(llama_get_logits_ith(ref.get(), -1), llama_get_logits_ith(ctx.get(), -1), n_vocab).nmse();
        CTX_REQUIRE(nmse <= NMSE_THRESHOLD, "logits mismatch in seq 3, nmse " + std::to_string(nmse));

        return case_result::pass();
    }
};
