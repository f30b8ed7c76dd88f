// The forward pass. One block a multiprocessor takes items from the schedule until none is left.
//
// One warpgroup gathers Q, K, V, K, V, ... into a ring of tiles. Two others hold 64 queries each
// in registers, and make one tile's weights while the tensor cores apply the previous tile's.
// With INT8 the keys come in eight bits, and the queries are rounded to them here.

constexpr int TILE = 128;
constexpr int SLOTS = 6;

struct Outputs {
  Strided out, lse, peak;
  int* tickets;
  const float* key_scales;  // with INT8, as in int8.py
};

struct alignas(1024) Memory {
  char tiles[SLOTS][TILE * DIM * 2];
  float notes[SLOTS][TILE];  // with K, each key's bias; with Q, each query's row, as bits
  int2 items[SLOTS];         // with Q, the item (-1 ends the work) and its count of keys
  Barrier full[SLOTS], empty[SLOTS];
  int ticket[2];
  int4 totals;
};
static_assert(sizeof(Memory) <= SHARED_BYTES);

constexpr int GATHERERS = 1;  // a named barrier

INLINE void gather_items(const Work& work, int* tickets, Memory& memory) {
  const int thread = threadIdx.x & 127;
  Ring<SLOTS> ring;
  auto claim = [&] { memory.empty[ring.slot].wait(ring.parity ^ 1); };
  auto publish = [&] {
    memory.full[ring.slot].arrive_after_copies();
    memory.full[ring.slot].arrive_warp();
    ring.advance();
  };
  auto fill = [&](const Gather<TILE>& gather, Rows from) {
    gather.copy(address(memory.tiles[ring.slot]), from);
    publish();
  };

  for (int ticket = blockIdx.x, turn = 0; ticket < (int)work.items; turn ^= 1) {
    Item item(work, (int)__ldg(work.schedule + ticket));
    if (thread == 0) memory.ticket[turn] = gridDim.x + atomicAdd(tickets, 1);
    Tiles<TILE> tiles(work, __ldg(work.counts + item.index));
    const int row = __ldg(item.queries(work) + thread);
    Stream<TILE, GATHERERS> stream(work, item, tiles, blockIdx.x, &memory.totals.x, thread);
    claim();
    memory.notes[ring.slot][thread] = __int_as_float(row);
    if (thread == 0) memory.items[ring.slot] = make_int2(item.index, tiles.count);
    fill(Gather<TILE>(row), item.of(work.q));

    Rows k = item.of(work.k), v = item.of(work.v);
    for (int tile = 0; tile < tiles.all; ++tile) {
      if (tile == tiles.selected) k = item.of(work.shared_k), v = item.of(work.shared_v);
      const Key key = stream.key(tile);
      const Gather<TILE> gather(key.row);
      claim();
      memory.notes[ring.slot][thread] = key.bias;
      gather.copy<INT8 ? DIM : 2 * DIM>(address(memory.tiles[ring.slot]), k);
      publish();
      claim();
      fill(gather, v);
      stream.advance(tile + 2);
    }
    sync_threads(GATHERERS, 128);
    ticket = memory.ticket[turn];
  }
  claim();
  if (thread == 0) memory.items[ring.slot] = make_int2(-1, 0);
  publish();
  wait_copies();
}

// The online softmax of a lane's two rows.
//
// Weights are taken relative to a level that is raised only when a logit passes it by HEADROOM.
// Most tiles then need no maximum across lanes and no rescaling of the output.
struct Softmax {
  static constexpr float HEADROOM = 8.f;
  // A finite start keeps a tile of nothing but padding from giving NaN.
  float level[2] = {-1e30f, -1e30f};
  float total[2] = {0.f, 0.f};  // the lane's share of the sum
  int excess[2] = {0, 0};       // the bits of its largest logit above the level
  float shrink[2];
  float scale[2] = {SCALE, SCALE};  // from a product to a logit in log2 units

