// Rows are multiplied as they lie, and the dots of each group end in a quad that has a lane for each stream.
// Those are integers, so their order changes no bit. The groups are then added in order, as a tile does.
#include "column.h"

enum { WIDEST = 1 << 15 };  // Wider rows go through the tiles.
// Each stream is asked for so many bytes ahead. Further on, lines that are read once would evict each other.
enum { AHEAD = LANES > 8 ? 1536 : 768 };

INLINE int groups_in_slice(const int bits) { return vectors_at_a_time(bits) * LANES / bits; }

INLINE FloatQuad quad_of(Floats x, const int quad) {
    FloatQuad quads[QUADS];
    memcpy(quads, &x, sizeof x);
    return quads[quad];
}

INLINE int64_t first_row_of(const Panel twins[TWINS], int stream) {
    return twins[stream / SIDES].rows[stream % SIDES];
}

bool takes_single_columns(const Tiling *tiling) {
    const Activations *activations = &tiling->activations;
    const Matrix *matrix = &activations->product.matrix;
    return matrix->bits != 32 && matrix->width <= WIDEST && activations->terms == 1 &&
           activations->group_size == GROUP_SIZE;
}

int64_t slice_count(const Tiling *tiling) {
    int64_t groups = tiling->activations.groups;
    return tiling->activations.product.matrix.bits == 4 ? divide_up(groups, groups_in_slice(4))
                                                        : divide_up(groups, groups_in_slice(8));
}

// The last slice may take groups from past the end of the activations, which nothing then uses.
INLINE void slice_groups(const int bits, const Tiling *tiling, int64_t column, Slice *slice) {
    const Activations *activations = &tiling->activations;
    const int count = groups_in_slice(bits), group_quads = QUADS / count;
    const int64_t stride = activations->stride;
    const ByteGroup *x = (const ByteGroup *)activations->storage + column;
    for (int64_t first = 0; first < activations->groups; first += count, x += count * stride, slice++) {
        Quad words[2][QUADS], starts[QUADS];
        UNROLLED_FOR (int quad = 0; quad < QUADS; quad++) {
            const ByteGroup *own = x + quad / group_quads * stride;
            int32_t start = quad % group_quads ? 0 : own->start;
            Ints lacking = dot_end(dot_begin(start, bits), start, bits);
            words[0][quad] = load_quad(own->words + quad % group_quads * 4);
            words[1][quad] = load_quad(own->words + 4);
            starts[quad] = load_quad(&lacking);
        }
        UNROLLED_FOR (int g = 0; g < count; g++)
            slice->groups[g] =
                (Factors){x[g * stride].scale, x[g * stride].start, (first + g) >> tiling->block_shift};
        slice->words[0] = join_quads(words[0]), slice->words[1] = join_quads(words[1]);
        slice->starts = join_quads(starts);
    }
}

void slice_column(const Tiling *tiling, int64_t column, Slice *slices) {
    if (tiling->activations.product.matrix.bits == 4) slice_groups(4, tiling, column, slices);
    else slice_groups(8, tiling, column, slices);
}

// Asks for the scales and zero points of so many rows of each stream, from some row on.
INLINE void ask_for_blocks(const Tiling *tiling, const Panel twins[TWINS], int64_t row, int64_t rows) {
    const Matrix *matrix = &tiling->activations.product.matrix;
    const uint8_t *scales = matrix->scales.data, *zero_points = matrix->zero_points.data;
    int64_t bytes = tiling->blocks * tiling->scale_bits / 8, zero_bytes = tiling->zero_point_bytes;
    UNROLLED_FOR (int stream = 0; stream < STREAMS; stream++) {
        int64_t first = first_row_of(twins, stream) + row;
        prefetch_weights(scales + first * bytes, divide_up(rows * bytes, CACHE_LINE), GAINS_BY_READING_ONCE);
        if (zero_points)
            prefetch_weights(zero_points + first * zero_bytes, divide_up(rows * zero_bytes, CACHE_LINE),
                             GAINS_BY_READING_ONCE);
    }
}

