"""Speed, beside the loops that people write. Run: python -m benchmarks --help"""
