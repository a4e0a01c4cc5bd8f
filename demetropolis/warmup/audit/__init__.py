"""The audit: a search for posterior mass that the draws lack."""
