// The image as a matrix with a row for each pixel, times a scale and plus a shift for each channel. Its codes are
// packed.
typedef struct {
  stored pixel_map, scale, shift;
  encoding encode;
  place target;
} image_step;

static inline uint64_t check_image(file f, const image_step *s) {
  const int channels = f.network->channels, pixels = f.network->height * f.network->width;
  const bool is_right = has_words(f, s->pixel_map, 4 + channels) && has_words(f, s->scale, channels) &&
                        has_words(f, s->shift, channels) && can_deliver(f, s->encode, s->target, pixels, channels) &&
                        (s->encode.kind == AS_FLOATS || s->target.stride == channels);
  return is_right ? (sizeof(float) + 1) * padded(channels * f.network->width, PANEL) : 0;
}

// A task is one line.
static inline void run_image(const worker *w, const image_step *s) {
  const int channels = w->network->channels, width = w->network->width, count = channels * width;
  const float *scale = in_weights(w, s->scale), *shift = in_weights(w, s->shift);
  const bool encodes = s->encode.kind != AS_FLOATS;
  uint8_t *codes = w->scratch + sizeof(float) * padded(count, PANEL);
  EACH_TASK (y, w, w->network->height) {
    float *line = encodes ? (float *)w->scratch : floats_at(w, s->target, y * width, 0);
    const int spacing = s->target.stride;
    for (int channel = 0; channel < channels; channel++) {
      const float factor = scale[channel], term = shift[channel];
      read_pixels(w, in_weights(w, s->pixel_map), channel, y * width, width, line + channel, spacing);
      for (int x = 0; x < width; x++)
        line[x * spacing + channel] = line[x * spacing + channel] * factor + term;
    }
    if (encodes) {
      encode_row(line, count, fixed_encoder(&s->encode), codes);
      memcpy(codes_at(w, s->target, y * width, 0), codes, count);
    }
  }
}
