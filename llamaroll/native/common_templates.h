// The part of common.h that every base has. Its includer defines `json`. No exception may leave a function of
// common.h, because cffi cannot catch one.

#include "common/log.h"

extern "C" {
#include "common.h"
}

namespace {

thread_local std::string last_text;

const char * text(std::string value) {
    last_text = std::move(value);
    return last_text.c_str();
}

template <typename F> auto guarded(F && function) -> decltype(function()) {
    try {
        return function();
    } catch (const std::exception & error) {
        text(error.what());
        return {};
    }
}

// libllama-common would otherwise print to the program's standard output and error.
const bool silenced = (common_log_set_verbosity_thold(-1), true);

common_chat_templates_inputs inputs_of(const char * request) {
    const json fields = json::parse(request);

    common_chat_templates_inputs inputs;
    inputs.messages            = common_chat_msgs_parse_oaicompat(fields.at("messages"));
    inputs.tools               = common_chat_tools_parse_oaicompat(fields.at("tools"));
    inputs.tool_choice         = common_chat_tool_choice_parse_oaicompat(fields.at("tool_choice").get<std::string>());
    inputs.parallel_tool_calls = fields.at("parallel_tool_calls").get<bool>();
    inputs.json_schema         = fields.at("schema").get<std::string>();
    inputs.use_jinja           = fields.at("jinja").get<bool>();
    inputs.enable_thinking     = fields.at("thinking").get<bool>();
    inputs.reasoning_format    = COMMON_REASONING_FORMAT_DEEPSEEK;
    if (fields.at("resume").get<bool>()) {
        inputs.continue_final_message = COMMON_CHAT_CONTINUATION_AUTO;
        inputs.add_generation_prompt  = false;
    }
    for (const auto & variable : fields.at("variables").items()) {
        inputs.chat_template_kwargs[variable.key()] = variable.value().dump();
    }
    return inputs;
}

} // namespace

const char * llamaroll_error(void) {
    return last_text.c_str();
}

void * llamaroll_templates_init(void * state) {
    return guarded([&] {
        const auto * model = static_cast<llama_model *>(state);
        try {
            return common_chat_templates_init(model, "").release();
        } catch (const std::exception &) {
            // That exception has lost its message, so the template is parsed once more.
            common_chat_template(llama_model_chat_template(model, nullptr), "", "");
            throw;
        }
    });
}

const char * llamaroll_templates_capabilities(void * state) {
    return guarded([&] {
        const auto * templates = static_cast<common_chat_templates *>(state);

        json found = common_chat_templates_get_caps(templates);
        try {
            found["thinks"] = common_chat_templates_support_enable_thinking(templates);
        } catch (const std::exception &) { // the template refuses the probe, and may still take real messages
            found["thinks"] = false;
        }
        return text(found.dump());
    });
}

void llamaroll_templates_free(void * templates) {
    common_chat_templates_free(static_cast<common_chat_templates *>(templates));
}
