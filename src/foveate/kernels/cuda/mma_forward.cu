// The forward pass in INT8 for Ampere, Ada and Blackwell: mma.sync, cp.async, and 49 KiB a block.
//
// Each of four warps holds 32 queries, and two blocks share a multiprocessor. Both products are in
// INT8, which a GeForce runs at four times the rate of bfloat16. A tile's weights are rounded
// relative to the largest in their own row and tile, and its result is added up in float32.
//
// Neither product is converted to a float. One starts from the bits of BASE, and so ends as the
// float BASE + product. The other is never negative, and is read as a subnormal float.

constexpr int TILE = 64;
constexpr int DEPTH = DIM / 32;    // steps of a product over the channels
constexpr int CHUNKS = DIM / 16;   // of a row of V, as ldmatrix reads it
constexpr float SUBNORMAL_GAIN = 100.f;  // in log2 units, which takes the sums into the normal range
constexpr float HEADROOM = 20.f;
constexpr float NO_LEVEL = -1e30f;  // finite, so that a tile of nothing but padding gives no NaN

struct Outputs {
  Strided out;
  int* tickets;
  const float *key_scales, *value_scales;  // as in int8.py
};

struct alignas(128) Memory {
  char k[2][TILE * 128], v[2][TILE * 128];
  uint4 q[2][DEPTH][128];  // each thread's own operands
  float biases[2][TILE];
  int4 totals;
  int ticket;
  // Registers are too few to hold these.
  Item item;
  Tiles<TILE> tiles;
  Rows sources[2][2];  // K and V, of the selected keys and of the shared ones
};
static_assert(sizeof(Memory) <= SHARED_BYTES);

#define PRODUCT(type)                                                                    \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type "." type ".s32 {%0, %1, %2, %3},"    \
      "{%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"                                \
      : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)                                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1), "r"(c.x), "r"(c.y), "r"(c.z), \
        "r"(c.w))

// a b + c. A lane has two columns of row lane/4 in x and y, and of row lane/4 + 8 in z and w.
template <bool SIGNED>
INLINE uint4 product(uint4 a, u32 b0, u32 b1, uint4 c) {
  uint4 d;
  if constexpr (SIGNED) PRODUCT("s8");
  else PRODUCT("u8");
  return d;
}

// The online softmax of one of a lane's four rows, and that row's part of the output.
struct Row {
  float out[DIM / 4] = {};
  float total = 0.f;
  float scale;   // from a product to a logit in log2 units
  float weight;  // of the present tile's results
};

// Every eighth entry from here names one of a lane's rows.
INLINE const int* own_queries(const Work& work, const Item& item) {
  return item.queries(work) + ((threadIdx.x & 96) | (threadIdx.x >> 2 & 7));
}

// Rounds a warp's queries, and leaves them in shared memory.
INLINE void load_queries(const Work& work, const Item& item, float key_step, Row (&rows)[4],
                         Memory& memory) {
  const int* order = own_queries(work, item);
  UNROLL for (int half = 0; half < 2; ++half) {
    u32 q[DIM / 8];
    UNROLL for (int r = 0; r < 2; ++r) {
      const char* from = item.of(work.q)[max(__ldg(order + 16 * half + 8 * r), 0)];
      uint2 fours[DIM / 16];
      UNROLL for (int i = 0; i < DIM / 16; ++i)
        fours[i] = __ldg((const uint2*)from + 4 * i + (threadIdx.x & 3));
      rows[2 * half + r].scale = round_query(fours, q + r) * key_step * SCALE;
    }
    UNROLL for (int i = 0; i < DEPTH; ++i)
      memory.q[half][i][threadIdx.x] = {q[4 * i], q[4 * i + 1], q[4 * i + 2], q[4 * i + 3]};
  }
}

// s[row][key] becomes BASE + q·k, for a lane's 16 keys.
INLINE void score(float (&s)[4][TILE / 4], const Memory& memory, int stage) {
  const int lane = threadIdx.x & 31;
  const u32 base = __float_as_uint(BASE);
  const u32 keys =
      address(memory.k[stage]) + swizzled<TILE>(lane / 16 * 8 + (lane & 7), lane >> 3 & 1);
  uint4 sums[2][TILE / 8];
  UNROLL for (int i = 0; i < DEPTH; ++i) {
    const uint4 q[2] = {memory.q[0][i][threadIdx.x], memory.q[1][i][threadIdx.x]};
    UNROLL for (int j = 0; j < TILE / 8; j += 2) {
      u32 k[4];
      load_matrices(k, (keys ^ i << 5) + j * 8 * 128);
      UNROLL for (int n = 0; n < 2; ++n)
        UNROLL for (int half = 0; half < 2; ++half) {
          uint4& sum = sums[half][j + n];
          sum = product<true>(q[half], k[2 * n], k[2 * n + 1],
                              i == 0 ? uint4{base, base, base, base} : sum);
        }
    }
  }
  UNROLL for (int half = 0; half < 2; ++half)
    UNROLL for (int j = 0; j < TILE / 8; ++j) {
      const uint4 sum = sums[half][j];
      s[2 * half][2 * j] = __uint_as_float(sum.x), s[2 * half][2 * j + 1] = __uint_as_float(sum.y);
      s[2 * half + 1][2 * j] = __uint_as_float(sum.z);
      s[2 * half + 1][2 * j + 1] = __uint_as_float(sum.w);
    }
}

