// The library's own threads. A step of decoding shares out hundreds of jobs of a few microseconds each, and
// ONNX Runtime's pool takes about as long as that to start and end one.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef void Task(const void *work, int64_t first, int64_t end);

typedef struct {
    int64_t threads;  // The caller is one of them.
    // The weights of the next product, if they are known. A thread that waits fetches the start of its part.
    const uint8_t *upcoming;
    int64_t upcoming_bytes;
} Team;

// Runs a task over ranges that cover the items. `cost` estimates the nanoseconds that one thread takes for
// all. No result may depend on where the ranges are cut.
void in_parallel(const Team *team, Task *task, const void *work, int64_t items, int64_t cost);

// Tells a task whether its thread is likely to go on with the items that follow its range.
bool will_continue(void);

// A product reads its weights as several equal streams, side by side. For a single token there are this many.
enum { STREAMS = 4 };

// Returns where this thread will start on one of so many streams of the upcoming weights.
const uint8_t *upcoming_start(const Team *team, int stream, int streams);
