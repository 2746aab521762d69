// Resizing and pooling: each pixel is a weighted sum, or the largest, of a few lines and then of a few columns.
typedef struct {
  int32_t outputs, taps, inputs;
  stored firsts;  // int32: each output's first input
  stored weights; // floats: `taps` for each output. The largest is taken among those that are not 0.
} filters;

typedef struct {
  int32_t channels;
  filters down, across;
  flag takes_largest;
  place source;
  encoding encode;
  place target;
} resample_step;

static inline bool has_filters(file f, filters v) {
  return within(v.outputs, 1, MOST_SIDE) && within(v.inputs, 1, MOST_SIDE) && within(v.taps, 1, v.inputs) &&
         within(reach_of(f, v.firsts, v.outputs, 0), 1, v.inputs - v.taps + 1) &&
         has_words(f, v.weights, v.outputs * v.taps);
}

static inline uint64_t check_resample(file f, const resample_step *s) {
  if (!is_count(s->channels) || !has_filters(f, s->down) || !has_filters(f, s->across))
    return 0;
  const int channels = padded(s->channels, PANEL);
  const bool is_right = can_read(f, s->source, s->down.inputs * s->across.inputs, channels) &&
                        can_deliver(f, s->encode, s->target, s->down.outputs * s->across.outputs, s->channels);
  return is_right ? sizeof(float) * (uint64_t)channels * (s->across.inputs + 1) : 0;
}

static void blend(const resample_step *s, const float *x, size_t stride, const float *weights, int taps, float *y) {
  const bool takes_largest = s->takes_largest;
  for (int at = 0, channels = s->channels; at < channels; at += PANEL) {
    floats sums[PER_PANEL];
    UNROLLED for (int i = 0; i < PER_PANEL; i++) sums[i] = splat(takes_largest ? -INFINITY : 0);
    for (int tap = 0; tap < taps; tap++) {
      const float *from = x + tap * stride + at;
      if (!takes_largest) {
        UNROLLED for (int i = 0; i < PER_PANEL; i++) sums[i] += load(from + i * LANES) * weights[tap];
      } else if (weights[tap]) {
        UNROLLED for (int i = 0; i < PER_PANEL; i++) sums[i] = larger(sums[i], load(from + i * LANES));
      }
    }
    UNROLLED for (int i = 0; i < PER_PANEL; i++) store(y + at + i * LANES, sums[i]);
  }
}

// A task is one line of the target.
static inline void run_resample(const worker *w, const resample_step *s) {
  const filters down = s->down, across = s->across;
  const int32_t *tops = in_weights(w, down.firsts), *lefts = in_weights(w, across.firsts);
  const float *down_weights = in_weights(w, down.weights), *across_weights = in_weights(w, across.weights);
  const size_t channels = padded(s->channels, PANEL);
  float *pixel = (float *)w->scratch, *line = pixel + channels;
  EACH_TASK (y, w, down.outputs) {
    for (int x = 0; x < across.inputs; x++)
      blend(s, floats_at(w, s->source, tops[y] * across.inputs + x, 0), (size_t)across.inputs * s->source.stride,
            down_weights + y * down.taps, down.taps, line + x * channels);
    for (int x = 0, row = y * across.outputs; x < across.outputs; x++, row++) {
      blend(s, line + lefts[x] * channels, channels, across_weights + x * across.taps, across.taps, pixel);
      if (s->encode.kind == AS_FLOATS)
        store_row(pixel, s->channels, floats_at(w, s->target, row, 0));
      else
        encode_row(pixel, s->channels, fixed_encoder(&s->encode), codes_at(w, s->target, row, 0));
    }
  }
}
