// What model.js calls. An instance of the module holds one model, and JavaScript hands out its memory.
#include "runtime/steps.h"

#define EXPORT(name) __attribute__((export_name(#name))) export_##name

static lowvit_network network;
static lowvit_model model;

const char *EXPORT(kernels)(void) {
  const kernel_set *found = lowvit_find_kernels(NULL);
  return found ? found->name : NULL;
}

lowvit_status EXPORT(describe)(const void *weights, size_t bytes) { return lowvit_describe(&network, weights, bytes); }
uint64_t EXPORT(checksum)(int half) { return network.checksum[half & 1]; }
size_t EXPORT(room_bytes)(void) { return network.room_bytes; }
size_t EXPORT(output_floats)(void) { return network.output_floats; }
size_t EXPORT(workspace_bytes)(void) { return lowvit_workspace_bytes(&network, 1); }
const char *EXPORT(message)(lowvit_status status) { return lowvit_message(status); }

lowvit_status EXPORT(open)(void *room, const void *weights) {
  network.room = room;
  return lowvit_open(&model, &network, weights, network.weights_bytes, NULL);
}

lowvit_status EXPORT(run)(const uint8_t *rgba, int width, int height, float *outputs, void *workspace) {
  const lowvit_photo photo = {rgba, width, height, 4, 0, 0};
  return lowvit_run_photo(&model, &photo, outputs, workspace, lowvit_workspace_bytes(&network, 1), 1);
}
