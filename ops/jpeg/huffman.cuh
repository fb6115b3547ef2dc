// Reading Huffman-coded symbols from an unstuffed scan.

#include "jpeg.cuh"

// What reading one symbol does, in 16 bits: consume its code and its value, and move along the zigzag.
struct Step {
  u32 packed;

  static constexpr int END_OF_BLOCK = 64;  // an advance that ends the block from anywhere

  __device__ static Step make(int bits, int value_bits, int advance) {
    return {u32(bits | value_bits << 5 | advance << 9)};
  }

  __device__ bool valid() const { return packed; }
  __device__ int bits() const { return packed & 31; }
  __device__ int value_bits() const { return packed >> 5 & 15; }
  __device__ int advance() const { return packed >> 9; }

  // The signed value that ends this step, given the 32 bits at its start.
  __device__ int value(u32 window) const {
    const int all_ones = (1 << value_bits()) - 1;
    const int raw = __funnelshift_l(window, 0, bits()) & all_ones;
    return raw > all_ones >> 1 ? raw : raw - all_ones;
  }
};

// A table as the file gives it. Slow to search, so it only fills the lookup table and backs it up.
struct alignas(16) Codes {
  int limit[16];  // codes of length n + 1, left-aligned to 16 bits, are below limit[n]
  int base[16];  // such a code, plus base[n], is its symbol's index
  u8 symbols[256];

  __device__ Step search(int window16, int kind) const {
    for (int n = 0; n < 16; n++) {
      if (window16 >= limit[n]) continue;
      const int symbol = symbols[(base[n] + (window16 >> (15 - n))) & 255], zeros = symbol >> 4, size = symbol & 15;
      const int advance = kind == DC ? 1 : size || zeros == 15 ? zeros + 1 : Step::END_OF_BLOCK;
      return Step::make(n + 1 + size, size, advance);
    }
    return {0};
  }
};

// Long codes start with many ones, so the lookup table looks closer as the next 16 bits get larger:
// at 9 of them below 0xF000, at 12 below 0xFF00, and at all 16 from there. One probe then finds almost any
// code of any real table.
constexpr int MEDIUM_CODES = 0xF000;
constexpr int LONG_CODES = 0xFF00;
constexpr int MEDIUM_ENTRIES = MEDIUM_CODES >> 7;
constexpr int LONG_ENTRIES = MEDIUM_ENTRIES + ((LONG_CODES - MEDIUM_CODES) >> 4);
constexpr int LOOKUP_ENTRIES = LONG_ENTRIES + 0x10000 - LONG_CODES;

// The place in such a table of the code that these 32 bits begin with.
__device__ inline int lookup_index(u32 window) {
  return max(max(int(window >> 23), int(window >> 20) + MEDIUM_ENTRIES - (MEDIUM_CODES >> 4)),
             int(window >> 16) + LONG_ENTRIES - LONG_CODES);
}

// In both kinds of lookup table, a code that is longer than the examined bits has the entry 0, as an invalid one
// has, so that one rare branch serves both.
struct alignas(16) Steps {
  u16 entries[HUFFMAN_TABLES][LOOKUP_ENTRIES];
};

// For readers that want no AC values. A stride is as many AC symbols as the examined bits reveal, taken at once.
// An entry's bytes are the next symbol's bits and advance, then the stride's. __dp4a adds any of them in one
// instruction, and on another pipe than shifts and masks, which limit these loops.
struct alignas(16) Strides {
  u32 entries[HUFFMAN_TABLES][LOOKUP_ENTRIES];

  static constexpr u32 OF_SYMBOL = 1, OF_STRIDE = 1 << 16;  // weights that pick the bits; 256 times, the advance
  static constexpr int OVERRUNS = 64;  // in the position after a stride: it goes past its block's last coefficient
  static constexpr int ENDS_BLOCK = 128;  // in an advance

  __device__ static int advance_of(Step step) { return step.advance() == Step::END_OF_BLOCK ? ENDS_BLOCK : step.advance(); }

  __device__ static u32 entry(Step first, int bits, int advance) {
    return first.bits() | advance_of(first) << 8 | bits << 16 | advance << 24;
  }

  // For one symbol alone. No reader takes a DC symbol's stride, whose advance holds the size of its value.
  __device__ static u32 single(Step step, int kind) {
    return entry(step, step.bits(), kind == DC ? OVERRUNS | step.value_bits() : advance_of(step));
  }

  __device__ static Step dc_step(u32 entry) { return Step::make(entry & 31, entry >> 24 & 15, 1); }
};

struct Tables {
  Steps steps;
  Strides strides;
  Codes codes[HUFFMAN_TABLES];
};

// All threads copy together; the caller synchronises.
template <class Table>
__device__ inline void load(Table& to, const Table& from) {
  for (int i = threadIdx.x; i < int(sizeof(Table) / sizeof(uint4)); i += blockDim.x) ((uint4*)&to)[i] = ((const uint4*)&from)[i];
}

// Written as an `if`, the load would go to another register, and the copy from there would wait for it.
__device__ inline void load_if(bool wanted, u32& word, const u32* address) {
#ifdef __CUDACC__
  asm("{.reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.nc.u32 %0, [%2];}" : "+r"(word) : "r"(u32(wanted)), "l"(address));
#else
  if (wanted) word = *address;
#endif
}

// Two ways to read a stream of 32-bit words, highest bit first. Each gives the 32 bits from a position on.
struct StagedBits {
  const u32* words;  // in shared memory

  __device__ u32 at(int bit) const { return __funnelshift_l(words[(bit >> 5) + 1], words[bit >> 5], bit); }
};

// For device memory, and positions that never move by more than 32. It fetches each word once, and two words
// early, so that no symbol waits for it.
struct FetchedBits {
  static constexpr int AHEAD = 64;  // bits

  const u32* words;
  int word;
  u32 high, low, ahead;

  __device__ FetchedBits(const u32* words, int bit)
      : words(settled(words)), word(bit >> 5), high(words[word]), low(words[word + 1]), ahead(words[word + 2]) {}

  __device__ u32 at(int bit) {
    const bool moves = bit >> 5 != word;
    high = moves ? low : high;
    low = moves ? ahead : low;
    load_if(moves, ahead, words + (bit >> 5) + 2);
    word = bit >> 5;
    return __funnelshift_l(low, high, bit);
  }
};
