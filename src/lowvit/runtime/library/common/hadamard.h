// Hadamard transforms of up to 64 columns, which are not scaled.
#ifndef LOWVIT_HADAMARD_H
#define LOWVIT_HADAMARD_H

#include "../simd/vectors.h"

// The stages that stay inside a vector.
INLINE floats butterflies(floats x, int size) {
  static const float signs[4][PANEL] = {{1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1},
                                        {1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1},
                                        {1, 1, 1, 1, -1, -1, -1, -1, 1, 1, 1, 1, -1, -1, -1, -1},
                                        {1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1, -1}};
  UNROLLED for (int stage = 0; stage < 4; stage++) {
    if (1 << stage < LANES && 1 << stage < size)
      x = multiply_add(x, load(signs[stage]), swapped(x, 1 << stage));
  }
  return x;
}

INLINE void mix_by(const float *x, const float *scale, const float *shift, int width, int size, int count, float *y) {
  for (int at = 0; at < width; at += count * LANES) {
    floats v[64 / LANES];
    UNROLLED for (int i = 0; i < count; i++) {
      const int column = at + i * LANES;
      v[i] = butterflies(multiply_add(load(x + column), load(scale + column), load(shift + column)), size);
    }
    UNROLLED for (int distance = 1; distance < count; distance *= 2) {
      UNROLLED for (int i = 0; i < count; i++) {
        if (i & distance) {
          floats earlier = v[i - distance];
          v[i - distance] = earlier + v[i];
          v[i] = earlier - v[i];
        }
      }
    }
    UNROLLED for (int i = 0; i < count; i++) store(y + at + i * LANES, v[i]);
  }
}

// The scale and shift, and any Hadamard transform. With a constant size, it stays in registers.
static void mix(const float *x, const float *scale, const float *shift, int width, int size, float *y) {
  if (size < 2)
    mix_by(x, scale, shift, width, 1, 1, y);
  else if (LANES > 1 && size == 64)
    mix_by(x, scale, shift, width, 64, 64 / LANES, y);
  else if (LANES > 1 && size == 32)
    mix_by(x, scale, shift, width, 32, 32 / LANES, y);
  else
    mix_by(x, scale, shift, width, size, most(1, size / LANES), y);
}

#endif
