// For x86-64 with AVX2 and FMA.
#include <immintrin.h>

#include "product.h"

enum { LANES = 8, TILE_ROWS = 6, TILE_PANELS = 1 };
typedef float floats __attribute__((vector_size(32)));
typedef uint32_t words __attribute__((vector_size(32)));
typedef uint16_t halves __attribute__((vector_size(32)));

INLINE floats splat(float x) { return _mm256_set1_ps(x); }
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats smaller(floats a, floats b) { return _mm256_min_ps(a, b); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats from_integers(words x) { return _mm256_cvtepi32_ps((__m256i)x); }

INLINE void store_low_bytes(uint8_t *to, const words x[PANEL / LANES]) {
  const __m256i low = _mm256_set1_epi32(0x0c080400);
  __m256i both =
      _mm256_blend_epi32(_mm256_shuffle_epi8((__m256i)x[0], low), _mm256_shuffle_epi8((__m256i)x[1], low), 0xcc);
  _mm_storeu_si128((void *)to, _mm_blend_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1), 0xa));
}

INLINE floats swapped(floats x, int distance) {
  if (distance == 4)
    return _mm256_permute2f128_ps(x, x, 1);
  return distance == 2 ? _mm256_permute_ps(x, 0x4e) : _mm256_permute_ps(x, 0xb1);
}

INLINE __m256i load_bytes(const void *from) { return _mm256_loadu_si256(from); }

INLINE __m256i broadcast_group(const void *from) {
  float group; // as a float, it takes a load and no arithmetic unit
  memcpy(&group, from, sizeof group);
  return _mm256_castps_si256(_mm256_set1_ps(group));
}

INLINE void put_sums(int32_t *to, __m256i sums, bool is_first) {
  _mm256_storeu_si256((void *)to, is_first ? sums : _mm256_add_epi32(sums, load_bytes(to)));
}

// A compiler would regroup the additions, and run out of registers.
#define KEEP_IN_REGISTER(x) __asm__ volatile("" : "+x"(x))

// Narrow codes let sums stay in 16 bits, so that one multiplication and one addition do 32 products.
INLINE void narrow_rounds(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows,
                          int rounds, bool is_first) {
  const size_t stride = p->code_stride, sum_stride = p->sum_stride;
  const int8_t *end = panel + rounds * GROUP_BYTES;
  halves pairs[TILE_ROWS][2];
  UNROLLED for (int row = 0; row < rows; row++) pairs[row][0] = pairs[row][1] = (halves){0};
  do {
    __m256i b[2] = {load_bytes(panel), load_bytes(panel + 32)};
    UNROLLED for (int row = 0; row < rows; row++) {
      __m256i a = broadcast_group(codes + row * stride);
      UNROLLED for (int half = 0; half < 2; half++) {
        pairs[row][half] += (halves)_mm256_maddubs_epi16(a, b[half]);
        KEEP_IN_REGISTER(pairs[row][half]);
      }
    }
    codes += GROUP;
    panel += GROUP_BYTES;
  } while (panel != end);
  UNROLLED for (int row = 0; row < rows; row++, sums += sum_stride) {
    UNROLLED for (int half = 0; half < 2; half++) {
      put_sums(sums + half * LANES, _mm256_madd_epi16((__m256i)pairs[row][half], _mm256_set1_epi16(1)), is_first);
    }
  }
}

INLINE void narrow_tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows) {
  narrow_rounds(p, codes, panel, sums, rows, least(p->rounds, p->groups), true);
  for (int done = p->rounds; done < p->groups; done += p->rounds)
    narrow_rounds(p, codes + done * GROUP, panel + done * GROUP_BYTES, sums, rows, least(p->rounds, p->groups - done),
                  false);
}

// Where few pairs fit in 16 bits, it is cheaper to widen each at once than to store sums so often.
INLINE void medium_tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows) {
  const size_t stride = p->code_stride;
  words totals[TILE_ROWS][2];
  UNROLLED for (int row = 0; row < rows; row++) totals[row][0] = totals[row][1] = (words){0};
  for (const int8_t *end = panel + p->groups * GROUP_BYTES; panel != end; panel += GROUP_BYTES, codes += GROUP) {
    UNROLLED for (int row = 0; row < rows; row++) {
      const __m256i a = broadcast_group(codes + row * stride);
      UNROLLED for (int half = 0; half < 2; half++) {
        const __m256i pairs = _mm256_maddubs_epi16(a, load_bytes(panel + 32 * half));
        totals[row][half] += (words)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
        KEEP_IN_REGISTER(totals[row][half]);
      }
    }
  }
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int half = 0; half < 2; half++)
        put_sums(sums + row * p->sum_stride + half * LANES, (__m256i)totals[row][half], true);
  }
}

// A pair of 8-bit products overflows 16 bits, so the even and the odd inputs are multiplied apart, as 16-bit numbers.
INLINE void wide_tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows) {
  enum { AT_ONCE = 64 };
  for (int first = 0; first < p->groups; first += AT_ONCE) {
    const int groups = least(AT_ONCE, p->groups - first);
    int32_t apart[2][TILE_ROWS][AT_ONCE];
    for (int row = 0; row < rows; row++)
      for (int group = 0; group < groups; group += LANES) {
        __m256i both = load_bytes(codes + row * p->code_stride + (first + group) * GROUP);
        _mm256_storeu_si256((void *)&apart[0][row][group], _mm256_and_si256(both, _mm256_set1_epi16(255)));
        _mm256_storeu_si256((void *)&apart[1][row][group], _mm256_srli_epi16(both, 8));
      }
    words totals[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) totals[row][0] = totals[row][1] = (words){0};
    for (int group = 0; group < groups; group++, panel += GROUP_BYTES) {
      UNROLLED for (int odd = 0; odd < 2; odd++) {
        __m256i b[2] = {load_bytes(panel), load_bytes(panel + 32)};
        UNROLLED for (int half = 0; half < 2; half++) {
          b[half] = _mm256_srai_epi16(odd ? b[half] : _mm256_slli_epi16(b[half], 8), 8);
        }
        UNROLLED for (int row = 0; row < rows; row++) {
          __m256i a = broadcast_group(&apart[odd][row][group]);
          UNROLLED for (int half = 0; half < 2; half++) {
            totals[row][half] += (words)_mm256_madd_epi16(a, b[half]);
            KEEP_IN_REGISTER(totals[row][half]);
          }
        }
      }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int half = 0; half < 2; half++)
          put_sums(sums + row * p->sum_stride + half * LANES, (__m256i)totals[row][half], !first);
    }
  }
}

INLINE void tile(const product *p, const uint8_t *codes, const int8_t *panel, int32_t *sums, int rows, int panels) {
  (void)panels;
  if (p->rounds > 3)
    narrow_tile(p, codes, panel, sums, rows);
  else if (p->rounds)
    medium_tile(p, codes, panel, sums, rows);
  else
    wide_tile(p, codes, panel, sums, rows);
}

#include "kernels.h"

const kernel_set lowvit_avx2 = {"avx2", run_step};
