// Backend.decode, in one launch. Block (split, key head and group of four query heads, lane) attends to a share of
// the lane's pages. The last split also adds the new token, attends to the exact block, and codes a page if one is due.

DECLARE_SHARED union { Partial partials[2][WARPS]; CodecSpace codec; } space;
DECLARE_SHARED Queries queries;
constexpr int GROUPS = (QUERY_HEADS / HEADS + 3) / 4;
const int thread_index = THREAD_INDEX, lane = thread_index % 32, warp = thread_index / 32;
const int split = BLOCK.x, head = BLOCK.y / GROUPS, group = BLOCK.y % GROUPS, row = BLOCK.z;
const int info = row * lanes_shape[1], position = lanes[info + LENGTH];
const int coded = coded_pages(position), first = first_visible_page(position), oldest = oldest_visible(position);

const int work = coded - first + EXACT_COST;
const int share = max(LEAST_SHARE, (work + int(BLOCKS.x) - 1) / int(BLOCKS.x)), splits = (work + share - 1) / share;
if (split >= splits) return;
const bool last = split == splits - 1;
const int begin = first + split * share + warp, end = min(coded, first + (split + 1) * share);
int id = begin < end ? lanes[info + table_column(begin)] : 0;
int next_id = begin + WARPS < end ? lanes[info + table_column(begin + WARPS)] : 0;
if (begin < end) expect_page(pages + page_offset(id, head), lane);

// Warp w prepares, and in the end finishes, query head w of the group.
const bool has_query = 4 * group + warp < QUERY_HEADS / HEADS;
const int query_head = head * (QUERY_HEADS / HEADS) + (has_query ? 4 * group + warp : 0);
float query[SLICE];
UNROLL for (int e = 0; e < SLICE; e++) {
  query[e] = float(q[row * q_strides[0] + query_head * q_strides[1] + (lane * SLICE + e) * q_strides[3]]);
}
DEVICE Exact* block = (DEVICE Exact*)exact + exact_offset(lanes[info + SLOT], head);
for (int d = thread_index; last && d < DIM; d += THREADS) {
  const int at = exact_row(position) * DIM + d;
  block[at] = to_exact(float(k[row * k_strides[0] + head * k_strides[1] + d * k_strides[3]]));
  block[EXACT * DIM + at] = to_exact(float(v[row * v_strides[0] + head * v_strides[1] + d * v_strides[3]]));
}
queries.set(warp, query, lane);
sync_block();

Softmax over_pages;
const PageReader reader(queries, lane);
ROLLED for (int page = begin; page < end; page += WARPS) {
  const int later_id = page + 2 * WARPS < end ? lanes[info + table_column(page + 2 * WARPS)] : 0;
  if (page + WARPS < end) expect_page(pages + page_offset(next_id, head), lane);
  reader.attend(over_pages, pages + page_offset(id, head), WINDOW ? ~0u << max(0, oldest - page_start(page)) : ~0u);
  id = next_id, next_id = later_id;
}
over_pages.publish<PageReader::RUN>(space.partials[0][warp], lane);

if (last) {
  // Warps 3 and 2, which had the fewest pages, take the ring's halves, and warp 1 the anchors.
  const int first_row = warp < 2 ? 0 : page_start(warp - 2), seen = exact_position(first_row + lane, coded);
  const uint visible = vote((warp >= 2 || (warp == 1 && lane < ANCHORS)) && seen <= position && seen >= oldest);
  Softmax over_exact;
  if (visible) {
    ExactReader(queries, lane).attend(over_exact, block + first_row * DIM, block + (EXACT + first_row) * DIM, visible);
  }
  over_exact.publish<ExactReader::RUN>(space.partials[1][warp], lane);
}
sync_block();

Gathered gathered;
gathered.add_warps(space.partials[0], warp, lane);
#if COMPRESSED
hadamard(gathered.sum, lane);
UNROLL for (int e = 0; e < SLICE; e++) gathered.sum[e] = flip(gathered.sum[e], lane * SLICE + e);
#endif
if (last) gathered.add_warps(space.partials[1], warp, lane);

const size_t answer = size_t(row) * QUERY_HEADS + query_head;
const float sink = SINKS ? float(sinks[query_head]) : 0.f;
if (splits == 1) {
  if (has_query) gathered.finish(out + answer * DIM, sink, lane);
} else if (has_query) {
  // Each split leaves its part in `parts`, and whichever warp comes last joins them.
  DEVICE float* part = parts + answer * BLOCKS.x * (DIM + 2);
  UNROLL for (int e = 0; e < SLICE; e++) part[split * (DIM + 2) + lane * SLICE + e] = gathered.sum[e];
  if (lane == 0) part[split * (DIM + 2) + DIM] = gathered.top, part[split * (DIM + 2) + DIM + 1] = gathered.mass;
  if (arrives_last((DEVICE uint*)arrivals + answer, splits, lane)) {
    Gathered whole;
    _Pragma("unroll 8") for (int s = 0; s < splits; s++, part += DIM + 2) whole.add(part[DIM], part[DIM + 1], part + lane * SLICE);
    whole.finish(out + answer * DIM, sink, lane);
  }
}

if (last && group == 0 && coded_pages(position + 1) > coded) {
  const DEVICE Exact* due = block + exact_row(page_start(coded)) * DIM;
  const Tokens<Exact> keys = {due, DIM, 1}, values = {due + EXACT * DIM, DIM, 1};
  sync_block();
  encode_page((DEVICE uint*)pages + page_offset(lanes[info + table_column(coded)], head), keys, values, space.codec, thread_index);
}
