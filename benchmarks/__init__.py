"""The benchmark suite, and the workloads that tools/compare.py runs beside other SDKs."""
