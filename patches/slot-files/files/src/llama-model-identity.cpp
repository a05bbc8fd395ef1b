#include "llama-model-identity.h"

#include "llama-context.h"
#include "llama-identity.h"
#include "llama-impl.h"
#include "llama-model-loader.h"
#include "llama-model.h"

// inline, so that it is compiled with the vector instructions of the build and takes no names of a program's own xxHash
#define XXH_INLINE_ALL
#include "../vendor/hash/xxhash/xxhash.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <fstream>

#include <fcntl.h>
#include <sys/stat.h>

#ifdef _WIN32
#    include <io.h>
#    include <process.h>
#    define stat _stat64
#    define fstat _fstat64
#else
#    include <unistd.h>
#endif

#ifdef __linux__
#    include <linux/magic.h>
#    include <sys/resource.h>
#    include <sys/vfs.h>
#endif

namespace {

// every other key counts, so one that a later architecture adds cannot be forgotten
bool is_harmless(const std::string & key) {
    // clang-format off
    static const char * const names[] = {
        "general.alignment", "general.author", "general.base_model", "general.basename", "general.dataset",
        "general.description", "general.doi", "general.finetune", "general.languages", "general.license", "general.name",
        "general.organization", "general.quantized_by", "general.repo_url", "general.sampling", "general.size_label",
        "general.source", "general.tags", "general.url", "general.uuid", "general.version", "quantize.imatrix", "split",
        "tokenizer.chat_template", "tokenizer.chat_templates", "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token",
    };
    // clang-format on

    return std::any_of(std::begin(names), std::end(names),
                       [&](const std::string & name) { return (key + ".").rfind(name + ".", 0) == 0; });
}

struct hasher {
    XXH3_state_t state;

    hasher() { XXH3_128bits_reset(&state); }

    void add(const void * data, size_t size) { XXH3_128bits_update(&state, data, size); }

    hasher & operator<<(const std::string & text) {
        const uint64_t size = text.size();

        add(&size, sizeof(size));
        add(text.data(), size);

        return *this;
    }

    XXH128_hash_t get() const { return XXH3_128bits_digest(&state); }
};

// of hashes, so that their order does not matter
struct sum {
    uint64_t high = 0;
    uint64_t low  = 0;

    sum & operator+=(const sum & other) {
        high += other.high;
        low += other.low;

        return *this;
    }

    sum & operator+=(const hasher & other) { return *this += sum{ other.get().high64, other.get().low64 }; }

    std::string hex() const { return format("%016" PRIx64 "%016" PRIx64, high, low); }
};

std::string hex_of(const std::string & text) {
    return (sum() += hasher() << text).hex();
}

sum sum_keys(const gguf_context * gguf) {
    sum res;

    for (int64_t i = 0; i < gguf_get_n_kv(gguf); ++i) {
        if (is_harmless(gguf_get_key(gguf, i))) {
            continue;
        }

        const bool      is_array = gguf_get_kv_type(gguf, i) == GGUF_TYPE_ARRAY;
        const gguf_type type     = is_array ? gguf_get_arr_type(gguf, i) : gguf_get_kv_type(gguf, i);
        const size_t    n        = is_array ? gguf_get_arr_n(gguf, i) : 1;

        hasher h;

        h << gguf_get_key(gguf, i) << gguf_type_name(type);

        for (size_t j = 0; j < n && type == GGUF_TYPE_STRING; ++j) {
            h << (is_array ? gguf_get_arr_str(gguf, i, j) : gguf_get_val_str(gguf, i));
        }

        if (type != GGUF_TYPE_STRING && n > 0) {
            // the names end in their bits, but for that of bool
            const size_t size = std::max(1, atoi(gguf_type_name(type) + 1) / 8);

            h.add(is_array ? gguf_get_arr_data(gguf, i) : gguf_get_val_data(gguf, i), n * size);
        }

        res += h;
    }

    return res;
}

std::string get_value(const llama_model_kv_override & kv) {
    switch (kv.tag) {
        case LLAMA_KV_OVERRIDE_TYPE_INT:   return format("int %" PRId64, kv.val_i64);
        case LLAMA_KV_OVERRIDE_TYPE_FLOAT: return format("float %.17g", kv.val_f64);
        case LLAMA_KV_OVERRIDE_TYPE_BOOL:  return format("bool %d", kv.val_bool);
        case LLAMA_KV_OVERRIDE_TYPE_STR:   return format("str %s", kv.val_str);
    }

    return "";
}

std::string get_shape(const ggml_tensor * t) {
    return format("%d %" PRId64 " %" PRId64 " %" PRId64 " %" PRId64, t->type, t->ne[0], t->ne[1], t->ne[2], t->ne[3]);
}

struct status {
    // this stays when the file is renamed, or loses its name to another
    std::string stamp;

    // nanoseconds; no program can set it back
    int64_t t_change = 0;

