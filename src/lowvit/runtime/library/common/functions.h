// The exponential and the activation functions.
#ifndef LOWVIT_FUNCTIONS_H
#define LOWVIT_FUNCTIONS_H

#include "../simd/vectors.h"

enum { MOST_AHEAD = 64 }; // floats that may be worked on past the last

// These are long chains. Taking a few vectors through each link together keeps a processor busy.
enum { ABREAST = 4 };
#define EACH UNROLLED for (int i = 0; i < ABREAST; i++)

INLINE void polynomial(const float *terms, int count, const floats x[ABREAST], floats y[ABREAST]) {
  EACH y[i] = splat(terms[0]);
  UNROLLED for (int term = 1; term < count; term++) { EACH y[i] = multiply_add(y[i], x[i], splat(terms[term])); }
}

// For x up to 127, and within 4 in a million. The floor keeps clear of denormal numbers, which are slow.
INLINE void raise_two_to(floats x[ABREAST]) {
  static const float terms[] = {0.00958285f, 0.05590643f, 0.24024099f, 0.69312419f, 1};
  floats rounded[ABREAST], power[ABREAST];
  EACH x[i] = larger(x[i], splat(-60));
  EACH rounded[i] = x[i] + ROUNDER;
  EACH x[i] -= rounded[i] - ROUNDER;
  polynomial(terms, 5, x, power);
  EACH x[i] = with_bits(bits_of(power[i]) + (bits_of(rounded[i]) << 23));
}

// By Hastings's approximation (1955), the normal distribution's tail is 1 / (2 p^16) for a polynomial p.
INLINE void gelu(floats x[ABREAST]) {
  static const float terms[] = {5.383e-6f, 4.88906e-5f, 3.80036e-5f, 0.0032776263f, 0.0211410061f, 0.049867347f, 1};
  floats size[ABREAST], p[ABREAST];
  EACH size[i] = smaller(with_bits(bits_of(x[i]) & 0x7fffffffu), splat(12));
  polynomial(terms, 7, size, p);
  UNROLLED for (int squaring = 0; squaring < 4; squaring++) { EACH p[i] *= p[i]; }
  EACH x[i] = multiply_add(size[i] / p[i], splat(-0.5f), larger(x[i], splat(0)));
}

// These follow from a sigmoid of x * (linear + cubic * x^2).
INLINE void through_sigmoid(floats x[ABREAST], int function) {
  const float linear = function == TANH ? 2 : function == QUICK_GELU ? 1.702f : function == GELU_TANH ? 1.59576912f : 1;
  const float cubic = function == GELU_TANH ? 0.0713548163f : 0;
  floats odds[ABREAST];
  EACH odds[i] = x[i] * multiply_add(x[i] * x[i], splat(-cubic * LOG2_E), splat(-linear * LOG2_E));
  EACH odds[i] = smaller(odds[i], splat(60));
  raise_two_to(odds);
  EACH x[i] = (function == TANH ? 1.0f - odds[i] : function == SIGMOID ? splat(1) : x[i]) / (1.0f + odds[i]);
}

INLINE floats hard_sigmoid(floats x) {
  return smaller(larger(multiply_add(x, splat(1 / 6.0f), splat(0.5f)), splat(0)), splat(1));
}

// In place.
static void activate(float *values, int count, int function) {
  for (int at = 0; at < count; at += ABREAST * LANES) {
    floats x[ABREAST];
    EACH x[i] = load(values + at + i * LANES);
    if (function == GELU)
      gelu(x);
    else if (function == RELU)
      EACH x[i] = larger(x[i], splat(0));
    else if (function == RELU6)
      EACH x[i] = smaller(larger(x[i], splat(0)), splat(6));
    else if (function == HARD_SIGMOID)
      EACH x[i] = hard_sigmoid(x[i]);
    else if (function == HARD_SWISH)
      EACH x[i] *= hard_sigmoid(x[i]);
    else
      through_sigmoid(x, function);
    EACH store(values + at + i * LANES, x[i]);
  }
}

#endif
