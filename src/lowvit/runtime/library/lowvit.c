// The public functions, which check their arguments.
#include <string.h>

#include "steps.h"

// A checksum can be forged, so the sizes that the caller allocates by are compared too.
static bool is_same(const lowvit_network *a, const lowvit_network *b) {
  return a->checksum[0] == b->checksum[0] && a->checksum[1] == b->checksum[1] && a->channels == b->channels &&
         a->height == b->height && a->width == b->width && a->output_floats == b->output_floats &&
         a->shared_bytes == b->shared_bytes && a->thread_bytes == b->thread_bytes && a->room_bytes == b->room_bytes;
}

lowvit_status lowvit_open(lowvit_model *model, const lowvit_network *network, const void *weights, size_t bytes,
                          const char *kernels) {
  if (!model)
    return LOWVIT_NULL_ARGUMENT;
  *model = (lowvit_model){0};
  if (!network || !weights)
    return LOWVIT_NULL_ARGUMENT;
  if (bytes != network->weights_bytes)
    return LOWVIT_WRONG_SIZE;
  lowvit_network found;
  const lowvit_status status = lowvit_describe(&found, weights, bytes);
  if (status)
    return status;
  if (!is_same(network, &found))
    return LOWVIT_WRONG_WEIGHTS;
  const kernel_set *chosen = lowvit_find_kernels(kernels);
  if (!chosen)
    return LOWVIT_NO_SUCH_KERNELS;
  if (network->room_bytes && (!network->room || (uintptr_t)network->room % sizeof(float)))
    return LOWVIT_NO_ROOM;
  if (network->room_bytes && !(weights = lowvit_decoded(network, weights)))
    return LOWVIT_WRONG_WEIGHTS;
  *model = (lowvit_model){network, weights, chosen, NULL};
  return LOWVIT_OK;
}

const char *lowvit_kernels_name(const lowvit_model *model) {
  return model && model->kernels ? model->kernels->name : "none";
}

size_t lowvit_workspace_bytes(const lowvit_network *network, int threads) {
  if (!network || threads < 1 || threads > LOWVIT_MOST_THREADS)
    return 0;
#ifdef LOWVIT_NO_THREADS
  if (threads > 1)
    return 0;
#endif
  const uint64_t bytes = CACHE_LINE + (uint64_t)network->shared_bytes + (uint64_t)threads * network->thread_bytes;
  return bytes == (size_t)bytes ? (size_t)bytes : 0;
}

static void place_in(worker *w, const lowvit_model *model, uint8_t *workspace) {
  w->network = model->network;
  w->weights = model->weights;
  w->workspace = workspace + -(uintptr_t)workspace % CACHE_LINE;
  w->scratch = w->workspace + model->network->shared_bytes;
}

// Rounding to codes would hide a NaN. Adding 1 to an exponent of all ones carries into the sign.
static bool is_finite(const lowvit_network *network, const float *image) {
  uint32_t carries = 0, word;
  for (size_t i = 0, count = (size_t)network->channels * network->height * network->width; i < count; i++) {
    memcpy(&word, image + i, sizeof word);
    carries |= (word & 0x7f800000) + 0x800000;
  }
  return !(carries >> 31);
}

static lowvit_status run(const lowvit_model *model, worker first, void *workspace, size_t bytes) {
  if (!model || !model->network || !(first.pixels || first.image || first.photo) || !first.outputs || !workspace)
    return LOWVIT_NULL_ARGUMENT;
  size_t needed = lowvit_workspace_bytes(model->network, first.threads);
  if (!needed)
    return LOWVIT_BAD_THREADS;
  if (bytes < needed)
    return LOWVIT_SHORT_WORKSPACE;
  if (first.image && !is_finite(model->network, first.image))
    return LOWVIT_NOT_FINITE;
  place_in(&first, model, workspace);
  if (first.photo) {
    size_t at;
    const lowvit_status status = lowvit_place_photo(model->weights, first.photo, &at);
    if (status)
      return status;
    first.pixels = first.workspace + at;
  }
  return lowvit_run_steps(model->kernels, first, model->pool);
}

lowvit_status lowvit_run_photo(const lowvit_model *model, const lowvit_photo *photo, float *outputs, void *workspace,
                               size_t bytes, int threads) {
  if (!photo || !photo->pixels)
    return LOWVIT_NULL_ARGUMENT;
  lowvit_photo own = *photo;
  own.pixel_stride = own.pixel_stride ? own.pixel_stride : own.channels;
  own.row_stride = own.row_stride ? own.row_stride : (ptrdiff_t)((size_t)own.width * own.pixel_stride);
  return run(model, (worker){.photo = &own, .outputs = outputs, .threads = threads}, workspace, bytes);
}

lowvit_status lowvit_run_rgb(const lowvit_model *model, const uint8_t *pixels, float *outputs, void *workspace,
                             size_t bytes, int threads) {
  return run(model, (worker){.pixels = pixels, .outputs = outputs, .threads = threads}, workspace, bytes);
}

lowvit_status lowvit_run_floats(const lowvit_model *model, const float *image, float *outputs, void *workspace,
                                size_t bytes, int threads) {
  return run(model, (worker){.image = image, .outputs = outputs, .threads = threads}, workspace, bytes);
}

void lowvit_run_step(const lowvit_model *model, int index, const float *image, float *outputs, void *workspace,
                     uint8_t *witness) {
  worker alone = {.image = image, .outputs = outputs, .witness = witness, .threads = 1};
  place_in(&alone, model, workspace);
  model->kernels->run(&alone, steps_of(model->weights) + index);
}

const char *lowvit_message(lowvit_status status) {
  switch (status) {
  case LOWVIT_OK:
    return "No error.";
  case LOWVIT_NULL_ARGUMENT:
    return "An argument is NULL, or the model was not opened.";
  case LOWVIT_WRONG_SIZE:
    return "The weights are cut short or belong to another model. Copy weights.bin from the same export again.";
  case LOWVIT_WRONG_WEIGHTS:
    return "The weights are damaged or belong to another model. Copy weights.bin from the same export again.";
  case LOWVIT_MISALIGNED:
    return "The weights must start at a multiple of 4 bytes, and are fastest at one of 64.";
  case LOWVIT_NO_SUCH_KERNELS:
    return "This processor runs no kernels of that name. Leave the name out, or give portable.";
  case LOWVIT_SHORT_WORKSPACE:
    return "The workspace is too short. Give it lowvit_workspace_bytes for this many threads.";
  case LOWVIT_BAD_THREADS:
    return "Give 1 to 64 threads and no more than a started pool has, or 1 if built without threads.";
  case LOWVIT_THREAD_FAILED:
    return "The system would not start a thread. Ask for fewer.";
  case LOWVIT_BAD_STEPS:
    return "The weights hold steps that this runtime cannot run safely. Export the model again.";
  case LOWVIT_NOT_FINITE:
    return "The image holds values that are not finite.";
  case LOWVIT_NO_ROOM:
    return "These weights are coded. Set the network's room to room_bytes of zeros, as from calloc.";
  case LOWVIT_BAD_PHOTO:
    return "Give a photo with 3 or 4 channels, sides of 1 to 1,000,000 pixels, rows that do not overlap, and at most "
           "1,000 pixels across for each of the model's.";
  case LOWVIT_NO_RESIZING:
    return "These weights do not say how to resize a photo. Export the model again.";
  }
  return "This is not a status.";
}
