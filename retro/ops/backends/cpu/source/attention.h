// The forward pass of attention, dense or paged. Scores exist for only one block of queries at a
// time.
#pragma once

#include "attention_params.h"
#include "softmax.h"

constexpr Index QUERY_BLOCK = 32, KEY_BLOCK = 128;
constexpr Index MIN_PACKED_QUERIES = 4;  // fewer queries do not repay packing the keys and values

// Packs all the tokens of one head as a right operand: `transposed`, `plain`, or both.
template <class Layout>
void pack_head(const Heads& from, Index head, Index count, const Matrix* transposed,
               const Matrix* plain) {
  const Index wide = round_up(from.tensor.width(), PACKED);
  Scratch rows(PACKED, wide);
  for (Index first = 0; first < count; first += PACKED) {
    from.read_into(rows, first, min(PACKED, count - first), head, PACKED, wide);
    if (transposed) pack_transposed<Layout>(rows, transposed->from(0, first), PACKED, wide);
    if (plain) pack_columns<Layout>(rows, plain->from(first / Layout::K_PACK, 0), PACKED, wide);
  }
}

// The path for training and prefill: packs one KV head, and attends to it from every `splits`-th
// block of queries, starting at block `split`. Any `lse` receives each query's log-sum-exp.
template <class Layout>
void attend_in_blocks(const AttentionParams& params, Index key_head, Index split,
                      Index splits, Tensor lse) {
  const Index wide = round_up(params.size(), PACKED), length = round_up(params.keys, PACKED);
  Scratch keys(wide / Layout::K_PACK, length), values(length / Layout::K_PACK, wide);
  Scratch rows(QUERY_BLOCK, wide), scores(QUERY_BLOCK, length);
  Buffer scratch(length);
  pack_head<Layout>(params.key, key_head, params.keys, &keys, nullptr);
  pack_head<Layout>(params.value, key_head, params.keys, nullptr, &values);
  for (Index first = split * QUERY_BLOCK; first < params.queries; first += splits * QUERY_BLOCK) {
    const Index count = min(QUERY_BLOCK, params.queries - first), tall = round_up(count, TILE_ROWS);
    const Index start = params.start_for(first, count);
    const Index span = round_up(params.end_for(first + count - 1), PACKED) - start;
    for (Index head = key_head * params.group(); head < (key_head + 1) * params.group(); head++) {
      params.query.read_into(rows, first, count, head, tall, wide);
      pack_rows<Layout>(rows, rows, tall, wide);
      gemm<Layout>(rows, keys.from(0, start), scores, tall, span, wide, false);
      SoftmaxStats sums[QUERY_BLOCK];
      for (Index i = 0; i < count; i++)
        params.score(scores[i], first + i, head, start, span, scratch);
      for (Index i = 0; i < count; i++) sums[i] = exponentiate(scores[i], span);
      pack_rows<Layout>(scores, scores, tall, span);
      for (Index k = 0; k < span; k += KEY_BLOCK)
        gemm<Layout>(scores.from(0, k / Layout::K_PACK),
                       values.from((start + k) / Layout::K_PACK, 0), rows, tall, wide,
                       min(KEY_BLOCK, span - k), k > 0);
      for (Index i = 0; i < count; i++) {
        scale_by(rows[i], wide, sums[i].inverse());
        if (lse) *lse.as<float>(lse.at(params.batch_index, first + i, head)) = sums[i].lse();
      }
      params.result.write_from(rows, first, count, head);
    }
  }
}

// The path for decoding: attends from one query, and reads the keys and values in place. It never
// touches a masked key, whose cache slot may hold NaN.
template <class T>
void attend_in_place(const AttentionParams& params, Index q, Index first_head,
                     Index heads, Tensor lse) {
  const Index size = params.size(), wide = round_up(size, LANES), group = params.group();
  const Index key_step = params.key.tensor.stride[2], value_step = params.value.tensor.stride[2];
  struct KeyValue { const T *key, *value; Index position; };
  std::vector<KeyValue> visible;
  const Index begin = params.begin_for(q), end = params.end_for(q);
  visible.reserve(end - begin + LANES);
  for (Index k = begin, segment = params.segment_of(q); k < end; k++)
    if (params.segment_ids[k] == segment)
      visible.push_back({params.key.tensor.as<T>(params.key.at(k, 0)),
                      params.value.tensor.as<T>(params.value.at(k, 0)), k});
  const Index count = visible.size();
  while (visible.size() % LANES) visible.push_back(visible[0]);  // padding, which gets the weight 0
  Scratch rows(heads, wide), scores(heads, count);
  for (Index h = 0; h < heads; h++) {
    params.query.read_into(rows.from(h, 0), q, 1, first_head + h, 1, wide);
    scale_by(rows[h], wide, params.scale);
  }
  for (Index k = 0; k < count; k += LANES)
    for (Index h = 0; h < heads; h++) {
      Floats sums[LANES] = {};
      const Index key_head = (first_head + h) / group, offset = key_head * key_step;
      const KeyValue* now = &visible[k];
      // Cache blocks are scattered, so the hardware cannot predict these values or the next keys.
      if ((first_head + h) % group == 0)
        for (int i = 0; i < LANES; i++)
          for (Index c = 0; c < size; c += 64 / sizeof(T)) {
            __builtin_prefetch(now[k + LANES < count ? i + LANES : i].key + offset + c);
            __builtin_prefetch(now[i].value + key_head * value_step + c, 0, 2);
          }
      for_each_vector(size, [&](Index c, Index rest) ALWAYS_INLINE {
        const Floats query = load(rows[h] + c);
        UNROLLED for (int i = 0; i < LANES; i++)
          sums[i] = fmadd(query, load(now[i].key + offset + c, rest), sums[i]);
      });
      store(scores[h] + k, reduce_add_each(sums));
    }
  Buffer bias(params.keys);
  for (Index h = 0; h < heads; h++) {
    if (params.softcap) params.cap(scores[h], count, 1);
    if (params.bias) {
      read(params.bias, params.bias.at(params.batch_index, first_head + h, q), params.keys, bias);
      for (Index k = 0; k < count; k++) scores[h][k] += bias[visible[k].position];
    }
    const SoftmaxStats sums = exponentiate(scores[h], count);
    scale_by(scores[h], count, sums.inverse());
    if (lse) *lse.as<float>(lse.at(params.batch_index, q, first_head + h)) = sums.lse();
    clear(rows[h], wide);
  }
  for (Index k = 0; k < count; k += LANES)
    for (Index h = 0; h < heads; h++) {
      const Index offset = (first_head + h) / group * value_step;
      const KeyValue* now = &visible[k];
      float *row = rows[h], *weights = scores[h] + k;
      for_each_vector(size, [=](Index c, Index rest) ALWAYS_INLINE {
        Floats sums[2] = {load(row + c)};
        UNROLLED for (int i = 0; i < LANES; i++) {
          const Floats value = load(now[i].value + offset + c, rest);
          sums[i % 2] = fmadd(splat(weights[i]), value, sums[i % 2]);
        }
        store(row + c, sums[0] + sums[1]);
      });
    }
  for (Index h = 0; h < heads; h++) params.result.write_from(rows.from(h, 0), q, 1, first_head + h);
}

