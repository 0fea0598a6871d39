//! One answer as it grows: turns its tokens into text, and ends it at a stop string.

use std::collections::VecDeque;

use terrace_scheduler::SampledToken;

use super::delta::{Delta, Finish, TokenLogprobs};
use super::params::Params;
use super::prompt::Prompt;
use crate::Tokenizer;
use crate::chat::{AnswerParts, Split, Splitter};
use crate::text::TextStream;

#[derive(Debug, Default)]
pub(crate) struct Choice {
    /// The logprobs of the prompt from its second token on, until it is echoed.
    pub(crate) prompt_logprobs: Vec<SampledToken>,
    pub(crate) tokens: usize,
    /// Those that gave reasoning, with the markers before them.
    pub(crate) reasoning_tokens: usize,
    /// The tokens up to the last that gave any part of the answer.
    sorted_tokens: usize,
    pub(crate) finished: bool,
    pub(crate) called_tool: bool,
    stream: TextStream,
    split: Option<Split>,
    echoed_chars: usize,
    sent_chars: usize,
    /// Tokens whose text is held back, and that are dropped with it if it is a stop string.
    unsent: VecDeque<TokenLogprobs>,
}

impl Choice {
    pub(crate) fn new(splitter: Option<&Splitter>) -> Self {
        Self { split: splitter.map(Split::new), ..Self::default() }
    }

    /// The prompt, as the start of the answer.
    pub(crate) fn echo(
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

    pub(crate) fn push(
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
    pub(crate) fn finish(&mut self, reason: Finish, params: &Params) -> Delta {
        self.release(&[], params, Some(reason))
    }

    fn release(&mut self, bytes: &[u8], params: &Params, finish: Option<Finish>) -> Delta {
        let stops: &[String] = if self.tokens > params.min_tokens { &params.stops } else { &[] };
        let released = self.stream.push(bytes, stops, finish.is_some());
        self.sent_chars += released.text.chars().count();
        let count = match released.stop.is_some() || self.stream.is_holding() {
            true => self
                .unsent
                .partition_point(|entry| entry.offset < self.echoed_chars + self.sent_chars),
            false => self.unsent.len(),
        };
        let mut finish = released.stop.map(Finish::StopString).or(finish);
        let (mut text, mut parts) = (released.text, AnswerParts::default());
        if let Some(split) = &mut self.split {
            (text, parts) = split.push(&text, finish.is_some());
            if split.is_complete() || finish.as_ref().is_some_and(|end| *end != Finish::Length) {
                let cut = finish.unwrap_or(Finish::Stop);
                finish = Some(if split.has_whole_calls() { Finish::ToolCalls } else { cut });
            }
            if !parts.reasoning.is_empty() {
                self.reasoning_tokens += self.tokens - self.sorted_tokens;
            }
            if !text.is_empty() || parts != AnswerParts::default() {
                self.sorted_tokens = self.tokens;
            }
        }
        self.finished = finish.is_some();
        Delta { text, parts, token_logprobs: self.unsent.drain(..count).collect(), finish }
    }
}