    explicit status(const struct stat & st) {
#if defined(_WIN32)
        const timespec modified = { st.st_mtime, 0 }, changed = {};
#elif defined(__APPLE__)
        const timespec modified = st.st_mtimespec, changed = st.st_ctimespec;
#else
        const timespec modified = st.st_mtim, changed = st.st_ctim;
#endif
        for (const uint64_t n :
             std::initializer_list<uint64_t>{ (uint64_t) st.st_dev, st.st_ino, (uint64_t) st.st_size,
                                              (uint64_t) modified.tv_sec, (uint64_t) modified.tv_nsec }) {
            stamp += std::to_string(n) + " ";
        }

        t_change = changed.tv_sec * INT64_C(1000000000) + changed.tv_nsec;
    }
};

// a memo is a file with a sum, and a checksum of that and its name
std::string get_memo_text(const std::string & name, const sum & value) {
    return value.hex() + " " + hex_of(name + value.hex());
}

bool recall(const llama_identity::dirs & dirs, const std::string & name, sum & res) {
    return std::any_of(dirs.begin(), dirs.end(), [&](const auto & dir) {
        char text[80] = "";

        std::ifstream(dir / name).getline(text, sizeof(text));

        return sscanf(text, "%16" SCNx64 "%16" SCNx64, &res.high, &res.low) == 2 && text == get_memo_text(name, res);
    });
}

void remember(const llama_identity::dirs & dirs, const std::string & name, const sum & value) {
    for (const auto & dir : dirs) {
        std::error_code ec;

        std::filesystem::create_directories(dir, ec);

        if (std::ofstream(dir / name) << get_memo_text(name, value) << std::endl) {
            return;
        }
    }
}

} // namespace

struct llama_identity::file {
    const int fd;

    const std::string stamp = get_status().stamp;

#ifdef _WIN32
    explicit file(const llama_file & other) : fd(_dup(other.file_id())) {}

    int64_t read(void * dst, size_t size, size_t offs) const {
        return _lseeki64(fd, offs, SEEK_SET) < 0 ? -1 : _read(fd, dst, size);
    }
#else
    explicit file(const llama_file & other) : fd(fcntl(other.file_id(), F_DUPFD_CLOEXEC, 0)) {}

    int64_t read(void * dst, size_t size, size_t offs) const { return pread(fd, dst, size, offs); }
#endif

    ~file() { close(fd); }

    status get_status() const {
        struct stat st = {};

        fstat(fd, &st);

        return status(st);
    }

    // whether any write from now on gives the file another change time
    bool keeps_time(const status & cur) const {
#ifdef __linux__
        // a write through a mapping can leave the times of these as they are
        if (struct statfs fs; fstatfs(fd, &fs) != 0 || fs.f_type == TMPFS_MAGIC || fs.f_type == RAMFS_MAGIC) {
            return false;
        }
#endif
        using namespace std::chrono;

        const auto tick = cur.t_change % 1000000000 == 0 ? milliseconds(2000) : milliseconds(20);

        // images and package stores give all of their files one early time
        return nanoseconds(cur.t_change) > hours(24 * 365 * 20) &&
               nanoseconds(cur.t_change) + tick < system_clock::now().time_since_epoch();
    }
};

llama_identity::llama_identity(const llama_model_loader & ml) {
    for (const auto & cur : ml.files) {
        files.push_back(std::make_unique<file>(*cur));
    }

    for (const auto & [name, w] : ml.weights_map) {
        tensors.push_back({ name, get_shape(w.tensor), w.idx, w.offs, ggml_nbytes(w.tensor) });
    }

    sum keys = sum_keys(ml.metadata);

    for (const auto & [key, kv] : ml.kv_overrides) {
        if (!is_harmless(key)) {
            keys += hasher() << key << "override" << get_value(kv);
        }
    }

    header        = keys.hex();
    times_checked = get_times();
}

llama_identity::llama_identity(const std::string & path) {
    files.push_back(std::make_unique<file>(llama_file(path.c_str(), "rb")));

    ggml_context * meta = nullptr;

    const gguf_context_ptr gguf(gguf_init_from_file(path.c_str(), { /*.no_alloc =*/true, &meta }));
    const ggml_context_ptr owner(meta);

    if (!gguf) {
        throw std::runtime_error("failed to read " + path);
    }

    for (int64_t i = 0; i < gguf_get_n_tensors(gguf.get()); ++i) {
        const ggml_tensor * t = ggml_get_tensor(meta, gguf_get_tensor_name(gguf.get(), i));

        tensors.push_back({ t->name, get_shape(t), 0,
                            gguf_get_data_offset(gguf.get()) + gguf_get_tensor_offset(gguf.get(), i), ggml_nbytes(t) });
    }

    header        = sum_keys(gguf.get()).hex();
    times_checked = get_times();
}

llama_identity::~llama_identity() {
    is_cancelled = true;

    // the last owner of a future waits for its thread, which a forked process does not have
    if (pid != getpid() && result.valid()) {
        new auto(std::move(result));
    }
}

std::shared_ptr<llama_identity> llama_identity::of(const llama_model * model) {
    return model->identity;
}

