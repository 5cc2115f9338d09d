// Weight types. Every quantized one unpacks to the same form: value = scale * code - minimum, by groups.
#pragma once

// name, GGML's number, values and bytes per block, values per group, bits per code (8 means signed), whether the
// minimum is stored (otherwise it puts zero in the middle of the codes), and the bytes of its codebook.
#define QUANTIZED_TYPES(X)                   \
    X(Q4_0, 2, 32, 18, 32, 4, 0)             \
    X(Q4_1, 3, 32, 20, 32, 4, 1)             \
    X(Q5_0, 6, 32, 22, 32, 5, 0)             \
    X(Q5_1, 7, 32, 24, 32, 5, 1)             \
    X(Q8_0, 8, 32, 34, 32, 8, 0)             \
    X(Q2_K, 10, 256, 84, 16, 2, 1)           \
    X(Q3_K, 11, 256, 110, 16, 3, 0)          \
    X(Q4_K, 12, 256, 144, 32, 4, 1)          \
    X(Q5_K, 13, 256, 176, 32, 5, 1)          \
    X(Q6_K, 14, 256, 210, 16, 6, 0)          \
    X(IQ2_XXS, 16, 256, 66, 32, 8, 0, 2048)  \
    X(IQ2_XS, 17, 256, 74, 16, 8, 0, 4096)   \
    X(IQ3_XXS, 18, 256, 98, 32, 8, 0, 1024)  \
    X(IQ4_NL, 20, 32, 18, 32, 8, 0)          \
    X(IQ3_S, 21, 256, 110, 32, 8, 0, 2048)   \
    X(IQ2_S, 22, 256, 82, 16, 8, 0, 8192)    \
    X(IQ4_XS, 23, 256, 136, 32, 8, 0)
#define DENSE_TYPES(X) X(F32, 0, 1, 4) X(F16, 1, 1, 2) X(BF16, 30, 1, 2)

#define AS_ENUM(name, number, ...) name = number,
enum { QUANTIZED_TYPES(AS_ENUM) DENSE_TYPES(AS_ENUM) };

typedef struct { int block_values, block_bytes, group, bits, has_minimum, codebook_bytes; } Format;

#define AS_FORMAT(name, number, ...) case name: return (Format){__VA_ARGS__};
INLINE Format format_of(int type) {
    switch (type) { QUANTIZED_TYPES(AS_FORMAT) DENSE_TYPES(AS_FORMAT) }
    return (Format){0};
}

INLINE int is_dense(int type) { return format_of(type).block_values == 1; }

INLINE int64_t row_offset(int type, uint64_t values) {
    return values / format_of(type).block_values * format_of(type).block_bytes;
}

INLINE int row_fits(int type, int64_t values, int64_t bytes) {
    Format f = format_of(type);
    return f.block_values && values % f.block_values == 0 && row_offset(type, values) == bytes;
}

INLINE int matrix_fits(const Matrix *m, int64_t width) {
    return m->type == (int)m->type && row_fits(m->type, width, m->row_bytes) &&
           m->codebook_bytes == format_of(m->type).codebook_bytes;
}
static const char BAD_ROW[] = "the rows do not have this type and width";

// SPECIALIZE(DENSE_TYPES, type) compiles the macro WITH_TYPE once for each type, with the type as a constant.
#define AS_CASE(name, ...) case name: WITH_TYPE(name); break;
#define SPECIALIZE(TYPES, type) switch (type) { TYPES(AS_CASE) }

// The first min(n, WIDE) values of a dense row from `at` on, the rest zero.
INLINE wide load_wide(int type, const void *row, int64_t at, int64_t n) {
    const int bytes = format_of(type).block_bytes;
    const uint8_t *values = (const uint8_t *)row + at * bytes;
    uint8_t padded[sizeof(wide)];
    if (n < WIDE) values = memcpy(memset(padded, 0, sizeof padded), values, n * bytes);
    return type == F32 ? LOAD(wide, values) : type == F16 ? wide_from_halves(values) : wide_from_brain_halves(values);
}

