// What the instruction sets of 64-bit Arm have in common: all but the products of bytes. vector.h says what
// each operation does.
#include <arm_neon.h>

// A tile of four tokens has 8 sums of integers and 8 of floats, which leaves half of the 32 registers for
// its operands. Attention's tile has 24 sums.
enum { LANES = 4, QUADS = 1, TOKEN_TILE = 4, STRIP_VECTORS = 4 };
typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));
typedef Ints Quad;

#define VECTOR_REGISTER "w"
#define ON_ANY_PROCESSOR  // A compiler has no use for the newer instructions in code that only makes calls.

// macOS knows a feature by a name, and Linux by a bit of one of its words of capabilities.
#ifdef __APPLE__
#include <sys/sysctl.h>
#define HAS_FEATURE(name, word, bit) has_feature("hw.optional.arm." name)
INLINE bool has_feature(const char *name) {
    int answer = 0;
    return !sysctlbyname(name, &answer, &(size_t){sizeof answer}, NULL, 0) && answer;
}
#else
#include <sys/auxv.h>
#define HAS_FEATURE(name, word, bit) (getauxval(word) >> (bit) & 1)
#endif

// `yield` takes no time on most cores, whereas this waits about as long as x86's `pause`.
INLINE void relax(void) { __asm__ volatile("isb"); }

#define GAINS_BY_READING_ONCE false

INLINE void prefetch_with_row(const uint8_t **row, const uint8_t *distant, const bool is_read_once) {
    __asm__ volatile("prfm pldl2keep, [%1]" : "+r"(*row) : "r"(distant));
}

INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE FloatQuad fused_quad(FloatQuad a, FloatQuad b, FloatQuad c) { return fused(a, b, c); }
INLINE Floats at_most(Floats x, Floats bound) { return vminq_f32(x, bound); }
INLINE Floats at_least(Floats x, Floats bound) { return vmaxq_f32(x, bound); }
INLINE Ints larger(Ints a, Ints b) { return vmaxq_s32(a, b); }
INLINE Ints nearest(Floats x) { return vcvtnq_s32_f32(x); }
INLINE float sum_of(Floats x) { return vaddvq_f32(x); }
INLINE float maximum_of(Floats x) { return vmaxvq_f32(x); }

INLINE Floats load_some(const float *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return vld1q_f32(from);
    return (Floats){count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

INLINE void store_some(float *to, Floats x, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) vst1q_f32(to, x);
    else
        UNROLLED_FOR (int lane = 0; lane < LANES - 1; lane++)
            if (lane < count) to[lane] = x[lane];
}

INLINE Floats widen_halves(uint16x4_t x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }

INLINE Floats load_halves(const uint16_t *from, int64_t count) {
    return widen_halves(count > 0 ? vld1_u16(from) : vdup_n_u16(0));
}

INLINE void store_halves(uint16_t *to, Floats x, int64_t count) {
    if (count > 0) vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

INLINE Floats widen_low_halves(Ints x) { return widen_halves(vmovn_u32((uint32x4_t)x)); }

INLINE Ints load_bytes(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(word))));
}

INLINE void store_bytes(int8_t *to, Ints x) {
    int32_t word = ((Ints)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t){0, 4, 8, 12}))[0];
    memcpy(to, &word, sizeof word);
}

INLINE Floats every_other(const Floats x[2], const bool odd) {
    return odd ? vuzp2q_f32(x[0], x[1]) : vuzp1q_f32(x[0], x[1]);
}

INLINE Ints join_quads(const Quad quads[QUADS]) { return quads[0]; }

INLINE Ints sum_quads(const Ints rows[4]) {
    return vpaddq_s32(vpaddq_s32(rows[0], rows[1]), vpaddq_s32(rows[2], rows[3]));
}

INLINE Ints sum_nibble_dots(const Ints rows[4]) { return sum_quads(rows); }

INLINE void transpose_quads(Ints rows[QUADS]) {}

// Returns the first eight bytes of two vectors, or else the last eight.
INLINE Ints join_halves(Ints a, Ints b, const bool last) {
    return (Ints)(last ? vzip2q_s64((int64x2_t)a, (int64x2_t)b) : vzip1q_s64((int64x2_t)a, (int64x2_t)b));
}

INLINE void transpose_within_quads(Ints rows[4]) {
    Ints evens[] = {vtrn1q_s32(rows[0], rows[1]), vtrn1q_s32(rows[2], rows[3])},
         odds[] = {vtrn2q_s32(rows[0], rows[1]), vtrn2q_s32(rows[2], rows[3])};
    UNROLLED_FOR (int half = 0; half < 2; half++) {
        rows[2 * half] = join_halves(evens[0], evens[1], half);
        rows[2 * half + 1] = join_halves(odds[0], odds[1], half);
    }
}

INLINE Ints nibbles_in(Ints words, bool odd) {
    return odd ? (Ints)vshrq_n_u8((uint8x16_t)words, 4) : words & 0x0F0F0F0F;
}

// The compiler loads each quad of activations once, for all the steps that use it.
INLINE Ints quad_with(const int32_t *words, const int word) { return vld1q_s32(words + word / 4 * 4); }

// An intrinsic takes its lane only as a literal.
#define BY_LANE(lane, intrinsic, ...)          \
    ((lane) == 0   ? intrinsic(__VA_ARGS__, 0) \
     : (lane) == 1 ? intrinsic(__VA_ARGS__, 1) \
     : (lane) == 2 ? intrinsic(__VA_ARGS__, 2) \
                   : intrinsic(__VA_ARGS__, 3))

INLINE Ints dot_join(Ints a, Ints b, int bits) { return a + b; }

INLINE Ints dot_end(Ints sum, int32_t start, int bits) { return sum; }
