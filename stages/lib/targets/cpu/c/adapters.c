// An update adds B @ A @ x to some rows of a product. The tokens that share an adapter read its factors
// together, but each has sums of its own, so its result does not depend on the others.
#include "adapters.h"

// A factor lies in blocks of BLOCK outputs, and each output has CHAINS partial sums.
enum { BLOCK = 16, CHAINS = 4, MOST_RANK = 1024, TILE = LANES == 16 ? 6 : 3, BYTES_AHEAD = 4096 };

// A rank of 0 ends an adapter's updates of a matrix.
typedef struct {
    int64_t first_row, rows, rank, bytes_per_value, offset;
} Update;

// One update of a few tokens.
typedef struct {
    Update update;
    int64_t count, tokens[TILE];
} Tile;

typedef struct {
    const Product *product;
    const uint8_t *factors;
    const Tile *tiles;
    float *addends;
} Work;

INLINE int64_t rounded_up(int64_t x, int64_t step) { return divide_up(x, step) * step; }

// The bytes that a factor has for each output: a scale, and then the values.
INLINE int64_t output_bytes(int64_t inputs, int64_t size) {
    return sizeof(float) + rounded_up(inputs, CHAINS) * size;
}

INLINE int64_t factor_bytes(const Update *update, int64_t outputs, int64_t inputs) {
    return rounded_up(outputs, BLOCK) * output_bytes(inputs, update->bytes_per_value);
}

// Multiplies `count` rows of `x` by one factor. They have zeros up to a multiple of CHAINS.
INLINE void apply(const int count, const int size, const uint8_t *factor, float *const x[], int64_t inputs,
                  float *const y[], int64_t outputs) {
    for (int64_t output = 0; output < outputs; output += LANES) {
        const uint8_t *block = factor + (output - output % BLOCK) * output_bytes(inputs, size);
        const uint8_t *next = block + BLOCK * sizeof(float) + output % BLOCK * size;
        Floats sums[LARGEST_TILE][CHAINS] = {0};
        prefetch(block + BYTES_AHEAD, 1);
        for (int64_t input = 0; input < inputs; input += CHAINS) {
            prefetch(next + BYTES_AHEAD, CHAINS * BLOCK * size / CACHE_LINE);
            UNROLLED_FOR (int chain = 0; chain < CHAINS; chain++, next += BLOCK * size) {
                Floats values = size == 1 ? to_floats(load_bytes(next)) : load((const float *)next);
                UNROLLED_FOR (int t = 0; t < count; t++)
                    sums[t][chain] = fused(values, splat(x[t][input + chain]), sums[t][chain]);
            }
        }
        Floats scales = load((const float *)block + output % BLOCK);
        UNROLLED_FOR (int t = 0; t < count; t++) {
            Floats sum = sums[t][0] + sums[t][1] + (sums[t][2] + sums[t][3]);
            store_some(y[t] + output, sum * scales, outputs - output);
        }
    }
}

static void apply_factor(const Tile *tile, const uint8_t *factor, float *const x[], int64_t inputs,
                         float *const y[], int64_t outputs) {
    int count = smaller_of(tile->count, TILE);
    if (tile->update.bytes_per_value == 1) WITH_CONSTANT(count, apply, 1, factor, x, inputs, y, outputs);
    else WITH_CONSTANT(count, apply, 4, factor, x, inputs, y, outputs);
}

// Writes a token's input as the matrix sees it, which is after any norm.
static void read_input(const Product *product, int64_t token, float *to) {
    int64_t width = product->matrix.width;
    const float *row = product->input + token * width;
    float factor = product->norm ? inverse_rms(row, width, product->attributes->epsilon) : 1;
    for (int64_t at = 0; at < width; at += LANES) {
        Floats x = load_some(row + at, width - at);
        store(to + at, product->norm ? x * factor * load_some(product->norm + at, width - at) : x);
    }
}

static void apply_tiles(const void *work, int64_t first, int64_t end) {
    const Work *self = work;
    const Matrix *matrix = &self->product->matrix;
    float inputs[TILE][rounded_up(matrix->width, LANES)], reduced[TILE][MOST_RANK];
    prefetch(self->factors + self->tiles[first].update.offset, BYTES_AHEAD / CACHE_LINE);
    for (const Tile *tile = self->tiles + first; tile < self->tiles + end; tile++) {
        const Update *update = &tile->update;
        float *x[LARGEST_TILE], *middle[LARGEST_TILE], *y[LARGEST_TILE];
        for (int t = 0; t < tile->count; t++) {
            read_input(self->product, tile->tokens[t], x[t] = inputs[t]);
            middle[t] = reduced[t];
            y[t] = self->addends + tile->tokens[t] * matrix->rows + update->first_row;
        }
        const uint8_t *a = self->factors + update->offset;
        const uint8_t *b = a + factor_bytes(update, update->rank, matrix->width);
        apply_factor(tile, a, x, matrix->width, middle, rounded_up(update->rank, CHAINS));
        apply_factor(tile, b, middle, update->rank, y, update->rows);
    }
}

