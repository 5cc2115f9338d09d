// Reads GGML's blocks as they are stored. unpack.py has the same layouts in torch.

enum Format { F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K,
              IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS };
typedef device const uchar* Bytes;

// Sixteen neighbouring weights, each of which is code * scale - offset.
struct Span { float4 codes[4]; float scale, offset; };

constant float IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

// Most blocks are aligned to two bytes only.
inline uint short_at(Bytes at) { return *(device const ushort*)at; }
inline uint word_at(Bytes at) { return short_at(at) | short_at(at + 2) << 16; }
inline float half_at(Bytes at) { return float(*(device const half*)at); }
inline uint4 words_at(Bytes at) { return uint4(word_at(at), word_at(at + 4), word_at(at + 8), word_at(at + 12)); }
inline uint4 aligned_words_at(Bytes at) { return *(device const uint4*)at; }

// A field of each byte: the bits of `mask`, from the bit `low` on.
inline uint4 fields(uint4 words, uint low, uint mask) { return (words >> low) & (mask * 0x01010101u); }

// Sixteen bits, one to a byte.
inline uint4 spread(uint bits) {
    return ((uint4(bits, bits >> 4, bits >> 8, bits >> 12) & 15u) * 0x00204081u) & 0x01010101u;
}

inline Span span_of(uint4 bytes, float scale, float offset) {
    Span span;
    for (uint i = 0; i < 4; i++) span.codes[i] = float4(as_type<uchar4>(uint(bytes[i])));
    span.scale = scale;
    span.offset = offset;
    return span;
}

inline Span iq4_span(uint4 nibbles, float scale) {
    Span span = span_of(nibbles, scale, 0.0f);
    for (uint i = 0; i < 16; i++) span.codes[i / 4][i % 4] = IQ4_LEVELS[nibbles[i / 4] >> (i % 4 * 8) & 15u];
    return span;
}

// Gives seven signs their eighth, which makes the number of negative values even.
inline uint even_signs(uint seven) { return seven | (popcount(seven) & 1u) << 7; }

// The span `s` of a block of an IQ2 or IQ3 type.
template <int FORMAT>
inline Span codebook_span(Bytes block, uint s, Bytes codebook) {
    uint4 magnitudes = uint4(0u, 0u, 0u, 0u);
    uint signs = 0, steps = 0, group = s / 2;
    for (uint i = 0; i < 2; i++) {
        uint eight = 2 * s + i;  // which eight values of the block
        uint part = eight % 4;
        uint first = 0, second = 0;  // the codebook's two words for them
        uint eight_signs = 0;
        if (FORMAT == IQ2_XXS || FORMAT == IQ3_XXS) {
            uint extras = word_at(FORMAT == IQ2_XXS ? block + 6 + 8 * group : block + 66 + 4 * group);
            eight_signs = even_signs(extras >> (7 * part) & 127u);
            steps = extras >> 28;
            first = FORMAT == IQ2_XXS ? 2 * block[2 + 8 * group + part] : block[2 + 2 * eight];
            second = FORMAT == IQ2_XXS ? first + 1 : block[3 + 2 * eight];
        } else if (FORMAT == IQ2_XS) {
            uint both = short_at(block + 2 + 2 * eight);
            eight_signs = even_signs(both >> 9);
            steps = block[66 + group] >> (s % 2 * 4);
            first = 2 * (both & 511u);
            second = first + 1;
        } else if (FORMAT == IQ2_S) {
            eight_signs = block[34 + eight];
            steps = block[74 + group] >> (s % 2 * 4);
            first = 2 * (block[2 + eight] | (block[66 + group] >> (2 * part) & 3u) << 8);
            second = first + 1;
        } else {
            uint ninths = block[66 + group] >> (2 * part);
            eight_signs = block[74 + eight];
            steps = block[106 + group / 2] >> (group % 2 * 4);
            first = block[2 + 2 * eight] | (ninths & 1u) << 8;
            second = block[3 + 2 * eight] | (ninths & 2u) << 7;
        }
        magnitudes[2 * i] = ((device const uint*)codebook)[first];
        magnitudes[2 * i + 1] = ((device const uint*)codebook)[second];
        signs |= eight_signs << (8 * i);
    }
    // The marked bytes are negated as ~x + 1. No magnitude is 0, so nothing carries into the next byte.
    uint4 negative = spread(signs);
    float unit = FORMAT == IQ3_S ? 1.0f : FORMAT == IQ3_XXS ? 0.25f : 0.125f;
    float scale = float(2 * (steps & 15u) + 1) * half_at(block) * unit;
    return span_of(((magnitudes ^ (negative * 255u)) + negative) ^ 0x80808080u, scale, 128.0f * scale);
}

