// model: llama-dense

#include "helpers.h"

struct case_state_truncated_file : arch_test {
    case_state_truncated_file() : arch_test(TEST_GROUP_STATE, "llama", "state-truncated-file",
            "notice the end of a state file") {
        opts.kv_unified = 1;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 9 } }));
        CTX_REQUIRE(llama_state_seq_save_file(t.ctx, t.mr.params.out_file.c_str(), 0, nullptr, 0) > 0, "saving seq 0 failed");
        CTX_STEP(decode_ranges(t, 1, { { 0, 6 } }));

        {
            std::filesystem::resize_file(t.mr.params.out_file, std::filesystem::file_size(t.mr.params.out_file)*99/100);

            llama_token unused;
            size_t n_tokens;
            CTX_REQUIRE(!llama_state_seq_load_file(t.ctx, t.mr.params.out_file.c_str(), 1, &unused, 1, &n_tokens), "restoring a truncated state into seq 1 was not refused");
        }

        CTX_STEP(seqs_end_at(t, { 8, -1 }));
        return continues_like_fresh(t, 1, 1, {});
    }
};
