// Effects on a ragged batch of dense images, which all lie in one buffer of words.
//
//   pixels    RGBX bytes, or planes of floats; each image starts at a multiple of 4 words
//   sources   where each image starts
//   targets   where its result goes; the same as its source for an image that is left out
//   sizes     all heights, then all widths
//
// blockIdx.y picks the image, and blocks along x share its pixels. The float32 operations, fused or not, are
// those of torchvision on a CPU, since truncating to 8 bits turns an error in the last bit into a level.
// Reference: cpu.py.

#include "../cuda/common.cuh"

constexpr int EFFECT_THREADS = 256;

// Calls `visit(i)` for each i below `count`, on all threads of the image's blocks.
template <class Visit>
__device__ inline void share_out(int count, Visit visit) {
  for (int i = blockIdx.x * EFFECT_THREADS + threadIdx.x; i < count; i += gridDim.x * EFFECT_THREADS) visit(i);
}

// Conversion instructions are eight times slower than sums. Added to 2^23, a whole number is a float's low bits.
constexpr float WHOLE = 8388608;

__device__ inline float level_of(u32 pixel, int channel) {
  return __uint_as_float(__byte_perm(pixel, __float_as_uint(WHOLE), 0x7440 + channel)) - WHOLE;
}

__device__ inline float round_down(float value) { return __fadd_rd(value, 1.5f * WHOLE) - 1.5f * WHOLE; }

// Clamped and rounded down, in the lowest byte. The others are not 0.
__device__ inline u32 to_level(float value) { return __float_as_uint(__fadd_rd(fminf(fmaxf(value, 0), 255), WHOLE)); }

// A pixel of the lowest bytes of `level(channel)`.
template <class Level>
__device__ inline u32 make_pixel(Level level) {
  return __byte_perm(__byte_perm(level(0), level(1), 0x40), level(2), 0x410);
}

#include "recolour.cu"
#include "sharpen.cu"
#include "warp.cu"
