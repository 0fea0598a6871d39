//! What one API key can learn of another, and who may reach a server.
