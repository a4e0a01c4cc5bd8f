"""The built-in moves, and the samplers that combine them."""
