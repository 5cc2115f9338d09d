// Spreads work over torch's OpenMP threads. One thread leads, and all claim pieces of the jobs that it posts.
//
// A job ends when its pieces are done, whoever did them. So a core that is slow, or busy elsewhere, just does fewer.
#include <stdatomic.h>

#include "call.h"

#if defined(_WIN32)
#include <windows.h>
#define sched_yield SwitchToThread
#else
#include <sched.h>
#endif

#define LEAST_PIECE_COST 32768
#define SPINS_BEFORE_YIELDING 2000

const char OUT_OF_MEMORY[] = "out of memory";

// Items are numbered on from one job to the next, so a thread that comes late cannot claim a piece of the wrong one.
struct Crew {
    _Alignas(64) _Atomic int64_t posted, least, is_dismissed;
    Work work;  // these three stay as they are while a piece is claimed and not done
    const void *context;
    int64_t first;
    _Alignas(64) _Atomic int64_t claimed;
    _Alignas(64) _Atomic int64_t done;
    const char *_Atomic error;
    _Atomic int arrivals;
    Team team;
    Task task;
    const void *task_context;
};

static void wait_a_moment(int64_t spins) {
    if (spins > SPINS_BEFORE_YIELDING) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

// Returns whether there was anything left to claim.
static int do_a_piece(Crew *crew) {
    int64_t begin = crew->claimed, left = crew->posted - begin, least = crew->least;
    if (left <= 0) return 0;
    // Long pieces first, which keep the prefetcher going; short ones last, so that all threads end together.
    int64_t piece = left / (2 * crew->team.threads);
    piece = piece > least ? piece : least < left ? least : left;
    if (!atomic_compare_exchange_weak(&crew->claimed, &begin, begin + piece)) return 1;
    const char *error = crew->work(crew->context, begin - crew->first, begin - crew->first + piece);
    if (error) crew->error = error;
    crew->done += piece;
    return 1;
}

static void lead_or_help(void *argument) {
    Crew *crew = argument;
    if (!crew->arrivals++) {
        crew->error = crew->task(&crew->team, crew->task_context);
        crew->is_dismissed = 1;
    }
    for (int64_t spins = 0; !crew->is_dismissed; spins++) {
        if (do_a_piece(crew)) spins = 0;
        else wait_a_moment(spins);
    }
}

const char *gather(const Team *team, Task task, const void *context) {
    if (team->crew || team->threads < 2 || !openmp_parallel) return task(team, context);
    Crew crew = {.team = {team->threads, &crew}, .task = task, .task_context = context};
    openmp_parallel(lead_or_help, &crew, team->threads, 0);
    return crew.error;
}

typedef struct { Work work; const void *context; int64_t count, least; } Job;

static const char *post(const Team *team, const void *context) {
    const Job *job = context;
    Crew *crew = team->crew;
    if (!crew) return job->work(job->context, 0, job->count);
    crew->work = job->work, crew->context = job->context, crew->first = crew->posted, crew->least = job->least;
    crew->posted += job->count;
    while (do_a_piece(crew)) continue;
    for (int64_t spins = 0; crew->done < crew->posted; spins++) wait_a_moment(spins);
    return crew->error;
}

const char *parallel_for(const Team *team, int64_t count, int64_t cost, Work work, const void *context) {
    Job job = {work, context, count, LEAST_PIECE_COST / (cost + 1) + 1};
    if (count <= 0) return NULL;
    return count < 2 * job.least ? work(context, 0, count) : gather(team, post, &job);
}
