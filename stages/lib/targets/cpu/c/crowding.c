#include "crowding.h"

#include <stdatomic.h>
#include <sys/resource.h>
#include <time.h>

#include "vector.h"

// In nanoseconds. A PERIOD is several of the system's time slices. Each try of one more thread that fails
// doubles the wait before the next.
enum { PERIOD = 20000000, SHORTEST_WAIT = 4 * PERIOD, LONGEST_WAIT = 64 * PERIOD };
// A thread is crowded once it has lost a quarter of so many periods in a row. Less may be a passing visitor.
enum { BAD_PERIODS = 3 };

static _Alignas(CACHE_LINE) _Atomic int64_t ceiling = INT64_MAX;
static _Alignas(CACHE_LINE) atomic_bool is_crowded;
static _Atomic int64_t changed_at, wait = SHORTEST_WAIT, disk_reads;

static int64_t read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

int64_t nanoseconds(void) { return read_clock(CLOCK_MONOTONIC); }

Watch start_watch(void) { return (Watch){nanoseconds(), read_clock(CLOCK_THREAD_CPUTIME_ID)}; }

void stop_watch(Watch watch) {
    static _Thread_local int64_t needed, had, bad_periods;
    Watch now = start_watch();
    needed += now.wall - watch.wall, had += now.own - watch.own;
    if (needed < PERIOD) return;
    bad_periods = 4 * had < 3 * needed ? bad_periods + 1 : 0;
    if (bad_periods >= BAD_PERIODS) is_crowded = true;
    needed = had = 0;
}

Watch lap_watch(Watch watch) {
    if (nanoseconds() - watch.wall < PERIOD / 4) return watch;
    stop_watch(watch);
    return start_watch();
}

// A thread also loses time while weights come from the disk, and then more threads are better.
static bool has_read_the_disk(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return atomic_exchange(&disk_reads, usage.ru_majflt) != usage.ru_majflt;
}

void review_crowding(int64_t threads) {
    int64_t now = nanoseconds(), since = now - changed_at, used = uncrowded(threads);
    if (atomic_exchange(&is_crowded, false) && since > PERIOD && used > 1 && !has_read_the_disk()) {
        wait = since < SHORTEST_WAIT ? smaller_of(2 * wait, LONGEST_WAIT) : SHORTEST_WAIT;
        ceiling = used - 1;
        changed_at = now;
    } else if (used < threads && since > wait) {
        ceiling = used + 1 < threads ? used + 1 : INT64_MAX;
        changed_at = now;
    }
}

void forget_crowding(void) {
    ceiling = INT64_MAX;
    is_crowded = false;
}

int64_t uncrowded(int64_t threads) { return smaller_of(threads, ceiling); }
