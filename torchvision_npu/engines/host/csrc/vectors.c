/* Chooses the instruction set at run time. */
#include "picture.h"

bool vectors_enabled;

const char *use_vectors(bool wanted) {
#if defined(__x86_64__)
    vectors_enabled = wanted && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("fma");
    return vectors_enabled ? "AVX2" : "plain C";
#elif defined(__aarch64__)
    vectors_enabled = wanted;
    return vectors_enabled ? "NEON" : "plain C";
#else
    (void)wanted;
    return "plain C";
#endif
}
