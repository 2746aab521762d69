// What a set of kernels starts from. It defines the following, and then includes kernels/build.h.
//
//   LANES, floats, words                        vectors of that many floats and uint32_t, with C's operators
//   splat, smaller, larger, swapped,            as in scalars.h
//   from_integers, from_bytes, store_low_bytes
//   prepare(p, panel)                           may derive anything from a panel, `prepared` bytes after its start
//   prepare_row(p, codes, prepared)             likewise for a row, given the fewest rounds of its panels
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

// Unsigned codes times signed panels. A vector may be read past the last row. What is prepared from a panel or a row
// may be twice as large as it.
typedef struct {
  int code_stride, sum_stride;
  size_t prepared, panel_stride; // in bytes
  uint8_t *prepared_rows;
  int groups;
  int rounds; // groups over which pairs of products fit in 16 bits once the codes are centred, or 0 if one may not
  int top;    // the largest code
} product;

static inline size_t panel_room(int inputs) { return (size_t)3 * padded(inputs, PANEL) * PANEL; }
static inline size_t row_room(int inputs) { return (size_t)2 * padded(inputs, RUN) + CACHE_LINE; }

static inline product product_of(int inputs, int code_stride, int sum_stride, uint8_t *prepared_rows, int rounds) {
  const size_t room = panel_room(inputs);
  return (product){code_stride, sum_stride, room / 3, room, prepared_rows, parts_of(inputs, GROUP), rounds, 0};
}

static inline int centre_of(const product *p) { return (p->top + 1) / 2; }

#endif
