// Operations that treat each token alone: norms, activations, RoPE and the write to the cache.

inline void normalize_row(const Norm& norm, const float* x, i64 width, float* out) {
  const float mean = norm.centered ? sum_of(width, [&](i64 i, i64 n) { return load_some(x + i, n); }) / width : 0.f;
  const float squares = sum_of(width, [&](i64 i, i64 n) {
    const Vec deviation = load_some(x + i, n, mean) - splat(mean);
    return deviation * deviation;
  });
  const Vec scale = splat(1.f / std::sqrt(squares / width + float(norm.epsilon)));
  for (i64 i = 0; i < width; i += kLanes) {
    Vec y = (load_some(x + i, width - i) - splat(mean)) * scale;
    if (norm.weight) y *= load_some(norm.weight + i, width - i) + splat(norm.weight_offset);
    if (norm.bias) y += load_some(norm.bias + i, width - i);
    store_some(out + i, y, width - i);
  }
}

inline void run(const Normalize& op, Worker& worker) {
  const Range rows = worker.share(*op.rows);
  for (i64 row = rows.begin; row < rows.end; ++row)
    normalize_row(op.norm, op.x + row * op.width, op.width, op.out + row * op.width);
}

inline void run(const Activate& op, Worker& worker) {
  const Range rows = worker.share(*op.rows);
  for (i64 row = rows.begin; row < rows.end; ++row) {
    const float* x = op.x + row * op.width * (op.activation.gated ? 2 : 1);
    for (i64 i = 0; i < op.width; i += kLanes) {
      const i64 n = op.width - i;
      const Vec y = op.activation.gated ? apply_gated(op.activation, load_some(x + i, n), load_some(x + op.width + i, n))
                                        : apply(op.activation.function, load_some(x + i, n));
      store_some(op.out + row * op.width + i, y, n);
    }
  }
}

inline void run(const Scale& op, Worker& worker) {
  const Range rows = worker.share(*op.rows);
  const i64 end = rows.end * op.width;
  for (i64 i = rows.begin * op.width; i < end; i += kLanes)
    store_some(op.out + i, load_some(op.x + i, end - i) * splat(op.factor), end - i);
}

inline void run(const Gather& op, Worker& worker) {
  const Range rows = worker.share(*op.rows);
  for (i64 row = rows.begin; row < rows.end; ++row)
    std::copy_n(op.x + op.select[row] * op.width, op.width, op.out + row * op.width);
}

inline void run(const CopyRuns& op, Worker& worker) {
  const Range rows = worker.share(*op.rows);
  for (i64 row = rows.begin; row < rows.end; ++row)
    for (i64 run = 0; run < op.runs; ++run)
      std::copy_n(op.x + row * op.x_row_stride + run * op.x_run_stride, op.length,
                  op.out + row * op.out_row_stride + run * op.out_run_stride);
}

// Unfused multiplies, so that torch's elementwise operations give the same bits under autograd.
inline void rotate(const Store& op, const float* cosines, float* head) {
  const i64 pairs = op.pairs;
  const float* sines = cosines + pairs;
  if (op.interleaved) {
    for (i64 i = 0; i < pairs; ++i) {
      // Held apart: some compilers fuse this pattern into one multiply-add-subtract despite -ffp-contract=off.
      volatile float a = head[2 * i], b = head[2 * i + 1];
      head[2 * i] = a * cosines[i] - b * sines[i];
      head[2 * i + 1] = b * cosines[i] + a * sines[i];
    }
    return;
  }
  for (i64 i = 0; i < pairs; i += kLanes) {
    const i64 n = pairs - i;
    const Vec a = load_some(head + i, n), b = load_some(head + pairs + i, n);
    const Vec cosine = load_some(cosines + i, n), sine = load_some(sines + i, n);
    store_some(head + i, a * cosine - b * sine, n);
    store_some(head + pairs + i, b * cosine + a * sine, n);
  }
}

INLINE float* head_of(const Heads& heads, i64 token, i64 group) {
  return heads.data + token * heads.token_stride + group * heads.group_stride;
}
INLINE i64 padded_size(const Cache& cache) { return round_up(cache.head_size, kPage); }
INLINE i64 slot_of(const Cache& cache, const int32_t* table, uint32_t position) {
  const uint32_t block_size = cache.block_size;
  return i64(table[position / block_size]) * block_size + position % block_size;
}
INLINE i64 key_words(const Cache& cache) { return kPage * padded_size(cache) >> (cache.precision == kBFloat16Pairs); }
INLINE i64 page_words(const Cache& cache) { return key_words(cache) * (cache.latent_size ? 1 : 2); }  // of one group
INLINE float* page_of(const Cache& cache, i64 slot, i64 group) {
  return cache.data + slot / kPage * cache.page_stride + group * page_words(cache);
}

inline void store_pairs(const float* key, const float* value, const Cache& cache, float* page, i64 place) {
  const i64 padded = padded_size(cache);
  char* values = reinterpret_cast<char*>(page + key_words(cache) + place / 2 * padded) + place % 2 * 2;
  for (i64 c = 0; c < cache.head_size; c += kLanes) {
    char narrow[2][2 * kLanes];
    BFloat16Pairs<false>::store(narrow[0], load_some(key + c, cache.head_size - c));
    UNROLL for (int i = 0; i < kLanes; i += 2) std::memcpy(page + (c + i) / 2 * kPage + place, narrow[0] + 2 * i, 4);
    if (cache.latent_size) continue;
    BFloat16Pairs<false>::store(narrow[1], load_some(value + c, cache.head_size - c));
    // Half a word at a time: another thread may have the other half.
    UNROLL for (int i = 0; i < kLanes; ++i) std::memcpy(values + 4 * (c + i), narrow[1] + 2 * i, 2);
  }
}

inline void run(const Store& op, Worker& worker) {
  const i64 rows = *op.rows, size = op.cache.head_size, padded = padded_size(op.cache), latent = op.cache.latent_size;
  const auto slot_of_token = [&](i64 token) {
    return slot_of(op.cache, op.tokens.tables + op.tokens.table_starts[token], op.tokens.positions[token]);
  };
  // Token by token, as attention shares its work out, so that the same core reads these pages next.
  const Range items = worker.share(rows * op.cache.groups);
  for (i64 item = items.begin; item < items.end; ++item) {
    const i64 token = item / op.cache.groups, group = item % op.cache.groups, slot = slot_of_token(token);
    float* page = page_of(op.cache, slot, group);
    const float* next_page = token + 1 < rows ? page_of(op.cache, slot_of_token(token + 1), group) : page;
    for (i64 c = 0; next_page != page && c < key_words(op.cache); c += kPage) prefetch_to_l2(next_page + c);

    const auto prepare = [&](const Norm& norm, float* head) {
      if (norm.enabled) normalize_row(norm, head, latent ? latent : size, head);
      if (op.cos_sin) rotate(op, op.cos_sin + token * 2 * op.pairs, head + latent);
    };
    for (i64 h = 0; h < op.heads_per_group; ++h) prepare(op.query_norm, head_of(op.queries, token, group) + h * size);
    float* key = head_of(op.keys, token, group);
    prepare(op.key_norm, key);
    if (op.cache.precision == kBFloat16Pairs) {
      store_pairs(key, head_of(op.values, token, group), op.cache, page, slot % kPage);
      continue;
    }
    for (i64 c = 0; c < size; ++c) page[c * kPage + slot % kPage] = key[c];
    if (!latent) std::copy_n(head_of(op.values, token, group), size, page + (kPage + slot % kPage) * padded);
  }
}