INLINE u16x8 to_brain_halves(f32x8 x) {
    u32x8 bits = (u32x8)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return CONVERT((u32x8)choose(x == x, (f32x8)rounded, splat(NAN)) >> 16, u16x8);
}

// Rounds floats to a type of 16 bits.
INLINE void store_halves_as(int type, uint8_t *out, const float *x, int64_t width) {
    for (int64_t i = 0; i < width; i += 8) {
        f32x8 values = load_some(x + i, width - i);
        u16x8 halves = type == F16 ? to_halves(values) : to_brain_halves(values);
        if (width - i >= 8) STORE(out + 2 * i, halves);
        else memcpy(out + 2 * i, &halves, 2 * (width - i));
    }
}

// 256 values of a row, laid out so that a lane is a group: lane g of codes[i] has the values 4i to 4i + 3 of group g.
// A dot product then needs no sums across lanes. With groups of 16, codes[4...] have the second eight groups.
#define CHUNK 256
typedef struct {
    i32x8 codes[8];
    f32x8 scales[2], minimums[2];  // the second vectors only with groups of 16
} Chunk;

// Where the 16 bytes that lane 0 has in codes[4 * part...] lie among the 256 in their own order.
INLINE int part_offset(int group, int part) { return part * (group == 32 ? 16 : 128); }

// The float16 at the start of each of eight blocks.
INLINE f32x8 gather_halves(const uint8_t *blocks, int stride) {
    u16x8 halves = {0};
    UNROLL for (int i = 0; i < 8; i++) halves[i] = LOAD(uint16_t, blocks + i * stride);
    return from_halves(halves);
}

INLINE f32x8 splat_half(const uint8_t *bytes) { return from_halves((u16x8){0} + LOAD(uint16_t, bytes)); }

// Bits [from, from + width) of each byte, moved to bit `to`.
INLINE i32x8 bit_field(i32x8 bytes, int from, int width, int to) {
    u32x8 moved = from > to ? (u32x8)bytes >> (from - to) : (u32x8)bytes << (to - from);
    return (i32x8)(moved & (((1u << width) - 1) << to) * 0x01010101u);
}

INLINE i32x8 shift_lanes(i32x8 x, u32x8 right) { return (i32x8)((u32x8)x >> right); }

// The lowest four bits of each lane, each as a byte.
INLINE u32x8 bits_as_bytes(u32x8 x) { return (x & 15) * 0x00204081 & 0x01010101; }

INLINE i32x8 eight_nibbles(const uint8_t *bytes) {
    return shift_lanes((i32x8){0} + LOAD(int32_t, bytes), (u32x8){0, 4, 8, 12, 16, 20, 24, 28}) & 15;
}

// What the codes of IQ4_NL and IQ4_XS stand for.
INLINE void look_up_levels(i32x8 codes[8]) {
    static const int8_t levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    UNROLL for (int i = 0; i < 8; i++) codes[i] = look_up(load_twice(levels), codes[i]);
}

// Eight groups of 16 bytes, whose low halves come before their high halves.
INLINE void unpack_nibbles(const uint8_t *first, int stride, i32x8 codes[8]) {
    load_by_lanes(first, stride, codes);
    UNROLL for (int i = 0; i < 4; i++)
        codes[i + 4] = bit_field(codes[i], 4, 4, 0), codes[i] = bit_field(codes[i], 0, 4, 0);
}

