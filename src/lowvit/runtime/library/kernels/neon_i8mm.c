// For 64-bit ARM with int8 matrix products, such as the Cortex-A510, A710 and Neoverse V1. One instruction multiplies
// two rows by two columns, over two groups.
// build: aarch64 -march=armv8.2-a+i8mm
#include "../simd/neon.h"

enum { TILE_ROWS = 6, TILE_PANELS = 1, ROW_PAIRS = TILE_ROWS / 2, COLUMN_PAIRS = PANEL / 2 };

INLINE void prepare(const product *p, int8_t *panel) {
  for (int group = 0; group < p->groups; group += 2) {
    const int8_t *from = panel + group * GROUP_BYTES;
    int8_t *to = panel + p->prepared + group * GROUP_BYTES;
    UNROLLED for (int i = 0; i < 4; i++) {
      const int8x16_t second = group + 1 < p->groups ? vld1q_s8(from + GROUP_BYTES + 16 * i) : vdupq_n_s8(0);
      const int32x4x2_t pairs = vzipq_s32(vreinterpretq_s32_s8(vld1q_s8(from + 16 * i)), vreinterpretq_s32_s8(second));
      vst1q_s8(to + 32 * i, vreinterpretq_s8_s32(pairs.val[0]));
      vst1q_s8(to + 32 * i + 16, vreinterpretq_s8_s32(pairs.val[1]));
    }
  }
}

INLINE void tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
  (void)panels;
  const size_t stride = p->code_stride, below = rows > 1 ? stride : 0;
  const int pairs = (rows + 1) / 2;
  int32x4_t totals[ROW_PAIRS][COLUMN_PAIRS];
  UNROLLED for (int pair = 0; pair < pairs; pair++) {
    UNROLLED for (int i = 0; i < COLUMN_PAIRS; i++) totals[pair][i] = vdupq_n_s32(0);
  }
  panel += p->prepared;
  for (int group = 0; group < p->groups; group += 2, codes += 2 * GROUP, panel += 2 * GROUP_BYTES) {
    uint8x16_t a[ROW_PAIRS];
    UNROLLED for (int pair = 0; pair < pairs; pair++) {
      a[pair] = vcombine_u8(vld1_u8(codes + 2 * pair * stride), vld1_u8(codes + 2 * pair * stride + below));
    }
    UNROLLED for (int i = 0; i < COLUMN_PAIRS; i++) {
      const int8x16_t b = vld1q_s8(panel + 16 * i);
      UNROLLED for (int pair = 0; pair < pairs; pair++) totals[pair][i] = vusmmlaq_s32(totals[pair][i], a[pair], b);
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int i = 0; i < COLUMN_PAIRS; i++) {
      const int32x4_t both = totals[row / 2][i];
      vst1_s32(sums + row * p->sum_stride + 2 * i, row % 2 ? vget_high_s32(both) : vget_low_s32(both));
    }
  }
}

#include "build.h"

const kernel_set lowvit_neon_i8mm = {"neon-i8mm", run_step};
