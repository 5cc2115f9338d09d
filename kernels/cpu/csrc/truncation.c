// Keeps the process alive when another program cuts short a file that weights are mapped from, as `cp` does.
//
// Reading past the new end raises SIGBUS. The handler puts zeros in the place of the rest of that mapping and sets the
// mapping's flag. Python then raises an error in place of the result.
#include "call.h"

#ifdef _WIN32
void guard_mapping(char *has_failed, uintptr_t start, uintptr_t stop) {}  // Windows does not let a mapped file be cut
#else
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_MAPPINGS 4096

static volatile struct { uintptr_t start, stop; char *has_failed; } mappings[MAX_MAPPINGS];  // free if `stop` is 0
static struct sigaction earlier_action;
static uintptr_t page_size;

static void on_bus_error(int signal_number, siginfo_t *info, void *context) {
    const uintptr_t address = (uintptr_t)info->si_addr;
    const uintptr_t page = address - address % page_size;
    for (int i = 0; i < MAX_MAPPINGS; i++) {
        if (address < mappings[i].start || address >= mappings[i].stop) continue;
        *mappings[i].has_failed = 1;
        const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANON | MAP_NORESERVE;
        if (mmap((void *)page, mappings[i].stop - page, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED) return;
    }
    // The fault is somebody else's, so the earlier handler gets it.
    sigaction(SIGBUS, &earlier_action, NULL);
    raise(SIGBUS);
}

static void install_handler(void) {
    page_size = sysconf(_SC_PAGESIZE);
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    sigaction(SIGBUS, &action, &earlier_action);
}

void guard_mapping(char *has_failed, uintptr_t start, uintptr_t stop) {
    if (!page_size) install_handler();
    const char *owner = stop ? NULL : has_failed;  // to add a guard, this finds a free entry
    for (int i = 0; i < MAX_MAPPINGS; i++) {
        if (mappings[i].has_failed != owner) continue;
        mappings[i].stop = 0;
        mappings[i].start = start;
        mappings[i].has_failed = stop ? has_failed : NULL;
        mappings[i].stop = stop;
        return;
    }
}
#endif
