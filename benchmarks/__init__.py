"""Speed, memory and accuracy, beside peers. See docs/benchmarks.md."""
