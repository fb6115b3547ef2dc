// What the host and the JPEG kernels tell each other. Python reads these layouts from this file.

#include "../cuda/common.cuh"

// Bit positions are 32-bit, and tiles of the search count MCUs in 30 bits.
constexpr int MAX_FILE_BYTES = 1 << 26;
// Each file starts at a multiple of this in its buffer, and as many spare bytes follow the last one.
constexpr int FILE_ALIGNMENT = 16;

// A Huffman table's place in an image's set is its kind, plus CHROMA for the second and third components.
constexpr int DC = 0;
constexpr int AC = 1;
constexpr int CHROMA = 2;
constexpr int HUFFMAN_TABLES = 4;

struct Jpeg {
  // From the header (header.py). Offsets count from the file's first byte, and all lie inside the file.
  i64 file;  // where the file starts in the batch's bytes, and its unstuffed scan in `scans`
  int length;
  int scan;  // offset of the entropy-coded data
  int width;  // as stored; 0 marks a file that the kernels do not take
  int height;
  int orientation;  // EXIF's, 1 to 8
  int components;  // 1 (grey) or 3 (YCbCr)
  int luma_columns;  // luma blocks across an MCU, 1 or 2; an MCU has one block of each chroma component
  int luma_rows;
  int mcu_columns;
  int mcus;
  int restart_interval;  // in MCUs; 0 for none
  int quantisation[3];  // offset of each component's table, at its precision byte
  int huffman[4];  // offset of each table's 16 counts; 0 if unused

  // From the plan (decoder.py): the rectangle of MCUs to decode, and its places in the scratch buffers.
  int window_left;
  int window_top;
  int window_columns;
  int window_rows;
  i64 starts;
  i64 planes;
  i64 pixels;

  // The address of its entry in a cache (entries.cu), or of its window as another decoder has left it; or 0.
  i64 entry;
};

// Which part of which image a block works on. An image's tasks are adjacent and in order.
struct Task {
  int image;
  int part;
};

// The size of a task of decode_blocks and convert_colour.
constexpr int MCUS_PER_TASK = 128;

// Starts as zeros. An image with `broken` or `overflows` set has no pixels and must go to Pillow.
struct Verdict {
  int scan_bytes;  // length of the unstuffed scan; stays 0 unless its markers are in order
  int broken;  // the scan is not the sequence of MCUs that the header promises
  int overflows;  // a block is too strong for libjpeg-turbo's 16-bit arithmetic, so its result would differ
  int has_anomaly;  // that libjpeg tolerates: a run past the end of a block, or whole bytes after the last MCU
};

// Where an MCU starts in the unstuffed scan. An image has one more, for the end of its last MCU.
struct alignas(16) Start {
  u64 dc;  // sums of all earlier DC differences, across restarts too; component c counts in units of 2^(21c)
  u32 bit;
  u32 padding;  // written too, so that a start is one 16-byte store
};

constexpr int DC_BITS = 21;

__device__ inline u64 dc_sum(int component, int value) { return u64(i64(value)) << DC_BITS * component; }

// One component's field of such sums. Negative lower fields have borrowed from it, which rounding undoes.
__device__ inline int predictor(u64 sums, int component) {
  constexpr u64 HALVES = (1ull << (DC_BITS - 1)) * (1 + (1ull << DC_BITS));
  return short((sums + HALVES) >> DC_BITS * component);
}

// An MCU's start, with sums that count from the latest restart.
__device__ inline Start start_of(const Jpeg& jpeg, const Start* starts, int mcu) {
  Start start = starts[jpeg.starts + mcu];
  if (jpeg.restart_interval) start.dc -= starts[jpeg.starts + mcu - mcu % jpeg.restart_interval].dc;
  return start;
}

// The window's MCUs, counted row by row.
struct Place {
  int x, y;

  __device__ Place(const Jpeg& jpeg, int number) : x(number % jpeg.window_columns), y(number / jpeg.window_columns) {}

  __device__ int mcu(const Jpeg& jpeg) const { return (jpeg.window_top + y) * jpeg.mcu_columns + jpeg.window_left + x; }
};

__device__ inline int luma_blocks(const Jpeg& jpeg) { return jpeg.luma_columns * jpeg.luma_rows; }

__device__ inline int mcu_blocks(const Jpeg& jpeg) { return luma_blocks(jpeg) + jpeg.components - 1; }

// One component's samples in the window, row by row. Luma comes first, then Cb, then Cr.
struct Plane {
  i64 offset;
  int pitch;

  __device__ Plane(const Jpeg& jpeg, int component) {
    const i64 chroma_bytes = 64ll * jpeg.window_columns * jpeg.window_rows;
    offset = jpeg.planes + (component ? chroma_bytes * (luma_blocks(jpeg) + component - 1) : 0);
    pitch = 8 * jpeg.window_columns * (component ? 1 : jpeg.luma_columns);
  }
};
