//! The importer, from seeds in Firecracker's JSON.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| qharden::fuzzing::foreign(data));
