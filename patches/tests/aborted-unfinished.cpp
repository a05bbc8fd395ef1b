// model: llama-dense

#include "helpers.h"

struct case_aborted_unfinished : arch_test {
    case_aborted_unfinished() : arch_test(TEST_GROUP_STATE, "llama", "aborted-unfinished",
            "remove every position that a failed batch left unfinished") {
        opts.kv_unified = 1;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_REQUIRE(decode_spans(t, { { 0, 0, 3, { 0, 1 } } }) == 0, "the decode failed");
        CTX_STEP(abort_spans(t, { { 0, 3, 5, { 0, 1 } } }));

        CTX_STEP(seqs_end_at(t, { 2, 2 }));
        return continues_like_fresh(t, 1, 0, { { 0, 3 } });
    }
};
