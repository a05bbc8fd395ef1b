// model: lfm3-dense

#include "helpers.h"

struct case_rollback_copy : ctx_test {
    test_group group() const override { return TEST_GROUP_RS; }

    const char * name() const override { return "rs-cp"; }

    const char * description() const override { return "a sequence copied with a rollback pending continues like its source"; }

    case_result run(model_run & mr) const override {
        if (model_arch(mr).rfind("deepseek4", 0) == 0) {
            return case_result::skip("not a recurrent cache");
        }
        return copy_pending_rollback(mr, 8, 5);
    }
};
