// Types and block-wide helpers that all kernels share. NVRTC has no standard headers.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr int WARP = 32;

__device__ inline int clamp(int value, int low, int high) { return min(max(value, low), high); }

struct Division {
  i64 quotient, remainder;
};

// Of numbers that are not negative. The compiler adds a short way for those that fit in 32 bits.
__device__ inline Division divide(u64 dividend, u64 divisor) {
  return {i64(dividend / divisor), i64(dividend % divisor)};
}

#ifdef __CUDACC__
// Four values, each clamped to 0..255, as the bytes of a word from the lowest up.
__device__ inline u32 pack_bytes(int a, int b, int c, int d) {
#if __CUDA_ARCH__ >= 720
  u32 upper, word;
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(upper) : "r"(d), "r"(c));
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(b), "r"(a), "r"(upper));
  return word;
#else
  return u32(clamp(a, 0, 255)) | u32(clamp(b, 0, 255)) << 8 | u32(clamp(c, 0, 255)) << 16 | u32(clamp(d, 0, 255)) << 24;
#endif
}

// The bits of the nearest float16, ties to even.
__device__ inline u16 to_float16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// The value of a word's lower or upper half, which the hardware picks for free.
__device__ inline float from_float16(u32 word, bool upper) {
  float low, high;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(low), "=f"(high) : "r"(word));
  return upper ? high : low;
}
#endif

// The same value, of which the compiler now knows nothing. It would otherwise keep a pointer as the terms of its
// sum, and add them up again at each use in a loop.
template <class T>
__device__ inline const T* settled(const T* pointer) {
#ifdef __CUDACC__
  asm("" : "+l"(pointer));
#endif
  return pointer;
}

// Three levels as one RGBX pixel, the form in which 8-bit images pass between kernels.
__device__ inline u32 pack_pixel(int red, int green, int blue) { return pack_bytes(red, green, blue, 0); }

__device__ inline int byte_of(u32 word, int index) { return __byte_perm(word, 0, 0x4440 + index); }

// Pillow's conversion to mode "L", in all three channels.
__device__ inline u32 to_grey(u32 pixel) {
  return ((19595 * byte_of(pixel, 0) + 38470 * byte_of(pixel, 1) + 7471 * byte_of(pixel, 2) + 0x8000) >> 16) * 0x010101;
}

__device__ inline u16 to_bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

// The least `value` of the warp. Every thread of the warp must call it.
__device__ inline int warp_min(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0u, value);
#else
  for (int distance = 1; distance < WARP; distance *= 2) value = min(value, __shfl_xor_sync(~0u, value, distance));
  return value;
#endif
}

// The sum of `value` over the block's earlier threads, and in `total` over all of them.
// Every thread of the block must call it.
template <int THREADS, class T>
__device__ inline T exclusive_sum(T value, T& total) {
  __shared__ T warp_totals[THREADS / WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  T sum = value;
  for (int distance = 1; distance < WARP; distance *= 2) {
    const T earlier = __shfl_up_sync(~0u, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  __syncthreads();  // an earlier call may still be reading warp_totals
  if (lane == WARP - 1) warp_totals[warp] = sum;
  __syncthreads();  // all totals are written
  total = 0;
  for (int other = 0; other < THREADS / WARP; other++) {
    if (other == warp) sum += total;
    total += warp_totals[other];
  }
  return sum - value;
}

// A message of up to 63 bits from one block to later blocks of its launch, through a word that starts as
// zero. It is a single word, so it needs no fence. Blocks start in the order of their indices, so waiting
// for an earlier one cannot deadlock.
constexpr u64 POSTED = 1ull << 63;

__device__ inline void post(u64* mailbox, u64 message) { *(volatile u64*)mailbox = message | POSTED; }

__device__ inline u64 receive(const u64* mailbox) {
  u64 message;
  do message = *(const volatile u64*)mailbox;
  while (!(message & POSTED));
  return message & ~POSTED;
}

// The same for a message of any size, 32 bits to a word.
template <class Message>
struct Mailbox {
  static constexpr int WORDS = sizeof(Message) / sizeof(u32);
  u64 words[WORDS];

  __device__ void post(const Message& message) {
    u32 parts[WORDS];
    memcpy(parts, &message, sizeof parts);
    for (int i = 0; i < WORDS; i++) ::post(words + i, parts[i]);
  }

  __device__ Message receive() const {
    u32 parts[WORDS];
    while (true) {
      u64 all = POSTED;
      for (int i = 0; i < WORDS; i++) {  // all at once, so that their latencies overlap
        const u64 word = *(const volatile u64*)(words + i);
        all &= word;
        parts[i] = word;
      }
      if (all) break;
      // Hundreds of blocks may wait for one message. Asking without a pause would jam the cache for its sender.
      do __nanosleep(100);
      while (!(*(const volatile u64*)(words + WORDS - 1) & POSTED));
    }
    Message message;
    memcpy(&message, parts, sizeof parts);
    return message;
  }
};
