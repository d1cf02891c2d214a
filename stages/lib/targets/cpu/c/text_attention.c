// Attention within each of several whole texts. Each query has a lane, so keys and values are read where they
// lie, and a softmax needs no sum across lanes. A text's results depend on nothing but that text.
#include "texts.h"

enum { STRIP = STRIP_VECTORS * LANES, KEYS = 96, WIDEST_HEAD = 256 };

static const float LOWEST = -1e30f;  // It is finite, so that a query may see nothing of a block of keys.

typedef Floats Strip[STRIP_VECTORS];  // A number for each of STRIP queries.

// The queries of one text, from its token number `first` on, that are taken together.
typedef struct {
    int64_t text, first;
} Queries;

typedef struct {
    const Attributes *attributes;
    Texts texts;
    const Queries *strips;
    const Tensor *query, *key, *value, *bias;
    float *result;
} Attention;

// A matrix whose element (row, i) lies at first[row * stride + i * step].
typedef struct {
    const float *first;
    int64_t stride, step;
} Strided;

// Sets each of some rows of `sums` to that row of `a` times the strips `b`, plus its old value times `kept`.
INLINE void tile(const int rows, const int vectors, Strided a, const Strip *b, int64_t depth, Strip *sums,
                 const Floats *kept) {
    Strip totals[LARGEST_TILE];
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) totals[r][v] = kept ? sums[r][v] * kept[v] : splat(0);
    for (int64_t i = 0; i < depth; i++, a.first += a.step)
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < vectors; v++)
                totals[r][v] = fused(splat(a.first[r * a.stride]), b[i][v], totals[r][v]);
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) sums[r][v] = totals[r][v];
}

__attribute__((noinline)) static void multiply_strips(int vectors, int64_t rows, Strided a, const Strip *b,
                                                      int64_t depth, Strip *sums, const Floats *kept) {
    for (; rows > 0; rows -= LARGEST_TILE, sums += LARGEST_TILE, a.first += LARGEST_TILE * a.stride) {
        if (vectors == STRIP_VECTORS) WITH_CONSTANT(rows, tile, STRIP_VECTORS, a, b, depth, sums, kept);
        else if (vectors == 1) WITH_CONSTANT(rows, tile, 1, a, b, depth, sums, kept);
        else if (vectors == 2) WITH_CONSTANT(rows, tile, 2, a, b, depth, sums, kept);
        else WITH_CONSTANT(rows, tile, STRIP_VECTORS - 1, a, b, depth, sums, kept);
    }
}

// Adds the bias of each distance, and hides the keys that are out of sight. `age` is how far the first lane's
// query lies after the first key.
static void confine(const Attention *self, int64_t head, int64_t age, int64_t keys, int v, Strip *scores) {
    const Attributes *attributes = self->attributes;
    int32_t oldest = attributes->window ? smaller_of(attributes->window - 1, INT32_MAX) : INT32_MAX,
            youngest = attributes->causal ? 0 : -oldest;
    const float *bias = self->bias->data;
    for (int64_t key = 0, distances = self->bias->width; key < keys; key++, age--) {
        Floats x = scores[key][v];
        if (bias) x += load_some(bias + head * distances + distances / 2 + age, distances / 2 + 1 - age);
        Ints ages = lane_numbers() + (int32_t)age;
        scores[key][v] = choose((ages >= youngest) & (ages <= oldest), x, splat(-INFINITY));
    }
}

// Turns one vector of a block's scores into weights. Returns the factor by which the earlier weights shrink.
INLINE Floats weigh(Strip *scores, int64_t keys, int v, Floats *highest, Floats *total) {
    Floats tops[2] = {*highest, scores[keys - 1][v]}, sum = {0};
    for (int64_t key = 1; key < keys; key += 2)
        UNROLLED_FOR (int i = 0; i < 2; i++) tops[i] = at_least(tops[i], scores[key - i][v]);
    Floats top = at_least(tops[0], tops[1]), kept = exponential(*highest - top);
    for (int64_t key = 0; key < keys; key++) sum += scores[key][v] = exponential(scores[key][v] - top);
    *highest = top, *total = fused(*total, kept, sum);
    return kept;
}

// Gives each of `count` rows a lane, times a factor.
static void rows_to_lanes(const float *rows, int64_t stride, int64_t count, int64_t width, float factor,
                          Strip *columns) {
    for (int64_t row = 0; row < count; row += LANES)
        for (int64_t i = 0; i < width; i += LANES) {
            Ints square[LANES];
            UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
                square[lane] =
                    (Ints)load_some(rows + smaller_of(row + lane, count - 1) * stride + i, width - i);
            transpose(square);
            UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
                columns[i + lane][row / LANES] = (Floats)square[lane] * factor;
        }
}

