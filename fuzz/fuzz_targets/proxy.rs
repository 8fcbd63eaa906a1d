//! All that the proxy parses: requests, answers, TLS hellos and hosts.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| qharden::fuzzing::proxy(data));
