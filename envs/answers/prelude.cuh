// What nvcc takes from the host's C headers, and NVRTC lacks. The types are those of libcu++.
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef unsigned long long uintptr_t;
typedef unsigned int uint;

namespace std {
using ::size_t, ::int8_t, ::int16_t, ::int32_t, ::int64_t;
using ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::uintptr_t;
using ::abs, ::fabs, ::min, ::max, ::fmin, ::fmax, ::fma, ::floor, ::ceil, ::isnan, ::isinf;
using ::sqrt, ::pow, ::exp, ::expm1, ::log, ::log1p, ::sin, ::cos, ::tanh, ::erf;
}
