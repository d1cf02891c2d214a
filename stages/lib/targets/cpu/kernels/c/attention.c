// Causal attention with grouped queries. It rotates a chunk's queries and keys, and adds the chunk to the
// caches.
#include "softmax.h"

// The queries of one key head that are worked on together, and the blocks of keys that they take.
typedef struct {
    int64_t row, head, first, count, first_block, end_block;
    void *gathered;
} Share;

typedef struct {
    const Attributes *attributes;
    const Tensor *query, *key, *value, *cos, *sin;
    const int32_t *last_positions, *real_counts;
    const float *sinks;
    int64_t length, positions, width, group, element_bytes;
    uint8_t *keys, *values;
    float *queries;  // Rotated and scaled, as [rows, key heads, length, group, width].
    Share *shares;
    float *result;
} Attention;

static int64_t first_position(const Attention *self, int64_t row) {
    return self->last_positions[row] + 1 - self->real_counts[row];
}

static int64_t cache_offset(const Attention *self, int64_t row, int64_t head, int64_t position) {
    return ((row * self->attributes->kv_heads + head) * self->positions + position) * self->width *
           self->element_bytes;
}

static float *query_at(const Attention *self, int64_t row, int64_t head, int64_t number) {
    return self->queries +
           ((row * self->attributes->kv_heads + head) * self->length * self->group + number) * self->width;
}

static const float *row_of(const Tensor *tensor, int64_t token) {
    return (const float *)tensor->data + token * tensor->width;
}

static void rotate(const Attention *self, int64_t token, const float *x, float scale, float *to) {
    int64_t half = self->attributes->turned / 2;
    for (int64_t i = 0; i < half; i += LANES) {
        Floats cos = load_some(row_of(self->cos, token) + i, half - i),
               sin = load_some(row_of(self->sin, token) + i, half - i);
        Floats a = load_some(x + i, half - i), b = load_some(x + half + i, half - i);
        store_some(to + i, (a * cos - b * sin) * scale, half - i);
        store_some(to + half + i, (b * cos + a * sin) * scale, half - i);
    }
    for (int64_t i = 2 * half; i < self->width; i += LANES)
        store_some(to + i, load_some(x + i, self->width - i) * scale, self->width - i);
}

static void put_in_cache(const Attention *self, const float *x, uint8_t *to) {
    if (self->element_bytes == 4) memcpy(to, x, 4 * self->width);
    else
        for (int64_t i = 0; i < self->width; i += LANES)
            store_halves((uint16_t *)to + i, load_some(x + i, self->width - i), self->width - i);
}

static void take_tokens(const void *work, int64_t first, int64_t end) {
    const Attention *self = work;
    const Attributes *attributes = self->attributes;
    int64_t width = self->width, group = self->group;
    for (int64_t token = first; token < end; token++) {
        int64_t row = token / self->length, column = token % self->length;
        if (column >= self->real_counts[row]) {
            memset(self->result + token * attributes->heads * width, 0,
                   attributes->heads * width * sizeof(float));
            continue;
        }
        for (int64_t head = 0; head < attributes->kv_heads; head++) {
            int64_t offset = cache_offset(self, row, head, first_position(self, row) + column);
            float *queries = query_at(self, row, head, column * group);
            // The key borrows the place of the queries on its way to the cache.
            rotate(self, token, row_of(self->key, token) + attributes->key_offset + head * width, 1, queries);
            put_in_cache(self, queries, self->keys + offset);
            put_in_cache(self, row_of(self->value, token) + attributes->value_offset + head * width,
                         self->values + offset);
            const float *given = row_of(self->query, token) + attributes->query_offset + head * group * width;
            for (int64_t q = 0; q < group; q++)
                rotate(self, token, given + q * width, attributes->scale, queries + q * width);
        }
    }
}

static void gather_share(const Attention *self, const Share *share, const float *sinks) {
    int64_t offset = cache_offset(self, share->row, share->head, 0), width = self->width;
    Queries queries = {
        self->attributes,
        self->keys + offset,
        self->values + offset,
        cache_offset(self, 0, 1, 0),
        self->element_bytes == 2,
        width,
        self->group,
        query_at(self, share->row, share->head, share->first),
        first_position(self, share->row) * self->group + share->first,
        share->count,
    };
    for (int64_t q = 0; q < share->count; q++)
        begin_gathering(gathered_at(share->gathered, q, width), width,
                        sinks ? sinks + share->head * self->group + (share->first + q) % self->group : NULL);
    for (int64_t block = share->first_block; block < share->end_block; block++)
        gather_block(&queries, block, share->gathered);
}

static void write_share(const Attention *self, const Share *share) {
    int64_t width = self->width, group = self->group;
    for (int64_t q = 0; q < share->count; q++) {
        const Gathered *gathered = gathered_at(share->gathered, q, width);
        int64_t token = share->row * self->length + (share->first + q) / group,
                head = share->head * group + (share->first + q) % group;
        float *to = self->result + (token * self->attributes->heads + head) * width;
        for (int64_t i = 0; i < width; i += LANES)
            store_some(to + i, load(gathered->sums + i) / gathered->total, width - i);
    }
}

static void attend_to_all_blocks(const void *work, int64_t first, int64_t end) {
    const Attention *self = work;
    for (const Share *share = self->shares + first; share < self->shares + end; share++) {
        gather_share(self, share, self->sinks);
        write_share(self, share);
    }
}

