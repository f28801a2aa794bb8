"""Benchmarks. Each reports ratios within one run; docs/performance.md has the current figures."""
