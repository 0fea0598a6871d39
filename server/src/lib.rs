//! The OpenAI-compatible server of Terrace.
