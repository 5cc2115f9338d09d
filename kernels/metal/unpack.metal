// Rows of a packed matrix, as the type OUT. A thread takes a span.
// sizes: how many rows are wanted, how many the matrix has, the spans in one, and whether `ids` says which.
kernel void unpack(device OUT* out, device const long* ids, device const uchar* weight, device const uchar* codebook,
                   constant long* sizes,
                   uint group [[threadgroup_position_in_grid]], uint worker [[thread_index_in_threadgroup]]) {
    long place = long(group) * THREADS + worker;
    long index = place / sizes[2];
    if (index >= sizes[0]) return;
    long row = sizes[3] ? ids[index] : index;
    row = row < 0 ? 0 : row < sizes[1] ? row : sizes[1] - 1;
    Span span = span_at<PACKED_AS>(weight, row, uint(sizes[2]), uint(place - index * sizes[2]), codebook);
    for (uint i = 0; i < 16; i++) put(out + place * 16 + i, span.codes[i / 4][i % 4] * span.scale - span.offset);
}
