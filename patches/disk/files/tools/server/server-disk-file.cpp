#include "server-disk-file.h"

#include "hash/hash.h"

#define XXH_INLINE_ALL
#include "hash/xxhash/xxhash.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <random>
#include <stdexcept>

namespace fs = std::filesystem;

static constexpr int32_t n_hashed = 32; // symbols in a link of the chain
static constexpr size_t  n_digits = 32; // of a hash, in a name

static_assert(sizeof(server_disk_file::header) == 120, "the header has no padding");

static server_disk_hash hash_on(const server_disk_hash & prev, const int64_t * symbols, int32_t n) {
    std::string text(prev.begin(), prev.end());

    text.append((const char *) symbols, n * sizeof(int64_t));

    return hash_sha256(text.data(), text.size());
}

server_disk_hash server_disk_prompt::hash(int32_t n) const {
    std::call_once(is_hashed, [&] {
        const std::string key = get_key();

        chain.push_back(hash_sha256(key.data(), key.size()));

        for (int32_t i = 0; i + n_hashed <= size(); i += n_hashed) {
            chain.push_back(hash_on(chain.back(), symbols.data() + i, n_hashed));
        }
    });

    return hash_on(chain.at(n / n_hashed), symbols.data() + n / n_hashed * n_hashed, n % n_hashed);
}

int32_t server_disk_prompt::boundary_after(int32_t n) const {
    for (n = (n / n_boundary + 1) * n_boundary; !can_cut(n); ++n) {
    }

    return n;
}

int32_t server_disk_prompt::boundary_before(int32_t n) const {
    for (int32_t i = n / n_boundary; i > 0; --i) {
        if (const int32_t res = boundary_after((i - 1) * n_boundary); res <= n) {
            return res;
        }
    }

    return 0;
}

server_disk_file::server_disk_file(const fs::path & dir, const server_disk_prompt & prompt, server_disk_kind kind,
                                   int32_t n) :
    kind(kind), n_named(n) {
    head.name = prompt.hash(n);
    head.name[0] ^= kind;

    std::string name;

    for (size_t i = 0; i < n_digits; ++i) {
        name += "0123456789abcdef"[head.name[i / 2] >> (i % 2 ? 0 : 4) & 15];
    }

    path =
        dir / name.substr(0, 2) / (name + "-" + std::to_string(n) + (kind == SERVER_DISK_CELLS ? ".cells" : ".state"));
}

std::optional<int32_t> server_disk_file::parse_name(const fs::path & path) {
    const std::string stem = path.stem().string();
    const std::string ext  = path.extension().string();

    const bool is_ours = (ext == ".cells" || ext == ".state" || ext == ".partial") && stem.size() > n_digits + 1 &&
                         stem.size() <= n_digits + 10 && stem.find_first_not_of("0123456789abcdef") == n_digits &&
                         stem[n_digits] == '-' && stem.find_first_not_of("0123456789", n_digits + 1) == stem.npos &&
                         path.parent_path().filename() == stem.substr(0, 2);

    return is_ours ? std::optional(std::stoi(stem.substr(n_digits + 1))) : std::nullopt;
}

uint64_t server_disk_file::header::get_id() const {
    uint64_t res;

    memcpy(&res, name.data(), sizeof(res));

    return res;
}

std::optional<server_disk_file::header> server_disk_file::peek(const fs::path & path) {
    header res;

    std::ifstream ifs(path, std::ios::binary);

    const bool is_ours = ifs.read((char *) &res, sizeof(res)) &&
                         memcmp(res.magic, header().magic, sizeof(res.magic)) == 0 && res.version == header().version;

    return is_ours && 0 <= res.n_first && res.n_first <= res.n_end && res.n_prompt >= 0 ? std::optional(res)
                                                                                        : std::nullopt;
}

static void require(bool ok, const char * fault) {
    if (!ok) {
        throw std::runtime_error(fault);
    }
}

static uint64_t sum_head(const server_disk_file::header & head, const int64_t * symbols) {
    return XXH3_64bits_withSeed(symbols, (head.n_end - head.n_first) * sizeof(int64_t),
                                XXH3_64bits(&head, sizeof(head)));
}

static uint64_t sum_parts(const server_disk_parts & parts) {
    uint64_t res = 0;

    for (const auto & part : parts) {
        res = XXH3_64bits_withSeed(part.data, part.size, res);
    }

    return res;
}

