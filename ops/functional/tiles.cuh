// How convolution kernels walk their tensors. A thread owns a tile of a few rows, columns and channels of the
// output, and reads the input under it straight into registers. Neighbouring threads overlap in the L1 cache,
// so there is no staging and no barrier, and small images waste no part of a block.
//
// Everything but the sizes is a template argument, so each product is one instruction on fixed registers.

#include "../cuda/vector.cuh"

__device__ constexpr int floor_divide(int a, int b) { return (a < 0 ? a - b + 1 : a) / b; }

// One axis of a convolution. PAD is the padding at its start. Positions count from the tile's own, and
// if TRANSPOSED, TILE is a multiple of STRIDE.
template <int TAPS_, int STRIDE, int DILATION_, int PAD, int TILE_, bool TRANSPOSED_>
struct Axis {
  static constexpr int TAPS = TAPS_, DILATION = DILATION_, TILE = TILE_, REACH = (TAPS - 1) * DILATION;
  static constexpr bool TRANSPOSED = TRANSPOSED_;
  static constexpr int STEP = TRANSPOSED ? TILE / STRIDE : TILE * STRIDE;  // inputs from one tile to the next
  // The inputs under a tile.
  static constexpr int FIRST = TRANSPOSED ? -floor_divide(REACH - PAD, STRIDE) : -PAD;
  static constexpr int END = 1 + (TRANSPOSED ? (TILE - 1 + PAD) / STRIDE : (TILE - 1) * STRIDE - PAD + REACH);

  // The input that a tap joins to an output, or END.
  __device__ static constexpr int input(int tap, int output) {
    if (!TRANSPOSED) return output * STRIDE - PAD + tap * DILATION;
    return (output + PAD - tap * DILATION) % STRIDE ? END : (output + PAD - tap * DILATION) / STRIDE;
  }

  // The tap that joins an input to an output, or -1.
  __device__ static constexpr int tap(int input, int output) {
    const int distance = PAD + (TRANSPOSED ? output - input * STRIDE : input - output * STRIDE);
    return distance >= 0 && distance <= REACH && distance % DILATION == 0 ? distance / DILATION : -1;
  }
};

// A thread's CHANNELS of a tensor whose pixels are PIXEL elements apart; 1 means planes. Rows and tiles start
// on whole vectors, so a vector is inside the image or outside it.
template <class T, int CHANNELS_, int PIXEL, int VECTOR>
struct View {
  typedef T Element;
  static constexpr int CHANNELS = CHANNELS_;
  static constexpr int RUN = PIXEL == 1 ? 1 : CHANNELS;  // channels that lie side by side

  T* corner;  // at `top` and `left`
  i64 plane;
  int height, width, top, left;

  __device__ View(const T* tensor, u32 channels, u32 height, u32 width, u32 image, u32 channel, u32 top, u32 left)
      : plane(u64(height) * width), height(height), width(width), top(top), left(left) {
    const u64 first_plane = PIXEL == 1 ? u64(image) * channels + channel : image;
    corner = (T*)tensor + (first_plane * plane + u64(top) * width + left) * PIXEL + (PIXEL == 1 ? 0 : channel);
  }

  // Calls `visit(address, inside, first channel, first element)` for the vectors of some columns of a row.
  template <int FIRST, int END, class Visit>
  __device__ __forceinline__ void each_vector(int row, Visit visit) const {
    const bool row_inside = u32(top + row) < u32(height);
#pragma unroll
    for (int channel = 0; channel < CHANNELS; channel += RUN) {
      T* const start = corner + channel * plane + i64(row * PIXEL) * width;
#pragma unroll
      for (int element = floor_divide(FIRST * RUN, VECTOR) * VECTOR; element < END * RUN; element += VECTOR) {
        const int column = floor_divide(element, RUN);
        const bool inside = row_inside && u32(left + column) < u32(width);
        visit(start + column * (PIXEL - RUN) + element, inside, channel, element - FIRST * RUN);
      }
    }
  }

  // COUNT columns of a row, with zeros outside the image.
  template <int FIRST, int COUNT>
  __device__ __forceinline__ void load(int row, float (&values)[COUNT][CHANNELS]) const {
    each_vector<FIRST, FIRST + COUNT>(row, [&](const T* address, bool inside, int channel, int first) {
      Vector<T, VECTOR> vector = {};
      if (inside) vector = vector.load(address);
#pragma unroll
      for (int i = first; i < first + VECTOR; i++)
        if (i >= 0 && i < COUNT * RUN) values[i / RUN][channel + i % RUN] = vector[i - first];
    });
  }

