# Uncompressed. It accepts and ignores the widths, so that a sweep over them can include it.
codec: full
