// The windows of a convolution. Its source has a row for each pixel, and its target one for each window.
#ifndef LOWVIT_WINDOWS_H
#define LOWVIT_WINDOWS_H

#include "finishing.h"

enum { PIECE = 32 }; // bytes that are copied at a time, also past the end

// Each pair is down, then across.
typedef struct {
  int32_t sides[2], kernel[2], stride[2], padding[2], dilation[2];
  int32_t across;   // windows in a line
  int32_t channels; // of a pixel
  int32_t fill;     // the byte outside the image
} windows;

// A window's inputs are its pixels, one after the other.
typedef struct {
  linear_step layer;
  windows windows;
} convolution_step;

static inline bool has_windows(file f, const convolution_step *s) {
  const windows *v = &s->windows;
  for (int i = 0; i < 2; i++)
    if (!within(v->sides[i], 1, MOST_COUNT) || !within(v->kernel[i], 1, MOST_SIDE) ||
        !within(v->stride[i], 1, MOST_SIDE) || !within(v->padding[i], 0, MOST_SIDE) ||
        !within(v->dilation[i], 1, MOST_SIDE))
      return false;
  if (!can_finish(f, &s->layer) || s->layer.totals || !is_count(v->across) || !is_count(v->channels) ||
      (int64_t)v->across * v->stride[1] > MOST_COUNT || (int64_t)s->layer.rows / v->across * v->stride[0] > MOST_COUNT)
    return false;
  const int64_t pixels = (int64_t)v->sides[0] * v->sides[1];
  return s->layer.top ? is_top(s->layer.top) && holds_codes(f, s->layer.source, pixels, v->channels + PIECE)
                      : can_read(f, s->layer.source, pixels, v->channels + PANEL);
}

static inline int64_t taps_of(const windows *v) { return (int64_t)v->kernel[0] * v->kernel[1]; }

// The first pixel under the window of `row`, which may be outside.
INLINE int top_of(const windows *v, int row) { return row / v->across * v->stride[0] - v->padding[0]; }
INLINE int left_of(const windows *v, int row) { return row % v->across * v->stride[1] - v->padding[1]; }

INLINE bool is_inside(const windows *v, int y, int x) { return y >= 0 && y < v->sides[0] && x >= 0 && x < v->sides[1]; }

// A row of `to` has room for PIECE bytes more than its window.
static void gather_windows(const worker *w, const convolution_step *s, range rows, uint8_t *to, size_t to_stride) {
  const windows v = s->windows;
  const uint8_t *source = locate(w, s->layer.source);
  const size_t size = s->layer.top ? 1 : sizeof(float), stride = size * s->layer.source.stride;
  const size_t pixel_bytes = size * v.channels;
  for (int row = rows.first; row < rows.end; row++, to += to_stride) {
    const int top = top_of(&v, row), left = left_of(&v, row);
    const bool is_run = stride == pixel_bytes && v.dilation[1] == 1 && left >= 0 && left + v.kernel[1] <= v.sides[1];
    const size_t bytes = pixel_bytes * (is_run ? v.kernel[1] : 1);
    uint8_t *next = to;
    for (int down = 0; down < v.kernel[0]; down++)
      for (int across = 0; across < (is_run ? 1 : v.kernel[1]); across++, next += bytes) {
        const int y = top + down * v.dilation[0], x = left + across * v.dilation[1];
        if (!is_inside(&v, y, x))
          memset(next, v.fill, bytes);
        else
          for (size_t at = 0; at < bytes; at += PIECE)
            memcpy(next + at, source + ((size_t)y * v.sides[1] + x) * stride + at, PIECE);
      }
  }
}

#endif
