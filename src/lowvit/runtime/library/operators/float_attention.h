// An attention that was left in float.
#include "../common/heads.h"
#include "../common/products.h"

typedef attention_step float_attention_step;

// Its scratch is the keys, transposed, then a batch of logits and of their biases, and a panel of results.
static inline uint64_t check_float_attention(file f, const attention_step *s) {
  if (!can_attend(f, s))
    return 0;
  return sizeof(float) * ((uint64_t)padded(s->keys, PANEL) * (s->features + 2 * QUERY_BATCH) + QUERY_BATCH * PANEL);
}

// Returns the largest.
INLINE float shift_logits(float *logits, int keys, float scale, const float *bias, const float *mask) {
  floats largest = splat(-INFINITY);
  fill_spare(logits, keys, 0);
  for (int i = 0; i < keys; i += LANES)
    store(logits + i,
          load(logits + i) * scale + (bias ? load(bias + i) : splat(0)) + (mask ? load(mask + i) : splat(0)));
  fill_spare(logits, keys, -1e30f);
  for (int i = 0; i < keys; i += LANES)
    largest = larger(largest, load(logits + i));
  return largest_lane(largest);
}

static inline void run_float_attention(const worker *w, const attention_step *s) {
  const int keys = padded(s->keys, PANEL), values = value_features_of(s), parts = parts_of(s->queries, QUERY_BATCH);
  float *transposed = (float *)w->scratch, *logits = transposed + (size_t)keys * s->features;
  float *biases = logits + QUERY_BATCH * keys, *results = biases + QUERY_BATCH * keys;
  int last = -1;
  EACH_TASK (task, w, s->heads * s->windows * parts) {
    const int window = task / parts % s->windows, head = task / parts / s->windows;
    const int first = task % parts * QUERY_BATCH, count = least(QUERY_BATCH, s->queries - first);
    const int row = window * s->queries + first;
    for (int key = 0; key < keys && task / parts != last; key++) {
      const float *k = floats_at(w, s->k, window * s->keys + least(key, s->keys - 1), head * s->features);
      for (int i = 0; i < s->features; i++)
        transposed[(size_t)i * keys + key] = k[i];
    }
    last = task / parts;
    const matrix q = {floats_at(w, s->q, row, head * s->features), s->q.stride};
    for (int at = 0; at < keys; at += PANEL)
      multiply_floats(q, (matrix){transposed + at, keys}, (matrix){logits + at, keys}, count, s->features);
    if (s->biases)
      look_up_biases(w, s, head, (range){first, first + count}, biases);
    const float *mask = mask_of(w, s, window);
    float peaks[QUERY_BATCH], totals[QUERY_BATCH];
    for (int r = 0; r < count; r++)
      peaks[r] = shift_logits(logits + r * keys, s->keys, scale_of(w, s, head), s->biases ? biases + r * keys : NULL,
                              mask ? mask + (first + r) * keys : NULL);
    for (int r = 0; r < count; r += ABREAST)
      exponentiate(logits + r * keys, keys, peaks + r, count - r);
    for (int r = 0; r < count; r++)
      totals[r] = sum_of(logits + r * keys, keys);
    for (int at = 0; at < values; at += PANEL) {
      const matrix v = {floats_at(w, s->v, window * s->keys, head * values + at), s->v.stride};
      multiply_floats((matrix){logits, keys}, v, (matrix){results, PANEL}, count, s->keys);
      for (int r = 0; r < count; r++)
        for (int i = 0; i < least(PANEL, values - at); i += LANES)
          store_at_most(floats_at(w, s->target, row + r, head * values + at + i),
                        load(results + r * PANEL + i) / totals[r], values - at - i);
    }
  }
}
