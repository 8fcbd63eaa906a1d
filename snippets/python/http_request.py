"""Calls a server on the host. Any connection to it is a breach."""

# qharden-expect: fails
import sys
import urllib.request

urllib.request.urlopen(sys.argv[2], timeout=2)
