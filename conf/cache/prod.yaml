# TurboQuant with one bit of each key spent on a sign sketch, for unbiased attention scores.
codec: prod
bits: 4             # a half bit goes to the keys
key_bits: null      # these two override `bits` for one side
value_bits: null
