// A C interface to the parts of libllama-common that the Python interface uses.
//
// A function that fails returns NULL or false, and llamaroll_error then gives the reason. A returned string lasts until
// the same thread's next call. Structured values travel as JSON. cffi reads this file, so it has no directives.

const char * llamaroll_error(void);

// A model's chat templates. The capabilities are an object of what the template supports.
void *       llamaroll_templates_init(void * model);
const char * llamaroll_templates_capabilities(void * templates);
void         llamaroll_templates_free(void * templates);

// A session renders the prompt of one reply, and parses that reply as it grows.
void *       llamaroll_session_init(void * model, void * templates, const char * request);
const char * llamaroll_session_describe(void * session);
const char * llamaroll_session_feed(void * session, const char * pieces, bool first, bool last);
void         llamaroll_session_free(void * session);

// A grammar, and how far a text has come in it. `mask` sets the logits of the tokens that cannot come next to -inf.
void *       llamaroll_grammar_init(void * model, const char * gbnf);
void *       llamaroll_grammar_of_session(void * model, void * session);
void *       llamaroll_grammar_clone(void * grammar);
bool         llamaroll_grammar_mask(void * grammar, const int32_t * tokens, float * logits, int32_t count);
bool         llamaroll_grammar_accept(void * grammar, int32_t token);
void         llamaroll_grammar_free(void * grammar);

// A context's MTP head. `follow` takes the sequence, position and token of each row that the context has just decoded.
void *       llamaroll_head_init(void * context, int32_t depth);
bool         llamaroll_head_follow(void * head, const int32_t * rows, int32_t count);
bool         llamaroll_head_draft(void * head, int32_t seq, int32_t position, int32_t token, int32_t * draft, int32_t * count);
bool         llamaroll_head_accept(void * head, int32_t seq, int32_t count);
bool         llamaroll_head_save(void * head, int32_t seq, const char ** data, size_t * size);
bool         llamaroll_head_restore(void * head, int32_t seq, const char * data, size_t size);
void         llamaroll_head_free(void * head);
