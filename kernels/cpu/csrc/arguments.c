// Checks a call against its kernel's signature, and lays it out as the kernel's struct. call.h has the notation.
#include <stdio.h>
#include <string.h>

#include "call.h"

#define TEXT(...) #__VA_ARGS__
#define EXPANDED_TEXT(...) TEXT(__VA_ARGS__)
_Static_assert(sizeof(void *) == sizeof(int64_t), "every field of a call takes eight bytes");
_Static_assert(sizeof(struct { int64_t SIZES; }) == SIZE_COUNT * sizeof(int64_t), "SIZE_COUNT counts SIZES");

typedef struct { const char *start; int length; } Word;

// Takes the next word from the text. At a closing bracket, the word is empty.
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

// The first array whose shape names a size sets that size, and later arrays must agree with it.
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
        const Argument *bytes = &given[0], *type_number = &given[1], *codebook = &given[2];
        if (!is_bytes(bytes, 2) || !is_integer(type_number) || !is_bytes(codebook, 1)) return 0;
        const Matrix matrix = {
            .bytes = bytes->data,
            .codebook = codebook->data,
            .type = type_number->number,
            .rows = bytes->shape[0],
            .row_bytes = bytes->shape[1],
            .codebook_bytes = codebook->shape[0],
            .stride = bytes->shape[1] + bytes->row_gap,
        };
        memcpy(field, &matrix, sizeof matrix);
        return sizeof matrix / sizeof *field;
    }
    if (IS(kind, "Integer")) {
        if (!is_integer(given)) return 0;
        *field = given->number;
        return 1;
    }
    if (IS(kind, "Number")) {
        memcpy(field, &given->number, sizeof *field);
        return !strcmp(given->type, "number");
    }
    memcpy(field, &given->data, sizeof *field);
    if (IS(kind, "Maybe") && !strcmp(given->type, "none")) return 1;
    if (IS(kind, "Out") && !given->is_writable) return 0;
    return IS(type, given->type) && !given->row_gap && has_shape(call, given, shape);
}

int bind_arguments(const Kernel *kernel, const Argument *arguments, int count, Call *call, char problem[128]) {
    memset(call->sizes, -1, sizeof call->sizes);  // a size is unknown while it is negative
    int taken = 0, fields = 0;
    // An entry is `Kind(type, name, shape)` or `Kind(name)`.
    for (const char *text = kernel->signature; text[strspn(text, " ")]; text = strchr(text, ')') + 1) {
        const Word kind = next_word(&text);
        const Word type = next_word(&text);
        const Word name = *text == ')' ? type : next_word(&text);
        const int first = taken;
        taken += IS(kind, "Weights") ? 3 : 1;
        if (taken > count) continue;  // go on counting, for the message
        const int written = bind_entry(call, kind, type, text, arguments + first, call->fields + fields);
        if (!written) {
            snprintf(problem, 128, "%.*s has the wrong type or shape", name.length, name.start);
            return 0;
        }
        fields += written;
    }
    if (taken != count) snprintf(problem, 128, "it takes %d arguments, not %d", taken, count);
    return taken == count;
}
