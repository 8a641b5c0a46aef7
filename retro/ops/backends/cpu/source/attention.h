// Attention that keeps the scores of only a block of queries at a time.
#pragma once

#include "scene.h"
#include "softmax.h"

constexpr Index QUERY_BLOCK = 32, KEY_BLOCK = 128, WORTH_PACKING = 4;  // the last, in queries

// All the tokens of one head, as a transposed right factor, a plain one, or both.
template <class Word>
void pack_head(const Heads& from, Index head, Index count, const Matrix* transposed,
               const Matrix* plain) {
  const Index wide = round_up(from.tensor.width(), PACKED);
  Sheet rows(PACKED, wide);
  for (Index first = 0; first < count; first += PACKED) {
    from.read_into(rows, first, least(PACKED, count - first), head, PACKED, wide);
    if (transposed) pack_transposed<Word>(rows, transposed->from(0, first), PACKED, wide);
    if (plain) pack_columns<Word>(rows, plain->from(first / Word::PER_WORD, 0), PACKED, wide);
  }
}

// Every `parts`-th block of the queries of one key head. `totals` take each row's log-sum-exp.
template <class Word>
void attend_in_blocks(const Scene& scene, Index key_head, Index part, Index parts, Tensor totals) {
  const Index wide = round_up(scene.size(), PACKED), length = round_up(scene.keys, PACKED);
  Sheet keys(wide / Word::PER_WORD, length), values(length / Word::PER_WORD, wide);
  Sheet rows(QUERY_BLOCK, wide), scores(QUERY_BLOCK, length);
  Buffer spare(length);
  pack_head<Word>(scene.key, key_head, scene.keys, &keys, nullptr);
  pack_head<Word>(scene.value, key_head, scene.keys, nullptr, &values);
  for (Index first = part * QUERY_BLOCK; first < scene.queries; first += parts * QUERY_BLOCK) {
    const Index count = least(QUERY_BLOCK, scene.queries - first), tall = round_up(count, TILE_ROWS);
    const Index start = scene.start_for(first, count);
    const Index span = round_up(scene.end_for(first + count - 1), PACKED) - start;
    for (Index head = key_head * scene.group(); head < (key_head + 1) * scene.group(); head++) {
      scene.query.read_into(rows, first, count, head, tall, wide);
      pack_rows<Word>(rows, rows, tall, wide);
      multiply<Word>(rows, keys.from(0, start), scores, tall, span, wide, false);
      Exponentials sums[QUERY_BLOCK];
      for (Index i = 0; i < count; i++) scene.score(scores[i], first + i, head, start, span, spare);
      for (Index i = 0; i < count; i++) sums[i] = exponentiate(scores[i], span);
      pack_rows<Word>(scores, scores, tall, span);
      for (Index k = 0; k < span; k += KEY_BLOCK)
        multiply<Word>(scores.from(0, k / Word::PER_WORD),
                       values.from((start + k) / Word::PER_WORD, 0), rows, tall, wide,
                       least(KEY_BLOCK, span - k), k > 0);
      for (Index i = 0; i < count; i++) {
        scale_by(rows[i], wide, sums[i].inverse());
        if (totals) *totals.as<float>(totals.at(scene.number, first + i, head)) = sums[i].log_sum();
      }
      scene.result.write_from(rows, first, count, head);
    }
  }
}

