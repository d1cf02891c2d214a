// Each thread starts on a part of its own, which keeps its reads in order, and then takes work from the ends
// of the others' parts. Nobody waits for a thread that has not started, so a busy machine cannot stall a job.
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#include "crowding.h"
#include "vector.h"

enum { MOST_THREADS = 256, WORK_LINES = 10, MOST_AHEAD = 1 << 18, PAUSES_BEFORE_YIELDING = 256 };
// A thread takes this fraction of what is left of a part, so that ranges get shorter towards a job's end.
enum { FRACTION = 3 };
// In nanoseconds: the least work that is worth another thread, the least that is worth a range, and how long
// an idle worker polls.
enum { LEAST_SHARE = 1000, LEAST_RANGE = 400, PATIENCE = 2000000 };
// Each thread's part of such a job takes a time slice or more, so even a crowded thread is of some help.
enum { LONG_PART = 2000000 };
// Operators keep rows on the stack, for which the defaults of macOS and musl are too small.
enum { STACK_BYTES = 8 << 20 };

typedef struct {
    _Alignas(8) uint32_t first;
    uint32_t end;
} Range;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic Range part;  // The items that nobody has taken yet.
    const void *_Atomic work;                 // That of the part's job. It is only a hint of what to fetch.
    _Alignas(CACHE_LINE) atomic_bool is_asleep;
    pthread_mutex_t lock;  // It guards the changes of `is_asleep`.
    pthread_cond_t alarm;
} Thread;

typedef struct {
    Task *task;
    const void *work;
    int64_t parts, least_range;
    Team team;
} Job;

static Thread threads[MOST_THREADS];  // The first is the caller, and the others are the workers.
static int64_t started = 1;
static _Alignas(CACHE_LINE) atomic_flag has_caller;
// A job lasts until all of its items are reported as done. So a worker may read it once it has taken some.
static _Alignas(CACHE_LINE) Job current;
static _Alignas(CACHE_LINE) _Atomic int64_t unfinished;

static _Thread_local int64_t own_number;
static _Thread_local bool has_more;

bool will_continue(void) { return has_more; }

const uint8_t *upcoming_start(const Team *team, int stream, int streams) {
    int64_t bytes = team->upcoming_bytes / streams;
    return team->upcoming + bytes * stream + bytes * own_number / uncrowded(team->threads);
}

static bool has_items(Range range) { return range.first < range.end; }

// Takes items from the start of a thread's own part, or from the end of another's. There may be none.
static Range take(int64_t number, int64_t least) {
    Range left = threads[number].part, taken, rest;
    do {
        if (!has_items(left)) return left;
        int64_t size = left.end - left.first, count = smaller_of(larger_of(size / FRACTION, least), size);
        taken = rest = left;
        if (number == own_number) taken.end = rest.first = left.first + count;
        else taken.first = rest.end = left.end - count;
    } while (!atomic_compare_exchange_weak(&threads[number].part, &left, rest));
    has_more = number == own_number && has_items(rest);
    return taken;
}

static void do_job(const Job *job, Range range) {
    int64_t done = 0;
    for (int64_t offset = 0; offset < job->parts;
         range = take((own_number + offset) % job->parts, job->least_range)) {
        if (has_items(range)) job->task(job->work, range.first, range.end), done += range.end - range.first;
        else if (++offset == job->parts) break;
    }
    unfinished -= done;
}

static bool has_work(void) { return has_items(threads[own_number].part); }
static bool is_finished(void) { return !unfinished; }

// Waits until the condition holds, or for about so many nanoseconds. It first fetches the upcoming weights.
INLINE bool wait_until(bool condition(void), const Team *team, int64_t patience) {
    if (team->upcoming) {
        const uint8_t *starts[STREAMS];
        for (int stream = 0; stream < STREAMS; stream++)
            starts[stream] = upcoming_start(team, stream, STREAMS);
        int64_t bytes = smaller_of(team->upcoming_bytes / STREAMS / team->threads, MOST_AHEAD);
        for (int64_t at = 0; at < bytes && !condition(); at += 4 * CACHE_LINE)
            for (int stream = 0; stream < STREAMS; stream++)
                prefetch_weights(starts[stream] + at, 4, GAINS_BY_READING_ONCE);
    }
    for (int64_t since = 0;; sched_yield()) {
        for (int pause = 0; pause < PAUSES_BEFORE_YIELDING; pause++, relax())
            if (condition()) return true;
        if (!since) since = nanoseconds();
        else if (nanoseconds() - since > patience) return false;
    }
}

