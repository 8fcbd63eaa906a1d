"""Prints up to 100 MB."""

# qharden-expect: limit output
for _ in range(100_000):
    print("x" * 999)
