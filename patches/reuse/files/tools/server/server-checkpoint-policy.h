#pragma once

// where to keep checkpoints of a recurrent state, as pure functions over token counts
//
// A recurrent state can go back only to a checkpoint, or a few tokens before one. When a new prompt parts from a
// cached one, the tokens from the last checkpoint up to that point are decoded again.
//
//     |system|  document                   |question|  reply       |
//     -------P------r------r------r-------PP----r--P--r--r--r--r--r
//
// A pin (P) is a point where prompts have parted or are likely to. Rungs (r) bound the cost of parting anywhere else.
// A checkpoint is spare if a server without this policy would not have it. Only a few of those are kept.

#include <cstddef>
#include <cstdint>
#include <set>
#include <vector>

// the token counts at which to take a checkpoint while a prompt is decoded, in ascending order
// plain: the stops that are not spare
// n_last: the newest checkpoint, 0 if there is none
// n_start, n_prompt: the range of the prompt that is decoded
// interval: the distance of the rungs, 0 for none
std::vector<int32_t> server_checkpoint_stops(const std::vector<int32_t> & plain, const std::vector<int32_t> & pins,
                                             int32_t n_last, int32_t n_start, int32_t n_prompt, int32_t interval);

// the pins that a prompt keeps, in ascending order: the new ones, and the old ones that save the most of their prefix
std::vector<int32_t> server_checkpoint_pins(std::vector<int32_t> pins, const std::vector<int32_t> & pins_new);

// where the next prompt parts from this one, if it does so as far from the end as this one did from the last; or 0
// old, cur: where the messages of the last prompt and of this one start, and where each prompt ends
int32_t server_checkpoint_next_junction(const std::vector<int32_t> & old, const std::vector<int32_t> & cur,
                                        int32_t n_junction);

// the index of the checkpoint whose loss costs least
// checkpoints: their token counts, in ascending order and not empty
// among: the counts to choose from, or all if it has none of them
size_t server_checkpoint_victim(const std::vector<int32_t> & checkpoints, const std::vector<int32_t> & pins,
                                int32_t n_tokens, const std::set<int32_t> & among = {});

// the checkpoints to keep: at most n_max
// n_apart: unless it is 0, at most one more is spare than is not, and a rung goes if its neighbours are no further apart
std::vector<int32_t> server_checkpoint_thin(std::vector<int32_t> checkpoints, const std::vector<int32_t> & pins,
                                            const std::set<int32_t> & spare, int32_t n_tokens, size_t n_max,
                                            int32_t n_apart);
