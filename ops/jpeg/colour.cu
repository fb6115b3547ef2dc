// Upsample chroma and convert the window's planes to RGBX pixels, with libjpeg's filter and rounding.
//
// A block takes the MCUs of one task of decode_blocks, and a thread a strip of one MCU, four pixels wide.
// Chroma is clamped to the window as well as the image, so the outermost pixels of a window that
// ends inside the image are wrong; the host makes the window large enough that nothing reads them.

#include "jpeg.cuh"

constexpr int COLOUR_THREADS = 256;

// A chroma plane with one sample for every COLUMNS x ROWS pixels.
template <int COLUMNS, int ROWS>
struct Chroma {
  const u8* samples;
  int pitch, last_column, last_row;
  bool filtered;

  __device__ Chroma(const Jpeg& jpeg, const u8* planes, int component) {
    const Plane plane(jpeg, component);
    samples = planes + plane.offset;
    pitch = plane.pitch;
    last_column = min((jpeg.width - 1) / COLUMNS - 8 * jpeg.window_left, pitch - 1);
    last_row = min((jpeg.height - 1) / ROWS - 8 * jpeg.window_top, 8 * jpeg.window_rows - 1);
    filtered = COLUMNS == 1 || jpeg.width > 4;  // libjpeg only repeats the samples of such narrow images
  }

  // The values at pixels x to x + 3 of row y: along a subsampled axis, 3/4 of the nearest sample and 1/4 of the next.
  __device__ void upsample(int x, int y, int (&out)[4]) const {
    const u8* near = samples + y / ROWS * pitch;
    const u8* far = ROWS == 2 && filtered ? samples + clamp(y / 2 + y % 2 * 2 - 1, 0, last_row) * pitch : near;
    if constexpr (COLUMNS == 1) {
      const u32 nearest = *(const u32*)(near + x), next = *(const u32*)(far + x);
      for (int i = 0; i < 4; i++)
        out[i] = ROWS == 1 ? byte_of(nearest, i) : (3 * byte_of(nearest, i) + byte_of(next, i) + 1 + y % 2) >> 2;
    } else {
      int sums[4];
      for (int i = 0; i < 4; i++) {
        const int column = clamp(x / 2 - 1 + i, 0, last_column);
        sums[i] = ROWS == 1 ? 4 * near[column] : 3 * near[column] + far[column];
      }
      for (int i = 0; i < 4; i++) {
        const int nearest = sums[1 + i / 2], next = filtered ? sums[i / 2 + i % 2 * 2] : nearest;
        out[i] = (3 * nearest + next + (ROWS == 1 ? 4 + i % 2 * 4 : 8 - i % 2)) >> 4;
      }
    }
  }
};

template <int COLUMNS, int ROWS, bool COLOUR>
__device__ inline void convert_strips(const Jpeg& jpeg, int part, const u8* planes, u32* pixels, bool grey) {
  constexpr int STRIPS = 2 * COLUMNS;
  const Plane luma(jpeg, 0);
  const Chroma<COLUMNS, ROWS> blue(jpeg, planes, 1), red(jpeg, planes, 2);
  for (int strip = threadIdx.x; strip < MCUS_PER_TASK * STRIPS; strip += COLOUR_THREADS) {
    const int mcu = part * MCUS_PER_TASK + strip / STRIPS, mcu_row = mcu / jpeg.window_columns;
    if (mcu_row >= jpeg.window_rows) return;
    const int x = (mcu % jpeg.window_columns * STRIPS + strip % STRIPS) * 4;
#pragma unroll 4
    for (int row = 0; row < 8 * ROWS; row++) {
      const int y = mcu_row * 8 * ROWS + row, at = y * luma.pitch + x;
      const u32 lumas = *(const u32*)(planes + luma.offset + at);
      int cb[4], cr[4];
      if constexpr (COLOUR) {
        blue.upsample(x, y, cb);
        red.upsample(x, y, cr);
      }
      u32 out[4];
      for (int i = 0; i < 4; i++) {
        if constexpr (COLOUR) {
          const int level = byte_of(lumas, i) << 16 | 0x8000, b = cb[i] - 128, r = cr[i] - 128;
          out[i] = pack_pixel((level + 91881 * r) >> 16, (level - 22554 * b - 46802 * r) >> 16, (level + 116130 * b) >> 16);
          if (grey) out[i] = to_grey(out[i]);
        } else {
          out[i] = byte_of(lumas, i) * 0x010101;
        }
      }
      *(uint4*)(pixels + jpeg.pixels + at) = {out[0], out[1], out[2], out[3]};
    }
  }
}

extern "C" __global__ void __launch_bounds__(COLOUR_THREADS)
convert_colour(const Jpeg* jpegs, const Task* tasks, const u8* __restrict__ planes, u32* __restrict__ pixels, int grey) {
  const Task task = tasks[blockIdx.x];
  const Jpeg jpeg = jpegs[task.image];
  if (jpeg.components == 1) convert_strips<1, 1, false>(jpeg, task.part, planes, pixels, grey);
  else if (luma_blocks(jpeg) == 1) convert_strips<1, 1, true>(jpeg, task.part, planes, pixels, grey);
  else if (luma_blocks(jpeg) == 4) convert_strips<2, 2, true>(jpeg, task.part, planes, pixels, grey);
  else if (jpeg.luma_columns == 2) convert_strips<2, 1, true>(jpeg, task.part, planes, pixels, grey);
  else convert_strips<1, 2, true>(jpeg, task.part, planes, pixels, grey);
}
