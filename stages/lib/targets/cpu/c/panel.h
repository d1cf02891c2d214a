// A panel is the 2 * LANES rows of a matrix that are multiplied together. It is transposed slab by slab, so
// that each row has a lane. Its two sides lie far apart, because memory gives two streams faster than one.
#pragma once

#include "activations.h"

enum {
    SIDES = 2,         // A panel has a vector of rows from each half of the matrix.
    SLAB_STEPS = 128,  // A step is the 32 bits that a lane multiplies at once: four bytes, or one float.
    SHORT_SLAB = 32,   // With few tokens, shorter slabs spread the reads of memory more evenly.
    SCALED_GROUPS = SLAB_STEPS / 4,  // The groups whose scales are unpacked together, for one or more slabs.
    TILE_BYTES = LANES * VECTOR_BYTES,  // A vector of each of a side's rows.
    TILE_LINES = TILE_BYTES / CACHE_LINE,
    MOST_COLUMNS = 192,  // The columns of activations that share one unpacking of a panel.
    // Lines that are read once are evicted first, so a panel of longer rows would be gone before its turn.
    LONGEST_ROW_READ_ONCE = 2048,
};

typedef struct {
    Ints weights[SLAB_STEPS][SIDES];
    Floats scales[SCALED_GROUPS][SIDES];
    // (zero point - middle) / middle, to be multiplied by a group's `start`.
    Floats corrections[SCALED_GROUPS][SIDES];
} Slab;

// A group has as many words as a weight has bits. Where those fill two vectors, both are read at a time.
INLINE int vectors_at_a_time(const int bits) { return bits > LANES ? 2 : 1; }

typedef struct {
    const Run *run;
    int64_t first_row;    // Within its own matrix.
    int64_t rows[SIDES];  // The row of the whole stack that each side's first lane has.
} Panel;

typedef struct {
    Activations activations;
    int64_t outputs, half, panels, row_bytes, stack_bytes, blocks, scale_bits, zero_point_bytes;
    int group_steps, block_shift;  // A block has 1 << block_shift groups.
    bool is_read_once;
} Tiling;

// The next panel, which is asked of memory a little at a time while this one is multiplied.
typedef struct {
    const uint8_t *next[SIDES];
    int64_t lines;
} Ahead;

INLINE void look_ahead(Ahead *ahead, const int lines) {
    if (ahead->lines <= 0) return;
    ahead->lines -= lines;
    UNROLLED_FOR (int side = 0; side < SIDES; side++)
        UNROLLED_FOR (int line = 0; line < lines; line++) ahead->next[side] = prefetch(ahead->next[side], 1);
}

// Moves past a tile of each side, which the caller has asked for row by row.
INLINE void pass_tile(Ahead *ahead) {
    if (ahead->lines > 0)
        ahead->next[0] += TILE_BYTES, ahead->next[1] += TILE_BYTES, ahead->lines -= TILE_LINES;
}

INLINE Panel panel_of(const Tiling *tiling, const Run *run, int64_t first_row) {
    int64_t row = run->matrix * tiling->activations.product.matrix.rows + first_row;
    return (Panel){run, first_row, {row, row + tiling->half}};
}

INLINE Panel panel_at(const Tiling *tiling, int64_t index) {
    const Run *run = &tiling->activations.product.runs[index / tiling->panels];
    return panel_of(tiling, run, index % tiling->panels * LANES);
}

// This spares the division in `panel_at`, which is slow beside the product of a narrow panel.
INLINE Panel panel_after(const Tiling *tiling, const Panel *panel) {
    int64_t next = panel->first_row + LANES;
    return next < tiling->panels * LANES ? panel_of(tiling, panel->run, next)
                                         : panel_of(tiling, panel->run + 1, 0);
}

INLINE const uint8_t *first_byte(const Tiling *tiling, const Panel *panel) {
    return (const uint8_t *)tiling->activations.product.matrix.values.data +
           panel->rows[0] * tiling->row_bytes;
}

// Says whether a panel suits the loops for few columns, for which its rows must go on to the end of a vector.
INLINE bool can_read_as_it_lies(const Tiling *tiling, const Panel *panel) {
    int64_t last_row = panel->rows[1] + LANES - 1;
    return tiling->activations.group_size == GROUP_SIZE &&
           last_row * tiling->row_bytes + divide_up(tiling->row_bytes, VECTOR_BYTES) * VECTOR_BYTES <=
               tiling->stack_bytes;
}

INLINE Ahead start_reading(const Tiling *tiling, const Panel *panel) {
    const Matrix *matrix = &tiling->activations.product.matrix;
    Ahead ahead = {.lines = divide_up(LANES * tiling->row_bytes, CACHE_LINE)};
    for (int side = 0; side < SIDES; side++) {
        int64_t row = panel->rows[side];
        ahead.next[side] = (const uint8_t *)matrix->values.data + row * tiling->row_bytes;
        if (matrix->bits == 32) continue;
        int64_t bytes = tiling->blocks * tiling->scale_bits / 8;
        // A panel starts with all of its scales, so those are asked for one panel further ahead.
        prefetch_weights((const uint8_t *)matrix->scales.data + (row + LANES) * bytes,
                         divide_up(LANES * bytes, CACHE_LINE), tiling->is_read_once);
        if (!matrix->zero_points.data) continue;
        bytes = tiling->zero_point_bytes;
        prefetch_weights((const uint8_t *)matrix->zero_points.data + (row + LANES) * bytes,
                         divide_up(LANES * bytes, CACHE_LINE), tiling->is_read_once);
    }
    return ahead;
}

