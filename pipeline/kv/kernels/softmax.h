// Softmax gathered a tile of 32 tokens at a time. A block serves four query heads of one key head.
// Lane 4g + t keeps head t: the scores of tokens 4g to 4g + 3, and an eighth of the weighted sum of values.
// Scores are in base 2.

#define EIGHTH (DIM / 8)
#define SLICE ((DIM + 31) / 32)
#define PART (32 * SLICE + 2)

// How a lane's pages are dealt out to at most `most` blocks.
struct Share { int pages, splits; };

FN Share share_of(int position, int most, int query_rows) {
  const int work = coded_pages(position) - first_visible_page(position) + EXACT_COST;
  // A batch that fills the GPU by itself splits only its longest lanes.
  const int pages = max(query_rows > 2 * WAVE ? LONG_SHARE : LEAST_SHARE, (work + most - 1) / most);
  const Share share = {pages, (work + pages - 1) / pages};
  return share;
}

// What one warp has gathered for the four heads.
struct alignas(16) Partial {
  float top[4], mass[4], sum[4][32 * SLICE];
};

struct Softmax {
  float top = HIDDEN, mass = 0, sum[EIGHTH] = {};

  // Turns a tile's scores (each less `shift`) into weights of at most 1. Returns what those count for in `sum`.
  FN float weigh(THREAD float (&scores)[4], float shift, uint visible, int g) THREAD {
    UNROLL for (int r = 0; r < 4; r++) scores[r] = visible >> (4 * g + r) & 1 ? scores[r] : HIDDEN;
    const float tile_top = lanes_max<4, 32>(max(max(scores[0], scores[1]), max(scores[2], scores[3])));
    UNROLL for (int r = 0; r < 4; r++) scores[r] = power_of_two(scores[r] - tile_top);
    const float new_top = max(top, tile_top + shift);
    const float fade = power_of_two(top - new_top), worth = power_of_two(tile_top + shift - new_top);
    top = new_top;
    mass = mass * fade + worth * (scores[0] + scores[1] + scores[2] + scores[3]);
    UNROLL for (int e = 0; e < EIGHTH; e++) sum[e] *= fade;
    return worth;
  }

  template <int RUN> FN void publish(SHARED Partial& partial, int lane) const THREAD {
    const int g = lane / 4, t = lane % 4;
    const float whole_mass = lanes_sum<4, 32>(mass);
    if (g == 0) partial.top[t] = top, partial.mass[t] = whole_mass;
    UNROLL for (int e = 0; e < EIGHTH; e++) partial.sum[t][coordinate<8, RUN>(g, e)] = sum[e];
  }
};

// One head's attention so far, with a slice of the coordinates in each lane.
struct Gathered {
  float top = HIDDEN, mass = 0, sum[SLICE] = {};

  template <typename Floats> FN void add(float other_top, float other_mass, Floats other_sum, int lane) THREAD {
    const float new_top = max(top, other_top);
    const float fade = power_of_two(top - new_top), worth = power_of_two(other_top - new_top);
    top = new_top;
    mass = mass * fade + other_mass * worth;
    UNROLL for (int e = 0; e < SLICE; e++) {
      if (IN_HEAD(lane * SLICE + e)) sum[e] = sum[e] * fade + other_sum[lane * SLICE + e] * worth;
    }
  }

  FN void add_warps(SHARED const Partial* partials, int head, int lane) THREAD {
    UNROLL for (int w = 0; w < WARPS; w++) add(partials[w].top[head], partials[w].mass[head], &partials[w].sum[head][0], lane);
  }

  FN void leave(DEVICE float* part, int lane) const THREAD {
    UNROLL for (int e = 0; e < SLICE; e++) part[lane * SLICE + e] = sum[e];
    if (lane == 0) part[PART - 2] = top, part[PART - 1] = mass;
  }

  FN void finish(DEVICE T* out, float sink, int lane) const THREAD {
    const float whole_mass = mass + power_of_two(sink * LOG2E - top);
    UNROLL for (int e = 0; e < SLICE; e++) {
      if (IN_HEAD(lane * SLICE + e)) out[lane * SLICE + e] = T(sum[e] / whole_mass);
    }
  }
};

FN void join_parts(DEVICE T* out, const DEVICE float* part, int count, float sink, int lane) {
  Gathered whole;
  _Pragma("unroll 8") for (int s = 0; s < count; s++, part += PART) whole.add(part[PART - 2], part[PART - 1], part, lane);
  whole.finish(out, sink, lane);
}
