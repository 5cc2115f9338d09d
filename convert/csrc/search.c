/* The scale search of the K-quants, on many groups side by side so that it vectorizes.

   A lane does the float32 operations of ggml's scalar search in the same order, so it finds the same scale.
   That holds only without fused multiply-adds: see the compiler flags in pyproject.toml. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>

enum { LANES = 8, OFFSET_GROUP = 32, SIGNED_GROUP = 16 };

typedef float Lanes[LANES];

/* Unrolled first, this loop would no longer be vectorized. */
#define EACH_LANE(g) _Pragma("GCC unroll 1") for (int g = 0; g < LANES; g++)

static inline float code_of(float value, float lowest, float highest) {
    const float no_fraction_bits = 0x1.8p23f;
    value = value > lowest ? value : lowest;
    value = value < highest ? value : highest;
    return (value + no_fraction_bits) - no_fraction_bits;
}

static void transpose(Lanes *x, const float *groups, int size) {
    for (int i = 0; i < size; i++) EACH_LANE(g) x[i][g] = groups[g * size + i];
}

static inline void weighted_error(Lanes error, Lanes *x, Lanes *w, Lanes *codes, const Lanes scale, const Lanes offset) {
    Lanes sum = {0};
    for (int i = 0; i < OFFSET_GROUP; i++) EACH_LANE(g) {
        float miss = scale[g] * codes[i][g] + offset[g] - x[i][g];
        sum[g] += w[i][g] * (miss * miss);
    }
    EACH_LANE(g) error[g] = sum[g];
}

/* x ~ scale * code + offset, with codes from 0 to `top` and an offset of at most 0. Each trial spreads the group's
   range over a few more or fewer codes, and fits the two numbers to those codes by weighted least squares. */
static void fit_with_offset(const float *groups, float *scales, float *offsets, float top, float first, int trials) {
    Lanes x[OFFSET_GROUP], w[OFFSET_GROUP], codes[OFFSET_GROUP];
    Lanes squares = {0}, sum_w = {0}, sum_x = {0}, lowest = {0}, highest, density, scale, offset, least_error;
    transpose(x, groups, OFFSET_GROUP);
    EACH_LANE(g) highest[g] = x[0][g];
    for (int i = 0; i < OFFSET_GROUP; i++) EACH_LANE(g) {
        squares[g] += x[i][g] * x[i][g];
        lowest[g] = x[i][g] < lowest[g] ? x[i][g] : lowest[g];
        highest[g] = x[i][g] > highest[g] ? x[i][g] : highest[g];
    }
    EACH_LANE(g) density[g] = top / (highest[g] - lowest[g]), scale[g] = 1 / density[g], offset[g] = lowest[g];
    for (int i = 0; i < OFFSET_GROUP; i++) EACH_LANE(g) {
        w[i][g] = sqrtf(squares[g] / OFFSET_GROUP) + fabsf(x[i][g]);
        sum_w[g] += w[i][g];
        sum_x[g] += w[i][g] * x[i][g];
        codes[i][g] = code_of(density[g] * (x[i][g] - lowest[g]), 0, top);
    }
    weighted_error(least_error, x, w, codes, scale, offset);

    for (int trial = 0; trial < trials; trial++) {
        Lanes sum_c = {0}, sum_cc = {0}, sum_cx = {0}, determinant, new_scale, new_offset, error;
        EACH_LANE(g) density[g] = (first + 0.1f * trial + top) / (highest[g] - offset[g]);
        for (int i = 0; i < OFFSET_GROUP; i++) EACH_LANE(g) {
            float code = codes[i][g] = code_of(density[g] * (x[i][g] - offset[g]), 0, top), wc = w[i][g] * code;
            sum_c[g] += wc, sum_cc[g] += wc * code, sum_cx[g] += wc * x[i][g];
        }
        EACH_LANE(g) {
            determinant[g] = sum_w[g] * sum_cc[g] - sum_c[g] * sum_c[g];
            float free_scale = (sum_w[g] * sum_cx[g] - sum_x[g] * sum_c[g]) / determinant[g];
            float free_offset = (sum_cc[g] * sum_x[g] - sum_c[g] * sum_cx[g]) / determinant[g];
            new_scale[g] = free_offset > 0 ? sum_cx[g] / sum_cc[g] : free_scale;
            new_offset[g] = free_offset > 0 ? 0 : free_offset;
        }
        weighted_error(error, x, w, codes, new_scale, new_offset);
        EACH_LANE(g) {
            int better = (determinant[g] > 0) & (error[g] < least_error[g]);
            least_error[g] = better ? error[g] : least_error[g];
            scale[g] = better ? new_scale[g] : scale[g];
            offset[g] = better ? new_offset[g] : offset[g];
        }
    }
    EACH_LANE(g) {
        int constant = highest[g] == lowest[g];
        scales[g] = constant ? 0 : scale[g], offsets[g] = constant ? lowest[g] : offset[g];
    }
}

