// What the two sets of kernels for 64-bit ARM share.
#include <arm_neon.h>

#include "product.h"

enum { LANES = 4 };
typedef float32x4_t floats;
typedef uint32x4_t words;

INLINE floats splat(float x) { return vdupq_n_f32(x); }
INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats smaller(floats a, floats b) { return vminnmq_f32(a, b); }
INLINE floats larger(floats a, floats b) { return vmaxnmq_f32(a, b); }
INLINE floats from_integers(words x) { return vcvtq_f32_s32(vreinterpretq_s32_u32(x)); }
INLINE floats swapped(floats x, int distance) { return distance == 2 ? vextq_f32(x, x, 2) : vrev64q_f32(x); }

INLINE void store_low_bytes(uint8_t *to, const words x[PANEL / LANES]) {
  uint16x8_t first = vmovn_high_u32(vmovn_u32(x[0]), x[1]), second = vmovn_high_u32(vmovn_u32(x[2]), x[3]);
  vst1q_u8(to, vmovn_high_u16(vmovn_u16(first), second));
}

// Both factors must be signed, so 8-bit codes are lowered by 128. Their sums start from what that takes away.
#define TILES_ADD_TO_SUMS
INLINE void start_sums(const product *p, const int8_t *panel, int32_t *sums, int rows) {
  int32x4_t totals[4] = {0};
  for (int group = 0; group < p->groups && p->top >= 128; group++, panel += GROUP_BYTES) {
    UNROLLED for (int i = 0; i < 4; i++) totals[i] = vpadalq_s16(totals[i], vpaddlq_s8(vld1q_s8(panel + 16 * i)));
  }
  for (int row = 0; row < rows; row++, sums += p->sum_stride) {
    UNROLLED for (int i = 0; i < 4; i++) vst1q_s32(sums + i * LANES, vshlq_n_s32(totals[i], 7));
  }
}

INLINE int8x16_t sign_flip(const product *p) { return vdupq_n_s8(p->top < 128 ? 0 : -128); }

INLINE int8x16_t broadcast_group(const uint8_t *from, int8x16_t flip) {
  int32_t group;
  memcpy(&group, from, sizeof group);
  return veorq_s8(vreinterpretq_s8_s32(vdupq_n_s32(group)), flip);
}
