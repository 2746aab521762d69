// The step that works on one row at a time. Each pass reads `x` and writes `y`, which may be the same.

#define LEAST_RANGE 1e-4f // of a token, as in training

static void read_patch(const worker *w, const rows_step *s, int row, float *y) {
  const int height = s->patch[0], width = s->patch[1], across = w->network->width / width;
  const size_t line = w->network->width, plane = line * w->network->height;
  const size_t corner = row / across * height * line + row % across * width;
  const float *map = in_weights(w, s->pixel_map);
  const int channels = s->width / (height * width);
  for (int channel = 0; channel < channels; channel++) {
    const float factor = map[channel], shift = map[3 + channel];
    for (size_t at = corner; at < corner + height * line; at += line, y += width)
      if (w->pixels && channels == 1)
        for (int i = 0; i < width; i++) {
          const uint8_t *rgb = w->pixels + 3 * (at + i);
          y[i] = rgb[0] * map[0] + rgb[1] * map[1] + rgb[2] * map[2] + shift;
        }
      else if (w->pixels)
        for (int i = 0; i < width; i++)
          y[i] = w->pixels[3 * (at + i) + channel] * factor + shift;
      else
        memcpy(y, w->image + channel * plane + at, sizeof(float) * width);
  }
}

static void average(const float *source, size_t stride, const int32_t *picks, int count, int width, float *y) {
  memset(y, 0, sizeof(float) * padded(width, PANEL));
  for (int piece = 0; piece < count; piece++)
    for (int i = 0; i < width && picks[piece] >= 0; i += LANES)
      store(y + i, multiply_add(load(source + picks[piece] * stride + i), splat(1.0f / count), load(y + i)));
}

