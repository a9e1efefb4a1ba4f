# TurboQuant: rotate each vector at random, then code each coordinate with the Lloyd-Max table.
codec: turboquant
bits: 4             # a half bit goes to the keys
key_bits: null      # these two override `bits` for one side
value_bits: null
