//! Follows the strings and brackets of JSON text that may be unfinished.

#[derive(Debug, Default)]
pub(crate) struct JsonScanner {
    /// What closes each open list or object, from the outermost on.
    closers: String,
    in_string: bool,
    escaped: bool,
}

impl JsonScanner {
    /// Says whether `next` closes the outermost list or object.
    pub(crate) fn push(&mut self, next: char) -> bool {
        match next {
            _ if std::mem::take(&mut self.escaped) => {}
            '\\' => self.escaped = self.in_string,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            '{' => self.closers.push('}'),
            '[' => self.closers.push(']'),
            '}' | ']' => return self.closers.pop().is_some() && self.closers.is_empty(),
            _ => {}
        }
        false
    }

    pub(crate) fn depth(&self) -> usize {
        self.closers.len()
    }

    pub(crate) fn is_in_string(&self) -> bool {
        self.in_string
    }

    fn close(&self, text: &str) -> String {
        let quote = self.in_string.then_some('"');
        text.chars().chain(quote).chain(self.closers.chars().rev()).collect()
    }
}

pub(crate) fn is_object(text: &str) -> bool {
    text.trim_start().starts_with('{')
        && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

/// A JSON object with as much of the arguments in `text` as can be kept, if they were cut off.
pub(crate) fn close_json(text: &str) -> String {
    let (mut scanner, mut last_comma) = (JsonScanner::default(), 0);
    for (at, next) in text.char_indices() {
        scanner.push(next);
        if next == ',' && !scanner.in_string {
            last_comma = at;
        }
    }
    let up_to_last_comma = || {
        let (mut scanner, text) = (JsonScanner::default(), &text[..last_comma]);
        text.chars().for_each(|next| _ = scanner.push(next));
        Some(scanner.close(text)).filter(|closed| is_object(closed))
    };
    let all = Some(scanner.close(text)).filter(|closed| is_object(closed));
    all.or_else(up_to_last_comma).unwrap_or("{}".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cut_arguments_keep_what_was_written() {
        for (cut, closed) in [
            (r#"{"a": [1]}"#, r#"{"a": [1]}"#),
            (r#"{"a": [1, {"b": "x, ]"#, r#"{"a": [1, {"b": "x, ]"}]}"#),
            (r#"{"a": 1, "b":"#, r#"{"a": 1}"#),
            (r#"{"a": 1, "b": "\"#, r#"{"a": 1}"#),
            (r#"{"a"#, "{}"),
            ("[1]", "{}"),
            ("", "{}"),
        ] {
            assert_eq!(close_json(cut), closed);
        }
    }
}
