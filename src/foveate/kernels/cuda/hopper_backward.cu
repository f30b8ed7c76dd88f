// The backward pass. A block holds one item's Q and dO, and streams its keys in tiles of 64.
//
// Two warpgroups take the tiles in turn. Each makes a tile's weights, dS, dV and dK, and adds
// dK and dV to their sums with one bulk reduction a key. The third gathers the tiles and keeps dQ,
// from the dS that the others leave where V was.

constexpr int TILE = 64;
constexpr int STAGES = 3;
constexpr bool HALF_SUMS = BF16;           // see sums.py
constexpr int STAGED_ROW = DIM * 4;        // dK and dV in float16, or one of them in float32
constexpr int SUM_ROW = HALF_SUMS ? STAGED_ROW : 2 * STAGED_ROW;
constexpr int SKEW = HALF_SUMS ? 16 : 32;  // puts the eight rows of a store in different banks
constexpr int STAGED_BAND = 2 * TILE / 8 * STAGED_ROW + SKEW;

struct Gradients {
  Strided d_out, dq;
  const float *terms, *exponents;
  char *key_sums, *shared_sums;
  int* locks;  // one for each of the work's lists
  i64 lists, tokens, key_copies, shared_copies;
};

struct alignas(1024) Memory {
  char q[GROUP * DIM * 2], d_out[GROUP * DIM * 2];
  struct {
    char k[TILE * DIM * 2], v_then_ds[TILE * GROUP * 2];
  } stages[STAGES];
  char staged[8 * STAGED_BAND];  // row r of the two warpgroups' 128 is row r/8 of band r%8
  float4 offsets[GROUP / 4], deltas[GROUP / 4];  // in the order in which lanes read them
  Key keys[STAGES][TILE];
  // A warpgroup sees every other use of a stage, which one bit of phase cannot tell apart.
  Barrier full[2 * STAGES], ds_ready[STAGES];
  int list;
  int4 totals;
};
static_assert(sizeof(Memory) <= SHARED_BYTES);

enum { QUERIES_READY = 1, WARPGROUP = 2 };  // named barriers; one WARPGROUP each

