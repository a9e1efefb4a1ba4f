// Flash attention for prefill, for any lengths with no planning.

#define TILE (DIM > 128 ? 32 : 64)
#define PADDED (DIM + 8)  // Keeps the rows that one matrix load reads in different banks.

// The keys or values of one head: a context that the batch may share, then the lane's own.
struct Side {
  const T *context, *own;
  int context_length, length;

  FN void start_tile(T (&tile)[TILE][PADDED], int first, int thread_index) const {
    UNROLL for (int step = 0; step < TILE * DIM / 8; step += THREADS) {
      const int r = (step + thread_index) / (DIM / 8), d = (step + thread_index) % (DIM / 8) * 8;
      const int j = min(first + r, length - 1);
      const T* token = j < context_length ? context + size_t(j) * DIM : own + size_t(j - context_length) * HEADS * DIM;
      start_copy(&tile[r][d], token + d, first + r < length);
    }
  }
};