// From a row's logits, `scale * (s - base)`, to its weights in 0 to 255. Returns their level.
INLINE float round_weights(const float (&s)[TILE / 4], float scale, float base, u32 (&p)[TILE / 16]) {
  float most = NO_LEVEL;
  UNROLL for (int i = 0; i < TILE / 4; ++i) most = fmaxf(most, s[i]);
  // Rounded up, so that no weight passes 255.
  const float offset = __fmul_ru(max_across_row(most), scale);
  UNROLL for (int i = 0; i < TILE / 16; ++i) {
    float weights[4];
    UNROLL for (int j = 0; j < 4; ++j) weights[j] = fast_exp2(fmaf(s[4 * i + j], scale, -offset));
    p[i] = pack_bytes(weights, 255.f);
  }
  return fmaf(-base, scale, offset);
}

// Each row's weights for a tile, and their level. Only BIASED tiles have padding or pooled keys.
template <bool BIASED>
INLINE void weights_of_tile(const Row (&rows)[4], const Memory& memory, int stage,
                            u32 (&p)[4][TILE / 16], float (&levels)[4]) {
  float s[4][TILE / 4];
  score(s, memory, stage);
  UNROLL for (int r = 0; r < 4; ++r) {
    if constexpr (BIASED) {
      UNROLL for (int j = 0; j < TILE / 8; ++j) {
        const float2 bias = ((const float2*)memory.biases[stage])[4 * j + (threadIdx.x & 3)];
        s[r][2 * j] = fmaf(s[r][2 * j] - BASE, rows[r].scale, bias.x);
        s[r][2 * j + 1] = fmaf(s[r][2 * j + 1] - BASE, rows[r].scale, bias.y);
      }
    }
    levels[r] = round_weights(s[r], BIASED ? 1.f : rows[r].scale, BIASED ? 0.f : BASE, p[r]);
  }
}

// Sets each row's weight for a tile of these `levels`. A row's sums are relative to a level that
// rises only in large steps. To save registers, each of the four lanes keeps one row's `own_level`.
INLINE void weigh(Row (&rows)[4], float& own_level, const float (&levels)[4],
                  const u32 (&p)[4][TILE / 16]) {
  const int own = threadIdx.x & 3;
  const float level = own & 2 ? (own & 1 ? levels[3] : levels[2]) : (own & 1 ? levels[1] : levels[0]);
  if (__any_sync(ALL, level - own_level > HEADROOM)) {
    const float own_shrink = fast_exp2(fminf(own_level - level, 0.f));
    own_level = fmaxf(own_level, level);
    UNROLL for (int r = 0; r < 4; ++r) {
      const float shrink = __shfl_sync(ALL, own_shrink, r, 4);
      rows[r].total *= shrink;
      UNROLL for (int i = 0; i < DIM / 4; ++i) rows[r].out[i] *= shrink;
    }
  }
  const float own_weight = fast_exp2(level - own_level + SUBNORMAL_GAIN);
  UNROLL for (int r = 0; r < 4; ++r) {
    rows[r].weight = __shfl_sync(ALL, own_weight, r, 4);
    u32 sum = 0;
    UNROLL for (int i = 0; i < TILE / 16; ++i) sum = __dp4a(p[r][i], 0x01010101u, sum);
    rows[r].total = fmaf(__uint_as_float(sum), rows[r].weight, rows[r].total);
  }
}

// Adds the weights times V. ldmatrix transposes pairs of channels, and prmt then parts the pairs,
// which leaves the keys in the order in which a lane holds its weights.
INLINE void mix(Row (&rows)[4], const u32 (&p)[4][TILE / 16], const Memory& memory, int stage) {
  const u32 values = address(memory.v[stage]) + swizzled<TILE>(threadIdx.x & 31, 0);
  UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    __syncwarp();  // keeps the assembler from loading so far ahead that it runs out of registers
    uint4 sums[2][2] = {};
    UNROLL for (int i = 0; i < TILE / 32; ++i) {
      u32 v[4];
      load_transposed_matrices(v, (values ^ chunk << 4) + i * 32 * 128);
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        const u32 bytes = odd ? 0x7531 : 0x6420;
        const u32 b0 = __byte_perm(v[0], v[1], bytes), b1 = __byte_perm(v[2], v[3], bytes);
        UNROLL for (int half = 0; half < 2; ++half) {
          const u32 *upper = p[2 * half] + 2 * i, *lower = p[2 * half + 1] + 2 * i;
          const uint4 a = {upper[0], lower[0], upper[1], lower[1]};
          sums[half][odd] = product<false>(a, b0, b1, sums[half][odd]);
        }
      }
    }
    UNROLL for (int r = 0; r < 4; ++r)
      UNROLL for (int channel = 0; channel < 4; ++channel) {
        const uint4 sum = sums[r / 2][channel % 2];
        const u32 bits = r % 2 ? (channel / 2 ? sum.w : sum.z) : (channel / 2 ? sum.y : sum.x);
        float& out = rows[r].out[4 * chunk + channel];
        out = fmaf(__uint_as_float(bits), rows[r].weight, out);
      }
  }
}