INLINE void gather_and_keep_dq(const Work& work, const Gradients& gradients, const Item& item,
                               const Tiles<TILE>& tiles, Memory& memory) {
  const int lane = threadIdx.x & 31, first_row = (threadIdx.x >> 5 & 3) * 16;
  const int slot = first_row + (lane & 15);
  Stream<TILE, WARPGROUP + 2> stream(work, item, tiles, memory.list, &memory.totals.x, slot);
  auto fill = [&](int tile, int stage, Key key, const Gather<TILE>& gather) {
    const bool selected = tile < tiles.selected;
    gather.copy(address(memory.stages[stage].k), item.of(selected ? work.k : work.shared_k));
    gather.copy(address(memory.stages[stage].v_then_ds),
                item.of(selected ? work.v : work.shared_v));
    if (lane < 16) memory.keys[stage][slot] = key;
    memory.full[tile % (2 * STAGES)].arrive_after_copies();
    memory.full[tile % (2 * STAGES)].arrive_warp();
    stream.advance(tile + 2);
  };
  _Pragma("unroll 1") for (int tile = 0; tile < min(STAGES, tiles.all); ++tile) {
    const Key key = stream.key(tile);
    fill(tile, tile, key, Gather<TILE>(key.row));
  }

  float dq[2][DIM / 2] = {};
  for (int tile = 0, stage = 0, parity = 0; tile < tiles.all; ++tile) {
    const Key ahead = stream.key(tile + STAGES);
    const Gather<TILE> gather(ahead.row);
    memory.ds_ready[stage].wait(parity);
    const Tile<TILE> k(address(memory.stages[stage].k));
    pin(dq[0]), pin(dq[1]);
    mma_fence();
    UNROLL for (int half = 0; half < 2; ++half) {
      const Tile<TILE> ds(address(memory.stages[stage].v_then_ds) + half * TILE * 128);
      UNROLL for (int i = 0; i < TILE / 16; ++i) mma<true, true>(dq[half], ds.rows(i), k.rows(i));
    }
    mma_commit();
    mma_wait<0>();
    pin(dq[0]), pin(dq[1]);
    if (tile + STAGES < tiles.all) {
      sync_threads(WARPGROUP + 2, 128);
      fill(tile + STAGES, stage, ahead, gather);
    }
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  if (slot == 0 && lane == 0) __threadfence(), atomicExch(gradients.locks + memory.list, 0);

  const float factor = SOFTMAX_SCALE * fast_exp2(-__ldg(gradients.exponents + 2 * item.lane));
  const float factors[2] = {factor, factor};
  UNROLL for (int half = 0; half < 2; ++half) {
    const int* order = work.query_order + item.group * GROUP + half * 64 + first_row + lane / 4;
    const int rows[2] = {__ldg(order), __ldg(order + 8)};
    store_rows(item.of(gradients.dq), rows, factors, dq[half]);
  }
}

// A warp's 16 rows of dK and dV, on their way from its accumulators to the sums.
struct Staging {
  Memory& memory;
  int lane, first_row;

  INLINE char* row(int r) const {
    return memory.staged + (r & 7) * STAGED_BAND + ((first_row + r) >> 3) * STAGED_ROW;
  }

  // dV (side 1) comes first. In float16 it waits for dK, and the two leave together.
  INLINE void put(const float (&acc)[DIM / 2], int side) const {
    if (side == 1 || !HALF_SUMS) wait_bulk_read(), __syncwarp();
    if constexpr (HALF_SUMS) {
      const u32 to = address(row(lane & 15)) + side * DIM * 2 + (lane >> 4) * 16;
      UNROLL for (int j = 0; j < DIM / 16; ++j) {
        u32 pairs[4];
        UNROLL for (int i = 0; i < 4; ++i)
          pairs[i] = pack_half(acc[8 * j + 2 * i], acc[8 * j + 2 * i + 1]);
        store_matrices(to + 32 * j, pairs);
      }
    } else {
      UNROLL for (int i = 0; i < DIM / 4; ++i)
        ((float2*)row(lane / 4 + 8 * (i & 1)))[4 * (i >> 1) + (lane & 3)] =
            make_float2(acc[2 * i], acc[2 * i + 1]);
    }
  }

  // Lane i < 16 adds the warp's i-th row at `offset` of its `target`, which is null for padding.
  INLINE void send(char* target, int offset) const {
    fence_async();
    __syncwarp();
    if (target && lane < 16)
      add_bulk<HALF_SUMS, STAGED_ROW>(target + offset, address(row(lane & 15)));
    commit_bulk();
  }
};

INLINE void make_dk_and_dv(const Work& work, const Gradients& gradients, const Item& item,
                           const Tiles<TILE>& tiles, Memory& memory, int warpgroup) {
  const int thread = threadIdx.x & 127, lane = thread & 31, first_row = (thread >> 5) * 16;
  // The weights carry dV's scale, and dS carries dK's.
  const float dv_exponent = __ldg(gradients.exponents + 2 * item.lane + 1);
  const float ratio = fast_exp2(__ldg(gradients.exponents + 2 * item.lane) - dv_exponent);
  {
    const int position = item.group * GROUP + thread;
    Gather<GROUP>(__ldg(work.query_order + position))
        .copy(address(warpgroup ? memory.d_out : memory.q),
              item.of(warpgroup ? gradients.d_out : work.q));
    const float term =
        __ldg(gradients.terms + (2 * item.lane + warpgroup) * work.groups * GROUP + position);
    const int at = (thread & ~15) + (thread >> 1 & 3) * 4 + (thread >> 3 & 1) * 2 + (thread & 1);
    ((float*)(warpgroup ? memory.deltas : memory.offsets))[at] =
        warpgroup ? -term * ratio : dv_exponent - term;
    wait_copies();
    fence_async();
    sync_threads(QUERIES_READY, 256);
  }
  const Tile<GROUP> q(address(memory.q)), d_out(address(memory.d_out));
  const int key_copy = item.lane * (int)gradients.key_copies +
                       item.group * (int)gradients.key_copies / (int)work.groups;
  const int shared_copy = item.lane * (int)gradients.shared_copies +
                          item.group * (int)gradients.shared_copies / (int)work.groups;

  const Staging staging{memory, lane, warpgroup * TILE + first_row};
  char* target = nullptr;
  for (int tile = warpgroup; tile < tiles.all; tile += 2) {
    const int stage = tile % STAGES;
    memory.full[tile % (2 * STAGES)].wait(tile / (2 * STAGES) & 1);
    const u32 v_then_ds = address(memory.stages[stage].v_then_ds);
    const Tile<TILE> k(address(memory.stages[stage].k)), v(v_then_ds);

    // Keys are rows here, and queries are columns.
    float s[GROUP / 2], dp[GROUP / 2];
    mma_fence();
    mma<false, false>(s, k.columns(0), q.columns(0));
    UNROLL for (int i = 1; i < DIM / 16; ++i) mma<true, false>(s, k.columns(i), q.columns(i));
    mma_commit();
    mma<false, false>(dp, v.columns(0), d_out.columns(0));
    UNROLL for (int i = 1; i < DIM / 16; ++i) mma<true, false>(dp, v.columns(i), d_out.columns(i));
    mma_commit();
    // The previous tile's rows leave now: the warp stalls on them while it has to wait anyway.
    staging.send(target, 0);

    mma_wait<1>();
    pin(s);
    if (tiles.biased(tile)) {
      const Key* keys = memory.keys[stage] + first_row + lane / 4;
      const float bias[2] = {keys[0].bias, keys[8].bias};
      UNROLL for (int i = 0; i < GROUP / 2; ++i) s[i] += bias[i >> 1 & 1];
    }
    UNROLL for (int j = 0; j < GROUP / 16; ++j) {
      const float4 four = memory.offsets[4 * j + (lane & 3)];
      const float offset[4] = {four.x, four.y, four.z, four.w};
      UNROLL for (int i = 0; i < 8; ++i)
        s[8 * j + i] = fast_exp2(fmaf(s[8 * j + i], SCALE, offset[(i >> 2) * 2 + (i & 1)]));
    }
    pin(s);
    mma_wait<0>();
    pin(dp);
    u32 p[GROUP / 4], ds[GROUP / 4];
    UNROLL for (int j = 0; j < GROUP / 16; ++j) {
      const float4 four = memory.deltas[4 * j + (lane & 3)];
      const float delta[4] = {four.x, four.y, four.z, four.w};
      UNROLL for (int i = 0; i < 4; ++i) {
        const int at = 8 * j + 2 * i;
        p[at / 2] = pack(s[at], s[at + 1]);
        ds[at / 2] = pack(s[at] * fmaf(dp[at], ratio, delta[i & 2]),
                          s[at + 1] * fmaf(dp[at + 1], ratio, delta[(i & 2) + 1]));
      }
    }

    auto multiply = [&](float (&acc)[DIM / 2], u32 (&by)[GROUP / 4], const Tile<GROUP>& rows) {
      pin(by);
      mma_fence();
      mma<false, true>(acc, by, rows.rows(0));
      UNROLL for (int i = 1; i < GROUP / 16; ++i) mma<true, true>(acc, by + 4 * i, rows.rows(i));
      mma_commit();
    };
    float dv[DIM / 2], dk[DIM / 2];
    multiply(dv, p, d_out);
    sync_threads(WARPGROUP + warpgroup, 128);  // every warp has read V
    UNROLL for (int i = 0; i < GROUP / 16; ++i)
      store_matrices(v_then_ds + swizzled<TILE>(first_row + (lane & 15), 2 * i + (lane >> 4)),
                     ds + 4 * i);
    const int row = memory.keys[stage][first_row + (lane & 15)].row;
    fence_async();
    memory.ds_ready[stage].arrive_warp();

    target = tile < tiles.selected
        ? gradients.key_sums + (key_copy * gradients.tokens + row) * SUM_ROW
        : gradients.shared_sums + (shared_copy * work.shared_keys + row) * SUM_ROW;
    if (row < 0) target = nullptr;
    mma_wait<0>();
    pin(dv), pin(p);
    staging.put(dv, 1);
    multiply(dk, ds, q);
    if constexpr (!HALF_SUMS) staging.send(target, STAGED_ROW);
    mma_wait<0>();
    pin(dk), pin(ds);
    staging.put(dk, 0);
  }
  staging.send(target, 0);
  wait_bulk_read();
}

extern "C" __global__ void __launch_bounds__(384, 1)
foveate_hopper_backward(const __grid_constant__ Work work, const __grid_constant__ Gradients gradients) {
  extern __shared__ __align__(1024) char raw[];
  Memory& memory = *(Memory*)raw;
  if (threadIdx.x < 2 * STAGES) memory.full[threadIdx.x].init(128 + 4);
  if (threadIdx.x < STAGES) memory.ds_ready[threadIdx.x].init(4);
  if (threadIdx.x == 32) {
    // No more blocks run at once than there are lists, and a multiprocessor's own is usually free.
    u32 list;
    asm("mov.u32 %0, %%smid;" : "=r"(list));
    while (atomicCAS(gradients.locks + (list %= (u32)gradients.lists), 0, 1) != 0) ++list;
    memory.list = list;
  }
  const Item item(work, (int)__ldg(work.schedule + blockIdx.x));
  const Tiles<TILE> tiles(work, __ldg(work.counts + item.index));
  __syncthreads();
  const int warpgroup = __shfl_sync(ALL, threadIdx.x >> 7, 0);
  if (warpgroup == 2) gather_and_keep_dq(work, gradients, item, tiles, memory);
  else make_dk_and_dv(work, gradients, item, tiles, memory, warpgroup);
}
