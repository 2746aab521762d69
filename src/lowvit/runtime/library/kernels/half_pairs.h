// A tile for a processor that can multiply 16-bit numbers and add them in pairs: `dot_halves`.
#include "../common/vectors.h"

typedef uint16_t halves __attribute__((vector_size(sizeof(words))));
typedef int16_t signed_halves __attribute__((vector_size(sizeof(words))));

// Each group becomes its even inputs and then its odd ones, in 16 bits.
INLINE void prepare_halves(const product *p, int8_t *panel) {
  int8_t *to = panel + p->prepared;
  for (int group = p->groups; group; group--, panel += GROUP_BYTES, to += 2 * GROUP_BYTES) {
    UNROLLED for (size_t at = 0; at < GROUP_BYTES; at += sizeof(words)) {
      const halves both = (halves)load_words(panel + at);
      store_words(to + at, (words)((signed_halves)(both << 8) >> 8));
      store_words(to + GROUP_BYTES + at, (words)((signed_halves)both >> 8));
    }
  }
}

INLINE void halves_tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows) {
  enum { AT_ONCE = 128 };
  const size_t stride = p->code_stride, sum_stride = p->sum_stride;
  panel += p->prepared;
  for (int first = 0; first < p->groups; first += AT_ONCE) {
    const int groups = least(AT_ONCE, p->groups - first);
    uint32_t apart[2][TILE_ROWS * AT_ONCE];
    for (int group = 0; group < groups; group += LANES) {
      UNROLLED for (int row = 0; row < rows; row++) {
        const halves both = (halves)load_words(codes + row * stride + (first + group) * GROUP);
        store_words(&apart[0][row * AT_ONCE + group], (words)(both & 255));
        store_words(&apart[1][row * AT_ONCE + group], (words)(both >> 8));
      }
    }
    words totals[TILE_ROWS][PER_PANEL];
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int i = 0; i < PER_PANEL; i++) {
        totals[row][i] = first ? load_words(sums + row * sum_stride + i * LANES) : (words){0};
      }
    }
    for (int odd = 0; odd < 2; odd++) {
      const int8_t *weights = panel + (size_t)(2 * first + odd) * GROUP_BYTES;
      const uint32_t *next = apart[odd], *const end = next + groups;
      do {
        words b[PER_PANEL];
        UNROLLED for (int i = 0; i < PER_PANEL; i++) {
          b[i] = load_words(weights + i * sizeof(words));
          KEEP_IN_REGISTER(b[i]);
        }
        UNROLLED for (int row = 0; row < rows; row++) {
          const words a = broadcast_word(next + row * AT_ONCE);
          UNROLLED for (int i = 0; i < PER_PANEL; i++) {
            totals[row][i] += dot_halves(a, b[i]);
            KEEP_IN_REGISTER(totals[row][i]);
          }
        }
        weights += 2 * GROUP_BYTES;
      } while (++next != end);
    }
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int i = 0; i < PER_PANEL; i++) store_words(sums + row * sum_stride + i * LANES, totals[row][i]);
    }
  }
}
