/* The kernels for x86 CPUs with AVX-512. */

#include "records.h"

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512vl,avx512dq,avx512bw,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512vl,avx512dq,avx512bw,fma")
#endif

#define LANES 16
#define NAMED(name) name##_avx512
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
