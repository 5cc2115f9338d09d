// Every kernel's source starts with this. It keeps to what the shim in tests/support can also compile as C++.
#include <metal_stdlib>
using namespace metal;

#define LANES 32  // of a SIMD group, on every Apple GPU

// Metal's own bfloat needs macOS 14.
struct bf16 { ushort bits; };

inline float as_float(float x) { return x; }
inline float as_float(half x) { return float(x); }
inline float as_float(bf16 x) { return as_type<float>(uint(x.bits) << 16); }

inline void put(device float* to, float x) { *to = x; }
inline void put(device half* to, float x) { *to = half(x); }
inline void put(device bf16* to, float x) {
    uint bits = as_type<uint>(x);
    uint rounded = (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
    to->bits = ushort((bits & 0x7FFFFFFFu) > 0x7F800000u ? 0x7FC0u : rounded);  // rounding would carry a NaN away
}

// The sum over a threadgroup of `groups` SIMD groups. All of its threads must call it.
template <typename Shared>
inline float group_sum(float x, Shared scratch, uint worker, uint groups) {
    x = simd_sum(x);
    if (groups == 1) return x;
    if (worker % LANES == 0) scratch[worker / LANES] = x;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    x = simd_sum(worker % LANES < groups ? scratch[worker % LANES] : 0.0f);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return x;
}
