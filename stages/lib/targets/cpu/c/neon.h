// The products of bytes with NEON's dot product. vector.h says what each operation does.
#include "arm.h"

enum { FEW_COLUMNS = 8 };

#define PROCESSOR_HAS_INSTRUCTIONS HAS_FEATURE("FEAT_DotProd", AT_HWCAP, 20)

// Both factors are signed. A nibble fits as it is, but a byte must be centred, and then needs no `start`.

INLINE Ints weights_in(Ints words, int bits, bool odd) {
    return bits == 4 ? nibbles_in(words, odd) : words ^ (Ints)vdupq_n_u8(128);
}

INLINE Ints dot_begin(int32_t start, int bits) { return vdupq_n_s32(bits == 4 ? start : 0); }

INLINE Ints dot_step(Ints sum, Ints weights, Ints activations, int bits) {
    return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)activations);
}

INLINE Ints dot_word(Ints sum, Ints weights, const int32_t *words, int word, bool is_reused, int bits) {
    int8x16_t bytes = (int8x16_t)weights, quad = (int8x16_t)quad_with(words, word);
    return BY_LANE(word % 4, vdotq_laneq_s32, sum, bytes, quad);
}
