/* For kernels with torch's results. How torch was compiled decides the last bit, so each multiply-add after
   this header is fused or not as the caller says, and never as this compiler likes. Include it first. */
#pragma once

#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off")
#endif

#include <math.h>

#include "picture.h"

#if defined(__x86_64__)
#undef AVX2
#define AVX2 __attribute__((target("avx2,bmi,bmi2,fma")))
#endif

/* a * b + c, in the precision of `a`. Needs `fused` in scope. */
#define MULTIPLY_ADD(a, b, c) (fused ? _Generic(a, float: fmaf, double: fma)(a, b, c) : (a) * (b) + (c))
