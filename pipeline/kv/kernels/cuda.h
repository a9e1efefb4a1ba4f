// The words in which the shared kernel sources speak to CUDA.

#define FN __device__ __forceinline__
#define DEVICE
#define SHARED
#define THREAD
#define CONSTANT __device__ const
#define DECLARE_SHARED __shared__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned char uchar;
typedef __nv_bfloat16 bfloat16_t;
typedef __half float16_t;

FN void sync_block() { __syncthreads(); }
template <typename X> FN X from_lane(X x, int lane) { return __shfl_sync(~0u, x, lane); }
template <typename X> FN X from_partner(X x, int bit) { return __shfl_xor_sync(~0u, x, bit); }
FN uint vote(bool yes, int) { return __ballot_sync(~0u, yes); }
FN float as_float(uint bits) { return __uint_as_float(bits); }
FN uint as_bits(float x) { return __float_as_uint(x); }

FN float power_of_two(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Whether this warp is the last of `count` to call, in which case it sees what they all wrote. Leaves zero behind.
FN bool arrives_last(uint* arrivals, int count, int lane) {
  __threadfence();
  __syncwarp();
  const uint earlier = from_lane(lane == 0 ? atomicInc(arrivals, count - 1) : 0, 0);
  __threadfence();
  return earlier == count - 1;
}
