#include "server-disk-settings.h"

#include "server-slot-notes.h"

#include <fstream>

namespace fs = std::filesystem;

server_disk_settings::values server_disk_settings::get_values() const {
    const std::string origin = get_origin();
    const size_t      n_id   = std::min(origin.find(' '), origin.size());

    values res = flags;

    res["model"]      = origin.substr(0, n_id);
    res["context"]    = origin.substr(n_id);
    res["arithmetic"] = arithmetic;

    return res;
}

void server_disk_settings::write(const fs::path & first) const {
    const values own = get_values();

    std::string text;

    for (const auto & [name, value] : own) {
        text += name + "=" + value + "\n";
    }

    std::error_code ec;

    if (fs::exists(first, ec)) {
        const fs::path path = dir / "settings" / (std::to_string(server_slot_sum::of(text)) + ".v1");

        fs::create_directory(path.parent_path(), ec);
        fs::permissions(path.parent_path(), fs::perms::owner_all, ec);

        std::ofstream(path) << first.lexically_relative(dir).generic_string() << "\n" << text;

        fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write, ec);
    }
}

std::vector<std::string> server_disk_settings::compare() const {
    std::vector<std::string> res;

    std::error_code ec;

    for (fs::directory_iterator it(dir / "settings", ec), end; !ec && it != end; it.increment(ec)) {
        std::error_code ec_file;

        if (it->path().extension() != ".v1" || it->file_size(ec_file) > 4096) {
            continue;
        }

        std::ifstream file(it->path());
        std::string   first;

        if (std::getline(file, first) && !fs::exists(dir / first, ec_file)) {
            fs::remove(it->path(), ec_file);
            continue;
        }

        values other;

        for (std::string name, value; std::getline(file, name, '=') && std::getline(file, value);) {
            other[name] = value;
        }

        values own = get_values();

        if (other.size() != own.size() || other["model"] != own["model"]) {
            continue;
        }

        std::vector<std::string> parts;

        for (const auto & [name, value] : flags) {
            if (other[name] != value) {
                parts.push_back(name + " " + other[name] + " (now " + value + ")");
            }
        }

        // these two follow from the flags as well
        if (parts.empty() && other["context"] != own["context"]) {
            parts.push_back("other RoPE settings or control vectors");
        }

        if (parts.empty() && other["arithmetic"] != own["arithmetic"]) {
            parts.push_back("another build or kind of CPU");
        }

        if (!parts.empty()) {
            res.push_back(string_join(parts, ", "));
        }
    }

    return res;
}
