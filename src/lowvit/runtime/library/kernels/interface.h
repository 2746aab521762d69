// What a set of kernels starts from. It defines the following, and then includes build.h.
//
//   LANES, floats, words   vectors of that many floats and uint32_t, with C's operators
//   splat, smaller, larger, from_integers, from_bytes, store_low_bytes, swapped   as in scalars.h
//   prepare(p, panel)      may derive anything from a panel, in `prepared` bytes after its start
//   tile(p, codes, panel, sums, rows, panels)   multiplies TILE_ROWS rows by TILE_PANELS panels, or fewer
#ifndef LOWVIT_INTERFACE_H
#define LOWVIT_INTERFACE_H

#include <math.h>
#include <string.h>

#include "../steps.h"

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
  size_t prepared, panel_stride; // in bytes. What is prepared may be twice as large as the panel.
  int groups;
  int rounds; // groups over which pairs of products fit in 16 bits once the codes are centred, or 0 if one may not
  int top;    // the largest code
} product;

static inline size_t panel_room(int inputs) { return (size_t)3 * padded(inputs, PANEL) * PANEL; }

static inline product product_of(int inputs, int code_stride, int sum_stride, int rounds, int top) {
  const size_t room = panel_room(inputs);
  return (product){code_stride, sum_stride, room / 3, room, parts_of(inputs, GROUP), rounds, top};
}

static inline int centre_of(const product *p) { return (p->top + 1) / 2; }

#endif