// One query, straight from where the keys lie. It touches none that it may not see.
template <class T>
void attend_in_place(const Scene& scene, Index q, Index first_head, Index heads, Tensor totals) {
  const Index size = scene.size(), wide = round_up(size, LANES), group = scene.group();
  const Index key_step = scene.key.tensor.stride[2], value_step = scene.value.tensor.stride[2];
  struct Seen { const T *key, *value; Index number; };
  std::vector<Seen> seen;
  seen.reserve(scene.keys + LANES);
  for (Index k = 0, label = scene.label_of(q), end = scene.end_for(q); k < end; k++)
    if (scene.labels[k] == label)
      seen.push_back({scene.key.tensor.as<T>(scene.key.at(k, 0)),
                      scene.value.tensor.as<T>(scene.value.at(k, 0)), k});
  const Index count = seen.size();
  while (seen.size() % LANES) seen.push_back(seen[0]);  // whose weights will be 0
  Sheet rows(heads, wide), scores(heads, count);
  for (Index h = 0; h < heads; h++) {
    scene.query.read_into(rows.from(h, 0), q, 1, first_head + h, 1, wide);
    scale_by(rows[h], wide, scene.scale);
  }
  for (Index k = 0; k < count; k += LANES)
    for (Index h = 0; h < heads; h++) {
      Floats sums[LANES] = {};
      const Index key_head = (first_head + h) / group, offset = key_head * key_step;
      const Seen* now = &seen[k];
      // Blocks lie anywhere, so the processor cannot foresee the next keys, or these values.
      if ((first_head + h) % group == 0)
        for (int i = 0; i < LANES; i++)
          for (Index c = 0; c < size; c += 64 / sizeof(T)) {
            __builtin_prefetch(now[k + LANES < count ? i + LANES : i].key + offset + c);
            __builtin_prefetch(now[i].value + key_head * value_step + c, 0, 2);
          }
      over_vectors(size, [&](Index c, Index rest) ALWAYS_INLINE {
        const Floats own = load(rows[h] + c);
        UNROLLED for (int i = 0; i < LANES; i++)
          sums[i] = multiply_add(own, load(now[i].key + offset + c, rest), sums[i]);
      });
      store(scores[h] + k, sum_of_each(sums));
    }
  Buffer bias(scene.keys);
  for (Index h = 0; h < heads; h++) {
    if (scene.bias) {
      read(scene.bias, scene.bias.at(scene.number, first_head + h, q), scene.keys, bias);
      for (Index k = 0; k < count; k++) scores[h][k] += bias[seen[k].number];
    }
    const Exponentials sums = exponentiate(scores[h], count);
    scale_by(scores[h], count, sums.inverse());
    if (totals) *totals.as<float>(totals.at(scene.number, q, first_head + h)) = sums.log_sum();
    clear(rows[h], wide);
  }
  for (Index k = 0; k < count; k += LANES)
    for (Index h = 0; h < heads; h++) {
      const Index offset = (first_head + h) / group * value_step;
      const Seen* now = &seen[k];
      float *row = rows[h], *weights = scores[h] + k;
      over_vectors(size, [=](Index c, Index rest) ALWAYS_INLINE {
        Floats sums[2] = {load(row + c)};
        UNROLLED for (int i = 0; i < LANES; i++) {
          const Floats value = load(now[i].value + offset + c, rest);
          sums[i % 2] = multiply_add(all(weights[i]), value, sums[i % 2]);
        }
        store(row + c, sums[0] + sums[1]);
      });
    }
  for (Index h = 0; h < heads; h++) scene.result.write_from(rows.from(h, 0), q, 1, first_head + h);
}

inline void attend(const std::vector<Scene>& scenes, Tensor totals) {
  struct Task { const Scene* scene; Index key_head, key_heads, part, parts; };
  std::vector<Task> tasks;
  Index values = 0;
  for (const Scene& scene : scenes) {
    const Index heads = scene.key_heads(), wanted = count_of(2 * threads, scenes.size());
    values += scene.queries * scene.keys * heads * scene.size();
    if (scene.queries < WORTH_PACKING) {
      // A token's heads lie side by side, so they are read together unless threads would idle.
      for (Index head = 0, each = count_of(heads, wanted); head < heads; head += each)
        tasks.push_back({&scene, head, least(each, heads - head), 0, 0});
    } else {
      const Index parts = least(count_of(wanted, heads), count_of(scene.queries, QUERY_BLOCK));
      for (Index n = 0; n < heads * parts; n++)
        tasks.push_back({&scene, n / parts, 1, n % parts, parts});
    }
  }
  in_turns(tasks.size(), values, [&](Index number) {
    const Task& task = tasks[number];
    const Scene& scene = *task.scene;
    if (task.parts)
      return with_words(scene.key.tensor.type, [&](auto word) {
        attend_in_blocks<decltype(word)>(scene, task.key_head, task.part, task.parts, totals);
      });
    typed(scene.key.tensor, 0, [&, group = scene.group()](auto* keys) {
      using T = std::remove_pointer_t<decltype(keys)>;
      for (Index q = 0; q < scene.queries; q++)
        attend_in_place<T>(scene, q, task.key_head * group, task.key_heads * group, totals);
    });
  });
}

inline void attention(Tensor query, Tensor key, Tensor value, Tensor labels, float scale,
                      Tensor bias, Tensor result, Tensor totals) {
  std::vector<Scene> scenes;
  for (Index b = 0; b < query.size[0]; b++)
    scenes.push_back(scene_of(b, query, key, value, labels, scale, bias, result));
  attend(scenes, totals);
}

inline void paged_attention(Tensor query, Tensor keys, Tensor values, Tensor block_tables,
                            Tensor documents, Tensor rows, Tensor positions, float scale,
                            Tensor result) {
  const Index *row = rows.as<Index>(), *position = positions.as<Index>(), tokens = query.size[0];
  std::vector<Scene> scenes;
  for (Index first = 0, end = 1; first < tokens; first = end++) {
    while (end < tokens && row[end] == row[first] && position[end] == position[end - 1] + 1) end++;
    const Index *blocks = block_tables.as<Index>(block_tables.at(row[first]));
    const Index length = position[end - 1] + 1;
    scenes.push_back({{query, query.at(first)}, {keys, 0, blocks}, {values, 0, blocks},
                      {result, result.at(first)}, end - first, length, true,
                      labels_of(documents, row[first], length), scale});
  }
  attend(scenes, {});
}
