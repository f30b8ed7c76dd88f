// The instructions that only Hopper has, wrapped. Its tiles have the swizzle that wgmma reads.

INLINE void store_matrices(u32 to, const u32* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(to), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// Makes this thread's view of shared memory that of wgmma and the bulk copy engine.
INLINE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Barriers.

struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address(this)), "r"(arrivals));
  }

  // One arrival for the warp, which also publishes what its lanes stored.
  INLINE void arrive_warp() {
    __syncwarp();
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0;"
                 " @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                 :: "r"(address(this)), "r"(threadIdx.x & 31) : "memory");
  }

  // One arrival for the thread, when its asynchronous copies so far have landed. They are then in
  // shared memory, where wgmma reads them with no further fence.
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 :: "r"(address(this)) : "memory");
  }

  INLINE void wait(int parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                 "  @!p bra again; }" :: "r"(address(this)), "r"(parity) : "memory");
  }
};

// Two warpgroups that take turns at the tensor cores, so that one's products overlap the other's
// arithmetic. Left alone they fall into step, and both wait for the same unit.
struct Turns {
  static constexpr int FIRST_BARRIER = 8;
  int own;

  INLINE explicit Turns(int warpgroup) : own(warpgroup) {
    if (own == 1) pass();
  }
  INLINE void take() const { sync_threads(FIRST_BARRIER + own, 256); }
  INLINE void pass() const {
    asm volatile("bar.arrive %0, 256;" :: "r"(FIRST_BARRIER + 1 - own) : "memory");
  }
  // Takes the turn that the second warpgroup passed last.
  INLINE void finish() const {
    if (own == 0) take();
  }
};

// A place in a ring of tiles, and the phase of its barriers.
template <int SLOTS>
struct Ring {
  int slot = 0, parity = 0;
  INLINE void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }
};

// Adds BYTES of float16 or float32 in shared memory to global memory.
template <bool HALF, int BYTES>
INLINE void add_bulk(char* to, u32 from) {
  if constexpr (HALF)
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.noftz.f16 [%0], [%1], %2;"
                 :: "l"(to), "r"(from), "n"(BYTES) : "memory");
  else
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                 :: "l"(to), "r"(from), "n"(BYTES) : "memory");
}

INLINE void commit_bulk() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
INLINE void wait_bulk_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Matrix products of a warpgroup: 64 rows, 16 deep.

INLINE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from moving arithmetic on these registers across a fence or a wait.
template <int N>
INLINE void pin(float (&x)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i]) :: "memory");
}

template <int N>
INLINE void pin(u32 (&x)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i]) :: "memory");
}

// The low word of a descriptor. The high word, the same for all tiles, is added in the instruction.
template <int ROWS>
struct Tile {
  u32 base;
  INLINE explicit Tile(u32 at) : base((at >> 4) | (ROWS * 128 >> 4) << 16) {}
  // Step `k` of a product that sums over the tile's columns.
  INLINE u32 columns(int k) const { return base + (((k >> 2) * ROWS * 128 + (k & 3) * 32) >> 4); }
  // Step `k` of a product that sums over the tile's rows; the operand is then transposed.
  INLINE u32 rows(int k) const { return base + k * (16 * 128 >> 4); }
};

#define DESCRIBE(name, low) ".reg .b64 " name "; mov.b64 " name ", {" low ", 0x40000040};"
#define F8(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), \
                    c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define F32(c, d, i) F8(c, d, i), F8(c, d, i + 8), F8(c, d, i + 16), F8(c, d, i + 24)
#define F64(c, d) F32(c, d, 0), F32(c, d, 32)
#define D32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18," \
            "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define D64 D32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46," \
            "%47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." TYPE "." TYPE
#define FROM_REGISTERS_64 "{" DESCRIBE("b", "%36") MMA(64) \
    "{" D32 "}, {%32, %33, %34, %35}, b, %37, 1, 1, %38; }"
#define FROM_REGISTERS_128 "{" DESCRIBE("b", "%68") MMA(128) \
    "{" D64 "}, {%64, %65, %66, %67}, b, %69, 1, 1, %70; }"
#define FROM_TILE_64 "{" DESCRIBE("a", "%32") DESCRIBE("b", "%33") MMA(64) \
    "{" D32 "}, a, b, %34, 1, 1, %35, %35; }"
#define FROM_TILE_128 "{" DESCRIBE("a", "%64") DESCRIBE("b", "%65") MMA(128) \
    "{" D64 "}, a, b, %66, 1, 1, %67, %67; }"

// d = a b, or d += a b with ADD, where a is four registers. ROWS: b comes from Tile::rows.
template <bool ADD, bool ROWS, int N>
INLINE void mma(float (&d)[N], const u32* a, u32 b) {
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "n"((int)ADD), "n"((int)ROWS)
  if constexpr (N == 32 && ADD) asm volatile(FROM_REGISTERS_64 : F32("+f", d, 0) : INPUTS);
  else if constexpr (N == 32) asm volatile(FROM_REGISTERS_64 : F32("=f", d, 0) : INPUTS);
  else if constexpr (ADD) asm volatile(FROM_REGISTERS_128 : F64("+f", d) : INPUTS);
  else asm volatile(FROM_REGISTERS_128 : F64("=f", d) : INPUTS);
#undef INPUTS
}

// The same with both operands in shared memory, and both from Tile::rows or from Tile::columns.
template <bool ADD, bool ROWS, int N>
INLINE void mma(float (&d)[N], u32 a, u32 b) {
#define INPUTS "r"(a), "r"(b), "n"((int)ADD), "n"((int)ROWS)
  if constexpr (N == 32 && ADD) asm volatile(FROM_TILE_64 : F32("+f", d, 0) : INPUTS);
  else if constexpr (N == 32) asm volatile(FROM_TILE_64 : F32("=f", d, 0) : INPUTS);
  else if constexpr (ADD) asm volatile(FROM_TILE_128 : F64("+f", d) : INPUTS);
  else asm volatile(FROM_TILE_128 : F64("=f", d) : INPUTS);
#undef INPUTS
}

// The same as the first for int8, which is 32 deep and sums in int32.
template <bool ADD, int N>
INLINE void mma_int8(u32 (&d)[N], const u32* a, u32 b) {
#define MMA_INT8(n) "wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8"
#define INT8_64 "{" DESCRIBE("b", "%36") MMA_INT8(64) "{" D32 "}, {%32, %33, %34, %35}, b, %37; }"
#define INT8_128 "{" DESCRIBE("b", "%68") MMA_INT8(128) "{" D64 "}, {%64, %65, %66, %67}, b, %69; }"
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "n"((int)ADD)
  if constexpr (N == 32 && ADD) asm volatile(INT8_64 : F32("+r", d, 0) : INPUTS);
  else if constexpr (N == 32) asm volatile(INT8_64 : F32("=r", d, 0) : INPUTS);
  else if constexpr (ADD) asm volatile(INT8_128 : F64("+r", d) : INPUTS);
  else asm volatile(INT8_128 : F64("=r", d) : INPUTS);
#undef INPUTS
}
