// Spreads work over torch's OpenMP threads. Threads claim pieces as they go, so a slow core holds nobody up.
#include <stdatomic.h>

#include "call.h"

#define LEAST_PIECE_COST 32768

const char OUT_OF_MEMORY[] = "out of memory";
OpenMPEntry openmp_parallel;

static struct {
    int32_t (*thread_number)(void *location);
    void (*push_num_threads)(void *location, int32_t thread, int32_t count);
    void (*fork_call)(void *location, int32_t arguments, void *function, ...);
} intel;

static void intel_worker(int32_t *thread, int32_t *bound, void (*function)(void *), void *argument) {
    function(argument);
}

static void intel_parallel(void (*function)(void *), void *argument, unsigned threads, unsigned flags) {
    static struct { int32_t unused, flags, more[2]; const char *source; } location = {0, 2, {0}, ";;;0;0;;"};
    intel.push_num_threads(&location, intel.thread_number(&location), threads);
    intel.fork_call(&location, 2, intel_worker, function, argument);
}

OpenMPEntry intel_openmp_entry(void *thread_number, void *push_num_threads, void *fork_call) {
    intel.thread_number = thread_number, intel.push_num_threads = push_num_threads, intel.fork_call = fork_call;
    return intel_parallel;
}

typedef struct {
    Work work;
    const void *context;
    int64_t count, least, shares;
    _Atomic int64_t next;
    const char *_Atomic error;
} Job;

static void claim_pieces(void *argument) {
    Job *job = argument;
    int64_t begin = atomic_load(&job->next);
    while (begin < job->count) {
        // Long pieces first, which keep the prefetcher going; short ones last, so that all threads end together.
        int64_t left = job->count - begin, piece = left / job->shares;
        piece = piece > job->least ? piece : job->least < left ? job->least : left;
        if (!atomic_compare_exchange_weak(&job->next, &begin, begin + piece)) continue;
        const char *error = job->work(job->context, begin, begin + piece);
        if (error) atomic_store(&job->error, error);
        begin = atomic_load(&job->next);
    }
}

const char *parallel_for(int threads, int64_t count, int64_t cost, Work work, const void *context) {
    int64_t least = LEAST_PIECE_COST / (cost + 1) + 1;
    if (count <= 0) return NULL;
    if (threads < 2 || !openmp_parallel || count < 2 * least) return work(context, 0, count);
    Job job = {work, context, count, least, 2 * threads, 0, NULL};
    openmp_parallel(claim_pieces, &job, threads, 0);
    return job.error;
}
