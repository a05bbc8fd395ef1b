// model: deepseek4-moe

struct case_dsv4_shared_quantized : ctx_test {
    test_group group() const override { return TEST_GROUP_RS; }

    bool uses_fill() const override { return false; }

    const char * name() const override { return "dsv4-shared-quantized"; }

    const char * description() const override {
        return "write shared tokens to all their streams with one op";
    }

    std::string skip_reason(model_run & mr) const override {
        char arch[64] = {};
        llama_model_meta_val_str(mr.model, "general.architecture", arch, sizeof(arch));
        return std::string(arch) == "deepseek4" ? "" : "requires deepseek4";
    }

    case_result run(model_run & mr) const override {
        const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(mr.model));

        ctx_opts opts;
        opts.n_ctx      = 1024;
        opts.n_batch    = 512;
        opts.n_ubatch   = 32;
        opts.n_seq_max  = 4;
        opts.kv_unified = 0;
        opts.fa         = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        opts.type_k     = GGML_TYPE_Q8_0;
        opts.type_v     = GGML_TYPE_Q8_0;

        llama_context_ptr ctx = mr.ctx(opts);
        CTX_REQUIRE(ctx, "failed to create the context");

        llama_memory_t mem = llama_get_memory(ctx.get());

        {
            common_batch batch(ctx.get());
            for (llama_pos pos = 0; pos < 5; ++pos) {
                batch.add(gen_token(n_vocab, 0, pos), pos, { 0, 1 }, false);
            }
            CTX_REQUIRE(llama_process(ctx.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0, "the decode failed");
        }

        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 0) == 4, "seq 0 does not end at position 4");
        CTX_REQUIRE(llama_memory_seq_pos_max(mem, 1) == 4, "seq 1 does not end at position 4");

        const llama_token token = gen_token(n_vocab, 0, 5);
        CTX_REQUIRE(decode_one(ctx.get(), token, 5, 1), "seq 1 cannot continue");

        return case_result::pass();
    }
};
