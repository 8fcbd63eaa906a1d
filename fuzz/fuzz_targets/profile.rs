//! Any text is either refused or gives a policy that survives being shown and loaded again.
#![no_main]

use qharden::Policy;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // `extends` could name any file of this machine, a pipe that never ends included.
    if text.contains("extends") {
        return;
    }
    if let Ok(policy) = Policy::from_toml("fuzz", text) {
        let shown = policy.to_toml();
        let again = Policy::from_toml("fuzz", &shown).unwrap_or_else(|error| panic!("{error}\n{shown}"));
        assert_eq!(again.sha256(), policy.sha256(), "{shown}");
    }
});
