// Implements common.h beside this file, for the default base.

#include "common/chat.h"
#include "common/reasoning-budget.h"
#include "common/speculative.h"
#include "src/llama-grammar.h"

#include <climits>
#include <cstring>

using json = common_json;

#include "common_templates.h"

namespace {

struct session {
    const common_chat_session unread; // a parser cannot go back, so it starts again from this copy
    common_chat_session       parser;
};

const common_chat_session & chat_of(void * state) {
    return static_cast<session *>(state)->unread;
}

const llama_vocab * vocab_of(void * model) {
    return llama_model_get_vocab(static_cast<llama_model *>(model));
}

json describe(const common_chat_msg & message) {
    json calls = json::array();
    for (const auto & call : message.tool_calls) {
        calls.push_back(json::object({ { "id", call.id }, { "name", call.name }, { "arguments", call.arguments } }));
    }
    return json::object({ { "content", message.content }, { "reasoning", message.reasoning_content }, { "calls", calls } });
}

common_params_sampling sampling_of(void * session) {
    common_params_sampling sampling;
    chat_of(session).apply_sampling(sampling);
    return sampling;
}

// common_sampler can only sample from a context's latest logits, so the grammar is driven from here.
struct grammar {
    llama_sampler_ptr rules;
    llama_sampler_ptr reasoning; // if present, it tells when the model is thinking, and the rules rest meanwhile

    bool thinking() const {
        return reasoning && common_reasoning_budget_get_state(reasoning.get()) == REASONING_BUDGET_COUNTING;
    }

    void accept(llama_token token) {
        const bool was_thinking = thinking();
        if (reasoning) {
            llama_sampler_accept(reasoning.get(), token);
        }
        if (!was_thinking) {
            llama_sampler_accept(rules.get(), token);
        } else if (const llama_tokens * ending = common_reasoning_budget_get_end_match(reasoning.get())) {
            for (const llama_token each : *ending) { // the words that end thinking may begin a tool call
                llama_sampler_accept(rules.get(), each);
            }
        }
    }
};

// Returns a grammar if it parses, and otherwise throws the reason, which llama.cpp would only print.
const char * parsable(const llama_vocab * vocab, const char * gbnf) {
    const char * next = gbnf;
    while (*(next += strspn(next, " \t\r\n")) == '#') {
        next += strcspn(next, "\r\n");
    }
    llama_grammar_parser parser(vocab);
    while (*next) {
        next = parser.parse_rule(next);
    }
    for (const auto & [name, id] : parser.symbol_ids) {
        if (id >= parser.rules.size() || parser.rules[id].empty()) {
            throw std::invalid_argument("the rule " + name + " is not defined");
        }
    }
    return gbnf;
}

std::unique_ptr<grammar> grammar_with(llama_sampler * rules) {
    if (!rules) {
        throw std::invalid_argument("llama.cpp cannot parse the grammar");
    }
    return std::make_unique<grammar>(grammar{ llama_sampler_ptr(rules), nullptr });
}

llama_sampler * lazy_rules(const llama_vocab * vocab, const common_params_sampling & sampling) {
    llama_tokens             tokens;
    std::vector<std::string> patterns;
    for (const auto & trigger : sampling.grammar_triggers) {
        switch (trigger.type) {
            case COMMON_GRAMMAR_TRIGGER_TYPE_TOKEN:        tokens.push_back(trigger.token);                  break;
            case COMMON_GRAMMAR_TRIGGER_TYPE_WORD:         patterns.push_back(regex_escape(trigger.value));  break;
            case COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN:      patterns.push_back(trigger.value);                break;
            case COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN_FULL: patterns.push_back("^(?:" + trigger.value + ")$"); break;
        }
    }
    std::vector<const char *> pointers;
    for (const auto & pattern : patterns) {
        pointers.push_back(pattern.c_str());
    }
    return llama_sampler_init_grammar_lazy_patterns(vocab, parsable(vocab, common_grammar_value(sampling.grammar).c_str()), "root",
                                                    pointers.data(), pointers.size(), tokens.data(), tokens.size());
}

// The tokens of the reply's beginning, which the template has already put in the prompt.
llama_tokens opening_of(const llama_vocab * vocab, const std::string & opening) {
    llama_tokens tokens = common_tokenize(vocab, opening, false, true);
    if (!tokens.empty() && opening[0] != ' ' && common_token_to_piece(vocab, tokens[0], true) == " ") {
        tokens.erase(tokens.begin()); // the tokenizer added this space
    }
    return tokens;
}

struct head {
    llama_context_ptr      context;
    common_speculative_ptr drafter; // it uses the context, so it is declared last and destroyed first
    std::vector<uint8_t>   no_hidden_state;
    std::vector<bool>      has_drafted;

