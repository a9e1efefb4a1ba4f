// Backend.expand. Block (page, head, lane) decodes that page.

DECLARE_SHARED CodecSpace space;
const DEVICE uint* page = pages + page_offset(lanes[BLOCK.z * lanes_shape[1] + TABLE + BLOCK.x], BLOCK.y);
const size_t at = ((size_t(BLOCK.z) * HEADS + BLOCK.y) * BLOCKS.x + BLOCK.x) * PAGE * DIM;
decode_side<true, KEY_BITS>(keys + at, page, space, THREAD_INDEX, rotation);
decode_side<false, VALUE_BITS>(values + at, page + KEY_WORDS, space, THREAD_INDEX, rotation);
