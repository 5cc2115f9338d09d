// Checks a call against its kernel's signature, and lays it out as the kernel's struct. call.h has the notation.
#include <stdio.h>
#include <string.h>

#include "call.h"

#define TEXT(...) #__VA_ARGS__
#define EXPANDED_TEXT(...) TEXT(__VA_ARGS__)
_Static_assert(sizeof(void *) == sizeof(int64_t), "every field of a call takes eight bytes");
_Static_assert(sizeof(struct { int64_t SIZES; }) == SIZE_COUNT * sizeof(int64_t), "SIZE_COUNT counts SIZES");

typedef struct { const char *start; int length; } Word;

// Takes the next word from the text. At a closing bracket, that is empty.
static Word next_word(const char **text) {
    *text += strspn(*text, " ,(");
    Word word = {*text, (int)strcspn(*text, " ,()")};
    *text += word.length;
    return word;
}

static int is_word(Word word, const char *text, int length) {
    return word.length == length && !memcmp(word.start, text, length);
}
#define IS(word, text) is_word(word, text, strlen(text))

static int64_t *size_named(Call *call, Word name) {
    const char *names = EXPANDED_TEXT(SIZES);
    for (int i = 0; i < SIZE_COUNT; i++)
        if (is_word(next_word(&names), name.start, name.length)) return &call->sizes[i];
    return NULL;
}

// The first array with a size sets it, and later ones must agree.
static int has_shape(Call *call, const Argument *array, const char *shape) {
    for (int axis = 0; axis < array->axes; axis++) {
        int64_t *size = size_named(call, next_word(&shape));
        if (size && *size < 0) *size = array->shape[axis];
        if (!size || *size != array->shape[axis]) return 0;
    }
    return !next_word(&shape).length;
}

static int is_bytes(const Argument *array, int axes) { return !strcmp(array->type, "uint8_t") && array->axes == axes; }

static int is_integer(const Argument *given) {
    return !strcmp(given->type, "number") && given->number > -1e15 && given->number < 1e15;
}

// Writes the field or fields of one entry of a signature. Returns how many, or 0 if `given` does not fit.
static int bind_entry(Call *call, Word kind, Word type, const char *shape, const Argument *given, int64_t *field) {
    if (IS(kind, "Weights")) {
        if (!is_bytes(given, 2) || !is_integer(given + 1) || !is_bytes(given + 2, 1)) return 0;
        Matrix m = {given->data, given[2].data, given[1].number, given->shape[0], given->shape[1], given[2].shape[0]};
        memcpy(field, &m, sizeof m);
        return sizeof m / sizeof *field;
    }
    if (IS(kind, "Integer")) return is_integer(given) ? *field = given->number, 1 : 0;
    if (IS(kind, "Number")) return memcpy(field, &given->number, sizeof *field), !strcmp(given->type, "number");
    memcpy(field, &given->data, sizeof *field);
    if (IS(kind, "Maybe") && !strcmp(given->type, "none")) return 1;
    return IS(type, given->type) && (given->is_writable || !IS(kind, "Out")) && has_shape(call, given, shape);
}

int bind_arguments(const Kernel *kernel, const Argument *arguments, int count, Call *call, char problem[128]) {
    memset(call->sizes, -1, sizeof call->sizes);
    int taken = 0, fields = 0;
    for (const char *text = kernel->signature; text[strspn(text, " ")]; text = strchr(text, ')') + 1) {
        Word kind = next_word(&text), type = next_word(&text), name = *text == ')' ? type : next_word(&text);
        const Argument *given = arguments + (taken < count ? taken : 0);
        if ((taken += IS(kind, "Weights") ? 3 : 1) > count) continue;
        int written = bind_entry(call, kind, type, text, given, call->fields + fields);
        if (!written) return snprintf(problem, 128, "%.*s has the wrong type or shape", name.length, name.start), 0;
        fields += written;
    }
    if (taken != count) snprintf(problem, 128, "it takes %d arguments, not %d", taken, count);
    return taken == count;
}
