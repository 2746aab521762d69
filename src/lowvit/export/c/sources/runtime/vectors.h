// Arithmetic on vectors of any length. Sums run in PANEL lanes and one order, so that all lengths give the same bits.

enum { PER_PANEL = PANEL / LANES };
#define LOG2_E 1.44269504f
#define ROUNDER 12582912.0f // adding it rounds to a whole number, which is then the low bits of the sum

INLINE floats load(const float *from) {
  floats x;
  memcpy(&x, from, sizeof x);
  return x;
}

INLINE words load_words(const void *from) {
  words x;
  memcpy(&x, from, sizeof x);
  return x;
}

INLINE void store(float *to, floats x) { memcpy(to, &x, sizeof x); }
INLINE void store_words(void *to, words x) { memcpy(to, &x, sizeof x); }
INLINE words bits_of(floats x) { return load_words(&x); }

INLINE floats with_bits(words bits) {
  floats x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

INLINE void store_at_most(float *to, floats x, int count) {
  float lanes[LANES];
  store(count >= LANES ? to : lanes, x);
  if (count < LANES)
    memcpy(to, lanes, sizeof(float) * count);
}

INLINE float first_lane(floats x) {
  float lanes[LANES];
  store(lanes, x);
  return lanes[0];
}

INLINE float largest_lane(floats x) {
  UNROLLED for (int distance = LANES / 2; distance; distance /= 2) x = larger(x, swapped(x, distance));
  return first_lane(x);
}

INLINE float sum_of_lanes(floats x) {
  UNROLLED for (int distance = LANES / 2; distance; distance /= 2) x += swapped(x, distance);
  return first_lane(x);
}

typedef struct {
  floats parts[PER_PANEL];
} running_sum;

INLINE running_sum no_sum(void) {
  running_sum sum;
  UNROLLED for (int i = 0; i < PER_PANEL; i++) sum.parts[i] = splat(0);
  return sum;
}

INLINE float total_of(running_sum sum) {
  UNROLLED for (int half = PER_PANEL / 2; half; half /= 2) {
    UNROLLED for (int i = 0; i < half; i++) sum.parts[i] += sum.parts[i + half];
  }
  return sum_of_lanes(sum.parts[0]);
}

typedef struct {
  floats inverse, zero, low, high;
} encoder;

INLINE encoder encoder_for(grid g) { return (encoder){splat(1 / g.step), splat(g.zero), splat(g.low), splat(g.high)}; }

// The low byte of each word is the code.
INLINE words encoded(floats x, encoder e) {
  return bits_of(smaller(larger(multiply_add(x, e.inverse, e.zero), e.low), e.high) + ROUNDER);
}

// For x up to 127, and within 4 in a million. The floor keeps clear of denormal numbers, which are slow.
INLINE floats two_to_the(floats x) {
  x = larger(x, splat(-60));
  floats rounded = x + ROUNDER, rest = x - (rounded - ROUNDER);
  floats power = multiply_add(splat(0.00958285f), rest, splat(0.05590643f));
  power = multiply_add(multiply_add(power, rest, splat(0.24024099f)), rest, splat(0.69312419f));
  return with_bits(bits_of(multiply_add(power, rest, splat(1))) + (bits_of(rounded) << 23));
}

INLINE floats over_one_plus_exp(floats x, floats exponent) {
  return x / (two_to_the(smaller(exponent * LOG2_E, splat(60))) + 1.0f);
}

// By Hastings's approximation (1955), the normal distribution's tail is 1 / (2 p^16) for a polynomial p.
INLINE floats gelu(floats x) {
  static const float terms[] = {5.383e-6f, 4.88906e-5f, 3.80036e-5f, 0.0032776263f, 0.0211410061f, 0.049867347f, 1};
  floats size = smaller(with_bits(bits_of(x) & 0x7fffffffu), splat(12)), p = splat(terms[0]);
  UNROLLED for (int i = 1; i < 7; i++) p = multiply_add(p, size, splat(terms[i]));
  UNROLLED for (int i = 0; i < 4; i++) p *= p;
  return multiply_add(size / p, splat(-0.5f), larger(x, splat(0)));
}

INLINE floats activated(floats x, activation function) {
  switch (function) {
  case GELU:
    return gelu(x);
  case GELU_TANH:
    return over_one_plus_exp(x, x * multiply_add(x * x, splat(-0.0713548163f), splat(-1.59576912f)));
  case QUICK_GELU:
    return over_one_plus_exp(x, x * -1.702f);
  case RELU:
    return larger(x, splat(0));
  case SILU:
    return over_one_plus_exp(x, -x);
  case TANH:
    return over_one_plus_exp(splat(2), x * -2.0f) - 1.0f;
  default:
    return x;
  }
}
