// Where a step's operands lie.
#ifndef LOWVIT_PLACES_H
#define LOWVIT_PLACES_H

#include "../simd/vectors.h"

typedef struct {
  int first, end;
} range;

INLINE const void *in_weights(const worker *w, stored at) { return at ? w->weights + at : NULL; }

INLINE void *locate(const worker *w, place p) {
  if (p.in == IN_WORKSPACE)
    return w->workspace + p.at;
  if (p.in == IN_OUTPUTS)
    return (uint8_t *)w->outputs + p.at;
  if (p.in == IN_DECODED)
    return (void *)(w->weights + header_of(w->weights)->plain_bytes + p.at);
  return p.in == IN_WEIGHTS ? (void *)(w->weights + p.at) : NULL;
}

INLINE float *floats_at(const worker *w, place p, size_t row, int column) {
  return (float *)locate(w, p) + row * p.stride + column;
}

INLINE uint8_t *codes_at(const worker *w, place p, size_t row, int column) {
  return (uint8_t *)locate(w, p) + row * p.stride + column;
}

INLINE encoder fixed_encoder(const encoding *e) { return encoder_for((grid){e->step, e->zero, 0, (float)e->top}); }

// One channel of `count` pixels from the one `at`, normalised. `map` has three factors, a shift for each channel,
// and then 1 if blue comes first.
INLINE void read_pixels(const worker *w, const float *map, int channel, size_t at, int count, float *y, int spacing) {
  const lowvit_network *n = w->network;
  const float factor = map[channel], shift = map[3 + channel];
  if (!w->pixels) {
    const float *from = w->image + (size_t)channel * n->width * n->height + at;
    for (int i = 0; i < count; i++)
      y[i * spacing] = from[i];
    return;
  }
  const uint8_t *rgb = w->pixels + 3 * at;
  const int colour = map[3 + n->channels] ? 2 - channel : channel;
  if (n->channels == 1)
    for (int i = 0; i < count; i++, rgb += 3)
      y[i * spacing] = rgb[0] * map[0] + rgb[1] * map[1] + rgb[2] * map[2] + shift;
  else
    for (int i = 0; i < count; i++, rgb += 3)
      y[i * spacing] = rgb[colour] * factor + shift;
}

#endif
