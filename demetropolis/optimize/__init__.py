"""Multi-start optimization of the log density. It knows no chains."""
