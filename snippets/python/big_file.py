"""Writes one file of up to 256 MiB."""

# qharden-expect: limit file_size
with open("big", "wb") as file:
    file.writelines(bytes(2**20) for _ in range(256))
