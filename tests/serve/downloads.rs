//! Models from a hub, which is a mock on loopback.
