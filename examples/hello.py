"""Shows how little a sandboxed program can see."""

import os

print("Hello from", os.getcwd(), "where I can see:", *sorted(os.listdir()))