  // Write `value(column, channel)` to COUNT columns of a row, as far as they are inside the image.
  template <int COUNT, class Value>
  __device__ __forceinline__ void store(int row, Value value) const {
    each_vector<0, COUNT>(row, [&](T* address, bool inside, int channel, int first) {
      const auto element = [&](int i) { return value((first + i) / RUN, channel + (first + i) % RUN); };
      const auto vector = Vector<T, VECTOR>::of(element);
      if (inside) vector.store(address);
    });
  }
};

struct Sizes {
  u32 tiles;  // of a part
  u32 across;
  u32 down;
  u32 parts;
  int in_channels;
  int in_height;
  int in_width;
  int out_channels;
  int out_height;
  int out_width;
};

// A convolution's tiles. Each has GROUPS whole groups, or if that is 1, all inputs and some outputs of a group.
// A part is one such choice of channels. Unless UNROLLED, the input's rows are a loop, which keeps the code of
// large filters small.
template <class In_, class Out_, class Rows_, class Columns_, int GROUPS, int GROUP_OUTPUTS, int FILTER_HEIGHT_,
          bool UNROLLED>
struct Tiles {
  typedef In_ In;
  typedef Out_ Out;
  typedef Rows_ Rows;
  typedef Columns_ Columns;
  static constexpr int INPUTS = In::CHANNELS / GROUPS, OUTPUTS = Out::CHANNELS;  // of each output; of the tile
  static constexpr int FILTER_HEIGHT = FILTER_HEIGHT_, ROW_WEIGHTS = Columns::TAPS * INPUTS * OUTPUTS;

  Sizes sizes;
  u32 part;

  __device__ u32 first_output() const { return part * OUTPUTS; }
  __device__ u32 first_input() const {
    if constexpr (OUTPUTS < GROUP_OUTPUTS) return part / (GROUP_OUTPUTS / OUTPUTS) * INPUTS;
    else return part * In::CHANNELS;
  }

  // Where the filter has the weight that this part numbers `weight` in a row of taps.
  __device__ i64 filter_index(u32 row, u32 weight) const {
    const u32 output = first_output() + weight % OUTPUTS, input = weight / OUTPUTS % INPUTS;
    const u32 group = output / GROUP_OUTPUTS, member = output % GROUP_OUTPUTS;
    const u32 pair = Rows::TRANSPOSED ? (group * INPUTS + input) * GROUP_OUTPUTS + member : output * INPUTS + input;
    return i64(pair) * (FILTER_HEIGHT * Columns::TAPS) + (row * Columns::TAPS + weight / (OUTPUTS * INPUTS));
  }

  struct Tile {
    In in;
    Out out;

    // Calls `visit(input's value, output row, column, channel, tap row, weight)` for each product.
    template <class Visit>
    __device__ __forceinline__ void each_product(Visit visit) const {
      constexpr int UNROLL = UNROLLED ? Rows::END - Rows::FIRST : 1;
#pragma unroll UNROLL
      for (int row = Rows::FIRST; row < Rows::END; row++) {
        bool needed = false;
#pragma unroll
        for (int y = 0; y < Rows::TILE; y++) needed |= Rows::tap(row, y) >= 0;
        if (!needed) continue;
        float values[Columns::END - Columns::FIRST][In::CHANNELS];
        in.template load<Columns::FIRST>(row, values);
#pragma unroll
        for (int y = 0; y < Rows::TILE; y++)
          if (Rows::tap(row, y) >= 0) each_product_of_row(values, y, Rows::tap(row, y), visit);
      }
    }

    template <class Values, class Visit>
    __device__ __forceinline__ static void each_product_of_row(const Values& values, int y, int tap_row, Visit visit) {
#pragma unroll
      for (int weight = 0; weight < ROW_WEIGHTS; weight++)  // outermost, so that each soon frees its register
#pragma unroll
        for (int x = 0; x < Columns::TILE; x++) {
          const int column = Columns::input(weight / (INPUTS * OUTPUTS), x), output = weight % OUTPUTS;
          const int input = output / (OUTPUTS / GROUPS) * INPUTS + weight / OUTPUTS % INPUTS;
          if (column < Columns::END) visit(values[column - Columns::FIRST][input], y, x, output, tap_row, weight);
        }
    }
  };

  // A tile by its number, with the input moved up by `skipped` rows of taps.
  __device__ Tile at(u32 number, const typename In::Element* x, const typename Out::Element* y, int skipped = 0) const {
    const u32 band = number / sizes.across, column = number % sizes.across;
    const u32 image = band / sizes.down, row = band % sizes.down;
    return {In(x, sizes.in_channels, sizes.in_height, sizes.in_width, image, first_input(),
               row * Rows::STEP + skipped * Rows::DILATION, column * Columns::STEP),
            Out(y, sizes.out_channels, sizes.out_height, sizes.out_width, image, first_output(),
                row * Rows::TILE, column * Columns::TILE)};
  }
};