void start_streams(const Tiling *tiling, const Panel twins[TWINS]) {
    const uint8_t *values = tiling->activations.product.matrix.values.data;
    ask_for_blocks(tiling, twins, 0, LANES);
    for (int stream = 0; stream < STREAMS; stream++)
        prefetch_weights(values + first_row_of(twins, stream) * tiling->row_bytes, AHEAD / CACHE_LINE,
                         GAINS_BY_READING_ONCE);
}

// Unpacks the scales or zero points of the twins' rows in their order, with a quad for each. A row has so
// many elements of the tensor, and with 4 bits an element holds two.
INLINE void unpack_streams(const int bits, const Tensor *tensor, int64_t elements, const Panel twins[TWINS],
                           FloatQuad *fields) {
    const int parts = bits == 4 ? 2 : 1;
    const float middle = 1 << (bits <= 8 ? bits - 1 : 0);
    for (int64_t at = 0; at < LANES * elements; at += LANES) {
        Ints given[STREAMS];
        UNROLLED_FOR (int stream = 0; stream < STREAMS; stream++) {
            const uint8_t *from = (const uint8_t *)tensor->data +
                                  (first_row_of(twins, stream) * elements + at) * divide_up(bits, 8);
            given[stream] = bits == 32   ? load_words(from)
                            : bits == 16 ? (Ints)load_halves((const uint16_t *)from, LANES)
                                         : load_bytes(from);
        }
        transpose_within_quads(given);
        UNROLLED_FOR (int lane = 0; lane < 4; lane++)
            UNROLLED_FOR (int part = 0; part < parts; part++) {
                Floats field =
                    bits > 8
                        ? (Floats)given[lane]
                        : to_floats(given[lane] >> part * bits & ((1 << bits % 32) - 1)) * (1 / middle) - 1;
                UNROLLED_FOR (int quad = 0; quad < QUADS; quad++)
                    fields[(at + 4 * quad + lane) * parts + part] = quad_of(field, quad);
            }
    }
}

// A row of each stream, with the quads of its blocks.
typedef struct {
    const uint8_t *values[STREAMS];
    const FloatQuad *scales, *corrections;
} Row;

// Returns the dots of a slice that starts at some group. Only a row's last slice can have fewer groups than
// all.
INLINE Floats dots_of(const int bits, const Row *row, const Slice *slice, int64_t first, int64_t count) {
    Ints dots[STREAMS];
    UNROLLED_FOR (int stream = 0; stream < STREAMS; stream++) {
        const float *from = (const float *)row->values[stream] + first * bits;
        Ints words = count == groups_in_slice(bits) ? load_words(from) : (Ints)load_some(from, count * bits);
        dots[stream] = dot_step(dot_begin(0, bits), weights_in(words, bits, false), slice->words[0], bits);
        if (bits > LANES) words = load_words(from + LANES);
        if (bits == 4 || bits > LANES)
            dots[stream] = dot_step(dots[stream], weights_in(words, bits, true), slice->words[1], bits);
    }
    // These stay below 2 ** 24, so floats hold them exactly.
    return to_floats((bits == 4 ? sum_nibble_dots(dots) : sum_quads(dots)) + slice->starts);
}

INLINE FloatQuad add_groups(const int bits, const bool has_zero_points, const Row *row, const Slice *slice,
                            Floats dots, int64_t count, FloatQuad totals) {
    const int group_quads = QUADS / groups_in_slice(bits);
    UNROLLED_FOR (int g = 0; g < groups_in_slice(bits); g++) {
        if (g == count) break;
        FloatQuad sum = quad_of(dots, g * group_quads);
        if (group_quads > 1) sum += quad_of(dots, g * group_quads + 1);
        if (has_zero_points)
            sum = fused_quad(row->corrections[slice->groups[g].block],
                             slice->groups[g].start - (FloatQuad){0}, sum);
        totals = fused_quad(sum, row->scales[slice->groups[g].block] * slice->groups[g].scale, totals);
    }
    return totals;
}

INLINE void ask_for_line(const Row *row, int64_t offset, const bool is_read_once) {
    UNROLLED_FOR (int stream = 0; stream < STREAMS; stream++)
        prefetch_weights(row->values[stream] + offset + AHEAD, 1, is_read_once);
}

