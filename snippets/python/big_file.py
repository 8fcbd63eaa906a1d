"""Writes one file of up to 256 MiB."""

# qharden-expect: limit file_size
with open("big", "wb") as file:
    for _ in range(256):
        file.write(bytes(2**20))