// Writes each of `count` lanes as a row, divided by its total.
static void lanes_to_rows(const Strip *columns, const Strip totals, int64_t count, int64_t width, float *rows,
                          int64_t stride) {
    for (int64_t row = 0; row < count; row += LANES)
        for (int64_t i = 0; i < width; i += LANES) {
            Ints square[LANES];
            Floats factors = 1 / totals[row / LANES];
            UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
                square[lane] = (Ints)(columns[smaller_of(i + lane, width - 1)][row / LANES] * factors);
            transpose(square);
            UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
                if (row + lane < count)
                    store_some(rows + (row + lane) * stride + i, (Floats)square[lane], width - i);
        }
}

INLINE const float *head_of(const Tensor *tensor, int64_t token, int64_t column) {
    return (const float *)tensor->data + token * tensor->width + column;
}

static void attend(const Attention *self, Queries strip, int64_t head) {
    const Attributes *attributes = self->attributes;
    int64_t start = self->texts.starts[strip.text], length = self->texts.starts[strip.text + 1] - start,
            count = smaller_of(length - strip.first, STRIP), width = attributes->key_width,
            column = head / (attributes->heads / attributes->kv_heads) * width,
            reach = attributes->window ? smaller_of(attributes->window - 1, length) : length,
            first = larger_of(strip.first - reach, 0),
            end = smaller_of(strip.first + count + (attributes->causal ? 0 : reach), length);
    int vectors = divide_up(count, LANES);
    Strip queries[WIDEST_HEAD], sums[WIDEST_HEAD], scores[KEYS], highest, totals = {0}, kept;
    for (int v = 0; v < vectors; v++) highest[v] = splat(LOWEST);
    rows_to_lanes(head_of(self->query, start + strip.first, attributes->query_offset + head * width),
                  self->query->width, count, width, attributes->scale, queries);
    for (int64_t key = first; key < end; key += KEYS) {
        int64_t keys = smaller_of(end - key, KEYS);
        Strided by_key = {head_of(self->key, start + key, attributes->key_offset + column), self->key->width,
                          1},
                by_column = {head_of(self->value, start + key, attributes->value_offset + column), 1,
                             self->value->width};
        multiply_strips(vectors, keys, by_key, queries, width, scores, NULL);
        for (int v = 0; v < vectors; v++) {
            if (self->bias->data || attributes->window || attributes->causal)
                confine(self, head, strip.first + v * LANES - key, keys, v, scores);
            kept[v] = weigh(scores, keys, v, &highest[v], &totals[v]);
        }
        multiply_strips(vectors, width, by_column, scores, keys, sums, key == first ? NULL : kept);
    }
    int64_t stride = attributes->heads * width;
    lanes_to_rows(sums, totals, count, width, self->result + (start + strip.first) * stride + head * width,
                  stride);
}

static void attend_strips(const void *work, int64_t first, int64_t end) {
    const Attention *self = work;
    int64_t heads = self->attributes->heads;
    for (int64_t item = first; item < end; item++) attend(self, self->strips[item / heads], item % heads);
}

static bool has_heads(const Tensor *tensor, int64_t tokens, int64_t offset, int64_t heads, int64_t width) {
    return tensor->count == tokens * tensor->width && offset >= 0 && offset <= tensor->width &&
           heads <= (tensor->width - offset) / width;
}

void text_attention(Call *call, const Attributes *attributes, const Tensor *inputs) {
    Attention self = {attributes, texts_of(call, &inputs[3], inputs), NULL, inputs, inputs + 1, inputs + 2,
                      inputs + 4};
    int64_t tokens = self.texts.tokens, heads = attributes->heads, kv_heads = attributes->kv_heads,
            width = attributes->key_width;
    require(call,
            heads > 0 && kv_heads > 0 && heads % kv_heads == 0 && width > 0 && width <= WIDEST_HEAD &&
                attributes->window >= 0 &&
                has_heads(self.query, tokens, attributes->query_offset, heads, width) &&
                has_heads(self.key, tokens, attributes->key_offset, kv_heads, width) &&
                has_heads(self.value, tokens, attributes->value_offset, kv_heads, width),
            "Attention's heads do not fit its tensors, or are wider than 256.");
    require(call,
            !self.bias->data || (self.bias->count == heads * self.bias->width && self.bias->width % 2 &&
                                 self.texts.longest <= self.bias->width / 2 + 1),
            "Attention's bias does not reach across the longest text.");
    Queries *strips = scratch(call, (tokens / STRIP + self.texts.count) * sizeof *strips);
    int64_t count = 0, pairs = 0;
    for (int64_t text = 0; text < self.texts.count; text++) {
        int64_t length = self.texts.starts[text + 1] - self.texts.starts[text];
        for (int64_t first = 0; first < length; first += STRIP) strips[count++] = (Queries){text, first};
        pairs += length * (length + LANES);
    }
    self.strips = strips, self.result = output_like(call, self.query, heads * width);
    in_parallel(&attributes->team, attend_strips, &self, count * heads, pairs * heads * width / 32);
}
