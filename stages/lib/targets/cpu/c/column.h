// The product of a panel with a single column of activations, which is most of what a decode step does.
#pragma once

#include "panel.h"

enum { MOST_BLOCKS = 512 };  // A row's scales are unpacked all at once, on the stack.

// Says whether a panel suits `multiply_column`.
INLINE bool is_single_column(const Tiling *tiling, const Panel *panel) {
    if (panel->run->end != panel->run->first + 1 || !can_read_as_it_lies(tiling, panel)) return false;
    if (tiling->activations.product.matrix.bits == 32) return tiling->row_bytes % sizeof(FloatGroup) == 0;
    return tiling->activations.terms == 1 && tiling->blocks <= MOST_BLOCKS;
}

// Gives the same sums as the tiles would, to the last bit. Meanwhile it asks for all that lies ahead.
void multiply_column(const Tiling *tiling, const Panel *panel, const Ahead *ahead, Floats sums[SIDES]);
