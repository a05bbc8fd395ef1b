// Implements common.h for a base whose libllama-common has no chat sessions. It renders prompts, and parses nothing.

#include "common/chat.h"
#include "nlohmann/json.hpp"

#include "common_templates.h"

void * llamaroll_session_init(void *, void * templates, const char * request) {
    return guarded([&] {
        return new common_chat_params(common_chat_templates_apply(static_cast<common_chat_templates *>(templates), inputs_of(request)));
    });
}

const char * llamaroll_session_describe(void * session) {
    return guarded([&] {
        const auto & chat = *static_cast<common_chat_params *>(session);
        return text(json({ { "prompt", chat.prompt }, { "stops", chat.additional_stops } }).dump());
    });
}

void llamaroll_session_free(void * session) {
    delete static_cast<common_chat_params *>(session);
}
