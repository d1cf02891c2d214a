// An update adds scale * B @ A @ x to some rows of a product. The tokens that share an adapter read its
// factors together, but each has sums of its own, so its result does not depend on the others.
#include "adapters.h"

// A factor lies in blocks of BLOCK outputs, and each output has CHAINS partial sums.
enum { BLOCK = 16, CHAINS = 4, MOST_RANK = 1024, TILE = LANES == 16 ? 6 : 3, BYTES_AHEAD = 4096 };

typedef struct {
    int64_t matrix, adapter, first_row, rows, rank, bytes_per_value, offset;
    double scale;
} Update;

// One update of a few tokens.
typedef struct {
    const Update *update;
    int64_t count, tokens[TILE];
} Tile;

typedef struct {
    const Product *product;
    const uint8_t *factors;
    const Tile *tiles;
    float *addends;
} Work;

INLINE int64_t rounded_up(int64_t x, int64_t step) { return divide_up(x, step) * step; }

INLINE int64_t factor_bytes(const Update *update, int64_t outputs, int64_t inputs) {
    return rounded_up(outputs, BLOCK) * rounded_up(inputs, CHAINS) * update->bytes_per_value;
}

// Multiplies `count` rows of `x` by one factor. They have zeros up to a multiple of CHAINS.
INLINE void apply(const int count, const int size, const uint8_t *factor, const float *const x[],
                  int64_t inputs, float *const y[], int64_t outputs, float scale) {
    inputs = rounded_up(inputs, CHAINS);
    for (int64_t output = 0; output < outputs; output += LANES) {
        const uint8_t *next = factor + (output / BLOCK * BLOCK * inputs + output % BLOCK) * size;
        Floats sums[LARGEST_TILE][CHAINS] = {0};
        for (int64_t input = 0; input < inputs; input += CHAINS) {
            prefetch(next + BYTES_AHEAD, CHAINS * BLOCK * size / CACHE_LINE);
            UNROLLED_FOR (int chain = 0; chain < CHAINS; chain++, next += BLOCK * size) {
                Floats values = size == 2 ? load_halves((const uint16_t *)next, LANES) : load((float *)next);
                UNROLLED_FOR (int t = 0; t < count; t++)
                    sums[t][chain] = fused(values, splat(x[t][input + chain]), sums[t][chain]);
            }
        }
        UNROLLED_FOR (int t = 0; t < count; t++)
            store_some(y[t] + output, (sums[t][0] + sums[t][1] + (sums[t][2] + sums[t][3])) * scale,
                       outputs - output);
    }
}

static void apply_factor(const Tile *tile, const uint8_t *factor, const float *const x[], int64_t inputs,
                         float *const y[], int64_t outputs, float scale) {
    int count = smaller_of(tile->count, TILE);
    if (tile->update->bytes_per_value == 2)
        WITH_CONSTANT(count, apply, 2, factor, x, inputs, y, outputs, scale);
    else WITH_CONSTANT(count, apply, 4, factor, x, inputs, y, outputs, scale);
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
    for (const Tile *tile = self->tiles + first; tile < self->tiles + end; tile++) {
        const Update *update = tile->update;
        float *x[LARGEST_TILE], *middle[LARGEST_TILE], *y[LARGEST_TILE];
        for (int t = 0; t < tile->count; t++) {
            read_input(self->product, tile->tokens[t], x[t] = inputs[t]);
            middle[t] = reduced[t];
            y[t] = self->addends + tile->tokens[t] * matrix->rows + update->first_row;
        }
        const uint8_t *a = self->factors + update->offset;
        const uint8_t *b = a + factor_bytes(update, update->rank, matrix->width);
        apply_factor(tile, a, (const float **)x, matrix->width, middle, rounded_up(update->rank, CHAINS),
                     update->scale);
        apply_factor(tile, b, (const float **)middle, update->rank, y, update->rows, 1);
    }
}

// Returns the first update that is not of an earlier matrix, or of an earlier adapter of this one.
static const Update *search(const Tensor *table, int64_t matrix, int64_t adapter) {
    const Update *first = table->data;
    for (int64_t count = table->count / table->width; count;) {
        const Update *middle = first + count / 2;
        bool is_earlier = middle->matrix < matrix || (middle->matrix == matrix && middle->adapter < adapter);
        first = is_earlier ? middle + 1 : first;
        count = is_earlier ? (count - 1) / 2 : count / 2;
    }
    return first;
}

// Checks one adapter's updates of a matrix, and returns the bytes of their factors.
static int64_t check_updates(Call *call, const Update *first, const Update *end, const Matrix *matrix,
                             int64_t available) {
    const char *misfit = "An adapter's factors do not fit their matrix.";
    int64_t total = 0, row = 0;
    for (const Update *update = first; update < end; row = update->first_row + update->rows, update++) {
        require(call, update->first_row >= row && update->rows > 0, misfit);
        require(call, update->rows <= matrix->rows - update->first_row, misfit);
        require(call, update->rank > 0 && update->rank <= MOST_RANK, misfit);
        require(call, update->bytes_per_value == 2 || update->bytes_per_value == 4, misfit);
        int64_t bytes = factor_bytes(update, update->rank, matrix->width) +
                        factor_bytes(update, update->rows, update->rank);
        require(call, update->offset >= 0 && update->offset <= available - bytes, misfit);
        total += bytes;
    }
    return total;
}

const float *const *adapter_addends(Call *call, const Product *product, const Tensor inputs[4]) {
    const Tensor *number = &inputs[0], *ids = &inputs[1], *table = &inputs[2], *factors = &inputs[3];
    if (!number->count || !ids->count || !table->count) return NULL;
    int64_t tokens = product->tokens, rows = product->matrix.rows, matrix = *(const int64_t *)number->data;
    require(call, table->width == sizeof(Update) / sizeof(int64_t) && tokens % ids->count == 0,
            "The adapters do not fit the run's tokens.");
    int64_t most_updates = search(table, matrix + 1, 0) - search(table, matrix, 0);
    if (most_updates <= 0 || !tokens) return NULL;
    const float **addends = memset(scratch(call, tokens * sizeof *addends), 0, tokens * sizeof *addends);
    int64_t most_tiles = most_updates * divide_up(tokens, TILE);
    Tile *tiles = scratch(call, most_tiles * sizeof *tiles);
    Work work = {product, factors->data, tiles, scratch(call, tokens * rows * sizeof(float))};
    const int64_t *adapters = ids->data;
    int64_t tile_count = 0, cost = 0, shared = tokens / ids->count;  // A row of tokens may share one id.
    for (int64_t token = 0; token < tokens; token++) {
        int64_t adapter = adapters[token / shared], covered = 0;
        if (addends[token] || adapter <= 0 || adapter == INT64_MAX) continue;
        const Update *first = search(table, matrix, adapter), *end = search(table, matrix, adapter + 1);
        if (first >= end) continue;
        require(call, end - first <= most_tiles - tile_count, "The adapters' updates are out of order.");
        int64_t bytes = check_updates(call, first, end, &product->matrix, factors->count);
        for (const Update *update = first; update < end; update++) covered += update->rows;
        Tile tile = {0};
        for (int64_t other = token; other < tokens && tile.count < TILE; other++) {
            if (adapters[other / shared] != adapter) continue;
            tile.tokens[tile.count++] = other;
            addends[other] = work.addends + other * rows;
            if (covered < rows) memset(work.addends + other * rows, 0, rows * sizeof(float));
        }
        for (tile.update = first; tile.update < end; tile.update++) tiles[tile_count++] = tile;
        cost += bytes / 20 + bytes * tile.count / 200;
    }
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
