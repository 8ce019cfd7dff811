// Shared by all kernels. Each kernel takes one struct, which a ctypes class in edgedet.cuda mirrors.

typedef unsigned long long u64;

constexpr unsigned ALL_LANES = 0xffffffffu;

#ifdef __CUDACC_RTC__
__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

// Contiguous float16 or float32 values. All arithmetic on them is float32.
struct Tensor {
  void* data;
  int half;

  __device__ float operator[](u64 i) const {
    return half ? half_to_float(((const unsigned short*)data)[i]) : ((const float*)data)[i];
  }

  __device__ void store(u64 i, float value) const {
    if (half) ((unsigned short*)data)[i] = float_to_half(value);
    else ((float*)data)[i] = value;
  }
};

__device__ inline bool is_finite(float value) { return fabsf(value) <= 3.4e38f; }

__device__ inline float clamp(float value, float low, float high) {
  return fminf(fmaxf(value, low), high);
}
