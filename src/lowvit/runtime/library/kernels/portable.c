// For any little-endian processor that GCC or Clang compiles for, and for WebAssembly.
#include "vector_types.h"

#include "half_pairs.h"

INLINE void prepare(const product *p, int8_t *panel) { prepare_halves(p, panel); }

INLINE void tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
  (void)panels;
  halves_tile(p, codes, panel, sums, rows);
}

#include "build.h"

const kernel_set lowvit_portable = {"portable", run_step};
