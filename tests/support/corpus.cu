// Ordinary CUDA C++. Each kernel runs as 3 blocks of 96 threads on 4,096 random words, and writes
// to 4,096 zeroed words. None of them depends on the order in which threads run.
#include <cassert>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
namespace cg = cooperative_groups;

#define KERNEL(name) extern "C" __global__ void name(const unsigned* __restrict__ in, unsigned* out)
#define I (blockIdx.x * blockDim.x + threadIdx.x)
#define T threadIdx.x

KERNEL(collatz) {
    unsigned long long x = in[I] % 10000 + 1;
    int steps = 0;
    while (x != 1) { x = x & 1 ? 3 * x + 1 : x / 2; if (++steps == 150) break; }
    out[I] = steps;
}

KERNEL(switches) {
    unsigned x = in[I];
    for (int k = 0; k < 20; k++) {
        switch ((x >> k) % 9) {
            case 0: x = __brev(x); break;
            case 1: x += __popc(x); continue;
            case 2: x ^= x >> 7;
            case 3: x = __byte_perm(x, k, 0x1432); break;
            case 4: if (k > 12) { out[I] = x; return; } break;
            case 5: x = __umulhi(x, 2654435761u) + __ffs(x); break;
            case 6: x = __funnelshift_l(x, ~x, k); break;
            default: x = x / (k + 1) - x % 1000;
        }
        x += in[k];
    }
    out[I] = ~x;
}

KERNEL(local_sort) {
    short items[13];
    for (int k = 0; k < 13; k++) items[k] = in[I * 13 + k];
    for (int k = 1; k < 13; k++)
        for (int j = k; j > 0 && items[j] < items[j - 1]; j--) {
            short kept = items[j]; items[j] = items[j - 1]; items[j - 1] = kept;
        }
    out[I] = items[in[I] % 13];
}

struct Mixed { char tag; double weight; short pair[3]; };
__device__ __noinline__ Mixed mix(Mixed m, int k) { m.pair[k % 3] += m.tag; m.weight *= 1.5; return m; }
__device__ __noinline__ unsigned through(unsigned* p, int k) { return p[k] += k; }
__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__device__ __noinline__ unsigned odd(unsigned n, unsigned* sum);
__device__ __noinline__ unsigned even(unsigned n, unsigned* sum) {
    unsigned own = n;
    return n ? odd(n - 1, &own) * 3 + (*sum += own) : 1;
}
__device__ __noinline__ unsigned odd(unsigned n, unsigned* sum) { return n ? even(n / 2, sum) ^ ++*sum : 7; }

KERNEL(calls) {
    __shared__ unsigned cells[96];
    unsigned own[2] = {in[I], 5}, sum = 0;
    cells[T] = T;
    Mixed m = mix({char(in[I]), double(in[I + 1]), {1, -2, 3}}, T);
    unsigned* anywhere = T % 3 == 0 ? own : T % 3 == 1 ? cells + T - 1 : out + 2000 + I;
    out[I] = m.pair[T % 3] + (unsigned long long)m.weight + through(anywhere, 1) + own[1];
    out[300 + I] = fibonacci(in[I] % 11);
    out[600 + I] = even(in[I] % 40, &sum) + sum;
}

__device__ unsigned twice(unsigned x) { return 2 * x; }
__device__ unsigned square(unsigned x) { return x * x; }
__device__ unsigned (*operations[])(unsigned) = {twice, square};
struct Shape { __device__ virtual int area(int k) const = 0; };
struct Box : Shape { __device__ int area(int k) const override { return k * k; } };
struct Line : Shape { __device__ int area(int k) const override { return -k; } };
__device__ __noinline__ int measure(const Shape& shape, int k) { return shape.area(k); }

KERNEL(indirect) {
    out[I] = operations[in[I] & 1](in[I]) + (in[I] & 2 ? measure(Box(), T) : measure(Line(), T));
}

__constant__ short primes[6] = {2, 3, 5, 7, -11};
__constant__ float weights[2][2] = {{0.5f, -1.25f}, {3.0f}};
__device__ long long table[3] = {-1, 1ll << 40, 9};
__device__ const char* words[] = {"warp", "block"};
__device__ long long* middle = table + 1;

KERNEL(variables) {
    assert(T < 96);
    out[I] = primes[T % 6] * weights[T & 1][T >> 1 & 1] + 100 + (table[T % 3] >> 20) + words[T & 1][T % 4] + middle[1];
}

KERNEL(bitonic) {
    extern __shared__ unsigned keys[];
    __shared__ unsigned char parity[3];
    if (T < 64) keys[T] = in[I];
    if (T < 3) parity[T] = T;
    __syncthreads();
    for (unsigned k = 2; k <= 64; k *= 2)
        for (unsigned j = k / 2; j; j /= 2) {
            unsigned other = T ^ j;
            if (T < 64 && other > T && (keys[T] > keys[other]) == !(T & k)) {
                unsigned kept = keys[T]; keys[T] = keys[other]; keys[other] = kept;
            }
            __syncthreads();
        }
    out[I] = keys[T % 64] + parity[T % 3] + __syncthreads_count(in[I] & 1) +
             1000 * __syncthreads_and(T < 96) + 2000 * __syncthreads_or(T == 200);
}

