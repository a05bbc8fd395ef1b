// model: plamo2-dense

#include "helpers.h"

struct case_plamo2_state_offset : arch_test {
    case_plamo2_state_offset() : arch_test(TEST_GROUP_RS, "plamo2", "plamo2-state-offset",
            "fix the offset of the stored SSM states") {}

    case_result check(const ctx_trial & t) const override {
        CTX_REQUIRE(decode_spans(t, { { 0, 0, 1, { 0 } }, { 1, 0, 1, { 1 } } }) == 0, "the decode failed");
        CTX_REQUIRE(decode_spans(t, { { 2, 0, 1, { 2 } }, { 3, 0, 1, { 3 } } }) == 0, "the decode failed");

        CTX_STEP(seqs_end_at(t, { 0, 0, 0, 0 }));
        return continues_like_fresh(t, 3, 3, { { 0, 1 } });
    }
};
