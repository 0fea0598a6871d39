//! One answer as it grows: turns its tokens into text, and ends it at a stop string.

use std::collections::VecDeque;

use terrace_scheduler::{Logprobs, SampledToken, TokenId};

use super::params::Params;
use super::prompt::Prompt;
use crate::Tokenizer;
use crate::chat::{AnswerParts, Split, Splitter};
use crate::text::TextStream;

/// A token for the `logprobs` of a reply.
#[derive(Debug)]
pub(super) struct TokenLogprobs {
    pub(super) token: TokenId,
    /// `None` for the first token of a prompt, which nothing predicts.
    pub(super) logprobs: Option<Logprobs>,
    /// Where it starts in the choice's text, in characters.
    pub(super) offset: usize,
}

/// The next part of an answer.
#[derive(Debug, Default)]
pub(super) struct Delta {
    /// The content.
    pub(super) text: String,
    pub(super) parts: AnswerParts,
    pub(super) token_logprobs: Vec<TokenLogprobs>,
    pub(super) finish: Option<&'static str>,
}

impl Delta {
    pub(super) fn append(&mut self, next: Self) {
        self.text.push_str(&next.text);
        self.parts.append(next.parts);
        self.token_logprobs.extend(next.token_logprobs);
        self.finish = next.finish;
    }

    /// The same in deltas that each have the logprobs of at most `tokens`. The first has the text.
    pub(super) fn split(mut self, tokens: usize) -> VecDeque<Self> {
        let mut parts = VecDeque::new();
        while self.token_logprobs.len() > tokens {
            let last = (self.token_logprobs.len() - 1) / tokens * tokens;
            let (token_logprobs, finish) =
                (self.token_logprobs.split_off(last), self.finish.take());
            parts.push_front(Self { token_logprobs, finish, ..Self::default() });
        }
        parts.push_front(self);
        parts
    }

    pub(super) fn is_empty(&self) -> bool {
        self.text.is_empty()
            && self.parts == AnswerParts::default()
            && self.token_logprobs.is_empty()
            && self.finish.is_none()
    }
}

#[derive(Debug, Default)]
pub(super) struct Choice {
    /// The logprobs of the prompt from its second token on, until it is echoed.
    pub(super) prompt_logprobs: Vec<SampledToken>,
    pub(super) tokens: usize,
    pub(super) finished: bool,
    stream: TextStream,
    split: Option<Split>,
    echoed_chars: usize,
    sent_chars: usize,
    /// Tokens whose text is held back, and that are dropped with it if it is a stop string.
    unsent: VecDeque<TokenLogprobs>,
}

impl Choice {
    pub(super) fn new(splitter: Option<&Splitter>) -> Self {
        Self { split: splitter.map(Split::new), ..Self::default() }
    }

    /// The prompt, as the start of the answer.
    pub(super) fn echo(
        &mut self,
        prompt: &Prompt,
        params: &Params,
        tokenizer: &Tokenizer,
    ) -> Delta {
        let (mut stream, mut delta) = (TextStream::default(), Delta::default());
        let mut logprobs = std::iter::once(None).chain(
            std::mem::take(&mut self.prompt_logprobs).into_iter().map(|entry| entry.logprobs),
        );
        let is_known = prompt.text.is_some() && params.sampling.prompt_logprobs.is_none();
        let tokens = if is_known { &[] } else { prompt.tokens.as_slice() };
        for (index, &token) in tokens.iter().enumerate() {
            if params.sampling.prompt_logprobs.is_some() {
                delta.token_logprobs.push(TokenLogprobs {
                    token,
                    logprobs: logprobs.next().flatten(),
                    offset: stream.chars(),
                });
            }
            delta.text +=
                &stream.push(tokenizer.bytes(token), &[], index + 1 == prompt.tokens.len()).text;
        }
        if let Some(text) = &prompt.text {
            // The tokenizer may have put a token or a space in front of what the client wrote.
            self.echoed_chars = text.chars().count();
            let added = stream.chars().saturating_sub(self.echoed_chars);
            delta
                .token_logprobs
                .iter_mut()
                .for_each(|entry| entry.offset = entry.offset.saturating_sub(added));
            delta.text.clone_from(text);
        } else {
            self.echoed_chars = stream.chars();
        }
        delta
    }

    pub(super) fn push(
        &mut self,
        SampledToken { token, logprobs }: SampledToken,
        params: &Params,
        tokenizer: &Tokenizer,
    ) -> Delta {
        self.tokens += 1;
        if logprobs.is_some() {
            self.unsent.push_back(TokenLogprobs {
                token,
                logprobs,
                offset: self.echoed_chars + self.stream.chars(),
            });
        }
        let hidden = params.stop_tokens.contains(&token)
            || params.skip_special_tokens && tokenizer.is_special(token);
        self.release(if hidden { &[] } else { tokenizer.bytes(token) }, params, None)
    }

    /// Ends it, and flushes what was held back.
    pub(super) fn finish(&mut self, reason: &'static str, params: &Params) -> Delta {
        self.release(&[], params, Some(reason))
    }

    fn release(&mut self, bytes: &[u8], params: &Params, finish: Option<&'static str>) -> Delta {
        let stops: &[String] = if self.tokens > params.min_tokens { &params.stops } else { &[] };
        let released = self.stream.push(bytes, stops, finish.is_some());
        self.sent_chars += released.text.chars().count();
        let count = match released.stopped || self.stream.is_holding() {
            true => self
                .unsent
                .partition_point(|entry| entry.offset < self.echoed_chars + self.sent_chars),
            false => self.unsent.len(),
        };
        let mut finish = if released.stopped { Some("stop") } else { finish };
        let (mut text, mut parts) = (released.text, AnswerParts::default());
        if let Some(split) = &mut self.split {
            (text, parts) = split.push(&text, finish.is_some());
            if split.is_complete() || finish == Some("stop") {
                let cut = finish.unwrap_or("stop");
                finish = Some(if split.has_whole_calls() { "tool_calls" } else { cut });
            }
        }
        self.finished = finish.is_some();
        Delta { text, parts, token_logprobs: self.unsent.drain(..count).collect(), finish }
    }
}
