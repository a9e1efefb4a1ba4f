// Backend.causal. The queries of one key head, token by token and head by head, are the rows of the products.
// Block (x, head, lane) takes 64 of them, the latest first, since those have most to read.

alignas(16) __shared__ T key_tile[TILE][PADDED];
alignas(16) __shared__ T value_tile[TILE][PADDED];
const int query_heads = q_shape[2], served = query_heads / HEADS;
const float gain = scale[0] * LOG2E;
const int thread_index = THREAD_INDEX, lane = thread_index % 32, g = lane / 4, t = lane % 4;
const int head = BLOCK.y, row = BLOCK.z, tokens = q_shape[1], past = past_keys_ndim == 4 ? past_keys_shape[2] : 0;
const int first_query = (BLOCKS.x - 1 - BLOCK.x) * 64, query_count = tokens * served;

const size_t context_at = (size_t(past_keys_shape[0] > 1 ? row : 0) * HEADS + head) * past * DIM;
const size_t own_at = (size_t(row) * tokens * HEADS + head) * DIM;
const Side keys = {past_keys + context_at, k + own_at, past, past + tokens};
const Side values = {past_values + context_at, v + own_at, past, past + tokens};
const int earliest = past + first_query / served, latest = past + (min(first_query + 64, query_count) - 1) / served;
const int begin = max(0, oldest_visible(earliest));
keys.start_tile(key_tile, begin, thread_index);

int query[2], position[2];
size_t at[2];
uint fragments[DIM / 16][4];
UNROLL for (int h = 0; h < 2; h++) {
  query[h] = first_query + thread_index / 32 * 16 + 8 * h + g;
  const int held = min(query[h], query_count - 1);
  position[h] = past + held / served;
  at[h] = ((size_t(row) * tokens + held / served) * query_heads + head * served + held % served) * DIM + 2 * t;
  UNROLL for (int d = 0; d < DIM; d += 8) fragments[d / 16][h + d % 16 / 4] = *(const uint*)(q + at[h] + d);
}

float top[2] = {HIDDEN, HIDDEN}, mass[2] = {}, sum[DIM / 8][4] = {};
uint b[4];
ROLLED for (int first = begin; first <= latest; first += TILE) {
  finish_copies();
  sync_block();
  values.start_tile(value_tile, first, thread_index);
  float scores[TILE / 8][4] = {};
  UNROLL for (int d = 0; d < DIM; d += 16) {
    UNROLL for (int n = 0; n < TILE / 8; n += 2) {
      load_matrices(b, &key_tile[8 * n + lane / 16 * 8 + lane % 8][d + (lane & 8)]);
      multiply(scores[n], fragments[d / 16], b[0], b[1]);
      multiply(scores[n + 1], fragments[d / 16], b[2], b[3]);
    }
  }
  finish_copies();
  sync_block();
  if (first + TILE <= latest) keys.start_tile(key_tile, first + TILE, thread_index);

  if (first + TILE > earliest || first < oldest_visible(latest)) {
    UNROLL for (int i = 0; i < TILE / 2; i++) {
      const int j = first + i / 4 * 8 + 2 * t + i % 2, now = position[i / 2 % 2];
      if (j > now || j < oldest_visible(now)) scores[i / 4][i % 4] = -__int_as_float(0x7f800000);
    }
  }
  UNROLL for (int h = 0; h < 2; h++) {
    float tile_top = HIDDEN;
    UNROLL for (int n = 0; n < TILE / 8; n++) tile_top = max(tile_top, max(scores[n][2 * h], scores[n][2 * h + 1]));
    const float new_top = max(top[h], lanes_max<1, 4>(tile_top) * gain), fade = power_of_two(top[h] - new_top);
    top[h] = new_top;
    mass[h] *= fade;
    UNROLL for (int i = 0; i < DIM / 4; i++) sum[i / 2][2 * h + i % 2] *= fade;
    UNROLL for (int i = 0; i < TILE / 4; i++) {
      float& score = scores[i / 2][2 * h + i % 2];
      score = power_of_two(score * gain - new_top);
      mass[h] += score;
    }
  }
  UNROLL for (int n = 0; n < TILE / 8; n += 2) {
    const uint weights[4] = {pair(scores[n][0], scores[n][1]), pair(scores[n][2], scores[n][3]),
                             pair(scores[n + 1][0], scores[n + 1][1]), pair(scores[n + 1][2], scores[n + 1][3])};
    UNROLL for (int d = 0; d < DIM; d += 16) {
      load_transposed(b, &value_tile[8 * n + lane % 16][d + lane / 16 * 8]);
      multiply(sum[d / 8], weights, b[0], b[1]);
      multiply(sum[d / 8 + 1], weights, b[2], b[3]);
    }
  }
}

UNROLL for (int h = 0; h < 2; h++) {
  const float sink = power_of_two(float(sinks[head * served + query[h] % served]) * LOG2E - top[h]);
  const float inverse = 1 / (lanes_sum<1, 4>(mass[h]) + sink);
  UNROLL for (int d = 0; d < DIM; d += 8) {
    const uint both = pair(sum[d / 8][2 * h] * inverse, sum[d / 8][2 * h + 1] * inverse);
    if (query[h] < query_count) *(uint*)(out + at[h] + d) = both;
  }
}
