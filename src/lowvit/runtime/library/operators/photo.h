// Resizes and crops the caller's photo, if there is one, to the model's pixels. Like Pillow, it filters across and then
// down, with a filter that widens as the photo shrinks, and rounds to bytes in between.
enum { MOST_PHOTO_SIDE = 1000000, MOST_SHRINKING = 1000, MOST_TAPS = 4096, PHOTO_COLUMNS = 32, FRACTION_BITS = 22 };

// Each pair is down, then across.
typedef struct {
  int32_t resized[2]; // before the centre is taken
  flag keeps_aspect;  // with which those are the least sides
  flag is_bicubic;    // or bilinear
  flag rounds_down;   // half of an odd margin, or else to even
  place target;
  flag pads;         // with which those are the most sides, and the photo lies at the top left
  int32_t border[3]; // the colour around it
} photo_step;

// The photo's pixels that make one of the model's, along one axis.
typedef struct {
  double centre, total;
  int first, end;
} footprint;

typedef struct {
  uint64_t lines, weights, opaque, sums, end;
} photo_scratch;

static inline photo_scratch scratch_for_photo(const lowvit_network *n) {
  photo_scratch at = {0};
  at.lines = take(&at.end, sizeof(footprint) * n->height);
  at.weights = take(&at.end, sizeof(int32_t) * MOST_TAPS);
  at.opaque = take(&at.end, 3 * MOST_TAPS);
  at.sums = take(&at.end, sizeof(int32_t) * 3 * PHOTO_COLUMNS * n->height);
  return at;
}

static inline uint64_t check_photo(file f, const photo_step *s) {
  const bool is_right = within(s->resized[0], 1, MOST_PHOTO_SIDE) && within(s->resized[1], 1, MOST_PHOTO_SIDE) &&
                        holds_codes(f, s->target, 1, (int64_t)3 * f.network->height * f.network->width);
  return is_right ? scratch_for_photo(f.network).end : 0;
}

static inline int64_t resized_side(const photo_step *s, const lowvit_photo *p, int axis) {
  const int64_t sides[] = {p->height, p->width}, kept = s->resized[!axis] * sides[axis] / sides[!axis];
  if (s->pads) {
    const int64_t nearest = (2 * s->resized[!axis] * sides[axis] + sides[!axis]) / (2 * sides[!axis]);
    return nearest < 1 ? 1 : nearest < s->resized[axis] ? nearest : s->resized[axis];
  }
  return s->keeps_aspect && kept > s->resized[axis] ? kept : s->resized[axis];
}

static inline uint64_t distance_of(ptrdiff_t stride) { return stride < 0 ? -(uint64_t)stride : (uint64_t)stride; }

static inline bool can_resize(const photo_step *s, const lowvit_photo *p) {
  if (!within(p->channels, 3, 4) || !within(p->width, 1, MOST_PHOTO_SIDE) || !within(p->height, 1, MOST_PHOTO_SIDE))
    return false;
  const uint64_t across = distance_of(p->pixel_stride), down = distance_of(p->row_stride), size = p->channels;
  const bool is_apart = (across >= size && down / p->width >= across) || (down >= size && across / p->height >= down);
  return is_apart && p->width <= MOST_SHRINKING * resized_side(s, p, 1);
}

typedef struct {
  bool is_bicubic;
  int side;       // of the photo
  double scale;   // its pixels for each resized one
  int64_t margin; // the resized pixels before the model's first
  range kept;     // the model's pixels that are not a border
} photo_axis;

static photo_axis axis_of(const worker *w, const photo_step *s, int axis) {
  const int side = axis ? w->photo->width : w->photo->height, size = axis ? w->network->width : w->network->height;
  const int64_t resized = resized_side(s, w->photo, axis), spare = resized - size;
  photo_axis a = {s->is_bicubic, side, (double)side / resized, s->pads ? 0 : spare / 2, {0, size}};
  if (spare < 0)
    a.kept = (range){(int)-a.margin, (int)(resized - a.margin)};
  else if (!s->pads && !s->rounds_down && spare % 4 == 3)
    a.margin++;
  return a;
}