  // Sets the level from a tile, for rows that have had no key yet.
  INLINE void begin(const float (&s)[TILE / 2]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      float most = -INF;
      UNROLL for (int j = 0; j < TILE / 8; ++j)
        most = fmaxf(most, fmaxf(s[4 * j + 2 * r], s[4 * j + 2 * r + 1]));
      most = max_across_row(most) * scale[r];
      if (level[r] == -1e30f) level[r] = fmaxf(most, -1e30f);
    }
  }

  // Turns products into weights, in place. If it returns true, the output must shrink.
  INLINE bool absorb(float (&s)[TILE / 2]) {
    UNROLL for (int i = 0; i < TILE / 2; ++i)
      s[i] = fmaf(s[i], scale[i >> 1 & 1], -level[i >> 1 & 1]);
    // Positive floats order as integers do, and integers have a maximum of three.
    UNROLL for (int i = 0; i < TILE / 4; ++i)
      excess[i & 1] =
          __vimax3_s32(excess[i & 1], __float_as_int(s[2 * i]), __float_as_int(s[2 * i + 1]));
    const bool raise = __any_sync(ALL, max(excess[0], excess[1]) > __float_as_int(HEADROOM));
    if (raise) {
      float rise[2];
      UNROLL for (int r = 0; r < 2; ++r) {
        rise[r] = max_across_row(__int_as_float(excess[r]));
        shrink[r] = fast_exp2(-rise[r]);
        level[r] += rise[r], total[r] *= shrink[r], excess[r] = 0;
      }
      UNROLL for (int i = 0; i < TILE / 2; ++i) s[i] -= rise[i >> 1 & 1];
    }
    UNROLL for (int i = 0; i < TILE / 2; ++i) {
      s[i] = fast_exp2(s[i]);
      total[i >> 1 & 1] += s[i];
    }
    return raise;
  }
};

// One of a lane's rows of `tile` in int8, as its part of a product's operand. Returns a step's value.
INLINE float round_query(const char* tile, int row, u32* q) {
  const int quarter = threadIdx.x & 3;
  uint2 fours[DIM / 16];
  UNROLL for (int i = 0; i < DIM / 16; ++i)
    fours[i] = *(const uint2*)(tile + swizzled<TILE>(row, 2 * i + quarter / 2) + quarter % 2 * 8);
  return round_query(fours, q);
}

