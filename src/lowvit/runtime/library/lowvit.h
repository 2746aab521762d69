// Runs a model that lowvit exported. Nothing here allocates memory, and any number of calls may run at once, each on
// its own workspace.
#ifndef LOWVIT_H
#define LOWVIT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { LOWVIT_MOST_THREADS = 64, LOWVIT_MOST_AXES = 4 };

typedef enum {
  LOWVIT_OK,
  LOWVIT_NULL_ARGUMENT,
  LOWVIT_WRONG_SIZE,
  LOWVIT_WRONG_WEIGHTS,
  LOWVIT_MISALIGNED,
  LOWVIT_NO_SUCH_KERNELS,
  LOWVIT_SHORT_WORKSPACE,
  LOWVIT_BAD_THREADS,
  LOWVIT_THREAD_FAILED,
  LOWVIT_BAD_STEPS,
  LOWVIT_NOT_FINITE,
  LOWVIT_NO_ROOM,
  LOWVIT_BAD_PHOTO,
  LOWVIT_NO_RESIZING,
} lowvit_status;

typedef struct {
  const char *name;
  size_t start, count; // among the floats that a run writes
  int axes, shape[LOWVIT_MOST_AXES];
} lowvit_output;

// What model.c defines. The steps themselves are in weights.bin.
typedef struct {
  int channels, height, width;
  int output_count, class_count;
  const lowvit_output *outputs;
  const char *const *classes; // in UTF-8
  size_t output_floats, weights_bytes, shared_bytes, thread_bytes;
  uint64_t checksum[2];
  size_t room_bytes; // that coded weights take once they are decoded, or 0
  void *room;        // so many bytes, which start as zeros and serve this model alone
} lowvit_network;

// Threads that wait between calls. It must not be moved or copied once it is started.
typedef struct {
  uint64_t opaque[1024];
} lowvit_pool;

// 8-bit RGB or RGBA, whose alpha is not premultiplied. The strides are in bytes, and 0 means packed. A `pixel_stride`
// of 4 skips an unused byte, and negative or swapped strides turn the photo.
typedef struct {
  const uint8_t *pixels; // the one at the top left
  int width, height, channels;
  ptrdiff_t row_stride, pixel_stride;
} lowvit_photo;

// What lowvit_open fills in. Threads may share it.
typedef struct {
  const lowvit_network *network;
  const void *weights;
  const struct lowvit_kernels *kernels;
  lowvit_pool *pool; // yours to set. While it is NULL, each call starts its own threads.
} lowvit_model;

// For a program without a model.c: checks the content of any weights.bin, and fills in all of `network` but its room,
// and its outputs and classes, which card.json lists.
lowvit_status lowvit_describe(lowvit_network *network, const void *weights, size_t bytes);

// Checks the content of weights.bin. With `kernels` NULL, the fastest that this processor runs are taken. Otherwise it
// is "plain", "portable", "avx2", "avx512-vnni", "neon", "neon-dot" or "neon-i8mm".
//
// Without a room, the content must then stay as it is. With one, the first call decodes the content into it, after
// which the content may be freed. To spare even that memory, put it in the room's last bytes, and open it only once.
lowvit_status lowvit_open(lowvit_model *model, const lowvit_network *network, const void *weights, size_t bytes,
                          const char *kernels);

const char *lowvit_kernels_name(const lowvit_model *model);

// Or 0, for a count of threads that is refused.
size_t lowvit_workspace_bytes(const lowvit_network *network, int threads);

// Resizes, crops and normalises a photo of any size as the model was trained, and runs the model. `outputs` has room
// for the network's output_floats.
lowvit_status lowvit_run_photo(const lowvit_model *model, const lowvit_photo *photo, float *outputs, void *workspace,
                               size_t bytes, int threads);

// `pixels` is already resized and cropped to height x width x 3, also for a grey model.
lowvit_status lowvit_run_rgb(const lowvit_model *model, const uint8_t *pixels, float *outputs, void *workspace,
                             size_t bytes, int threads);

// `image` is 3 x height x width, or 1 x height x width for a grey model, and normalised as for the model in torch.
lowvit_status lowvit_run_floats(const lowvit_model *model, const float *image, float *outputs, void *workspace,
                                size_t bytes, int threads);

// `threads` counts the caller's. Several models may share a pool, and calls on it take turns.
lowvit_status lowvit_start_pool(lowvit_pool *pool, int threads);
void lowvit_stop_pool(lowvit_pool *pool);

const char *lowvit_message(lowvit_status status);

#ifdef __cplusplus
}
#endif
#endif
