// The entry point of the OpenMP runtime that torch loaded, with an adapter for Intel's, which torch uses on Windows.
#include "call.h"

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
    // The runtime's `ident_t`, which describes a place in the source.
    static struct { int32_t unused, flags, more[2]; const char *source; } location = {0, 2, {0}, ";;;0;0;;"};
    intel.push_num_threads(&location, intel.thread_number(&location), threads);
    intel.fork_call(&location, 2, intel_worker, function, argument);
}

OpenMPEntry intel_openmp_entry(void *thread_number, void *push_num_threads, void *fork_call) {
    intel.thread_number = thread_number;
    intel.push_num_threads = push_num_threads;
    intel.fork_call = fork_call;
    return intel_parallel;
}
