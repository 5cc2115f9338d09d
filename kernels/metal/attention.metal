// Attention over a paged cache of the type CELL. A threadgroup takes one head of one query. Its SIMD groups take the
// keys in turns, each with an online softmax of its own, and a lane holds OWN neighbouring values of each vector.
#define OWN ((DIM + LANES - 1) / LANES)

kernel void attention(device float* out, device const float* q, device const CELL* k_pool, device const CELL* v_pool,
                      device const int* slots, device const int* lo, device const int* hi,
                      uint head [[threadgroup_position_in_grid]], uint worker [[thread_index_in_threadgroup]]) {
    threadgroup float peaks[SHARES], totals[SHARES], parts[SHARES * DIM];
    uint token = head / HEADS, kv_head = head % HEADS / (HEADS / KV_HEADS), share = worker / LANES;
    uint first = worker % LANES * OWN;
    float query[OWN], mixed[OWN], peak = -1e30f, total = 0.0f;
    for (uint i = 0; i < OWN; i++) {
        query[i] = first + i < DIM ? q[long(head) * DIM + first + i] : 0.0f;
        mixed[i] = 0.0f;
    }
    for (int place = lo[token] + int(share); place < hi[token]; place += SHARES) {
        long at = (long(slots[place]) * KV_HEADS + kv_head) * DIM + first;
        float score = 0.0f;
        for (uint i = 0; i < OWN; i++)
            if (first + i < DIM) score += query[i] * as_float(k_pool[at + i]);
        score = simd_sum(score);
        float higher = max(peak, score), weight = exp(score - higher), fading = exp(peak - higher);
        for (uint i = 0; i < OWN; i++)
            if (first + i < DIM) mixed[i] = mixed[i] * fading + weight * as_float(v_pool[at + i]);
        peak = higher;
        total = total * fading + weight;
    }
    if (first == 0) {
        peaks[share] = peak;
        totals[share] = total;
    }
    for (uint i = 0; i < OWN; i++)
        if (first + i < DIM) parts[share * DIM + first + i] = mixed[i];
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint i = 0; i < SHARES; i++) peak = max(peak, peaks[i]);
    for (uint column = worker; column < DIM; column += SHARES * LANES) {
        float sum = 0.0f, weights = 0.0f;
        for (uint i = 0; i < SHARES; i++) {
            sum += exp(peaks[i] - peak) * parts[i * DIM + column];
            weights += exp(peaks[i] - peak) * totals[i];
        }
        out[long(head) * DIM + column] = sum / weights;
    }
}
