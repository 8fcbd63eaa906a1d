//! The task reader.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| qharden::fuzzing::tasks(data));
