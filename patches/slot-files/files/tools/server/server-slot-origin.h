#pragma once

// what computed a stored state. another model of the same shape would load it, and then answer wrongly

#include "server-slot-notes.h"
#include "server-slot-origin-v2.h"

struct server_slot_origin {
    // where the hashes of weights are kept first. a container keeps the folder of its disk cache, but seldom its home
    std::filesystem::path dir_memos;

    // before the model loads: the projector, the adapters and the control vectors are read by name, and more than once
    void watch(const common_params & params) { stamps = get_stamps(params); }

    // after that, and after server_slot_lora has read the adapters
    void init(const common_params & params, const llama_context * ctx) {
        const llama_model * loaded = llama_get_model(ctx);

        model     = llama_identity::of(loaded);
        projector = params.mmproj.path.empty() ? nullptr : std::make_shared<llama_identity>(params.mmproj.path);
        settings  = llama_identity::get_settings(ctx);

        uint64_t sum_vectors = 0;

        if (!params.control_vectors.empty()) {
            sum_vectors = server_slot_sum::of(
                common_control_vector_load(params.control_vectors, llama_model_n_layer(loaded)).data);
            settings += " " + std::to_string(sum_vectors) +
                        string_format(" %d %d", params.control_vector_layer_start, params.control_vector_layer_end);
        }

        v2 = server_slot_origin_v2(params, loaded, sum_vectors);

        if (stamps != get_stamps(params)) {
            model = nullptr;
        }

        for (const auto & identity : { model, projector }) {
            if (identity) {
                identity->start(get_memos());
            }
        }
    }

    static constexpr const char * unknown =
        "A file of the model has changed since it was loaded, so the server cannot tell what computed a state. Restart it";

    // these wait for the weights to be hashed, and give nothing if the origin is unknown
    std::string get_model() const { return model ? model->get() : ""; }
    std::string get_projector() const { return projector ? projector->get() : ""; }

    // for any thread, and it may outlive the model
    std::function<std::string()> get_key() const {
        return [model = model, settings = settings] {
            const std::string id = model ? model->get() : "";

            return id.empty() ? id : id + " " + settings;
        };
    }

    bool wait_until(std::chrono::steady_clock::time_point deadline) const {
        return !model || model->wait_until(deadline);
    }

    void to_notes(const server_tokens & tokens, json & notes) const {
        notes["model"]   = require(get_model());
        notes["context"] = settings;

        if (tokens.get_text_tokens().size() < tokens.size()) {
            notes["mmproj"] = require(get_projector());
        }
    }

    // throws if the file says that something else computed it
    void check(const json & notes) const {
        const auto differs = [&](const char * key, const auto & get) {
            return notes.contains(key) && notes.at(key).get<std::string>() != get();
        };

        if (differs("model", [&] { return require(get_model()); }) ||
            differs("weights", [&] { return require(get_model()), v2.sum_weights(*model, v2.size_model); })) {
            throw std::runtime_error("The slot was saved with other model weights, header keys or overrides");
        }

        // a server without a projector has its own error for media
        if (projector && (differs("mmproj", [&] { return require(get_projector()); }) ||
                          differs("projector", [&] { return v2.sum_weights(*projector, v2.size_projector); }))) {
            throw std::runtime_error("The slot was saved with another multimodal projector");
        }

        if (differs("context", [&] { return settings; }) || differs("settings", [&] { return v2.settings; })) {
            throw std::runtime_error(
                "The slot was saved with other RoPE settings, metadata overrides or control vectors");
        }
    }

  private:
    std::shared_ptr<llama_identity> model;
    std::shared_ptr<llama_identity> projector;

    std::string settings;
    std::string stamps;

    server_slot_origin_v2 v2;

    static std::string require(const std::string & identity) {
        if (identity.empty()) {
            throw std::runtime_error(unknown);
        }

        return identity;
    }

    static std::string get_stamps(const common_params & params) {
        std::string res = llama_identity::get_stamp(params.mmproj.path);

        for (const auto & adapter : params.lora_adapters) {
            res += llama_identity::get_stamp(adapter.path);
        }

        for (const auto & vector : params.control_vectors) {
            res += llama_identity::get_stamp(vector.fname);
        }

        return res;
    }

    llama_identity::dirs get_memos() const {
        llama_identity::dirs res;

        if (!dir_memos.empty()) {
            res.push_back(dir_memos / "identities");
        }

        try {
            res.push_back(fs_get_cache_directory() / "identities");
        } catch (const std::exception &) {
            // there is no home
        }

        return res;
    }
};
