#pragma once

// tells server_disk when a task starts, a batch ends, a slot is erased and the model goes

#include "server-disk-store.h"
#include "server-disk.h"
#include "server-reuse-hook.h"
#include "server-slot-files-hook.h"

struct server_disk_hook : server_hook {
    using server_hook::server_hook;

    bool after_load() override {
        auto & files = hooks.get<server_slot_files_hook>();

        if (!host.params.cache_disk.empty() && host.params.slot_save_path.empty()) {
            files.identify();
        }

        return disk.init(host.params, host.ctx_tgt, host.ctx_dft, host.spec.get(), hooks.get<server_reuse_hook>().reuse,
                         files.origin, files.lora, host.metrics);
    }

    void before_load(const common_params & params) override {
        if (!params.cache_disk.empty()) {
            hooks.get<server_slot_files_hook>().origin.dir_memos =
                std::filesystem::path(params.cache_disk) / server_disk_store::folder;
        }
    }

    // a server that sleeps has no contexts, and its slots went to the writer before
    void before_unload(bool is_exit) override {
        if (host.ctx_tgt) {
            disk.flush(host.get_slot_infos(), host.prompt_cache.get(), is_exit);
        } else {
            disk.flush({}, nullptr, is_exit);
        }
    }

    void before_select(const server_task &) override { disk.save(host.get_slot_infos()); }

    void before_launch(server_slot & slot, const server_task & task) override {
        disk.load(slot.prompt, slot.id, task, host.get_task_lora(task), [&] { return host.move_idle_slots(); });
    }

    void find_junction(const server_slot & slot, int32_t & n) override {
        n = std::max(n, disk.get_junction(slot.id, *slot.task));
    }

    void before_prompt(server_slot & slot) override { disk.begin(slot.prompt, slot.id, *slot.task); }

    void before_batch() override {
        if (disk.save(host.get_slot_infos())) {
            server_task task(SERVER_TASK_TYPE_NEXT_RESPONSE);

            task.id = host.queue.get_new_id();
            host.queue.post(std::move(task));
        }
    }

    void before_erase(server_slot & slot) override { disk.erase(slot.prompt, slot.id); }

    void add_props(json & props) override { props["cache_disk"] = disk.to_json(); }

    void add_metrics(std::string & text) override { text += disk.to_metrics(); }

  private:
    server_disk disk;
};

static const bool server_has_disk = server_hooks::add<server_disk_hook>();
