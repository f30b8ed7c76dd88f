// From an item's selection to tiles of keys in shared memory. arguments.py fills the structs.

constexpr int GROUP = 128;
constexpr float LN2 = 0.6931471805599453f;
constexpr double INVERSE_ROOT =
    DIM == 32 ? 0.1767766952966369 : DIM == 64 ? 0.125 : 0.08838834764831845;
constexpr float SOFTMAX_SCALE = INVERSE_ROOT;
// From q·k to a logit in log2 units, rounded once as the Triton kernels round it.
constexpr float SCALE = 1.4426950408889634 * INVERSE_ROOT;
constexpr int PANELS = (DIM + 63) / 64;  // of 128 bytes, in shared memory; 64 leave half unused

// One head of one sample.
struct Rows {
  char* data;
  u32 stride;

  INLINE char* operator[](int row) const {
    char* start;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(start) : "r"(row), "r"(stride), "l"(data));
    return start;
  }
};

// A [batch, tokens, heads, ...] tensor. Strides are in bytes.
struct Strided {
  char* data;
  i64 sample, token, head;
  INLINE Rows rows(int s, int h) const { return {data + s * sample + h * head, (u32)token}; }
};

struct Work {
  Strided q, k, v, shared_k, shared_v;
  const float* weights;
  const u32* selection;
  const int *counts, *query_order, *key_order;
  const i64* schedule;
  int* lists;  // [multiprocessors, LIST]
  i64 heads, groups, words, shared_keys, pooled, items;
  i64 order_stride;  // from one head's query_order to the next, in the forward pass
};

struct Item {
  int index, group, lane, head, sample;  // lane = sample * heads + head

  INLINE Item(const Work& work, int index) : index(index) {
    lane = index / (int)work.groups, group = index - lane * (int)work.groups;
    sample = lane / (int)work.heads, head = lane - sample * (int)work.heads;
  }

  INLINE const int* queries(const Work& work) const {
    return work.query_order + head * (int)work.order_stride + group * GROUP;
  }
  INLINE Rows of(const Strided& x) const { return x.rows(sample, head); }
};

INLINE float key_step(const float* scales, int lane) { return __ldg(scales + (2 * lane + 1) * DIM); }

// An item's keys in tiles of TILE: the selected ones, then the shared ones.
template <int TILE>
struct Tiles {
  int count, selected, all;

  INLINE Tiles(const Work& work, int count) : count(count) {
    selected = max(1, (count + TILE - 1) / TILE);
    all = selected + ((int)work.shared_keys + TILE - 1) / TILE;
  }

  INLINE bool biased(int tile) const { return (tile + 1) * TILE > count; }
};

// A lane's key in a tile: its row (-1 for padding), and what to add to q·k.
struct Key {
  int row;
  float bias;
};

// Gives a warpgroup an item's keys, tile after tile.
//
// When it runs short, each thread turns one word of the selection into positions in a list, which
// is a ring in global memory. A key is then read in two steps, a tile apart, so that no load is
// waited for: its position from the list, and its row from the order. READS_AHEAD also loads each
// word of the selection early, for the price of a register.
template <int TILE, int BARRIER, bool READS_AHEAD = true>
struct Stream {
  const Work& work;
  const Item& item;
  const Tiles<TILE>& tiles;
  u32 own_list;
  int* totals;  // four ints of shared memory
  int slot;     // this lane's place in each tile
  int words_read = 0, listed = 0, position = -1, row = -1;
  u32 word;

  INLINE Stream(const Work& work, const Item& item, const Tiles<TILE>& tiles, int list, int* totals,
                int slot)
      : work(work), item(item), tiles(tiles), own_list(list), totals(totals), slot(slot) {
    if (READS_AHEAD) word = read_word();
    advance(0), advance(1);
  }

  INLINE int& list(int at) const { return (work.lists + own_list * LIST)[at & (LIST - 1)]; }
  INLINE const u32* words() const { return work.selection + item.index * work.words; }

  INLINE u32 read_word() const {
    const int at = words_read + (threadIdx.x & 127);
    return at < (int)work.words ? __ldg(words() + at) : 0;
  }

