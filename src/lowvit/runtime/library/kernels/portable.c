// For any little-endian processor that GCC or Clang compiles for, and for WebAssembly.
// build: all
#include "../simd/vector_types.h"

#include "../simd/half_pairs.h"

INLINE void prepare(const product *p, int8_t *panel) { prepare_halves(p, panel); }
INLINE void prepare_row(const product *p, const uint8_t *codes, uint8_t *to) { prepare_halves_row(p, codes, to); }

INLINE void tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
  (void)codes, (void)panels;
  halves_tile(p, panel, sums, rows);
}

#include "build.h"

const kernel_set lowvit_portable = {"portable", run_step};