// The bicubic is Keys's, with a = -1/2.
static double filter_at(const photo_axis *a, double centre, int pixel) {
  const double x = fabs(pixel + 0.5 - centre) / (a->scale > 1 ? a->scale : 1);
  if (!a->is_bicubic)
    return x < 1 ? 1 - x : 0;
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

static footprint footprint_of(const photo_axis *a, int pixel) {
  const double centre = (pixel + a->margin + 0.5) * a->scale,
               reach = (1 + a->is_bicubic) * (a->scale > 1 ? a->scale : 1);
  footprint print = {centre, 0, most((int)(centre - reach + 0.5), 0), least((int)(centre + reach + 0.5), a->side)};
  for (int i = print.first; i < print.end; i++)
    print.total += filter_at(a, centre, i);
  return print;
}

static int32_t weight_of(const photo_axis *a, const footprint *print, int pixel) {
  const double weight = filter_at(a, print->centre, pixel) / print->total * (1 << FRACTION_BITS);
  return (int32_t)(weight + (weight < 0 ? -0.5 : 0.5));
}

INLINE int to_level(int32_t sum) { return least(most(sum + (1 << (FRACTION_BITS - 1)), 0) >> FRACTION_BITS, 255); }

// Some pixels of a line, on white.
static const uint8_t *opaque_line(const lowvit_photo *p, const uint8_t *from, int count, uint8_t *to) {
  for (int i = 0; i < count; i++) {
    const uint8_t *pixel = from + i * p->pixel_stride;
    for (int c = 0; c < 3; c++)
      to[3 * i + c] = (uint8_t)(255 - ((255 - pixel[c]) * pixel[3] + 127) / 255);
  }
  return to;
}

// Adds each line of the photo to the sums of the model's lines that it reaches, in `count` columns.
static void resize_columns(const worker *w, const photo_axis *down, const footprint *columns, int count) {
  const lowvit_photo *p = w->photo;
  const photo_scratch at = scratch_for_photo(w->network);
  const footprint *lines = (const footprint *)(w->scratch + at.lines);
  const ptrdiff_t spacing = p->channels == 4 ? 3 : p->pixel_stride;
  for (int open = down->kept.first, y = lines[open].first; y < lines[down->kept.end - 1].end; y++) {
    const uint8_t *from = p->pixels + y * p->row_stride + columns->first * p->pixel_stride;
    if (p->channels == 4)
      from = opaque_line(p, from, columns[count - 1].end - columns->first, w->scratch + at.opaque);
    const int32_t *weight = (const int32_t *)(w->scratch + at.weights);
    int32_t levels[3 * PHOTO_COLUMNS];
    for (int x = 0; x < count; x++) {
      int32_t sums[3] = {0};
      for (int i = columns[x].first - columns->first; i < columns[x].end - columns->first; i++, weight++) {
        UNROLLED for (int c = 0; c < 3; c++) sums[c] += from[i * spacing + c] * *weight;
      }
      UNROLLED for (int c = 0; c < 3; c++) levels[3 * x + c] = to_level(sums[c]);
    }
    while (lines[open].end <= y)
      open++;
    for (int line = open; line < down->kept.end && lines[line].first <= y; line++) {
      int32_t *sums = (int32_t *)(w->scratch + at.sums) + line * 3 * PHOTO_COLUMNS;
      for (int i = 0, share = weight_of(down, lines + line, y); i < 3 * count; i++)
        sums[i] += share * levels[i];
    }
  }
}

static void write_columns(const worker *w, const photo_step *s, int first, int count, range kept, const int32_t *sums) {
  for (int y = 0; y < w->network->height; y++, sums += 3 * PHOTO_COLUMNS) {
    uint8_t *to = codes_at(w, s->target, 0, 3 * (y * w->network->width + first));
    for (int i = 0; i < 3 * count; i++)
      to[i] = (uint8_t)(y >= kept.first && y < kept.end ? to_level(sums[i]) : s->border[i % 3]);
  }
}

// A task is a few columns. It takes as many at a time as have room for their weights, so no memory grows with the
// photo.
static inline void run_photo(const worker *w, const photo_step *s) {
  if (!w->photo || (const uint8_t *)s != w->weights + steps_of(w->weights)->fields) // only the first was asked
    return;
  const photo_axis down = axis_of(w, s, 0), across = axis_of(w, s, 1);
  const photo_scratch at = scratch_for_photo(w->network);
  int32_t *weights = (int32_t *)(w->scratch + at.weights), *sums = (int32_t *)(w->scratch + at.sums);
  for (int y = down.kept.first; y < down.kept.end; y++)
    ((footprint *)(w->scratch + at.lines))[y] = footprint_of(&down, y);
  EACH_TASK (task, w, parts_of(w->network->width, PHOTO_COLUMNS)) {
    const int end = least((task + 1) * PHOTO_COLUMNS, w->network->width);
    for (int first = task * PHOTO_COLUMNS, count; first < end; first += most(count, 1)) {
      footprint columns[PHOTO_COLUMNS];
      int taps = 0;
      for (count = 0; first >= across.kept.first && first + count < least(end, across.kept.end); count++) {
        const footprint print = columns[count] = footprint_of(&across, first + count);
        if (taps + print.end - print.first > MOST_TAPS)
          break;
        for (int x = print.first; x < print.end; x++)
          weights[taps++] = weight_of(&across, &print, x);
      }
      memset(sums, 0, at.end - at.sums);
      if (count)
        resize_columns(w, &down, columns, count);
      write_columns(w, s, first, most(count, 1), count ? down.kept : (range){0, 0}, sums);
    }
  }
}
