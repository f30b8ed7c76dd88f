// Selection's pass over all keys: `_rank` of select.py with thresholds, to the same arithmetic.
//
// A block scores 64 groups against a span of keys. One warpgroup gathers the keys, and two others
// keep 32 groups' centres in registers. Centres and keys are so placed that a lane gets all the
// centres of one group for 32 consecutive keys, and makes a word of the selection by itself.

constexpr int TILE = 128;
constexpr int SLOTS = 4;
constexpr int GROUPS = 64;
constexpr int ROW_BYTES = INT8 ? DIM : 2 * DIM;

struct Marking {
  Strided means, k;
  const u32* normalisers;        // floats, or with INT8 integers
  const float *units, *weights;  // with INT8
  const int *thresholds, *key_order;
  char* selection;
  i64 sample_stride, head_stride, group_stride;  // of the selection, in bytes
  i64 heads, groups, keys, span;                 // span: tiles to a block
};

struct alignas(1024) Memory {
  char tiles[SLOTS][TILE * PANELS * 128];
  Barrier full[SLOTS], empty[SLOTS];
};
static_assert(sizeof(Memory) <= SHARED_BYTES);

// The log2 scores of a lane's 16 keys among the 64 of `k`. It passes the turn once it has issued
// the products.
INLINE void score(float (&scores)[16], const u32 (&centres)[CENTRES / 2][ROW_BYTES / 8],
                  const u32 (&offsets)[CENTRES], Tile<TILE> k, const Turns& turns, float unit,
                  const float* weights) {
#if INT8
  u32 s[CENTRES / 2][32];
#else
  float s[CENTRES / 2][32];
#endif
  mma_fence();
  UNROLL for (int pair = 0; pair < CENTRES / 2; ++pair) {
#if INT8
    mma_int8<false>(s[pair], centres[pair], k.columns(0));
    UNROLL for (int i = 1; i < DIM / 32; ++i)
      mma_int8<true>(s[pair], centres[pair] + 4 * i, k.columns(i));
#else
    mma<false, false>(s[pair], centres[pair], k.columns(0));
    UNROLL for (int i = 1; i < DIM / 16; ++i)
      mma<true, false>(s[pair], centres[pair] + 4 * i, k.columns(i));
#endif
  }
  mma_commit();
  turns.pass();
  if constexpr (INT8) {
    UNROLL for (int i = 0; i < 4; ++i) ((float4*)scores)[i] = __ldg((const float4*)weights + i);
  }
  mma_wait<0>();
  UNROLL for (int pair = 0; pair < CENTRES / 2; ++pair) pin(s[pair]);
  UNROLL for (int key = 0; key < 16; ++key) {
    auto product = [&](int centre) { return s[centre / 2][key / 2 * 4 + centre % 2 * 2 + key % 2]; };
#if INT8
    int best = product(0) + offsets[0];
    UNROLL for (int c = 1; c < CENTRES; ++c) best = __viaddmax_s32(product(c), offsets[c], best);
    scores[key] = fmaf((float)best, unit, scores[key]);
#else
    auto logit = [&](int c) { return fmaf(product(c), SCALE, -__uint_as_float(offsets[c])); };
    scores[key] = logit(0);
    UNROLL for (int c = 1; c < CENTRES; ++c) scores[key] = fmaxf(scores[key], logit(c));
#endif
  }
}

