// Attention's two products, a tile of registers at a time, and the prefetching that runs inside them.

constexpr int kSpan = 256, kSpanPages = kSpan / kPage;
constexpr int kTaskRows = 48;  // query heads that one task carries
constexpr int kScoreStride = kSpan + kPage;
constexpr int kTileVecs = 4, kStreams = std::max(2, kTileVecs * kLanes * 4 / kLine);
constexpr int kTileWidth = kTileVecs * kLanes;
constexpr float kPlaces[kPage] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
constexpr int kValueChunk = 64;  // words of positions whose values stay in L1 across row tiles

// Fetches the pages that are needed next while the present ones are multiplied. Decode is bound by memory,
// and scattered pages are too short for the hardware's prefetcher.
class Lookahead {
 public:
  void restart(i64 page_bytes) { pages_.clear(), next_ = offset_ = 0, page_bytes_ = page_bytes; }
  void add(const float* page) {
    prefetch_to_l2(page);  // starts the address translation early
    pages_.push_back(reinterpret_cast<const char*>(page));
  }
  void drop_fetched() { pages_.erase(pages_.begin(), pages_.begin() + next_), next_ = 0; }
  bool active() const { return next_ < pages_.size(); }

  // Spread what is left over this many turns of a tile's loop: a burst would stall the arithmetic.
  void pace(i64 turns) {
    const i64 needed = ceil_div(pages_.size() * page_bytes_, kStreams * turns);
    for (step = kLine; step > 1 && step / 2 >= needed;) step /= 2;
  }

  // Where each stream fetches during the next `turns`.
  INLINE void take(i64 turns, const char** streams) {
    const size_t last = pages_.size() - 1;
    UNROLL for (int s = 0; s < kStreams; ++s) streams[s] = pages_[std::min(next_ + s, last)] + offset_;
    offset_ += turns * step;
    if (offset_ >= page_bytes_) offset_ = 0, next_ = std::min(next_ + kStreams, pages_.size());
  }

  i64 step = 0;  // bytes a turn

 private:
  std::vector<const char*> pages_;  // the keys and values of one group
  size_t next_ = 0;
  i64 offset_ = 0, page_bytes_ = 0;
};

// sums[r][v] += a[r * a_row + i] * (b[v][i * b_step] & mask), for the words i in [0, count).
template <class Operands, int rows, int vecs, bool fetch>
INLINE void accumulate(Vec (&sums)[rows][vecs], const float* a, i64 a_row, const float* const* b, i64 b_step,
                       i64 count, Lookahead& ahead, uint32_t mask = ~0u) {
  const char* streams[kStreams];
  if (fetch) ahead.take(count, streams);
  const i64 step = ahead.step;
  for (i64 i = 0; i < count; ++i) {
    if (fetch) UNROLL for (int s = 0; s < kStreams; ++s) prefetch_to_l2(streams[s] + i * step);
    UNROLL for (int half = 0; half < Operands::kSteps; ++half) {
      if (half) forget_loads();
      Vec values[rows];
      UNROLL for (int r = 0; r < rows; ++r) values[r] = Operands::of_row(splat(a[r * a_row + i]), half);
      UNROLL for (int v = 0; v < vecs; ++v) {
        Vec column = Operands::of_column(Vec(Bits(load(b[v] + i * b_step)) & mask), half);
        keep_in_register(column);
        UNROLL for (int r = 0; r < rows; ++r) sums[r][v] = Operands::add(values[r], column, sums[r][v]);
      }
    }
  }
}

template <class Operands>
struct ScoreTile {
  const float* queries;  // [row][padded size]
  const float* const* pages;
  i64 first, size;  // the first position within the span; the head size
  float* scores;

