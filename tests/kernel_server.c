// Runs kernel calls that arrive on stdin, so that the tests can reach a build that Python cannot load.
// Every buffer has exactly its size, for the address sanitizer. kernel_server.py is the other end.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "call.h"

typedef struct {
    char name[32];
    struct { double number; int64_t bytes, shape[4]; } arguments[MAX_ARGUMENTS];  // bytes is -1 without a buffer
} Request;

static void one_thread(void (*work)(void *), void *job, unsigned threads, unsigned flags) { work(job); }

int main(int argc, char **argv) {
    const Kernel *kernels = kernels_for(argv[1]);
    if (!kernels) return 2;
    openmp_parallel = one_thread;
    for (Request request; fread(&request, sizeof request, 1, stdin); fflush(stdout)) {
        const Kernel *kernel = kernels;
        while (strcmp(kernel->name, request.name)) kernel++;
        Call call = {.threads = 2};
        const char *word = kernel->signature;
        for (int i = 0; *word; i++, word += strcspn(word, " "), word += *word == ' ') {
            int64_t bytes = request.arguments[i].bytes;
            call.number[i] = request.arguments[i].number;
            if (bytes < 0) continue;
            call.data[i] = malloc(bytes);
            if (fread(call.data[i], 1, bytes, stdin) != (size_t)bytes) return 1;
            for (size_t axis = 2; axis < strcspn(word, " "); axis++)
                call.size[word[axis] - 'a'] = request.arguments[i].shape[axis - 2];
        }
        const char *error = kernel->run(&call);
        printf("%s\n", error ? error : "");
        for (int i = 0; i < MAX_ARGUMENTS; i++) {
            if (call.data[i]) fwrite(call.data[i], 1, request.arguments[i].bytes, stdout);
            free(call.data[i]);
        }
    }
    return 0;
}
