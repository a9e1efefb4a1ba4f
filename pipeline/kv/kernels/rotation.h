// rotation.py, for a vector that LANES neighbouring lanes hold, N coordinates each in turns of RUN.

#if COMPRESSED && (DIM & (DIM - 1)) == 0

template <int LANES, int RUN, int N> FN void flip_signs(THREAD float (&x)[N], int lane) {
  UNROLL for (int i = 0; i < N; i++) {
    const int d = coordinate<LANES, RUN>(lane % LANES, i);
    x[i] = as_float(as_bits(x[i]) ^ SIGNS[d / 32] >> d % 32 << 31);
  }
}

// Each bit of a coordinate's number takes one round of butterflies, within a lane or between lanes.
template <bool FORWARD, int LANES, int RUN, int N> FN void rotate_vector(THREAD float (&x)[N], int lane, const DEVICE float*) {
  if (FORWARD) flip_signs<LANES, RUN>(x, lane);
  UNROLL for (int bit = 1; bit < N; bit *= 2) {
    UNROLL for (int i = 0; i < N; i++) {
      if (i & bit) continue;
      const float a = x[i], b = x[i | bit];
      x[i] = a + b;
      x[i | bit] = a - b;
    }
  }
  UNROLL for (int bit = 1; bit < LANES; bit *= 2) {
    const float own_sign = lane & bit ? -1.f : 1.f;
    UNROLL for (int i = 0; i < N; i++) x[i] = own_sign * x[i] + from_partner(x[i], bit);
  }
  UNROLL for (int i = 0; i < N; i++) x[i] *= INVERSE_ROOT_DIM;
  if (!FORWARD) flip_signs<LANES, RUN>(x, lane);
}

#elif COMPRESSED

// `rotation` is the matrix, then its transpose.
template <bool FORWARD, int LANES, int RUN, int N>
FN void rotate_vector(THREAD float (&x)[N], int lane, const DEVICE float* rotation) {
  float turned[N] = {};
  ROLLED for (int other = 0; other < LANES; other++) {
    UNROLL for (int j = 0; j < N; j++) {
      const float given = from_lane(x[j], lane / LANES * LANES + other);
      const int from = coordinate<LANES, RUN>(other, j);
      UNROLL for (int i = 0; i < N; i++) {
        const int to = coordinate<LANES, RUN>(lane % LANES, i);
        if (IN_HEAD(from) && IN_HEAD(to)) turned[i] += given * rotation[((FORWARD ? 0 : DIM) + from) * DIM + to];
      }
    }
  }
  UNROLL for (int i = 0; i < N; i++) x[i] = turned[i];
}

#endif