INLINE Ahead start_upcoming(const Tiling *tiling, const Panel *panel) {
    const Team *team = &tiling->activations.product.attributes->team;
    if (!team->upcoming) return (Ahead){{first_byte(tiling, panel), first_byte(tiling, panel)}};
    return (Ahead){{upcoming_start(team, 0, SIDES), upcoming_start(team, 1, SIDES)},
                   divide_up(LANES * tiling->row_bytes, CACHE_LINE)};
}

// These give a side's rows the order, and its weights the form, in which a tile takes them.
#ifdef MULTIPLIES_PAIRS
#define order_for_tile pair_rows
#define weights_for_tile pair_weights
#else
#define order_for_tile transpose
#define weights_for_tile weights_in
#endif

INLINE void unpack_weights(const Tiling *tiling, const Panel *panel, int64_t first, int steps, int bits,
                           bool is_short, Slab *slab, Ahead *ahead) {
    const Tensor *values = &tiling->activations.product.matrix.values;
    // A word of nibbles makes two steps: its even weights, then its odd ones.
    const int spread = bits == 4 ? 2 : 1;
    int64_t row_bytes = tiling->row_bytes;
    for (int step = 0; step < steps; step += spread * LANES) {
        for (int side = 0; side < SIDES; side++) {
            Ints words[LANES];
            if (is_short) look_ahead(ahead, TILE_LINES * 3 / 8);
            int64_t offset = panel->rows[side] * row_bytes + (first + step) * 4 / spread;
            load_rows(values->data, tiling->stack_bytes, offset, row_bytes, words);
            if (bits == 32) transpose(words);
            else order_for_tile(words);
            UNROLLED_FOR (int word = 0; word < LANES; word++) {
                slab->weights[step + spread * word][side] =
                    bits == 32 ? words[word] : weights_for_tile(words[word], bits, false);
                if (bits == 4)
                    slab->weights[step + 2 * word + 1][side] = weights_for_tile(words[word], 4, true);
            }
        }
    }
    // Only a row of floats can end inside a group. What was read past its end belongs to the next row.
    for (int64_t step = row_bytes / 4 - first; bits == 32 && step < steps; step++)
        slab->weights[step][0] = slab->weights[step][1] = (Ints){0};
}

// Transposes the fields from `first` on of a panel's rows, which are scales or zero points, into floats.
INLINE void unpack_fields(const int bits, const Tensor *tensor, int64_t row_bytes, const Panel *panel,
                          int64_t first, int64_t count, Floats fields[][SIDES]) {
    const int per_word = 32 / bits;
    const float middle = 1 << (bits <= 8 ? bits - 1 : 0);
    int64_t size = tensor->count * (bits <= 8 ? 1 : bits / 8), skipped = bits == 4 ? first % 2 : 0;
    for (int side = 0; side < SIDES; side++)
        for (int64_t field = -skipped; field < count;) {
            Ints words[4];
            load_four_columns(tensor->data, size, panel->rows[side] * row_bytes + (first + field) * bits / 8,
                              row_bytes, words);
            UNROLLED_FOR (int word = 0; word < 4; word++)
                for (int part = 0; part < per_word; part++, field++) {
                    if (bits == 4 && (field < 0 || field >= count))
                        continue;  // The others fill whole vectors.
                    Ints low = words[word] >> part * bits;
                    if (bits <= 8)
                        fields[field][side] = to_floats(low & ((1 << bits % 32) - 1)) * (1 / middle) - 1;
                    else fields[field][side] = bits == 16 ? widen_low_halves(low) : (Floats)low;
                }
        }
}

INLINE void unpack_scales(const Tiling *tiling, const Panel *panel, int64_t group, Slab *slab) {
    const Matrix *matrix = &tiling->activations.product.matrix;
    const Tensor *scales = &matrix->scales, *zero_points = &matrix->zero_points;
    int64_t last_group = smaller_of(group + SCALED_GROUPS, tiling->activations.groups) - 1;
    int64_t first = group >> tiling->block_shift, count = (last_group >> tiling->block_shift) + 1 - first,
            bytes = tiling->zero_point_bytes;
    if (tiling->scale_bits == 32)
        unpack_fields(32, scales, 4 * tiling->blocks, panel, first, count, slab->scales);
    else unpack_fields(16, scales, 2 * tiling->blocks, panel, first, count, slab->scales);
    if (!zero_points->data) return;
    if (matrix->bits == 8) unpack_fields(8, zero_points, bytes, panel, first, count, slab->corrections);
    else unpack_fields(4, zero_points, bytes, panel, first, count, slab->corrections);
}
