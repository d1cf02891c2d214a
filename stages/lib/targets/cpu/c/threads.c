// Each thread starts on a part of its own, which keeps its reads in order, and then helps with the others'
// parts. The caller never waits for a worker that has not started, so a busy machine slows a job but cannot
// stall it.
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "vector.h"

enum { MOST_THREADS = 256, WORK_LINES = 10, MOST_AHEAD = 1 << 19, PAUSES_BEFORE_YIELDING = 256 };
// In nanoseconds: the least work that is worth another thread, the work in a range, and how long an idle
// worker polls.
enum { LEAST_SHARE = 1000, RANGE_COST = 8000, PATIENCE = 2000000 };

typedef enum { IDLE, OFFERED, BUSY, ASLEEP } State;

typedef struct {
    Task *task;
    const void *work;
    int64_t items, range;
    Team team;
} Job;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic State state;
    Job job;
    _Alignas(CACHE_LINE) _Atomic int64_t next;  // The first item of this thread's part that nobody has taken.
    sem_t alarm;
} Worker;

static Worker workers[MOST_THREADS];  // The first is the caller.
static int64_t started = 1;
static pthread_mutex_t one_caller = PTHREAD_MUTEX_INITIALIZER;

static bool change(Worker *worker, State from, State to) {
    return atomic_compare_exchange_strong(&worker->state, &from, to);
}

static void do_job(const Job *job, int64_t own) {
    for (int64_t offset = 0; offset < job->team.threads; offset++) {
        int64_t part = (own + offset) % job->team.threads, end = part_start(&job->team, job->items, part + 1),
                first;
        while ((first = atomic_fetch_add(&workers[part].next, job->range)) < end)
            job->task(job->work, first, smaller_of(first + job->range, end));
    }
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

// Waits a little for a worker to reach a state, and says whether it did. If not, other threads get the core
// first.
static bool poll_for(const Worker *worker, State state) {
    for (int pause = 0; pause < PAUSES_BEFORE_YIELDING; pause++, _mm_pause())
        if (worker->state == state) return true;
    sched_yield();
    return false;
}

// Fetches weights until the next job comes.
static void read_ahead(const Worker *self, const Team *team) {
    const uint8_t *halves[] = {upcoming_start(team, self - workers, 0),
                               upcoming_start(team, self - workers, 1)};
    int64_t bytes = smaller_of(part_start(team, team->upcoming_bytes / 2, 1), MOST_AHEAD);
    for (int64_t at = 0; at < bytes && self->state == IDLE; at += 4 * CACHE_LINE)
        for (int half = 0; half < 2; half++) prefetch(halves[half] + at, 4);
}

static void *work_for_ever(void *argument) {
    Worker *self = argument;
    for (int64_t idle_since = 0;;) {
        if (poll_for(self, OFFERED)) {
            idle_since = 0;
            if (!change(self, OFFERED, BUSY)) continue;
            Job job = self->job;
            prefetch(job.work, WORK_LINES);
            do_job(&job, self - workers);
            self->state = IDLE;
            read_ahead(self, &job.team);
        } else if (!idle_since) {
            idle_since = nanoseconds();
        } else if (nanoseconds() - idle_since > PATIENCE && change(self, IDLE, ASLEEP)) {
            sem_wait(&self->alarm);
            idle_since = 0;
        }
    }
    return NULL;
}

// Returns how many threads there are. If the system refuses one, the job makes do with fewer.
static int64_t start_workers(int64_t threads) {
    for (; started < threads; started++) {
        Worker *worker = &workers[started];
        worker->state = IDLE;
        sem_init(&worker->alarm, 0, 0);
        sigset_t all, before;  // Signals are for Python's threads.
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        pthread_t thread;
        int refusal = pthread_create(&thread, NULL, work_for_ever, worker);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (refusal) return started;
    }
    return threads;
}

static void forget_workers(void) { started = 1, pthread_mutex_init(&one_caller, NULL); }

__attribute__((constructor, target("no-avx"))) static void prepare_for_forks(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}

void in_parallel(const Team *team, Task *task, const void *work, int64_t items, int64_t cost) {
    int64_t threads =
        smaller_of(smaller_of(team->threads, MOST_THREADS), smaller_of(items, cost / LEAST_SHARE));
    if (threads <= 1) {
        if (items) task(work, 0, items);
        return;
    }
    pthread_mutex_lock(&one_caller);
    Job job = {task, work, items, larger_of(1, items / divide_up(cost, RANGE_COST)), *team};
    job.team.threads = start_workers(threads);
    for (int64_t part = 0; part < job.team.threads; part++)
        atomic_store_explicit(&workers[part].next, part_start(&job.team, items, part), memory_order_relaxed);
    for (Worker *worker = workers + 1; worker < workers + job.team.threads; worker++) {
        worker->job = job;
        if (atomic_exchange(&worker->state, OFFERED) == ASLEEP) sem_post(&worker->alarm);
    }
    do_job(&job, 0);
    for (Worker *worker = workers + 1; worker < workers + job.team.threads; worker++)
        if (!change(worker, OFFERED, IDLE))
            while (!poll_for(worker, IDLE) && worker->state == BUSY) continue;
    pthread_mutex_unlock(&one_caller);
}
