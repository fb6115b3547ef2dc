// Enough of CUDA to run the product's kernels on a CPU.
//
// Blocks run one after another, in order. A block's threads are fibers that switch only while they wait at a
// barrier, so a missing barrier shows as a wrong result, the same on every run.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define __device__
#define __forceinline__ inline
#define __noinline__
#define __global__
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)

using std::fma;
using std::max;
using std::min;

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;

namespace fibers {

constexpr int MAX_THREADS = 1024, STACK_BYTES = 64 << 10;

// A context is saved with __builtin_setjmp, since swapcontext makes a system call.
static void* contexts[MAX_THREADS + 1][5];
constexpr int SCHEDULER = MAX_THREADS;
static bool created[MAX_THREADS], finished[MAX_THREADS];
static int running;
static std::function<void()> kernel;

[[gnu::noipa]] static void jump(int to) { __builtin_longjmp(contexts[to], 1); }

[[gnu::noipa]] static void yield() {
  if (!__builtin_setjmp(contexts[threadIdx.x])) jump(SCHEDULER);
}

static void run_forever() {
  for (;; yield()) {
    kernel();
    finished[threadIdx.x] = true;
    running--;
  }
}

[[gnu::noipa]] static void resume(int thread) {
  alignas(16) static char stacks[MAX_THREADS][STACK_BYTES];
  static ucontext_t start;
  threadIdx.x = thread;
  if (__builtin_setjmp(contexts[SCHEDULER])) return;
  if (std::exchange(created[threadIdx.x], true)) jump(threadIdx.x);
  getcontext(&start);
  start.uc_stack = {stacks[threadIdx.x], 0, STACK_BYTES};
  makecontext(&start, run_forever, 0);
  setcontext(&start);
}

struct Barrier {
  int arrived = 0;
  unsigned generation = 0;

  void wait(const int& expected) {
    const unsigned mine = generation;
    for (arrived++; generation == mine; yield())
      if (arrived >= expected) {
        arrived = 0;
        generation++;
        return;
      }
  }
};

static Barrier block_barrier, warp_barriers[MAX_THREADS / 32];

template <class T>
T exchange_in_warp(T value, int lane) {
  static T values[2][MAX_THREADS];
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  T* const warp = values[barrier.generation % 2] + threadIdx.x / 32 * 32;  // the other set may still be read
  warp[threadIdx.x % 32] = value;
  barrier.wait(32);
  return warp[lane];
}

template <class... Parameters>
void launch(void (*function)(Parameters...), unsigned columns, unsigned rows, unsigned threads, void** values) {
  kernel = [=] {
    [&]<size_t... I>(std::index_sequence<I...>) {
      function(*(Parameters*)values[I]...);
    }(std::index_sequence_for<Parameters...>{});
  };
  gridDim = {columns, rows};
  blockDim = {threads, 1};
  for (blockIdx.y = 0; blockIdx.y < rows; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < columns; blockIdx.x++) {
      std::fill_n(finished, threads, false);
      for (running = threads; running;)
        for (unsigned thread = 0; thread < threads; thread++)
          if (!finished[thread]) resume(thread);
    }
}

}  // namespace fibers

inline void __syncthreads() { fibers::block_barrier.wait(fibers::running); }

inline int __syncthreads_or(int vote) {
  static int any;
  any |= vote;
  __syncthreads();
  const int result = any;
  __syncthreads();
  any = 0;
  __syncthreads();
  return result;
}

template <class T>
T __shfl_sync(unsigned, T value, int lane) { return fibers::exchange_in_warp(value, lane); }

template <class T>
T __shfl_up_sync(unsigned, T value, int distance) {
  const int lane = threadIdx.x % 32;
  return fibers::exchange_in_warp(value, lane >= distance ? lane - distance : lane);
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) { return fibers::exchange_in_warp(value, threadIdx.x % 32 ^ mask); }

inline unsigned __ballot_sync(unsigned, bool vote) {
  unsigned votes = unsigned(vote) << threadIdx.x % 32;
  for (int mask = 1; mask < 32; mask *= 2) votes |= __shfl_xor_sync(~0u, votes, mask);
  return votes;
}

template <class T>
T atomicAdd(T* target, T value) { return std::exchange(*target, *target + value); }

template <class T>
T atomicMin(T* target, T value) { return std::exchange(*target, min(*target, value)); }

template <class T>
T __ldg(const T* address) { return *address; }

template <class T>
T __ldcs(const T* address) { return *address; }

template <class T>
void __stwb(T* address, T value) { *address = value; }

template <class T>
void __stcs(T* address, T value) { *address = value; }

inline void __nanosleep(unsigned) {}
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __ffsll(uint64_t bits) { return __builtin_ffsll(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline double __hiloint2double(unsigned high, unsigned low) {
  return __builtin_bit_cast(double, uint64_t(high) << 32 | low);
}
inline float __fadd_rd(float a, float b) {
  const float sum = a + b;
  return double(sum) - b > a ? std::nextafter(sum, -INFINITY) : sum;
}
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline auto rsqrt(auto value) { return 1 / std::sqrt(value); }
inline float from_float16(unsigned word, bool upper) {
  return __builtin_bit_cast(_Float16, uint16_t(word >> 16 * upper));
}
inline unsigned short to_float16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

inline unsigned pack_bytes(int a, int b, int c, int d) {
  const auto byte = [](int value) { return unsigned(std::clamp(value, 0, 255)); };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) << shift % 32 >> 32;
}

inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int i = 0; i < 32; i += 8) sum += (a >> i & 0xFF) * (b >> i & 0xFF);
  return sum;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= ((uint64_t(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

#define EXPORT(symbol, ...)                                                                    \
  extern "C" void symbol(unsigned columns, unsigned rows, unsigned threads, void** values) {   \
    fibers::launch(__VA_ARGS__, columns, rows, threads, values);                               \
  }
