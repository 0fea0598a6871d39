//! Turns a growing run of bytes into text that is safe to send.
//!
//! The text is the same however the bytes are split: what `from_utf8_lossy` makes of them all, up
//! to the first stop string. It holds back a partial character, and what may yet be a stop string.

#[derive(Debug, Default)]
pub(crate) struct TextStream {
    partial: Vec<u8>,
    held: String,
    decoded_chars: usize,
}

/// Text to send.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Released {
    pub(crate) text: String,
    /// The stop string that follows it. Nothing else does then.
    pub(crate) stop: Option<String>,
}

impl TextStream {
    /// The characters so far, sent or held.
    pub(crate) fn chars(&self) -> usize {
        self.decoded_chars
    }

    /// Whether some whole characters are not sent yet.
    pub(crate) fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Takes the next bytes; `last` says that no more follow. No stop string may be empty.
    pub(crate) fn push(&mut self, bytes: &[u8], stops: &[String], last: bool) -> Released {
        self.partial.extend_from_slice(bytes);
        let whole = self.partial.len() - if last { 0 } else { unfinished(&self.partial) };
        let text = String::from_utf8_lossy(&self.partial[..whole]);
        self.decoded_chars += text.chars().count();
        self.held.push_str(&text);
        self.partial.drain(..whole);

        // The one that ends first, which is the one that a byte at a time would have found.
        let found =
            stops.iter().filter_map(|stop| self.held.find(stop).map(|at| (at + stop.len(), at)));
        if let Some((end, at)) = found.min() {
            let stop = Some(self.held[at..end].into());
            self.held.truncate(at);
            return Released { text: std::mem::take(&mut self.held), stop };
        }
        let may_stop =
            |at: &usize| !last && stops.iter().any(|stop| stop.starts_with(&self.held[*at..]));
        let safe =
            self.held.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(self.held.len());
        Released { text: self.held.drain(..safe).collect(), stop: None }
    }
}

/// The length of the character that `bytes` ends in the middle of.
fn unfinished(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let cut_short = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    if cut_short { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    proptest! {
        #[test]
        fn the_split_of_the_bytes_changes_nothing(
            pieces in vec(vec(select(&b"ab\xf0\x9f\x98\x80\xc3\xa9"[..]), 0..4), 1..12),
            stops in vec("[abé]{1,3}", 0..3),
        ) {
            let whole = String::from_utf8_lossy(&pieces.concat()).into_owned();
            let ends = (0..=whole.len()).filter(|&end| whole.is_char_boundary(end));
            let cut = ends.filter_map(|end| stops.iter().filter_map(|stop| whole[..end].strip_suffix(stop)).min()).next();

            let (mut stream, mut found) = (TextStream::default(), Released::default());
            for (index, piece) in pieces.iter().enumerate() {
                if found.stop.is_none() {
                    let released = stream.push(piece, &stops, index + 1 == pieces.len());
                    found = Released { text: found.text + &released.text, ..released };
                }
            }
            prop_assert_eq!((found.text.as_str(), found.stop.is_some()), (cut.unwrap_or(&whole), cut.is_some()));
            prop_assert!(found.stop.is_none_or(|stop| stops.contains(&stop) && whole.starts_with(&(found.text + &stop))));
        }
    }
}
