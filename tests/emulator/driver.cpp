// The part of the CUDA driver that the product calls. Everything finishes before it returns.

#include <cstring>
#include <mutex>
#include <utility>

typedef void (*Kernel)(unsigned columns, unsigned rows, unsigned threads, void** arguments);

extern "C" {

int cuLaunchKernel(Kernel kernel, unsigned columns, unsigned rows, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, void*, void** arguments, void**) {
  constexpr int INVALID_VALUE = 1;
  if (!columns || !rows || rows > 65535) return INVALID_VALUE;
  static std::mutex mutex;
  const std::lock_guard one_at_a_time(mutex);
  kernel(columns, rows, threads, arguments);
  return 0;
}

int cuMemcpyAsync(void* destination, const void* source, size_t size, void*) {
  std::memcpy(destination, source, size);
  return 0;
}

int cuMemsetD8Async(void* destination, unsigned char value, size_t size, void*) {
  std::memset(destination, value, size);
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  static thread_local int current_mode;
  std::swap(*mode, current_mode);
  return 0;
}

int cuStreamGetCtx(void*, void**) { return 0; }
int cuCtxSetCurrent(void*) { return 0; }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }
int cuEventRecord(void*, void*) { return 0; }
int cuStreamWaitEvent(void*, void*, unsigned) { return 0; }
int cuEventSynchronize(void*) { return 0; }
}
