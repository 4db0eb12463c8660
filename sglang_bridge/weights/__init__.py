"""Code that both ends of a weight update share: digests, validation and transfer."""
