//! The shape of a model, read from its config.json.
