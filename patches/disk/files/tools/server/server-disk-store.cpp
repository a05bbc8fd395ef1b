#include "server-disk-store.h"

#include <algorithm>
#include <fstream>
#include <random>
#include <regex>
#include <utility>

#ifndef _WIN32
#    include <sys/stat.h>
#    include <unistd.h>
#endif

namespace fs = std::filesystem;

using namespace std::chrono_literals;

static void set_used(const fs::path & path, server_disk_store::time now) {
    std::error_code ec;

    if (const auto used = fs::last_write_time(path, ec);
        used < now || used > server_disk_store::time::clock::now() + 2s) {
        fs::last_write_time(path, now, ec);
    }
}

static fs::path get_tally_path(const fs::path & dir, const std::string & id, uint64_t n) {
    return dir / "servers" / (id + "-" + std::to_string(n) + ".written");
}

// a cleaner of old files may remove these at any time
static void make_folders(const fs::path & dir) {
    for (const auto & path : { dir, dir / "servers" }) {
        fs::create_directories(path);
        fs::permissions(path, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove);
    }
}

// a folder that someone else has put into a shared one, such as /tmp, does not count
static bool can_only_read(const fs::path & dir) {
#ifndef _WIN32
    struct stat own, parent;

    if (stat(dir.parent_path().c_str(), &parent) != 0 || !S_ISDIR(parent.st_mode)) {
        return false;
    }

    const bool is_made = stat(dir.c_str(), &own) == 0;
    const auto nearest = is_made ? dir : dir.parent_path();

    return (!is_made || own.st_uid == geteuid() || own.st_uid == parent.st_uid) &&
           access(nearest.c_str(), R_OK | X_OK) == 0 && access(nearest.c_str(), W_OK) != 0;
#else
    return false;
#endif
}

server_disk_store::server_disk_store(const fs::path & parent, uint64_t limit,
                                     std::function<void(const std::string &)> warn) :
    limit(limit),
    dir(fs::absolute(parent) / folder),
    warn(std::move(warn)),
    id(std::to_string(std::random_device()())) {
    is_read_only = can_only_read(dir);

    if (is_read_only) {
        this->warn("cannot write to " + dir.string() + ", so it is only read");
    } else {
        make_folders(dir);
    }
}

void server_disk_store::drop(const fs::path & path, const char * cause) {
    n_errors++;

    warn("dropping " + path.string() + ": " + cause);

    std::remove(path.string().c_str());
}

bool server_disk_store::open(server_disk_file & file, const server_disk_prompt & prompt) {
    try {
        return file.open(prompt);
    } catch (const std::exception & err) {
        drop(file.path, err.what());
        return false;
    }
}

bool server_disk_store::read(const server_disk_file & file, const server_disk_parts & parts) {
    try {
        file.read(parts);
    } catch (const std::exception & err) {
        drop(file.path, err.what());
        return false;
    }

    n_read += file.size();

    return true;
}

server_disk_store::chain server_disk_store::find_cells(const server_disk_prompt & prompt, int32_t n_from) {
    chain res = { {}, n_from };

    for (const bool is_known = !prompt.get_key().empty(); is_known && res.n_tokens < prompt.size();) {
        server_disk_file file(dir, prompt, SERVER_DISK_CELLS, res.n_tokens + 1);

        if (!open(file, prompt)) {
            break;
        }

        res.n_tokens = file.n_common;
        res.files.push_back(std::move(file));
    }

    return res;
}

std::optional<server_disk_file> server_disk_store::find_state(const server_disk_prompt & prompt, int32_t n_min,
                                                              int32_t n_max, int32_t n_reach) {
    // a name is tried only for a token that will have to be decoded, which takes far longer
    for (int32_t n = n_max; n > std::max(0, n_min - 16); --n) {
        server_disk_file file(dir, prompt, SERVER_DISK_STATE, n);

        if (open(file, prompt)) {
            file.n_common = std::min(file.n_common, n_max);

            if (file.n_common > n_min && file.head.n_end - file.n_common <= n_reach) {
                return file;
            }
        }
    }

    return std::nullopt;
}

