// The reference, in plain C with one lane. The other kernels give the same bits.
#include "interface.h"

enum { LANES = 1, TILE_ROWS = 4, TILE_PANELS = 1 };
typedef float floats;
typedef uint32_t words;

INLINE floats splat(float x) { return x; }
INLINE floats smaller(floats a, floats b) { return a < b ? a : b; }
INLINE floats larger(floats a, floats b) { return a > b ? a : b; }
INLINE floats from_integers(words x) { return (float)(int32_t)x; }
INLINE floats from_bytes(const uint8_t *from) { return *from; }

INLINE void store_low_bytes(uint8_t *to, const words x[PANEL / LANES]) {
  for (int i = 0; i < PANEL; i++)
    to[i] = (uint8_t)x[i];
}

// Each lane's value goes to the lane whose index differs in the bit `distance`.
INLINE floats swapped(floats x, int distance) {
  (void)distance;
  return x;
}

INLINE void prepare(const product *p, int8_t *panel) { (void)p, (void)panel; }
INLINE void prepare_row(const product *p, const uint8_t *codes, uint8_t *to) { (void)p, (void)codes, (void)to; }

INLINE void tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
  (void)panels;
  for (int row = 0; row < rows; row++) {
    int32_t totals[PANEL] = {0};
    for (int group = 0; group < p->groups; group++) {
      const uint8_t *a = codes + row * p->code_stride + group * GROUP;
      const int8_t *b = panel + group * GROUP_BYTES;
      for (int column = 0; column < PANEL; column++, b += GROUP)
        totals[column] += a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
    }
    memcpy(sums + row * p->sum_stride, totals, sizeof totals);
  }
}
