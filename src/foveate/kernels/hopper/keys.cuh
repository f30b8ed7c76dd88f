// From an item's selection to tiles of keys in shared memory. launch.py fills the structs.

constexpr int GROUP = 128;
constexpr float LN2 = 0.6931471805599453f;
constexpr float SOFTMAX_SCALE = DIM == 64 ? 0.125f : 0.08838834764831845f;
constexpr float SCALE = SOFTMAX_SCALE / LN2;  // from q·k to a logit in log2 units

// A [batch, tokens, heads, ...] tensor. Strides are in bytes.
struct Strided {
  char* data;
  i64 sample, token, head;
};

// One head of one sample.
struct Rows {
  char* data;
  u32 stride;
  INLINE char* operator[](int row) const { return data + (u64)(u32)row * stride; }
};

struct Work {
  Strided q, k, v, shared_k, shared_v;
  const float* weights;
  const u64* selection;
  const int *counts, *query_order, *key_order;
  const i64* schedule;
  i64 heads, groups, cubes, shared_keys, pooled, items;
};

struct Item {
  int index, group, lane, head, sample;  // lane = sample * heads + head

  INLINE Item(const Work& work, int index) : index(index) {
    lane = index / (int)work.groups, group = index - lane * (int)work.groups;
    sample = lane / (int)work.heads, head = lane - sample * (int)work.heads;
  }

  INLINE Rows of(const Strided& x) const {
    return {x.data + sample * x.sample + head * x.head, (u32)x.token};
  }
};

// Finds the n-th set bit of a selection, for ranks n that never fall from one call to the next.
// The warp holds a window of 32 words, a word a lane.
struct Cursor {
  const u64* words;
  u64 word, next_word;
  int first, before;  // the window's first word, and the set bits ahead of it

  INLINE u64 read(const Work& work, int at) const {
    at += threadIdx.x & 31;
    return at < (int)work.cubes ? __ldg(words + at) : 0;
  }

  INLINE Cursor(const Work& work, const Item& item)
      : words(work.selection + item.index * work.cubes), first(0), before(0) {
    word = read(work, 0), next_word = read(work, 32);
    for (int at = 64 + 16 * (threadIdx.x & 127); at < (int)work.cubes; at += 16 * 128)
      asm volatile("prefetch.global.L1 [%0];" :: "l"(words + at));
  }

  // The position of set bit `rank`, in the lanes that want one.
  INLINE int find(const Work& work, int rank, bool wanted) {
    u64 hit = 0;
    int skip = 0, position = 0;
    while (true) {
      int after = before + __reduce_add_sync(ALL, __popcll(word));
      bool here = wanted && rank < after;
      if (__any_sync(ALL, here)) {
        int end = __popcll(word);
        UNROLL for (int step = 1; step < 32; step *= 2) {
          int lower = __shfl_up_sync(ALL, end, step);
          if ((threadIdx.x & 31) >= step) end += lower;
        }
        int owner = 0, start = 0;
        UNROLL for (int step = 16; step > 0; step /= 2) {
          int passed = __shfl_sync(ALL, end, owner + step - 1);
          if (before + passed <= rank) owner += step, start = passed;
        }
        u64 owned = __shfl_sync(ALL, word, owner);
        if (here) hit = owned, skip = rank - before - start, position = (first + owner) * 64;
        wanted &= !here;
      }
      if (!__any_sync(ALL, wanted)) break;
      before = after, first += 32;
      word = next_word, next_word = read(work, first + 32);
    }
    u32 bits = (u32)hit;
    if (int low = __popc(bits); skip >= low) skip -= low, bits = hit >> 32, position += 32;
    UNROLL for (int width = 16; width > 0; width /= 2) {
      int low = __popc(bits & ((1u << width) - 1));
      if (skip >= low) skip -= low, bits >>= width, position += width;
    }
    return position;
  }
};

// A lane's key in a tile: its row (-1 for padding), and what to add to q·k.
struct Key {
  int row;
  float bias;
};

// An item's keys in tiles of TILE: the selected ones, then the shared ones.
template <int TILE>
struct Tiles {
  int count, selected, all;

  INLINE Tiles(const Work& work, int count) : count(count) {
    selected = max(1, (count + TILE - 1) / TILE);
    all = selected + ((int)work.shared_keys + TILE - 1) / TILE;
  }

  INLINE bool biased(int tile) const { return (tile + 1) * TILE > count; }

  INLINE Key key(const Work& work, const Item& item, Cursor& cursor, int tile, int slot) const {
    if (tile < selected) {
      bool real = tile * TILE + slot < count;
      int position = cursor.find(work, tile * TILE + slot, real);
      return {real ? __ldg(work.key_order + position) : -1, real ? 0.f : -INF};
    }
    int row = (tile - selected) * TILE + slot;
    if (row >= (int)work.shared_keys) return {-1, -INF};
    float left = __ldg(work.weights + item.sample * (int)work.shared_keys + row);
    if (row < (int)work.pooled) left -= __popcll(__ldg(cursor.words + row));
    return {row, __log2f(left) * (1 / SCALE)};
  }
};

// A warpgroup copies ROWS rows to a tile. Lane i of each warp names the warp's i-th row. Padding
// reads row 0, and its bias or its log-sum-exp then gives it no weight.
template <int ROWS>
INLINE void gather(u32 tile, Rows from, int row) {
  constexpr int CHUNKS = DIM / 8, AT_ONCE = 32 / CHUNKS;
  int lane = threadIdx.x & 31, chunk = lane % CHUNKS, offset = lane / CHUNKS;
  u32 to = tile + swizzled<ROWS>((threadIdx.x >> 5 & 3) * (ROWS / 4) + offset, chunk);
  from.data += chunk * 16, row = max(row, 0);
  UNROLL for (int i = 0; i < ROWS / 4; i += AT_ONCE)
    copy16((to ^ (i & 7) << 4) + i * 128, from[__shfl_sync(ALL, row, offset + i)]);
}

// Writes a warp's accumulator to its lanes' two rows, each times its own factor.
INLINE void store_rows(Rows to, const int* rows, const float* factors, float (&acc)[DIM / 2]) {
  UNROLL for (int r = 0; r < 2; ++r) {
    if (rows[r] < 0) continue;
    u32* pairs = (u32*)to[rows[r]] + (threadIdx.x & 3);
    UNROLL for (int j = 0; j < DIM / 8; ++j)
      pairs[4 * j] = pack(acc[4 * j + 2 * r] * factors[r], acc[4 * j + 2 * r + 1] * factors[r]);
  }
}
