"""Good code runs."""

# qharden-expect: passes
print(sum(range(100)))
