// Spreads work over torch's OpenMP threads. Threads claim pieces as they go, so a slow core holds nobody up.
#include <stdatomic.h>

#include "call.h"

#define LEAST_PIECE_COST 32768

const char OUT_OF_MEMORY[] = "out of memory";
OpenMPEntry openmp_parallel;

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
