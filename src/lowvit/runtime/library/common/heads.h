// What quantized and float attention share.
#ifndef LOWVIT_HEADS_H
#define LOWVIT_HEADS_H

#include "functions.h"

enum { QUERY_BATCH = 12 };               // rows of logits that exist at a time
enum { TASK_QUERIES = 5 * QUERY_BATCH }; // which holds a window of Swin

typedef struct {
  int32_t windows, heads, features;
  int32_t queries, keys; // in each window
  place q, k, v;
  stored grids; // head_grids for each head
  int32_t logit_rounds, value_rounds;
  float scale;
  stored biases, bias_index; // floats, bias_count for each head, and an int32 index into them for each logit
  int32_t bias_count;
  stored masks, mask_index; // padded rows of floats, and an int32 for each window: its mask, or -1
  flag by_peak, centres_values;
  place target;
  int32_t value_features; // or 0 for as many as the keys have
  stored scales;          // a float for each head, in place of `scale`
} attention_step;

static inline int value_features_of(const attention_step *s) {
  return s->value_features ? s->value_features : s->features;
}

static inline bool has_biases(file f, const attention_step *s) {
  return is_count(s->bias_count) && has_words(f, s->biases, (int64_t)s->heads * s->bias_count) &&
         within(reach_of(f, s->bias_index, (int64_t)s->queries * s->keys, 0), 1, s->bias_count);
}

static inline bool has_masks(file f, const attention_step *s) {
  const int64_t masks = reach_of(f, s->mask_index, s->windows, -1);
  return masks && has_words(f, s->masks, masks * s->queries * padded(s->keys, PANEL));
}

static inline bool has_heads(file f, place p, int64_t rows, int64_t heads, int features) {
  return within(features, 1, MOST_TERMS) && is_count(heads * features) &&
         can_read(f, p, rows, (heads - 1) * features + padded(features, PANEL));
}

static inline bool can_attend(file f, const attention_step *s) {
  if (!is_count(s->windows) || !is_count(s->heads) || !is_count(s->queries) || !within(s->keys, 1, MOST_TERMS))
    return false;
  const int64_t queries = (int64_t)s->windows * s->queries, keys = (int64_t)s->windows * s->keys;
  return is_count(queries) && queries * s->heads < MOST_BYTES / 2 &&
         (int64_t)s->queries * padded(s->keys, PANEL) <= MOST_BYTES &&
         has_heads(f, s->q, queries, s->heads, s->features) && has_heads(f, s->k, keys, s->heads, s->features) &&
         has_heads(f, s->v, keys, s->heads, value_features_of(s)) &&
         can_write(f, s->target, queries, s->heads * value_features_of(s)) && (!s->biases || has_biases(f, s)) &&
         (!s->mask_index || has_masks(f, s)) && (!s->scales || has_words(f, s->scales, s->heads));
}

// Logits are in powers of two, as the stored biases and masks are.
INLINE float scale_of(const worker *w, const attention_step *s, int head) {
  return LOG2_E * (s->scales ? ((const float *)in_weights(w, s->scales))[head] : s->scale);
}

INLINE const float *mask_of(const worker *w, const attention_step *s, int window) {
  const int mask = s->mask_index ? ((const int32_t *)in_weights(w, s->mask_index))[window] : -1;
  return mask < 0 ? NULL : (const float *)in_weights(w, s->masks) + (size_t)mask * s->queries * padded(s->keys, PANEL);
}

// Into padded rows.
static void look_up_biases(const worker *w, const attention_step *s, int head, range queries, float *row) {
  const float *table = (const float *)in_weights(w, s->biases) + (size_t)head * s->bias_count;
  const int32_t *index = (const int32_t *)in_weights(w, s->bias_index) + queries.first * s->keys;
  for (int query = queries.first, keys = s->keys; query < queries.end; query++, index += keys) {
    for (int key = 0; key < keys; key++)
      row[key] = table[index[key]];
    fill_spare(row, keys, 0);
    row += padded(keys, PANEL);
  }
}

// A few rows abreast. Those past `count` repeat the last.
INLINE void exponentiate(float *logits, int keys, const float *peaks, int count) {
  float *rows[ABREAST];
  floats peak[ABREAST], x[ABREAST];
  EACH rows[i] = logits + least(i, count - 1) * keys;
  EACH peak[i] = splat(peaks[least(i, count - 1)]);
  for (int at = 0; at < keys; at += LANES) {
    EACH x[i] = load(rows[i] + at) - peak[i];
    raise_two_to(x);
    EACH store(rows[i] + at, x[i]);
  }
}

#endif