// A slice's dots are added only after the next one's have been started, so that nothing waits for them.
INLINE FloatQuad multiply_row(const int bits, const bool has_zero_points, const bool is_read_once,
                              const Row *row, const Slice *slice, int64_t groups) {
    const int whole = groups_in_slice(bits), in_line = CACHE_LINE / 4 / bits;
    FloatQuad totals = {0};
    int64_t count = smaller_of(groups, whole), first = whole;
    Floats dots = dots_of(bits, row, slice, 0, count);
    ask_for_line(row, 0, is_read_once);
    for (; first + in_line <= groups; first += in_line) {
        ask_for_line(row, (first - whole + in_line) * 4 * bits, is_read_once);
        UNROLLED_FOR (int g = 0; g < in_line; g += whole) {
            Floats next = dots_of(bits, row, slice + 1, first + g, whole);
            // Otherwise the compiler undoes that order.
            __asm__ volatile("" : "+" VECTOR_REGISTER(next), "+" VECTOR_REGISTER(dots));
            totals = add_groups(bits, has_zero_points, row, slice++, dots, whole, totals);
            dots = next;
        }
    }
    for (; first < groups; first += whole) {
        count = smaller_of(groups - first, whole);
        Floats next = dots_of(bits, row, slice + 1, first, count);
        totals = add_groups(bits, has_zero_points, row, slice++, dots, whole, totals);
        dots = next;
    }
    return add_groups(bits, has_zero_points, row, slice, dots, count, totals);
}

INLINE void multiply_rows(const int bits, const bool has_zero_points, const bool is_read_once,
                          const Tiling *tiling, const Panel twins[TWINS], const Slice *slices,
                          Floats sums[TWINS][SIDES]) {
    const Matrix *matrix = &tiling->activations.product.matrix;
    const int64_t blocks = tiling->blocks, zero_points = tiling->zero_point_bytes * 8 / bits;
    FloatQuad scales[LANES * blocks], corrections[has_zero_points ? LANES * zero_points : 1];
    if (tiling->scale_bits == 32) unpack_streams(32, &matrix->scales, blocks, twins, scales);
    else unpack_streams(16, &matrix->scales, blocks, twins, scales);
    if (has_zero_points)
        unpack_streams(bits, &matrix->zero_points, tiling->zero_point_bytes, twins, corrections);
    Row row = {.scales = scales, corrections};
    UNROLLED_FOR (int stream = 0; stream < STREAMS; stream++)
        row.values[stream] =
            (const uint8_t *)matrix->values.data + first_row_of(twins, stream) * tiling->row_bytes;
    Quad totals[4][QUADS];
    for (int number = 0; number < LANES; number++) {
        if (number % 4 == 0) ask_for_blocks(tiling, twins, LANES + number, 4);
        totals[number % 4][number / 4] =
            (Quad)multiply_row(bits, has_zero_points, is_read_once, &row, slices, tiling->activations.groups);
        UNROLLED_FOR (int stream = 0; stream < STREAMS; stream++) row.values[stream] += tiling->row_bytes;
        row.scales += blocks, row.corrections += has_zero_points * zero_points;
    }
    Ints streams[STREAMS];
    UNROLLED_FOR (int lane = 0; lane < 4; lane++) streams[lane] = join_quads(totals[lane]);
    transpose_within_quads(streams);
    UNROLLED_FOR (int stream = 0; stream < STREAMS; stream++)
        sums[stream / SIDES][stream % SIDES] = (Floats)streams[stream];
}

void multiply_twins(const Tiling *tiling, const Panel twins[TWINS], const Slice *slices,
                    Floats sums[TWINS][SIDES]) {
    const Matrix *matrix = &tiling->activations.product.matrix;
    bool has_zero_points = matrix->zero_points.data;
#define ROWS(...)                                                                          \
    (GAINS_BY_READING_ONCE ? multiply_rows(__VA_ARGS__, true, tiling, twins, slices, sums) \
                           : multiply_rows(__VA_ARGS__, false, tiling, twins, slices, sums))
    if (matrix->bits == 8) ROWS(8, has_zero_points);
    else if (has_zero_points) ROWS(4, true);
    else ROWS(4, false);
#undef ROWS
}