// These two are functions of their own, so that a profile shows the waiting.
__attribute__((noinline)) static bool wait_for_work(const Team *team) {
    return wait_until(has_work, team, PATIENCE);
}

__attribute__((noinline)) static void wait_for_workers(const Team *team) {
    wait_until(is_finished, team, INT64_MAX);
}

// If a job comes just before this, the others take the thread's part.
static void sleep_until_woken(Thread *self) {
    pthread_mutex_lock(&self->lock);
    for (self->is_asleep = true; self->is_asleep;) pthread_cond_wait(&self->alarm, &self->lock);
    pthread_mutex_unlock(&self->lock);
}

static void wake(Thread *worker) {
    pthread_mutex_lock(&worker->lock);
    worker->is_asleep = false;
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->alarm);
}

static void *work_for_ever(void *argument) {
    Thread *self = argument;
    own_number = self - threads;
    for (;;) {
        Watch watch = start_watch();
        for (Job job = {0}; wait_for_work(&job.team); watch = lap_watch(watch)) {
            // Each line that another core has written takes long to come, so all are asked for at once.
            prefetch((const uint8_t *)&current, 1);
            prefetch(atomic_load_explicit(&self->work, memory_order_relaxed), WORK_LINES);
            Range range = take(own_number, 1);
            if (!has_items(range)) continue;
            job = current;
            do_job(&job, range);
        }
        stop_watch(watch);
        sleep_until_woken(self);
    }
    return NULL;
}

// Returns how many threads there are. If the system refuses one, the job makes do with fewer.
static int64_t start_workers(int64_t count) {
    for (; started < count; started++) {
        Thread *worker = &threads[started];
        worker->is_asleep = false;
        pthread_mutex_init(&worker->lock, NULL);
        pthread_cond_init(&worker->alarm, NULL);
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, STACK_BYTES);
        sigset_t all, before;  // Signals are for Python's threads.
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        pthread_t thread;
        int refusal = pthread_create(&thread, &attributes, work_for_ever, worker);
        pthread_attr_destroy(&attributes);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (refusal) return started;
    }
    return count;
}

static void forget_workers(void) {
    memset(threads, 0, started * sizeof *threads);
    started = 1;
    atomic_flag_clear(&has_caller);
}

__attribute__((constructor)) ON_ANY_PROCESSOR static void prepare_for_forks(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}

void in_parallel(const Team *team, Task *task, const void *work, int64_t items, int64_t cost) {
    int64_t wanted = cost > LONG_PART * team->threads ? team->threads : uncrowded(team->threads),
            parts = smaller_of(smaller_of(wanted, MOST_THREADS), smaller_of(items, cost / LEAST_SHARE));
    // While the workers serve another session, working alone is better than waiting.
    if (parts <= 1 || items > UINT32_MAX || atomic_flag_test_and_set(&has_caller)) {
        has_more = false;
        if (items) task(work, 0, items);
        return;
    }
    Job job = {task, work, start_workers(parts), divide_up(items * LEAST_RANGE, cost), *team};
    current = job;
    atomic_store_explicit(&unfinished, items, memory_order_relaxed);
    for (int64_t part = job.parts - 1; part >= 0; part--) {
        Range range = {items * part / job.parts, items * (part + 1) / job.parts};
        atomic_store_explicit(&threads[part].work, work, memory_order_relaxed);
        atomic_store_explicit(&threads[part].part, range, memory_order_release);
    }
    for (Thread *worker = threads + 1; worker < threads + job.parts; worker++)
        if (worker->is_asleep) wake(worker);
    do_job(&job, take(0, job.least_range));
    wait_for_workers(team);
    atomic_flag_clear_explicit(&has_caller, memory_order_release);
}
