// For 64-bit ARM with dot products, such as the Cortex-A55 and A76.
#include "neon.h"

enum { TILE_ROWS = 6, TILE_PANELS = 1 };

INLINE void tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
  (void)panels;
  const int8x16_t flip = sign_flip(p);
  int32x4_t totals[TILE_ROWS][4];
  lowered_by(p, panel, totals[0]);
  UNROLLED for (int row = 1; row < rows; row++) { UNROLLED for (int i = 0; i < 4; i++) totals[row][i] = totals[0][i]; }
  for (int group = 0; group < p->groups; group++, codes += GROUP, panel += GROUP_BYTES) {
    int8x16_t b[4];
    UNROLLED for (int i = 0; i < 4; i++) b[i] = vld1q_s8(panel + 16 * i);
    UNROLLED for (int row = 0; row < rows; row++) {
      int8x16_t a = broadcast_group(codes + row * p->code_stride, flip);
      UNROLLED for (int i = 0; i < 4; i++) totals[row][i] = vdotq_s32(totals[row][i], a, b[i]);
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int i = 0; i < 4; i++) vst1q_s32(sums + row * p->sum_stride + i * LANES, totals[row][i]);
  }
}

#include "kernels.h"

const kernel_set lowvit_neon_dot = {"neon-dot", run_step};
