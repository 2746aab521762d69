// For 64-bit ARM with dot products, such as the Cortex-A55 and A76.
// build: aarch64 -march=armv8.2-a+dotprod
#include "../simd/neon.h"

enum { TILE_ROWS = 4, TILE_PANELS = 1 };

INLINE void prepare(const product *p, int8_t *panel) { prepare_starts(p, panel); }

// The instruction takes its lane as a literal number.
#define ADD_GROUP(lane)                                                                                                \
  UNROLLED for (int i = 0; i < 4; i++) {                                                                               \
    const int8x16_t b = vld1q_s8(panel + lane * GROUP_BYTES + 16 * i);                                                 \
    UNROLLED for (int row = 0; row < rows; row++) totals[row][i] = vdotq_laneq_s32(totals[row][i], b, a[row], lane);   \
  }

INLINE void tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
  (void)panels;
  const size_t stride = p->code_stride, sum_stride = p->sum_stride;
  int8x16_t a[TILE_ROWS];
  int32x4_t totals[TILE_ROWS][4];
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int i = 0; i < 4; i++) totals[row][i] = start_of(p, panel, i);
  }
  int left = p->groups;
  for (; left >= 4; left -= 4, codes += 4 * GROUP, panel += 4 * GROUP_BYTES) {
    UNROLLED for (int row = 0; row < rows; row++) {
      a[row] = centred(p, vreinterpretq_s8_u8(vld1q_u8(codes + row * stride)));
    }
    ADD_GROUP(0);
    ADD_GROUP(1);
    ADD_GROUP(2);
    ADD_GROUP(3);
  }
  for (; left; left--, codes += GROUP, panel += GROUP_BYTES) {
    UNROLLED for (int row = 0; row < rows; row++) a[row] = centred(p, broadcast_group(codes + row * stride));
    ADD_GROUP(0);
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int i = 0; i < 4; i++) vst1q_s32(sums + row * sum_stride + i * LANES, totals[row][i]);
  }
}

#include "build.h"

const kernel_set lowvit_neon_dot = {"neon-dot", run_step};
