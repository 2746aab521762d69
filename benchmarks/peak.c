// The most multiply-adds a second that one core can do on registers, in each form that the x86 kernels use.
// cc -O2 -march=native benchmarks/peak.c -o peak && ./peak
#include <immintrin.h>
#include <stdio.h>
#include <time.h>

enum { SUMS = 12, ROUNDS = 2000000 };

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

static inline __attribute__((always_inline)) double rate(int in_16_bits) {
  __m256i sums[SUMS] = {0}, a = _mm256_set1_epi8(3), b = _mm256_set1_epi8(5);
  const double start = seconds();
  for (int round = 0; round < ROUNDS; round++) {
#pragma GCC unroll 16
    for (int i = 0; i < SUMS; i++) {
      __asm__ volatile("" : "+x"(a), "+x"(sums[i]));
      sums[i] = in_16_bits ? _mm256_add_epi16(sums[i], _mm256_maddubs_epi16(a, b))
                           : _mm256_add_epi32(sums[i], _mm256_madd_epi16(a, b));
    }
  }
  return (in_16_bits ? 32e-9 : 16e-9) * SUMS * ROUNDS / (seconds() - start);
}

#ifdef __AVX512VNNI__
static double rate_with_vnni(void) {
  __m512i sums[SUMS] = {0}, a = _mm512_set1_epi8(3), b = _mm512_set1_epi8(5);
  const double start = seconds();
  for (int round = 0; round < ROUNDS; round++) {
#pragma GCC unroll 16
    for (int i = 0; i < SUMS; i++)
      __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums[i]) : "v"(a), "v"(b));
  }
  return 64e-9 * SUMS * ROUNDS / (seconds() - start);
}
#endif

int main(void) {
  double narrow = 0, wide = 0;
  for (int i = 0; i < 50; i++) {
    const double first = rate(1), second = rate(0);
    narrow = first > narrow ? first : narrow;
    wide = second > wide ? second : wide;
  }
  printf("G multiply-adds a second: %.0f summed in 16 bits, %.0f in 32\n", narrow, wide);
#ifdef __AVX512VNNI__
  double best = 0;
  for (int i = 0; i < 50; i++) {
    const double own = rate_with_vnni();
    best = own > best ? own : best;
  }
  printf("and %.0f with VNNI\n", best);
#endif
}
