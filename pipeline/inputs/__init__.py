"""From the files that `input` names to rows, and from a row to its request."""
