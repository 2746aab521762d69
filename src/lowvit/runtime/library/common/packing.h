// Weights at their true width, and widening them to bytes.
#ifndef LOWVIT_PACKING_H
#define LOWVIT_PACKING_H

#include "finishing.h"

static inline bool has_panels(file f, const linear_step *s) {
  const int count = parts_of(s->outputs, PANEL);
  const int64_t bytes_a_bit = parts_of(s->inputs, RUN) * GROUP_BYTES;
  if (!has_words(f, s->panels, count + 1))
    return false;
  const uint32_t *starts = (const uint32_t *)(f.weights + s->panels);
  for (int i = 0; i < count; i++) {
    const int64_t bytes = (int64_t)starts[i + 1] - starts[i];
    if (bytes % bytes_a_bit || !within(bytes / bytes_a_bit, 2, 8))
      return false;
  }
  const header *h = header_of(f.weights);
  return starts[count] <= (s->is_decoded ? h->decoded_bytes : h->plain_bytes) && reach_of(f, s->rounds, count, 0);
}

// A run of b-bit weights is b blocks of GROUP_BYTES. Their bits lie in fields of 8, 4, 2 and 1, the widest lowest and
// first, so that no field crosses a byte. Each holds its code plus 2^(b-1).
INLINE void widen_runs(const uint8_t *packed, int8_t *panel, int runs, int bits) {
  const uint32_t each_byte = 0x01010101;
  for (; runs; runs--, packed += bits * GROUP_BYTES, panel += RUN * PANEL)
    for (size_t at = 0; at < GROUP_BYTES; at += sizeof(words)) {
      UNROLLED for (int group = 0; group < RUN / GROUP; group++) {
        words x = bits_of(splat(0));
        int below = 0;
        UNROLLED for (int field = 8; field; field /= 2) {
          if (bits & field) {
            words block = load_words(packed + (below + group * field / 8) * GROUP_BYTES + at);
            x |= (block >> group * field % 8 & each_byte * ((1 << field) - 1)) << below;
            below += field;
          }
        }
        x += each_byte * (128 - (1 << (bits - 1))); // no byte carries, and flipping its top bit then takes 128 off
        store_words(panel + group * GROUP_BYTES + at, x ^ each_byte * 128);
      }
    }
}

static void widen(const uint8_t *packed, size_t bytes, int8_t *panel, int runs) {
  const int bits = (int)(bytes / runs / GROUP_BYTES);
  UNROLLED for (int known = 2; known <= 8; known++) {
    if (bits == known)
      widen_runs(packed, panel, runs, known);
  }
}

#endif
