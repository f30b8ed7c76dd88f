// Selection's pass over all keys: `_rank` of select.py with thresholds, to the same arithmetic.
//
// A block scores 64 groups against a span of keys. One warpgroup gathers the keys, and two others
// keep 32 groups' centres in registers. Centres and keys are so placed that a lane gets all four
// centres of one group for 32 consecutive keys, and makes a word of the selection by itself.

constexpr int TILE = 128;
constexpr int SLOTS = 4;
constexpr int GROUPS = 64;

struct Marking {
  Strided means, k;
  const float* normalisers;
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

extern "C" __global__ void __launch_bounds__(384, 1)
foveate_mark(const __grid_constant__ Marking job) {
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
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    const Rows k = job.k.rows(sample, head);
    const int* order = job.key_order + (thread >> 1 & 3) * 32 + (thread >> 3) * 2 + (thread & 1);
    int row = __ldg(order + first * TILE);
    for (int tile = first; tile < last; ++tile, ring.advance()) {
      const Gather<TILE> gather(row);
      if (tile + 1 < last) row = __ldg(order + (tile + 1) * TILE);
      memory.empty[ring.slot].wait(ring.parity ^ 1);
      gather.copy(address(memory.tiles[ring.slot]), k);
      memory.full[ring.slot].arrive_after_copies();
    }
    wait_copies();
    return;
  }

  asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
  const int own = blockIdx.x % blocks * GROUPS + threadIdx.x / 4, group = min(own, groups - 1);
  const bool idle = blockIdx.x % blocks * GROUPS + warpgroup * GROUPS / 2 >= groups;
  const int quarter = thread & 3;
  const i64 item = (i64)lane * groups + group;
  const float4 offset = __ldg((const float4*)job.normalisers + item);
  const int threshold = __ldg(job.thresholds + item);
  u32 centres[2][DIM / 4];
  UNROLL for (int centre = 0; centre < 4; ++centre) {
    const u32* pairs = (const u32*)job.means.rows(sample, head)[4 * group + centre] + quarter;
    UNROLL for (int i = 0; i < DIM / 8; ++i)
      centres[centre / 2][2 * i + centre % 2] = __ldg(pairs + 4 * i);
  }
  u32* words = (u32*)(job.selection + sample * job.sample_stride + head * job.head_stride +
                      group * job.group_stride) + quarter;

  for (int tile = first; tile < last; ++tile, ring.advance()) {
    memory.full[ring.slot].wait(ring.parity);
    if (idle) {
      memory.empty[ring.slot].arrive_warp();
      continue;
    }
    const Tile<TILE> k(address(memory.tiles[ring.slot]));
    float s[2][TILE / 2];
    mma_fence();
    UNROLL for (int m = 0; m < 2; ++m) {
      mma<false, false>(s[m], centres[m], k.columns(0));
      UNROLL for (int i = 1; i < DIM / 16; ++i)
        mma<true, false>(s[m], centres[m] + 4 * i, k.columns(i));
    }
    mma_commit();
    mma_wait<0>();
    pin(s[0]), pin(s[1]);
    memory.empty[ring.slot].arrive_warp();

    const int position = tile * TILE + quarter * 32;
    u32 word = 0;
    UNROLL for (int bit = 0; bit < 32; ++bit) {
      const int at = bit / 2 * 4 + bit % 2;
      const float best =
          fmaxf(fmaxf(fmaf(s[0][at], SCALE, -offset.x), fmaf(s[0][at + 2], SCALE, -offset.y)),
                fmaxf(fmaf(s[1][at], SCALE, -offset.z), fmaf(s[1][at + 2], SCALE, -offset.w)));
      const u32 tie = (u32)(position + bit) * TIE_STEP;
      const int rank = __float_as_int(fast_exp2(best)) & ~TIE_MASK | tie & TIE_MASK;
      if (rank >= threshold) word |= 1u << bit;
    }
    if (keys - position < 32) word &= (1u << max(keys - position, 0)) - 1;
    if (own < groups) words[4 * tile] = word;
  }
}