void server_disk_store::touch(const server_disk_file & file, time now) {
    set_used(file.path, now);
}

int32_t server_disk_store::touch(const server_disk_prompt & prompt, time now) {
    const chain found = find_cells(prompt, 0);

    for (const auto & file : found.files) {
        set_used(file.path, now);
    }

    return found.n_tokens;
}

void server_disk_store::write(const server_disk_prompt & prompt, server_disk_kind kind, server_disk_file::header head,
                              const server_disk_parts & parts, time now) {
    const bool is_cells = kind == SERVER_DISK_CELLS;

    if (prompt.get_key().empty()) {
        if (!std::exchange(is_failing, true)) {
            warn("a file of the model has changed since it was loaded, so the cache is not used until a restart");
        }

        return;
    }

    // another slot or server may have written some of it meanwhile
    const chain found = find_cells(prompt, prompt.boundary_before(std::max(0, head.n_first - 1)));

    for (const auto & file : found.files) {
        set_used(file.path, now);
    }

    if (found.n_tokens < head.n_first || (is_cells && found.n_tokens >= head.n_end)) {
        return;
    }

    const int32_t n = is_cells ? found.n_tokens + 1 : head.n_first;

    server_disk_file file(dir, prompt, kind, n);

    if (!is_cells) {
        // a state that need not go back serves a context in any mode, and so replaces one that does
        if (open(file, prompt) && (head.n_end > n || file.head.n_end == n)) {
            set_used(file.path, now);
            return;
        }

        const int32_t n_from = std::max(0, head.n_end - std::max(head.n_gain, 2048));
        const auto    before = find_state(prompt, n_from, head.n_end, 0);
        const int32_t n_gain = head.n_end - (before ? before->n_common : n_from);

        if (before && n_gain < head.n_gain) {
            set_used(before->path, now);
        }

        if (n_gain < std::exchange(head.n_gain, n_gain)) {
            return;
        }
    }

    for (const auto & cells : found.files) {
        head.parent = cells.head.get_id();

        if (cells.n_common >= head.n_end) {
            break;
        }
    }

    head.name = server_disk_file(dir, prompt, kind, n).head.name;

    for (size_t i = 0; i < parts.size(); ++i) {
        head.sizes[i] = parts[i].size;
    }

    file.head = head;

    try {
        make_folders(dir);

        const server_disk_tree::entry added = { file.path, now, server_disk_tree::in_blocks(file.size_on_disk()), n,
                                                head };

        if (!make_room(&added)) {
            return;
        }

        file.write(prompt, parts);

        std::error_code ec;
        fs::last_write_time(file.path, now, ec);

        n_written += file.size_on_disk();

        add_to_tally(added.size);

        // another server may have taken the same room
        trim();

        is_empty   = false;
        is_failing = false;
    } catch (const std::exception & err) {
        n_errors++;

        if (!std::exchange(is_failing, true)) {
            warn("cannot write to " + dir.string() + ": " + err.what());
        }
    }
}

std::vector<server_disk_file> server_disk_store::erase(const server_disk_prompt & prompt, int32_t n_own) {
    server_disk_tree tree(dir, time::clock::now());

    const chain path  = find_cells(prompt, 0);
    const auto  found = tree.find_conversation(path.files, n_own);

    std::vector<server_disk_file> res;

    for (const auto * entry : found.own) {
        const auto shared = std::find_if(path.files.begin(), path.files.end(),
                                         [&](const auto & file) { return file.path == entry->path; });

        try {
            if (shared == path.files.end() || entry->n_named > found.n_shared) {
                fs::remove(entry->path);
            } else {
                res.emplace_back(*shared).shorten(prompt, std::min(shared->n_common, found.n_shared));
            }
        } catch (const std::exception & err) {
            drop(entry->path, err.what());
        }
    }

    tally_listed.reset();
    trim();

    return res;
}

server_disk_store::tally server_disk_store::read_tally() const {
    // never destroyed, since the writer may outlive main()
    static const auto & pattern = *new std::regex("([0-9]{1,10})-([0-9]{1,19})\\.written");

    tally res;

    std::error_code ec;

    for (fs::directory_iterator it(dir / "servers", ec), end; !ec && it != end; it.increment(ec)) {
        const std::string name = it->path().filename().string();

        if (std::smatch match; std::regex_match(name, match, pattern)) {
            res[match[1]] = std::stoull(match[2]);
        }
    }

    return res;
}

