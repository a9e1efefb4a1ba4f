"""From a request to the tokens and pixels that a model takes."""
