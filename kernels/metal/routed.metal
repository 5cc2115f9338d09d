// Products with the matrices of chosen experts. A SIMD group takes ROWS rows for one choice, with `add_products`.

// sizes: the rows of a matrix, its units, and how many choices read one input.
kernel void routed(device float* out, device const float* x, device const uchar* weight, device const uchar* book,
                   device const int* matrices, device const long* order, constant long* sizes,
                   uint group [[threadgroup_position_in_grid]], uint lane [[thread_index_in_threadgroup]]) {
    long rows = sizes[0], tiles = (rows + ROWS - 1) / ROWS;
    long choice = order[group / tiles];
    long first_row = group % tiles * ROWS;
    uint spans = 2 * uint(sizes[1]), live_rows = 0;
    float sums[ROWS];
    for (uint i = 0; i < ROWS; i++) {
        sums[i] = 0.0f;
        if (first_row + i < rows) live_rows |= 1u << i;
    }
    add_products<PACKED_AS>(sums, weight, book, matrices[choice] * rows + first_row, live_rows,
                            x + choice / sizes[2] * spans * 16, 1, spans, lane);
    for (uint i = 0; i < ROWS; i++) {
        float y = simd_sum(sums[i]);
        if (lane == 0 && first_row + i < rows) out[choice * rows + first_row + i] = y;
    }
}
