// The library's own threads. A step of decoding shares out hundreds of jobs of a few microseconds each, and
// ONNX Runtime's pool takes about as long as that to start and end one.
#pragma once

#include <stdint.h>

typedef void Task(const void *work, int64_t first, int64_t end);

typedef struct {
    int64_t threads;  // The caller is one of them.
    // The weights of the next product, if they are known. Between jobs, workers fetch the start of their
    // parts.
    const uint8_t *upcoming;
    int64_t upcoming_bytes;
} Team;

// Returns the first of the items that a thread starts on.
static inline int64_t part_start(const Team *team, int64_t items, int64_t part) {
    return items * part / team->threads;
}

// Returns where a thread will start on the upcoming weights, whose two halves a product reads side by side.
static inline const uint8_t *upcoming_start(const Team *team, int64_t part, int half) {
    return team->upcoming + team->upcoming_bytes / 2 * half +
           part_start(team, team->upcoming_bytes / 2, part);
}

// Runs a task over ranges that cover the items. `cost` estimates the nanoseconds that one thread takes for
// all. No result may depend on where the ranges are cut.
void in_parallel(const Team *team, Task *task, const void *work, int64_t items, int64_t cost);
