#include "server-disk-tree.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

namespace fs = std::filesystem;

using namespace std::chrono_literals;

server_disk_tree::server_disk_tree(const fs::path & dir, time now) {
    std::error_code ec;

    std::set<time> future;

    for (fs::recursive_directory_iterator it(dir, fs::directory_options::skip_permission_denied, ec), end;
         !ec && it != end; it.increment(ec)) {
        std::error_code ec_file;

        const auto n_named = server_disk_file::parse_name(it->path());

        if (!n_named || it.depth() != 1 || it->is_symlink(ec_file)) {
            continue;
        }

        const entry cur = { it->path(), it->last_write_time(ec_file), in_blocks(it->file_size(ec_file)), *n_named };

        if (ec_file || (cur.is_partial() && cur.used < time::clock::now() - 10min && fs::remove(cur.path, ec_file))) {
            continue;
        }

        if (cur.used > time::clock::now() + 2s) {
            future.insert(cur.used);
        }

        entries.push_back(cur);
    }

    // the clock has been set back. their order stays
    std::map<time, time> dates;

    for (auto it = future.rbegin(); it != future.rend(); ++it) {
        dates[*it] = now -= 1ms;
    }

    for (auto & cur : entries) {
        if (dates.count(cur.used)) {
            fs::last_write_time(cur.path, cur.used = dates[cur.used], ec);
        }
    }
}

uint64_t server_disk_tree::get_size() const {
    return std::accumulate(entries.begin(), entries.end(), uint64_t(0),
                           [](uint64_t sum, const entry & cur) { return sum + cur.size; });
}

void server_disk_tree::link() {
    for (auto & cur : entries) {
        if (!cur.head && !cur.is_partial()) {
            cur.head = server_disk_file::peek(cur.path);
        }
    }

    const auto get_place = [](const entry & cur) {
        return std::pair(cur.head && cur.is_state() ? cur.head->n_end : cur.n_named, cur.is_state());
    };

    std::sort(entries.begin(), entries.end(),
              [&](const entry & a, const entry & b) { return get_place(a) < get_place(b); });

    std::map<uint64_t, entry *> cells;

    for (auto & cur : entries) {
        if (cur.head && cells.count(cur.head->parent)) {
            cur.parent = cells[cur.head->parent];
        }

        if (cur.head && !cur.is_state() && (cur.parent || cur.n_named == 1)) {
            cells[cur.head->get_id()] = &cur;
        }
    }
}

// the cells of a file take this much for each token
static double get_size_cell(const server_disk_file::header & head) {
    return sizeof(int64_t) + (double) (head.sizes[0] + head.sizes[1]) / std::max(1, head.n_end - head.n_first);
}

std::vector<const server_disk_tree::entry *> server_disk_tree::rank(uint64_t limit) {
    link();

    // a search finds no other file, and never will
    const auto is_reachable = [](const entry & cur) {
        return cur.head && (cur.parent || (cur.n_named == 1 && !cur.is_state()));
    };

    struct request {
        uint64_t size = 0;
        double   age  = 0.0;

        const entry * first = nullptr; // of its cells
        const entry * last  = nullptr;
        const entry * state = nullptr; // its last
    };

    std::map<time, request, std::greater<time>> requests;

    for (const auto & cur : entries) {
        if (is_reachable(cur)) {
            auto & req = requests[cur.used];

            req.size += cur.size;
            req.first = req.first || cur.is_state() ? req.first : &cur;

            (cur.is_state() ? req.state : req.last) = &cur;
        }
    }

    // the least recent is worth a fifth of the most recent, and half as much again after a day
    uint64_t size_newer = 0;

    for (auto & [used, req] : requests) {
        const double n_days = std::chrono::duration<double>(requests.begin()->first - used) / 24h;

        req.age = (0.25 + (double) size_newer / limit) * (1.0 + n_days);
        size_newer += req.size;
    }

    for (auto it = entries.rbegin(); it != entries.rend(); ++it) {
        auto & cur = *it;

        if (!is_reachable(cur)) {
            cur.worth = cur.is_partial() ? INFINITY : 0.0;
            continue;
        }

        const auto & req = requests[cur.used];

        // tokens for each byte, if a state and the cells before it save n of them
        const auto get_yield = [](const entry & cells, uint64_t size_state, int32_t n) {
            return 1.0 / (get_size_cell(*cells.head) + (double) size_state / std::max(1, n));
        };

        double yield = cur.is_state() ? get_yield(*cur.parent, cur.size, cur.head->n_gain) : 0.0;

        // a prompt that is being decoded counts as it will be
        if (req.last && (!cur.is_state() || &cur == req.state)) {
            const auto & last = *req.last->head;

            yield = std::max(yield, get_yield(*req.first, last.size_state,
                                              std::max(last.n_end, last.n_prompt) - req.first->n_named + 1));
        }

        cur.worth = std::max(cur.worth, yield * (1.0 + cur.head->size_model) / req.age);

        if (cur.parent) {
            cur.parent->worth = std::max(cur.parent->worth, cur.worth);
        }
    }

    std::vector<const entry *> res;

    std::transform(entries.rbegin(), entries.rend(), std::back_inserter(res), [](const entry & cur) { return &cur; });
    std::stable_sort(res.begin(), res.end(), [](const entry * a, const entry * b) { return a->worth < b->worth; });

    return res;
}

server_disk_tree::conversation server_disk_tree::find_conversation(const std::vector<server_disk_file> & path,
                                                                   int32_t                               n_own) {
    link();

    // a template ends a prompt with a few tokens that the next turn may drop
    constexpr int32_t n_slack = 8;

    std::map<uint64_t, int32_t> on_path;

    for (const auto & file : path) {
        on_path[file.head.get_id()] = file.n_common;
    }

    // for each file after the path's first, how many tokens its text shares with the prompt
    std::map<const entry *, int32_t> forks;

    for (const auto & cur : entries) {
        if (cur.head && !cur.is_state() && on_path.count(cur.head->get_id())) {
            forks[&cur] = on_path[cur.head->get_id()];
        } else if (forks.count(cur.parent)) {
            forks[&cur] = std::min(forks[cur.parent], cur.is_state() ? cur.head->n_end : cur.n_named - 1);
        }
    }

    conversation res;

    std::set<const entry *> needed;

    // a branch is of another conversation if its prompt goes on after the fork, and not only a reply
    for (auto it = entries.rbegin(); it != entries.rend(); ++it) {
        const auto fork = forks.find(&*it);

        if (fork == forks.end()) {
            continue;
        }

        const bool is_foreign = fork->second < std::min({ n_own, it->head->n_end, it->head->n_prompt - n_slack });

        if (is_foreign) {
            res.n_shared = std::max(res.n_shared, fork->second);
        }

        if (is_foreign || needed.count(&*it)) {
            needed.insert(&*it);

            // the path's own cells stay only as far as they are shared
            if (it->parent && (!on_path.count(it->parent->head->get_id()) ||
                               forks[it->parent] < (it->is_state() ? it->head->n_end : it->n_named - 1))) {
                needed.insert(it->parent);
            }
        }
    }

    for (const auto & [cur, n_fork] : forks) {
        if (!needed.count(cur) && cur->head->n_end > std::min(n_fork, res.n_shared)) {
            res.own.push_back(cur);
        }
    }

    return res;
}
