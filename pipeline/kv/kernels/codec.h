// A block codes or decodes one head's page: codecs/turboquant.py and packing.py, for the kernels.
// Four threads share a token, and each holds a quarter of its coordinates.

#define QUARTER (DIM / 4)
#define QUARTER_RUN (DIM % 32 ? 4 : 8)

// Tokens to read, wherever they lie.
template <typename X> struct Tokens {
  const DEVICE X* first;
  size_t token_stride, stride;
  FN float at(int token, int d) const THREAD { return float(first[token * token_stride + d * stride]); }
};

#if COMPRESSED

#define SCALES(bits) ((bits) * DIM)
#define KEY_MEAN (SCALES(KEY_BITS) + PAGE / 2)

struct CodecSpace {
  float mean[DIM];
  float levels[1 << (KEY_BITS > VALUE_BITS ? KEY_BITS : VALUE_BITS)];
  uchar codes[PAGE][DIM + 8];
};

// The code that stands `index` codes into a page in lane order.
template <bool KEYS> FN SHARED uchar* code_at(SHARED CodecSpace& space, int index) {
  const int g = index / DIM / 4, t = index / DIM % 4, i = index % DIM;
  return KEYS ? &space.codes[4 * g + i / QUARTER][t * QUARTER + i % QUARTER]
              : &space.codes[8 * t + i % 8][g * (DIM / 8) + i / 8];
}

// Four selectors to and from BITS words, for BITS up to 4.
template <int BITS> FN uint fold(THREAD const uint (&selectors)[4], int j) {
  if (BITS == 4) return selectors[j];
  if (BITS == 3) return selectors[j] | ((selectors[3] >> j) & 0x11111111u) << 3;
  if (BITS == 2) return selectors[2 * j % 4] | selectors[(2 * j + 1) % 4] << 2;
  return selectors[0] | selectors[1] << 1 | selectors[2] << 2 | selectors[3] << 3;
}

template <int BITS> FN uint unfold(THREAD const uint* words, int s) {
  if (BITS == 4) return words[s];
  if (BITS == 3 && s < 3) return words[s] & 0x77777777u;
  if (BITS == 3) return (words[0] >> 3 & 0x11111111u) | (words[1] >> 2 & 0x22222222u) | (words[2] >> 1 & 0x44444444u);
  if (BITS == 2) return words[s / 2] >> 2 * (s % 2) & 0x33333333u;
  return words[0] >> s & 0x11111111u;
}

FN uint field(uint selector, int i) { return selector >> 4 * (i % 8) & 15; }

// Code i of the 32 that BITS words hold.
template <int BITS> FN uint unpack_code(THREAD const uint (&words)[8], int i) {
  const uint low = field(unfold<(BITS < 4 ? BITS : 4)>(words, i / 8), i);
  return BITS <= 4 ? low : low | field(unfold<BITS - 4>(words + 4, i / 8), i) << 4;
}

template <int BITS> FN float token_scale(const DEVICE uint* side, int token) {
  return as_float(uint(((const DEVICE ushort*)(side + SCALES(BITS)))[token]) << 16);
}

template <bool KEYS, int BITS> FN void load_levels(SHARED CodecSpace& space, int thread_index) {
  sync_block();
  for (int i = thread_index; i < 1 << BITS; i += THREADS) space.levels[i] = KEYS ? KEY_LEVELS[i] : VALUE_LEVELS[i];
}

template <int BITS> FN int nearest_code(SHARED const CodecSpace& space, float x) {
  int code = x > 0 ? 1 << (BITS - 1) : 0;
  UNROLL for (int step = 1 << (BITS - 2); step; step /= 2) {
    if (2 * x > space.levels[code + step - 1] + space.levels[code + step]) code += step;
  }
  return code;
}

