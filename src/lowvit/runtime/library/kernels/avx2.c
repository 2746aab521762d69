// For x86-64 with AVX2.
// build: x86_64 -mavx2
#include <immintrin.h>

#include "../simd/interface.h"

enum { LANES = 8, TILE_ROWS = 6, TILE_PANELS = 1 };
typedef float floats __attribute__((vector_size(32)));
typedef uint32_t words __attribute__((vector_size(32)));

INLINE floats splat(float x) { return _mm256_set1_ps(x); }
INLINE floats smaller(floats a, floats b) { return _mm256_min_ps(a, b); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats from_integers(words x) { return _mm256_cvtepi32_ps((__m256i)x); }

INLINE floats from_bytes(const uint8_t *from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from)));
}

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

INLINE words broadcast_word(const void *from) {
  float word; // as a float, it takes a load and no arithmetic unit
  memcpy(&word, from, sizeof word);
  return (words)_mm256_set1_ps(word);
}

INLINE words halves_from(const uint8_t *from) {
  return (words)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)from));
}
INLINE words dot_halves(words a, words b) { return (words)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE words dot_bytes(words codes, words weights) {
  return (words)_mm256_maddubs_epi16((__m256i)codes, (__m256i)weights);
}

// A compiler would regroup the additions, and run out of registers.
#define KEEP_IN_REGISTER(x) __asm__ volatile("" : "+x"(x))

#include "../simd/byte_pairs.h"

#include "build.h"

const kernel_set lowvit_avx2 = {"avx2", run_step};
