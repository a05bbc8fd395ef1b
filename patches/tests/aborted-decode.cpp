// model: lfm3-dense

#include "helpers.h"

struct case_aborted_decode : arch_test {
    case_aborted_decode() : arch_test(TEST_GROUP_RS, "lfm3", "aborted-decode",
            "remove the states that a failed ubatch overwrote") {}

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 9 } }));
        CTX_STEP(abort_spans(t, { { 0, 9, 14, { 0 } } }));

        CTX_STEP(seqs_end_at(t, { -1 }));
        return continues_like_fresh(t, 0, 0, {});
    }
};