/* x ~ scale * code, with codes from -32 to 31, weighted by x squared. Each trial puts the peak near -32. */
static void fit_signed(const float *groups, float *scales) {
    Lanes x[SIGNED_GROUP], peak = {0}, scale = {0}, explained = {0};
    transpose(x, groups, SIGNED_GROUP);
    for (int i = 0; i < SIGNED_GROUP; i++) EACH_LANE(g) peak[g] = fabsf(x[i][g]) > fabsf(peak[g]) ? x[i][g] : peak[g];
    for (int trial = 0; trial < 19; trial++) {
        int tenths = trial == 0 ? 0 : trial < 10 ? trial - 10 : trial - 9; /* 0 first, which wins a tie */
        Lanes density, sum_cx = {0}, sum_cc = {0};
        EACH_LANE(g) density[g] = -(32 + 0.1f * tenths) / peak[g];
        for (int i = 0; i < SIGNED_GROUP; i++) EACH_LANE(g) {
            float code = code_of(density[g] * x[i][g], -32, 31), w = x[i][g] * x[i][g];
            sum_cx[g] += w * x[i][g] * code, sum_cc[g] += w * code * code;
        }
        EACH_LANE(g) {
            int better = (sum_cc[g] > 0) & ((trial == 0) | (sum_cx[g] * sum_cx[g] > explained[g] * sum_cc[g]));
            scale[g] = better ? sum_cx[g] / sum_cc[g] : scale[g];
            explained[g] = better ? scale[g] * sum_cx[g] : explained[g];
        }
    }
    EACH_LANE(g) scales[g] = fabsf(peak[g]) < 1e-15f ? 0 : scale[g];
}

static PyObject *fit(PyObject *module, PyObject *args) {
    Py_buffer values, out;
    int bits;
    if (!PyArg_ParseTuple(args, "y*w*i", &values, &out, &bits)) return NULL;
    const float *x = values.buf;
    float *scales = out.buf;
    Py_ssize_t size = bits == 6 ? SIGNED_GROUP : OFFSET_GROUP, groups = out.len / (2 * sizeof(float));
    int sound = bits >= 4 && bits <= 6 && groups % LANES == 0 && values.len == groups * size * (Py_ssize_t)sizeof(float);
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t at = 0; sound && at < groups; at += LANES) {
        if (bits == 6) fit_signed(x + at * size, scales + at);
        if (bits == 5) fit_with_offset(x + at * size, scales + at, scales + groups + at, 31, -0.5f, 16);
        if (bits == 4) fit_with_offset(x + at * size, scales + at, scales + groups + at, 15, -1.0f, 21);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&values);
    PyBuffer_Release(&out);
    if (!sound) return PyErr_Format(PyExc_ValueError, "the buffers do not hold whole %d-bit K-quant blocks", bits);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"fit", fit, METH_VARARGS, "fit(values, out, bits): float32 [groups, size] -> scales and offsets [2, groups]"},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_search", NULL, 0, methods};

PyMODINIT_FUNC PyInit__search(void) { return PyModule_Create(&definition); }
