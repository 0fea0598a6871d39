//! The tokenizer and chat template of a model that has none.
//!
//! Any text has tokens, one for each byte, and any token from 256 on has a text that encodes back
//! to it: token 300 is ` t300`.

use terrace_scheduler::TokenId;

use super::pieces::Piece;
use super::template::ChatTemplate;

const BYTES: usize = 256;
const TEMPLATE: &str = "{% for message in messages %}{{ message.role ~ ': ' ~ message.content ~ '\n' }}{% endfor %}\
    {% if add_generation_prompt %}assistant:{% endif %}";

pub(super) fn pieces(vocab: usize) -> Vec<Piece> {
    let bytes =
        |id: usize| if id < BYTES { vec![id as u8] } else { format!(" t{id}").into_bytes() };
    (0..vocab).map(|id| Piece { bytes: bytes(id).into(), special: false }).collect()
}

pub(super) fn template() -> ChatTemplate {
    let mut template = ChatTemplate::new(Default::default());
    template.replace(TEMPLATE, "synthetic".as_ref()).expect("the template is valid");
    template
}

pub(super) fn encode(text: &str, vocab: usize) -> Vec<TokenId> {
    let (mut tokens, mut rest) = (Vec::new(), text.as_bytes());
    while let Some(&byte) = rest.first() {
        let (token, len) = word(rest, vocab).unwrap_or((byte.into(), 1));
        tokens.push(token);
        rest = &rest[len..];
    }
    tokens
}

/// The token whose word starts `text`, and that word's length.
fn word(text: &[u8], vocab: usize) -> Option<(TokenId, usize)> {
    let rest = text.strip_prefix(b" t").filter(|rest| !rest.starts_with(b"0"))?;
    let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let token: TokenId = str::from_utf8(&rest[..digits]).ok()?.parse().ok()?;
    (BYTES..vocab).contains(&(token as usize)).then_some((token, 2 + digits))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use crate::Tokenizer;

    proptest! {
        #[test]
        fn text_and_words_both_round_trip(text in "( t[0-9]{0,4}|\\PC){0,9}", words in prop::collection::vec(256..999_u32, 0..9)) {
            let tokenizer = Tokenizer::synthetic(999);
            prop_assert_eq!(&tokenizer.decode(&tokenizer.encode(&text, true)?)?, &text);
            prop_assert_eq!(&tokenizer.encode(&tokenizer.decode(&words)?, true)?, &words);
        }
    }
}
