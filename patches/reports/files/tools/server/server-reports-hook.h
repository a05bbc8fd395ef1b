#pragma once

// says how tokens are taken back: at start-up, and in /props, /slots and /metrics

#include "rollback-report.h"
#include "server-reuse-hook.h"

#include <mutex>

struct server_reports_hook : server_hook {
    using server_hook::server_hook;

    bool after_load() override {
        SRV_INF("rollback: %s\n", common_speculative_rollback_str(host.spec.get(), host.ctx_tgt, host.ctx_dft).c_str());

        same_bits       = llama_get_same_bits(host.ctx_tgt);
        same_draft_bits = same_bits || llama_get_same_draft_bits(host.ctx_tgt);

        if (!same_bits) {
            SRV_INF("the same bits are off%s, since %s\n", same_draft_bits ? " but for drafts" : "",
                    llama_get_same_bits_cause(host.ctx_tgt));
        }

        return true;
    }

    void after_rewind(const server_slot & slot, const server_rewind & rewind) override {
        const std::lock_guard lock(mutex);

        if (rewind.n_common > 0 && rewind.n_common < slot.prompt.n_tokens()) {
            n_rewinds[rewind.n_past == 0 ? "start" : rewind.from_checkpoint ? "checkpoint" : "window"]++;
        }

        n_decoded_again += std::max(0, rewind.n_held - rewind.n_past);
    }

    void after_rejection(bool from_checkpoint, size_t n_accepted) override {
        const std::lock_guard lock(mutex);

        n_rewinds[from_checkpoint ? "draft_checkpoint" : "draft_window"]++;
        n_decoded_again += from_checkpoint ? n_accepted : 0;
    }

    void describe(const server_slot & slot, json & fields) override {
        fields["rollback"] = hooks.get<server_reuse_hook>().reuse.to_json(slot.prompt);
    }

    void add_props(json & props) override {
        props["rollback"]        = hooks.get<server_reuse_hook>().reuse.to_json();
        props["same_bits"]       = same_bits.load();
        props["same_draft_bits"] = same_draft_bits.load();
    }

    void add_metrics(std::string & text) override {
        const std::lock_guard lock(mutex);

        text +=
            "# HELP llamacpp:tokens_decoded_again_total Number of tokens that the server held and decoded again, "
            "because it could not go back to them\n"
            "# TYPE llamacpp:tokens_decoded_again_total counter\n"
            "llamacpp:tokens_decoded_again_total ";
        text += std::to_string(n_decoded_again) + "\n";
        text +=
            "# HELP llamacpp:rewinds_total Number of times that tokens were taken back, by how\n"
            "# TYPE llamacpp:rewinds_total counter\n";

        for (const auto & [kind, count] : n_rewinds) {
            text += "llamacpp:rewinds_total{kind=\"" + kind + "\"} " + std::to_string(count) + "\n";
        }
    }

  private:
    std::atomic<bool> same_bits       = false;
    std::atomic<bool> same_draft_bits = false;

    std::mutex mutex;

    std::map<std::string, uint64_t> n_rewinds = {
        { "window", 0 }, { "checkpoint", 0 }, { "start", 0 }, { "draft_window", 0 }, { "draft_checkpoint", 0 },
    };

    uint64_t n_decoded_again = 0;
};

static const bool server_has_reports = server_hooks::add<server_reports_hook>();
