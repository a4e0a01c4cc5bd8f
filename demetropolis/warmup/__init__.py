"""The warm-up stages."""