INLINE void store(const Work& work, const Outputs& outputs, const Item& item, Row (&rows)[4]) {
  const int* order = own_queries(work, item);
  const float* values = outputs.value_scales + item.lane * 2 * DIM;
  const Rows to = item.of(outputs.out);
  float inverses[4];
  int places[4];
  UNROLL for (int r = 0; r < 4; ++r) {
    const float total = sum_across_row(rows[r].total);
    inverses[r] = total == 0.f ? 0.f : __fdividef(1.f, total), places[r] = __ldg(order + 8 * r);
  }
  UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    __syncwarp();  // as in `mix`
    const int four = 4 * chunk + (threadIdx.x & 3);
    const float4 least = __ldg((const float4*)values + four);
    const float4 step = __ldg((const float4*)(values + DIM) + four);
    UNROLL for (int r = 0; r < 4; ++r) {
      auto value = [&](int channel, float step, float least) {
        return inverses[r] == 0.f ? 0.f : fmaf(rows[r].out[4 * chunk + channel] * inverses[r], step, least);
      };
      const uint2 packed = {pack(value(0, step.x, least.x), value(1, step.y, least.y)),
                            pack(value(2, step.z, least.z), value(3, step.w, least.w))};
      if (places[r] >= 0) __stcs((uint2*)to[places[r]] + four, packed);
    }
  }
}

INLINE void attend_item(const Work& work, const Outputs& outputs, Memory& memory) {
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5, slot = 16 * warp + (lane & 15);
  const Item& item = memory.item;
  const Tiles<TILE>& tiles = memory.tiles;
  Stream<TILE, 0, false> stream(work, item, tiles, blockIdx.x, &memory.totals.x, slot);
  auto gather = [&](int tile) {
    const Key key = stream.key(tile);
    const Gather<TILE> rows(key.row);
    const Rows* sources = memory.sources[tile >= tiles.selected];
    memory.biases[tile & 1][slot] = key.bias * SCALE;
    rows.copy<DIM>(address(memory.k[tile & 1]), sources[0]);
    rows.copy<DIM>(address(memory.v[tile & 1]), sources[1]);
    stream.advance(tile + 2);
  };

  gather(0);
  Row rows[4];
  float own_level = NO_LEVEL;
  load_queries(work, item, key_step(outputs.key_scales, item.lane), rows, memory);
  for (int tile = 0; tile < tiles.all; ++tile) {
    wait_copies();
    __syncthreads();
    if (tile + 1 < tiles.all) gather(tile + 1);
    float levels[4];
    u32 p[4][TILE / 16];
    if (tiles.biased(tile)) weights_of_tile<true>(rows, memory, tile & 1, p, levels);
    else weights_of_tile<false>(rows, memory, tile & 1, p, levels);
    weigh(rows, own_level, levels, p);
    mix(rows, p, memory, tile & 1);
  }
  store(work, outputs, item, rows);
}

INLINE void describe(const Work& work, int ticket, Memory& memory) {
  memory.ticket = ticket;
  if (ticket >= (int)work.items) return;
  const Item item(work, (int)__ldg(work.schedule + ticket));
  memory.item = item, memory.tiles = Tiles<TILE>(work, __ldg(work.counts + item.index));
  memory.sources[0][0] = item.of(work.k), memory.sources[0][1] = item.of(work.v);
  memory.sources[1][0] = item.of(work.shared_k), memory.sources[1][1] = item.of(work.shared_v);
}

extern "C" __global__ void __launch_bounds__(128, 2)
foveate_mma_forward(const __grid_constant__ Work work, const __grid_constant__ Outputs outputs) {
  extern __shared__ __align__(128) char raw[];
  Memory& memory = *(Memory*)raw;
  if (threadIdx.x == 0) describe(work, blockIdx.x, memory);
  __syncthreads();
  while (memory.ticket < (int)work.items) {
    attend_item(work, outputs, memory);
    __syncthreads();
    if (threadIdx.x == 0) describe(work, gridDim.x + atomicAdd(outputs.tickets, 1), memory);
    __syncthreads();
  }
}
