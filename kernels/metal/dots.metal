// A lane's share of the products of ROWS rows with TOKENS tokens, in float32.

template <int FORMAT, uint VALUES, uint BYTES>
inline void add_products(thread float* sums, Bytes weight, Bytes codebook, long first_row, uint live_rows,
                         device const float* x, uint tokens, uint spans, uint lane) {
    for (uint span = lane; span < spans; span += LANES) {
        float4 inputs[TOKENS][4];
        float totals[TOKENS];
        for (uint token = 0; token < TOKENS; token++) {
            device const float4* own = (device const float4*)x + (min(token, tokens - 1) * spans + span) * 4;
            for (uint i = 0; i < 4; i++) inputs[token][i] = own[i];
            float4 total = inputs[token][0] + inputs[token][1] + inputs[token][2] + inputs[token][3];
            totals[token] = total[0] + total[1] + total[2] + total[3];
        }
        for (uint row = 0; row < ROWS; row++) {
            if (!(live_rows >> row & 1u)) continue;
            Span weights = span_at<FORMAT, VALUES, BYTES>(weight, first_row + row, spans, span, codebook);
            for (uint token = 0; token < TOKENS; token++) {
                float sum = 0.0f;
                for (uint i = 0; i < 4; i++) sum += dot(weights.codes[i], inputs[token][i]);
                sums[token * ROWS + row] += VALUES == 1 ? sum : sum * weights.scale - totals[token] * weights.offset;
            }
        }
    }
}
