// What the sets of kernels for 64-bit ARM share.
#include <arm_neon.h>

#include "interface.h"

enum { LANES = 4 };
typedef float32x4_t floats;
typedef uint32x4_t words;

INLINE floats splat(float x) { return vdupq_n_f32(x); }
INLINE floats smaller(floats a, floats b) { return vminnmq_f32(a, b); }
INLINE floats larger(floats a, floats b) { return vmaxnmq_f32(a, b); }
INLINE floats from_integers(words x) { return vcvtq_f32_s32(vreinterpretq_s32_u32(x)); }
INLINE floats swapped(floats x, int distance) { return distance == 2 ? vextq_f32(x, x, 2) : vrev64q_f32(x); }

INLINE void store_low_bytes(uint8_t *to, const words x[PANEL / LANES]) {
  uint16x8_t first = vmovn_high_u32(vmovn_u32(x[0]), x[1]), second = vmovn_high_u32(vmovn_u32(x[2]), x[3]);
  vst1q_u8(to, vmovn_high_u16(vmovn_u16(first), second));
}

INLINE int8x16_t broadcast_group(const uint8_t *from) {
  int32_t group;
  memcpy(&group, from, sizeof group);
  return vreinterpretq_s8_s32(vdupq_n_s32(group));
}

INLINE floats from_bytes(const uint8_t *from) {
  return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8(vreinterpretq_u8_s8(broadcast_group(from)))))));
}

INLINE void prepare_row(const product *p, const uint8_t *codes, uint8_t *to) { (void)p, (void)codes, (void)to; }

// Where both factors must be signed, codes are centred. Their sums start from what that takes away.
INLINE void prepare_starts(const product *p, int8_t *panel) {
  int32x4_t totals[4] = {0};
  for (int group = 0; group < p->groups; group++) {
    UNROLLED for (int i = 0; i < 4; i++) {
      totals[i] = vpadalq_s16(totals[i], vpaddlq_s8(vld1q_s8(panel + group * GROUP_BYTES + 16 * i)));
    }
  }
  UNROLLED for (int i = 0; i < 4; i++) {
    vst1q_s8(panel + p->prepared + 16 * i, vreinterpretq_s8_s32(vmulq_n_s32(totals[i], centre_of(p))));
  }
}

INLINE int32x4_t start_of(const product *p, const int8_t *panel, int i) {
  return vreinterpretq_s32_s8(vld1q_s8(panel + p->prepared + 16 * i));
}

INLINE int8x16_t centred(const product *p, int8x16_t codes) {
  return vreinterpretq_s8_u8(vsubq_u8(vreinterpretq_u8_s8(codes), vdupq_n_u8((uint8_t)centre_of(p))));
}
