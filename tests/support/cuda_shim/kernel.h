// What generated CUDA C needs in order to compile with g++. It checks logic only: inline PTX is replaced here.
// driver.cpp runs the threads of a workgroup as fibers, and switches between them at each barrier.

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

struct __align__(16) uint4 { unsigned x, y, z, w; };
struct Position { unsigned x; };

extern "C" {
extern Position threadIdx, blockIdx;
void __syncthreads();
unsigned long long shim_exchange(unsigned members, unsigned long long bits, int mask);
}

template <class To, class From> static inline To reinterpret(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class T> static inline T __shfl_xor_sync(unsigned members, T value, int mask) {
  return reinterpret<T>(shim_exchange(members, reinterpret<unsigned long long>(value), mask));
}

template <class T> static inline T __ldg(const T* address) { return *address; }

#define __float_as_uint reinterpret<unsigned, float>
#define __float_as_int reinterpret<int, float>
#define __uint_as_float reinterpret<float, unsigned>
#define __int_as_float reinterpret<float, int>
#define __double_as_longlong reinterpret<long long, double>
#define __longlong_as_double reinterpret<double, long long>

static inline float from_half(unsigned bits) { return reinterpret<_Float16>((unsigned short)bits); }
static inline unsigned to_half(float value) { return reinterpret<unsigned short>((_Float16)value); }

static inline int __dp4a(int a, int b, int total) {
  for (int shift = 0; shift < 32; shift += 8) total += (signed char)(a >> shift) * (signed char)(b >> shift);
  return total;
}

#define BOTH_WIDTHS(name)                                                  \
  static inline float name(float x) { return __builtin_##name##f(x); }     \
  static inline double name(double x) { return __builtin_##name(x); }
BOTH_WIDTHS(sqrt)
BOTH_WIDTHS(fabs)
BOTH_WIDTHS(rint)
static inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