    // Makes `position` the sequence's next. A head that cannot get there forgets the sequence, and drafts less well.
    void go_back(llama_seq_id seq, llama_pos position) {
        llama_memory_t memory = llama_get_memory(context.get());
        if (!llama_memory_seq_rm(memory, seq, position, -1) || llama_memory_seq_pos_max(memory, seq) != position - 1) {
            llama_memory_seq_rm(memory, seq, -1, -1);
        }
        if (position == 0) {
            common_speculative_set_state(drafter.get(), seq, no_hidden_state);
        }
    }
};

} // namespace

void * llamaroll_session_init(void * model, void * templates, const char * request) {
    return guarded([&] {
        const common_chat_session chat(static_cast<common_chat_templates *>(templates), vocab_of(model), inputs_of(request));
        return new session{ chat, chat };
    });
}

const char * llamaroll_session_describe(void * session) {
    return guarded([&] {
        const auto & chat     = chat_of(session);
        const auto   sampling = sampling_of(session);

        json preserved = json::array();
        for (const llama_token token : sampling.preserved_tokens) {
            preserved.push_back(token);
        }
        return text(json::object({
            { "prompt",        chat.prompt().str()      },
            { "stops",         chat.additional_stops()  },
            { "preserved",     preserved                },
            { "has_grammar",   !chat.grammar().empty()  },
            { "thinking_ends", chat.thinking_end_tags() },
            { "message",       describe(chat.msg())     },
        }).dump_safe());
    });
}

const char * llamaroll_session_feed(void * state, const char * pieces, bool first, bool last) {
    return guarded([&] {
        common_chat_input input;
        for (const auto & piece : json::parse(pieces)) {
            input.append(piece.at("text").get<std::string>(), piece.at("token").get<int>());
        }
        auto & chat = static_cast<session *>(state)->parser;
        if (first) {
            chat = chat_of(state);
        }
        return text(describe(last ? chat.finish(input) : chat.feed(input)).dump_safe());
    });
}

void llamaroll_session_free(void * state) {
    delete static_cast<session *>(state);
}

void * llamaroll_grammar_init(void * model, const char * gbnf) {
    return guarded([&] { return grammar_with(llama_sampler_init_grammar(vocab_of(model), parsable(vocab_of(model), gbnf), "root")).release(); });
}

void * llamaroll_grammar_of_session(void * model, void * session) {
    return guarded([&] {
        const auto & chat     = chat_of(session);
        const auto * vocab    = vocab_of(model);
        const auto   sampling = sampling_of(session);

        auto made = grammar_with(sampling.grammar_lazy ? lazy_rules(vocab, sampling)
                                                       : llama_sampler_init_grammar(vocab, parsable(vocab, chat.grammar().c_str()), "root"));
        if (sampling.grammar_lazy && !chat.thinking_start_tag().empty() && !chat.thinking_end_tags().empty()) {
            std::vector<llama_tokens> endings;
            for (const auto & tag : chat.thinking_end_tags()) {
                endings.push_back(common_tokenize(vocab, tag, false, true));
            }
            const llama_tokens start = common_tokenize(vocab, chat.thinking_start_tag(), false, true);
            made->reasoning.reset(common_reasoning_budget_init(vocab, { start }, endings, {}, INT_MAX));
        }
        // Lazy rules wait for their trigger. Other rules describe the whole reply, its opening included.
        if (llama_sampler * reader = sampling.grammar_lazy ? made->reasoning.get() : made->rules.get()) {
            for (const llama_token token : opening_of(vocab, chat.generation_prompt())) {
                llama_sampler_accept(reader, token);
            }
        }
        return made.release();
    });
}

void * llamaroll_grammar_clone(void * source) {
    return guarded([&] {
        const auto & original = *static_cast<grammar *>(source);

        auto made = grammar_with(llama_sampler_clone(original.rules.get()));
        if (original.reasoning) {
            made->reasoning.reset(llama_sampler_clone(original.reasoning.get()));
        }
        return made.release();
    });
}

bool llamaroll_grammar_mask(void * state, const int32_t * tokens, float * logits, int32_t count) {
    return guarded([&] {
        const auto & current = *static_cast<grammar *>(state);
        if (!current.thinking()) {
            std::vector<llama_token_data> candidates(count);
            for (int32_t i = 0; i < count; ++i) {
                candidates[i] = { tokens[i], logits[i], 0.0f };
            }
            llama_token_data_array array = { candidates.data(), candidates.size(), -1, false };
            llama_sampler_apply(current.rules.get(), &array);
            for (int32_t i = 0; i < count; ++i) {
                logits[i] = candidates[i].logit;
            }
        }
        return true;
    });
}

bool llamaroll_grammar_accept(void * state, int32_t token) {
    return guarded([&] {
        static_cast<grammar *>(state)->accept(token);
        return true;
    });
}

