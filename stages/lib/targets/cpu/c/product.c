// A product takes its matrix a panel at a time. Every token meets a panel through the same roundings in the
// same order, so its result depends neither on the other tokens nor on the number of threads.
#include "column.h"
#include "tiles.h"

// Asks for the lines that some tokens' results go to, so that writing them does not wait for each in turn.
INLINE void ask_for_results(const Tiling *tiling, const Panel *panel, int64_t token, int64_t count) {
    const Product *product = &tiling->activations.product;
    const float *result = product->result, *residual = product->residual;
    int64_t shift = product->gating == INTERLEAVED, sides = product->gating == GATES_FIRST ? 1 : SIDES;
    for (int64_t row = token * tiling->outputs; count--; row += tiling->outputs)
        for (int side = 0; side < sides; side++) {
            int64_t at = row + ((panel->first_row + side * tiling->half) >> shift);
            __builtin_prefetch(result + at, true, 2);
            if (residual) __builtin_prefetch(residual + at, false, 2);
        }
}

// Adds up the products of a panel with some columns of activations.
INLINE void sum_panel(const int bits, const Tiling *tiling, const Panel *panel, int64_t column,
                      int64_t columns, Floats sums[][SIDES], Ahead *ahead) {
    if (bits == 32 && columns == 1 && tiling->row_bytes % sizeof(FloatGroup) == 0 &&
        can_read_as_it_lies(tiling, panel)) {
        multiply_float_column(tiling, panel, column, sums[0], ahead);
        return;
    }
    const int tile = bits == 32 ? LARGEST_TILE : TOKEN_TILE;
    bool is_short = columns <= 2 * tile,
         is_in_place = columns <= FEW_COLUMNS && bits != 32 && can_read_as_it_lies(tiling, panel);
    int64_t groups = tiling->activations.groups;
    int64_t slab_groups =
        is_in_place ? SCALED_GROUPS : (is_short ? SHORT_SLAB : SLAB_STEPS) / tiling->group_steps;
    Slab slab;
    for (int64_t first = 0; first < groups; first += slab_groups) {
        int64_t end = smaller_of(first + slab_groups, groups);
        if (bits != 32 && first % SCALED_GROUPS == 0) unpack_scales(tiling, panel, first, &slab);
        if (is_in_place) {
            if (!first && tiling->activations.terms == 1) ask_for_results(tiling, panel, column, columns);
            multiply_in_place(tiling, panel, &slab, column, columns, first, end, sums, ahead);
            continue;
        }
        unpack_weights(tiling, panel, first * tiling->group_steps, (end - first) * tiling->group_steps, bits,
                       is_short, &slab, ahead);
        for (int64_t c = 0; c < columns; c += tile) {
            int count = smaller_of(columns - c, tile);
            if (!first && tiling->activations.terms == 1) ask_for_results(tiling, panel, column + c, count);
            if (bits == 32)
                WITH_CONSTANT(count, float_tile, tiling, &slab, column + c, first, end, sums + c, ahead);
            else multiply_tile(count, tiling, &slab, column + c, first, end, sums + c, ahead);
        }
    }
}

typedef struct {
    float alpha, beta, limit;
} Gate;

INLINE Floats gated(Gate self, Floats gate, Floats up) {
    if (self.limit) {
        gate = at_most(gate, splat(self.limit));
        up = at_least(at_most(up, splat(self.limit)), splat(-self.limit));
    }
    return swish(gate, self.alpha) * (up + self.beta);
}

// Where gates and ups take turns, each side gives half a vector of results.
INLINE void write_pairs(Floats results, const int64_t rows[SIDES], int64_t outputs, float *to) {
    UNROLLED_FOR (int side = 0; side < SIDES; side++) {
        const float *own = (const float *)&results + side * LANES / 2;
        int64_t output = rows[side] / 2, count = outputs - output;
        if (count >= LANES / 2) memcpy(to + output, own, VECTOR_BYTES / 2);
        else if (count > 0) memcpy(to + output, own, count * sizeof *own);
    }
}