// Divides a batch into tasks, at least two for each thread if it can, and runs them.
inline void attend(const std::vector<AttentionParams>& batch, Tensor lse) {
  struct Task { const AttentionParams* params; Index key_head, key_heads, split, splits; };
  std::vector<Task> tasks;
  Index values = 0;
  for (const AttentionParams& params : batch) {
    const Index heads = params.key_heads(), wanted = ceil_div(2 * threads, batch.size());
    values += params.queries * params.keys * heads * params.size();
    if (params.queries < MIN_PACKED_QUERIES) {
      // A token's heads lie side by side, so they are read together unless threads would idle.
      for (Index head = 0, each = ceil_div(heads, wanted); head < heads; head += each)
        tasks.push_back({&params, head, min(each, heads - head), 0, 0});
    } else {
      const Index splits = min(ceil_div(wanted, heads), ceil_div(params.queries, QUERY_BLOCK));
      for (Index n = 0; n < heads * splits; n++)
        tasks.push_back({&params, n / splits, 1, n % splits, splits});
    }
  }
  parallel_for_dynamic(tasks.size(), values, [&](Index number) {
    const Task& task = tasks[number];
    const AttentionParams& params = *task.params;
    if (task.splits)
      return dispatch_layout(params.key.tensor.type, [&](auto layout) {
        attend_in_blocks<decltype(layout)>(params, task.key_head, task.split, task.splits, lse);
      });
    dispatch_dtype(params.key.tensor, 0, [&, group = params.group()](auto* keys) {
      using T = std::remove_pointer_t<decltype(keys)>;
      for (Index q = 0; q < params.queries; q++)
        attend_in_place<T>(params, q, task.key_head * group, task.key_heads * group, lse);
    });
  });
}

// The entry point for tensors [b, tokens, heads, size].
inline void attention(Tensor query, Tensor key, Tensor value, Tensor segment_ids, float scale,
                      Index window, float softcap, Tensor bias, Tensor result, Tensor lse) {
  std::vector<AttentionParams> batch;
  for (Index b = 0; b < query.size[0]; b++)
    batch.push_back(
        params_for(b, query, key, value, segment_ids, scale, window, softcap, bias, result));
  attend(batch, lse);
}

// Returns the first position that the tokens from `first` to `end` see through a sliding window,
// given their sequence's document `ids`. It looks back no further than it must.
inline Index first_seen(const Index* ids, Index first, Index end, Index window) {
  std::map<Index, Index> room;  // for earlier keys, in the window of each document's first token
  for (Index k = first; k < end; k++)
    if (ids[k] != NO_SEGMENT && window > 1) room[ids[k]] = window - 1;
  for (Index k = first - 1; k >= 0 && !room.empty(); k--) {
    const auto found = room.find(ids[k]);
    if (found == room.end()) continue;
    first = k;
    if (--found->second == 0) room.erase(found);
  }
  return first;
}

// The entry point for a paged cache. Consecutive tokens of one sequence are attended together.
inline void paged_attention(Tensor query, Tensor keys, Tensor values, Tensor block_tables,
                            Tensor documents, Tensor rows, Tensor positions, float scale,
                            Index window, float softcap, Tensor result) {
  const Index *row = rows.as<Index>(), *position = positions.as<Index>(), tokens = query.size[0];
  std::vector<AttentionParams> batch;
  for (Index first = 0, end = 1; first < tokens; first = end++) {
    while (end < tokens && row[end] == row[first] && position[end] == position[end - 1] + 1) end++;
    const Index *blocks = block_tables.as<Index>(block_tables.at(row[first]));
    Index length = position[end - 1] + 1, skipped = 0;
    if (window && window < length) {  // the cache blocks before the window are left out
      const Index* ids = documents.as<Index>(documents.at(row[first]));
      const Index unseen = first_seen(ids, position[first], length, window) / keys.size[1];
      blocks += unseen;
      skipped = unseen * keys.size[1];
      length -= skipped;
    }
    batch.push_back({{query, query.at(first)}, {keys, 0, blocks}, {values, 0, blocks},
                      {result, result.at(first)}, end - first, length, true,
                      segment_ids_of(documents, row[first], skipped, length), scale, window,
                      softcap});
  }
  attend(batch, {});
}
