// The table of sets of kernels, the fastest first, each with the test of whether this processor runs it.
#include <string.h>

#include "steps.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define HAS_DOT_PRODUCTS (getauxval(AT_HWCAP) >> 20 & 1) // older headers have no name for these bits
#define HAS_I8MM (getauxval(AT_HWCAP2) >> 13 & 1)
#else
#ifdef __ARM_FEATURE_DOTPROD
#define HAS_DOT_PRODUCTS true
#else
#define HAS_DOT_PRODUCTS false
#endif
#ifdef __ARM_FEATURE_MATMUL_INT8
#define HAS_I8MM true
#else
#define HAS_I8MM false
#endif
#endif

// clang-format off
#if defined(__wasm_relaxed_simd__)
bool lowvit_has_unsigned_dot(void);
#define SETS(X) X(wasm_relaxed, lowvit_has_unsigned_dot())
#elif defined(__wasm__)
#define SETS(X) X(portable, true)
#elif defined(__x86_64__) && defined(__GNUC__)
#define SETS(X) \
  X(avx512, __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) \
  X(avx2, __builtin_cpu_supports("avx2")) \
  X(portable, true) X(plain, true)
#elif defined(__aarch64__)
#define SETS(X) X(neon_i8mm, HAS_I8MM) X(neon_dot, HAS_DOT_PRODUCTS) X(neon, true) X(portable, true) X(plain, true)
#elif defined(__GNUC__)
#define SETS(X) X(portable, true) X(plain, true)
#else
#define SETS(X) X(plain, true)
#endif
// clang-format on

#define DECLARE(set, is_usable) extern const kernel_set lowvit_##set;
SETS(DECLARE)

const kernel_set *lowvit_find_kernels(const char *wanted) {
#define TRY(set, is_usable)                                                                                            \
  if ((is_usable) && (!wanted || !strcmp(wanted, lowvit_##set.name)))                                                  \
    return &lowvit_##set;
  SETS(TRY)
  return NULL;
}