INLINE void write_tokens(const Gating gating, const Tiling *tiling, const Panel *panel, int64_t first,
                         int64_t end, Floats sums[][SIDES]) {
    // These are copies, or each store would make the compiler read them again.
    const Product product = tiling->activations.product;
    const Gate gate = {product.attributes->alpha, product.attributes->beta, product.attributes->limit};
    const Floats scale = splat(product.attributes->scale);
    const int64_t outputs = tiling->outputs, terms = tiling->activations.terms,
                  rows[] = {panel->first_row, panel->first_row + tiling->half};
    const Tensor bias = product.matrix.bias;
    Floats biases[SIDES] = {0};
    UNROLLED_FOR (int side = 0; side < SIDES; side++)
        if (bias.data)
            biases[side] =
                load_some((const float *)bias.data + panel->rows[side], bias.count - panel->rows[side]);
    for (int64_t token = first; token < end; token++) {
        Floats y[SIDES] = {biases[0], biases[1]};
        if (product.addends && product.addends[token])
            UNROLLED_FOR (int side = 0; side < SIDES; side++)
                y[side] += load_some(product.addends[token] + rows[side], product.matrix.rows - rows[side]);
        for (int term = 0; term < terms; term++, sums++) y[0] += (*sums)[0], y[1] += (*sums)[1];
        if (gating == INTERLEAVED) {
            write_pairs(gated(gate, every_other(y, false), every_other(y, true)), rows, outputs,
                        product.result + token * outputs);
            continue;
        }
        if (gating) y[0] = gated(gate, y[0], y[1]);
        UNROLLED_FOR (int side = 0; side < SIDES; side++) {
            int64_t at = token * outputs + rows[side], count = outputs - rows[side];
            if (product.residual) y[side] = fused(y[side], scale, load_some(product.residual + at, count));
            store_some(product.result + at, y[side], count);
            if (gating) break;
        }
    }
}

// Another core may have written the addends, so they are asked for before the panel is multiplied.
INLINE void ask_for_addends(const Tiling *tiling, const Panel *panel, int64_t first, int64_t end) {
    const float *const *addends = tiling->activations.product.addends;
    for (int64_t token = first; addends && token < end; token++)
        for (int side = 0; addends[token] && side < SIDES; side++)
            __builtin_prefetch(addends[token] + panel->first_row + side * tiling->half);
}

__attribute__((noinline)) static void write_results(const Tiling *tiling, const Panel *panel, int64_t first,
                                                    int64_t end, Floats sums[][SIDES]) {
    Gating gating = tiling->activations.product.gating;
    if (gating == UNGATED) write_tokens(UNGATED, tiling, panel, first, end, sums);
    else if (gating == GATES_FIRST) write_tokens(GATES_FIRST, tiling, panel, first, end, sums);
    else write_tokens(INTERLEAVED, tiling, panel, first, end, sums);
}

__attribute__((noinline)) static void multiply_tokens(const Tiling *tiling, const Panel *panel, Ahead ahead) {
    int64_t terms = tiling->activations.terms, bits = tiling->activations.product.matrix.bits;
    for (int64_t token = panel->run->first; token < panel->run->end; token += MOST_COLUMNS / terms) {
        int64_t tokens = smaller_of(panel->run->end - token, MOST_COLUMNS / terms);
        Floats sums[MOST_COLUMNS][SIDES];
        memset(sums, 0, tokens * terms * sizeof *sums);
        ask_for_addends(tiling, panel, token, token + tokens);
        if (bits == 4) sum_panel(4, tiling, panel, token * terms, tokens * terms, sums, &ahead);
        else if (bits == 8) sum_panel(8, tiling, panel, token * terms, tokens * terms, sums, &ahead);
        else sum_panel(32, tiling, panel, token * terms, tokens * terms, sums, &ahead);
        write_results(tiling, panel, token, token + tokens, sums);
    }
    while (ahead.lines > 0) look_ahead(&ahead, 1);
}

static void multiply_panels(const void *work, int64_t first, int64_t end) {
    const Tiling *tiling = work;
    // A thread's next range usually follows on from its last one, which has asked for its first panel.
    static _Thread_local const uint8_t *asked_for;
    int64_t items = tiling->panels * tiling->activations.product.run_count;
    Panel panel = panel_at(tiling, first);
    Ahead ahead = asked_for == first_byte(tiling, &panel) ? (Ahead){0} : start_reading(tiling, &panel);
    while (ahead.lines > 0) look_ahead(&ahead, 1);
    for (int64_t index = first; index < end; index++) {
        Panel next = index + 1 < items ? panel_after(tiling, &panel) : panel;
        // What follows a part is another thread's, so the last panel looks ahead to the next product.
        bool is_last = index + 1 == end && !will_continue();
        multiply_tokens(tiling, &panel,
                        is_last ? start_upcoming(tiling, &panel) : start_reading(tiling, &next));
        panel = next;
    }
    asked_for = first_byte(tiling, &panel);
}

