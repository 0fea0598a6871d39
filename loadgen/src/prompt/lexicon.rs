//! Finds words or ids that are one token each, and the frame that the server puts around them.

use std::collections::{BTreeSet, HashSet};

use super::format::{PromptFormat, Tokenizer};
use crate::client::{Client, Endpoint, Served, SetupError, invalid};
use crate::expected::Frame;

/// Common words that the usual tokenizers keep whole.
const ENGLISH: &str = include_str!("words.txt");
/// How many words are taken from a vocabulary.
const MOST_WORDS: usize = 4096;
/// With fewer entries, unrelated blocks would too often be equal.
const FEWEST_ENTRIES: usize = 16;
/// How many words a server is asked about at a time.
const WORDS_PER_REQUEST: usize = 32;
/// Stands before the first word where a tokenizer or a template would change its leading space.
const ANCHOR: &str = "a";

/// Who knows the model's tokens.
pub(crate) enum Counter<'a> {
    Local(&'a dyn Tokenizer),
    Server { client: &'a Client, served: &'a Served },
}

/// What prompts are made of.
pub(crate) struct Lexicon {
    /// Each token as it stands in JSON: `,123` or ` word`.
    entries: Vec<Box<str>>,
    format: PromptFormat,
    anchor: &'static str,
    pub(crate) frame: Frame,
    /// Whether a tokenizer has confirmed that each entry is one token.
    pub(crate) is_checked: bool,
}

impl Lexicon {
    /// The lexicon for `endpoint`. Completions get ids wherever ids are known, unless `format`
    /// says otherwise.
    pub(crate) async fn discover(
        counter: Counter<'_>,
        endpoint: Endpoint,
        format: Option<PromptFormat>,
    ) -> Result<Self, SetupError> {
        let as_ids = endpoint == Endpoint::Completions && format != Some(PromptFormat::Text);
        if format == Some(PromptFormat::Ids) && !as_ids {
            return Err(invalid("--prompt-format ids needs --endpoint completions".into()));
        }
        if as_ids && let Counter::Local(tokenizer) = counter {
            return Self::of_ids(
                (0..tokenizer.vocab_size()).filter(|&id| tokenizer.is_ordinary(id)),
            );
        }
        let unchecked = || Self { is_checked: false, ..Self::of_words(english()) };
        if as_ids {
            let ids = counter.ids().await.unwrap_or_default();
            return Self::of_ids(ids.into_iter()).or_else(|_| match format {
                None => Ok(unchecked()),
                Some(_) => Err(invalid(
                    "--prompt-format ids needs --tokenizer: the server's /tokenize is no help"
                        .into(),
                )),
            });
        }
        let words = match (counter.words().await, &counter) {
            (Ok(words), _) => words,
            (Err(error), Counter::Local(_)) => return Err(SetupError::Tokenizer(error)),
            (Err(_), _) => return Ok(unchecked()),
        };
        let framed = counter.frame(endpoint, &words[..4]).await;
        let lexicon = Self::of_words(words.into_iter().map(|(word, _)| word));
        match (framed, counter) {
            (Ok((anchor, frame)), _) => Ok(Self { anchor, frame, ..lexicon }),
            (Err(error), Counter::Local(_)) => Err(SetupError::Tokenizer(error)),
            (Err(_), _) => Ok(Self { is_checked: false, ..lexicon }),
        }
    }

    fn of_ids(ids: impl Iterator<Item = u32>) -> Result<Self, SetupError> {
        let lexicon = Self::of_words(ids.map(|id| format!(",{id}")));
        if lexicon.entries.len() < FEWEST_ENTRIES {
            return Err(SetupError::Tokenizer(format!(
                "it has under {FEWEST_ENTRIES} ordinary tokens"
            )));
        }
        Ok(Self { format: PromptFormat::Ids, ..lexicon })
    }

    fn of_words(words: impl Iterator<Item = String>) -> Self {
        Self {
            entries: words.map(String::into_boxed_str).collect(),
            format: PromptFormat::Text,
            anchor: "",
            frame: Frame::default(),
            is_checked: true,
        }
    }

    pub(super) fn size(&self) -> u32 {
        self.entries.len() as u32
    }

    /// Appends the entries at `positions`, of which there is at least one, as a JSON value.
    pub(crate) fn write(&self, positions: impl Iterator<Item = u32>, out: &mut Vec<u8>) {
        let start = out.len();
        if self.format == PromptFormat::Text {
            out.push(b'"');
            out.extend_from_slice(self.anchor.as_bytes());
        }
        positions.for_each(|at| out.extend_from_slice(self.entries[at as usize].as_bytes()));
        match self.format {
            PromptFormat::Text => out.push(b'"'),
            PromptFormat::Ids => {
                // The first comma becomes the opening bracket.
                out[start] = b'[';
                out.push(b']');
            }
        }
    }
}

