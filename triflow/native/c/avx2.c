/* The kernels for x86 CPUs with AVX2. */

#include "records.h"

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define LANES 8
#define NAMED(name) name##_avx2
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
