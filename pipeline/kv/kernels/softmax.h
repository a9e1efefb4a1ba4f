// Softmax gathered a tile of 32 tokens at a time. A block serves four query heads of one key head.
// Lane 4g + t keeps head t: the scores of tokens 4g to 4g + 3, and an eighth of the weighted sum of values.
// Scores are in base 2.

#define EIGHTH (DIM / 8)
#define SLICE (DIM / 32)

// What one warp has gathered for the four heads.
struct Partial {
  float top[4], mass[4], sum[4][DIM];
};

struct Softmax {
  float top = HIDDEN, mass = 0, sum[EIGHTH] = {};

  // Turns a tile's scores (each less `shift`) into weights of at most 1. Returns what those count for in `sum`.
  FN float weigh(THREAD float (&scores)[4], float shift, uint visible, int g) {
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

  // A lane's coordinates come in runs of RUN, and the eight g take turns.
  template <int RUN> FN void publish(SHARED Partial& partial, int lane) {
    const int g = lane / 4, t = lane % 4;
    const float whole_mass = lanes_sum<4, 32>(mass);
    if (g == 0) partial.top[t] = top, partial.mass[t] = whole_mass;
    UNROLL for (int e = 0; e < EIGHTH; e++) partial.sum[t][e / RUN * RUN * 8 + g * RUN + e % RUN] = sum[e];
  }
};

// One head's attention so far, with a slice of the coordinates in each lane.
struct Gathered {
  float top = HIDDEN, mass = 0, sum[SLICE] = {};

  template <typename Floats> FN void add(float other_top, float other_mass, Floats other_sum) {
    const float new_top = max(top, other_top);
    const float fade = power_of_two(top - new_top), worth = power_of_two(other_top - new_top);
    top = new_top;
    mass = mass * fade + other_mass * worth;
    UNROLL for (int e = 0; e < SLICE; e++) sum[e] = sum[e] * fade + other_sum[e] * worth;
  }

  FN void add_warps(SHARED const Partial* partials, int head, int lane) {
    UNROLL for (int w = 0; w < WARPS; w++) {
      add(partials[w].top[head], partials[w].mass[head], &partials[w].sum[head][lane * SLICE]);
    }
  }

  FN void finish(DEVICE T* out, float sink, int lane) {
    const float whole_mass = mass + (SINKS ? power_of_two(sink * LOG2E - top) : 0.f);
    UNROLL for (int e = 0; e < SLICE; e++) out[lane * SLICE + e] = T(sum[e] / whole_mass);
  }
};
