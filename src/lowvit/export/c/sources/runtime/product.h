// What a set of kernels starts from.
//
// It defines LANES, vectors of that many `floats` and `words`, a few operations on them, and `tile`, which multiplies
// TILE_ROWS rows by TILE_PANELS panels, or one of either. kernels.h builds all steps from those.
#include <math.h>
#include <string.h>

#include "scratch.h"

// GCC's bug 54412: on Windows it spills wide vectors to a stack that is not aligned for them.
#if defined(__AVX__) && (defined(_WIN64) || defined(__CYGWIN__)) && !defined(__clang__) && !defined(UNALIGNED_MOVES)
#error "With GCC on Windows, build with -Wa,-muse-unaligned-vector-move -DUNALIGNED_MOVES, as the Makefile does."
#endif

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#else
#define INLINE static inline
#define PREFETCH(address) (void)(address)
#endif

// For loops whose count is constant once inlined. Given a number, Clang would unroll them before it knows that count.
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLLED _Pragma("clang loop unroll(full)")
#elif defined(__GNUC__)
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define UNROLLED
#endif

// Unsigned codes times signed panels. A vector may be read past the last row.
typedef struct {
  int code_stride, sum_stride;
  size_t panel_stride;
  int groups;
  int rounds; // groups over which pairs of products can be summed in 16 bits, or 0
  int top;    // the largest code
} product;
