#pragma once

// a record of the settings under which the folder has prompts of a model. it only explains misses, and never allows a hit

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

struct server_disk_settings {
    using values = std::map<std::string, std::string>;

    // get_origin: the model's identity, a space and the context's settings. it may have to wait
    // flags: the other settings, by the flags that users know
    server_disk_settings(const std::filesystem::path & dir, std::function<std::string()> get_origin, values flags,
                         std::string arithmetic) :
        dir(dir), get_origin(std::move(get_origin)), flags(std::move(flags)), arithmetic(std::move(arithmetic)) {}

    // a prompt starts with this file. the record counts for as long as that stays
    void write(const std::filesystem::path & first) const;

    // what differs, for each of the other settings under which the folder has prompts of this model
    std::vector<std::string> compare() const;

  private:
    const std::filesystem::path dir;

    const std::function<std::string()> get_origin;

    const values      flags;
    const std::string arithmetic;

    values get_values() const;
};
