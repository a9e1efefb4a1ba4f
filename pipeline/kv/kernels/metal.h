// The words in which the shared kernel sources speak to Metal. MLX's own header comes before this one.

#define FN inline __attribute__((always_inline))
#define DEVICE device
#define SHARED threadgroup
#define THREAD thread
#define CONSTANT constant
#define DECLARE_SHARED threadgroup
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")

FN void sync_block() { threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup); }
template <typename X> FN X from_lane(X x, int lane) { return simd_shuffle(x, ushort(lane)); }
template <typename X> FN X from_partner(X x, int bit) { return simd_shuffle_xor(x, ushort(bit)); }
FN uint vote(bool yes, int lane) { return simd_sum(uint(yes) << lane); }
FN float as_float(uint bits) { return as_type<float>(bits); }
FN uint as_bits(float x) { return as_type<uint>(x); }
FN float power_of_two(float x) { return metal::fast::exp2(max(x, -160.f)); }