fn english() -> impl Iterator<Item = String> {
    ENGLISH.split_whitespace().map(|word| format!(" {word}"))
}

/// The first words of Terrace's synthetic tokenizer.
fn synthetic() -> impl Iterator<Item = String> {
    (256..512).map(|id| format!(" t{id}"))
}

impl Counter<'_> {
    /// Ordinary tokens: those of a text that any tokenizer has many different ones for.
    async fn ids(&self) -> Result<BTreeSet<u32>, String> {
        let printable = String::from_iter(' '..='~');
        let text: String = english().chain(synthetic()).chain([printable]).collect();
        Ok(self.encode(&text, None).await?.into_iter().collect())
    }

    /// Words with their leading space that are one token each, and those tokens.
    async fn words(&self) -> Result<Vec<(String, u32)>, String> {
        let mut words = match self {
            Self::Local(tokenizer) => self.whole_words(vocabulary(*tokenizer), 1).await?,
            Self::Server { .. } => self.whole_words(english(), WORDS_PER_REQUEST).await?,
        };
        if words.is_empty() {
            words = self.whole_words(synthetic(), WORDS_PER_REQUEST).await?;
        }
        if words.len() < FEWEST_ENTRIES {
            return Err("too few of its tokens are whole words; send ids to completions".into());
        }
        Ok(words)
    }

    /// Tries `candidates` in groups, and keeps the groups that have as many tokens as words.
    async fn whole_words(
        &self,
        mut candidates: impl Iterator<Item = String>,
        group_size: usize,
    ) -> Result<Vec<(String, u32)>, String> {
        let anchor = self.encode(ANCHOR, None).await?;
        let (mut words, mut seen) = (Vec::new(), HashSet::new());
        while words.len() < MOST_WORDS {
            let group: Vec<String> = candidates.by_ref().take(group_size).collect();
            if group.is_empty() {
                break;
            }
            let tokens = self.encode(&format!("{ANCHOR}{}", group.concat()), None).await?;
            if let Some(ids) =
                tokens.strip_prefix(&anchor[..]).filter(|ids| ids.len() == group.len())
            {
                words
                    .extend(group.into_iter().zip(ids.to_vec()).filter(|&(_, id)| seen.insert(id)));
            }
        }
        Ok(words)
    }

    /// The tokens around `words` in a request to `endpoint`, and the anchor that keeps them whole.
    async fn frame(
        &self,
        endpoint: Endpoint,
        words: &[(String, u32)],
    ) -> Result<(&'static str, Frame), String> {
        let (text, ids): (String, Vec<u32>) = words.iter().cloned().unzip();
        for anchor in ["", ANCHOR] {
            let tokens = self.encode(&format!("{anchor}{text}"), Some(endpoint)).await?;
            if let Some(before) = tokens.windows(ids.len()).rposition(|window| window == ids) {
                let after = tokens.len() - before - ids.len();
                return Ok((anchor, Frame { before: before as u32, after: after as u32 }));
            }
        }
        Err("its chat template changes the words of a message".into())
    }

    /// The tokens of `text`: bare, or as a request to an endpoint has them.
    async fn encode(&self, text: &str, sent_to: Option<Endpoint>) -> Result<Vec<u32>, String> {
        let is_chat = sent_to == Some(Endpoint::Chat);
        match self {
            Self::Local(tokenizer) if is_chat => tokenizer.encode_chat(text),
            Self::Local(tokenizer) => tokenizer.encode(text, sent_to.is_some()),
            Self::Server { client, served } => {
                client.tokenize(served, text, sent_to).await.ok_or_else(|| "no /tokenize".into())
            }
        }
    }
}

/// The ordinary tokens that look like words, lowest id first.
fn vocabulary(tokenizer: &dyn Tokenizer) -> impl Iterator<Item = String> {
    (0..tokenizer.vocab_size()).filter(|&id| tokenizer.is_ordinary(id)).filter_map(|id| {
        let text = tokenizer.decode(&[id]).ok()?;
        let word = text.trim_start_matches(' ');
        let is_word = word.len() > 1 && word.bytes().all(|byte| byte.is_ascii_alphanumeric());
        is_word.then(|| format!(" {word}"))
    })
}