// Takes one token through a panel and its twin. A panel that has no twin is given twice.
INLINE void multiply_token(const Tiling *tiling, const Panel twins[TWINS], const Slice *slices) {
    const Matrix *matrix = &tiling->activations.product.matrix;
    int64_t token = twins->run->first, count = twins[1].first_row > twins[0].first_row ? TWINS : 1;
    if (twins[1].rows[1] + LANES > matrix->stacked * matrix->rows) {
        for (int twin = 0; twin < count; twin++)
            multiply_tokens(tiling, &twins[twin], start_reading(tiling, &twins[twin]));
        return;
    }
    Floats sums[TWINS][SIDES];
    for (int twin = 0; twin < count; twin++) {
        ask_for_addends(tiling, &twins[twin], token, token + 1);
        ask_for_results(tiling, &twins[twin], token, 1);
    }
    multiply_twins(tiling, twins, slices, sums);
    for (int twin = 0; twin < count; twin++)
        write_results(tiling, &twins[twin], token, token + 1, sums + twin);
}

// Each run has a single token, and each item is a panel with its twin.
static void multiply_columns(const void *work, int64_t first, int64_t end) {
    const Tiling *tiling = work;
    static _Thread_local const uint8_t *asked_for;
    const int64_t each = divide_up(tiling->panels, TWINS);
    const Run *run = tiling->activations.product.runs + first / each;
    Slice slices[slice_count(tiling)];
    for (int64_t index = first, number = first % each; index < end; index++) {
        int64_t other = number + each < tiling->panels ? number + each : number;
        Panel twins[] = {panel_of(tiling, run, number * LANES), panel_of(tiling, run, other * LANES)};
        if (index == first || !number) {
            if (asked_for != first_byte(tiling, twins)) start_streams(tiling, twins);
            slice_column(tiling, run->first, slices);
        }
        multiply_token(tiling, twins, slices);
        if (index + 1 == end) asked_for = first_byte(tiling, twins) + LANES * tiling->row_bytes;
        if (++number == each) number = 0, run++;
    }
}

// Has a task take the runs that have from `fewest` to `most` tokens. Each run is so many items.
static void share_out(Call *call, Tiling tiling, Task *task, int64_t items, int64_t fewest, int64_t most) {
    Product *product = &tiling.activations.product;
    Run *runs = scratch(call, product->run_count * sizeof *runs);
    int64_t count = 0, tokens = 0, bytes = product->matrix.rows * tiling.row_bytes;
    for (const Run *run = product->runs; run < product->runs + product->run_count; run++)
        if (run->end - run->first >= fewest && run->end - run->first <= most)
            runs[count++] = *run, tokens += run->end - run->first;
    product->runs = runs, product->run_count = count;
    if (count)
        in_parallel(&product->attributes->team, task, &tiling, items * count,
                    bytes * count / 20 + bytes * tokens / 200);
}

void multiply(Call *call, const Product *product) {
    const Matrix *matrix = &product->matrix;
    Tiling tiling = {prepare_activations(call, product), product->gating ? matrix->rows / 2 : matrix->rows};
    tiling.panels = divide_up(matrix->rows, SIDES * LANES);
    tiling.half = product->gating == GATES_FIRST ? tiling.outputs : tiling.panels * LANES;
    tiling.row_bytes = matrix->width * matrix->bits / 8;
    tiling.is_read_once =
        GAINS_BY_READING_ONCE && matrix->bits != 32 && tiling.row_bytes <= LONGEST_ROW_READ_ONCE;
    tiling.stack_bytes = matrix->values.count * (matrix->bits == 32 ? 4 : 1);
    tiling.group_steps = tiling.activations.group_size / (matrix->bits == 32 ? 1 : 4);
    if (matrix->bits != 32) {
        tiling.blocks = matrix->width / matrix->block_size;
        tiling.block_shift = __builtin_ctzll(matrix->block_size / tiling.activations.group_size);
        tiling.scale_bits = matrix->scales.type == FLOAT16 ? 16 : 32;
        tiling.zero_point_bytes = divide_up(tiling.blocks * matrix->bits, 8);
    }
    bool has_columns = takes_single_columns(&tiling);
    if (has_columns) share_out(call, tiling, multiply_columns, divide_up(tiling.panels, TWINS), 1, 1);
    if (!has_columns || product->tokens > product->run_count)
        share_out(call, tiling, multiply_panels, tiling.panels, 1 + has_columns, INT64_MAX);
}
