// Up to four products for a few tokens, in float32. A SIMD group takes ROWS rows of one of them, for TOKENS tokens.
// EACH_FORMAT lists the formats that are compiled in. gpu/arguments.py explains the arguments.

#define PICK(name) (which == 0 ? name##0 : which == 1 ? name##1 : which == 2 ? name##2 : name##3)

// sizes: the tokens, the epilogue, the indices of the formats, each product's rows, and each product's units.
kernel void few_tokens(
    device float* out0, device float* out1, device float* out2, device float* out3,
    device const float* x0, device const float* x1, device const float* x2, device const float* x3,
    device const uchar* weight0, device const uchar* weight1, device const uchar* weight2, device const uchar* weight3,
    device const uchar* book0, device const uchar* book1, device const uchar* book2, device const uchar* book3,
    device const float* factors, constant long* sizes,
    uint group [[threadgroup_position_in_grid]], uint lane [[thread_index_in_threadgroup]]) {
    constant long* rows_of = sizes + 3;
    constant long* units_of = sizes + 7;
    uint epilogue = uint(sizes[1]);
    uint groups = (uint(sizes[0]) + TOKENS - 1) / TOKENS;
    uint first_token = group % groups * TOKENS;
    uint tokens = uint(sizes[0]) - first_token;

    // Finds this group's product. The grid has the rows of the first, then those of the second, and so on.
    uint which = 0;
    long first_row = group / groups * ROWS;
    for (; first_row >= rows_of[which]; which++) first_row -= (rows_of[which] + ROWS - 1) / ROWS * ROWS;
    long rows = rows_of[which];
    long first = first_token * rows + first_row;
    uint spans = 2 * uint(units_of[which]);
    uint live_rows = 0;  // a bit for each row that has to be read
    device float* out = PICK(out);
    device const float* x = PICK(x) + first_token * spans * 16;

    float results[TOKENS * ROWS];
    for (uint i = 0; i < TOKENS * ROWS; i++) {
        bool exists = i / ROWS < tokens && first_row + i % ROWS < rows;
        results[i] = exists && (epilogue & SCALED) ? factors[first + i / ROWS * rows + i % ROWS] : 1.0f;
        bool is_dead = epilogue == SCALED && results[i] == 0.0f;  // under a sparse gate
        if (exists && !is_dead) live_rows |= 1u << (i % ROWS);
    }
    uint passes = (epilogue & GATED) ? 2 : 1;
    if (live_rows == 0) passes = 0;
    for (; passes > 0; passes--) {
        float sums[TOKENS * ROWS];
        for (uint i = 0; i < TOKENS * ROWS; i++) sums[i] = 0.0f;
#define ADD_PRODUCTS(number, FORMAT, VALUES, BYTES) \
        if ((sizes[2] >> (2 * which) & 3) == number) \
            add_products<FORMAT, VALUES, BYTES>(sums, PICK(weight), PICK(book), first_row, live_rows, \
                                                x, tokens, spans, lane);
        EACH_FORMAT(ADD_PRODUCTS)
        for (uint i = 0; i < TOKENS * ROWS; i++) {
            float y = simd_sum(sums[i]);
            if (epilogue & (GELU | SILU))  // y * sigmoid of y, or for GELU of a cubic in y
                y /= 1.0f + exp((epilogue & SILU) ? -y : y * (-1.59576912f - 0.07135482f * y * y));
            results[i] *= y;
        }
        // The second pass of a gated product takes the second weight, with no activation.
        which = 1;
        epilogue = 0;
    }
    for (uint i = 0; i < TOKENS * ROWS; i++)
        if (lane == 0 && i / ROWS < tokens && first_row + i % ROWS < rows)
            out[first + i / ROWS * rows + i % ROWS] = results[i];
}