// The span `s` of a block. Dense weights count as blocks of one span.
template <int FORMAT>
inline Span read_span(Bytes block, uint s, Bytes codebook) {
    if (FORMAT == F32 || FORMAT == F16 || FORMAT == BF16) {
        Span span;
        for (uint i = 0; i < 4; i++) {
            if (FORMAT == F32) span.codes[i] = ((device const float4*)block)[i];
            if (FORMAT == F16) span.codes[i] = float4(((device const half4*)block)[i]);
            if (FORMAT == BF16) span.codes[i] = as_type<float4>(uint4(((device const ushort4*)block)[i]) << 16u);
        }
        span.scale = 1.0f;
        span.offset = 0.0f;
        return span;
    }
    if (FORMAT == Q8_0)
        return span_of(words_at(block + 2 + 16 * s) ^ 0x80808080u, half_at(block), 128.0f * half_at(block));
    if (FORMAT == Q4_0 || FORMAT == Q4_1 || FORMAT == Q5_0 || FORMAT == Q5_1) {
        bool has_minimum = FORMAT == Q4_1 || FORMAT == Q5_1;
        bool has_fifths = FORMAT == Q5_0 || FORMAT == Q5_1;
        Bytes data = block + (has_minimum ? 4 : 2);
        uint4 codes = fields(words_at(data + (has_fifths ? 4 : 0)), 4 * s, 15);
        if (has_fifths) codes = codes | (spread(short_at(data + 2 * s)) << 4u);
        float scale = half_at(block);
        return span_of(codes, scale, has_minimum ? -half_at(block + 2) : scale * (has_fifths ? 16.0f : 8.0f));
    }
    if (FORMAT == Q4_K || FORMAT == Q5_K) {
        uint group = s / 2;
        uint scale = block[4 + group % 4];
        uint minimum = block[8 + group % 4];
        uint rest = block[12 + group % 4];
        scale = group < 4 ? scale & 63u : (rest & 15u) | (scale >> 6) << 4;
        minimum = group < 4 ? minimum & 63u : rest >> 4 | (minimum >> 6) << 4;
        Bytes nibbles = block + (FORMAT == Q5_K ? 48 : 16) + s / 4 * 32 + s % 2 * 16;
        uint4 codes = fields(aligned_words_at(nibbles), group % 2 * 4, 15);
        if (FORMAT == Q5_K) codes = codes | (fields(aligned_words_at(block + 16 + s % 2 * 16), group, 1) << 4u);
        return span_of(codes, float(scale) * half_at(block), float(minimum) * half_at(block + 2));
    }
    if (FORMAT == Q2_K || FORMAT == Q3_K || FORMAT == Q6_K) {
        Bytes pairs = block + (FORMAT == Q2_K ? 16 : FORMAT == Q3_K ? 32 : 128);
        uint4 two = fields(words_at(pairs + s / 8 * 32 + s % 2 * 16), s & 6u, 3);
        if (FORMAT == Q2_K)
            return span_of(two, float(block[s] & 15) * half_at(block + 80), float(block[s] >> 4) * half_at(block + 82));
        if (FORMAT == Q3_K) {
            int steps = (block[96 + s % 8] >> (s / 8 * 4) & 15) | (block[104 + s % 4] >> (s / 4 * 2) & 3) << 4;
            float scale = float(steps - 32) * half_at(block + 108);
            return span_of(two | (fields(words_at(block + s % 2 * 16), s / 2, 1) << 2u), scale, 4.0f * scale);
        }
        float scale = float((block[192 + s] ^ 128) - 128) * half_at(block + 208);
        uint4 four = fields(words_at(block + s / 8 * 64 + s % 4 * 16), s & 4u, 15);
        return span_of(four | (two << 4u), scale, 32.0f * scale);
    }
    if (FORMAT == IQ4_NL) return iq4_span(fields(words_at(block + 2), 4 * s, 15), half_at(block));
    if (FORMAT == IQ4_XS) {
        uint group = s / 2;
        uint low = block[4 + group / 2] >> (group % 2 * 4) & 15u;
        float steps = float(low | (short_at(block + 2) >> (2 * group) & 3u) << 4) - 32.0f;
        return iq4_span(fields(words_at(block + 8 + 16 * group), s % 2 * 4, 15), steps * half_at(block));
    }
    return codebook_span<FORMAT>(block, s, codebook);
}

// A span of a matrix whose blocks have VALUES weights in BYTES bytes, and whose rows have `spans` spans.
template <int FORMAT, uint VALUES, uint BYTES>
inline Span span_at(Bytes weight, long row, uint spans, uint span, Bytes codebook) {
    const uint per_block = VALUES == 1 ? 1 : VALUES / 16;
    const uint size = VALUES == 1 ? 16 * BYTES : BYTES;
    Bytes block = weight + (row * (spans / per_block) + span / per_block) * size;
    return read_span<FORMAT>(block, span % per_block, codebook);
}