KERNEL(warps) {
    unsigned x = in[I], lane = T % 32, some = __ballot_sync(~0u, x & 1);
    if (x & 1) x += __reduce_add_sync(some, x) + __shfl_sync(some, x, __ffs(some) - 1);
    else x ^= __match_any_sync(~some, x & 6) + __all_sync(~some, x & 2);
    for (int d = 1; d < 32; d *= 2) { unsigned y = __shfl_up_sync(~0u, x, d); if (lane >= d) x += y; }
    if (T < 32) for (int d = 16; d; d /= 2) x += __shfl_down_sync(~0u, x, d);
    auto tile = cg::tiled_partition<8>(cg::this_thread_block());
    for (int k = 0; k < tile.meta_group_rank() % 3; k++) x += cg::reduce(tile, x >> 3, cg::greater<unsigned>());
    out[I] = x + (unsigned)__shfl_xor_sync(~0u, 0.5 * in[I], 5);
}

KERNEL(atomics) {
    __shared__ unsigned bins[16];
    if (T < 16) bins[T] = 0;
    __syncthreads();
    for (int k = I; k < 4096; k += 288) atomicAdd(&bins[in[k] % 16], 1);
    __syncthreads();
    if (T < 16) atomicAdd(out + T, bins[T]);
    atomicMax((int*)out + 16, (int)in[I]); atomicXor(out + 17, in[I]); atomicInc(out + 18, 99);
    atomicAdd((float*)out + 19, float(T)); atomicAdd((double*)out + 10, 0.25 * T);
    atomicAdd((unsigned long long*)out + 11, (unsigned long long)in[I] << 8);
    atomicAdd((__half*)out + 49, __float2half(1)); atomicAdd((__nv_bfloat162*)out + 25, __float2bfloat162_rn(T == 7));
    unsigned seen = out[4095], old;
    do { old = seen; seen = atomicCAS(out + 26, old, old + T); } while (seen != old);
}

KERNEL(lock) {
    while (atomicCAS(out, 0, 1)) {}
    __threadfence();
    *(volatile unsigned*)(out + 1) += in[I];
    __threadfence();
    atomicExch(out, 0);
}

KERNEL(pipeline) {
    __shared__ uint4 stages[2][96];
    unsigned sum = 0;
    __pipeline_memcpy_async(&stages[0][T], (const uint4*)in + T, 16);
    __pipeline_commit();
    for (int k = 0; k < 6; k++) {
        __pipeline_memcpy_async(&stages[k + 1 & 1][T], (const uint4*)in + 96 * (k + 1) + T, 16, 4);
        __pipeline_commit();
        __pipeline_wait_prior(1);
        __syncthreads();
        uint4 v = stages[k & 1][95 - T];
        sum = sum * 3 + v.x + (v.y ^ v.z) + v.w;
        __syncthreads();
    }
    __pipeline_wait_prior(0);
    out[I] = sum;
}

KERNEL(narrow_types) {
    float a = (int)in[I] * 1e-8f, b = (int)in[I + 300] * 1e-9f;
    __half2 h = __floats2half2_rn(a, b);
    h = __hfma2(h, __lowhigh2highlow(h), __hmax2(h, __habs2(__hneg2(h))));
    __nv_bfloat162 g = __hfma2(__floats2bfloat162_rn(a, b), __float2bfloat162_rn(b), __float2bfloat162_rn(1));
    ((__half2*)out)[I] = __hgt(h.x, h.y) ? h : __hgeu2(h, __float2half2_rn(1));
    ((__nv_bfloat162*)out)[300 + I] = __hadd2_rn(g, g);
    char4 c = ((const char4*)in)[I];
    ((uchar4*)out)[600 + I] = make_uchar4(c.w, c.x / 3, c.y * c.z, __half2int_rd(h.x));
    ((double2*)out)[300 + I] = make_double2(__dsqrt_ru(fabs(a)), __ddiv_rd(a, 3));
    out[2400 + I] = __vsadu4(in[I], in[T]) + __vaddss2(in[I], in[T]) + __vcmpgtu4(in[I], in[T]) + __dp4a(in[I], in[T], 1u);
    unsigned __int128 wide = (unsigned __int128)((const unsigned long long*)in)[I] * ((const unsigned long long*)in)[T];
    out[2700 + I] = (wide + (wide >> 3)) / (in[I] | 1) >> 40;
}

KERNEL(libraries) {
    using Sort = cub::BlockRadixSort<unsigned, 96, 2>;
    using Scan = cub::BlockScan<unsigned, 96>;
    __shared__ union { Sort::TempStorage sort; Scan::TempStorage scan; } space;
    unsigned keys[2] = {in[2 * I], in[2 * I + 1]};
    Sort(space.sort).Sort(keys);
    __syncthreads();
    Scan(space.scan).InclusiveSum(keys[0] ^ keys[1], out[I]);
}
