// Products of any size, from tiles.
#ifndef LOWVIT_PRODUCTS_H
#define LOWVIT_PRODUCTS_H

#include "../simd/vectors.h"

INLINE void tiles(product p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
  uint8_t *const prepared_rows = p.prepared_rows;
  const size_t room = row_room(p.groups * GROUP);
  int row = 0;
  // Several rows that are left over are quicker in a whole tile, which repeats some before them.
  for (; rows >= TILE_ROWS && rows - row >= most(2, TILE_ROWS / 2); row += TILE_ROWS) {
    row = least(row, rows - TILE_ROWS);
    p.prepared_rows = prepared_rows + row * room;
    tile(&p, codes + row * p.code_stride, panel, sums + row * p.sum_stride, TILE_ROWS, panels);
  }
  for (; row < rows; row++) {
    p.prepared_rows = prepared_rows + row * room;
    tile(&p, codes + row * p.code_stride, panel, sums + row * p.sum_stride, 1, panels);
  }
}

static void prepare_rows(const product *p, const uint8_t *codes, int rows) {
  const product own = *p; // which no store can change
  for (int row = 0; row < rows; row++)
    prepare_row(&own, codes + row * own.code_stride, own.prepared_rows + row * row_room(own.groups * GROUP));
}

static void prepare_panels(const product *p, int8_t *panel, int panels) {
  const product own = *p;
  for (int i = 0; i < panels; i++)
    prepare(&own, panel + i * own.panel_stride);
}

// Both must be prepared.
static void multiply(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
  int i = 0;
  for (; TILE_PANELS > 1 && i + TILE_PANELS <= panels; i += TILE_PANELS)
    tiles(*p, codes, panel + i * p->panel_stride, sums + i * PANEL, rows, TILE_PANELS);
  for (; TILE_PANELS > 2 && i + 2 <= panels; i += 2)
    tiles(*p, codes, panel + i * p->panel_stride, sums + i * PANEL, rows, 2);
  for (; i < panels; i++)
    tiles(*p, codes, panel + i * p->panel_stride, sums + i * PANEL, rows, 1);
}

typedef struct {
  float *values;
  size_t stride;
} matrix;

// `rows` of `left` times PANEL columns of `right`, in floats.
static void multiply_floats(matrix left, matrix right, matrix result, int rows, int inputs) {
  enum { AT_ONCE = LANES < 8 ? 2 : 4 };
  for (int first = 0; first < rows; first += AT_ONCE) {
    const float *a[AT_ONCE]; // rows past the last repeat it
    running_sum sums[AT_ONCE];
    UNROLLED for (int r = 0; r < AT_ONCE; r++) {
      a[r] = left.values + least(first + r, rows - 1) * left.stride;
      sums[r] = no_sum();
    }
    for (int input = 0; input < inputs; input++) {
      UNROLLED for (int r = 0; r < AT_ONCE; r++) {
        UNROLLED for (int i = 0; i < PER_PANEL; i++) {
          sums[r].parts[i] += splat(a[r][input]) * load(right.values + input * right.stride + i * LANES);
        }
      }
    }
    UNROLLED for (int r = 0; r < AT_ONCE; r++) {
      float *to = result.values + least(first + r, rows - 1) * result.stride;
      UNROLLED for (int i = 0; i < PER_PANEL; i++) store(to + i * LANES, sums[r].parts[i]);
    }
  }
}

#endif
