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
  if (count >= LANES) {
    store(to, x);
    return;
  }
  float lanes[LANES];
  store(lanes, x);
  for (int i = 0; i < count; i++)
    to[i] = lanes[i];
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

INLINE float sum_of(const float *x, int width) {
  running_sum sum = no_sum();
  for (int at = 0; at < width; at += PANEL) {
    UNROLLED for (int i = 0; i < PER_PANEL; i++) sum.parts[i] += load(x + at + i * LANES);
  }
  return total_of(sum);
}

typedef struct {
  floats inverse, zero, low, high;
} encoder;

INLINE encoder encoder_for(grid g) { return (encoder){splat(1 / g.step), splat(g.zero), splat(g.low), splat(g.high)}; }

// The low byte of each word is the code.
INLINE words encoded(floats x, encoder e) {
  return bits_of(smaller(larger(multiply_add(x, e.inverse, e.zero), e.low), e.high) + ROUNDER);
}

INLINE void encode_row(const float *x, int width, encoder e, uint8_t *codes) {
  for (int at = 0; at < width; at += PANEL) {
    words panel[PER_PANEL];
    UNROLLED for (int i = 0; i < PER_PANEL; i++) panel[i] = encoded(load(x + at + i * LANES), e);
    store_low_bytes(codes + at, panel);
  }
}

// The functions below are long chains. Taking a few vectors through each link together keeps a processor busy.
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

// All but GELU and ReLU follow from a sigmoid of x * (linear + cubic * x^2).
INLINE void through_sigmoid(floats x[ABREAST], activation function) {
  const float linear = function == SILU ? 1 : function == TANH ? 2 : function == QUICK_GELU ? 1.702f : 1.59576912f;
  const float cubic = function == GELU_TANH ? 0.0713548163f : 0;
  floats odds[ABREAST];
  EACH odds[i] = x[i] * multiply_add(x[i] * x[i], splat(-cubic * LOG2_E), splat(-linear * LOG2_E));
  EACH odds[i] = smaller(odds[i], splat(60));
  raise_two_to(odds);
  EACH x[i] = (function == TANH ? 1.0f - odds[i] : x[i]) / (1.0f + odds[i]);
}

// In place. Up to MOST_AHEAD floats after the last are changed too.
static void activate(float *values, int count, activation function) {
  for (int at = 0; at < count; at += ABREAST * LANES) {
    floats x[ABREAST];
    EACH x[i] = load(values + at + i * LANES);
    if (function == GELU)
      gelu(x);
    else if (function == RELU)
      EACH x[i] = larger(x[i], splat(0));
    else
      through_sigmoid(x, function);
    EACH store(values + at + i * LANES, x[i]);
  }
}
