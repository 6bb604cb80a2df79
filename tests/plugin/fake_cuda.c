/* As much of the CUDA driver as the plugin calls, for a machine with three GPUs. */
#include <stdlib.h>
#include <string.h>

enum { GPUS = 3, INVALID_CONTEXT = 201, NOT_INITIALIZED = 3 };
static int started, count, visible[GPUS], active[GPUS], error[GPUS], retained, current = -1;

int cuInit(unsigned flags) {
  const char *listed = getenv("CUDA_VISIBLE_DEVICES");
  if (started++) return 0;
  /* Like the real one, it reads the list once and stops at the first invalid entry. */
  for (char *entry = strtok(strdup(listed ? listed : "0,1,2"), ","); entry; entry = strtok(NULL, ",")) {
    if (atoi(entry) < 0 || atoi(entry) >= GPUS) break;
    visible[count++] = atoi(entry);
  }
  return 0;
}
int cuDeviceGetCount(int *out) { return started ? (*out = count, 0) : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *on) { return *on = active[device], 0; }
int cuDevicePrimaryCtxRetain(int **context, int device) {
  return *context = &active[device], active[device] = 1, retained++, 0;
}
int cuDevicePrimaryCtxRelease_v2(int device) { return retained--, 0; }
int cuCtxPushCurrent_v2(int *context) { return current = context - active, 0; }
int cuCtxPopCurrent_v2(int **context) { return current = -1, 0; }
int cuCtxSynchronize(void) { return current < 0 ? INVALID_CONTEXT : error[current]; }
int cuGetErrorName(int code, const char **name) {
  return *name = code == 700 ? "CUDA_ERROR_ILLEGAL_ADDRESS" : NULL, 0;
}

/* For the tests. A launch returns an earlier launch's error, never its own. */
int launch(int device, int code) {
  int earlier = error[device];
  cuInit(0);
  active[device] = 1;
  if (earlier != 700) error[device] = code;
  return earlier == 700 ? earlier : 0;
}
int physical(int device) { return cuInit(0), device < count ? visible[device] : -1; }
int contexts(void) { return active[0] + active[1] + active[2]; }
int left_behind(void) { return retained != 0 || current != -1; }
