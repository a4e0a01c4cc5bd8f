"""The benchmark suite: targets with known answers, and the cost of sampling each accurately."""