std::string llama_identity::get_settings(const llama_context * ctx) {
    const auto & model = ctx->get_model();
    const auto & cp    = ctx->get_cparams();

    const char * no_rot = getenv("LLAMA_ATTN_ROT_DISABLE");

    // LongRoPE has other factors in a context that is longer than the original one
    const bool is_long = !model.layers.empty() && model.layers[0].rope_long &&
                         model.get_rope_factors(cp, 0) == model.layers[0].rope_long;

    return format("%a %a %u %a %a %a %a %d %d %d", cp.rope_freq_base, cp.rope_freq_scale, cp.n_ctx_orig_yarn,
                  cp.yarn_ext_factor, cp.yarn_attn_factor, cp.yarn_beta_fast, cp.yarn_beta_slow, is_long,
                  cp.causal_attn, model.attn_rot && !(no_rot && atoi(no_rot)));
}

std::string llama_identity::get_stamp(const std::string & path) {
    struct stat st = {};

    stat(path.c_str(), &st);

    return status(st).stamp;
}

void llama_identity::read(const tensor & t, size_t offs, size_t size,
                          const std::function<void(const void *, size_t)> & on_block) const {
    // a file that was opened for direct I/O gives only whole pages
    struct alignas(4096) page {
        char data[4096];
    };

    constexpr size_t n_pages = 64;

    const std::unique_ptr<page[]> pages(new page[n_pages + 1]);

    for (size_t i = t.offs + offs, end = i + size; i < end; i += n_pages * sizeof(page)) {
        const size_t n_skip = i % sizeof(page);
        const size_t n      = std::min(end - i, n_pages * sizeof(page));

        if (is_cancelled ||
            files[t.file]->read(pages.get(), GGML_PAD(n_skip + n, sizeof(page)), i - n_skip) < (int64_t) (n_skip + n)) {
            throw std::runtime_error("failed to read the model");
        }

        on_block((const char *) pages.get() + n_skip, n);
    }
}

uint64_t llama_identity::get_times() const {
    hasher h;

    for (const auto & cur : files) {
        const status now = cur->get_status();

        h << now.stamp << std::to_string(now.t_change);
    }

    return h.get().low64 | 1;
}

std::string llama_identity::compute() const try {
    // a smaller file is hashed in a few milliseconds, and leaves no memo behind
    constexpr size_t size_memo = 16 * 1024 * 1024;

    sum weights;

    for (size_t i = 0; i < files.size(); ++i) {
        const status before = files[i]->get_status();

        std::vector<const tensor *> own;

        std::string table;
        size_t      size = 0;

        for (const auto & t : tensors) {
            if (t.file == i) {
                own.push_back(&t);
                table += format(" %s %s %zu", t.name.c_str(), t.shape.c_str(), t.offs);
                size += t.size;
            }
        }

        const bool        has_memo = size >= size_memo && files[i]->keeps_time(before);
        const std::string name     = hex_of(before.stamp + std::to_string(before.t_change) + table + header) + ".v1";

        sum cur;

        if (!has_memo || !recall(memos, name, cur)) {
            cur = {};

            std::sort(own.begin(), own.end(), [](const tensor * a, const tensor * b) { return a->offs < b->offs; });

            for (const tensor * t : own) {
                hasher h;

                h << t->name << t->shape;

                read(*t, 0, t->size, [&](const void * data, size_t n) { h.add(data, n); });

                cur += h;
            }

            if (has_memo && files[i]->get_status().t_change == before.t_change) {
                remember(memos, name, cur);
            }
        }

        weights += cur;
    }

    return hex_of(header + weights.hex());
} catch (const std::exception &) {
    return "";
}

std::string llama_identity::compute_as_loaded() const {
    const std::string res = compute();

    return std::all_of(files.begin(), files.end(),
                       [](const auto & cur) { return cur->get_status().stamp == cur->stamp; })
               ? res
               : "";
}

void llama_identity::start(const dirs & memos_) {
    if (result.valid()) {
        return;
    }

    memos = memos_;
    pid   = getpid();

    result = std::async(std::launch::async, [this] {
#ifdef __linux__
        // here this is the priority of one thread
        setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + 10);
#endif
        return compute_as_loaded();
    });
}

bool llama_identity::wait_until(std::chrono::steady_clock::time_point deadline) const {
    return result.valid() && result.wait_until(deadline) == std::future_status::ready;
}

std::string llama_identity::get() const {
    const std::string res = pid == getpid() || wait_until({}) ? result.get() : compute_as_loaded();

    // a rename or a new permission changes the times too, so only the bytes can tell
    if (uint64_t checked = times_checked, now = get_times(); checked != 0 && checked != now) {
        if (compute() == res) {
            times_checked.compare_exchange_strong(checked, now);
        } else {
            times_checked = 0;
        }
    }

    return times_checked != 0 ? res : "";
}

void llama_model_identify(const llama_model * model, const char * dir) {
    if (model->identity) {
        model->identity->start(dir ? llama_identity::dirs{ std::filesystem::u8path(dir) } : llama_identity::dirs());
    }
}

bool llama_model_get_identity(const llama_model * model, char * identity) {
    const std::string res = model->identity ? model->identity->get() : "";

    strcpy(identity, res.c_str());

    return !res.empty();
}
