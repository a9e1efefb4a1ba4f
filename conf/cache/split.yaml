# TurboQuant with one more bit for each page's loudest channels.
codec: split
bits: 4             # keys and values can each have a half bit
key_bits: null      # these two override `bits` for one side
value_bits: null
