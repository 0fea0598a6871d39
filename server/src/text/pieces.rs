//! The bytes of each token of a Hugging Face tokenizer.
//!
//! The tokenizer itself decodes only to strings, which loses the bytes of a token that is part of
//! a character. Streaming and logprobs both need them.

use std::collections::HashMap;

use serde_json::Value;

#[derive(Clone, Debug, Default)]
pub(super) struct Piece {
    pub(super) bytes: Box<[u8]>,
    pub(super) special: bool,
}

pub(super) fn pieces_of(tokenizer: &tokenizers::Tokenizer) -> Result<Vec<Piece>, String> {
    let decoder =
        serde_json::to_value(tokenizer.get_decoder()).map_err(|error| error.to_string())?;
    let steps =
        decoder["decoders"].as_array().map_or(std::slice::from_ref(&decoder), Vec::as_slice);
    let has = |kind: &str| steps.iter().any(|step: &Value| step["type"] == kind);
    let alphabet = has("ByteLevel").then(byte_level_alphabet);
    if alphabet.is_none() && !has("ByteFallback") && !has("Metaspace") {
        return Err("only byte-level and SentencePiece decoders are supported".into());
    }

    let (vocab, added) = (tokenizer.get_vocab(true), tokenizer.get_added_tokens_decoder());
    let mut pieces =
        vec![Piece::default(); vocab.values().max().map_or(0, |&last| last as usize + 1)];
    for (text, id) in vocab {
        let bytes = match &alphabet {
            // A token with a character outside the alphabet was added as plain text.
            Some(alphabet) => text.chars().map(|c| alphabet.get(&c).copied()).collect(),
            None => Some(sentence_piece_bytes(&text)),
        };
        let special = added.get(&id).is_some_and(|token| token.special);
        pieces[id as usize] =
            Piece { bytes: bytes.unwrap_or_else(|| text.into_bytes()).into(), special };
    }
    Ok(pieces)
}

/// GPT-2's alphabet: a printable byte stands for itself, and the others, in order, for U+0100 on.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..=255));
    printable
        .into_iter()
        .map(|byte| (char::from(byte), byte))
        .chain(('\u{100}'..).zip(others))
        .collect()
}

fn sentence_piece_bytes(text: &str) -> Vec<u8> {
    let hex = text
        .strip_prefix("<0x")
        .and_then(|rest| rest.strip_suffix('>'))
        .filter(|hex| hex.len() == 2);
    match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
        Some(byte) => vec![byte],
        None => text.replace('▁', " ").into_bytes(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn bytes_of(decoder: Value, tokens: &[&str]) -> Result<Vec<Vec<u8>>, String> {
        let vocab: HashMap<_, _> = tokens.iter().zip(0..).collect();
        let file =
            json!({"model": {"type": "BPE", "vocab": vocab, "merges": []}, "decoder": decoder});
        let pieces = pieces_of(&file.to_string().parse().unwrap())?;
        Ok(pieces.into_iter().map(|piece| piece.bytes.into()).collect())
    }

    #[test]
    fn both_families_give_the_bytes_of_partial_characters() {
        let expected: [&[u8]; 3] = [b" hi", b"\n", b"\x9f"];
        let byte_level =
            json!({"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true});
        assert_eq!(bytes_of(byte_level, &["Ġhi", "Ċ", "Ł"]).unwrap(), expected);
        let llama2 =
            json!({"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]});
        assert_eq!(bytes_of(llama2, &["▁hi", "<0x0A>", "<0x9F>"]).unwrap(), expected);
        assert!(
            bytes_of(json!({"type": "WordPiece", "prefix": "##", "cleanup": true}), &["a"])
                .is_err()
        );
    }
}
