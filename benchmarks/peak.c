// Prints how many products of bytes a thread can sum in a second, with the kernels' own instructions and with
// nothing to load, unpack or scale.
#include <stdio.h>
#include <time.h>

#include "vector.h"

enum { SUMS = 12, ROUNDS = 20000000, BITS = 4 };

int main(void) {
    Ints sums[SUMS] = {0}, bytes = lane_numbers();
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int round = 0; round < ROUNDS; round++)
        UNROLLED_FOR (int i = 0; i < SUMS; i++) {
            __asm__ volatile(
                ""
                : "+" VECTOR_REGISTER(bytes));  // Otherwise the compiler would multiply only once.
            sums[i] = dot_step(sums[i], bytes, bytes, BITS);
        }
    UNROLLED_FOR (int i = 0; i < SUMS; i++) __asm__ volatile("" : : VECTOR_REGISTER(sums[i]));
    clock_gettime(CLOCK_MONOTONIC, &end);
    double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) * 1e-9;
    printf("%g\n", (double)ROUNDS * SUMS * VECTOR_BYTES / seconds);
}
