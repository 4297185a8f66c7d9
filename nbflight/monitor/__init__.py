"""The process that watches a job from outside, and how to reach it."""
