// Tensor elements, under torch's names for them, and moving several in one access.

#include "common.cuh"

struct float16 { u16 bits; };
struct bfloat16 { u16 bits; };
typedef float float32;
typedef double float64;

// Element i of some words, in the precision that kernels compute in.
__device__ inline float unpack(float16, const u32* words, int i) { return from_float16(words[i / 2], i % 2); }
__device__ inline float unpack(bfloat16, const u32* words, int i) {
  return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
}
__device__ inline float unpack(float32, const u32* words, int i) { return __uint_as_float(words[i]); }
__device__ inline double unpack(float64, const u32* words, int i) {
  return __hiloint2double(words[2 * i + 1], words[2 * i]);
}

__device__ inline void assign(float16& element, float value) { element.bits = to_float16(value); }
__device__ inline void assign(bfloat16& element, float value) { element.bits = to_bfloat16(value); }
__device__ inline void assign(float32& element, float value) { element = value; }
__device__ inline void assign(float64& element, double value) { element = value; }
__device__ inline void assign(u8& element, float value) { element = value; }

template <int BYTES> struct Bits;
template <> struct Bits<16> { typedef uint4 Type; };
template <> struct Bits<8> { typedef uint2 Type; };
template <> struct Bits<4> { typedef u32 Type; };
template <> struct Bits<2> { typedef u16 Type; };
template <> struct Bits<1> { typedef u8 Type; };

// N elements, whose address is a multiple of their size. They travel as words, because the compiler would
// move at most four elements in one instruction.
template <class T, int N>
struct Vector {
  typedef typename Bits<N * sizeof(T)>::Type Words;
  Words words;

  __device__ static Vector load(const T* address) { return {*(const Words*)address}; }
  __device__ void store(T* address) const { __stwb((Words*)address, words); }  // an assignment may get split

  // The same for data that the caches may drop first.
  __device__ static Vector load_last(const T* address) { return {__ldcs((const Words*)address)}; }
  __device__ void store_last(T* address) const { __stcs((Words*)address, words); }

  // Element i is `value(i)`, rounded.
  template <class Value>
  __device__ static Vector of(Value value) {
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; i++) assign(elements[i], value(i));
    Vector vector;
    memcpy(&vector, elements, sizeof vector);
    return vector;
  }

  __device__ auto operator[](int i) const {
    u32 parts[(sizeof words + 3) / 4] = {};
    memcpy(parts, &words, sizeof words);
    return unpack(T(), parts, i);
  }
};

template <class T>
__device__ inline auto widen(const T& element) { return Vector<T, 1>::load(&element)[0]; }