void server_disk_store::add_to_tally(uint64_t n) {
    const fs::path prev = get_tally_path(dir, id, n_tallied);
    const fs::path next = get_tally_path(dir, id, n_tallied += n);

    if (!fs::exists(prev)) {
        std::ofstream ofs(prev);

        fs::permissions(prev, fs::perms::owner_read | fs::perms::owner_write);
    }

    fs::rename(prev, next);

    set_used(next, time::clock::now());
}

bool server_disk_store::make_room(const server_disk_tree::entry * added) {
    const tally    tally_now = read_tally();
    const uint64_t size_new  = added ? added->size : 0;

    std::error_code ec;

    // some of a nearly full disk is left to others. what they take only stops the cache from growing, and then from writing
    const auto     space     = fs::space(dir, ec);
    const uint64_t size_left = std::min<uint64_t>(space.capacity / 20, 1 << 30);
    const uint64_t size_free = ec || space.capacity == 0 ? limit : space.available;

    if (added && size_free < size_left / 2) {
        throw std::runtime_error("the disk is full");
    }

    const auto get_limit = [&](uint64_t size_used) {
        return std::min(limit, size_used + std::max(size_free, size_left) - size_left);
    };

    // a tally that is gone may have grown first
    if (tally_listed && std::all_of(tally_listed->begin(), tally_listed->end(),
                                    [&](const auto & entry) { return tally_now.count(entry.first); })) {
        uint64_t size_most = size_listed;

        for (const auto & [server, n_bytes] : tally_now) {
            size_most += n_bytes - std::min(n_bytes, tally_listed->count(server) ? tally_listed->at(server) : 0);
        }

        size = size_most;

        if (size_most + size_new <= get_limit(size_most)) {
            return true;
        }
    }

    const auto t_start = std::chrono::steady_clock::now();

    if (added && t_start < t_full) {
        return false;
    }

    server_disk_tree tree(dir, added ? added->used : time::clock::now());

    tally_listed = tally_now;
    size_listed  = tree.get_size();
    is_empty     = size_listed == 0;

    const uint64_t size_max = get_limit(size_listed);

    bool fits = size_listed + size_new <= size_max;

    // what the same request has stored before it
    uint64_t size_own = size_new;

    if (!fits) {
        if (added) {
            tree.entries.push_back(*added);
        }

        std::vector<const server_disk_tree::entry *> removed;

        uint64_t size_kept = size_listed + size_new;

        // a tenth is freed at once, so that the folder is seldom listed. on a full disk, others would take that
        for (const auto * entry : tree.rank(limit)) {
            if (size_kept <= size_max - (size_max == limit ? limit / 10 : 0) || entry->is_partial() ||
                (added && entry->path == added->path)) {
                break;
            }

            removed.push_back(entry);
            size_kept -= entry->size;
        }

        fits = size_kept <= size_max;

        for (const auto * entry : removed) {
            if ((fits || !added) && !is_read_only) {
                fs::remove(entry->path, ec);

                size_listed -= ec ? 0 : entry->size;
            }
        }

        for (const auto & entry : tree.entries) {
            size_own += added && entry.used == added->used && entry.path != added->path ? entry.size : 0;
        }
    }

    for (const auto & [server, n_bytes] : tally_now) {
        if (fs::last_write_time(get_tally_path(dir, server, n_bytes), ec) < time::clock::now() - 24h && !ec) {
            fs::remove(get_tally_path(dir, server, n_bytes), ec);
        }
    }

    size = size_listed;

    if (const auto t_listing = std::chrono::steady_clock::now() - t_start; !fits && t_listing > 500ms) {
        t_full = t_start + 10 * t_listing;
    }

    if (added && !fits && size_own > size_max) {
        throw std::runtime_error("the prompt is larger than --cache-disk-size, or than the free space");
    }

    return size_listed + size_new <= size_max;
}
