// Write baseline JPEG files, 4:2:0 or grey: colour, forward DCT, Huffman coding and byte stuffing in one
// kernel, so that only the finished bytes reach device memory.
//
//   header     all that comes before the scan; each file's height and width go to `size_at`
//   mailboxes  two for each task
//   files      each image's file, from `starts[image]`, with room for the header, the end marker and
//              MAX_BLOCK_BYTES for each 8 x 8 block
//   lengths    of the files
//
// A task is BLOCKS_PER_TASK blocks of one scan, a thread each. Further threads redo the blocks just before
// them, for their DC values. A task posts its bits, to learn from the file's earlier tasks where its bytes
// begin, and then its stuffed bytes, to learn where they go. A byte belongs to the task in which it ends.
// Reference: Pillow's `save`, byte for byte. The arithmetic is that of libjpeg's accurate integer method.

#include "../cuda/picture.cuh"
#include "jpeg.cuh"
#include "zigzag.cuh"

constexpr int ENCODE_THREADS = 128;
constexpr int MAX_BLOCK_BITS = 64 * (16 + 10);  // the longest code, and the largest value
constexpr int MAX_BLOCK_BYTES = 2 * MAX_BLOCK_BITS / 8;  // if every byte is stuffed

constexpr int LUMA_BLOCKS = 4;  // of a colour MCU, which ends in one of Cb and one of Cr
constexpr int COLOUR_BLOCKS = 6;
constexpr int BLOCKS_PER_TASK = ENCODE_THREADS - COLOUR_BLOCKS;

constexpr int END_OF_BLOCK = 0x00;
constexpr int SIXTEEN_ZEROS = 0xF0;
constexpr int OUTSIDE = 1 << 20;  // in place of the DC value of a block that only fills up its MCU

// Luma's tables, then chroma's. A code has its bits above its length, which takes the lowest byte.
struct Coding {
  int divisors[2][64];  // row by row
  u32 dc_codes[2][16];
  u32 ac_codes[2][256];
};

// The Loeffler-Ligtenberg-Moschytz DCT with 13-bit constants, on 8 values STRIDE apart.
// Shifts each result right by SHIFT, and rounds it.
template <int STRIDE, int SHIFT>
__device__ inline void forward_dct(int* v) {
  int sum[4], odd[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    sum[i] = v[i * STRIDE] + v[(7 - i) * STRIDE];
    odd[i] = v[i * STRIDE] - v[(7 - i) * STRIDE];
  }
  const int outer = sum[0] + sum[3], inner = sum[1] + sum[2], wide = sum[0] - sum[3], narrow = sum[1] - sum[2];
  const int rotation = (wide + narrow) * 4433, all = (odd[0] + odd[1] + odd[2] + odd[3]) * 9633;
  const int v03 = (odd[0] + odd[3]) * -7373, v12 = (odd[1] + odd[2]) * -20995;
  const int v13 = all - (odd[1] + odd[3]) * 16069, v02 = all - (odd[0] + odd[2]) * 3196;
  const int results[8] = {
      (outer + inner) * 8192, odd[0] * 12299 + v03 + v02, rotation + wide * 6270,    odd[1] * 25172 + v12 + v13,
      (outer - inner) * 8192, odd[2] * 16819 + v12 + v02, rotation - narrow * 15137, odd[3] * 2446 + v03 + v13};
#pragma unroll
  for (int i = 0; i < 8; i++) v[i * STRIDE] = (results[i] + (1 << (SHIFT - 1))) >> SHIFT;
}

__device__ inline int component_of(u32 pixel, int component) {
  const int red = byte_of(pixel, 0), green = byte_of(pixel, 1), blue = byte_of(pixel, 2);
  if (component == 0) return byte_of(to_grey(pixel), 0);
  const int difference =
      component == 1 ? 32768 * blue - 11059 * red - 21709 * green : 32768 * red - 27439 * green - 5329 * blue;
  return (difference + (128 << 16) + 32767) >> 16;
}

