//! Compares a task's stdout with the expected.

use qharden_policy::text::quoted;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Whitespace {
    /// Every byte counts
    Exact,
    /// White space at the end of a line, and of the output, does not count
    #[default]
    Trim,
    /// Only the words count
    Ignore,
}

impl Whitespace {
    /// Where the two first differ, if they do.
    pub(crate) fn difference(self, actual: &[u8], expected: &[u8]) -> Option<String> {
        let (mut actual, mut expected) = (self.pieces(actual), self.pieces(expected));
        let unit = if self == Whitespace::Ignore { "word" } else { "line" };
        let show = |piece: Option<&[u8]>| {
            piece.map_or("nothing".to_owned(), |piece| quoted(&*String::from_utf8_lossy(piece)))
        };
        let pairs = std::iter::repeat_with(|| (actual.next(), expected.next()))
            .take_while(|pair| *pair != (None, None));
        let (number, (found, wanted)) = (1..).zip(pairs).find(|(_, (found, wanted))| found != wanted)?;
        Some(format!("{unit} {number} of stdout is {}, and {} was expected", show(found), show(wanted)))
    }

    fn pieces<'a>(self, text: &'a [u8]) -> Box<dyn Iterator<Item = &'a [u8]> + 'a> {
        match self {
            Whitespace::Exact => Box::new(text.split_inclusive(|byte| *byte == b'\n')),
            Whitespace::Trim => {
                Box::new(text.trim_ascii_end().split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end))
            }
            Whitespace::Ignore => {
                Box::new(text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Whitespace::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(qharden_policy::testing::seeded(2000))]
        #[test]
        fn each_way_accepts_all_that_a_stricter_one_does(a in "[ab \r\n]{0,4}", b in "[ab \r\n]{0,4}") {
            let [exact, trim, ignore] = [Exact, Trim, Ignore].map(|way| way.difference(a.as_bytes(), b.as_bytes()).is_none());
            prop_assert_eq!((exact, ignore), (a == b, a.split_whitespace().eq(b.split_whitespace())));
            prop_assert!(exact <= trim && trim <= ignore);
        }
    }
}
