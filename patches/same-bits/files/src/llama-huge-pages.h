#pragma once

#include "ggml-backend.h"

#ifdef __linux__
#    include <sys/mman.h>
#    include <unistd.h>
#endif

// asks for huge pages under the CPU's tensors in a context, before they are written. a token then reads them faster
inline void llama_use_huge_pages([[maybe_unused]] const ggml_context * ctx) {
#ifdef MADV_HUGEPAGE
    const uintptr_t page = sysconf(_SC_PAGESIZE);

    for (ggml_tensor * t = ggml_get_first_tensor(ctx); t; t = ggml_get_next_tensor(ctx, t)) {
        ggml_backend_dev_t dev =
            t->data ? ggml_backend_buft_get_device(ggml_backend_buffer_get_type(t->buffer)) : nullptr;

        if (t->data && (dev ? ggml_backend_dev_type(dev) == GGML_BACKEND_DEVICE_TYPE_CPU
                            : ggml_backend_buffer_is_host(t->buffer))) {
            const uintptr_t start = (uintptr_t) t->data / page * page;

            madvise((void *) start, (uintptr_t) t->data + ggml_nbytes(t) - start, MADV_HUGEPAGE);
        }
    }
#endif
}
