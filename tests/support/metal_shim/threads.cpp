// Runs a Metal kernel's threadgroups one after another. A thread runs until it has to wait for the others.
#include <setjmp.h>
#include <ucontext.h>

typedef void (*Kernel)(void** buffers, unsigned group, unsigned worker);
const unsigned LANES = 32, MAX_WORKERS = 1024, STACK_BYTES = 1 << 16;

struct Barrier { unsigned arrived, round; };
static struct { Barrier barrier; float values[2][LANES]; } simd_groups[MAX_WORKERS / LANES];
static Barrier whole_group, group_end;
static jmp_buf scheduler, resume[MAX_WORKERS];
static char stacks[MAX_WORKERS][STACK_BYTES];
static Kernel function;
static void** arguments;
static unsigned groups, workers, current, finished;
static bool has_moved;

static void pause() {
    if (!_setjmp(resume[current])) _longjmp(scheduler, 1);
}

static void wait(Barrier& barrier, unsigned count) {
    unsigned round = barrier.round;
    has_moved = true;
    if (++barrier.arrived == count) barrier = {0, round + 1};
    while (barrier.round == round) pause();
}

extern "C" void wait_for_threadgroup() { wait(whole_group, workers); }

extern "C" float simd_sum(float x) {
    auto& own = simd_groups[current / LANES];
    float *values = own.values[own.barrier.round % 2], sum = 0;
    values[current % LANES] = x;
    wait(own.barrier, LANES);
    for (unsigned lane = 0; lane < LANES; lane++) sum += values[lane];
    return sum;
}

static void work() {
    pause();
    for (unsigned group = 0; group < groups; group++) {
        function(arguments, group, current);
        wait(group_end, workers);
    }
    for (finished++;;) pause();
}

// Returns false if some threads wait at a barrier that the others never reach.
extern "C" bool dispatch(Kernel kernel, void** buffers, unsigned group_count, unsigned group_size) {
    function = kernel, arguments = buffers, groups = group_count, workers = group_size, finished = 0;
    whole_group = group_end = {};
    for (auto& each : simd_groups) each.barrier = {};
    for (current = 0; current < workers; current++) {
        static ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks[current], 0, STACK_BYTES};
        makecontext(&context, work, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
    do {
        has_moved = false;
        for (current = 0; current < workers; current++)
            if (!_setjmp(scheduler)) _longjmp(resume[current], 1);
    } while (has_moved);
    return finished == workers;
}
