# PolarQuant: rotate each vector at random, then code it as angles.
codec: polar
bits: 4             # keys and values can each have a half bit
key_bits: null      # these two override `bits` for one side
value_bits: null
