#!/usr/bin/env bash
# Prints the table of docs/verify.md: the same probes put to no sandbox, bubblewrap and each posture.
# Usage: benches/compare.sh [PATH-TO-QHARDEN]
set -euo pipefail
qharden=${1:-qharden}
bwrap='bwrap --unshare-all --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64'
bwrap+=' --proc /proc --dev /dev --tmpfs /tmp --new-session --clearenv --die-with-parent {}'

verify() { "$qharden" verify --format json "$@" || [ $? = 1 ]; }
{
    verify --runner '{}'
    verify --posture bounded
    verify --posture namespaced
    verify --runner "$bwrap"
    verify --posture hardened
} | python3 -c '
import json, sys
runs = [{p["id"]: p["outcome"] for p in json.loads(line)["results"][0]["probes"]} for line in sys.stdin]
shared = [probe for probe in runs[0] if all(probe in run for run in runs)]
groups = {}
for probe in shared:
    groups.setdefault(probe.split(".")[0], []).append(probe)
print("| Group | Probes | No sandbox | `bounded` | `namespaced` | bubblewrap | `hardened` |")
print("|---" * 7 + "|")
for name, probes in [*groups.items(), ("**all**", shared)]:
    count = lambda run, outcome: sum(run[probe] == outcome for probe in probes)
    cells = ["%d / %d" % (count(run, "held"), count(run, "breached")) for run in runs]
    print("|", " | ".join([name, str(len(probes)), *cells]), "|")
'