extern "C" __global__ void __launch_bounds__(384, 1)
foveate_hopper_mark(const __grid_constant__ Marking job) {
  extern __shared__ __align__(1024) char raw[];
  Memory& memory = *(Memory*)raw;
  if (threadIdx.x < SLOTS) memory.full[threadIdx.x].init(128), memory.empty[threadIdx.x].init(8);
  __syncthreads();
  const int groups = job.groups, keys = job.keys, span = job.span;
  const int tiles = (keys + TILE - 1) / TILE;
  const int blocks = (groups + GROUPS - 1) / GROUPS, spans = (tiles + span - 1) / span;
  const int lane = blockIdx.x / blocks / spans;  // sample * heads + head
  const int sample = lane / (int)job.heads, head = lane % (int)job.heads;
  const int first = blockIdx.x / blocks % spans * span, last = min(first + span, tiles);
  const int warpgroup = __shfl_sync(ALL, threadIdx.x >> 7, 0), thread = threadIdx.x & 127;
  Ring<SLOTS> ring;

  if (warpgroup == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    const Rows k = job.k.rows(sample, head);
    const int* order = job.key_order + (thread >> 1 & 3) * 32 + (thread >> 3) * 2 + (thread & 1);
    int row = __ldg(order + first * TILE);
    for (int tile = first; tile < last; ++tile, ring.advance()) {
      const Gather<TILE> gather(row);
      if (tile + 1 < last) row = __ldg(order + (tile + 1) * TILE);
      memory.empty[ring.slot].wait(ring.parity ^ 1);
      gather.copy<ROW_BYTES>(address(memory.tiles[ring.slot]), k);
      memory.full[ring.slot].arrive_after_copies();
    }
    wait_copies();
    return;
  }

  asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  const int own = blockIdx.x % blocks * GROUPS + threadIdx.x / 4, group = min(own, groups - 1);
  const bool idle = blockIdx.x % blocks * GROUPS + warpgroup * GROUPS / 2 >= groups;
  const int quarter = thread & 3;
  const i64 item = (i64)lane * groups + group;
  const int threshold = __ldg(job.thresholds + item);
  const float unit = INT8 ? __ldg(job.units + item) : 1.f;
  u32 offsets[CENTRES], centres[CENTRES / 2][ROW_BYTES / 8];
  UNROLL for (int centre = 0; centre < CENTRES; ++centre) {
    offsets[centre] = __ldg(job.normalisers + item * CENTRES + centre);
    if constexpr (INT8) offsets[centre] = -offsets[centre];
    const u32* row = (const u32*)job.means.rows(sample, head)[CENTRES * group + centre] + quarter;
    UNROLL for (int i = 0; i < ROW_BYTES / 16; ++i)
      centres[centre / 2][2 * i + centre % 2] = __ldg(row + 4 * i);
  }
  u32* words = (u32*)(job.selection + sample * job.sample_stride + head * job.head_stride +
                      group * job.group_stride) + quarter;
  const float* weights = job.weights + (i64)lane * (job.group_stride * 8);  // a bit for each key

  const Turns turns(warpgroup);
  for (int tile = first; tile < last; ++tile, ring.advance()) {
    memory.full[ring.slot].wait(ring.parity);
    const int position = tile * TILE + quarter * 32;
    u32 below = 0, not_above = 0;  // in reverse: each key's sign beside the threshold's score
    UNROLL for (int half = 0; half < 2; ++half) {
      turns.take();
      if (idle) {
        turns.pass();
        continue;
      }
      const Tile<TILE> k(address(memory.tiles[ring.slot]) + half * TILE / 2 * 128);
      float scores[16];
      score(scores, centres, offsets, k, turns, unit, weights + position + 16 * half);
      UNROLL for (int i = 0; i < 16; ++i) {
        const u32 excess = __float_as_uint(fast_exp2(scores[i])) - (threshold & ~TIE_MASK);
        below = __funnelshift_l(excess, below, 1);
        not_above = __funnelshift_l(excess - (TIE_MASK + 1), not_above, 1);
      }
    }
    memory.empty[ring.slot].arrive_warp();
    // Few keys have the threshold's own score, and only those need their places in a tie.
    u32 word = ~__brev(below);
    for (u32 tied = __brev(not_above & ~below); tied; tied &= tied - 1) {
      const int bit = __ffs(tied) - 1;
      if (((u32)(position + bit) * TIE_STEP & TIE_MASK) < (threshold & TIE_MASK)) word ^= 1u << bit;
    }
    if (keys - position < 32) word &= (1u << max(keys - position, 0)) - 1;
    if (own < groups) words[4 * tile] = word;
  }
  turns.finish();
}
