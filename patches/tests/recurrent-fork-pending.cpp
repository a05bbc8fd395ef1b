// model: lfm3-dense

// copy a sequence while its rollback is pending, then decode the same token on both sides
struct case_rollback_copy : ctx_test {
    test_group group() const override { return TEST_GROUP_RS; }

    const char * name() const override { return "rs-cp"; }

    const char * description() const override {
        return "a sequence copied with a rollback pending continues like its source";
    }

    case_result run(model_run & mr) const override {
        char arch[64] = {};
        llama_model_meta_val_str(mr.model, "general.architecture", arch, sizeof(arch));
        if (std::string(arch).rfind("deepseek4", 0) == 0) {
            return case_result::skip("not a recurrent cache");
        }

        ctx_opts opts;
        opts.n_seq_max  = 2;
        opts.n_rs_seq   = 8;
        opts.kv_unified = 0;

        llama_context_ptr ctx = mr.ctx(opts);
        if (!ctx) {
            return case_result::fail();
        }
        if (llama_n_rs_seq(ctx.get()) == 0) {
            return case_result::skip("n_rs_seq is disabled");
        }

        const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(mr.model));

        llama_memory_t mem = llama_get_memory(ctx.get());

        constexpr llama_pos p0 = 5;

        CTX_REQUIRE(decode_gen(ctx.get(), n_vocab, 0, 0, 8) && llama_memory_seq_rm(mem, 0, p0, -1), "the rollback failed");

        llama_memory_seq_cp(mem, 0, 1, -1, -1);

        std::vector<float> logits[2];
        for (llama_seq_id s : { 1, 0 }) {
            CTX_REQUIRE(decode_one(ctx.get(), gen_token(n_vocab, 1, p0), p0, s) && get_current_logits(ctx.get(), logits[s]),
                    "the decode after the copy failed");
        }
        CTX_REQUIRE(logits[0] == logits[1], "the copy does not continue like its source");

        return case_result::pass();
    }
};
