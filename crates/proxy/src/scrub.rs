//! Masks a secret in what an upstream sends back, as an error page or an echo service may.

use memchr::memmem;

pub(crate) struct Scrubber<'a> {
    secret: &'a [u8],
    held: Vec<u8>,
}

impl<'a> Scrubber<'a> {
    pub fn new(secret: &'a [u8]) -> Self {
        Self { secret, held: Vec::new() }
    }

    /// What can be passed on once `piece` has come. The length of the stream does not change.
    pub fn pass(&mut self, piece: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(piece);
        let mask = if self.secret.contains(&b'*') { 0 } else { b'*' };
        let found = Vec::from_iter(memmem::find_iter(&self.held, self.secret));
        found.into_iter().for_each(|at| self.held[at..at + self.secret.len()].fill(mask));
        // Holding back only what begins the secret would tell the program when it has guessed a beginning.
        let could_be_secret = |byte: &&u8| (b' '..=b'~').contains(byte);
        let tail = self.held.iter().rev().take(self.secret.len() - 1).take_while(could_be_secret).count();
        let held = self.held.split_off(self.held.len() - tail);
        std::mem::replace(&mut self.held, held)
    }

    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(qharden_policy::testing::seeded(500))]
        #[test]
        fn however_a_stream_is_cut_the_secret_is_masked_and_nothing_else(pieces in proptest::collection::vec("[ab\n]{0,7}", 0..9)) {
            let mut scrubber = Scrubber::new(b"abab");
            let mut passed = Vec::from_iter(pieces.iter().flat_map(|piece| scrubber.pass(piece.as_bytes())));
            passed.extend(scrubber.finish());
            prop_assert_eq!(String::from_utf8(passed).unwrap(), pieces.concat().replace("abab", "****"));
        }
    }

    #[test]
    fn a_whole_line_is_never_held_back() {
        assert_eq!(Scrubber::new(b"data: secret").pass(b"data: sec\n"), b"data: sec\n");
    }
}