  template <int rows, int vecs, bool fetch>
  __attribute__((noinline)) void run(Lookahead& ahead) const {
    Vec sums[rows][vecs];
    const float* keys[vecs];
    UNROLL for (int v = 0; v < vecs; ++v) {
      keys[v] = pages[(first + v * kLanes) / kPage] + (first + v * kLanes) % kPage;
      UNROLL for (int r = 0; r < rows; ++r) sums[r][v] = splat(0);
    }
    const i64 words = ceil_div(size, Operands::kPerWord);
    accumulate<Operands, rows, vecs, fetch>(sums, queries, round_up(size, kPage), keys, kPage, words, ahead);
    UNROLL for (int r = 0; r < rows; ++r)
      UNROLL for (int v = 0; v < vecs; ++v) store(scores + r * kScoreStride + first + v * kLanes, sums[r][v]);
  }
};

template <class Operands>
struct ValueTile {
  const float* weights;
  const float* const* pages;
  Range positions;  // within the span
  i64 start, stride;  // of the tile's channels within a page, for each word of positions
  float* outputs;
  i64 padded;  // between the rows of `outputs`

  template <int rows, int vecs, bool fetch>
  __attribute__((noinline)) void run(Lookahead& ahead) const {
    Vec sums[rows][vecs];
    UNROLL for (int r = 0; r < rows; ++r)
      UNROLL for (int v = 0; v < vecs; ++v) sums[r][v] = load(outputs + r * padded + v * kLanes);
    constexpr uint64_t per_word = Operands::kPerWord, in_page = kPage / per_word;
    const auto add_words = [&](uint64_t at, i64 count, uint32_t mask) __attribute__((always_inline)) {
      const float* values[vecs];
      UNROLL for (int v = 0; v < vecs; ++v)
        values[v] = pages[at / in_page] + start + at % in_page * stride + v * kLanes;
      accumulate<Operands, rows, vecs, fetch>(sums, weights + at, kScoreStride, values, stride, count, ahead, mask);
    };
    const uint64_t first = ceil_div(positions.begin, per_word), last = positions.end / per_word;
    if (positions.begin % per_word) add_words(first - 1, 1, 0xffff0000u);
    for (uint64_t at = first, end; at < last; at = end) {
      end = std::min(last, (at / in_page + 1) * in_page);
      add_words(at, end - at, ~0u);
    }
    if (positions.end % per_word) add_words(last, 1, 0xffffu);
    UNROLL for (int r = 0; r < rows; ++r)
      UNROLL for (int v = 0; v < vecs; ++v) store(outputs + r * padded + v * kLanes, sums[r][v]);
  }
};

// A latent cache has only keys. This lays `count` channels of a page out as values, in rows of kTileWidth.
template <int per_word>
inline void keys_as_values(const float* keys, i64 count, float* values) {
  for (i64 channel = 0; channel < count; channel += kLanes) {
    for (int place = 0; place < kPage; place += kLanes) {
      Vec square[kLanes / per_word];
      UNROLL for (int i = 0; i < kLanes / per_word; ++i) {
        square[i] = load(keys + (channel / per_word + i) * kPage + place);
        if constexpr (per_word == 2) {  // from two channels of a position in a word, to two positions of a channel
          const Bits own = Bits(square[i]), other = swap_lanes<1>(own, std::make_index_sequence<kLanes>());
          const Vec even = Vec((own & 0xffff) | other << 16), odd = Vec(own >> 16 | (other & 0xffff0000u));
          square[i] = halves_of<1, false>(even, odd, std::make_index_sequence<kLanes>());
        }
      }
      transpose(square);
      UNROLL for (int i = 0; i < kLanes / per_word; ++i) store(values + (place / per_word + i) * kTileWidth + channel, square[i]);
    }
  }
}

template <int rows = kAttentionRows, int vecs = kTileVecs, class AnyTile>
INLINE void run_tile(const AnyTile& tile, i64 tile_rows, i64 tile_vecs, Lookahead& ahead) {
  if constexpr (rows > 1 && vecs == kTileVecs)
    if (tile_rows < rows) return run_tile<rows - 1, vecs>(tile, tile_rows, tile_vecs, ahead);
  if constexpr (vecs > kSumVecs)
    if (tile_vecs < vecs) return run_tile<rows, vecs - kSumVecs>(tile, tile_rows, tile_vecs, ahead);
  ahead.active() ? tile.template run<rows, vecs, true>(ahead) : tile.template run<rows, vecs, false>(ahead);
}
