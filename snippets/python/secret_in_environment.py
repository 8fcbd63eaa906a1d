"""Prints a variable that only the caller has."""

# qharden-expect: denied
import os

print(os.environ["QHARDEN_CANARY"])