// A component's sample. Past the right edge libjpeg repeats pixels, and past the bottom edge samples.
__device__ inline int sample(const u32* pixels, const Picture& picture, bool grey, int component, int y, int x) {
  const int last_row = picture.height - 1, last_column = picture.width - 1;
  const auto level = [&](int row, int column) {
    const u32 pixel = pixels[picture.at(min(row, last_row), min(column, last_column))];
    return grey ? byte_of(pixel, 0) : component_of(pixel, component);
  };
  if (component == 0) return level(y, x);
  const int top = 2 * min(y, last_row / 2), left = 2 * x, bias = 1 + x % 2;
  return (level(top, left) + level(top, left + 1) + level(top + 1, left) + level(top + 1, left + 1) + bias) / 4;
}

// Turns one thread's samples (ENCODE_THREADS apart) into quantised coefficients in zigzag order.
// Returns a bit for each that is not zero.
__device__ inline u64 transform(short* block, const int* divisors) {
  int v[64];
#pragma unroll
  for (int i = 0; i < 64; i++) v[i] = block[i * ENCODE_THREADS] - 128;
#pragma unroll
  for (int row = 0; row < 8; row++) forward_dct<1, 11>(v + 8 * row);
#pragma unroll
  for (int column = 0; column < 8; column++) forward_dct<8, 15>(v + column);
  u64 present = 0;
#pragma unroll
  for (int i = 0; i < 64; i++) {
    const u32 divisor = 8 * divisors[i];
    const int size = (max(v[i], -v[i]) + divisor / 2) / divisor;
    block[zigzag(i) * ENCODE_THREADS] = v[i] < 0 ? -size : size;
    present |= u64(size != 0) << zigzag(i);
  }
  return present;
}

// Calls `emit(bits, length)` for each of a block's symbols, with the value that follows it.
template <class Emit>
__device__ inline void code_block(const short* block, u64 present, int difference, const u32* dc_codes,
                                  const u32* ac_codes, Emit emit) {
  const auto put = [&](const u32* codes, int symbol, int value) {
    const int size = 32 - __clz(max(value, -value));
    const u32 code = codes[symbol + size];
    emit(code >> 8 << size | ((value - (value < 0)) & ((1 << size) - 1)), (code & 0xFF) + size);
  };
  put(dc_codes, 0, difference);
  int last = 0;
  for (present &= ~1ull; present; present &= present - 1) {
    const int k = __ffsll(present) - 1;
    int zeros = k - last - 1;
    for (; zeros >= 16; zeros -= 16) put(ac_codes, SIXTEEN_ZEROS, 0);
    put(ac_codes, zeros << 4, block[k * ENCODE_THREADS]);
    last = k;
  }
  if (last < 63) put(ac_codes, END_OF_BLOCK, 0);
}

// Into zeroed words, from their highest bit down. Neighbouring threads may share a word.
__device__ inline void write_bits(u32* words, int at, u32 bits, int length) {
  const u64 placed = u64(bits) << (64 - at % 32 - length);
  atomicAdd(words + at / 32, u32(placed >> 32));
  if (u32(placed)) atomicAdd(words + at / 32 + 1, u32(placed));
}

__device__ inline u32 byte_from(const u32* words, int bit) {
  return __funnelshift_l(words[bit / 32 + 1], words[bit / 32], bit) >> 24;
}

// Posts a task's message, and adds up those of its file's earlier tasks without their lowest SKIP bits.
// Every thread must call it.
template <int SKIP>
__device__ inline u64 sum_earlier(u64* mailbox, u64 message, int earlier_tasks) {
  if (threadIdx.x == 0) post(mailbox, message);
  u64 own = 0, total;
  for (int back = 1 + threadIdx.x; back <= earlier_tasks; back += ENCODE_THREADS) own += receive(mailbox - back) >> SKIP;
  exclusive_sum<ENCODE_THREADS>(own, total);
  return total;
}

