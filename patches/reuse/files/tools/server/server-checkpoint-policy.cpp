#include "server-checkpoint-policy.h"

#include <algorithm>
#include <cmath>
#include <tuple>

// decoding fewer tokens than this again is cheaper than ending a batch and copying a state
static constexpr int32_t n_gap_min = 4;

// far from the end of a prompt, rungs are this fraction of the remaining tokens apart
static constexpr int32_t n_rungs_ahead = 16;

static constexpr size_t n_pins_max = 16;

// a pin outweighs all chance, except that so few of its tokens must not cost a long prompt a rung that saves thousands
static constexpr int32_t n_pin_near = 8;
static constexpr double  pin_weight = 128.0;

// the newest checkpoints that are not spare, those of the last request, outlast all others
static constexpr size_t n_plain_kept = 4;

template <typename F> static size_t cheapest(size_t n, const F & cost) {
    size_t res = 0;

    for (size_t i = 1; i < n; ++i) {
        if (cost(i) < cost(res)) {
            res = i;
        }
    }

    return res;
}

std::vector<int32_t> server_checkpoint_stops(const std::vector<int32_t> & plain, const std::vector<int32_t> & pins,
                                             int32_t n_last, int32_t n_start, int32_t n_prompt, int32_t interval) {
    std::set<int32_t> points(plain.begin(), plain.end());

    points.insert(pins.begin(), pins.end());

    std::vector<int32_t> res;

    const auto add = [&](int64_t n, int32_t gap_min) {
        if (n - n_last >= gap_min) {
            res.push_back(n_last = n);
        }
    };

    for (const int32_t point : points) {
        if (point < n_start || point > n_prompt) {
            continue;
        }

        while (interval > 0) {
            const int64_t gap = std::max<int64_t>(
                n_gap_min, (int64_t) interval * std::max(1, (n_prompt - n_last) / n_rungs_ahead / interval));
            const int64_t rung = std::max<int64_t>(n_start, n_last + gap);

            if (rung + interval / 4 >= point) {
                break;
            }

            add(rung, n_gap_min);
        }

        add(point, std::count(plain.begin(), plain.end(), point) > 0 ? 1 : n_gap_min);
    }

    return res;
}

std::vector<int32_t> server_checkpoint_pins(std::vector<int32_t> pins, const std::vector<int32_t> & pins_new) {
    pins.insert(pins.end(), pins_new.begin(), pins_new.end());

    std::sort(pins.begin(), pins.end());

    pins.erase(std::unique(pins.begin(), pins.end()), pins.end());
    pins.erase(pins.begin(), std::upper_bound(pins.begin(), pins.end(), 0));

    const auto cost = [&](size_t i) {
        const bool is_new = std::find(pins_new.begin(), pins_new.end(), pins[i]) != pins_new.end();

        return is_new + (double) (pins[i] - (i > 0 ? pins[i - 1] : 0)) / pins[i];
    };

    while (pins.size() > n_pins_max) {
        pins.erase(pins.begin() + cheapest(pins.size(), cost));
    }

    return pins;
}

int32_t server_checkpoint_next_junction(const std::vector<int32_t> & old, const std::vector<int32_t> & cur,
                                        int32_t n_junction) {
    const auto   end     = std::upper_bound(old.begin(), old.end(), n_junction);
    const size_t n_after = old.end() - end;

    // the checkpoint at the end of a prompt serves one that parts just before it
    if (n_after == 0 || n_after >= cur.size() || n_junction + n_pin_near >= old.back() || cur.back() <= old.back()) {
        return 0;
    }

    const int32_t n_head = n_junction - end[-1];
    const int32_t n_tail = *end - n_junction;

    const auto next = cur.end() - n_after;

    // a note is a message, or stands at the start or the end of one
    return n_head <= n_tail ? next[-1] : std::max(next[-1], *next - n_tail - n_pin_near);
}

static int64_t count_pins(const std::vector<int32_t> & pins, int64_t begin, int64_t end) {
    return std::count_if(pins.begin(), pins.end(), [&](int32_t pin) { return begin <= pin && pin < end; });
}

size_t server_checkpoint_victim(const std::vector<int32_t> & checkpoints, const std::vector<int32_t> & pins,
                                int32_t n_tokens, const std::set<int32_t> & among) {
    // the chance that the next prompt parts before n: it is as likely to do so anywhere as to favour the end
    const auto chance = [&](int64_t n) {
        const double n_all = (double) n_tokens + 1 + n_gap_min;

        return n / n_all + std::log(n_all / (n_all - n)) / std::log(n_all / n_gap_min);
    };

    // first the tokens that the pins would lose beyond a few, then those few and what any prompt is expected to lose
    const auto cost = [&](size_t i) {
        const int64_t cur  = std::min(checkpoints[i], n_tokens);
        const int64_t prev = i > 0 ? checkpoints[i - 1] : 0;
        const int64_t next =
            i + 1 < checkpoints.size() ? std::min(checkpoints[i + 1], n_tokens) : (int64_t) n_tokens + 1;

        const int64_t n_far = count_pins(pins, std::max(cur, prev + n_pin_near + 1), next);

        return std::make_tuple(among.count(checkpoints[i]) == 0, n_far * (cur - prev),
                               (pin_weight * count_pins(pins, cur, next) + chance(next) - chance(cur)) * (cur - prev));
    };

    return cheapest(checkpoints.size(), cost);
}

std::vector<int32_t> server_checkpoint_thin(std::vector<int32_t> checkpoints, const std::vector<int32_t> & pins,
                                            const std::set<int32_t> & spare, int32_t n_tokens, size_t n_max,
                                            int32_t n_apart) {
    while (true) {
        std::set<int32_t> among;

        // its memory then serves the next one, which would otherwise have to fault in its own
        for (size_t i = 0; i + 2 < checkpoints.size(); ++i) {
            if (spare.count(checkpoints[i]) && count_pins(pins, checkpoints[i], checkpoints[i + 1]) == 0 &&
                checkpoints[i + 1] - (i > 0 ? checkpoints[i - 1] : 0) <= n_apart) {
                among.insert(checkpoints[i]);
            }
        }

        if (!among.empty()) {
            checkpoints.erase(checkpoints.begin() + server_checkpoint_victim(checkpoints, pins, n_tokens, among));
            continue;
        }

        size_t n_plain = 0;

        for (auto it = checkpoints.rbegin(); it != checkpoints.rend(); ++it) {
            if (spare.count(*it) || ++n_plain > std::min(n_plain_kept, n_max)) {
                among.insert(*it);
            }
        }

        const bool has_excess = n_apart > 0 && checkpoints.size() > 2 * n_plain + 1;

        if (!has_excess && checkpoints.size() <= n_max) {
            return checkpoints;
        }

        // among so many, the newest is worth its place
        if (among.size() > 1) {
            among.erase(checkpoints.back());
        }

        checkpoints.erase(checkpoints.begin() +
                          server_checkpoint_victim(checkpoints, pins, n_tokens, has_excess ? spare : among));
    }
}
