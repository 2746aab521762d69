// Copies floats that lie at regular steps, which transposes, shuffles or repeats them.
enum { COPY_AXES = 4, COPY_ROWS = 16, COPY_COLUMNS = 256 };

// The fastest first. An unused one has the size 1.
typedef struct {
  int32_t size, step; // in floats
} axis;

typedef struct {
  int32_t rows, width;
  place source;
  axis down[COPY_AXES], across[COPY_AXES];
  place target;
} copy_step;

// The furthest offset, or -1 if the axes are wrong or have fewer than `count` places.
static inline int64_t furthest_along(const axis *axes, int count) {
  int64_t places = 1, furthest = 0;
  for (int i = 0; i < COPY_AXES; i++) {
    if (!is_count(axes[i].size) || axes[i].step < 0 || !is_count(places *= axes[i].size))
      return -1;
    furthest += (int64_t)(axes[i].size - 1) * axes[i].step;
  }
  return is_count(count) && count <= places ? furthest : -1;
}

static inline uint64_t check_copy(file f, const copy_step *s) {
  const int64_t down = furthest_along(s->down, s->rows), across = furthest_along(s->across, s->width);
  const bool is_right = down >= 0 && across >= 0 && (int64_t)s->rows * s->width <= MOST_BYTES &&
                        can_read(f, s->source, 1, down + across + 1) && can_write(f, s->target, s->rows, s->width);
  return is_right ? sizeof(uint32_t) * COPY_COLUMNS : 0;
}

INLINE uint32_t offset_along(const axis *axes, int index) {
  uint32_t offset = 0;
  for (int i = 0; index; index /= axes[i++].size)
    offset += (uint32_t)(index % axes[i].size) * axes[i].step;
  return offset;
}

// A task is a tile whose source stays in the cache, even if it is transposed.
static inline void run_copy(const worker *w, const copy_step *s) {
  const int bands = parts_of(s->rows, COPY_ROWS);
  const float *source = locate(w, s->source);
  uint32_t *offsets = (uint32_t *)w->scratch;
  int last = -1;
  EACH_TASK (task, w, bands * parts_of(s->width, COPY_COLUMNS)) {
    const int first = task % bands * COPY_ROWS, column = task / bands * COPY_COLUMNS;
    const int count = least(COPY_COLUMNS, s->width - column);
    for (int i = 0; i < count && column != last; i++)
      offsets[i] = offset_along(s->across, column + i);
    last = column;
    for (int row = first; row < least(first + COPY_ROWS, s->rows); row++) {
      const float *from = source + offset_along(s->down, row);
      float *to = floats_at(w, s->target, row, column);
      for (int i = 0; i < count; i++)
        to[i] = from[offsets[i]];
    }
  }
}
