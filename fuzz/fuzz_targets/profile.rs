//! The profile parser, and the way from a profile to OCI JSON.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| qharden::fuzzing::profile(data));
