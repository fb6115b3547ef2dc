// Activations, and the pointwise ops that fold into a kernel's last write.
// Reference: activation.py and pointwise.py.

#include "cuda/vector.cuh"

constexpr int PASSTHRU = 0;
constexpr int LOGISTIC = 1;
constexpr int TANH = 2;
constexpr int RELU = 3;
constexpr int SOFTRELU = 4;
constexpr int ABS = 5;
constexpr int POWER = 6;
constexpr int CLIPPED_RELU = 7;
constexpr int LEAKY_RELU = 8;
constexpr int ELU = 9;
constexpr int SWISH = 10;

// Each comparison is turned so that a NaN passes through.
__device__ __forceinline__ float activate(int kind, float z, float alpha, float beta, float gamma) {
  switch (kind) {
    case LOGISTIC: return __fdividef(1, 1 + expf(-z));
    case TANH: return beta * tanhf(alpha * z);
    case RELU: return z <= 0 ? 0 : z;
    case SOFTRELU: return fmaxf(z, 0) + log1pf(expf(-fabsf(z)));
    case ABS: return fabsf(z);
    case POWER: return alpha + beta * z <= 0x1p-52f ? 0 : powf(alpha + beta * z, gamma);
    case CLIPPED_RELU: return z <= 0 ? fminf(0, alpha) : z > alpha ? alpha : z;
    case LEAKY_RELU: return z > 0 ? z : alpha * z;
    case ELU: return z > 0 ? z : alpha * expm1f(z);
    case SWISH: return __fdividef(z, 1 + expf(-alpha * z));
    default: return z;
  }
}

// What one pointwise op does to one channel. Tables hold Step[channels][ops].
struct Step {
  float mean;
  float scale;
  float bias;
  float alpha;
  float beta;
  float gamma;
  int kind;
};

// `kind` is the step's own. A caller that knows it at compile time gets only that activation's code.
__device__ __forceinline__ float take_step(const Step* step, int kind, float value) {
  const float z = fmaf(value - __ldg(&step->mean), __ldg(&step->scale), __ldg(&step->bias));
  return activate(kind, z, __ldg(&step->alpha), __ldg(&step->beta), __ldg(&step->gamma));
}

// What becomes of an operator's result before it is stored: its own activation, then a recipe's later ops.
template <int KIND, int... LATER>
struct Ending {
  const Step* steps;
  float alpha, beta, gamma;

  template <class Real>
  __device__ __forceinline__ Real operator()(Real value, i64 channel) const {
    if constexpr (KIND != PASSTHRU) value = activate(KIND, value, alpha, beta, gamma);
    if constexpr (sizeof...(LATER) > 0) {
      const Step* step = steps + channel * sizeof...(LATER);
      ((value = take_step(step++, LATER, value)), ...);
    }
    return value;
  }
};