static void attend_to_one_block(const void *work, int64_t first, int64_t end) {
    const Attention *self = work;
    for (const Share *share = self->shares + first; share < self->shares + end; share++)
        gather_share(self, share, share->first_block == share->end_block ? self->sinks : NULL);
}

// Lists the shares, if `shares` is not NULL, and returns their number. `by_block` gives the queries a share
// without blocks, into which the rest will be merged, and then one for each block. `cost` grows by an
// estimate of the work.
static int64_t list_shares(const Attention *self, int64_t rows, bool by_block, Share *shares, int64_t *cost) {
    int64_t count = 0;
    for (int64_t row = 0; row < rows; row++) {
        int64_t queries = self->real_counts[row] * self->group, start = first_position(self, row);
        for (int64_t head = 0; head < self->attributes->kv_heads; head++) {
            for (int64_t first = 0; first < queries; first += QUERY_BLOCK) {
                Share share = {row, head, first, smaller_of(queries - first, QUERY_BLOCK)};
                int64_t lowest = horizon(self->attributes, start + first / self->group),
                        highest = start + (first + share.count - 1) / self->group;
                int64_t end = highest / KEY_BLOCK + 1;
                *cost += (highest + 1 - lowest) * self->width * (share.count + 16) / 40;
                share.first_block = lowest / KEY_BLOCK;
                for (share.end_block = by_block ? share.first_block : end; share.end_block <= end;
                     share.first_block = share.end_block++) {
                    if (shares) shares[count] = share;
                    count++;
                }
            }
        }
    }
    return count;
}

static void attend(Call *call, Attention *self, int64_t rows) {
    // A step of decoding has too few queries to keep the threads busy, so it shares out the blocks of keys.
    bool by_block = self->length == 1;
    int64_t cost = 0, count = list_shares(self, rows, by_block, NULL, &cost), width = self->width;
    int64_t each = smaller_of(self->length * self->group, QUERY_BLOCK);
    self->shares = scratch(call, count * sizeof(Share));
    list_shares(self, rows, by_block, self->shares, &(int64_t){0});
    void *gathered = scratch(call, count * each * gathered_bytes(width));
    for (int64_t index = 0; index < count; index++)
        self->shares[index].gathered = gathered_at(gathered, index * each, width);
    in_parallel(&self->attributes->team, by_block ? attend_to_one_block : attend_to_all_blocks, self, count,
                cost);
    for (const Share *share = self->shares, *end = share + count; by_block && share < end;) {
        const Share *whole = share++;
        for (; share < end && share->first_block < share->end_block; share++)
            for (int64_t q = 0; q < whole->count; q++)
                merge(gathered_at(whole->gathered, q, width), gathered_at(share->gathered, q, width), width);
        write_share(self, whole);
    }
}

static bool holds(const Tensor *tensor, int64_t tokens, int64_t offset, int64_t width) {
    return tensor->count == tokens * tensor->width && offset >= 0 && offset <= tensor->width - width;
}

void attention(Call *call, const Attributes *attributes, const Tensor *inputs) {
    const Tensor *keys = &inputs[3], *values = &inputs[4], *last_positions = &inputs[5],
                 *real_counts = &inputs[6], *sinks = &inputs[7];
    Attention self = {attributes, &inputs[0],           &inputs[1],        &inputs[2], &inputs[8],
                      &inputs[9], last_positions->data, real_counts->data, sinks->data};
    const char *misfit = "The attention's inputs do not fit each other.";
    int64_t heads = attributes->heads, kv_heads = attributes->kv_heads, half = attributes->turned / 2;
    require(call,
            self.query->rank == 3 && keys->rank == 4 && kv_heads > 0 && heads >= kv_heads &&
                heads % kv_heads == 0,
            misfit);
    int64_t rows = self.query->shape[0], tokens = rows * self.query->shape[1], width = keys->width;
    self.length = self.query->shape[1], self.positions = keys->shape[2], self.width = width;
    self.group = heads / kv_heads, self.element_bytes = keys->type == FLOAT16 ? 2 : 4;
    require(call,
            keys->shape[0] == rows && keys->shape[1] == kv_heads && values->count == keys->count &&
                width > 0 && width % 8 == 0,
            misfit);
    require(call, holds(self.query, tokens, attributes->query_offset, heads * width), misfit);
    require(call, holds(self.key, tokens, attributes->key_offset, kv_heads * width), misfit);
    require(call, holds(self.value, tokens, attributes->value_offset, kv_heads * width), misfit);
    require(call,
            !half || (half > 0 && 2 * half <= width && holds(self.cos, tokens, 0, half) &&
                      holds(self.sin, tokens, 0, half)),
            misfit);
    require(call,
            last_positions->count == rows && real_counts->count == rows &&
                (!sinks->data || sinks->count == heads),
            misfit);
    for (int64_t row = 0; row < rows; row++) {
        bool fits = self.real_counts[row] >= 0 && self.real_counts[row] <= self.length &&
                    self.last_positions[row] < self.positions;
        require(call, fits && first_position(&self, row) >= 0,
                "A token's position lies outside the context.");
    }
    self.result = output_like(call, 0, self.query, heads * width);
    self.keys = updated_state(call, 1, keys);
    self.values = updated_state(call, 2, values);
    self.queries = scratch(call, tokens * heads * width * sizeof(float));
    in_parallel(&attributes->team, take_tokens, &self, tokens, tokens * heads * width / 3);
    attend(call, &self, rows);
}
