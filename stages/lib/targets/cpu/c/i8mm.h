// The products of bytes with Arm's int8 matrix instructions. Those include a dot product that takes unsigned
// weights as they are. vector.h says what each operation does.
#include "arm.h"

enum { FEW_COLUMNS = 3 };

#define PROCESSOR_HAS_INSTRUCTIONS HAS_FEATURE("FEAT_I8MM", AT_HWCAP2, 13)

INLINE Ints weights_in(Ints words, int bits, bool odd) { return bits == 4 ? nibbles_in(words, odd) : words; }

INLINE Ints dot_begin(int32_t start, int bits) { return vdupq_n_s32(start); }

INLINE Ints dot_step(Ints sum, Ints weights, Ints activations, int bits) {
    return vusdotq_s32(sum, (uint8x16_t)weights, (int8x16_t)activations);
}

INLINE Ints dot_word(Ints sum, Ints weights, const int32_t *words, int word, bool is_reused, int bits) {
    uint8x16_t bytes = (uint8x16_t)weights;
    int8x16_t quad = (int8x16_t)quad_with(words, word);
    return BY_LANE(word % 4, vusdotq_laneq_s32, sum, bytes, quad);
}

// One instruction multiplies eight bytes of two rows with eight of two columns, which is twice a dot
// product's work. So of two columns' sums, the first has rows 0 and 1 of both, and the second rows 2 and 3.
#define MULTIPLIES_PAIRS

INLINE void pair_rows(Ints rows[LANES]) {
    const Ints given[] = {rows[0], rows[1], rows[2], rows[3]};
    UNROLLED_FOR (int word = 0; word < LANES; word++)
        rows[word] = join_halves(given[word % 2 * 2], given[word % 2 * 2 + 1], word / 2);
}

// Centred weights spare each group its `start`.
INLINE Ints pair_weights(Ints words, int bits, bool odd) {
    return (Ints)vsubq_u8((uint8x16_t)weights_in(words, bits, odd), vdupq_n_u8(1 << (bits - 1)));
}

INLINE void pair_word(Ints sums[2], Ints weights, const int32_t *first, const int32_t *second,
                      const int word) {
    Ints columns = join_halves(quad_with(first, word), quad_with(second, word), word % 4 / 2);
    sums[word % 2] = vmmlaq_s32(sums[word % 2], (int8x16_t)weights, (int8x16_t)columns);
}

INLINE Ints pair_end(const Ints sums[2], const int column) {
    return column ? vuzp2q_s32(sums[0], sums[1]) : vuzp1q_s32(sums[0], sums[1]);
}