void llamaroll_grammar_free(void * state) {
    delete static_cast<grammar *>(state);
}

void * llamaroll_head_init(void * context, int32_t depth) {
    return guarded([&] {
        auto * target = static_cast<llama_context *>(context);

        auto params            = llama_context_default_params();
        params.ctx_type        = LLAMA_CONTEXT_TYPE_MTP;
        params.ctx_other       = target;
        params.n_seq_max       = llama_n_seq_max(target);
        params.n_ctx           = llama_n_ctx(target) + depth * params.n_seq_max;
        params.n_batch         = llama_n_batch(target);
        params.n_ubatch        = llama_n_ubatch(target);
        params.n_threads       = llama_n_threads(target);
        params.n_threads_batch = llama_n_threads_batch(target);
        params.kv_unified      = false;

        auto made = std::make_unique<head>();
        made->context.reset(llama_init_from_model(const_cast<llama_model *>(llama_get_model(target)), params));
        if (!made->context) {
            throw std::runtime_error("llama.cpp cannot make a context for this model's MTP head");
        }

        common_params_speculative speculative;
        speculative.types                  = { COMMON_SPECULATIVE_TYPE_DRAFT_MTP };
        speculative.draft.ctx_tgt          = target;
        speculative.draft.ctx_dft          = made->context.get();
        speculative.draft.n_max            = depth;
        speculative.draft.backend_sampling = false;
        made->drafter.reset(common_speculative_init(speculative, params.n_seq_max));
        if (!made->drafter || !common_speculative_get_state(made->drafter.get(), 0, made->no_hidden_state)) {
            throw std::runtime_error("llama.cpp cannot draft with this model's MTP head");
        }
        made->has_drafted.resize(params.n_seq_max);
        return made.release();
    });
}

bool llamaroll_head_follow(void * state, const int32_t * rows, int32_t count) {
    return guarded([&] {
        auto &       current = *static_cast<head *>(state);
        common_batch batch; // the drafter reads only the list of tokens
        for (const int32_t * row = rows; row < rows + 3 * count; row += 3) {
            if (row == rows || row[0] != row[-3]) {
                current.go_back(row[0], row[1]);
            }
            batch.add(row[2], row[1], row[0], false);
        }
        if (!common_speculative_process(current.drafter.get(), batch)) {
            throw std::runtime_error("the MTP head's decode failed");
        }
        return true;
    });
}

bool llamaroll_head_draft(void * state, int32_t seq, int32_t position, int32_t token, int32_t * draft, int32_t * count) {
    return guarded([&] {
        auto & current = *static_cast<head *>(state);
        current.go_back(seq, position);

        llama_tokens no_prompt, result;
        auto & request   = common_speculative_get_draft_params(current.drafter.get(), seq);
        request.drafting = true;
        request.pos0     = position;
        request.id_last  = token;
        request.prompt   = &no_prompt;
        request.result   = &result;
        common_speculative_draft(current.drafter.get());

        current.has_drafted[seq] = !result.empty();
        *count = std::copy(result.begin(), result.end(), draft) - draft;
        return true;
    });
}

bool llamaroll_head_accept(void * state, int32_t seq, int32_t count) {
    return guarded([&] {
        auto & current = *static_cast<head *>(state);
        if (current.has_drafted[seq]) { // llama.cpp asserts this
            common_speculative_accept(current.drafter.get(), seq, count);
        }
        return true;
    });
}

// The state is the target's last hidden state, followed by the memory of the head's context.
bool llamaroll_head_save(void * state, int32_t seq, const char ** data, size_t * size) {
    return guarded([&] {
        auto & current = *static_cast<head *>(state);

        std::vector<uint8_t> bytes;
        common_speculative_get_state(current.drafter.get(), seq, bytes);
        const size_t start = bytes.size();
        bytes.resize(start + llama_state_seq_get_size(current.context.get(), seq));
        llama_state_seq_get_data(current.context.get(), bytes.data() + start, bytes.size() - start, seq);

        *data = text(std::string(bytes.begin(), bytes.end()));
        *size = bytes.size();
        return true;
    });
}

bool llamaroll_head_restore(void * state, int32_t seq, const char * data, size_t size) {
    return guarded([&] {
        auto &       current = *static_cast<head *>(state);
        const auto * bytes   = reinterpret_cast<const uint8_t *>(data);
        const size_t start   = current.no_hidden_state.size();

        current.go_back(seq, 0);
        if (size > start && llama_state_seq_set_data(current.context.get(), bytes + start, size - start, seq)) {
            common_speculative_set_state(current.drafter.get(), seq, std::vector<uint8_t>(bytes, bytes + start));
        }
        return true;
    });
}

void llamaroll_head_free(void * state) {
    delete static_cast<head *>(state);
}