// Q4_0 to Q8_0, and IQ4_NL: eight blocks, each of a scale, perhaps an offset, perhaps 32 fifth bits, and the codes.
INLINE void unpack_small_blocks(int type, const uint8_t *blocks, Chunk *out) {
    const Format f = format_of(type);
    const uint8_t *rest = blocks + (f.has_minimum ? 4 : 2);
    out->scales[0] = gather_halves(blocks, f.block_bytes);
    out->minimums[0] = f.has_minimum ? -gather_halves(blocks + 2, f.block_bytes)
                                     : out->scales[0] * (float)(f.bits == 8 ? 0 : 1 << (f.bits - 1));
    if (type == Q8_0)
        UNROLL for (int i = 0; i < 2; i++) load_by_lanes(rest + 16 * i, f.block_bytes, out->codes + 4 * i);
    else unpack_nibbles(rest + (f.bits == 5 ? 4 : 0), f.block_bytes, out->codes);
    if (type == IQ4_NL) look_up_levels(out->codes);
    if (f.bits != 5) return;
    i32x8 fifth[4];
    load_by_lanes(rest, f.block_bytes, fifth);
    static const int8_t sixteen_if_any[16] = {0, 16, 16, 0, 16, 0, 0, 0, 16};
    const i32x8 first_bytes = (i32x8){0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101;
    UNROLL for (int i = 0; i < 8; i++) {
        i32x8 one_bit_each = look_up(fifth[0] >> i % 2 * 4, first_bytes + i / 2 * 0x01010101) & 0x08040201;
        out->codes[i] |= look_up(load_twice(sixteen_if_any), one_bit_each);
    }
}

// 32 bytes that belong to the even and then to the odd groups. Lane g of out[i] is word i of group g's sixteen.
INLINE void load_for_pairs(const uint8_t *bytes, i32x8 out[4]) {
    i32x8 even = load_twice(bytes), odd = load_twice(bytes + 16);
    i32x8 early = WITHIN_HALVES(even, odd, 0, 4, 1, 5), late = WITHIN_HALVES(even, odd, 2, 6, 3, 7);
    out[0] = WITHIN_HALVES(early, early, 0, 1, 0, 1), out[1] = WITHIN_HALVES(early, early, 2, 3, 2, 3);
    out[2] = WITHIN_HALVES(late, late, 0, 1, 0, 1), out[3] = WITHIN_HALVES(late, late, 2, 3, 2, 3);
}

// Q2_K and Q3_K: eight groups of 16, of which four pairs share the bits of 32 bytes.
INLINE void unpack_two_bits(const uint8_t *bytes, i32x8 codes[4]) {
    load_for_pairs(bytes, codes);
    UNROLL for (int i = 0; i < 4; i++)
        codes[i] = bit_field(shift_lanes(codes[i], (u32x8){0, 0, 2, 2, 4, 4, 6, 6}), 0, 2, 0);
}

INLINE void unpack_q2_k(const uint8_t *block, Chunk *out) {
    UNROLL for (int part = 0; part < 2; part++) {
        uint64_t factors = LOAD(uint64_t, block + 8 * part);
        out->scales[part] = from_bytes(factors & 0x0f0f0f0f0f0f0f0f) * splat_half(block + 80);
        out->minimums[part] = from_bytes(factors >> 4 & 0x0f0f0f0f0f0f0f0f) * splat_half(block + 82);
        unpack_two_bits(block + 16 + 32 * part, out->codes + 4 * part);
    }
}

INLINE void unpack_q3_k(const uint8_t *block, Chunk *out) {
    const uint64_t low = LOAD(uint64_t, block + 96), high = LOAD(uint32_t, block + 104);
    const u32x8 pair = {0, 0, 1, 1, 2, 2, 3, 3};
    i32x8 third[4];
    load_for_pairs(block, third);
    UNROLL for (int part = 0; part < 2; part++) {
        uint64_t top = ((high >> 4 * part & 0x03030303) | (high >> (4 * part + 2) & 0x03030303) << 32) << 4;
        out->scales[part] = (from_bytes((low >> 4 * part & 0x0f0f0f0f0f0f0f0f) | top) - 32) * splat_half(block + 108);
        out->minimums[part] = out->scales[part] * 4;
        unpack_two_bits(block + 32 + 32 * part, out->codes + 4 * part);
        UNROLL for (int i = 0; i < 4; i++)
            out->codes[4 * part + i] |= bit_field(shift_lanes(third[i], pair), 4 * part, 1, 2);
    }
}

// Q4_K and Q5_K: two float16 factors, 6-bit scales and minimums in twelve bytes, perhaps fifth bits, and the codes.
INLINE void unpack_k_block(int type, const uint8_t *block, Chunk *out) {
    const uint32_t six = 0x3f3f3f3f, four = 0x0f0f0f0f, top_two = 0x30303030;
    uint32_t scales = LOAD(uint32_t, block + 4), minimums = LOAD(uint32_t, block + 8),
             rest = LOAD(uint32_t, block + 12);
    uint64_t late_scales = (rest & four) | (scales >> 2 & top_two);
    uint64_t late_minimums = (rest >> 4 & four) | (minimums >> 2 & top_two);
    out->scales[0] = from_bytes((scales & six) | late_scales << 32) * splat_half(block);
    out->minimums[0] = from_bytes((minimums & six) | late_minimums << 32) * splat_half(block + 2);
    // Each 32 bytes hold two groups, in their low and their high halves.
    UNROLL for (int part = 0; part < 2; part++) {
        const uint8_t *codes = block + (type == Q5_K ? 48 : 16) + 16 * part;
        i32x8 a = join(LOAD(i32x4, codes), LOAD(i32x4, codes + 64)),
              b = join(LOAD(i32x4, codes + 32), LOAD(i32x4, codes + 96));
        i32x8 pairs[2] = {WITHIN_HALVES(a, b, 0, 4, 1, 5), WITHIN_HALVES(a, b, 2, 6, 3, 7)};
        UNROLL for (int i = 0; i < 2; i++) {
            i32x8 low = bit_field(pairs[i], 0, 4, 0), high = bit_field(pairs[i], 4, 4, 0);
            out->codes[4 * part + 2 * i] = WITHIN_HALVES(low, high, 0, 4, 1, 5);
            out->codes[4 * part + 2 * i + 1] = WITHIN_HALVES(low, high, 2, 6, 3, 7);
        }
    }
    if (type != Q5_K) return;
    UNROLL for (int i = 0; i < 8; i++) {
        i32x8 fifth = (i32x8){0} + LOAD(int32_t, block + 16 + 4 * i);
        out->codes[i] |= bit_field(shift_lanes(fifth, (u32x8){0, 1, 2, 3, 4, 5, 6, 7}), 0, 1, 4);
    }
}

INLINE void unpack_q6_k(const uint8_t *block, Chunk *out) {
    const u32x8 later = {0, 0, 0, 0, 4, 4, 4, 4};  // groups g and g + 4 share their bytes
    UNROLL for (int part = 0; part < 2; part++) {
        out->scales[part] = from_bytes(LOAD(uint64_t, block + 192 + 8 * part)) * splat_half(block + 208);
        out->minimums[part] = out->scales[part] * 32;
        UNROLL for (int g = 0; g < 4; g++) {
            i32x8 low = shift_lanes(load_twice(block + 64 * part + 16 * g), later);
            i32x8 high = shift_lanes(load_twice(block + 128 + 32 * part + g % 2 * 16), later);
            out->codes[4 * part + g] = bit_field(low, 0, 4, 0) | bit_field(high, g / 2 * 2, 2, 4);
        }
        transpose(out->codes + 4 * part);
    }
}

INLINE void unpack_iq4_xs(const uint8_t *block, Chunk *out) {
    i32x8 high = shift_lanes((i32x8){0} + LOAD(uint16_t, block + 2), (u32x8){0, 2, 4, 6, 8, 10, 12, 14}) & 3;
    out->scales[0] = to_floats((eight_nibbles(block + 4) | high << 4) - 32) * splat_half(block);
    out->minimums[0] = splat(0);
    unpack_nibbles(block + 8, 16, out->codes);
    look_up_levels(out->codes);
}

#include "formats_codebook.h"
#if WIDE == 16
#include "formats_avx512.h"
#endif

// A row of small blocks may end within a chunk. That is read on into the next row, since a copy would take longer.
INLINE void unpack_rest_of_row(int type, const Matrix *m, const uint8_t *blocks, int64_t bytes_left, Chunk *out) {
    const int size = format_of(type).block_bytes;
    uint8_t padded[8 * 34];
    if (__builtin_expect(m->bytes + m->rows * m->row_bytes - blocks < 8 * size, 0))
        blocks = memcpy(memset(padded, 0, 8 * size), blocks, bytes_left);
    unpack_small_blocks(type, blocks, out);
    if (bytes_left >= 8 * size) return;
    i32x8 is_inside = ((i32x8){0, 1, 2, 3, 4, 5, 6, 7} * size - (int32_t)bytes_left) >> 31;
    out->scales[0] = choose(is_inside, out->scales[0], splat(0));
    out->minimums[0] = choose(is_inside, out->minimums[0], splat(0));
}

// Unpacks the CHUNK values that start at `blocks`, in a row that stops at `end`. Those past it have a scale of zero.
INLINE void unpack(int type, const Matrix *m, const uint8_t *blocks, const uint8_t *end, Chunk *out) {
    const Format f = format_of(type);
#if WIDE == 16
    if (unpacks_wide(type)) return unpack_wide(type, blocks, out);
#endif
    if (f.block_values < CHUNK) unpack_rest_of_row(type, m, blocks, end - blocks, out);
    else if (f.codebook_bytes) unpack_by_codebook(type, blocks, m->codebook, out);
    else if (type == Q2_K) unpack_q2_k(blocks, out);
    else if (type == Q3_K) unpack_q3_k(blocks, out);
    else if (type == Q6_K) unpack_q6_k(blocks, out);
    else if (type == IQ4_XS) unpack_iq4_xs(blocks, out);
    else unpack_k_block(type, blocks, out);
}

// One copy for all callers that spend their time elsewhere.
NOT_INLINE void unpack_any(const Matrix *m, int64_t row, int64_t at, Chunk *out) {
    const uint8_t *start = m->bytes + row * m->row_bytes;
#define WITH_TYPE(T) unpack(T, m, start + row_offset(T, at), start + m->row_bytes, out)
    SPECIALIZE(QUANTIZED_TYPES, m->type)
#undef WITH_TYPE
}

INLINE void dequantize_groups(int group, const Matrix *m, int64_t row, int64_t first, int64_t width, float *out) {
    for (int64_t at = 0; at < width; at += CHUNK) {
        Chunk chunk;
        unpack_any(m, row, first + at, &chunk);
        uint8_t codes[CHUNK];
        UNROLL for (int part = 0; part < 2; part++) {
            transpose(chunk.codes + 4 * part);
            UNROLL for (int g = 0; g < 8; g++)
                STORE(codes + part_offset(group, part) + g * group, half_of(chunk.codes[4 * part + g % 4], g / 4));
        }
        for (int i = 0; i < min64(CHUNK, width - at); i += 8) {
            float scale = ((float *)chunk.scales)[i / group], minimum = ((float *)chunk.minimums)[i / group];
            STORE(out + at + i, from_bytes(LOAD(uint64_t, codes + i)) * scale - minimum);
        }
    }
}

// `width` values of a row from `first` on, which is a multiple of CHUNK.
static void dequantize_part(const Matrix *m, int64_t row, int64_t first, int64_t width, float *out) {
    if (format_of(m->type).group == 16) dequantize_groups(16, m, row, first, width, out);
    if (format_of(m->type).group == 32) dequantize_groups(32, m, row, first, width, out);
#define WITH_TYPE(T)                          \
    for (int64_t i = 0; i < width; i += WIDE) \
        store_wide(out + i, load_wide(T, m->bytes + row * m->row_bytes, first + i, width - i), width - i)
    SPECIALIZE(DENSE_TYPES, m->type)
#undef WITH_TYPE
}
