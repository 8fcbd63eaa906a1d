//! The importer, from seeds in the JSON of OCI runtimes, Docker and Podman.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| qharden::fuzzing::foreign(data));
