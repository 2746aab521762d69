// Normalises each head of a row on its own, as for q and k.
typedef struct {
  int32_t rows, heads, features;
  place source;
  flag centres; // as a LayerNorm does, and an RMSNorm does not
  float epsilon;
  stored scale, shift; // for one head
  place target;
} norms_step;

static inline uint64_t check_norms(file f, const norms_step *s) {
  if (!is_count(s->heads) || !is_count(s->features) || !is_count((int64_t)s->heads * s->features))
    return 0;
  const int width = s->heads * s->features, features = padded(s->features, PANEL);
  const bool is_right = can_read(f, s->source, s->rows, width + PANEL) && can_write(f, s->target, s->rows, width) &&
                        has_words(f, s->scale, features) && has_words(f, s->shift, features);
  return is_right ? sizeof(float) * features : 0;
}

static inline void run_norms(const worker *w, const norms_step *s) {
  const int features = s->features;
  const float *scale = in_weights(w, s->scale), *shift = in_weights(w, s->shift);
  float *x = (float *)w->scratch;
  EACH_TASK (row, w, s->rows) {
    for (int column = 0; column < s->heads * features; column += features) {
      store_row(floats_at(w, s->source, row, column), features, x);
      fill_spare(x, features, 0);
      const float mean = s->centres ? sum_of(x, features) / features : 0;
      fill_spare(x, features, mean);
      const float factor = 1 / sqrtf(sum_of_squares_about(mean, x, features) / features + s->epsilon);
      float *y = floats_at(w, s->target, row, column);
      for (int i = 0; i < features; i += LANES)
        store_at_most(y + i, multiply_add((load(x + i) - mean) * factor, load(scale + i), load(shift + i)),
                      features - i);
    }
  }
}
