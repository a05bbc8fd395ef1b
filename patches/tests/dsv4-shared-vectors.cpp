// model: deepseek4-moe

#include "helpers.h"

struct case_dsv4_shared_vectors : arch_test {
    case_dsv4_shared_vectors() : arch_test(TEST_GROUP_RS, "deepseek4", "dsv4-shared-vectors",
            "refuse embeddings that several sequences share") {
        opts.kv_unified = 1;
    }

    case_result check(const ctx_trial & t) const override {
        CTX_STEP(decode_ranges(t, 0, { { 0, 2 } }));
        llama_memory_seq_cp(t.mem, 0, 1, -1, -1);

        {
            const std::vector<float> embd(llama_model_n_embd_inp(t.mr.model));

            common_batch batch(t.ctx);
            for (llama_pos pos = 2; pos < 4; ++pos) {
                const llama_pos pos_embd[] = { pos, pos, pos, 0 };
                batch.add_embd({ embd.data(), 1, embd.size() }, pos_embd, 0, false);
                batch.add_seq(batch.size() - 1, 1);
            }
            CTX_REQUIRE(llama_process(t.ctx, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0, "the batch was not refused");
        }

        CTX_STEP(seqs_end_at(t, { 1, 1 }));
        return continues_like_fresh(t, 1, 0, { { 0, 2 } });
    }
};
