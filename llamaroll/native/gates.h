// Callbacks that keep unwanted calls out of Python. A context logs hundreds of lines, and asks about every graph node.
#include "llama.h"
#if __has_include("llama-identity.h")
#include "llama-identity.h"
#endif
#if __has_include("llama-pace.h")
#include "llama-pace.h"
#endif

// slot points to two of ggml_backend_sched_eval_callback. The second is for the nodes that view a stored tensor, such as
// a cache, and the first is for all others. A callback that is null is not called.
bool llamaroll_eval_gate(struct ggml_tensor * node, bool ask, void * slot);

// slot points to a ggml_log_callback, which is called for warnings and errors.
void llamaroll_log_gate(enum ggml_log_level level, const char * text, void * slot);