static size_t get_offset(const server_disk_file::header & head) {
    return sizeof(head) + (size_t) (head.n_end - head.n_first + 1) * sizeof(int64_t);
}

bool server_disk_file::open(const server_disk_prompt & prompt) {
    std::error_code ec;
    std::ifstream   ifs;

    if (fs::is_regular_file(fs::symlink_status(path, ec))) {
        ifs.open(path, std::ios::binary | std::ios::ate);
    }

    if (!ifs.is_open()) {
        return false;
    }

    const uint64_t file_size = ifs.tellg();

    header cur;

    require(ifs.seekg(0).read((char *) &cur, sizeof(cur)).good(), "it is cut short");
    require(
        memcmp(cur.magic, head.magic, sizeof(head.magic)) == 0 && cur.version == head.version && cur.name == head.name,
        "it is not what its name says");

    const bool has_name = kind == SERVER_DISK_CELLS ? cur.n_first < n_named && n_named <= cur.n_end
                                                    : cur.n_first == n_named && n_named <= cur.n_end;

    require(has_name && cur.n_first >= 0 && cur.n_end - cur.n_first < 1 << 20 && get_offset(cur) <= file_size,
            "its range is wrong");

    std::vector<int64_t> symbols(cur.n_end - cur.n_first + 1);

    require(ifs.read((char *) symbols.data(), symbols.size() * sizeof(int64_t)) &&
                (uint64_t) symbols.back() == sum_head(cur, symbols.data()),
            "the checksum of its tokens is wrong");

    head = cur;

    require(*std::max_element(head.sizes, head.sizes + 3) <= file_size && size_on_disk() == file_size,
            "its size is wrong");

    n_common =
        std::mismatch(prompt.symbols.begin() + head.n_first, prompt.symbols.end(), symbols.begin(), symbols.end() - 1)
            .first -
        prompt.symbols.begin();

    require(n_common >= n_named && prompt.can_cut(n_common), "it has other tokens");

    return true;
}

void server_disk_file::read(const server_disk_parts & parts) const {
    std::ifstream ifs(path, std::ios::binary);

    ifs.seekg(get_offset(head));

    for (const auto & part : parts) {
        require(ifs.read((char *) part.data, part.size).good(), "it is gone, or cut short");
    }

    require(sum_parts(parts) == head.sum, "its checksum is wrong");
}

size_t server_disk_file::size_on_disk() const {
    return get_offset(head) + size();
}

void server_disk_file::write(const server_disk_prompt & prompt, const server_disk_parts & parts) {
    head.sum = sum_parts(parts);

    const int64_t * symbols = prompt.symbols.data() + head.n_first;
    const uint64_t  sum     = sum_head(head, symbols);

    if (fs::create_directory(path.parent_path())) {
        fs::permissions(path.parent_path(), fs::perms::owner_all);
    }

    // it is not synced: what a power cut leaves of it fails the checksums
    const fs::path partial = path.parent_path() / (path.filename().string().substr(0, n_digits + 1) +
                                                   std::to_string(std::random_device()() % 1000000000) + ".partial");

    try {
        std::ofstream ofs(partial, std::ios::binary);

        fs::permissions(partial, fs::perms::owner_read | fs::perms::owner_write);

        ofs.write((const char *) &head, sizeof(head));
        ofs.write((const char *) symbols, (head.n_end - head.n_first) * sizeof(int64_t));
        ofs.write((const char *) &sum, sizeof(sum));

        for (const auto & part : parts) {
            ofs.write((const char *) part.data, part.size);
        }

        ofs.close();

        if (!ofs) {
            throw std::system_error(errno, std::generic_category());
        }

        fs::rename(partial, path);
    } catch (...) {
        std::remove(partial.string().c_str());
        throw;
    }
}

void server_disk_file::shorten(const server_disk_prompt & prompt, int32_t n_end) {
    std::vector<uint8_t> data(size());

    const server_disk_parts parts = { {
        { data.data(), head.sizes[0] },
        { data.data() + head.sizes[0], head.sizes[1] },
        { data.data() + head.sizes[0] + head.sizes[1], head.sizes[2] },
    } };

    read(parts);

    head.n_end    = n_end;
    head.n_prompt = 0;

    write(prompt, parts);
}