INLINE void attend_items(const Work& work, const Outputs& outputs, Memory& memory) {
  const int lane = threadIdx.x & 31, first_row = (threadIdx.x >> 5) * 16;
  Ring<SLOTS> ring;
  auto take = [&] {
    int slot = ring.slot;
    memory.full[slot].wait(ring.parity);
    ring.advance();
    return slot;
  };

  while (true) {
    int slot = take();
    const int2 header = memory.items[slot];
    if (header.x < 0) break;
    const Tiles<TILE> tiles(work, __shfl_sync(ALL, header.y, 0));
    int rows[2];
    UNROLL for (int r = 0; r < 2; ++r)
      rows[r] = __float_as_int(memory.notes[slot][first_row + lane / 4 + 8 * r]);
    u32 q[INT8 ? DIM / 8 : DIM / 4], p[TILE / 4];
    Softmax softmax;
    if constexpr (INT8) {
      const float step = key_step(outputs.key_scales, header.x / (int)work.groups) * SCALE;
      UNROLL for (int r = 0; r < 2; ++r)
        softmax.scale[r] = round_query(memory.tiles[slot], first_row + lane / 4 + 8 * r, q + r) * step;
    } else {
      UNROLL for (int k = 0; k < DIM / 16; ++k)
        load_matrices(q + 4 * k, address(memory.tiles[slot]) +
                                     swizzled<TILE>(first_row + (lane & 15), 2 * k + (lane >> 4)));
    }
    memory.empty[slot].arrive_warp();

    float s[TILE / 2], out[DIM / 2] = {};
    u32 whole[TILE / 2];  // the products of int8
    auto score = [&](int slot) {
      Tile<TILE> k(address(memory.tiles[slot]));
      mma_fence();
      if constexpr (INT8) {
        mma_int8<false>(whole, q, k.columns(0));
        UNROLL for (int i = 1; i < DIM / 32; ++i) mma_int8<true>(whole, q + 4 * i, k.columns(i));
      } else {
        mma<false, false>(s, q, k.columns(0));
        UNROLL for (int i = 1; i < DIM / 16; ++i) mma<true, false>(s, q + 4 * i, k.columns(i));
      }
      mma_commit();
    };
    auto weigh = [&](int slot, int tile) {
      if constexpr (INT8) {
        pin(whole);
        UNROLL for (int i = 0; i < TILE / 2; ++i) s[i] = (int)whole[i];
      } else {
        pin(s);
      }
      if (tiles.biased(tile)) {
        float unit[2];
        UNROLL for (int r = 0; r < 2; ++r) unit[r] = INT8 ? __fdividef(SCALE, softmax.scale[r]) : 1.f;
        UNROLL for (int j = 0; j < TILE / 8; ++j) {
          float2 bias = ((const float2*)memory.notes[slot])[4 * j + (lane & 3)];
          UNROLL for (int r = 0; r < 2; ++r)
            s[4 * j + 2 * r] += bias.x * unit[r], s[4 * j + 2 * r + 1] += bias.y * unit[r];
        }
      }
      memory.empty[slot].arrive_warp();
      if (tile == 0 || tiles.count == 0) softmax.begin(s);
      return softmax.absorb(s);
    };
    auto round_weights = [&] {
      UNROLL for (int i = 0; i < TILE / 4; ++i) p[i] = pack(s[2 * i], s[2 * i + 1]);
      pin(p), pin(out);
    };
    auto mix = [&](int slot) {
      Tile<TILE> v(address(memory.tiles[slot]));
      mma_fence();
      UNROLL for (int i = 0; i < TILE / 16; ++i) mma<true, true>(out, p + 4 * i, v.rows(i));
      mma_commit();
    };

    slot = take();
    score(slot);
    mma_wait<0>();
    weigh(slot, 0);
    round_weights();
    slot = take();
    for (int tile = 1; tile < tiles.all; ++tile) {
      const int v_slot = slot, k_slot = take();
      score(k_slot);
      mix(v_slot);
      mma_wait<1>();
      const bool raised = weigh(k_slot, tile);
      pin(s);
      // This wait's loop also keeps the assembler from moving the next one above the softmax.
      slot = take();
      mma_wait<0>();
      pin(out), pin(p);
      memory.empty[v_slot].arrive_warp();
      if (raised) {
        UNROLL for (int i = 0; i < DIM / 2; ++i) out[i] *= softmax.shrink[i >> 1 & 1];
      }
      round_weights();
    }
    mix(slot);

    const Item item(work, header.x);
    float inverse[2], peak[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const float total = sum_across_row(softmax.total[r]);
      peak[r] = softmax.level[r] + max_across_row(__int_as_float(softmax.excess[r]));
      softmax.total[r] = total, inverse[r] = total == 0.f ? 0.f : __fdividef(1.f, total);
    }
    mma_wait<0>();
    pin(out), pin(p);
    memory.empty[slot].arrive_warp();
    store_rows(item.of(outputs.out), rows, inverse, out);
    UNROLL for (int r = 0; r < 2; ++r) {
      if (rows[r] < 0 || (lane & 3) != 0) continue;
      *(float*)item.of(outputs.peak)[rows[r]] = softmax.total[r] == 0.f ? -INF : peak[r] * LN2;
      *(float*)item.of(outputs.lse)[rows[r]] = (softmax.level[r] + __log2f(softmax.total[r])) * LN2;
    }
  }
}

extern "C" __global__ void __launch_bounds__(384, 1)
foveate_hopper_forward(const __grid_constant__ Work work, const __grid_constant__ Outputs outputs) {
  extern __shared__ __align__(1024) char raw[];
  Memory& memory = *(Memory*)raw;
  if (threadIdx.x < SLOTS)
    memory.full[threadIdx.x].init(128 + 4), memory.empty[threadIdx.x].init(8);
  __syncthreads();
  const int warpgroup = __shfl_sync(ALL, threadIdx.x >> 7, 0);
  if (warpgroup == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    gather_items(work, outputs.tickets, memory);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    attend_items(work, outputs, memory);
  }
}
