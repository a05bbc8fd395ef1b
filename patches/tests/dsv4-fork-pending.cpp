// model: deepseek4-moe

#include "helpers.h"

// as the source has not decoded since its rollback, the compressor states to copy are in a snapshot plane
struct case_dsv4_rollback_copy : ctx_test {
    test_group group() const override { return TEST_GROUP_RS; }

    const char * name() const override { return "dsv4-cp"; }

    const char * description() const override { return "a DSV4 sequence copied with a rollback pending continues like its source"; }

    case_result run(model_run & mr) const override {
        if (model_arch(mr).rfind("deepseek4", 0) != 0) {
            return case_result::skip("not a DSV4 cache");
        }
        // the next token completes a block, so it reads compressor rows that the removed tokens overwrote
        return copy_pending_rollback(mr, 9, 3);
    }
};
