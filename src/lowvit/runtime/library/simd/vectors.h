// Arithmetic on vectors of any length. Sums run in PANEL lanes and one order, so that all lengths give the same bits.
#ifndef LOWVIT_VECTORS_H
#define LOWVIT_VECTORS_H

enum { PER_PANEL = PANEL / LANES };
#define LOG2_E 1.44269504f
#define ROUNDER 12582912.0f // adding it rounds to a whole number, which is then the low bits of the sum

// Rounded twice, since WebAssembly and older processors have no fused instruction.
INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }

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

INLINE void store_row(const float *x, int width, float *to) {
  for (int i = 0; i < width; i += LANES)
    store_at_most(to + i, load(x + i), width - i);
}

// Only a row that was put together in scratch memory has spare elements.
INLINE void fill_spare(float *y, int width, float value) {
  for (int i = width; i % PANEL; i++)
    y[i] = value;
}

INLINE float sum_of_squares_about(float mean, const float *x, int width) {
  running_sum sum = no_sum();
  for (int at = 0; at < width; at += PANEL) {
    UNROLLED for (int i = 0; i < PER_PANEL; i++) {
      floats apart = load(x + at + i * LANES) - mean;
      sum.parts[i] = multiply_add(apart, apart, sum.parts[i]);
    }
  }
  return total_of(sum);
}

#endif
