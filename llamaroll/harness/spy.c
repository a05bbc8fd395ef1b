// Preloaded into a llama.cpp tool. It reports each saved sequence. It can also report what the samplers are given, pass
// the CPU off as another backend, give an RPC server the traits of a GPU, replace a file that is being loaded, slow the
// log down, and make a limit on the size of files fail a write as a full disk does, instead of killing the tool.

#define _GNU_SOURCE

#include "llama.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// An older base has no header that declares these.
#define SAME_BITS (1 << 16)
bool ggml_backend_dev_supports_replay(ggml_backend_dev_t dev);
bool ggml_backend_dev_fuses_replay(ggml_backend_dev_t dev);

#define REAL(name) ((__typeof__(&name)) dlsym(RTLD_NEXT, #name))

size_t llama_state_seq_get_data_ext(struct llama_context * ctx, uint8_t * dst, size_t size, llama_seq_id seq, llama_state_seq_flags flags) {
    char name[256] = "";
    REAL(llama_model_meta_val_str)(REAL(llama_get_model)(ctx), "general.name", name, sizeof(name));
    fprintf(stderr, "spy: checkpoint of %s\n", name);
    return REAL(llama_state_seq_get_data_ext)(ctx, dst, size, seq, flags);
}

const char * ggml_backend_reg_name(ggml_backend_reg_t reg) {
    Dl_info caller;
    if (getenv("SPY_BACKEND") && dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "libllama-common")) {
        return getenv("SPY_BACKEND");
    }
    return REAL(ggml_backend_reg_name)(reg);
}

void llama_sampler_apply(struct llama_sampler * sampler, llama_token_data_array * candidates) {
    if (getenv("SPY_SAMPLER")) {
        fprintf(stderr, "spy: %zu candidates\n", candidates->size);
    }
    REAL(llama_sampler_apply)(sampler, candidates);
}

// Replaces a file once the model has been loaded.
struct llama_model * llama_model_load_from_file(const char * path, struct llama_model_params params) {
    struct llama_model * model = REAL(llama_model_load_from_file)(path, params);
    if (getenv("SPY_RENAME_FROM") && !params.no_alloc) {
        rename(getenv("SPY_RENAME_FROM"), getenv("SPY_RENAME_TO"));
    }
    return model;
}

int fflush(FILE * file) {
    if (getenv("SPY_SLOW_LOG") && syscall(SYS_gettid) != getpid()) {
        usleep(100000);
    }
    return REAL(fflush)(file);
}

static bool has(const char * variable, const char * word) {
    return getenv(variable) && strstr(getenv(variable), word);
}

// See ggml-few-tokens.h. SPY_FAST_FORMATS names the formats that the card's kernel for a few tokens serves.
static int few_tokens(ggml_backend_dev_t dev, const struct ggml_tensor * weights) {
    return 1 + has("SPY_FAST_FORMATS", REAL(ggml_type_name)(weights->type));
}

void * ggml_backend_reg_get_proc_address(ggml_backend_reg_t reg, const char * name) {
    if (getenv("SPY_FAST_FORMATS") && strcmp(name, "ggml_backend_few_tokens") == 0) {
        return few_tokens;
    }
    return REAL(ggml_backend_reg_get_proc_address)(reg, name);
}

// The rest is for an RPC server. SPY_CARD says what its device lacks, or does wrong.

bool ggml_backend_dev_supports_replay(ggml_backend_dev_t dev) {
    return !has("SPY_CARD", "no op") && REAL(ggml_backend_dev_supports_replay)(dev);
}

bool ggml_backend_dev_fuses_replay(ggml_backend_dev_t dev) {
    return !has("SPY_CARD", "no fusion") && REAL(ggml_backend_dev_fuses_replay)(dev);
}

enum ggml_status ggml_backend_graph_compute_async(ggml_backend_t backend, struct ggml_cgraph * graph) {
    for (int i = 0; getenv("SPY_CARD") && i < REAL(ggml_graph_n_nodes)(graph); ++i) {
        struct ggml_tensor * node = REAL(ggml_graph_node)(graph, i);
        if (node->op == GGML_OP_CUSTOM && has("SPY_CARD", "idle op")) {
            node->op = GGML_OP_NONE;
        }
        if (node->op == GGML_OP_MUL_MAT && node->ne[1] > 1 && has("SPY_CARD", "other bits")) {
            node->flags &= ~SAME_BITS;
        }
    }
    return REAL(ggml_backend_graph_compute_async)(backend, graph);
}

__attribute__((constructor)) static void start(void) {
    if (getenv("SPY_FULL_DISK")) {
        signal(SIGXFSZ, SIG_IGN);
    }
}