  INLINE void extend_list() {
    const int warp = threadIdx.x >> 5 & 3, first = (words_read + (threadIdx.x & 127)) * 32;
    u32 bits = READS_AHEAD ? word : read_word();
    words_read += 128;
    if (READS_AHEAD) word = read_word();
    // Six independent ballots sum the lower lanes' counts sooner than five dependent shuffles.
    const int count = __popc(bits);
    int at = 0;
    UNROLL for (int i = 0; i < 6; ++i)
      at += __popc(__ballot_sync(ALL, count >> i & 1) & ((1u << (threadIdx.x & 31)) - 1)) << i;
    if ((threadIdx.x & 31) == 31) totals[warp] = at + count;
    sync_threads(BARRIER, 128);
    const int4 of = *(const int4*)totals;
    at += listed + (warp > 0 ? of.x : 0) + (warp > 1 ? of.y : 0) + (warp > 2 ? of.z : 0);
    listed += of.x + of.y + of.z + of.w;
    for (; bits; bits &= bits - 1) list(at++) = first + __ffs(bits) - 1;
    sync_threads(BARRIER, 128);
  }

  // Reads the position of the key in `tile`, and the row of the one in the tile before.
  INLINE void advance(int tile) {
    row = -1;
    if (position >= 0) row = __ldg(work.key_order + position);
    while (listed < min(tiles.count, (tile + 1) * TILE)) extend_list();
    position = -1;
    if (tile * TILE + slot < tiles.count) position = list(tile * TILE + slot);
  }

  // The key in `tile`. `advance(tile + 2)` must come before the next one is asked for.
  INLINE Key key(int tile) const {
    if (tile < tiles.selected) return {row, row >= 0 ? 0.f : -INF};
    const int shared = (tile - tiles.selected) * TILE + slot;
    if (shared >= (int)work.shared_keys) return {-1, -INF};
    float left = __ldg(work.weights + item.sample * (int)work.shared_keys + shared);
    if (shared < (int)work.pooled) left -= __popcll(__ldg((const u64*)words() + shared));
    return {shared, __log2f(left) * (1 / SCALE)};
  }
};

// A warpgroup's copy of ROWS rows to a tile, eight lanes to a row. Lane i of each warp names the
// warp's i-th row. Padding reads row 0, and its bias or its log-sum-exp then gives it no weight.
template <int ROWS>
struct Gather {
  int rows[ROWS / 16];

  INLINE explicit Gather(int row) {
    UNROLL for (int i = 0; i < ROWS / 16; ++i)
      rows[i] = __shfl_sync(ALL, max(row, 0), 4 * i + (threadIdx.x >> 3 & 3));
  }

  template <int BYTES = 2 * DIM>
  INLINE void copy(u32 tile, Rows from) const {
    const int first = (threadIdx.x >> 5 & 3) * (ROWS / 4) + (threadIdx.x >> 3 & 3);
    const u32 to = tile + swizzled<ROWS>(first, threadIdx.x & 7);
    if ((threadIdx.x & 7) >= BYTES / 16) return;
    from.data += (threadIdx.x & 7) * 16;
    UNROLL for (int i = 0; i < ROWS / 16; ++i)
      UNROLL for (int panel = 0; panel < (BYTES + 127) / 128; ++panel)
        copy16((to ^ (i & 1) << 6) + (4 * i + panel * ROWS) * 128, from[rows[i]] + panel * 128);
  }
};

// Writes a warp's accumulator to its lanes' two rows, each times its own factor. The stores are
// marked as streaming, since L2 is needed for the keys.
INLINE void store_rows(Rows to, const int* rows, const float* factors, float (&acc)[DIM / 2]) {
  UNROLL for (int r = 0; r < 2; ++r) {
    if (rows[r] < 0) continue;
    u32* pairs = (u32*)to[rows[r]] + (threadIdx.x & 3);
    UNROLL for (int j = 0; j < DIM / 8; ++j)
      __stcs(pairs + 4 * j,
             pack(acc[4 * j + 2 * r] * factors[r], acc[4 * j + 2 * r + 1] * factors[r]));
  }
}