// Checks an update, which must not start before `row`, and returns the bytes of its factors.
static int64_t check_update(Call *call, const Update *update, int64_t row, const Matrix *matrix,
                            int64_t available) {
    const char *misfit = "An adapter's factors do not fit their matrix.";
    require(call, update->first_row >= row && update->rows > 0, misfit);
    require(call, update->rows <= matrix->rows - update->first_row, misfit);
    require(call, update->rank > 0 && update->rank <= MOST_RANK, misfit);
    require(call, update->bytes_per_value == 1 || update->bytes_per_value == 4, misfit);
    int64_t bytes =
        factor_bytes(update, update->rank, matrix->width) + factor_bytes(update, update->rows, update->rank);
    require(call, update->offset >= 0 && update->offset <= available - bytes, misfit);
    return bytes;
}

const float *const *adapter_addends(Call *call, const Product *product, const Tensor inputs[4]) {
    const Tensor *number = &inputs[0], *ids = &inputs[1], *table = &inputs[2], *factors = &inputs[3];
    int64_t tokens = product->tokens, rows = product->matrix.rows;
    if (!number->count || !ids->count || !tokens) return NULL;
    const char *misfit = "The adapters do not fit the run's tokens.";
    require(call, table->rank == 4 && table->width == sizeof(Update) / sizeof(int64_t), misfit);
    int64_t matrix = *(const int64_t *)number->data, adapters = table->shape[1], parts = table->shape[2];
    require(call, matrix >= 0 && matrix < table->shape[0] && parts && tokens % ids->count == 0, misfit);
    const Update *updates = (const Update *)table->data + matrix * adapters * parts;
    const float **addends = memset(scratch(call, tokens * sizeof *addends), 0, tokens * sizeof *addends);
    Tile *tiles = scratch(call, tokens * parts * sizeof *tiles);
    Work work = {product, factors->data, tiles, scratch(call, tokens * rows * sizeof(float))};
    const int64_t *id = ids->data;
    int64_t tile_count = 0, cost = 0, shared = tokens / ids->count;  // A row of tokens may share one id.
    for (int64_t token = 0; token < tokens; token++) {
        int64_t adapter = id[token / shared], row = 0, covered = 0;
        require(call, adapter >= 0 && adapter <= adapters, misfit);
        if (!adapter || addends[token] || !updates[(adapter - 1) * parts].rank) continue;
        Tile tile = {0};
        for (int64_t other = token; other < tokens && tile.count < TILE; other++)
            if (id[other / shared] == adapter) tile.tokens[tile.count++] = other;
        for (int64_t at = (adapter - 1) * parts; at < adapter * parts && updates[at].rank; at++) {
            tile.update = updates[at];
            int64_t bytes = check_update(call, &tile.update, row, &product->matrix, factors->count);
            row = tile.update.first_row + tile.update.rows, covered += tile.update.rows;
            tiles[tile_count++] = tile, cost += bytes / 20 + bytes * tile.count / 100;
        }
        for (const int64_t *own = tile.tokens; own < tile.tokens + tile.count; own++) {
            addends[*own] = work.addends + *own * rows;
            if (covered < rows) memset(work.addends + *own * rows, 0, rows * sizeof(float));
        }
    }
    // The next matrix's updates follow, and the weights will have pushed them out of the caches.
    prefetch((const uint8_t *)(updates + adapters * parts), smaller_of(adapters, tokens) * parts);
    in_parallel(&product->attributes->team, apply_tiles, &work, tile_count, cost);
    return tile_count ? addends : NULL;
}

// Gives the adapters of some of a run's tokens, as `adapter_addends` takes them.
void pick_adapters(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const int64_t *ids = inputs[0].data, *tokens = inputs[1].data,
                  count = inputs[0].count ? inputs[1].count : 0;
    int64_t *picked = output_integers(call, &count, 1);
    for (int64_t at = 0; at < count; at++) {
        int64_t token = inputs[0].count == 1 ? 0 : tokens[at];
        require(call, token >= 0 && token < inputs[0].count, "The adapters do not fit the run's tokens.");
        picked[at] = ids[token];
    }
}
