// A thread that loses its core in the middle of a job holds up all the others, for as long as hundreds of
// jobs would take. So each thread watches how much of its time it runs, and on a crowded machine jobs use
// fewer.
#pragma once

#include <stdint.h>

// The times at which a thread began to need its core: on the wall's clock, and on that of its own work.
typedef struct {
    int64_t wall, own;
} Watch;

int64_t nanoseconds(void);

Watch start_watch(void);
void stop_watch(Watch watch);
// Stops the watch and starts another, if it has run for long enough. Otherwise it costs next to nothing.
Watch lap_watch(Watch watch);

// Gives up one of so many threads if any has been crowded, or after a while tries one more again.
void review_crowding(int64_t threads);
void forget_crowding(void);

// Returns how many of so many threads a job should use.
int64_t uncrowded(int64_t threads);
