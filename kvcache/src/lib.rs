//! KV blocks, their names and the prefix cache of Terrace.
