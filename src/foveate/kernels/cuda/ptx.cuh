// Instructions of every GPU from Ampere on, wrapped. The compiler is given DIM (64 or 128; for
// marking, 32 too), and BF16 and INT8 (0 or 1).
//
// A tile in shared memory is a row of panels, each 128 bytes wide and swizzled. In an accumulator,
// value 4j + 2r + c of a lane is row lane/4 + 8r of its warp's 16, and column 8j + 2(lane%4) + c.

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ALL 0xffffffffu
#define INF __int_as_float(0x7f800000)

#if BF16
#define TYPE "bf16"
#else
#define TYPE "f16"
#endif

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two values in the inputs' type, the first in the low half.
INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." TYPE "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

INLINE float2 unpack(u32 pair) {
  float2 x;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "  cvt.f32." TYPE " %0, low; cvt.f32." TYPE " %1, high; }" : "=f"(x.x), "=f"(x.y) : "r"(pair));
  return x;
}

INLINE u32 pack_half(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// Four lanes hold one row of an accumulator.

INLINE float max_across_row(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL, x, 2));
}

INLINE float sum_across_row(float x) {
  x += __shfl_xor_sync(ALL, x, 1);
  return x + __shfl_xor_sync(ALL, x, 2);
}

// INT8.

constexpr float BASE = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in a float's low bits

// The nearest integers to four values times `factor`, as bytes.
INLINE u32 pack_bytes(const float (&x)[4], float factor) {
  u32 bits[4];
  UNROLL for (int i = 0; i < 4; ++i) bits[i] = __float_as_uint(fmaf(x[i], factor, BASE));
  return __byte_perm(__byte_perm(bits[0], bits[1], 0x40), __byte_perm(bits[2], bits[3], 0x40), 0x5410);
}

// Rounds a lane's part of a query, four channels of every 16, into every other register of a
// product's operand. Returns the value of one step.
INLINE float round_query(const uint2 (&fours)[DIM / 16], u32* q) {
  float x[DIM / 16][4], most = 1e-8f;
  UNROLL for (int i = 0; i < DIM / 16; ++i) {
    const float2 low = unpack(fours[i].x), high = unpack(fours[i].y);
    x[i][0] = low.x, x[i][1] = low.y, x[i][2] = high.x, x[i][3] = high.y;
    UNROLL for (int j = 0; j < 4; ++j) most = fmaxf(most, fabsf(x[i][j]));
  }
  most = max_across_row(most);
  UNROLL for (int i = 0; i < DIM / 16; ++i) q[2 * i] = pack_bytes(x[i], __fdividef(127.f, most));
  return most * (1.f / 127);
}

// Shared memory.

INLINE u32 address(const void* p) { return (u32)__cvta_generic_to_shared(p); }

// Where 16-byte chunk `chunk` of row `row` lies in a tile of ROWS rows.
template <int ROWS>
INLINE u32 swizzled(int row, int chunk) {
  return (chunk >> 3) * (ROWS * 128) + row * 128 + (((chunk ^ row) & 7) << 4);
}

INLINE void load_matrices(u32* r, u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(from) : "memory");
}

INLINE void load_transposed_matrices(u32* r, u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(from) : "memory");
}

INLINE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

// Asynchronous copies.

INLINE void copy16(u32 to, const char* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(to), "l"(from) : "memory");
}

INLINE void wait_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
