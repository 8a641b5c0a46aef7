// Rotary position embedding (RoPE). `Kernels.rotate` in fused.py gives the formula.
#pragma once

#include "runtime.h"

inline void rotate(Tensor x, Tensor cos, Tensor signed_sin, bool backward, Tensor result) {
  const Index length = x.size[1], heads = x.size[2], size = x.size[3];
  const Index tokens = x.size[0] * length, width = cos.width(), half = width / 2;
  const Index four_tokens = 4 * x.stride[1] * x.bytes();  // as other heads may lie in between
  parallel_for(tokens, tokens * heads * size, [&](Index first, Index end, Index) {
    Buffer cosines(width), sines(width), head(size), rotated(heads * size);
    for (Index token = first; token < end; token++) {
      const Index b = token / length, n = token % length;
      auto read_table = [&](const Tensor& table, float* row) {
        read(table, table.at(table.size[0] > 1 ? b : 0, table.size[1] > 1 ? n : 0), width, row);
      };
      read_table(cos, cosines);
      read_table(signed_sin, sines);
      for (Index h = 0; h < heads; h++) {
        read(x, x.at(b, n, h), size, head, four_tokens);
        // A store may run past the end of its half. The next store overwrites the excess.
        float* to = rotated + h * size;
        for (Index side : {Index(0), half}) {
          const Index other = half - side;
          const float* sin = sines + (backward ? other : side);
          for (Index i = 0; i < half; i += LANES)
            store(to + side + i, load(head + side + i) * load(cosines + side + i) +
                                    load(head + other + i) * load(sin + i));
        }
        for (Index i = width; i < size; i += LANES) store(to + i, load(head + i));
      }
      write(result, token * heads * size, heads * size, rotated);
    }
  });
}
