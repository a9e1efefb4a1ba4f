// The instructions of Ampere and later that the fast kernels are built on. Lane 4g + t of a warp holds, of a
// product's 16 x 8 result, columns 2t and 2t + 1 of row g (c[0], c[1]) and of row g + 8 (c[2], c[3]).

#define MMA(shape, kind, c, a, b0, b1)                                                                    \
  asm("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+" kind(c[0]), "+" kind(c[1]), "+" kind(c[2]), "+" kind(c[3])                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

FN void multiply(float (&c)[4], const uint (&a)[4], uint b0, uint b1) {
  MMA("m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE ".f32", "f", c, a, b0, b1);
}

FN void multiply_signed(int (&c)[4], const uint (&a)[4], uint b0, uint b1) {
  MMA("m16n8k32.row.col.s32.s8.s8.s32", "r", c, a, b0, b1);
}

FN void multiply_unsigned(int (&c)[4], const uint (&a)[4], uint b0, uint b1) {
  MMA("m16n8k32.row.col.s32.s8.u8.s32", "r", c, a, b0, b1);
}

// Byte i of the result is byte (field i of `selector`) of high:low. A field's top bit gives that byte's sign instead.
FN uint permute(uint low, uint high, uint selector) {
  uint bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

FN uint pair(float low, float high) {
  uint both;
  asm("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

FN void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Start a copy of 16 bytes to shared memory, or of zeros if not `wanted`.
FN void start_copy(void* to, const void* from, bool wanted) {
  const uint address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}

FN void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 matrices from shared memory. Lane 8m + r names row r of matrix m.
#define LOAD_MATRICES(how, x, row)                                                       \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                          \
               : "r"(uint(__cvta_generic_to_shared(row)))                                \
               : "memory")

FN void load_matrices(uint (&x)[4], const T* row) { LOAD_MATRICES("", x, row); }
FN void load_transposed(uint (&x)[4], const T* row) { LOAD_MATRICES(".trans", x, row); }
