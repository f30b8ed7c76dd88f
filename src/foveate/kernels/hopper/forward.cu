// The forward pass. One block a multiprocessor takes items from the schedule until none is left.
//
// One warpgroup gathers Q, K, V, K, V, ... into a ring of tiles. Two others hold 64 queries each
// and take turns at the tensor cores, so that the softmax of one hides behind the products of the
// other.

constexpr int TILE = 128;
constexpr int SLOTS = NSLOTS;

struct Outputs {
  Strided out, lse, peak;
  int* tickets;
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

enum { GATHERERS = 1, TURN = 2 };  // named barriers; TURN + 1 is the second warpgroup's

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
    const int row = __ldg(work.query_order + item.group * GROUP + thread);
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
      fill(gather, k);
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

// The online softmax of a lane's two rows. `total` is the lane's share of the sum.
struct Softmax {
  // A finite start keeps a tile of nothing but padding from giving NaN.
  float peak[2] = {-1e30f, -1e30f}, total[2] = {0.f, 0.f}, shrink[2];

  // Turns products into weights, in place.
  INLINE void absorb(float (&s)[TILE / 2]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      float even = s[2 * r], odd = s[2 * r + 1];
      UNROLL for (int j = 1; j < TILE / 8; ++j)
        even = fmaxf(even, s[4 * j + 2 * r]), odd = fmaxf(odd, s[4 * j + 2 * r + 1]);
      float most = fmaxf(even, odd);
      most = fmaxf(most, __shfl_xor_sync(ALL, most, 1));
      most = fmaxf(most, __shfl_xor_sync(ALL, most, 2));
      most = fmaxf(peak[r], most * SCALE);
      shrink[r] = fast_exp2(peak[r] - most), peak[r] = most;
      total[r] *= shrink[r];
    }
    UNROLL for (int i = 0; i < TILE / 2; ++i) {
      s[i] = fast_exp2(fmaf(s[i], SCALE, -peak[i >> 1 & 1]));
      total[i >> 1 & 1] += s[i];
    }
  }
};

INLINE void attend_items(const Work& work, const Outputs& outputs, Memory& memory, int half) {
  const int lane = threadIdx.x & 31, first_row = (threadIdx.x >> 5) * 16;
  Ring<SLOTS> ring;
  auto take = [&] {
    int slot = ring.slot;
    memory.full[slot].wait(ring.parity);
    ring.advance();
    return slot;
  };
  if (half == 1) arrive_threads(TURN, 256);

  while (true) {
    int slot = take();
    const int2 header = memory.items[slot];
    if (header.x < 0) break;
    const Tiles<TILE> tiles(work, __shfl_sync(ALL, header.y, 0));
    int rows[2];
    UNROLL for (int r = 0; r < 2; ++r)
      rows[r] = __float_as_int(memory.notes[slot][first_row + lane / 4 + 8 * r]);
    u32 q[DIM / 4], p[TILE / 4];
    UNROLL for (int k = 0; k < DIM / 16; ++k)
      load_matrices(q + 4 * k, address(memory.tiles[slot]) +
                                   swizzled<TILE>(first_row + (lane & 15), 2 * k + (lane >> 4)));
    memory.empty[slot].arrive_warp();

    float s[TILE / 2], out[DIM / 2] = {};
    Softmax softmax;
    auto score = [&](int slot) {
      Tile<TILE> k(address(memory.tiles[slot]));
      mma_fence();
      mma<false, false>(s, q, k.columns(0));
      UNROLL for (int i = 1; i < DIM / 16; ++i) mma<true, false>(s, q + 4 * i, k.columns(i));
      mma_commit();
    };
    auto weigh = [&](int slot, int tile) {
      pin(s);
      if (tiles.biased(tile)) {
        UNROLL for (int j = 0; j < TILE / 8; ++j) {
          float2 bias = ((const float2*)memory.notes[slot])[4 * j + (lane & 3)];
          s[4 * j] += bias.x, s[4 * j + 1] += bias.y, s[4 * j + 2] += bias.x, s[4 * j + 3] += bias.y;
        }
      }
      memory.empty[slot].arrive_warp();
      softmax.absorb(s);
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
    FENCE;
    score(slot);
    mma_wait<0>();
    weigh(slot, 0);
    round_weights();
#if EARLY
    slot = take();
#endif
    for (int tile = 1; tile < tiles.all; ++tile) {
#if EARLY
      const int v_slot = slot, k_slot = take();
#else
      const int v_slot = take(), k_slot = take();
#endif
      FENCE;
#if PINGPONG
      sync_threads(TURN + half, 256);
#endif
      score(k_slot);
      mix(v_slot);
#if PINGPONG
      arrive_threads(TURN + 1 - half, 256);
#endif
      mma_wait<1>();
      weigh(k_slot, tile);
      pin(s);
#if EARLY
      slot = take();
#endif
      mma_wait<0>();
      pin(out), pin(p);
      memory.empty[v_slot].arrive_warp();
#if SKIP
      if (__any_sync(ALL, softmax.shrink[0] != 1.f || softmax.shrink[1] != 1.f))
#endif
      {
        UNROLL for (int i = 0; i < DIM / 2; ++i) out[i] *= softmax.shrink[i >> 1 & 1];
      }
      round_weights();
    }
#if !EARLY
    slot = take();
#endif
    FENCE;
    mix(slot);

    const Item item(work, header.x);
    float inverse[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      float total = softmax.total[r];
      total += __shfl_xor_sync(ALL, total, 1);
      total += __shfl_xor_sync(ALL, total, 2);
      softmax.total[r] = total, inverse[r] = total == 0.f ? 0.f : __fdividef(1.f, total);
    }
    mma_wait<0>();
    pin(out), pin(p);
    memory.empty[slot].arrive_warp();
    store_rows(item.of(outputs.out), rows, inverse, out);
    UNROLL for (int r = 0; r < 2; ++r) {
      if (rows[r] < 0 || (lane & 3) != 0) continue;
      float peak = softmax.total[r] == 0.f ? -INF : softmax.peak[r];
      *(float*)item.of(outputs.peak)[rows[r]] = peak * LN2;
      *(float*)item.of(outputs.lse)[rows[r]] = (peak + __log2f(softmax.total[r])) * LN2;
    }
  }
}

extern "C" __global__ void __launch_bounds__(384, 1)
foveate_forward(const __grid_constant__ Work work, const __grid_constant__ Outputs outputs) {
  extern __shared__ __align__(1024) char raw[];
  Memory& memory = *(Memory*)raw;
  if (threadIdx.x < SLOTS) memory.full[threadIdx.x].init(128 + 4), memory.empty[threadIdx.x].init(8);
  __syncthreads();
  const int warpgroup = __shfl_sync(ALL, threadIdx.x >> 7, 0);
  if (warpgroup == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    gather_items(work, outputs.tickets, memory);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    attend_items(work, outputs, memory, warpgroup);
  }
}
