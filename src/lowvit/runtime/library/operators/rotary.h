// x * own + x[partners] * other, with factors for each row that repeat in each head. Rotary positions are of this form.
typedef struct {
  int32_t rows, heads, features;
  place source;
  stored partners;   // int32 for each feature
  stored own, other; // padded rows of floats
  place target;
} rotary_step;

static inline uint64_t check_rotary(file f, const rotary_step *s) {
  if (!is_count(s->rows) || !is_count(s->heads) || !is_count(s->features) || !is_count((int64_t)s->heads * s->features))
    return 0;
  const int width = s->heads * s->features, features = padded(s->features, PANEL);
  const bool is_right = can_read(f, s->source, s->rows, width + PANEL) && can_write(f, s->target, s->rows, width) &&
                        within(reach_of(f, s->partners, s->features, 0), 1, s->features) &&
                        has_words(f, s->own, (int64_t)s->rows * features) &&
                        has_words(f, s->other, (int64_t)s->rows * features);
  return is_right ? sizeof(float) * (width + PANEL) : 0;
}

static inline void run_rotary(const worker *w, const rotary_step *s) {
  const int features = s->features, width = s->heads * features;
  const int32_t *partners = in_weights(w, s->partners);
  float *moved = (float *)w->scratch;
  EACH_TASK (row, w, s->rows) {
    const size_t at = (size_t)row * padded(features, PANEL);
    const float *own = (const float *)in_weights(w, s->own) + at, *other = (const float *)in_weights(w, s->other) + at;
    const float *x = floats_at(w, s->source, row, 0);
    float *y = floats_at(w, s->target, row, 0);
    for (int head = 0; head < width; head += features)
      for (int i = 0; i < features; i++)
        moved[head + i] = x[head + partners[i]];
    for (int head = 0; head < width; head += features)
      for (int i = 0; i < features; i += LANES)
        store_at_most(y + head + i, load(x + head + i) * load(own + i) + load(moved + head + i) * load(other + i),
                      features - i);
  }
}
