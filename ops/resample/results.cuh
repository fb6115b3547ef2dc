// Where a stage's results go, and in what form.

#include "../cuda/vector.cuh"

constexpr int UINT8 = 0;
constexpr int FLOAT16 = 1;
constexpr int BFLOAT16 = 2;
constexpr int FLOAT32 = 3;
constexpr int RGBX = 4;  // 8-bit pixels as the next stage reads them

constexpr int RUN = 4;  // pixels of a row that a thread writes at once

// The result for the block's image.
struct Result {
  u8* out;
  const i64* offset;
  int height, width, channels;
  int pixel_stride;  // 1 for planes (CHW), else the elements from one pixel to the next (HWC)
  int format;

  // `offsets` count bytes from `out`. With a null `out` they are addresses.
  __device__ Result(const Axis* axes, u8* out, const i64* offsets, int channels, int pixel_stride, int format)
      : out(out), offset(offsets + blockIdx.y), height(axes[blockIdx.y].size),
        width(axes[gridDim.y + blockIdx.y].size), channels(channels), pixel_stride(pixel_stride), format(format) {}

  __device__ i64 address() const { return i64(out) + *offset; }
  __device__ int channel_stride() const { return pixel_stride == 1 ? height * width : 1; }

  // Calls `use` with a pointer to a pixel's channel, of the format's type.
  template <class Use>
  __device__ void at(int y, int x, int channel, Use use) const {
    const i64 index = i64(y * width + x) * pixel_stride + i64(channel) * channel_stride();
    if (format == FLOAT16) use((float16*)address() + index);
    else if (format == BFLOAT16) use((bfloat16*)address() + index);
    else if (format == FLOAT32) use((float32*)address() + index);
    else use((u8*)address() + index);
  }

  // Write the part of a run that lies inside the image.
  template <int CHANNELS>
  __device__ void write(int y, int x, int first_channel, const float (&values)[RUN][CHANNELS]) const {
    at(y, x, first_channel, [&](auto* out) { store(out, width - x, values); });
  }

  template <class Element, int CHANNELS>
  __device__ void store(Element* out, int pixels, const float (&values)[RUN][CHANNELS]) const {
    typedef Vector<Element, RUN> Elements;
    const bool aligned = width % RUN == 0;
    if (aligned && pixel_stride == 1) {
      for (int channel = 0; channel < CHANNELS; channel++)
        if (channel < channels)
          Elements::of([&](int i) { return values[i][channel]; }).store(out + channel * channel_stride());
    } else if (aligned && pixel_stride == CHANNELS) {
      for (int first = 0; first < RUN * CHANNELS; first += RUN)
        Elements::of([&](int i) { return values[(first + i) / CHANNELS][(first + i) % CHANNELS]; }).store(out + first);
    } else {
      for (int i = 0; i < RUN; i++)
        for (int channel = 0; channel < CHANNELS; channel++)
          if (i < pixels && channel < channels)
            assign(out[i * pixel_stride + channel * channel_stride()], values[i][channel]);
    }
  }
};

// Ends runs of 8-bit pixels. `levels` is float[3][256]: what each level becomes.
struct ByteWriter {
  Result result;
  const float *border, *levels;

  __device__ u32 fill() const { return pack_pixel(__ldg(border), __ldg(border + 1), __ldg(border + 2)); }

  __device__ void operator()(int y, int x, const u32 (&pixels)[RUN]) const {
    if (result.format == RGBX) {
      u32* const out = (u32*)result.address() + y * result.width + x;
      if (result.width % RUN == 0) __stwb((uint4*)out, uint4{pixels[0], pixels[1], pixels[2], pixels[3]});
      else for (int i = 0; i < RUN; i++) if (x + i < result.width) out[i] = pixels[i];
      return;
    }
    float values[RUN][3];
    for (int i = 0; i < RUN; i++)
      for (int channel = 0; channel < 3; channel++)
        values[i][channel] = __ldg(levels + 256 * channel + byte_of(pixels[i], channel));
    result.write(y, x, 0, values);
  }
};

// Ends runs of one channel's floats, with that channel's pointwise ops.
struct FloatWriter {
  Result result;
  const float* border;
  int channel;
  const Step *begin, *end;

  __device__ float fill() const { return border[channel]; }

  __device__ void operator()(int y, int x, const float (&pixels)[RUN]) const {
    float values[RUN][1];
    for (int i = 0; i < RUN; i++) {
      values[i][0] = pixels[i];
      for (const Step* step = begin; step < end; step++) values[i][0] = take_step(step, step->kind, values[i][0]);
    }
    result.write(y, x, channel, values);
  }
};
