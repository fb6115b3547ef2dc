// Decode the window's MCUs into planes of samples: Huffman, dequantise and inverse DCT in one kernel,
// so that no coefficient reaches device memory.
//
// A block takes MCUS_PER_TASK consecutive MCUs of one window, a thread each. It skips broken images; in all
// others a walk (walk.cuh) has read these very symbols, so they are valid and inside the scan.
// The arithmetic is that of libjpeg's accurate integer method.

#include "huffman.cuh"
#include "zigzag.cuh"

// libjpeg-turbo keeps the first pass in 16 bits and adds pairs of its results, so it is exact while they stay
// under 2^14. That pass grows a block's norm at most 4 * sqrt(8) times. Real blocks stay near 1024 or under.
constexpr float MAX_BLOCK_NORM = 1440;

// The Loeffler-Ligtenberg-Moschytz inverse DCT with 13-bit constants, on 8 values STRIDE apart.
// Adds BIAS to each result and shifts it right by SHIFT.
template <int STRIDE, int SHIFT, int BIAS>
__device__ inline void inverse_dct(int* v) {
  const int rotation = (v[2 * STRIDE] + v[6 * STRIDE]) * 4433;
  const int inner = rotation - v[6 * STRIDE] * 15137, outer = rotation + v[2 * STRIDE] * 6270;
  const int sum = (v[0] + v[4 * STRIDE]) * 8192 + BIAS, difference = (v[0] - v[4 * STRIDE]) * 8192 + BIAS;
  const int even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};

  const int v1 = v[STRIDE], v3 = v[3 * STRIDE], v5 = v[5 * STRIDE], v7 = v[7 * STRIDE];
  const int all = (v1 + v3 + v5 + v7) * 9633;
  const int v17 = (v1 + v7) * -7373, v35 = (v3 + v5) * -20995;
  const int v37 = all - (v3 + v7) * 16069, v15 = all - (v1 + v5) * 3196;
  const int odd[4] = {v1 * 12299 + v17 + v15, v3 * 25172 + v35 + v37, v5 * 16819 + v35 + v15, v7 * 2446 + v17 + v37};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    v[i * STRIDE] = (even[i] + odd[i]) >> SHIFT;
    v[(7 - i) * STRIDE] = (even[i] - odd[i]) >> SHIFT;
  }
}

// Turns one thread's coefficients (in zigzag order, MCUS_PER_TASK apart) into 8 x 8 samples, and zeroes them.
__device__ inline void write_block(short* coefficients, u8* out, int pitch) {
  int v[64];
#pragma unroll
  for (int i = 0; i < 64; i++) {
    v[i] = coefficients[zigzag(i) * MCUS_PER_TASK];
    coefficients[zigzag(i) * MCUS_PER_TASK] = 0;
  }
#pragma unroll
  for (int column = 0; column < 8; column++) inverse_dct<8, 11, 1 << 10>(v + column);
#pragma unroll
  for (int row = 0; row < 8; row++) {
    inverse_dct<1, 18, (1 << 17) + (128 << 18)>(v + 8 * row);
    const int* s = v + 8 * row;
    *(uint2*)(out + row * pitch) = {pack_bytes(s[0], s[1], s[2], s[3]), pack_bytes(s[4], s[5], s[6], s[7])};
  }
}

extern "C" __global__ void __launch_bounds__(MCUS_PER_TASK)
decode_blocks(const u8* files, const u32* scans, const Jpeg* jpegs, const Tables* tables, const Task* tasks,
              const Start* starts, u8* planes, Verdict* verdicts) {
  __shared__ Steps steps;
  __shared__ short coefficients[64][MCUS_PER_TASK];
  __shared__ int quantisation[3][64];
  const Task task = tasks[blockIdx.x];
  const Jpeg& jpeg = jpegs[task.image];
  if (verdicts[task.image].broken) return;

  const int thread = threadIdx.x;
  for (int i = thread; i < jpeg.components * 64; i += MCUS_PER_TASK) {
    const u8* table = files + jpeg.file + jpeg.quantisation[i / 64];
    const int k = i % 64;
    quantisation[i / 64][k] = table[0] >> 4 ? table[1 + 2 * k] << 8 | table[2 + 2 * k] : table[1 + k];
  }
  for (int k = 0; k < 64; k++) coefficients[k][thread] = 0;
  load(steps, tables[task.image].steps);
  __syncthreads();  // the tables are loaded

  const Place place(jpeg, task.part * MCUS_PER_TASK + thread);
  const int x = place.x, y = place.y;
  if (y >= jpeg.window_rows) return;
  const Start start = start_of(jpeg, starts, place.mcu(jpeg));
  const Codes* codes = tables[task.image].codes;
  int bit = start.bit;
  FetchedBits stream(scans + jpeg.file / 4, bit);

  int dc = 0;
  for (int block = 0; block < mcu_blocks(jpeg); block++) {
    const int component = max(block - luma_blocks(jpeg) + 1, 0);
    if (block == 0 || component) dc = predictor(start.dc, component);
    float energy = 0;
    const auto read = [&](int kind, int& value) {
      const u32 window = stream.at(bit);
      const int table = (component ? CHROMA : 0) + kind;
      Step step = {steps.entries[table][lookup_index(window)]};
      if (!step.valid()) step = codes[table].search(window >> 16, kind);
      value = step.value(window);
      bit += step.bits();
      return step.advance();
    };
    const auto store = [&](int k, int value) {
      value *= quantisation[component][k];
      coefficients[k][thread] = value;
      energy = fmaf(value, value, energy);
    };
    int value;
    read(DC, value);
    dc = short(dc + value);
    store(0, dc);
    for (int k = 0; k < 63;) {
      k += read(AC, value);
      store(min(k, 63), value);  // libjpeg puts a run that is too long at the last place; a block's end puts 0
    }
    if (energy > MAX_BLOCK_NORM * MAX_BLOCK_NORM) verdicts[task.image].overflows = 1;

    const Plane plane(jpeg, component);
    const int column = component ? x : x * jpeg.luma_columns + (block & (jpeg.luma_columns - 1));
    const int row = component ? y : y * jpeg.luma_rows + (block >> (jpeg.luma_columns - 1));
    write_block(&coefficients[0][thread], planes + plane.offset + 8 * (i64(row) * plane.pitch + column), plane.pitch);
  }
}
