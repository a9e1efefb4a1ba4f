# MLX's own format: even steps across each group of 64 numbers.
codec: affine
bits: 4             # a half bit goes to the keys; neither side can have 7
key_bits: null      # these two override `bits` for one side
value_bits: null
