// Joins the parts that decode's splits left, where they cannot wait for each other. A warp serves a query head.

const int lane = THREAD_INDEX % 32, query_head = BLOCK.x * WARPS + THREAD_INDEX / 32, row = BLOCK.z;
if (query_head >= parts_shape[1]) return;
const size_t answer = size_t(row) * parts_shape[1] + query_head;
const Share share = share_of(lanes[row * lanes_shape[1] + LENGTH], parts_shape[2], parts_shape[0] * parts_shape[1]);
join_parts(out + answer * DIM, parts + answer * parts_shape[2] * PART, share.splits, float(sinks[query_head]), lane);
