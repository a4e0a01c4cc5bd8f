"""Times every feature through the calls that users make: `python -m benchmarks.speed`."""