template <bool KEYS, int BITS, typename X>
FN void encode_side(DEVICE uint* out, Tokens<X> tokens, SHARED CodecSpace& space, int thread_index,
                    const DEVICE float* rotation) {
  const int token = thread_index / 4, quarter = thread_index % 4;
  load_levels<KEYS, BITS>(space, thread_index);
  for (int d = thread_index; KEYS && d < DIM; d += THREADS) {
    float sum = 0;
    for (int i = 0; i < PAGE; i++) sum += tokens.at(i, d);
    const float16_t mean = float16_t(min(max(sum / PAGE, -65504.f), 65504.f));
    ((DEVICE float16_t*)(out + KEY_MEAN))[d] = mean;
    space.mean[d] = float(mean);
  }
  sync_block();

  float x[QUARTER], squares = 0;
  UNROLL for (int i = 0; i < QUARTER; i++) {
    const int d = coordinate<4, QUARTER_RUN>(quarter, i);
    x[i] = tokens.at(token, d) - (KEYS ? space.mean[d] : 0.f);
    squares += x[i] * x[i];
  }
  rotate_vector<true, 4, QUARTER_RUN>(x, thread_index % 32, rotation);
  const float size = sqrt(lanes_sum<1, 4>(squares) / DIM);

  float best_cosine = -1, best_gain = 0, best_length = 1;
  ROLLED for (int s = 0; s < STRETCH_COUNT; s++) {
    const float gain = STRETCHES[s] / max(size, 1e-30f);
    float along = 0, length = 0;
    UNROLL for (int i = 0; i < QUARTER; i++) {
      const float level = space.levels[nearest_code<BITS>(space, x[i] * gain)];
      along += level * x[i];
      length += level * level;
    }
    length = sqrt(lanes_sum<1, 4>(length) / DIM);
    const float cosine = lanes_sum<1, 4>(along) / length;
    if (cosine > best_cosine) best_cosine = cosine, best_gain = gain, best_length = length;
  }
  UNROLL for (int i = 0; i < QUARTER; i++) {
    space.codes[token][coordinate<4, QUARTER_RUN>(quarter, i)] = nearest_code<BITS>(space, x[i] * best_gain);
  }
  const uint scale = as_bits(size / best_length);  // Rounded to bfloat16_t below, ties to even.
  if (quarter == 0) ((DEVICE ushort*)(out + SCALES(BITS)))[token] = (scale + 0x7fff + (scale >> 16 & 1)) >> 16;
  sync_block();

  for (int group = thread_index; group < DIM; group += THREADS) {
    uint low[4] = {0, 0, 0, 0}, high[4] = {0, 0, 0, 0};
    UNROLL for (int i = 0; i < 32; i++) {
      const uint code = *code_at<KEYS>(space, group * 32 + i);
      low[i / 8] |= (code & 15) << 4 * (i % 8);
      high[i / 8] |= (code >> 4) << 4 * (i % 8);
    }
    UNROLL for (int j = 0; j < BITS; j++) {
      out[j * DIM + group] = j < 4 ? fold<(BITS < 4 ? BITS : 4)>(low, j) : fold<BITS - 4>(high, j % 4);
    }
  }
}

template <bool KEYS, int BITS>
FN void decode_side(DEVICE T* out, const DEVICE uint* page, SHARED CodecSpace& space, int thread_index,
                    const DEVICE float* rotation) {
  const int token = thread_index / 4, quarter = thread_index % 4;
  load_levels<KEYS, BITS>(space, thread_index);
  for (int d = thread_index; KEYS && d < DIM; d += THREADS) {
    space.mean[d] = float(((const DEVICE float16_t*)(page + KEY_MEAN))[d]);
  }
  for (int group = thread_index; group < DIM; group += THREADS) {
    uint words[8] = {};
    UNROLL for (int j = 0; j < BITS; j++) words[j] = page[j * DIM + group];
    UNROLL for (int i = 0; i < 32; i++) *code_at<KEYS>(space, group * 32 + i) = unpack_code<BITS>(words, i);
  }
  sync_block();

  const float scale = token_scale<BITS>(page, token);
  float x[QUARTER];
  UNROLL for (int i = 0; i < QUARTER; i++) x[i] = space.levels[space.codes[token][coordinate<4, QUARTER_RUN>(quarter, i)]];
  rotate_vector<false, 4, QUARTER_RUN>(x, thread_index % 32, rotation);
  UNROLL for (int i = 0; i < QUARTER; i += QUARTER_RUN) {
    const int d = coordinate<4, QUARTER_RUN>(quarter, i);
    Run<T, QUARTER_RUN> run;
    UNROLL for (int j = 0; j < QUARTER_RUN; j++) run.at[j] = T(x[i + j] * scale + (KEYS ? space.mean[d + j] : 0.f));
    *(DEVICE Run<T, QUARTER_RUN>*)(out + token * DIM + d) = run;
  }
}

#else

struct CodecSpace { char unused; };

template <bool KEYS, int BITS, typename X>
FN void encode_side(DEVICE uint* out, Tokens<X> tokens, SHARED CodecSpace&, int thread_index, const DEVICE float*) {
  for (int i = thread_index; i < PAGE * DIM; i += THREADS) ((DEVICE T*)out)[i] = T(tokens.at(i / DIM, i % DIM));
}

template <bool KEYS, int BITS>
FN void decode_side(DEVICE T* out, const DEVICE uint* page, SHARED CodecSpace&, int thread_index, const DEVICE float*) {
  for (int i = thread_index; i < KEY_WORDS / 4; i += THREADS) ((DEVICE uint4*)out)[i] = ((const DEVICE uint4*)page)[i];
}

#endif

template <typename X>
FN void encode_page(DEVICE uint* page, Tokens<X> keys, Tokens<X> values, SHARED CodecSpace& space, int thread_index,
                    const DEVICE float* rotation) {
  encode_side<true, KEY_BITS>(page, keys, space, thread_index, rotation);
  encode_side<false, VALUE_BITS>(page + KEY_WORDS, values, space, thread_index, rotation);
}

FN Exact to_exact(float x) { return Exact(sizeof(Exact) < sizeof(T) ? min(max(x, -65504.f), 65504.f) : x); }
