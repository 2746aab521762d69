// For 64-bit ARM without dot products, such as the Cortex-A53 and A72.
// build: aarch64
#include "../simd/neon.h"

enum { TILE_ROWS = 2, TILE_PANELS = 1 };

INLINE void prepare(const product *p, int8_t *panel) { prepare_starts(p, panel); }

// Each 16-bit lane sums a single weight of each group, and so has room for at least the rounds that a pair has.
INLINE void tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
  (void)panels;
  const int rounds = most(p->rounds, 1);
  for (int first = 0; first < p->groups; first += rounds) {
    int16x8_t parts[TILE_ROWS][8];
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int i = 0; i < 8; i++) parts[row][i] = vdupq_n_s16(0);
    }
    for (int group = first, end = least(first + rounds, p->groups); group < end; group++) {
      int8x16_t a[TILE_ROWS];
      UNROLLED for (int row = 0; row < rows; row++) {
        a[row] = centred(p, broadcast_group(codes + row * p->code_stride + group * GROUP));
      }
      UNROLLED for (int i = 0; i < 4; i++) {
        int8x16_t b = vld1q_s8(panel + group * GROUP_BYTES + 16 * i);
        UNROLLED for (int row = 0; row < rows; row++) {
          parts[row][2 * i] = vmlal_s8(parts[row][2 * i], vget_low_s8(a[row]), vget_low_s8(b));
          parts[row][2 * i + 1] = vmlal_high_s8(parts[row][2 * i + 1], a[row], b);
        }
      }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int i = 0; i < 4; i++) {
        int32_t *to = sums + row * p->sum_stride + i * LANES;
        int32x4_t whole = vpaddq_s32(vpaddlq_s16(parts[row][2 * i]), vpaddlq_s16(parts[row][2 * i + 1]));
        vst1q_s32(to, vaddq_s32(first ? vld1q_s32(to) : start_of(p, panel, i), whole));
      }
    }
  }
}

#include "build.h"

const kernel_set lowvit_neon = {"neon", run_step};
