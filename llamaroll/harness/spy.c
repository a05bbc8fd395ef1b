// Preloaded into a llama.cpp tool. It reports each saved sequence. It can pass the CPU off as another backend, and make
// a limit on the size of files fail a write as a full disk does, instead of killing the tool.

#define _GNU_SOURCE

#include "llama.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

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

__attribute__((constructor)) static void start(void) {
    if (getenv("SPY_FULL_DISK")) {
        signal(SIGXFSZ, SIG_IGN);
    }
}
