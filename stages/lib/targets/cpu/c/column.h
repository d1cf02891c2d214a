// The product of quantised weights with a single column of activations, which is most of a decode step.
// Memory gives rows fastest when they are read from start to end, in four streams that lie far apart. So a
// panel is multiplied together with its twin, which lies half a side further on. Each of their four sides is
// a stream, and gives one row at a time.
#pragma once

#include "panel.h"

enum { TWINS = STREAMS / SIDES };

// What turns a group's dots into floats: the fields of its ByteGroup, and the number of its block.
typedef struct {
    float scale, start;
    uint32_t block;
} Factors;

// The activations that a vector of each row meets, or two vectors if a group fills those.
typedef struct {
    Ints words[2];
    Ints starts;  // What the dots of each quad still lack.
    Factors groups[QUADS];
} Slice;

// Says whether a matrix suits these loops, which keep a whole row's activations and scales on the stack.
bool takes_single_columns(const Tiling *tiling);

int64_t slice_count(const Tiling *tiling);
void slice_column(const Tiling *tiling, int64_t column, Slice *slices);

// Asks for the start of the streams, which `multiply_twins` takes to be on its way.
void start_streams(const Tiling *tiling, const Panel twins[TWINS]);

// Gives the same sums as the tiles would, to the last bit. All of the panels' rows must exist.
void multiply_twins(const Tiling *tiling, const Panel twins[TWINS], const Slice *slices,
                    Floats sums[TWINS][SIDES]);
