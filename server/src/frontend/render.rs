//! Turns a conversation into a prompt, in the same way for every route.

use std::mem::take;

use super::conversation::{Conversation, Message};
use super::error::{RequestError, RequestResult};
use super::prompt::Prompt;
use super::state::Frontend;
use crate::chat::Thinking;

const MAX_MESSAGES: usize = 32_768;
/// How many times longer than its body a prompt may be. Its lane was chosen by the body's size.
const MAX_GROWTH: usize = 16;
/// What a template may write beyond that, and beyond twice its own source and default variables.
const SPARE_BYTES: usize = 16 << 10;

impl Frontend {
    pub(crate) fn chat_prompt(&self, mut conversation: Conversation) -> RequestResult<Prompt> {
        Ok(self.render(&mut conversation)?.0)
    }

    /// Takes all that the template needs out of `conversation`. Also says how its answer begins.
    pub(super) fn render(
        &self,
        conversation: &mut Conversation,
    ) -> RequestResult<(Prompt, Thinking)> {
        let Conversation { field, end, .. } = *conversation;
        if conversation.messages.is_empty() {
            return Err(RequestError::invalid(field, "needs at least one message"));
        } else if conversation.messages.len() > MAX_MESSAGES {
            let problem = format!("may list at most {MAX_MESSAGES} messages");
            return Err(RequestError::invalid(field, problem));
        }
        let mut variables = self.options.template_variables.clone();
        if let Some(effort) = conversation.effort {
            self.chat.set_effort(effort, &mut variables);
        }
        variables.append(&mut conversation.variables);
        let messages =
            take(&mut conversation.messages).into_iter().map(Message::into_value).collect();
        let (tools, most) = (
            take(&mut conversation.tools.listed),
            self.max_rendered_bytes(conversation.source_bytes),
        );
        let text = self.chat.render(&self.tokenizer, messages, tools, end, variables, most);
        let text = match text.map_err(|error| RequestError::invalid(field, error))? {
            Some(text) => text,
            None if most == self.max_text_bytes() => return Err(self.text_too_long(field)),
            None => {
                let problem = format!(
                    "the chat template makes over {most} bytes of them, the limit for a body of this size"
                );
                return Err(RequestError::invalid(field, problem));
            }
        };
        let thinking = self.chat.thinking(&text, end);
        Ok((self.text_prompt(field, text, conversation.add_special_tokens)?, thinking))
    }

    fn max_rendered_bytes(&self, source_bytes: usize) -> usize {
        let defaults =
            self.options.template_variables.values().map(|value| value.to_string().len());
        let own = self.tokenizer.template_bytes() + defaults.sum::<usize>();
        (SPARE_BYTES + 2 * own + MAX_GROWTH * source_bytes).min(self.max_text_bytes())
    }
}