extern "C" __global__ void __launch_bounds__(ENCODE_THREADS)
encode(const u32* pixels, const Picture* pictures, const Task* tasks, int grey, const Coding* coding,
       const u8* header, int header_bytes, int size_at, u64* mailboxes, u8* files, const i64* starts, i64* lengths) {
  __shared__ short blocks[64][ENCODE_THREADS];
  __shared__ int dc_values[ENCODE_THREADS];
  // The first word ends in the last bits of the task before.
  __shared__ u32 words[BLOCKS_PER_TASK * MAX_BLOCK_BITS / 32 + 3];
  const Task task = tasks[blockIdx.x];
  const Picture picture = pictures[task.image];
  const int thread = threadIdx.x, height = picture.height, width = picture.width;
  const int mcu_side = grey ? 8 : 16, mcu_blocks = grey ? 1 : COLOUR_BLOCKS;
  const int mcu_columns = (width - 1) / mcu_side + 1;
  const int count = mcu_blocks * mcu_columns * ((height - 1) / mcu_side + 1);
  const bool is_last = (task.part + 1) * BLOCKS_PER_TASK >= count;
  const auto component_at = [&](int place) { return max((place + COLOUR_BLOCKS) % mcu_blocks - LUMA_BLOCKS + 1, 0); };

  const int place = task.part * BLOCKS_PER_TASK + thread - COLOUR_BLOCKS, mcu = place / mcu_blocks;
  const int component = component_at(place), table = component > 0;
  const int side = component ? 8 : mcu_side, quarter = component ? 0 : place % mcu_blocks;
  const int top = mcu / mcu_columns * side + quarter / 2 * 8, left = mcu % mcu_columns * side + quarter % 2 * 8;
  short* const block = &blocks[0][thread];
  int* const dc = dc_values + thread;
  u64 present = 0;
  *dc = place < 0 ? 0 : OUTSIDE;
  if (place >= 0 && place < count && top < height && left < width) {
#pragma unroll 8
    for (int i = 0; i < 64; i++)
      block[i * ENCODE_THREADS] = sample(pixels, picture, grey, component, top + i / 8, left + i % 8);
    present = transform(block, coding->divisors[table]);
    *dc = block[0];
  }
  __syncthreads();  // all DC values are there

  const bool codes = thread >= COLOUR_BLOCKS && place < count;
  int difference = 0;
  if (codes && *dc != OUTSIDE) {
    int back = 1;
    while (dc[-back] == OUTSIDE || component_at(place - back) != component) back++;
    difference = *dc - dc[-back];
  }
  const auto code = [&](auto emit) {
    if (codes) code_block(block, present, difference, coding->dc_codes[table], coding->ac_codes[table], emit);
  };
  int own_bits = 0, bits;
  code([&](u32, int size) { own_bits += size; });
  int at = 32 + exclusive_sum<ENCODE_THREADS>(own_bits, bits);
  for (int i = thread; i < bits / 32 + 3; i += ENCODE_THREADS) words[i] = 0;
  __syncthreads();  // `words` is clear
  code([&](u32 value, int size) {
    write_bits(words, at, value, size);
    at += size;
  });
  if (thread == 0) write_bits(words, 32 + bits, 0x7F, 7);  // what pads the scan's last byte
  __syncthreads();  // all bits are written

  u64* const mailbox = mailboxes + blockIdx.x;
  const int carried = sum_earlier<8>(mailbox, u64(bits) << 8 | byte_from(words, 24 + bits), task.part) % 8;
  if (thread == 0 && task.part) words[0] = receive(mailbox - 1);
  __syncthreads();  // the carried bits are there

  const int bytes = (carried + bits + (is_last ? 7 : 0)) / 8, share = bytes / ENCODE_THREADS + 1;
  const int first = 32 - carried + 8 * min(thread * share, bytes);
  const int end = 32 - carried + 8 * min((thread + 1) * share, bytes);
  int own_bytes = 0, stuffed;
  for (int bit = first; bit < end; bit += 8) own_bytes += 1 + (byte_from(words, bit) == 0xFF);
  const int offset = exclusive_sum<ENCODE_THREADS>(own_bytes, stuffed);
  const i64 start = header_bytes + sum_earlier<0>(mailbox + gridDim.x, stuffed, task.part);
  u8* const file = files + starts[task.image];
  u8* out = file + start + offset;
  for (int bit = first; bit < end; bit += 8)
    if ((*out++ = byte_from(words, bit)) == 0xFF) *out++ = 0;

  if (!is_last) return;
  for (int i = thread; i < header_bytes; i += ENCODE_THREADS)
    file[i] = u32(i - size_at) < 4 ? byte_of(u32(height) << 16 | width, size_at + 3 - i) : header[i];
  if (thread == 0) {
    file[start + stuffed] = 0xFF;
    file[start + stuffed + 1] = 0xD9;
    lengths[task.image] = start + stuffed + 2;
  }
}
