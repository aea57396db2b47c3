// Everyday helpers, as an engineer would first write them. functions.py has their ranges.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <stdint.h>

__device__ uint32_t bf16_round_bits(uint32_t bits) {
    uint32_t odd = (bits >> 16) & 1;
    return (bits + 0x7fff + odd) >> 16;
}

__device__ uint16_t f32_to_bf16(float x) {
    uint32_t bits = __float_as_uint(x);
    if (isnan(x)) return (bits >> 16) | 0x40;
    return bf16_round_bits(bits);
}

__device__ float2 q4_scaled(uint8_t q, float scale) {
    return make_float2(((q & 15) - 8) * scale, ((q >> 4) - 8) * scale);
}

__device__ void u4x8_in_order(uint32_t q, __half2* out) {
    for (int i = 0; i < 4; i++) {
        int low = (q >> (8 * i)) & 15, high = (q >> (8 * i + 4)) & 15;
        out[i] = __halves2half2(__int2half_rn(low - 8), __int2half_rn(high - 8));
    }
}

__device__ __half2 awq_pair(uint32_t q, __half2 zero, __half2 scale) {
    __half2 weights = __halves2half2(__int2half_rn(q & 15), __int2half_rn((q >> 16) & 15));
    return __hmul2(__hsub2(weights, zero), scale);
}

__device__ __half2 e4m3x2_to_half2(__nv_fp8x2_e4m3 pair) {
    return static_cast<__half2>(pair);
}

__device__ float e4m3_to_float(uint8_t byte) {
    int exponent = (byte >> 3) & 15, mantissa = byte & 7;
    if (exponent == 15 && mantissa == 7) return nanf("");
    float size = exponent == 0 ? ldexpf(mantissa / 8.0f, -6)
                               : ldexpf(1.0f + mantissa / 8.0f, exponent - 7);
    return (byte & 0x80) ? -size : size;
}

__constant__ int8_t mxfp4_values[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

__device__ uint32_t mxfp4_table(uint32_t q) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++)
        result |= (uint32_t)(uint8_t)mxfp4_values[(q >> (8 * i)) & 15] << (8 * i);
    return result;
}

__device__ uint32_t murmur_finaliser(uint32_t h) {
    h ^= h >> 16;
    h *= 0x85ebca6b;
    h ^= h >> 13;
    h *= 0xc2b2ae35;
    h ^= h >> 16;
    return h;
}

__device__ uint4 philox_round(uint4 counter, uint2 key) {
    uint64_t first = (uint64_t)0xd2511f53 * counter.x, second = (uint64_t)0xcd9e8d57 * counter.z;
    return make_uint4((second >> 32) ^ counter.y ^ key.x, second,
                      (first >> 32) ^ counter.w ^ key.y, first);
}

__device__ uint32_t pcg_output(uint64_t state) {
    uint32_t shifted = ((state >> 18) ^ state) >> 27, rotation = state >> 59;
    return (shifted >> rotation) | (shifted << (-rotation & 31));
}

__device__ void divmod_56(int n, int& quotient, int& remainder) {
    quotient = n / 56;
    remainder = n % 56;
}

__device__ uint32_t swizzle_128(uint32_t offset) {
    return offset ^ (((offset >> 7) & 7) << 4);
}

__device__ uint32_t morton_spread(uint32_t x) {
    x &= 0xffff;
    x = (x | (x << 8)) & 0x00ff00ff;
    x = (x | (x << 4)) & 0x0f0f0f0f;
    x = (x | (x << 2)) & 0x33333333;
    x = (x | (x << 1)) & 0x55555555;
    return x;
}

__device__ float softcap(float x) {
    return 30.0f * tanhf(x / 30.0f);
}

__device__ float silu(float x) {
    return x / (1.0f + expf(-x));
}

__device__ float swiglu(float gate, float up) {
    return silu(gate) * up;
}

__device__ __nv_bfloat162 silu_bf16x2(__nv_bfloat162 pair) {
    float2 x = __bfloat1622float2(pair);
    return __floats2bfloat162_rn(silu(x.x), silu(x.y));
}

__device__ __nv_bfloat16 silu_bf16(__nv_bfloat16 x) {
    return __float2bfloat16(silu(__bfloat162float(x)));
}