// A whole row is read where it lies. Any other is put together in `y`, with zeros after it.
INLINE const float *gather(const worker *w, const rows_step *s, int row, float *y) {
  const float *source = locate(w, s->source);
  const int32_t own = row, *picks = s->table ? (const int32_t *)in_weights(w, s->table) + row * s->pieces : &own;
  const size_t stride = s->source.stride;
  if (s->source.in == IN_IMAGE)
    read_patch(w, s, picks[0], y);
  else if (s->averages)
    average(source, stride, picks, s->pieces, s->width, y);
  else if (s->pieces == 1 && s->width % PANEL == 0 && picks[0] >= 0)
    return source + picks[0] * stride;
  else
    for (int piece = 0, width = s->width / s->pieces; piece < s->pieces; piece++) {
      if (picks[piece] < 0)
        memset(y + piece * width, 0, sizeof(float) * width);
      else
        memcpy(y + piece * width, source + picks[piece] * stride, sizeof(float) * width);
    }
  for (int i = s->width; i % PANEL; i++)
    y[i] = 0;
  return y;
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

// Only a row that was put together in scratch memory has spare elements.
INLINE void fill_spare(float *y, int width, float value) {
  for (int i = width; i % PANEL; i++)
    y[i] = value;
}

// The stages of a Hadamard transform that stay inside a vector.
INLINE floats butterflies(floats x, int size) {
  static const float signs[4][PANEL] = {{1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1},
                                        {1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1},
                                        {1, 1, 1, 1, -1, -1, -1, -1, 1, 1, 1, 1, -1, -1, -1, -1},
                                        {1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1, -1}};
  UNROLLED for (int stage = 0; stage < 4; stage++) {
    if (1 << stage < LANES && 1 << stage < size)
      x = multiply_add(x, load(signs[stage]), swapped(x, 1 << stage));
  }
  return x;
}

INLINE void mix_by(const float *x, const float *scale, const float *shift, int width, int size, int count, float *y) {
  for (int at = 0; at < width; at += count * LANES) {
    floats v[64 / LANES];
    UNROLLED for (int i = 0; i < count; i++) {
      const int column = at + i * LANES;
      v[i] = butterflies(multiply_add(load(x + column), load(scale + column), load(shift + column)), size);
    }
    UNROLLED for (int distance = 1; distance < count; distance *= 2) {
      UNROLLED for (int i = 0; i < count; i++) {
        if (i & distance) {
          floats earlier = v[i - distance];
          v[i - distance] = earlier + v[i];
          v[i] = earlier - v[i];
        }
      }
    }
    UNROLLED for (int i = 0; i < count; i++) store(y + at + i * LANES, v[i]);
  }
}

// The scale and shift, and any Hadamard transform. With a constant size, it stays in registers.
static void mix(const float *x, const float *scale, const float *shift, int width, int size, float *y) {
  if (size < 2)
    mix_by(x, scale, shift, width, 1, 1, y);
  else if (LANES > 1 && size == 64)
    mix_by(x, scale, shift, width, 64, 64 / LANES, y);
  else if (LANES > 1 && size == 32)
    mix_by(x, scale, shift, width, 32, 32 / LANES, y);
  else
    mix_by(x, scale, shift, width, size, most(1, size / LANES), y);
}

// The spare elements repeat a real one.
INLINE grid grid_of_token(const encoding *e, const float *x, int width) {
  floats lowest[2] = {load(x), load(x)}, highest[2] = {load(x), load(x)};
  const int whole = padded(width, PANEL), half = padded(whole / 2, LANES); // the halves may overlap
  for (int at = 0; at < half; at += LANES) {
    UNROLLED for (int i = 0; i < 2; i++) {
      lowest[i] = smaller(lowest[i], load(x + at + i * (whole - half)));
      highest[i] = larger(highest[i], load(x + at + i * (whole - half)));
    }
  }
  float low = -largest_lane(-smaller(lowest[0], lowest[1])), high = largest_lane(larger(highest[0], highest[1]));
  float extent = e->kind == BY_RANGE ? high - low : high > -low ? high : -low;
  float step = e->step * (extent > LEAST_RANGE ? extent : LEAST_RANGE);
  return (grid){step, e->kind == BY_RANGE ? e->zero - rintf(e->offset * low / step) : e->zero, 0, e->top};
}

static void encode_rows(const worker *w, const rows_step *s, int first, int count, const float **x, float *scratch) {
  grid grids[ROW_BATCH];
  for (int r = 0; r < count; r++) {
    grids[r] = (grid){s->encode.step, s->encode.zero, 0, s->encode.top};
    if (s->encode.kind != FIXED) {
      fill_spare(scratch + r * padded(s->width, PANEL), s->width, x[r][0]);
      grids[r] = grid_of_token(&s->encode, x[r], s->width);
      memcpy((float *)locate(w, s->encode.tokens) + 2 * (first + r), &grids[r], 2 * sizeof(float));
    }
  }
  uint8_t *target = (uint8_t *)locate(w, s->target) + (size_t)first * s->target.stride;
  for (int r = 0; r < count; r++)
    encode_row(x[r], s->width, encoder_for(grids[r]), target + r * s->target.stride);
}

static void store_row(const worker *w, const rows_step *s, size_t row, const float *x) {
  const float *addend = locate(w, s->addend);
  float *target = (float *)locate(w, s->target) + row * s->target.stride;
  for (int i = 0, width = s->width; i < width; i += LANES) {
    floats y = load(x + i);
    store_at_most(target + i, addend ? y + load(addend + row * s->addend.stride + i) : y, width - i);
  }
}

static void run_rows(const worker *w, const rows_step *s) {
  const int width = s->width, stride = padded(width, PANEL), at_once = rows_at_once(s);
  const float *scale = in_weights(w, s->scale), *shift = in_weights(w, s->shift);
  float *y = (float *)w->scratch;
  EACH_TASK (task, w, parts_of(s->rows, at_once)) {
    const int first = task * at_once, count = least(at_once, s->rows - first);
    const float *x[ROW_BATCH];
    for (int r = 0; r < count; r++)
      x[r] = gather(w, s, first + r, y + r * stride);
    if (s->normalises) {
      float means[ROW_BATCH], factors[ROW_BATCH];
      for (int r = 0; r < count; r++)
        fill_spare(y + r * stride, width, means[r] = sum_of(x[r], width) / width);
      for (int r = 0; r < count; r++)
        factors[r] = 1 / sqrtf(sum_of_squares_about(means[r], x[r], width) / width + s->epsilon);
      for (int r = 0; r < count; x[r] = y + r * stride, r++)
        for (int i = 0; i < width; i += LANES)
          store(y + r * stride + i, (load(x[r] + i) - means[r]) * factors[r]);
    }
    for (int r = 0; r < count && scale; x[r] = y + r * stride, r++)
      mix(x[r], scale, shift, width, s->hadamard, y + r * stride);
    if (s->function) {
      for (int r = 0; r < count; r++)
        x[r] = memmove(y + r * stride, x[r], sizeof(float) * stride);
      activate(y, count * stride, s->function);
    }
    if (s->encode.kind != AS_FLOATS)
      encode_rows(w, s, first, count, x, y);
    else
      for (int r = 0; r < count; r++)
        store_row(w, s, first + r, x[r]);
  }
}
