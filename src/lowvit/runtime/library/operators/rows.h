// Gathers rows, then does to each whichever of its step's fields are set, in their order.
#include "../common/functions.h"
#include "../common/hadamard.h"

#define LEAST_RANGE 1e-4f // of a token, as in training
enum { ROW_BATCH = 8 };   // rows that take each pass together, so that one's sums need not wait for another's
enum { SIDE_BY_SIDE, MEAN, LARGEST };
enum { NO_NORM, LAYER_NORM, RMS_NORM };
enum { ADD_LAST, MULTIPLY_FIRST, ADD_FIRST };

typedef struct {
  int32_t rows, width;
  place source;
  stored table; // int32: for each row, the rows that its pieces come from, or -1 for zeros
  int32_t pieces;
  int32_t pools;    // the pieces: SIDE_BY_SIDE and so on
  int32_t patch[2]; // the height and width of a row's patch, if the source is the image
  stored pixel_map;
  int32_t norm;
  float epsilon;
  stored scale, shift;
  int32_t hadamard; // the columns in each transform
  int32_t function;
  place other;
  encoding encode;
  place target;
  int32_t joins; // the other matrix: here, or before the norm
} rows_step;

static inline int rows_at_once(const rows_step *s) { return most(1, least(ROW_BATCH, 3072 / s->width)); }

static inline bool can_cut_patches(file f, const rows_step *s, int64_t patches) {
  const lowvit_network *n = f.network;
  return within(s->patch[0], 1, n->height) && within(s->patch[1], 1, n->width) && s->pieces == 1 &&
         s->width == n->channels * s->patch[0] * s->patch[1] && has_words(f, s->pixel_map, 4 + n->channels) &&
         within(patches, 1, n->height / s->patch[0] * (n->width / s->patch[1]));
}

static inline bool can_gather(file f, const rows_step *s) {
  const bool is_image = s->source.in == IN_IMAGE;
  const int64_t rows = s->table ? reach_of(f, s->table, (int64_t)s->rows * s->pieces, is_image ? 0 : -1) : s->rows;
  if (is_image)
    return can_cut_patches(f, s, rows);
  return (s->table || s->pieces == 1) && (s->pools || s->width % s->pieces == 0) &&
         can_read(f, s->source, rows, s->pools ? padded(s->width, PANEL) : s->width / s->pieces);
}

static inline bool can_mix(file f, const rows_step *s) {
  const int width = padded(s->width, PANEL), size = s->hadamard;
  return has_words(f, s->scale, width) && has_words(f, s->shift, width) &&
         (!size || (within(size, 2, 64) && !(size & (size - 1)) && s->width % size == 0));
}

static inline uint64_t check_rows(file f, const rows_step *s) {
  if (!is_count(s->rows) || !is_count(s->width) || !is_count(s->pieces) || !is_function(s->function) ||
      !can_gather(f, s) || ((s->scale || s->shift) && !can_mix(f, s)) || !can_add(f, s->other, s->rows, s->width) ||
      !within(s->joins, ADD_LAST, s->other.in ? ADD_FIRST : ADD_LAST))
    return 0;
  if (s->encode.kind == AS_FLOATS ? !can_write(f, s->target, s->rows, s->width)
                                  : !can_encode(f, s->encode, s->target, s->rows, s->width))
    return 0;
  return sizeof(float) * (rows_at_once(s) * padded(s->width, PANEL) + MOST_AHEAD);
}

static void read_patch(const worker *w, const rows_step *s, int row, float *y) {
  const int height = s->patch[0], width = s->patch[1], across = w->network->width / width;
  const size_t line = w->network->width, corner = row / across * height * line + row % across * width;
  for (int channel = 0; channel < w->network->channels; channel++)
    for (size_t at = corner; at < corner + height * line; at += line, y += width)
      read_pixels(w, in_weights(w, s->pixel_map), channel, at, width, y, 1);
}

static void pool(const rows_step *s, const float *source, const int32_t *picks, float *y) {
  const int count = s->pieces, width = s->width;
  const bool is_mean = s->pools == MEAN;
  for (int i = 0; i < width; i += LANES)
    store(y + i, splat(is_mean ? 0 : -INFINITY));
  for (int piece = 0; piece < count; piece++)
    for (int i = 0; i < width; i += LANES) {
      const floats x = picks[piece] < 0 ? splat(0) : load(source + (size_t)picks[piece] * s->source.stride + i);
      store(y + i, is_mean ? multiply_add(x, splat(1.0f / count), load(y + i)) : larger(x, load(y + i)));
    }
}

// A whole row is read where it lies. Any other is put together in `y`, with zeros after it.
INLINE const float *gather(const worker *w, const rows_step *s, int row, float *y) {
  const float *source = locate(w, s->source);
  const int32_t own = row, *picks = s->table ? (const int32_t *)in_weights(w, s->table) + row * s->pieces : &own;
  const size_t stride = s->source.stride;
  if (s->source.in == IN_IMAGE)
    read_patch(w, s, picks[0], y);
  else if (s->pools)
    pool(s, source, picks, y);
  else if (s->pieces == 1 && s->width % PANEL == 0 && picks[0] >= 0)
    return source + picks[0] * stride;
  else
    for (int piece = 0, width = s->width / s->pieces; piece < s->pieces; piece++) {
      if (picks[piece] < 0)
        memset(y + piece * width, 0, sizeof(float) * width);
      else
        memcpy(y + piece * width, source + picks[piece] * stride, sizeof(float) * width);
    }
  fill_spare(y, s->width, 0);
  return y;
}

INLINE const float *join(const worker *w, const rows_step *s, int row, const float *x, float *y) {
  const float *other = floats_at(w, s->other, row, 0);
  const bool adds = s->joins == ADD_FIRST;
  for (int i = 0, width = s->width; i < width; i += LANES)
    store(y + i, adds ? load(x + i) + load(other + i) : load(x + i) * load(other + i));
  fill_spare(y, s->width, 0);
  return y;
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

static void deliver_row(const worker *w, const rows_step *s, size_t row, const float *x) {
  const float *addend = s->other.in && s->joins == ADD_LAST ? floats_at(w, s->other, row, 0) : NULL;
  float *target = floats_at(w, s->target, row, 0);
  for (int i = 0, width = s->width; i < width; i += LANES) {
    floats y = load(x + i);
    store_at_most(target + i, addend ? y + load(addend + i) : y, width - i);
  }
}

// Each pass reads `x` and writes `y`, which may be the same.
static inline void run_rows(const worker *w, const rows_step *s) {
  const int width = s->width, stride = padded(width, PANEL), at_once = rows_at_once(s);
  const float *scale = in_weights(w, s->scale), *shift = in_weights(w, s->shift);
  float *y = (float *)w->scratch;
  EACH_TASK (task, w, parts_of(s->rows, at_once)) {
    const int first = task * at_once, count = least(at_once, s->rows - first);
    const float *x[ROW_BATCH];
    for (int r = 0; r < count; r++)
      x[r] = gather(w, s, first + r, y + r * stride);
    for (int r = 0; r < count && s->joins; r++)
      x[r] = join(w, s, first + r, x[r], y + r * stride);
    if (s->norm) {
      float means[ROW_BATCH], factors[ROW_BATCH];
      for (int r = 0; r < count; r++)
        fill_spare(y + r * stride, width, means[r] = s->norm == LAYER_NORM ? sum_of(x[r], width) / width : 0);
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
        deliver_row(w, s, first + r, x[r]);
  }
}
