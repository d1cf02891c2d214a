// Runs jobs that read what other threads wrote in the job before, with pauses in which the workers sleep.
#include <stdlib.h>
#include <unistd.h>

#include "threads.h"

enum { ITEMS = 97, JOBS = 300, COST = 1000000000 };

typedef struct {
    const int *from;
    int *to;
} Work;

static void count_on(const void *work, int64_t first, int64_t end) {
    const Work *self = work;
    for (int64_t item = first; item < end; item++) self->to[item] = self->from[ITEMS - 1 - item] + 1;
    usleep(20);  // On a busy machine, the caller would otherwise do everything itself.
}

int main(int count, char **arguments) {
    static int counts[2][ITEMS];
    Team team = {atoi(arguments[1])};
    for (int job = 0; job < JOBS; job++) {
        in_parallel(&team, count_on, &(Work){counts[job % 2], counts[1 - job % 2]}, ITEMS, COST);
        if (job % 50 == 0) usleep(10000);
    }
    for (int item = 0; item < ITEMS; item++)
        if (counts[JOBS % 2][item] != JOBS) return 1;
}
