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
extern long long shim_fault, shim_error;
// Waits for the warp, which must have this many lanes. Returns what each lane offered, OFFER words apart.
const unsigned* shim_offer(const void* words, unsigned bytes, unsigned lanes);
}
constexpr unsigned OFFER = 8;
enum { WRONG_SHUFFLE = 1, WRONG_DOT, WRONG_MMA, WRONG_LDMATRIX };  // what a test may set shim_fault to

template <class To, class From> static inline To reinterpret(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class T> static inline T __shfl_xor_sync(unsigned members, T value, int mask) {
  unsigned partner = threadIdx.x % 32 ^ (shim_fault == WRONG_SHUFFLE && mask == 2 ? 1 : mask);
  if (partner >= 32 || !(members >> partner & 1)) shim_error = 719;
  __builtin_memcpy(&value, shim_offer(&value, sizeof value, partner + 1) + partner % 32 * OFFER, sizeof value);
  return value;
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
  return total + (shim_fault == WRONG_DOT ? a & 0x700 : 0);
}

#include "matrices.h"

#define BOTH_WIDTHS(name)                                                  \
  static inline float name(float x) { return __builtin_##name##f(x); }     \
  static inline double name(double x) { return __builtin_##name(x); }
BOTH_WIDTHS(sqrt)
BOTH_WIDTHS(fabs)
BOTH_WIDTHS(rint)
static inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
