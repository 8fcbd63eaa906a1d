//! The filter compiler against the reference evaluator.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| qharden::fuzzing::compiler(data));
