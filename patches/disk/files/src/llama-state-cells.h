#pragma once

#include "llama-ext.h"

struct llama_io_cells {
    virtual ~llama_io_cells() = default;

    llama_pos p0 = 0;
    llama_pos p1 = 0;

    // the rows of each stream of a tensor are counted from this one
    uint32_t row0 = 0;

    // throws if the io is another one
    template <typename T> static llama_io_cells & of(T & io) { return dynamic_cast<llama_io_cells &>(io); }
};
